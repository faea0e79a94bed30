"""Holding trees to the types that they should have."""

from collections.abc import Sequence
from typing import Literal

from jaxtyping import PyTree

from .._core.diff import Change, Comparison, Drift
from .._core.rules import only_strengthened, refusal
from .._report.errors import DriftWarning, Suspect, drift_error, drift_message, warn
from .checks import check_casts
from .convert import convert

OnDrift = Literal["cast", "warn", "raise"]


def enforce(
    comparisons: Sequence[Comparison],
    subject: str,
    *,
    on_drift: OnDrift = "cast",
    suspect: Suspect | None = None,
    check_values: bool = False,
) -> list[PyTree]:
    """Returns each compared tree in the types it should have, or raises one `DriftError`."""
    vet(comparisons, subject, on_drift, suspect)
    trees = []
    for comparison in comparisons:
        tree = comparison.tree
        if changes := repairs(comparison):
            leaves = list(comparison.leaves)
            for position, before, after in changes:
                leaves[position] = convert(leaves[position], after, before)
            tree = comparison.treedef.unflatten(leaves)
        trees.append(check_casts(comparison.tree, tree, comparison.root) if check_values else tree)
    return trees


def vet(
    comparisons: Sequence[Comparison], subject: str, on_drift: OnDrift, suspect: Suspect | None
) -> None:
    """Raises or warns as `on_drift` asks, and repairs nothing."""
    if any(map(is_refused, comparisons)) or (
        on_drift == "raise" and any(map(repairs, comparisons))
    ):
        raise drift_error(subject, _drifts(comparisons), suspect)
    if on_drift == "warn" and (drifts := _drifts(comparisons)):
        warn(DriftWarning(drift_message(subject, drifts, suspect, ", and was cast back"), drifts))


def repairs(comparison: Comparison) -> list[Change]:
    return [c for c in comparison.changes if not only_strengthened(c.before, c.after)]


def is_refused(comparison: Comparison) -> bool:
    return bool(comparison.mismatches) or any(
        refusal(c.before, c.after) for c in comparison.changes
    )


def _drifts(comparisons: Sequence[Comparison]) -> list[Drift]:
    drifts = (drift for comparison in comparisons for drift in comparison.drifts())
    return [drift for drift in drifts if not only_strengthened(drift.before, drift.after)]
