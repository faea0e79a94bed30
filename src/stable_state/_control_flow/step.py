"""`stabilize_step`, for a step that runs under `jit` or in another library's loop."""

import functools
from typing import TypeVar, cast

from jaxtyping import PyTree

from .._arguments import check_callable, check_choice, optional_flag
from .._casting.enforce import OnDrift
from .._pytrees.diff import compare
from .._steps.calling import Step, StepCall, snapshot, with_references_of
from .._steps.guard import CarryGuard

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
    may still be promoted, as those loops expect. Start from `settle` to prevent that. Flax NNX
    objects keep their identity, and are updated in place.

    Args:
        step: A function from `(carry, *args)` to the next carry.
        has_aux: Whether `step` returns `(carry, aux)`. The second value is passed through
            unchanged.
        on_drift: By default it casts back what loses nothing, float64 to float32, and integers,
            which are checked at run time. It refuses to round to half precision, and to broadcast
            a computed value. `"cast"` does those too, `"warn"` also warns of every cast, and
            `"raise"` casts nothing.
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
    guard = CarryGuard("the carry of the step", on_drift or "safe", check_values, lambda: step)

    @functools.wraps(step, updated=())
    def stable_step(carry: PyTree, *args: PyTree, **kwargs: PyTree) -> PyTree:
        before = snapshot(carry)
        call = StepCall(step, args, kwargs, has_aux)
        new, aux = call(carry)
        comparison = compare(before, new, "carry")
        if comparison.changes or comparison.mismatches:
            began_weak = {c.position for c in comparison.changes if c.before.weak_type}
            repaired = guard.cast_back_or_promote(comparison, lambda: call.on(before), began_weak)
            new = with_references_of(new, repaired)
        return (new, aux) if has_aux else new

    return cast(AnyStep, stable_step)
