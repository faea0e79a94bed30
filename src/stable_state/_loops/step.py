"""`stabilize_step`, for a step that runs under `jit` or in another library's loop."""

import functools
from collections.abc import Collection
from typing import TypeVar, cast

import jax
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from .._core.arguments import check_callable, check_choice, optional_flag
from .._core.casting.enforce import OnDrift
from .._core.casting.leaves import astype
from .._core.compat import any_staged
from .._core.pytrees.diff import compare
from .._core.pytrees.paths import by_path, with_leaves
from .._core.pytrees.rules import is_coarse
from .._core.pytrees.types import FLOAT32, Kind, aval_of, is_half, kind_of
from .._core.tracing.totals import totals_among
from .._core.tracing.trace import Failure, Trace, try_trace
from .._core.user_steps.calling import Step, StepCall, snapshot
from .._core.user_steps.nnx_objects import with_references_of
from .guard import CarryGuard
from .totals import trace_in_float32, warn_of_stalling

AnyStep = TypeVar("AnyStep", bound=Step)


def stabilize_step(
    step: AnyStep,
    *,
    has_aux: bool = False,
    on_drift: OnDrift | None = None,
    check_values: bool | None = None,
) -> AnyStep:
    """Wraps a step so that it returns a carry with the types that it was given.

    Use it with `jit`, or as the body of another library's loop. A leaf that comes in weakly typed
    may still be promoted, as those loops expect. Start from `settle` to prevent that. One that is
    only added to becomes float32 rather than half-precision, in which it would stall, or gets
    a `PrecisionWarning` if the step cannot take that. Flax NNX objects keep their identity, and
    are updated in place.

    Args:
        step: A function from `(carry, *args)` to the next carry.
        has_aux: Whether `step` returns `(carry, aux)`. The second value is passed through
            unchanged.
        on_drift: By default it casts back what loses nothing, float64 to float32, and integers,
            which are checked at run time. It refuses to round to half precision, to broadcast
            a computed value, and to make a boolean an integer. `"warn"` does the same, and warns
            of every cast. `"cast"` refuses none of those, and `"raise"` casts nothing.
        check_values: Which casts are checked at run time. By default it is those that could change
            an integer. `True` also checks floats for overflow, and `False` checks nothing.

    Returns:
        A function with the same signature as `step`. It raises `DriftError` if the carry changes in
        a way that it may not undo.

    Raises:
        ValueError: If an option is invalid.

    Examples:
        >>> step = ss.stabilize_step(lambda n, k: k)
        >>> step(jnp.int32(1), jnp.int8(2))
        Array(2, dtype=int32)
    """
    check_callable("step", step)
    if on_drift == "widen":
        raise ValueError(
            'on_drift="widen" needs the initial carry, which stabilize_step never sees. Start '
            "from stable_state.settle(step, carry, ...) instead"
        )
    check_choice("on_drift", on_drift, "cast", "raise", "warn", None)
    check_values = optional_flag("check_values", check_values)
    guard = CarryGuard("the carry of the step", on_drift or "safe", check_values)

    @functools.wraps(step, updated=())
    def stable_step(carry: PyTree, *args: PyTree, **kwargs: PyTree) -> PyTree:
        call = StepCall(step, args, kwargs, has_aux)
        carry = _with_strong_totals(call, carry)
        before = snapshot(carry)
        new, aux = call(carry)
        comparison = compare(before, new, "carry")
        if comparison.changes or comparison.mismatches:
            began_weak = {c.position for c in comparison.changes if c.before.weak_type}
            repaired = guard.cast_back_or_promote(comparison, lambda: call.on(before), began_weak)
            if any(c.before.weak_type and is_half(c.after.dtype) for c in comparison.changes):
                repaired = _in_float32(repaired, _totals(call, before, began_weak))
            new = with_references_of(new, repaired)
        return (new, aux) if has_aux else new

    return cast(AnyStep, stable_step)


def _with_strong_totals(call: StepCall, carry: PyTree) -> PyTree:
    """Makes the totals float32. In a loop's one trace, a weak float takes each term's dtype."""
    leaves = jax.tree.leaves(carry)
    avals = {i: aval_of(leaf) for i, leaf in enumerate(leaves) if any_staged([leaf])}
    weak = [i for i, x in avals.items() if x and x.weak_type and kind_of(x.dtype) == Kind.FLOAT]
    totals = _totals(call, carry, weak) if weak else []
    return with_references_of(carry, _in_float32(carry, totals)) if totals else carry


def _totals(call: StepCall, carry: PyTree, positions: Collection[int]) -> list[KeyPath]:
    """Returns the totals at these positions, unless the step cannot take them in float32."""
    replay = call.on(carry)
    traced = try_trace(replay.step, *replay.arguments)
    if isinstance(traced, Failure):
        return []
    totals = totals_among(traced, [k for i, k in enumerate(by_path(carry)) if i in positions])
    if not totals:
        return []
    wide = trace_in_float32(replay, totals)
    if isinstance(wide, Trace):
        # A half-precision copy of a total would have to be rounded, and would then differ from it.
        changes = compare(wide.arguments[0], wide.result).changes
        if not any(is_coarse(change.before, change.after) for change in changes):
            return totals
    warn_of_stalling(totals)
    return []


def _in_float32(carry: PyTree, totals: list[KeyPath]) -> PyTree:
    leaves = by_path(carry)
    return with_leaves(carry, {keys: astype(leaves[keys], FLOAT32) for keys in totals})
