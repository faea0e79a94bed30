"""The result of `audit`, as records, text and HTML."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from .._core.diff import Drift
from .._report.formatting import html_table, join_truncated, shorten

StabilizeKeywords = dict[str, Any]

_HEADER = ("mix", "state", "stalls", "wrong updates", "stuck weights", "cure")
_BYTES = "bytes of the parameters and the state together"


class Row(NamedTuple):
    """One mix of dtypes. `options` are those of `stabilize` that cure it, if any are needed."""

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
        return self.verdict == "stable" and not (
            self.stalls or self.wrong_updates or self.stuck_weights
        )

    @property
    def cure(self) -> str:
        if self.options is None:
            return "" if self.sound else "none found"
        return spell(self.options)


@dataclasses.dataclass(frozen=True, repr=False)
class Audit:
    """What `audit` found. False when every row that counts is sound; iterates over its rows.

    Attributes:
        rows: The parameters as given, then each common mix of dtypes.
        bytes: What the parameters and the state take together, as given and under each setting.
        mixed_by_hand: Whether the parameters mix float widths. Then only the first row
            counts, as no uniform mix is the user's setup.
    """

    rows: tuple[Row, ...]
    bytes: dict[str, int] = dataclasses.field(default_factory=dict, hash=False)
    mixed_by_hand: bool = False

    @property
    def options(self) -> StabilizeKeywords | None:
        """The keywords of the one `stabilize` call that cures every row that can be cured."""
        cures = [row.options for row in self._counted if row.options is not None]
        if not cures:
            return None
        return cures[0] if "weights" in cures[0] else max(cures, key=len)

    @property
    def _counted(self) -> tuple[Row, ...]:
        return self.rows[:1] if self.mixed_by_hand else self.rows

    def __bool__(self) -> bool:
        return not all(row.sound for row in self._counted)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __repr__(self) -> str:
        table = [_HEADER, *((r.mix, r.verdict, *_counts(r), r.cure) for r in self._counted)]
        columns = [column for column in zip(*table, strict=True) if any(column[1:])]
        widths = [max(map(len, column)) for column in columns]
        lines = [
            "   ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True)
        ]
        mixes: dict[str, list[str]] = {}
        for row in self._counted:
            for detail in _details(row):
                mixes.setdefault(detail, []).append(row.mix)
        notes = [f"under {' | '.join(names)}\n  {detail}" for detail, names in mixes.items()]
        sizes = [f"  {size:>15,}   {name}" for name, size in self.bytes.items()]
        memory = [_BYTES, *sizes] if sizes else []
        parts = ["\n".join(part) for part in (lines, notes, memory) if part]
        return "\n\n".join([*parts, self._summary()])

    def _repr_html_(self) -> str:
        rows = [(r.mix, r.verdict, "\n".join(_details(r)), r.cure) for r in self._counted]
        sizes = [(name, f"{size:,}") for name, size in self.bytes.items()]
        findings = html_table(self._summary(), ("mix", "state", "leaves", "cure"), rows)
        return findings + html_table(_BYTES, ("setting", "bytes"), sizes)

    def _summary(self) -> str:
        if not self:
            return "nothing found"
        return "no cure found" if self.options is None else f"recommended: {spell(self.options)}"


def spell(options: StabilizeKeywords) -> str:
    values = (f'"{x}"' if isinstance(x, str) else f"jnp.{x.__name__}" for x in options.values())
    keywords = "".join(f", {name}={value}" for name, value in zip(options, values, strict=True))
    return f"stabilize(tx{keywords})"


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
