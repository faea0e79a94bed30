"""The one path on which every entry point checks and repairs a tree."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
from jaxtyping import PyTree

from .._core.diff import Change, Comparison, compare
from .._core.rules import only_strengthened, refusal
from .._core.types import aval_of
from .._report.errors import Suspect, drift_error
from .convert import Narrow, astype, convert, guard_values
from .placement import place_like

OnDrift = Literal["cast", "raise"]


def enforce(
    comparisons: Sequence[Comparison],
    subject: str,
    *,
    on_drift: OnDrift = "cast",
    suspect: Suspect | None = None,
    check_values: bool = False,
    narrow: Callable[[Comparison, Change], Narrow] = lambda *_: astype,
) -> list[PyTree]:
    """Returns each compared tree in the types it should have, or raises one `DriftError`.

    `narrow` picks the function that changes a leaf's dtype.
    """
    repairs = [
        [c for c in comparison.changes if not only_strengthened(c.before, c.after)]
        for comparison in comparisons
    ]
    if any(comparison.mismatches for comparison in comparisons) or any(
        on_drift == "raise" or refusal(c.before, c.after) for changes in repairs for c in changes
    ):
        drifts = [drift for comparison in comparisons for drift in comparison.drifts()]
        drifts = [drift for drift in drifts if not only_strengthened(drift.before, drift.after)]
        raise drift_error(subject, drifts, suspect)

    trees = []
    for comparison, changes in zip(comparisons, repairs, strict=True):
        leaves = list(comparison.leaves)
        for change in changes:
            position, before, after = change
            leaves[position] = convert(leaves[position], after, before, narrow(comparison, change))
        if check_values:
            leaves = _guarded(comparison, leaves)
        trees.append(
            comparison.treedef.unflatten(leaves) if changes or check_values else comparison.tree
        )
    return trees


def cast_like(tree: PyTree, like: PyTree, *, check_values: bool = False) -> PyTree:
    """Gives `tree` the types of `like`, by the cast rules, or raises `DriftError`.

    Outside a trace, arrays also move to the devices of their counterparts, so a restored
    checkpoint runs on the program that was compiled for `like`.

    Args:
        tree: The values.
        like: A tree of the same structure: arrays, scalars or `ShapeDtypeStruct`s.
        check_values: Raise at run time if a cast overflows or wraps an integer.

    >>> ss.cast_like({"w": jnp.ones(2)}, {"w": jnp.zeros(2, jnp.bfloat16)})
    {'w': Array([1, 1], dtype=bfloat16)}
    """
    (cast,) = enforce([compare(like, tree, "tree")], "the tree", check_values=check_values)
    leaves, treedef = jax.tree.flatten(cast)
    return treedef.unflatten(map(place_like, leaves, jax.tree.leaves(like)))


def _guarded(comparison: Comparison, leaves: list[Any]) -> list[Any]:
    guarded = []
    for (keys, old), new in zip(jax.tree.leaves_with_path(comparison.tree), leaves, strict=True):
        if aval_of(old) is not None and not isinstance(old, jax.ShapeDtypeStruct):
            new = guard_values(old, new, comparison.root + jax.tree_util.keystr(keys))
        guarded.append(new)
    return guarded
