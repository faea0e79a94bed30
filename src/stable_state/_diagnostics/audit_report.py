"""The result of `audit`, and how it is shown as text and as HTML."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from .._core.messages.formatting import html_table, join_truncated, shorten
from .._core.pytrees.diff import Drift

StabilizeKeywords = dict[str, Any]

_HEADER = ("mix", "state", "stalls", "wrong updates", "stuck weights", "remedy")
_BYTES = "bytes of the parameters and the state together"


class Row(NamedTuple):
    """What `audit` found in one mix of dtypes.

    Attributes:
        mix: The name of the mix.
        verdict: Whether one update keeps the state's types, changes them, or raises.
        drifts: The changes of type.
        error: The first line of the error, if the update raises.
        stalls: The state leaves whose mean magnitude ends far from that of the float32 run.
        options: The keywords for `stabilize` that make this row sound, if it needs any.
        wrong_updates: The parameters whose updates are far from those of the float32 run.
        stuck_weights: The parameters that lose their updates to rounding.
    """

    mix: str
    verdict: Literal["stable", "drifts", "crashes"]
    drifts: tuple[Drift, ...] = ()
    error: str = ""
    stalls: tuple[str, ...] = ()
    options: StabilizeKeywords | None = None
    wrong_updates: tuple[str, ...] = ()
    stuck_weights: tuple[str, ...] = ()

    @property
    def sound(self) -> bool:
        """Whether nothing was found."""
        return self.verdict == "stable" and not (
            self.stalls or self.wrong_updates or self.stuck_weights
        )

    @property
    def cure(self) -> str:
        """The recommended call to `stabilize`, as text."""
        if self.options is None:
            return "" if self.sound else "none found"
        return spell(self.options)


@dataclasses.dataclass(frozen=True, repr=False)
class Audit:
    """What `audit` found. It is false if nothing needs fixing, and iterates over its rows.

    Attributes:
        rows: One for the parameters as given, and then one for each common mix of dtypes.
        bytes: The size of the parameters and the state together, as given and under each setting.
        mixed_by_hand: Whether the parameters have floats of several widths. Then only the first row
            counts, because none of the uniform mixes is the user's setup.
        is_wrapped: Whether the optimizer is stabilized. Then too only the first row counts, because
            its options were chosen for these parameters.
    """

    rows: tuple[Row, ...]
    bytes: dict[str, int] = dataclasses.field(default_factory=dict, hash=False)
    mixed_by_hand: bool = False
    is_wrapped: bool = False

    @property
    def options(self) -> StabilizeKeywords | None:
        """The keywords for one `stabilize` that makes as many rows sound as possible."""
        remedies = [row.options for row in self._counted if row.options is not None]
        return max(remedies, key=len, default=None)

    @property
    def _counted(self) -> tuple[Row, ...]:
        return self.rows[:1] if self.mixed_by_hand or self.is_wrapped else self.rows

    @property
    def _folded(self) -> list[Row]:
        """The rows that count, with one row for all the mixes that have the same findings."""
        groups: dict[tuple[str, ...], list[Row]] = {}
        for row in self._counted:
            groups.setdefault((row.verdict, row.cure, *_details(row)), []).append(row)
        return [
            rows[0]._replace(mix=self._label([row.mix for row in rows])) for rows in groups.values()
        ]

    def _label(self, mixes: list[str]) -> str:
        if len(mixes) == len(self.rows) > 1:
            return f"all {len(mixes)} mixes"
        if len(mixes) > 2 and mixes == [row.mix for row in self.rows[1:]]:
            return "every other mix"
        return " | ".join(mixes)

    def __bool__(self) -> bool:
        return not all(row.sound for row in self._counted)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __repr__(self) -> str:
        table = [_HEADER, *((r.mix, r.verdict, *_counts(r), r.cure) for r in self._folded)]
        # The names of several mixes can be long, so they go in the last column.
        columns = [column for column in zip(*table, strict=True) if any(column[1:])]
        columns.append(columns.pop(0))
        widths = [max(len(cell) for cell in column) for column in columns]
        lines = [
            "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
            for row in zip(*columns, strict=True)
        ]
        mixes: dict[str, list[str]] = {}
        for row in self._counted:
            for detail in _details(row):
                mixes.setdefault(detail, []).append(row.mix)
        notes = [f"under {self._label(names)}\n  {detail}" for detail, names in mixes.items()]
        sizes = [f"  {size:>15,}   {name}" for name, size in self.bytes.items()]
        memory = [_BYTES, *sizes] if sizes else []
        parts = ["\n".join(part) for part in (lines, notes, memory) if part]
        return "\n\n".join([*parts, self._summary()])

    def _repr_html_(self) -> str:
        rows = [(r.mix, r.verdict, "\n".join(_details(r)), r.cure) for r in self._folded]
        sizes = [(name, f"{size:,}") for name, size in self.bytes.items()]
        findings = html_table(self._summary(), ("mix", "state", "leaves", "remedy"), rows)
        return findings + html_table(_BYTES, ("setting", "bytes"), sizes)

    def _summary(self) -> str:
        if not self:
            return "nothing found"
        return "no remedy found" if self.options is None else f"recommended: {spell(self.options)}"


def spell(options: StabilizeKeywords) -> str:
    keywords = "".join(f", {name}={_source(value)}" for name, value in options.items())
    return f"stabilize(tx{keywords})"


def _source(value: object) -> str:
    """Returns the Python source for the value of an option."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_source(k)}: {_source(v)}" for k, v in value.items()) + "}"
    if isinstance(value, type):
        return f"jnp.{value.__name__}"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


def _counts(row: Row) -> list[str]:
    return [str(len(leaves) or "") for leaves in (row.stalls, row.wrong_updates, row.stuck_weights)]


def _details(row: Row) -> list[str]:
    drifts = [f"{drift.path} ({drift.before} -> {drift.after})" for drift in row.drifts]
    details = {
        "drifts": join_truncated(drifts, 4),
        "stalls": join_truncated(row.stalls, 4),
        "wrong updates": join_truncated(row.wrong_updates, 4),
        "weights that lose their steps": join_truncated(row.stuck_weights, 4),
        "crashes": row.error,
    }
    return [f"{name}: {shorten(text, 600)}" for name, text in details.items() if text]
