"""What every caller of a user's step shares: reading its output, and holding its carry."""

import contextlib
import contextvars
import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
from jaxtyping import PyTree

from .._cast.enforce import OnDrift, enforce
from .._core.diff import Change, Comparison, Drift, compare, diff, one_level
from .._core.rules import join_dtypes, loses_precision
from .._report.errors import Suspect, drift_error, warn_precision
from .._report.text import count, join_truncated

Step = Callable[..., Any]

_can_widen = contextvars.ContextVar("can_widen", default=False)


@contextlib.contextmanager
def widening_caller() -> Iterator[None]:
    """Marks a trace whose caller can widen the initial carry and trace again."""
    token = _can_widen.set(True)
    try:
        yield
    finally:
        _can_widen.reset(token)


def caller_can_widen() -> bool:
    return _can_widen.get()


def copy_containers(tree: PyTree) -> PyTree:
    """The same leaves in new containers, so that a step that assigns into them hides nothing."""
    leaves, treedef = jax.tree.flatten(tree)
    return treedef.unflatten(leaves)


def split_pair(output: Any, requirement: str) -> tuple[Any, Any, Any]:
    """The two halves of a step's output, and the treedef that joins them."""
    items, treedef = one_level(output)
    if len(items) != 2:
        size = f" of {len(items)}" if isinstance(output, tuple | list | dict) else ""
        name = "an array" if isinstance(output, jax.Array) else type(output).__name__ + size
        raise TypeError(f"{requirement}, but it returned {name}")
    return items[0][1], items[1][1], treedef


def call_step(step: Step, carry: PyTree, args: Any, kwargs: Any, has_aux: bool) -> tuple[Any, Any]:
    """The new carry and the aux, with an error that says so if `has_aux` looks wrong."""
    output = step(copy_containers(carry), *args, **kwargs)
    if has_aux:
        new, aux, _ = split_pair(output, "with has_aux=True, step must return a pair (carry, aux)")
        check_half_of_pair(carry, new, output, "has_aux=True, but the step returns only its carry")
        return new, aux
    if isinstance(output, tuple | list) and len(output) == 2:
        structure = jax.tree.structure(carry)
        if jax.tree.structure(output) != structure and _resembles(output[0], carry):
            hint = ": the step seems to return (carry, aux), so pass has_aux=True"
            raise drift_error("the carry", compare(carry, output, "carry").drifts(), hint=hint)
    return output, None


def check_half_of_pair(carry: PyTree, half: PyTree, output: Any, mistake: str) -> None:
    """Catches a carry that is itself a pair being taken for `(carry, aux)`."""
    if type(output) is type(carry):
        structure = jax.tree.structure(carry)
        if jax.tree.structure(output) == structure != jax.tree.structure(half):
            raise drift_error(
                "the carry", compare(carry, half, "carry").drifts(), hint=f": {mistake}"
            )


def carry_only(step: Step, has_aux: bool) -> Step:
    return lambda carry, *args: call_step(step, carry, args, {}, has_aux)[0]


def argument_names(step: Step, number: int) -> tuple[str, ...]:
    """`carry`, then what the step calls its next `number` arguments."""
    try:
        parameters = list(inspect.signature(step).parameters.values())[1:]
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return ("carry", *(names[i] if i < len(names) else f"args[{i}]" for i in range(number)))


@dataclasses.dataclass
class CarryGuard:
    """Holds a carry to its types, and warns once of each leaf that this makes coarser."""

    subject: str
    on_drift: OnDrift
    _warned: set[Change] = dataclasses.field(default_factory=set)

    def hold(self, comparison: Comparison, suspect: Suspect) -> PyTree:
        if comparison.mismatches:  # the promotion of a Python scalar is no part of that fault
            faults = [drift for drift in comparison.mismatches if not _is_promotion(drift)]
            comparison = dataclasses.replace(comparison, mismatches=faults)
        (carry,) = enforce([comparison], self.subject, on_drift=self.on_drift, suspect=suspect)
        coarse = [c for c in comparison.changes if loses_precision(c.before, c.after)]
        if not self._warned.issuperset(coarse):
            drifts = comparison.drifts(coarse)
            leaves = [
                f"{d.path} ({c.after} -> {c.before})" for d, c in zip(drifts, coarse, strict=True)
            ]
            warn_precision(
                f"{self.subject} is narrowed on every step in "
                f"{count(len(leaves), 'leaf', 'leaves')}: {join_truncated(leaves, 5)}. Small increments "
                "will be rounded away. Start these leaves in float32 (stable_state.settle does "
                "that), or cast them yourself if the rounding is intended. For optimizer state, "
                "use stable_state.stabilize(tx, state_dtype=jnp.float32)."
            )
            self._warned.update(coarse)
        return carry

    def hold_loosely(
        self, comparison: Comparison, suspect: Suspect, free: Collection[int]
    ) -> PyTree:
        """Like `hold`, but the leaves at the `free` positions may be promoted.

        These began as Python scalars. Casting one back would turn a sum from `0` into 0.
        """
        loosened = comparison.retarget(
            lambda c: join_dtypes(c.before, c.after) if c.position in free else c.before
        )
        promoting = any(
            c.position in free and c.before.dtype != c.after.dtype for c in comparison.changes
        )
        if promoting and all(c.after.weak_type for c in loosened.changes):
            # A copy of a leaf that has yet to be promoted is no drift of its own.
            return enforce([loosened], self.subject, suspect=suspect)[0]
        return self.hold(loosened, suspect)


def _is_promotion(drift: Drift) -> bool:
    weak = getattr(drift.before, "weak_type", False)
    return weak and {"dtype", "weak_type"}.issuperset(drift.changes)


def _resembles(tree: PyTree, carry: PyTree) -> bool:
    """Whether `tree` is the carry, give or take slots that start as `None`."""
    return all(d.before == "None" for d in diff(carry, tree) if "structure" in d.changes)
