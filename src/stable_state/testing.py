"""Assertions for test suites. They need no test framework."""

from collections.abc import Callable

import jax
from jaxtyping import PyTree

from ._cast.enforce import made_strong
from ._core.tracing import trace
from ._core.types import Optimizer
from ._inspect.compilations import Recompile, find_recompile, is_compiled
from ._inspect.explain import Explanation, two_steps, watch_hint
from ._optim.frozen import default_grads
from ._optim.stabilize import check_optimizer
from ._report.errors import DriftError, Replay, changed_in, check_callable, with_causes
from ._report.formatting import MOST_LISTED, Record, listing
from ._step.calling import Step, StepCall

__all__ = ["assert_carry_invariant", "assert_compiles_once", "assert_state_invariant"]


def assert_carry_invariant(
    step: Step, carry: PyTree, *args: PyTree, has_aux: bool = False, **kwargs: PyTree
) -> None:
    """Asserts that `step` returns exactly the types of `carry`, weak types included.

    Two steps are traced and nothing is computed, so `ShapeDtypeStruct`s will do. `args` and
    `kwargs` go to the step, and may be static.

    >>> ss.testing.assert_carry_invariant(lambda w: w / 2, jnp.ones(3))
    """
    __tracebackhide__ = True
    check_callable("step", step)
    call = StepCall(step, args, kwargs, has_aux)
    _fail_on("the carry", lambda: two_steps(call.on(carry), most_blamed=MOST_LISTED))


def assert_state_invariant(
    tx: Optimizer,
    params: PyTree,
    grads: PyTree = None,
    **extra_args: PyTree,
) -> None:
    """Asserts that `tx.update` returns exactly the types that `tx.init(params)` made.

    Two steps are traced and nothing is computed, so `ShapeDtypeStruct`s will do. `grads`
    defaults to the types of the float parameters, and `extra_args` go to `update`.

    >>> ss.testing.assert_state_invariant(optax.adam(0.1), {"w": jnp.ones(3)})
    """
    __tracebackhide__ = True
    check_optimizer(tx)
    # Python scalars and functions stay as they are, as they would inside a jitted step.
    arrays = {k: v for k, v in extra_args.items() if not isinstance(v, bool | int | float)}

    def step(state: PyTree, grads: PyTree, params: PyTree, extra: dict[str, PyTree]) -> PyTree:
        return tx.update(grads, state, params, **(extra_args | extra))[1]

    def arguments(params: PyTree) -> tuple[PyTree, ...]:
        return default_grads(params) if grads is None else grads, params, arrays

    def find() -> Explanation:
        # `optax.apply_updates` keeps each parameter's dtype, but makes it strong.
        applied = trace(made_strong, params).result
        state = trace(tx.init, params).result
        names = ("state", "grads", "params", "extra_args")
        call = Replay(step, (state, *arguments(params)), names)
        return two_steps(call, second_args=arguments(applied), most_blamed=MOST_LISTED)

    _fail_on("the optimizer state", find)


def assert_compiles_once(
    step: Step,
    carry: PyTree,
    *args: PyTree,
    has_aux: bool = False,
    steps: int = 3,
    **kwargs: PyTree,
) -> None:
    """Runs `steps` jitted steps, and asserts that only the first one compiles.

    A failure names the leaves and the cause: dtype, weak type, shape or placement. If
    `step` is already jitted or compiled it runs as it is, on copies, so donation consumes
    nothing. `args` and `kwargs` go to the step, and may be static.

    >>> ss.testing.assert_compiles_once(lambda w: w / 2, jnp.ones(3))
    """
    __tracebackhide__ = True
    check_callable("step", step)
    if not isinstance(steps, int) or steps < 2:
        raise ValueError(
            f"steps must be an integer of at least 2 to see a recompile, not {steps!r}"
        )
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves((carry, args, kwargs))):
        raise TypeError("assert_compiles_once runs the step: pass arrays, not ShapeDtypeStructs")
    call = StepCall(step, args, kwargs, has_aux)
    try:
        found = find_recompile(call, carry, steps)
    except DriftError as error:
        raise AssertionError(str(error)) from None
    if found:
        raise AssertionError(_recompile_message(found, call))


def _fail_on(subject: str, find: Callable[[], Explanation]) -> None:
    __tracebackhide__ = True
    try:
        found = find()
    except DriftError as error:
        raise AssertionError(str(error)) from None
    if found.refused:
        raise AssertionError(str(found.refused))
    if records := found.records:
        message = listing(changed_in(subject, len(records)), records[:MOST_LISTED], len(records))
        raise AssertionError("\n\n".join([message, *watch_hint(records)]))


def _recompile_message(found: Recompile, call: StepCall) -> str:
    outcome = "would need another program" if is_compiled(call.step) else "compiled again"
    headline = f"step {found.step} {outcome}"
    if not found.drifts:
        return (
            f"{headline}, though the carry kept its types and placement: look for a new "
            "function or static value that is made on each call"
        )
    causes = dict.fromkeys(c.replace("_", " ") for drift in found.drifts for c in drift.changes)
    replay = call.on(found.carry)
    records = [Record(drift) for drift in found.drifts[:MOST_LISTED]]
    records = with_causes(records, replay.retrace(), replay.names)
    headline += f", because step {found.step - 1} changed the carry's {' and '.join(causes)}"
    return "\n\n".join([listing(headline, records, len(found.drifts)), *watch_hint(records)])
