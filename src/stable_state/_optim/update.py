"""The `init` and `update` of a stabilized optimizer."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import PyTree

from .._cast.convert import Narrow, astype
from .._cast.dtypes import made_strong, promote, with_dtypes
from .._cast.enforce import OnDrift, enforce
from .._cast.placement import place_beside, vary_beside
from .._cast.rounding import Noise, next_noise, round_stochastically, start_noise
from .._codecs.plan import StochasticState, store_in_bf16, warn_if_narrowed_by
from .._codecs.scheduling import one_parameter_at_a_time
from .._compat import any_staged
from .._core.diff import Change, Comparison, compare
from .._core.rules import join_varying
from .._core.types import Kind, Optimizer, dtype_of, float_bits
from .._report.errors import DriftError, Suspect
from .._step.calling import caller_can_widen
from .calls import Call
from .frozen import Frozen, explain_missing_state, trainable
from .options import Options, check_available
from .pairing import counterparts
from .retry import run_update


def init_state(tx: Optimizer, options: Options, key: Any, params: PyTree) -> optax.OptState:
    check_available(options.state_dtype)
    floats, dtype = trainable(params), options.compute_dtype
    if dtype is None:
        state = made_strong(tx.init(floats))
        warn_if_narrowed_by(floats, tx, state)
    else:
        floats = promote(floats, dtype)
        state = promote(made_strong(tx.init(floats)), dtype)
    if options.stores_bf16:
        state = store_in_bf16(tx, floats, state)
    state = vary_beside(state, floats)
    if options.rounding == "stochastic":
        state = StochasticState(state, start_noise(key))
    return place_beside(state, params)


def update_state(
    tx: Optimizer,
    options: Options,
    grads: PyTree,
    state: optax.OptState,
    params: PyTree,
    args: tuple[Any, ...],
    extra: dict[str, Any],
) -> tuple[PyTree, optax.OptState]:
    check_available(options.state_dtype)
    noise = None
    if options.rounding == "stochastic":
        state, noise = _unwrap(state)

    tensors = jax.tree.leaves((grads, params))
    dtypes = {getattr(leaf, "dtype", None) for leaf in tensors}
    all_float_arrays = all(dtype is not None and float_bits(dtype) for dtype in dtypes)
    frozen = Frozen(grads, params, all_float_arrays=all_float_arrays)
    others = jax.tree.leaves((state, extra))
    dtypes.update(getattr(leaf, "dtype", None) for leaf in others)
    staged = any_staged(others + tensors)

    given = call = Call(tx, frozen.grads, state, frozen.params, args, extra, frozen)
    if options.stores_bf16 and staged:
        call = dataclasses.replace(call, state=one_parameter_at_a_time(state, frozen.grads))
    if options.state_dtype is not None:
        call = call.promoted(options.compute_dtype)
    try:
        result, used = run_update(
            call, dtypes, staged=staged, allow_promotion=options.on_drift == "cast"
        )
    except (TypeError, ValueError) as error:
        _add_advice(error, given)
        raise

    if options.on_drift == "raise":  # against `call`: undoing `state_dtype` is not drift
        _conform(result, call, used, dataclasses.replace(options, check_values=False), "raise")
    updates, state = _conform(result, given, used, options, "cast", noise)
    if noise is not None:
        state = StochasticState(state, next_noise(noise))
    return frozen.complete(updates), state


def _conform(
    result: tuple[PyTree, PyTree],
    like: Call,
    used: Call,
    options: Options,
    on_drift: OnDrift,
    noise: Noise | None = None,
) -> list[PyTree]:
    """The updates and the state that `used` returned, in the types of `like`."""
    updates, new_state = result
    state = compare(like.state, new_state, "state")
    if state.changes and caller_can_widen():  # a loop around us will start these per-device
        state = state.retarget(lambda c: join_varying(c.before, c.after))

    def narrow(comparison: Comparison, change: Change) -> Narrow:
        stored = change.before.dtype == jnp.bfloat16 and change.after.kind == Kind.FLOAT
        if noise is None or comparison is not state or not stored:
            return astype
        return lambda x, _: round_stochastically(x, noise, np.uint32(change.position))

    def step(state: PyTree, grads: PyTree, params: PyTree) -> PyTree:
        return dataclasses.replace(used, state=state, grads=grads, params=params)()[1]

    cast_state, cast_updates = enforce(
        [state, _compare_updates(updates, like, options)],
        "the optimizer's output",
        on_drift=on_drift,
        suspect=Suspect(step, (used.state, used.grads, used.params), ("state", "grads", "params")),
        check_values=options.check_values,
        narrow=narrow,
    )
    return [cast_updates, cast_state]


def _compare_updates(updates: PyTree, like: Call, options: Options) -> Comparison:
    if options.updates_like is None:
        return with_dtypes(updates, lambda *_: None, "updates")
    use_params = options.updates_like == "params" and like.params is not None
    others = counterparts(updates, like.params if use_params else like.grads)
    return with_dtypes(updates, lambda position, _: dtype_of(others[position]), "updates")


def _unwrap(state: optax.OptState) -> tuple[optax.OptState, Noise]:
    if not isinstance(state, StochasticState):
        raise DriftError(
            f'with rounding="stochastic", the state also holds the noise, but update was given '
            f"a {type(state).__name__}. To continue from a bare optimizer's state: "
            "fresh = tx.init(params); fresh._replace(inner=stable_state.cast_like(state, "
            "fresh.inner))"
        )
    return state.inner, state.noise


def _add_advice(error: Exception, call: Call) -> None:
    if "smallest normal float16" in str(error):
        error.add_note("stable_state: stabilize(tx, state_dtype=jnp.float32) cures this.")
    elif not isinstance(error, DriftError):
        explain_missing_state(error, call.grads, call.state, call.params)
