"""Curing mixed dtypes that make an optimizer raise inside its own `update`.

Such an optimizer has a `cond` or a loop that no cast afterwards can reach, so it is run
again in wider floats. An attempt that fails must leave no side effect behind: in a trace it
is traced apart and inlined on success, and outside one it is first rehearsed abstractly.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from .. import _compat
from .._cast.dtypes import floats_like, is_narrower
from .._core.diff import compare
from .._core.tracing import trace
from .._report.errors import DriftError, drift_error
from .._step.memo import memo_of
from .calls import Call
from .purity import is_stock_optax

Result = tuple[PyTree, PyTree]
Attempt = Callable[[Call], Call]

_OTHER_TYPE_ERRORS = (DriftError, jax.errors.JAXTypeError)


def run_update(
    call: Call, dtypes: set[Any], *, staged: bool, allow_promotion: bool
) -> tuple[Result, Call]:
    """The updates and the new state, and the form of the call that gave them.

    `dtypes` holds those of the caller's inputs, and `staged` says if any is being traced.
    """
    if call.dtype is None and not any(is_narrower(dtype, _default_float()) for dtype in dtypes):
        return call(), call
    result, used = _in_trace(call) if staged else _eagerly(call, allow_promotion)
    if used is not call and not allow_promotion:
        raise _would_have_promoted(call)
    return result, used


def _default_float() -> Any:
    return jax.dtypes.canonicalize_dtype(jnp.float64)


def _promoted(call: Call) -> Call:
    return call.promoted(_default_float())


def _promoted_as_init_would(call: Call) -> Call:
    """Leaves alone the state whose dtype the optimizer pins, such as a `mu_dtype`."""
    wide = _promoted(call)
    try:
        template = trace(call.tx.init, wide.grads if wide.params is None else wide.params).result
    except Exception:  # `init` may need the parameters, which were not passed
        return wide
    return dataclasses.replace(wide, state=floats_like(call.state, template))


_ATTEMPTS: tuple[Attempt, ...] = (lambda call: call, _promoted_as_init_would, _promoted)


def _in_trace(call: Call) -> tuple[Result, Call]:
    # Tracing apart adds a third or more to the time, so it is spared where nothing could repeat.
    run = _outcome if is_stock_optax(call.tx, call.args, call.extra) else _outcome_apart
    for attempt in _ATTEMPTS:
        outcome = run(used := attempt(call))
        if not isinstance(outcome, type):
            return outcome, used
        if not _may_be_dtypes(outcome):
            return used(), used  # raises again, now with the user's own traceback
    return _run_or_raise(call)


def _eagerly(call: Call, allow_promotion: bool) -> tuple[Result, Call]:
    # A rehearsal costs as much as the update, so its verdict is kept for the same dtypes.
    memo = memo_of(getattr(call.tx.update, "__self__", call.tx.update))
    memo = {} if memo is None else memo
    leaves = jax.tree.leaves((call.grads, call.state, call.params, call.extra))
    key = (_default_float(), *(getattr(leaf, "dtype", None) for leaf in leaves))
    attempt = memo.get(key) or next(
        (a for a in _ATTEMPTS if not _fails_in_rehearsal(a(call))), None
    )
    if attempt is None:  # tracing itself may be what it objects to
        outcome = _outcome(call)
        return _run_or_raise(call) if isinstance(outcome, type) else (outcome, call)
    used = attempt(call)
    if used is not call and not allow_promotion:
        raise _would_have_promoted(call)
    result = used()
    memo[key] = attempt
    return result, used


def _run_or_raise(call: Call) -> tuple[Result, Call]:
    """Lets the optimizer raise whatever is still wrong once the dtypes agree."""
    used = _promoted_as_init_would(call)
    return used(), used


def _outcome(call: Call) -> Result | type[Exception]:
    """The result, or the class of the error.

    No error may leave a trace of ours: JAX never frees what an aborted trace closed over.
    """
    try:
        return call()
    except Exception as error:
        return type(error)


def _outcome_apart(call: Call) -> Result | type[Exception]:
    """Like `_outcome`, but a failure leaves nothing in the enclosing jaxpr."""
    statics = []

    @_compat.inlined_jit
    def arrays() -> PyTree:
        dynamic, static = eqx.partition(_outcome(call), eqx.is_array)
        statics.append(static)
        return dynamic

    arrays.trace()
    return statics[0] if isinstance(statics[0], type) else eqx.combine(arrays(), statics[0])


def _fails_in_rehearsal(call: Call) -> bool:
    outcome = trace(lambda: _outcome(call)).result
    return isinstance(outcome, type) and _may_be_dtypes(outcome)


def _may_be_dtypes(error: type[Exception]) -> bool:
    return issubclass(error, TypeError) and not issubclass(error, _OTHER_TYPE_ERRORS)


def _would_have_promoted(call: Call) -> DriftError:
    wide = _promoted(call)
    drifts = [
        drift
        for name in ("state", "grads", "params")
        for drift in compare(getattr(call, name), getattr(wide, name), name).drifts()
    ]
    return drift_error(
        "the optimizer raises on this mix of dtypes, and would run with its inputs", drifts
    )
