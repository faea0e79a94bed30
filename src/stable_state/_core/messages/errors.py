"""Our error and warning classes, and the functions that build their messages."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
from jaxtyping import PyTree

from ..pytrees.diff import Drift
from ..pytrees.rules import leniency, refusal_of
from ..tracing.modes import Mode
from ..tracing.trace import Trace, try_trace
from .causes import Cause, find_causes
from .formatting import MOST_LISTED, Record, count, listing
from .remedies import ask_explain
from .sites import site_of_return, user_stacklevel

# Finding the source lines takes another trace, which is too slow for larger trees than this.
_MOST_LEAVES_TO_RETRACE = 5_000

# While we only try a cure, its warnings are not about the user's program.
is_only_trying = Mode("only_trying", False)

Advise = Callable[[Drift], str]  # It may return an empty string, for the usual remedy.


class DriftError(TypeError):
    """A tree changed in a way that cannot be repaired, or that `on_drift` forbids repairing.

    It is a `TypeError`, like the errors that `lax` raises for the same faults.

    Attributes:
        drifts: A `Drift` for each change, including those that the message has no room for.
    """

    __module__ = "stable_state"

    def __init__(self, message: str, drifts: Iterable[Drift] = ()) -> None:
        super().__init__(message)
        self.drifts = tuple(drifts)


class DriftOverflowError(DriftError, OverflowError):
    """A Python integer does not fit the dtype of its leaf. JAX raises `OverflowError` for this."""


class OutgrownStateError(DriftError):
    """An optimizer returned state that no cast can undo. `settle` reads what it needs from this.

    Attributes:
        before: The types of the state that the optimizer was given.
        after: The types of the state that it returned.
    """

    def __init__(self, error: DriftError, before: PyTree, after: PyTree) -> None:
        super().__init__(str(error), error.drifts)
        self.before = before
        self.after = after

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Leaves out the types, because their shardings cannot be pickled."""
        return DriftError, (str(self), self.drifts)


class DriftWarning(UserWarning):
    """A type changed, and the program carried on.

    Attributes:
        drifts: A `Drift` for each change, including those that the message has no room for.
    """

    __module__ = "stable_state"

    def __init__(self, message: str, drifts: Iterable[Drift] = ()) -> None:
        super().__init__(message)
        self.drifts = tuple(drifts)


class PrecisionWarning(UserWarning):
    """Values are kept in a dtype that is too coarse for them, such as a sum in bfloat16."""

    __module__ = "stable_state"


class LossyDriftWarning(DriftWarning, PrecisionWarning):
    """A cast back that can change a value. A filter on either base class matches it."""


class Replay(NamedTuple):
    """A call that can be traced again, to find the line at which its first argument drifts."""

    step: Callable[..., PyTree]
    arguments: tuple[PyTree, ...]
    names: tuple[str, ...]

    def retrace(self) -> Trace | None:
        """Returns `None` if tracing fails or would be slow. The report then has no source lines."""
        if len(jax.tree.leaves(self.arguments)) > _MOST_LEAVES_TO_RETRACE:
            return None
        traced = try_trace(self.step, *self.arguments)
        return traced if isinstance(traced, Trace) else None


def drift_error(
    subject: str,
    drifts: Sequence[Drift],
    replay: Replay | None = None,
    hint: str = "",
    advise: Advise | None = None,
) -> DriftError:
    """Builds an error that lists the drifts, starting with those that no cast can repair.

    Of the others, those that `lax` would refuse come first.
    """
    ordered = sorted(drifts, key=lambda drift: (refusal_of(drift) is None, leniency(drift)))
    message = drift_message(subject, ordered, replay, hint, advise)
    is_of_a_step = replay is not None and replay.names[0] == "carry"
    return DriftError(f"{message}\n\n{ask_explain(subject)}" if is_of_a_step else message, ordered)


def drift_message(
    subject: str,
    drifts: Sequence[Drift],
    replay: Replay | None,
    hint: str,
    advise: Advise | None = None,
) -> str:
    records = [Record(x, advice=advise(x) if advise else "") for x in drifts[:MOST_LISTED]]
    if replay and any(_can_blame(record, replay.names) for record in records):
        records = with_causes(records, replay, replay.retrace())
    return listing(changed_in(subject, len(drifts)) + hint, records, len(drifts))


def changed_in(subject: str, places: int) -> str:
    return f"{subject} changed in {count(places, 'place', 'places')}"


def with_causes(records: list[Record], replay: Replay, traced: Trace | None) -> list[Record]:
    """Adds a cause to each record that is about the step's first argument."""
    wanted = [i for i, record in enumerate(records) if _can_blame(record, replay.names)]
    if not wanted:
        return records
    drifts = [records[i].drift for i in wanted]
    found = find_causes(traced, drifts, replay.names) if traced else [Cause()] * len(wanted)
    records = list(records)
    for position, cause in zip(wanted, found, strict=True):
        if records[position].drift.is_structural and not cause.sites:
            site = site_of_return(replay.step)
            cause = Cause((site,) if site else ())
        records[position] = records[position]._replace(cause=cause)
    return records


def _can_blame(record: Record, names: Sequence[str]) -> bool:
    return record.drift.root == names[0]


def warn(warning: Warning) -> None:
    if not is_only_trying.get():
        warnings.warn(warning, stacklevel=user_stacklevel())


def warn_precision(message: str) -> None:
    warn(PrecisionWarning(message))
