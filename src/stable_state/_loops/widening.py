"""Finding and applying the wider types that a carry needs, for the loops and for `settle`."""

from collections.abc import Callable, Mapping

import jax
import numpy as np
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from .._core.casting.checks import check_casts
from .._core.casting.leaves import widen
from .._core.messages.formatting import join_truncated
from .._core.pytrees.diff import Comparison, compare
from .._core.pytrees.rules import Value, join_dtypes, mixes_flag_and_integer, promote_types
from .._core.pytrees.types import Leaf, LeafType, is_half

Literals = Callable[[], Mapping[KeyPath, np.ndarray]]  # Finding them can take a trace.


def wider_dtypes(comparison: Comparison, literals: Literals) -> dict[int, LeafType]:
    """Returns a new type, by position, for each leaf that is too narrow for what the step returned.

    If any weak leaf is promoted, only those are returned. Whatever is computed from a weak leaf may
    get another dtype on the next pass, so it is too early to widen that.
    """
    changes = [
        c
        for c in comparison.changes
        if c.before.dtype != c.after.dtype and not mixes_flag_and_integer([c.before, c.after])
    ]
    wider = {
        position: promote_types(before, after)
        for position, before, after in changes
        if before.weak_type and promote_types(before, after) != before
    }
    if wider:
        return wider
    known = literals() if any(c.after.weak_type for c in changes) else {}
    for (position, before, after), drift in zip(changes, comparison.drifts(changes), strict=True):
        target = join_dtypes([Value(before), Value(after, known.get(drift.keys))])
        if target.dtype != before.dtype:
            wider[position] = target
    return wider


def widened_to_hold(target: LeafType, initial: Leaf) -> LeafType:
    """Returns `target`, or a wider type if `target` cannot hold the initial value."""
    value = Value.of(initial)
    return target if value.fits(target.dtype) else join_dtypes([Value(target), value])


def widened(carry: PyTree, targets: Mapping[int, LeafType], check_values: bool | None) -> PyTree:
    """Casts the leaves to their targets, which are given by position."""
    leaves, treedef = jax.tree.flatten(carry)
    leaves = [widen(x, targets[i]) if i in targets else x for i, x in enumerate(leaves)]
    wider = treedef.unflatten(leaves)
    return check_casts(carry, wider, "carry", check_values)


def note_widening(error: Exception, start: PyTree, wider: PyTree) -> None:
    """Adds to an error of the user's step that it was given a wider carry than the user's own."""
    comparison = compare(start, wider, "carry")
    # A Python float that takes a half-precision dtype, as it does in `lax`, has not become wider.
    changes = [c for c in comparison.changes if not (c.before.weak_type and is_half(c.after.dtype))]
    drifts = comparison.drifts(changes)
    if drifts:
        leaves = join_truncated([f"{d.path} from {d.before} to {d.after}" for d in drifts], 5)
        error.add_note(
            f"This was raised after stable_state had widened {leaves}, because the step returns a "
            "wider type. Return the old type from the step, or cast the leaf where it is used."
        )
