"""Assertions for test suites. They work with any test framework."""

import contextlib

import jax
from jaxtyping import PyTree

from ._core.arguments import check_callable, check_optimizer
from ._core.casting.enforce import made_strong
from ._core.messages.errors import DriftError, Replay, changed_in
from ._core.messages.formatting import MOST_LISTED, listing
from ._core.messages.sites import refused_call
from ._core.pytrees.rules import leniency
from ._core.pytrees.types import Optimizer
from ._core.tracing.trace import Failure, trace, try_trace
from ._core.user_steps.calling import Step, StepCall
from ._core.user_steps.carried import ArgumentNumbers
from ._diagnostics.compile_log import failing_on_recompiles
from ._diagnostics.cures import Form, loop_accepts, spell_cures
from ._diagnostics.explain import hint_on_form, two_steps
from ._diagnostics.recompiles import describe_recompile
from ._diagnostics.refused import explain_refusal
from ._optimizer.inspection.parameters import default_grads

__all__ = [
    "assert_carry_invariant",
    "assert_compiles_once",
    "assert_no_recompiles",
    "assert_state_invariant",
]

_ONLY_WEAK = (
    "jax.lax.scan accepts this step, as only weak types are involved, but a Python loop around jit "
    "compiles it twice. To pass what scan accepts, give this assertion check_weak_types=False."
)


def assert_carry_invariant(
    step: Step,
    carry: PyTree,
    *args: PyTree,
    has_aux: bool = False,
    carry_argnums: ArgumentNumbers = None,
    check_weak_types: bool = True,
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
        check_weak_types: With `False`, a step passes if `jax.lax.scan` accepts it. A leaf may then
            turn weak or strong, and a Python number may be promoted.
        **kwargs: The keyword arguments of `step`.

    Raises:
        AssertionError: If a leaf changes. The message names it, and the line that changed it.

    Examples:
        >>> ss.testing.assert_carry_invariant(lambda w: w / 2, jnp.ones(3))
    """
    __tracebackhide__ = True
    check_callable("step", step)
    call, carry = StepCall.of(step, (carry, *args), kwargs, has_aux, carry_argnums)
    _fail_on_drift("the carry", call.on(carry), Form(call.options), check_weak_types)


def assert_state_invariant(
    tx: Optimizer,
    params: PyTree,
    grads: PyTree = None,
    *,
    check_weak_types: bool = True,
    **extra_args: PyTree,
) -> None:
    """Asserts that `tx.update` returns exactly the types that `tx.init` made.

    Two steps are traced and nothing is computed, so `ShapeDtypeStruct`s can stand in for arrays.

    Args:
        tx: The optimizer.
        params: The parameters.
        grads: The gradients. By default they have the types of the float parameters.
        check_weak_types: With `False`, an optimizer passes if `jax.lax.scan` accepts its `update`.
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

    try:
        state = trace(tx.init, params).result
    except DriftError as error:
        raise AssertionError(str(error)) from None
    call = Replay(step, (state, *arguments(params)), ("state", "grads", "params", "extra_args"))
    form = Form(meaning="carry is the state, and step is lambda s: tx.update(grads, s, params)[1]")
    # The second step gets the result of `optax.apply_updates`, which is strongly typed.
    applied = arguments(trace(made_strong, params).result)
    _fail_on_drift("the optimizer state", call, form, check_weak_types, applied)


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

    If `step` is already jitted or compiled, it runs as it is, and otherwise under a `jit` of ours.
    It is given copies of its arguments, NNX objects and refs included, so it may donate or change
    them. It also fails if a Python number in the carry changes, and is static in a jitted function
    that the step calls.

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
        report = describe_recompile(call, carry, steps)
    except DriftError as error:
        raise AssertionError(str(error)) from None
    except (TypeError, ValueError):
        _fail_on_refusal(call.on(carry))
        raise
    if report:
        raise AssertionError(report)


def assert_no_recompiles() -> "contextlib._GeneratorContextManager[None]":
    """Asserts that no jitted function compiles twice in this block, whoever calls it.

    It is a context manager and a decorator, and prints nothing. It fails when the block ends, if a
    function has compiled again for arguments of the same shapes: a dtype, a weak type, a static
    value or a placement has changed, or one call has run a function that is made anew each
    time. First compiles, other shapes and eager operations pass.

    It reads JAX's log of this thread, so it cannot see a program that is already in JAX's cache.

    Returns:
        A context manager.

    Raises:
        AssertionError: If a function compiles again. The message names it, and quotes JAX's account
            of the argument that changed. It also fails if it cannot read JAX's log.

    Examples:
        >>> import jax
        >>> halve = jax.jit(lambda w: w / 2)
        >>> with ss.testing.assert_no_recompiles():
        ...     halve(halve(jnp.ones(2)))
        Array([0.25, 0.25], dtype=float32)
    """
    return failing_on_recompiles()


def _fail_on_drift(
    subject: str, call: Replay, form: Form, check_weak_types: bool, second_args: PyTree = None
) -> None:
    __tracebackhide__ = True
    try:
        found = two_steps(call, form, second_args, MOST_LISTED, check_weak_types)
    except DriftError as error:
        raise AssertionError(str(error)) from None
    if found.refused:
        raise AssertionError(str(found.refused))
    if records := found.records:
        message = listing(changed_in(subject, len(records)), records[:MOST_LISTED], len(records))
        may_pass = all(leniency(x.drift) for x in records if x.step == 1) and loop_accepts(call)
        advice = [*hint_on_form(records), *[_ONLY_WEAK] * may_pass, *spell_cures(found.cures)]
        raise AssertionError("\n\n".join([message, *advice]))


def _fail_on_refusal(call: Replay) -> None:
    """Fails if a loop inside the step refuses its types. Only a trace shows which loop it is."""
    __tracebackhide__ = True
    traced = try_trace(call.step, *call.arguments)
    if isinstance(traced, Failure) and refused_call(traced.error):
        raise AssertionError(str(explain_refusal(traced.error, call))) from None
