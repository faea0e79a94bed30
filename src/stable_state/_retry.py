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

from . import _compat
from ._calls import Call
from ._diff import compare
from ._dtypes import floats_like, is_narrower
from ._errors import DriftError, drift_error
from ._memo import memo_of
from ._purity import is_stock_optax
from ._tracing import trace

Result = tuple[PyTree, PyTree]
Attempt = Callable[[Call], Call]


def run_update(
    call: Call, dtypes: set[Any], *, staged: bool, may_cure: bool
) -> tuple[Result, Call]:
    """The updates and the new state, and the form of the call that gave them.

    `dtypes` holds those of the caller's inputs, and `staged` says if any is being traced.
    """
    if call.dtype is None and not any(is_narrower(dtype, _default_float()) for dtype in dtypes):
        return call(), call
    result, used = _in_trace(call) if staged else _eagerly(call, may_cure)
    if used is not call and not may_cure:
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


def _first_to_succeed(run: Callable[[Attempt], Any]) -> Any:
    errors = []
    for attempt in _ATTEMPTS:
        try:
            return run(attempt)
        except (DriftError, jax.errors.JAXTypeError):
            raise
        except TypeError as error:
            errors.append(error)
    raise errors[1]  # what is still wrong once the dtypes agree


def _in_trace(call: Call) -> tuple[Result, Call]:
    # Inlining adds about 40% to the tracing time, so it is spared where nothing could repeat.
    harmless = is_stock_optax(call.tx, call.args, call.extra)

    def run(attempt: Attempt) -> tuple[Result, Call]:
        used, statics = attempt(call), []
        if harmless:
            return used(), used

        def arrays() -> Result:
            dynamic, static = eqx.partition(used(), eqx.is_array)
            statics.append(static)
            return dynamic

        return eqx.combine(_compat.trace_then_inline(arrays), statics[0]), used

    return _first_to_succeed(run)


def _eagerly(call: Call, may_cure: bool) -> tuple[Result, Call]:
    def run(attempt: Attempt) -> tuple[Result, Call]:
        used = attempt(call)
        if used is not call and not may_cure:
            raise _would_have_promoted(call)
        return used(), used

    def rehearse(attempt: Attempt) -> Attempt:
        trace(lambda: attempt(call)())
        return attempt

    # A rehearsal costs as much as the update, so its verdict is kept for the same dtypes.
    memo = memo_of(getattr(call.tx.update, "__self__", call.tx.update))
    memo = {} if memo is None else memo
    leaves = jax.tree.leaves((call.grads, call.state, call.params, call.extra))
    key = (_default_float(), *(getattr(leaf, "dtype", None) for leaf in leaves))
    if key not in memo:
        try:
            memo[key] = _first_to_succeed(rehearse)
        except Exception as error:
            if type(error) is not TypeError:  # it may only need concrete values
                return _first_to_succeed(run)
            try:
                return run(_ATTEMPTS[0])
            except TypeError:
                raise error from None
    return run(memo[key])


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
