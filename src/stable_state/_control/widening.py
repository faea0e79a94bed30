"""The types that a carry has to start in, so that a step's results fit it with nothing lost."""

from collections.abc import Callable, Mapping

import jax
import numpy as np
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from .._cast.checks import check_casts
from .._cast.convert import widen
from .._core.diff import Comparison
from .._core.joins import Value, join_dtypes, promote_types
from .._core.types import Leaf, LeafType

Literals = Callable[[], Mapping[KeyPath, np.ndarray]]  # asked for only when needed


def wider_dtypes(comparison: Comparison, literals: Literals) -> dict[int, LeafType]:
    """By position, the leaves whose dtype is too narrow for what the step returned.

    Weak leaves are promoted first, alone: until then, what is computed from them has a
    dtype that it will not keep.
    """
    changes = [c for c in comparison.changes if c.before.dtype != c.after.dtype]
    promoted = {i: promote_types(before, after) for i, before, after in changes if before.weak_type}
    wider = {
        c.position: t for c in changes if (t := promoted.get(c.position, c.before)) != c.before
    }
    if wider:
        return wider
    known = literals() if any(c.after.weak_type for c in changes) else {}
    for (position, before, after), drift in zip(changes, comparison.drifts(changes), strict=True):
        target = join_dtypes([Value(before), Value(after, known.get(drift.keys))])
        if target.dtype != before.dtype:
            wider[position] = target
    return wider


def holding(target: LeafType, initial: Leaf) -> LeafType:
    """`target`, made wider still if it could not hold this initial value."""
    value = Value.of(initial)
    return target if value.fits(target.dtype) else join_dtypes([Value(target), value])


def widened(carry: PyTree, targets: Mapping[int, LeafType], *, checked: bool) -> PyTree:
    """Where no dtype holds every value of a leaf's old one, `checked` looks at the values."""
    leaves, treedef = jax.tree.flatten(carry)
    leaves = [widen(x, targets[i]) if i in targets else x for i, x in enumerate(leaves)]
    wider = treedef.unflatten(leaves)
    return check_casts(carry, wider, "carry") if checked else wider
