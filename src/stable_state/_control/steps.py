"""`stabilize_step`: a body for `jit`, or for anyone else's loop."""

import functools
from typing import TypeVar, cast

from jaxtyping import PyTree

from .._cast.enforce import OnDrift
from .._core.diff import compare
from .._report.errors import check_callable, check_choice, check_flag
from .._step.calling import Step, StepCall
from .._step.guard import CarryGuard
from .._step.mutables import snapshot, with_references_of

AnyStep = TypeVar("AnyStep", bound=Step)


def stabilize_step(
    step: AnyStep, *, has_aux: bool = False, on_drift: OnDrift = "cast", check_values: bool = False
) -> AnyStep:
    """Wraps `step(carry, *args)` so that it returns a carry of the type it was given.

    This is for `jit` and for other libraries' loops. A leaf that comes in weakly typed
    may still be promoted, as those loops expect; `settle` prevents that. Flax NNX objects
    keep their identity, and are updated in place.

    Args:
        step: Returns the new carry, or `(carry, aux)` with `has_aux=True`.
        has_aux: Whether `step` returns a second value, which passes through untouched.
        on_drift: `"cast"` casts back, with a warning if that can change a value. `"warn"`
            also reports every other repair. `"raise"` repairs nothing.
        check_values: Raise at run time if a cast overflows, or changes an integer.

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
    check_choice("on_drift", on_drift, "cast", "raise", "warn")
    check_flag("check_values", check_values)
    advice = "To lose nothing, start from stable_state.settle(...)."
    guard = CarryGuard("the carry of the step", on_drift, check_values, advice, lambda: step)

    @functools.wraps(step, updated=())
    def stable_step(carry: PyTree, *args: PyTree, **kwargs: PyTree) -> PyTree:
        before, call = snapshot(carry), StepCall(step, args, kwargs, has_aux)
        new, aux = call(carry)
        comparison = compare(before, new, "carry")
        if comparison.changes or comparison.mismatches:
            free = {c.position for c in comparison.changes if c.before.weak_type}
            new = with_references_of(
                new, guard.hold_loosely(comparison, lambda: call.on(before), free)
            )
        return (new, aux) if has_aux else new

    return cast(AnyStep, stable_step)
