"""The result of `audit`, as records, text and HTML."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from .._core.diff import Drift
from .._report import html
from .._report.text import join_truncated, shorten

_HEADER = ("mix", "state", "stalls", "cure")


class Row(NamedTuple):
    """One mix of dtypes. `options` are those of `stabilize` that cure it, if any are needed."""

    mix: str
    verdict: Literal["stable", "drifts", "crashes"]
    drifts: tuple[Drift, ...] = ()
    error: str = ""
    stalls: tuple[str, ...] = ()
    options: dict[str, Any] | None = None

    @property
    def sound(self) -> bool:
        return self.verdict == "stable" and not self.stalls

    @property
    def cure(self) -> str:
        if self.options is None:
            return "" if self.sound else "none found"
        return _spell(self.options)


@dataclasses.dataclass(frozen=True, repr=False)
class Audit:
    """What `audit` found. False when every row is sound; iterates over its rows."""

    rows: tuple[Row, ...]

    @property
    def options(self) -> dict[str, Any] | None:
        """The keywords of the one `stabilize` call that cures every row that can be cured."""
        cures = [row.options for row in self.rows if row.options is not None]
        return max(cures, key=len, default=None)

    def __bool__(self) -> bool:
        return not all(row.sound for row in self.rows)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __repr__(self) -> str:
        table = [_HEADER, *((r.mix, r.verdict, str(len(r.stalls) or ""), r.cure) for r in self)]
        columns = [column for column in zip(*table, strict=True) if any(column[1:])]
        widths = [max(map(len, column)) for column in columns]
        lines = [
            "   ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True)
        ]
        mixes: dict[str, list[str]] = {}
        for row in self.rows:
            for detail in _details(row):
                mixes.setdefault(detail, []).append(row.mix)
        notes = [f"under {' | '.join(names)}\n  {detail}" for detail, names in mixes.items()]
        return "\n\n".join(filter(None, ["\n".join(lines), "\n".join(notes), self._summary()]))

    def _repr_html_(self) -> str:
        rows = [(r.mix, r.verdict, "\n".join(_details(r)), r.cure) for r in self.rows]
        return html.table(self._summary(), ("mix", "state", "leaves", "cure"), rows)

    def _summary(self) -> str:
        if not self:
            return "nothing found"
        return "no cure found" if self.options is None else f"recommended: {_spell(self.options)}"


def _spell(options: dict[str, Any]) -> str:
    keywords = "".join(f", {name}=jnp.{dtype.__name__}" for name, dtype in options.items())
    return f"stabilize(tx{keywords})"


def _details(row: Row) -> list[str]:
    drifts = [f"{drift.path} ({drift.before} -> {drift.after})" for drift in row.drifts]
    details = {
        "drifts": join_truncated(drifts, 4),
        "stalls": join_truncated(row.stalls, 4),
        "crashes": row.error,
    }
    return [f"{name}: {shorten(text, 600)}" for name, text in details.items() if text]
