"""The `update` of a stabilized optimizer."""

import dataclasses

import jax
import optax
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from .._cast.enforce import enforce, is_refused, vet, with_dtypes
from .._cast.placement import in_memory_spaces, offloaded, on_device
from .._cast.rounding import next_noise
from .._codecs.scheduling import one_parameter_at_a_time
from .._codecs.storage import AS_IT_IS, Plan, PrecisionState, is_stored_apart
from .._codecs.weights import round_onto_weights, with_residuals
from .._core.diff import Change, Comparison, compare
from .._core.rules import join_varying, refusal_of
from .._core.tracing import caller_can_vary, caller_is_settle
from .._core.trees import counterparts
from .._core.types import FLOAT32, DType, Kind, Leaf, LeafType, Optimizer, dtype_of, is_half
from .._report.errors import DriftWarning, Suspect, drift_message, warn
from .cautions import warn_of_flushed_updates
from .frozen import Frozen, gradients_without_state
from .inner import PROMOTED, Call, Result, promotions, run_update
from .options import Options, check_available
from .state_check import check_setting

_SUBJECT = "the optimizer's output"


def update_state(
    tx: Optimizer,
    options: Options,
    grads: PyTree,
    state: optax.OptState,
    params: PyTree,
    args: tuple[object, ...],
    extra: dict[str, PyTree],
) -> tuple[PyTree, optax.OptState]:
    """Decode the state, update, enforce types, round onto the weights, encode the state."""
    check_available(options.state_dtype)
    check_setting(tx, options, state, grads, params)
    homes = offloaded(state)
    stored, noise, residuals = _unwrap(on_device(state) if homes else state, options)
    frozen = Frozen(grads, params, stored)
    plan = Plan.of(stored) if options.wrapper or options.narrow_dtype is not None else AS_IT_IS

    narrow, params, residuals = _in_turns(plan, stored, frozen, residuals)
    inner, weights = plan.decode(narrow), with_residuals(params, residuals)

    given = Call(tx, frozen.grads, inner, weights, args, extra, frozen)
    call = given.promoted(options.compute_dtype)
    result, used = _inner_update(call, options)

    if caller_is_settle() and is_refused(outgrown := compare(inner, result[1])):
        return frozen.complete(result[0]), _wrap(
            _grown(stored, outgrown), noise, residuals, options
        )
    _report_drift(result, call, used, options, bool(homes))
    updates, inner = _enforce_types(result, given, used, plan, options)

    if options.protects_weights:
        updates, residuals = round_onto_weights(updates, params, residuals, noise)

    stored = plan.encode(inner, noise if options.rounding == "stochastic" else None)
    return frozen.complete(updates), in_memory_spaces(
        _wrap(stored, noise, residuals, options), homes
    )


def _unwrap(state: PyTree, options: Options) -> tuple[PyTree, PyTree, PyTree]:
    """The stored leaves, the noise and the residuals."""
    return (state, None, None) if options.wrapper is None else PrecisionState(*state)


def _wrap(stored: PyTree, noise: PyTree, residuals: PyTree, options: Options) -> optax.OptState:
    if options.wrapper is None:
        return stored
    fields = stored, next_noise(noise), residuals
    return options.wrapper._make(fields[: len(options.wrapper._fields)])


def _in_turns(plan: Plan, stored: PyTree, frozen: Frozen, residuals: PyTree) -> PyTree:
    """The state, weights and residuals, with those that are read twice and overwritten in turns."""
    if residuals is not None:
        stored, weights = one_parameter_at_a_time(stored, (frozen.params, residuals), frozen.grads)
        return stored, *weights
    if plan.codecs:
        stored, _ = one_parameter_at_a_time(stored, None, frozen.grads)
    return stored, frozen.params, None


def _inner_update(call: Call, options: Options) -> tuple[Result, Call]:
    try:
        return run_update(call, allow_promotion=options.on_drift != "raise")
    except (TypeError, ValueError) as error:
        if "smallest normal float16" in str(error):
            error.add_note("stable_state: stabilize(tx, state_dtype=jnp.float32) cures this.")
        # Arithmetic on `None`, or trees that do not match, raise exactly these.
        plain = type(error) in (TypeError, ValueError)
        if plain and (cause := gradients_without_state(call.grads, call.state, call.params)):
            raise cause from error
        raise


def _report_drift(result: Result, call: Call, used: Call, options: Options, offload: bool) -> None:
    """Judged against the promoted `call`: what undoes `state_dtype` or an offload is not drift."""
    if options.on_drift == "cast":
        return
    if used is not call:
        drifts = promotions(call)
        warn(DriftWarning(drift_message(PROMOTED, drifts, None, ""), drifts))
        return
    state = _compare_state(call.state, result[1])
    if offload:
        state = state.retarget(
            lambda c: dataclasses.replace(c.before, memory_space=c.after.memory_space)
        )
    updates = _compare_updates(result[0], call.grads, call.params, options)
    vet([state, updates], _SUBJECT, options.on_drift, _suspect(used))


def _enforce_types(result: Result, given: Call, used: Call, plan: Plan, options: Options) -> Result:
    state = _compare_state(given.state, result[1])
    if state.changes and not options.check_values:
        encoded = plan.encoded_positions(given.state)

        def target(change: Change) -> LeafType:  # a codec takes any float
            if change.position in encoded and change.after.kind == Kind.FLOAT:
                return dataclasses.replace(change.before, dtype=change.after.dtype)
            return change.before

        state = state.retarget(target)
    updates = _compare_updates(result[0], given.frozen.grads, given.frozen.params, options)
    cast_state, cast_updates = enforce(
        [state, updates], _SUBJECT, suspect=_suspect(used), check_values=options.check_values
    )
    if options.weights is None:
        warn_of_flushed_updates(updates)
    return cast_updates, cast_state


def _compare_state(before: PyTree, after: PyTree) -> Comparison:
    state = compare(before, after, "state")
    if state.changes and caller_can_vary():  # a loop around us will start these varying
        return state.retarget(lambda c: join_varying(c.before, c.after))
    return state


def _compare_updates(
    updates: PyTree, grads: PyTree, params: PyTree, options: Options
) -> Comparison:
    if options.updates_like is None:
        return with_dtypes(updates, lambda *_: None, "updates")
    use_params = options.updates_like == "params" and params is not None
    others = counterparts(updates, params if use_params else grads)

    def choose(position: int, _: DType) -> DType | None:
        dtype = dtype_of(others[position])
        return FLOAT32 if options.protects_weights and is_half(dtype) else dtype

    return with_dtypes(updates, choose, "updates")


def _suspect(used: Call) -> Suspect:
    def step(state: PyTree, grads: PyTree, params: PyTree) -> PyTree:
        return dataclasses.replace(used, state=state, grads=grads, params=params)()[1]

    return Suspect(step, (used.state, used.grads, used.params), ("state", "grads", "params"))


def _grown(stored: PyTree, comparison: Comparison) -> PyTree:
    """For `settle`, which reads only types: the old state, with what no cast can bring back."""
    kept = dict(jax.tree.leaves_with_path(stored, is_leaf=is_stored_apart))
    refused = {drift.keys for drift in comparison.drifts() if refusal_of(drift)}

    def pick(keys: KeyPath, leaf: Leaf) -> Leaf:
        return leaf if keys in refused else kept.get(keys, leaf)

    return jax.tree.map_with_path(pick, comparison.tree, is_leaf=is_stored_apart)
