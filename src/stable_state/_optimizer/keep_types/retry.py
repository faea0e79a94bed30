"""Running the inner optimizer's `update` again, in wider floats, if it raises on mixed dtypes.

Optimizers that use `lax.cond` or `lax.while_loop` raise a `TypeError` before any cast could help
(https://github.com/google-deepmind/optax/issues/1038).
Each attempt is traced before it is run, so that a failed one has no effect.
"""

import dataclasses
from collections.abc import Callable, Iterator

import jax

from ..._core import compat
from ..._core.casting.enforce import OnDrift, recast
from ..._core.messages.errors import DriftError, DriftWarning, drift_error, drift_message, warn
from ..._core.pytrees.diff import Drift, compare
from ..._core.pytrees.partition import partition
from ..._core.pytrees.paths import Names, by_names
from ..._core.pytrees.types import (
    DType,
    Kind,
    default_float,
    is_narrower,
    kind_of,
)
from ..._core.tracing.trace import Failure, attempt, try_trace
from .call import Call, Result
from .pinned import pinned_dtypes

Run = Callable[[], Result]

_PROMOTED = "the optimizer raises on this mix of dtypes, and would run with its inputs"


def run_update(call: Call, on_drift: OnDrift, is_promoted: bool) -> tuple[Result, Call]:
    """Returns the updates and the new state, and the call that gave them.

    If the caller has promoted the state, its dtypes no longer show which the optimizer pins.
    """
    dtypes = {*call.float_dtypes, *(_pinned(call).values() if is_promoted else ())}
    if not any(is_narrower(dtype, default_float()) for dtype in dtypes):
        return call(), call

    staged = compat.any_staged(call.leaves)
    for candidate in _candidates(call):
        run = _trace_apart(candidate) if staged else _trace_first(candidate)
        if _may_be_dtypes(run):
            continue
        if isinstance(run, Failure):
            # Either the user should see this error, or the call needs values and not tracers.
            return candidate(), candidate
        if candidate is not call:
            _report_promotion(call, on_drift)
        return run(), candidate
    if not staged:
        result = attempt(call)
        if not isinstance(result, Failure):  # It was the tracing that the optimizer objected to.
            return result, call
    candidate = _promoted_as_init_would(call)
    return candidate(), candidate  # This raises whatever is still wrong once the dtypes agree.


def _report_promotion(call: Call, on_drift: OnDrift) -> None:
    if on_drift == "cast":
        return
    wide = _promoted_as_init_would(call)
    drifts = [
        drift
        for name in ("state", "grads", "params")
        for drift in compare(getattr(call, name), getattr(wide, name), name).drifts()
    ]
    if on_drift == "raise":
        raise drift_error(_PROMOTED, drifts, advise=_leave_it_to_us)
    warn(DriftWarning(drift_message(_PROMOTED, drifts, None, "", _leave_it_to_us), drifts))


def _leave_it_to_us(_: Drift) -> str:
    return "leave out on_drift, and stabilize promotes them and casts the results back"


def _candidates(call: Call) -> Iterator[Call]:
    yield call
    yield _promoted_as_init_would(call)
    yield call.promoted(default_float())


def _promoted_as_init_would(call: Call) -> Call:
    """Promotes the call, except for state whose dtype the optimizer pins."""
    wide = call.promoted(default_float())
    pinned = _pinned(call)
    if not pinned:
        return wide
    dtypes = [pinned.get(names) for names in by_names(call.state)]

    def choose(position: int, own: DType) -> DType | None:
        return dtypes[position] if kind_of(dtypes[position]) == kind_of(own) >= Kind.FLOAT else None

    return dataclasses.replace(wide, state=recast(call.state, choose))


def _pinned(call: Call) -> dict[Names, DType | None]:
    return pinned_dtypes(call.tx, call.non_floats.model, call.state)


def _trace_apart(call: Call) -> Run | Failure:
    """Traces the call so that a failure leaves nothing in the enclosing jaxpr.

    The function that is returned adds the traced equations to that jaxpr, without tracing again.
    """
    outcomes = []

    @compat.inlined_jit
    def arrays() -> list[jax.Array]:
        result = attempt(call)
        if isinstance(result, Failure):
            # The error's traceback holds tracers, so only the kind of error is kept.
            outcomes.append(Failure(TypeError() if _may_be_dtypes(result) else Exception()))
            return []
        traced, combine = partition(result, lambda leaf: isinstance(leaf, jax.Array))
        outcomes.append(combine)
        return traced

    arrays.trace()
    return outcomes[0] if isinstance(outcomes[0], Failure) else lambda: outcomes[0](arrays())


def _trace_first(call: Call) -> Run | Failure:
    traced = try_trace(call)
    return traced if isinstance(traced, Failure) else call


def _may_be_dtypes(outcome: object) -> bool:
    error = outcome.error if isinstance(outcome, Failure) else None
    if isinstance(error, DriftError | jax.errors.JAXTypeError):
        return False
    return isinstance(error, TypeError)
