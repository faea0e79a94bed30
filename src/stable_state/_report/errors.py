"""The error and the warning, and how each is put together."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jaxtyping import PyTree

from .._blame.causes import find_causes
from .._core.diff import Drift
from .._core.frames import user_stacklevel
from .._core.rules import refusal_of
from .._core.tracing import Trace, trace
from .text import MOST_LISTED, Record, count, listing

# Blame traces the step again, which would make an error about a huge tree slow.
_MOST_LEAVES_TO_RETRACE = 5_000


class DriftError(TypeError):
    """A tree changed in a way that cannot, or may not, be repaired.

    Attributes:
        drifts: Every `Drift`, including those that the message only counts.
    """

    __module__ = "stable_state"

    def __init__(self, message: str, drifts: Iterable[Drift] = ()) -> None:
        super().__init__(message)
        self.drifts = tuple(drifts)


class PrecisionWarning(UserWarning):
    """Values are held in a float too coarse for them, such as a bf16 accumulator."""

    __module__ = "stable_state"


class Suspect(NamedTuple):
    """A call to trace again if its result drifts from its first argument."""

    step: Callable[..., PyTree]
    arguments: tuple[PyTree, ...]
    names: tuple[str, ...]


def drift_error(
    subject: str, drifts: Sequence[Drift], suspect: Suspect | None = None, hint: str = ""
) -> DriftError:
    """Lists the drifts, those that no cast could repair first."""
    ordered = sorted(drifts, key=lambda drift: refusal_of(drift) is None)
    records = [Record(drift) for drift in ordered[:MOST_LISTED]]
    if suspect and len(jax.tree.leaves(suspect.arguments)) <= _MOST_LEAVES_TO_RETRACE:
        records = with_causes(
            records, lambda: trace(suspect.step, *suspect.arguments), suspect.names
        )
    headline = f"{subject} changed in {count(len(drifts), 'place', 'places')}"
    return DriftError(listing(headline + hint, records, len(drifts)), ordered)


def with_causes(
    records: list[Record], get_trace: Callable[[], Trace], names: Sequence[str]
) -> list[Record]:
    """Adds a cause to each record of the first argument's array leaves, where it can."""
    wanted = [
        i
        for i, (drift, _, _) in enumerate(records)
        if drift.root == names[0] and not {"structure", "static"}.intersection(drift.changes)
    ]
    if not wanted:
        return records
    try:
        found = find_causes(get_trace(), [records[i].drift for i in wanted], names)
    except Exception:  # a failure to explain must not hide what was being explained
        return records
    causes = dict(zip(wanted, found, strict=True))
    return [record._replace(cause=causes.get(i)) for i, record in enumerate(records)]


def warn_precision(message: str) -> None:
    warnings.warn(message, PrecisionWarning, stacklevel=user_stacklevel())


def check_choice(name: str, value: Any, *choices: Any) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


def check_callable(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}")
