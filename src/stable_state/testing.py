"""Assertions for test suites. They need no test framework."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import PyTree

from ._cast.dtypes import made_strong
from ._core.tracing import trace
from ._core.types import Optimizer
from ._inspect.compiles import Recompile, find_recompile
from ._inspect.explain import two_steps
from ._optim.frozen import default_grads
from ._optim.stabilize import check_optimizer
from ._report.errors import DriftError, check_callable, with_causes
from ._report.text import MOST_LISTED, Record, count, listing
from ._step.calling import Step, argument_names, carry_only

__all__ = ["assert_carry_invariant", "assert_compiles_once", "assert_state_invariant"]


def assert_carry_invariant(step: Step, carry: PyTree, *args: Any, has_aux: bool = False) -> None:
    """Asserts that `step` returns exactly the types of `carry`, weak types included.

    Two steps are traced and nothing is computed, so `ShapeDtypeStruct`s will do.

    >>> ss.testing.assert_carry_invariant(lambda w: w / 2, jnp.ones(3))
    """
    __tracebackhide__ = True
    check_callable("step", step)
    advance, names = carry_only(step, has_aux), argument_names(step, len(args))
    _fail_on("the carry", lambda: two_steps(advance, carry, args, names, most_blamed=MOST_LISTED))


def assert_state_invariant(
    tx: Optimizer,
    params: PyTree,
    grads: PyTree = None,
    **extra_args: Any,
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

    def step(state: PyTree, grads: PyTree, params: PyTree, extra: dict[str, Any]) -> PyTree:
        return tx.update(grads, state, params, **(extra_args | extra))[1]

    def arguments(params: PyTree) -> tuple[PyTree, ...]:
        return default_grads(params) if grads is None else grads, params, arrays

    def find() -> list[Record]:
        # `optax.apply_updates` keeps each parameter's dtype, but makes it strong.
        applied = trace(made_strong, params).result
        state = trace(tx.init, params).result
        names = ("state", "grads", "params", "extra_args")
        return two_steps(
            step,
            state,
            arguments(params),
            names,
            second_args=arguments(applied),
            most_blamed=MOST_LISTED,
        )

    _fail_on("the optimizer state", find)


def assert_compiles_once(
    step: Step, carry: PyTree, *args: Any, has_aux: bool = False, steps: int = 3
) -> None:
    """Runs `steps` jitted steps, and asserts that only the first one compiles.

    A failure names the leaves and the cause: dtype, weak type, shape or placement. If
    `step` is already jitted it runs as it is, on copies, so donation consumes nothing.

    >>> ss.testing.assert_compiles_once(lambda w: w / 2, jnp.ones(3))
    """
    __tracebackhide__ = True
    check_callable("step", step)
    if not isinstance(steps, int) or steps < 2:
        raise ValueError(
            f"steps must be an integer of at least 2 to see a recompile, not {steps!r}"
        )
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves((carry, args))):
        raise TypeError("assert_compiles_once runs the step: pass arrays, not ShapeDtypeStructs")
    try:
        found = find_recompile(step, carry, args, has_aux, steps)
    except DriftError as error:
        raise AssertionError(str(error)) from None
    if found:
        raise AssertionError(_recompile_message(found, step, args, has_aux))


def _fail_on(subject: str, find: Callable[[], list[Record]]) -> None:
    __tracebackhide__ = True
    try:
        records = find()
    except DriftError as error:
        raise AssertionError(str(error)) from None
    if records:
        headline = f"{subject} changed in {count(len(records), 'place', 'places')}"
        raise AssertionError(listing(headline, records[:MOST_LISTED], len(records)))


def _recompile_message(found: Recompile, step: Step, args: Any, has_aux: bool) -> str:
    headline = f"step {found.step} compiled again"
    if not found.drifts:
        return (
            f"{headline}, though the carry kept its types and placement: look for a new "
            "function or static value that is made on each call"
        )
    causes = dict.fromkeys(c.replace("_", " ") for drift in found.drifts for c in drift.changes)
    records = with_causes(
        [Record(drift) for drift in found.drifts[:MOST_LISTED]],
        lambda: trace(carry_only(step, has_aux), found.carry, *args),
        argument_names(step, len(args)),
    )
    headline += f", because step {found.step - 1} changed the carry's {' and '.join(causes)}"
    return listing(headline, records, len(found.drifts))
