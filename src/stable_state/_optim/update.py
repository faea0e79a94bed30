"""The `update` of a stabilized optimizer."""

import dataclasses

import jax
import optax
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from .._cast.enforce import enforce, floats_like, is_refused, report, with_dtypes
from .._cast.placement import in_memory_spaces, offloaded, on_device
from .._cast.rounding import Noise, next_noise
from .._codecs.scheduling import one_parameter_at_a_time
from .._codecs.storage import NO_NARROW_LEAVES, NarrowLeaves, is_unit, residuals_of, unwrap, wrap
from .._codecs.weights import round_onto_weights, with_residuals
from .._core.diff import Change, Comparison, compare
from .._core.rules import join_varying, refusal_of
from .._core.tracing import caller_can_vary, caller_is_settle
from .._core.trees import by_path, counterparts
from .._core.types import FLOAT32, DType, Kind, Leaf, LeafType, Optimizer, dtype_of, is_half
from .._report.errors import DriftWarning, Replay, drift_message, warn
from .cautions import warn_of_flushed_updates
from .frozen import Frozen, gradients_without_state
from .inner import PROMOTED, Call, Result, promotions, run_update
from .nesting import enclosure
from .options import Options, check_available
from .probes import known_about
from .state_check import check_formats, check_wrapper

_SUBJECT = "the optimizer's output"


def update_state(
    tx: Optimizer,
    options: Options,
    grads: PyTree,
    state: PyTree,
    params: PyTree,
    args: tuple[object, ...],
    extra: dict[str, PyTree],
) -> tuple[PyTree, optax.OptState]:
    """Decodes the state, calls the inner optimizer, restores the types, and encodes the state."""
    check_available(options.state_dtype)
    check_wrapper(tx, options, state, grads, params)
    known, memory_spaces = known_about(tx), offloaded(state)
    state = on_device(state) if memory_spaces else state
    stored, noise, residuals = state, None, None
    if options.wrapper is not None:
        stored, noise, residuals = unwrap(state), state.noise, residuals_of(state)
    check_formats(known, options, stored)

    def wrapped(stored: PyTree, residuals: PyTree) -> optax.OptState:
        return stored if noise is None else wrap(type(state), stored, next_noise(noise), residuals)

    frozen = Frozen(grads, params, state if noise is None else state.inner)
    narrow = NarrowLeaves.of(stored) if options.wrapper or options.narrows else NO_NARROW_LEAVES
    scheduled, params, residuals = _scheduled(narrow, stored, frozen, residuals)
    inner, weights = narrow.decode(scheduled), with_residuals(params, residuals)

    # The results must have the types of the decoded call. The requested call is the one that the
    # options ask for, and the accepted call is the one that the optimizer took, perhaps wider.
    decoded_call = Call(tx, known, options, frozen.grads, inner, weights, args, extra, frozen)
    requested_call = decoded_call.promoted(options.compute_dtype)
    result, accepted_call = _inner_update(requested_call)

    # `settle` calls `update` to learn which slots the optimizer adds to its state. Raising here,
    # as a normal call does, would hide them, so they are returned for `settle` to fill in.
    if caller_is_settle():
        comparison = compare(inner, result[1])
        if is_refused(comparison):
            return frozen.complete(result[0]), wrapped(_grown(stored, comparison), residuals)

    _report_drift(result, requested_call, accepted_call, is_offloaded=bool(memory_spaces))
    updates, inner = _enforce_types(result, decoded_call, accepted_call, narrow)
    if options.protects_weights:
        assert noise is not None
        updates, residuals = _protected(updates, params, residuals, noise, options)
    # Codes are never rounded to the nearest, because `Options` refuses that combination.
    stored = narrow.encode(inner, noise if options.rounding == "stochastic" else None)
    return frozen.complete(updates), in_memory_spaces(wrapped(stored, residuals), memory_spaces)


def _scheduled(
    narrow: NarrowLeaves, stored: PyTree, frozen: Frozen, residuals: PyTree
) -> tuple[PyTree, PyTree, PyTree]:
    """Returns the state, weights and residuals, read one parameter at a time on the CPU."""
    if residuals is not None:
        stored, weights = one_parameter_at_a_time(stored, (frozen.params, residuals), frozen.grads)
        return stored, *weights
    if narrow.units:
        stored, _ = one_parameter_at_a_time(stored, None, frozen.grads)
    return stored, frozen.params, None


def _inner_update(call: Call) -> tuple[Result, Call]:
    try:
        return run_update(call)
    except (TypeError, ValueError) as error:
        if "smallest normal float16" in str(error):
            error.add_note("stable_state: stabilize(tx, state_dtype=jnp.float32) fixes this.")
        # Arithmetic on `None`, and trees that do not match, raise these classes and no subclass.
        if type(error) in (TypeError, ValueError):
            cause = gradients_without_state(call.grads, call.state, call.params)
            if cause is not None:
                raise cause from error
        raise


def _protected(
    updates: PyTree, params: PyTree, residuals: PyTree, noise: Noise, options: Options
) -> tuple[PyTree, PyTree]:
    """Rounds the updates onto the weights, which an outer `stabilize` may have promoted."""
    outer = enclosure()
    if outer.protects_weights:  # Rounding twice would only add noise.
        return updates, residuals
    if outer.model is None:
        return round_onto_weights(updates, params, residuals, noise)
    outer.protected_inside.update(dict.fromkeys(by_path(params), options.weights))
    rounded, residuals = round_onto_weights(
        updates, outer.in_model_dtypes(params), residuals, noise
    )
    return floats_like(rounded, updates), residuals


def _report_drift(result: Result, requested: Call, accepted: Call, *, is_offloaded: bool) -> None:
    """Warns or raises as `on_drift` asks. Undoing `state_dtype` or an offload is not drift."""
    options = requested.options
    if options.on_drift == "cast":
        return
    if accepted is not requested:
        drifts = promotions(requested)
        warn(DriftWarning(drift_message(PROMOTED, drifts, None, ""), drifts))
        return
    state = _compare_state(requested.state, result[1])
    if is_offloaded:
        state = state.retarget(
            lambda c: dataclasses.replace(c.before, memory_space=c.after.memory_space)
        )
    updates = _compare_updates(result[0], requested.grads, requested.params, options)
    report([state, updates], _SUBJECT, options.on_drift, _replay(accepted))


def _enforce_types(result: Result, decoded: Call, accepted: Call, narrow: NarrowLeaves) -> Result:
    options, frozen = decoded.options, decoded.frozen
    state = _compare_state(decoded.state, result[1])
    if state.changes and not options.check_values:
        to_encode = narrow.positions_in(decoded.state)

        def target(change: Change) -> LeafType:
            # Encoding takes any float, so a cast before it would only round twice.
            if change.position in to_encode and change.after.kind == Kind.FLOAT:
                return dataclasses.replace(change.before, dtype=change.after.dtype)
            return change.before

        state = state.retarget(target)
    updates = _compare_updates(result[0], frozen.grads, frozen.params, options)
    cast_state, cast_updates = enforce(
        [state, updates], _SUBJECT, replay=_replay(accepted), check_values=options.check_values
    )
    if options.weights is None:
        warn_of_flushed_updates(updates, accepted.protected_inside)
    return cast_updates, cast_state


def _compare_state(before: PyTree, after: PyTree) -> Comparison:
    state = compare(before, after, "state")
    if state.changes and caller_can_vary():  # The loop around us will start these leaves varying.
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


def _replay(call: Call) -> Replay:
    def step(state: PyTree, grads: PyTree, params: PyTree) -> PyTree:
        return dataclasses.replace(call, state=state, grads=grads, params=params)()[1]

    return Replay(step, (call.state, call.grads, call.params), ("state", "grads", "params"))


def _grown(stored: PyTree, comparison: Comparison) -> PyTree:
    """Returns the old state, with the new slots and types that no cast could undo.

    It is only for `settle`, which reads types and not values.
    """
    kept = dict(jax.tree.leaves_with_path(stored, is_leaf=is_unit))
    refused = {drift.keys for drift in comparison.drifts() if refusal_of(drift)}

    def pick(keys: KeyPath, leaf: Leaf) -> Leaf:
        return leaf if keys in refused else kept.get(keys, leaf)

    return jax.tree.map_with_path(pick, comparison.tree, is_leaf=is_unit)
