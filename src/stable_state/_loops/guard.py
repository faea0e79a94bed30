"""Casting a step's result back to the types of its carry, as far as `on_drift` allows."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import PyTree

from .._core.casting.enforce import enforce, is_refused, repairs
from .._core.messages.errors import (
    DriftError,
    DriftWarning,
    LossyDriftWarning,
    Replay,
    changed_in,
    warn,
    with_causes,
)
from .._core.messages.formatting import MOST_LISTED, Record, listing
from .._core.messages.remedies import ask_explain
from .._core.messages.sites import site_of_return
from .._core.pytrees.diff import Change, Comparison, Drift
from .._core.pytrees.rules import (
    holds,
    holds_literal,
    mixes_flag_and_integer,
    promote_types,
    refusal_of,
    reshapes,
)
from .._core.pytrees.types import Kind, is_half, is_python_scalar
from .._core.tracing.trace import Trace

GetReplay = Callable[[], Replay]  # Building a `Replay` can take a trace, so it is deferred.

# "safe" casts back only what loses nothing, or what is checked at run time. So does "warn".
Mode = Literal["safe", "cast", "warn", "raise"]

_BROADCAST = (
    "A computed value would be broadcast over the leaf. Look for a stray reduction or index on "
    "that line. If it is meant, write jnp.broadcast_to or jnp.full_like there, or start the leaf "
    "at the smaller shape."
)
_FLAG = (
    "A boolean would become an integer, on which ~ gives -1 or -2. Start the leaf as a boolean, or "
    "if it is a count, return .astype(int) on that line."
)
_ROUNDING = (
    "Casting back to half precision would round on every step, and a sum or an average would "
    'stall. To lose nothing, start the leaf in the wider dtype. To round, pass on_drift="cast".'
)


class _Cast(NamedTuple):
    """One leaf that is cast back, and its value if that is a constant in the code."""

    change: Change
    drift: Drift
    literal: np.ndarray | None

    @property
    def is_lossy(self) -> bool:
        _, before, after = self.change
        if holds(before.dtype, after.dtype):
            return False
        if self.literal is None:
            return True
        return not holds_literal(before.dtype, self.literal, exactly=not after.weak_type)

    @property
    def rounds_to_half(self) -> bool:
        return self.is_lossy and is_half(self.change.before.dtype)

    @property
    def turns_flag_into_integer(self) -> bool:
        return self.literal is None and mixes_flag_and_integer(self.change[1:])

    @property
    def broadcasts_computed_value(self) -> bool:
        _, before, after = self.change
        return self.literal is None and not reshapes(after.shape, before.shape)

    @property
    def objection(self) -> str:
        """Why this cast is not made by default. It is empty if the cast is harmless."""
        if self.broadcasts_computed_value:
            return _BROADCAST
        if self.turns_flag_into_integer:
            return _FLAG
        return _ROUNDING if self.rounds_to_half else ""


def refused_by_default(comparison: Comparison, traced: Trace) -> list[Drift]:
    """Returns the drifts that a loop would not cast back."""
    literals = traced.literals()
    casts = [_Cast(c, d, literals.get(d.keys)) for c, d in _with_drifts(comparison)]
    return [cast.drift for cast in casts if refusal_of(cast.drift) or cast.objection]


def _with_drifts(comparison: Comparison) -> Iterator[tuple[Change, Drift]]:
    changes = repairs(comparison)
    return zip(changes, comparison.drifts(changes), strict=True)


@dataclasses.dataclass
class CarryGuard:
    """Casts a carry back to its old types, and gives each warning about that only once."""

    subject: str
    mode: Mode
    check_values: bool | None
    _reported: set[Change] = dataclasses.field(default_factory=set)

    def cast_back(self, comparison: Comparison, replay: GetReplay) -> PyTree:
        if comparison.mismatches:  # The promotion of a Python scalar is not worth reporting.
            faults = [drift for drift in comparison.mismatches if not _is_promotion(drift)]
            comparison = dataclasses.replace(comparison, mismatches=faults)
        strict = self.mode == "raise"
        fails = is_refused(comparison) or (strict and bool(repairs(comparison)))
        if not fails:
            self._judge(comparison, replay)
        (carry,) = enforce(
            [comparison],
            self.subject,
            on_drift="raise" if strict else "cast",
            replay=replay() if fails else None,
            check_values=self._checks_for(comparison),
        )
        return carry

    def cast_back_or_promote(
        self, comparison: Comparison, replay: GetReplay, began_weak: Collection[int]
    ) -> PyTree:
        """Like `cast_back`, but the leaves at the `began_weak` positions may be promoted.

        Those were Python scalars at the start. If they were cast back, a sum of floats that starts
        from `0` would stay an integer.
        """
        loosened = comparison.retarget(
            lambda c: promote_types(c.before, c.after) if c.position in began_weak else c.before
        )
        promoting = any(
            c.position in began_weak and c.before.dtype != c.after.dtype for c in comparison.changes
        )
        # While a weak leaf is being promoted, the leaves that copy it change too. That is not
        # drift.
        copies = promoting and all(
            c.after.weak_type and c.after.shape == c.before.shape for c in loosened.changes
        )
        if copies and not is_refused(loosened):
            return enforce([loosened], self.subject, check_values=self.check_values)[0]
        return self.cast_back(loosened, replay)

    def _checks_for(self, comparison: Comparison) -> bool | None:
        """Returns `check_values`. By default an integer is checked when it becomes a float too."""
        if self.mode in ("safe", "warn") and self.check_values is None:
            kinds = {(change.after.kind, change.before.kind) for change in comparison.changes}
            if (Kind.INT, Kind.FLOAT) in kinds:
                return True
        return self.check_values

    def _judge(self, comparison: Comparison, get_replay: GetReplay) -> None:
        """Raises or warns about the casts that the mode does not allow in silence."""
        casts = [
            _Cast(change, drift, _python_value(comparison, change))
            for change, drift in _with_drifts(comparison)
            if change not in self._reported
        ]
        if not any(self._needs_a_word(cast) for cast in casts):
            return

        # Only a trace shows whether an array is a constant, such as `jnp.zeros(())`.
        replay = get_replay()
        traced = replay.retrace()
        literals = traced.literals() if traced else {}
        casts = [c._replace(literal=literals.get(c.drift.keys, c.literal)) for c in casts]

        def message(drifts: Sequence[Drift], outcome: str, advice: str) -> str:
            records = [Record(drift, advice=advice) for drift in drifts[:MOST_LISTED]]
            records = [_with_a_line(x, replay) for x in with_causes(records, replay, traced)]
            headline = changed_in(self.subject, len(drifts)) + outcome
            return listing(headline, records, len(drifts))

        objection = next((cast.objection for cast in casts if cast.objection), "")
        if self.mode == "cast":
            if drifts := [cast.drift for cast in casts if cast.broadcasts_computed_value]:
                warn(DriftWarning(message(drifts, "", _BROADCAST), drifts))
        elif objection:
            drifts = [cast.drift for cast in casts if cast.objection == objection]
            report = message(drifts, "", objection)
            raise DriftError(f"{report}\n\n{ask_explain(self.subject)}", drifts)
        elif self.mode == "warn":
            drifts = [cast.drift for cast in casts]
            lossy = any(cast.is_lossy for cast in casts)
            outcome = ", and was cast back" + (", which can change values" if lossy else "")
            category = LossyDriftWarning if lossy else DriftWarning
            warn(category(message(drifts, outcome, ""), drifts))
        if self.mode != "safe":
            self._reported.update(cast.change for cast in casts)

    def _needs_a_word(self, cast: _Cast) -> bool:
        if self.mode == "cast":
            return cast.broadcasts_computed_value
        return self.mode == "warn" or bool(cast.objection)


def _with_a_line(record: Record, replay: Replay) -> Record:
    """If no line converts the leaf, points at the line that returns it."""
    if record.cause is None or record.cause.sites:
        return record
    site = site_of_return(replay.step)
    return record._replace(
        cause=record.cause._replace(sites=(site,) if site else (), replaced=True)
    )


def _python_value(comparison: Comparison, change: Change) -> np.ndarray | None:
    leaf = comparison.leaves[change.position]
    return np.asarray(leaf) if is_python_scalar(leaf) else None


def _is_promotion(drift: Drift) -> bool:
    weak = getattr(drift.before, "weak_type", False)
    return weak and {"dtype", "weak_type"}.issuperset(drift.changes)
