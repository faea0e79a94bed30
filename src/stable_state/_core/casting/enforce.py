"""Casting whole trees to the types that they should have."""

from collections.abc import Collection, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from ..messages.errors import (
    Advise,
    DriftOverflowError,
    DriftWarning,
    Replay,
    drift_error,
    drift_message,
    warn,
)
from ..pytrees.diff import Change, ChooseDtype, Comparison, Drift, compare_dtypes
from ..pytrees.rules import only_strengthened, refusal
from ..pytrees.types import (
    DType,
    Kind,
    Leaf,
    aval_of,
    dtype_of,
    is_narrower,
    is_python_scalar,
    kind_of,
)
from .checks import check_casts
from .leaves import astype, convert

OnDrift = Literal["cast", "warn", "raise"]


def enforce(
    comparisons: Sequence[Comparison],
    subject: str,
    *,
    on_drift: OnDrift = "cast",
    replay: Replay | None = None,
    check_values: bool | None = False,
) -> list[PyTree]:
    """Casts each compared tree back to its old types, or raises one `DriftError` for them all."""
    report(comparisons, subject, on_drift, replay)
    trees = []
    for comparison in comparisons:
        tree = comparison.tree
        if changes := repairs(comparison):
            leaves = list(comparison.leaves)
            for change in changes:
                leaves[change.position] = _cast_back(comparison, change)
            tree = comparison.treedef.unflatten(leaves)
        if changes or check_values:
            tree = check_casts(comparison.tree, tree, comparison.root, check_values)
        trees.append(tree)
    return trees


def _cast_back(comparison: Comparison, change: Change) -> Leaf:
    """Returns the changed leaf in its old type."""
    leaf = comparison.leaves[change.position]
    try:
        return convert(leaf, change.after, change.before)
    except OverflowError:
        (drift,) = comparison.drifts([change])
        raise DriftOverflowError(
            f"{drift.path or '<root>'} is {leaf}, which does not fit in {change.before.dtype}. Use "
            "a value in the range of that dtype, or give the leaf a wider or a signed dtype.",
            [drift],
        ) from None


def report(
    comparisons: Sequence[Comparison],
    subject: str,
    on_drift: OnDrift,
    replay: Replay | None,
    advise: Advise | None = None,
) -> None:
    """Raises or warns as `on_drift` asks, without casting anything."""
    refused = any(is_refused(comparison) for comparison in comparisons)
    if refused or (on_drift == "raise" and any(repairs(each) for each in comparisons)):
        raise drift_error(subject, _drifts(comparisons), replay, advise=advise)
    drifts = _drifts(comparisons) if on_drift == "warn" else []
    if drifts:
        message = drift_message(subject, drifts, replay, ", and was cast back", advise)
        warn(DriftWarning(message, drifts))


def repairs(comparison: Comparison) -> list[Change]:
    return [c for c in comparison.changes if not only_strengthened(c.before, c.after)]


def is_refused(comparison: Comparison) -> bool:
    return bool(comparison.mismatches) or any(
        refusal(c.before, c.after) for c in comparison.changes
    )


def _drifts(comparisons: Sequence[Comparison]) -> list[Drift]:
    drifts = (drift for comparison in comparisons for drift in comparison.drifts())
    return [drift for drift in drifts if not only_strengthened(drift.before, drift.after)]


def recast(tree: PyTree, choose: ChooseDtype) -> PyTree:
    return enforce([compare_dtypes(tree, choose)], "the tree")[0]


def promote(tree: PyTree, dtype: DType, except_at: Collection[int] = ()) -> PyTree:
    """Widens each float to at least `dtype`, except at these positions. Complex stays complex."""

    def choose(position: int, own: DType) -> DType | None:
        if position in except_at or not is_narrower(own, dtype):
            return None
        return jnp.dtype(jnp.complex128) if kind_of(own) == Kind.COMPLEX else dtype

    return recast(tree, choose)


def made_strong(tree: PyTree) -> PyTree:
    def strengthen(leaf: Leaf) -> Leaf:
        aval = aval_of(leaf)
        if aval is not None and (aval.weak_type or is_python_scalar(leaf)):
            return astype(leaf, aval.dtype)
        return leaf

    return jax.tree.map(strengthen, tree)


def floats_like(tree: PyTree, like: PyTree) -> PyTree:
    """Gives each float the dtype that it has in `like`, if the trees have the same shapes."""
    if not same_form(tree, like):
        return tree
    leaves = jax.tree.leaves(like)

    def choose(position: int, own: DType) -> DType | None:
        target = dtype_of(leaves[position])
        return target if kind_of(target) == kind_of(own) >= Kind.FLOAT else None

    return recast(tree, choose)


def same_form(a: PyTree, b: PyTree) -> bool:
    """Whether two trees have the same structure and the same shapes."""
    a_leaves, a_treedef = jax.tree.flatten(a)
    b_leaves, b_treedef = jax.tree.flatten(b)
    return a_treedef == b_treedef and all(
        getattr(x, "shape", ()) == getattr(y, "shape", ())
        for x, y in zip(a_leaves, b_leaves, strict=True)
    )
