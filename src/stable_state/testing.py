"""Assertions for test suites. They work with any test framework."""

from collections.abc import Callable

import jax
from jaxtyping import PyTree

from ._core.arguments import check_callable, check_optimizer
from ._core.casting.enforce import made_strong
from ._core.messages.errors import DriftError, Replay, changed_in, with_causes
from ._core.messages.formatting import MOST_LISTED, Record, listing, spell_change
from ._core.messages.sites import refused_call
from ._core.pytrees.types import Optimizer
from ._core.tracing.trace import Failure, trace, try_trace
from ._core.user_steps.calling import Step, StepCall
from ._core.user_steps.carried import ArgumentNumbers
from ._diagnostics.explain import Explanation, hint_on_form, two_steps
from ._diagnostics.recompiles import Recompile, find_recompile, is_compiled
from ._diagnostics.refused import explain_refusal
from ._optimizer.inspection.parameters import default_grads

__all__ = ["assert_carry_invariant", "assert_compiles_once", "assert_state_invariant"]


def assert_carry_invariant(
    step: Step,
    carry: PyTree,
    *args: PyTree,
    has_aux: bool = False,
    carry_argnums: ArgumentNumbers = None,
    **kwargs: PyTree,
) -> None:
    """Asserts that `step` returns exactly the types of `carry`, weak types included.

    Two steps are traced and nothing is computed, so `ShapeDtypeStruct`s can stand in for arrays.

    Args:
        step: A function from `(carry, *args, **kwargs)` to the next carry.
        carry: The initial carry.
        *args: The other arguments of `step`. They need not be arrays.
        has_aux: Whether `step` returns `(carry, aux)`.
        carry_argnums: The positions of the carried arguments, for a step such as
            `step(model, opt_state, x)`, as in `explain`.
        **kwargs: The keyword arguments of `step`.

    Raises:
        AssertionError: If a leaf changes. The message names it, and the line that changed it.

    Examples:
        >>> ss.testing.assert_carry_invariant(lambda w: w / 2, jnp.ones(3))
    """
    __tracebackhide__ = True
    check_callable("step", step)
    call, carry = StepCall.of(step, (carry, *args), kwargs, has_aux, carry_argnums)
    _fail_on("the carry", lambda: two_steps(call.on(carry), most_blamed=MOST_LISTED))


def assert_state_invariant(
    tx: Optimizer,
    params: PyTree,
    grads: PyTree = None,
    **extra_args: PyTree,
) -> None:
    """Asserts that `tx.update` returns exactly the types that `tx.init` made.

    Two steps are traced and nothing is computed, so `ShapeDtypeStruct`s can stand in for arrays.

    Args:
        tx: The optimizer.
        params: The parameters.
        grads: The gradients. By default they have the types of the float parameters.
        **extra_args: Extra arguments for `update`, such as `value`.

    Raises:
        AssertionError: If a leaf of the state changes. The message names it, and the line that
            changed it.

    Examples:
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
        # The second step gets the result of `optax.apply_updates`, which is strongly typed.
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
    carry_argnums: ArgumentNumbers = None,
    steps: int = 3,
    **kwargs: PyTree,
) -> None:
    """Runs several jitted steps, and asserts that only the first one compiles.

    If `step` is already jitted or compiled, it runs as it is. It is given copies of the arrays, so
    it may donate them. One that calls a jitted step, and has no loop of its own, is run both as it
    is and under `jit`.

    Args:
        step: A function from `(carry, *args, **kwargs)` to the next carry.
        carry: The initial carry, with real arrays.
        *args: The other arguments of `step`. They need not be arrays.
        has_aux: Whether `step` returns `(carry, aux)`.
        carry_argnums: The positions of the carried arguments, for a step such as
            `step(model, opt_state, x)`, as in `explain`.
        steps: How many steps to run. It must be at least 2.
        **kwargs: The keyword arguments of `step`.

    Raises:
        AssertionError: If a later step compiles. The message names the leaves, and says whether
            their dtype, weak type, shape or placement changed.

    Examples:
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
    call, carry = StepCall.of(step, (carry, *args), kwargs, has_aux, carry_argnums)
    try:
        found = find_recompile(call, carry, steps)
    except DriftError as error:
        raise AssertionError(str(error)) from None
    except (TypeError, ValueError):
        _fail_on_refusal(call.on(carry))
        raise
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
    records = found.records
    if records:
        message = listing(changed_in(subject, len(records)), records[:MOST_LISTED], len(records))
        raise AssertionError("\n\n".join([message, *hint_on_form(records)]))


def _fail_on_refusal(call: Replay) -> None:
    """Fails if a loop inside the step refuses its types. Only a trace shows which loop it is."""
    __tracebackhide__ = True
    traced = try_trace(call.step, *call.arguments)
    if isinstance(traced, Failure) and refused_call(traced.error):
        raise AssertionError(str(explain_refusal(traced.error, call))) from None


def _recompile_message(found: Recompile, call: StepCall) -> str:
    outcome = "would need another program" if is_compiled(call.step) else "compiled again"
    headline = f"step {found.step} {outcome}"
    if not found.drifts:
        return (
            f"{headline}, though the carry kept its types and placement: look for a new "
            "function or static value that is made on each call"
        )
    causes = dict.fromkeys(spell_change(c) for drift in found.drifts for c in drift.changes)
    replay = call.on(found.carry)
    records = [Record(drift) for drift in found.drifts[:MOST_LISTED]]
    records = with_causes(records, replay, replay.retrace())
    headline += f", because step {found.step - 1} changed the carry's {' and '.join(causes)}"
    return "\n\n".join([listing(headline, records, len(found.drifts)), *hint_on_form(records)])
