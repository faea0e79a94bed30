"""Drift records as text."""

import html
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._core.diff import Drift
from .._core.types import LeafType
from . import advice
from .causes import Cause, Operand
from .sites import Line, Site, short_name

MOST_LISTED = 20
_MOST_SITES = 3


class Record(NamedTuple):
    """One drifted leaf. `cause` is `None` if none was sought; `step` counts from 1."""

    drift: Drift
    cause: Cause | None = None
    step: int = 1

    @property
    def remedy(self) -> str:
        return advice.remedy(self.drift)


def group(records: Sequence[Record]) -> list[list[Record]]:
    """Gathers the records that have one cause and one remedy."""
    groups: dict[object, list[Record]] = {}
    for record in records:
        sites, operand, replaced = record.cause or Cause()
        pull = operand and (operand.source, operand.root)
        dtypes = [getattr(t, "dtype", None) for t in (record.drift.before, record.drift.after)]
        key = (sites, pull, replaced, *dtypes, record.drift.changes, record.remedy, record.step)
        groups.setdefault(key, []).append(record)
    return list(groups.values())


def listing(headline: str, records: Sequence[Record], total: int) -> str:
    """Names each of `records`, then counts the rest of `total`."""
    blocks = [block(members, len(members)) for members in group(records)]
    if total > len(records):
        blocks.append(f"  ... and {total - len(records):,} more")
    return "\n\n".join([headline, *blocks])


def block(members: Sequence[Record], most: int) -> str:
    """Up to `most` leaves with one cause, then that cause and its remedy."""
    lines = [f"  {leaf_line(record)}" for record in members[:most]]
    if len(members) > most:
        lines.append(f"  ... and {len(members) - most:,} more with the same cause")
    notes = [*cause_lines(members[0]), *members[0].remedy.splitlines()]
    lines += [f"      {line}" for line in notes]
    return "\n".join(lines)


def leaf_line(record: Record) -> str:
    drift = record.drift
    parts = [
        shorten(drift.path or "<root>", 2000),
        f"{drift.before} -> {drift.after}",
        "(weak type)" if drift.changes == ("weak_type",) else "",
        "(on another mesh)"
        if drift.changes == ("sharding",) and drift.before == drift.after
        else "",
        advice.refusal_reason(drift),
        f"(on step {record.step})" if record.step > 1 else "",
    ]
    return "   ".join(filter(None, parts))


def cause_lines(record: Record) -> list[str]:
    drift, cause = record.drift, record.cause
    if cause is None or isinstance(drift.before, str) or isinstance(drift.after, str):
        return []
    verb = "made" if cause.replaced else _verb(drift.before, drift.after)
    lines = []
    for site in cause.sites[:_MOST_SITES]:
        lines += site_lines(verb, site)
    if len(cause.sites) > _MOST_SITES:
        lines.append(f"and on {len(cause.sites) - _MOST_SITES} more lines")
    if not cause.sites:
        lines.append("source line not found")
    if cause.operand:
        lead = "replaced by a value whose type comes from" if cause.replaced else "by"
        lines.append(f"{lead} {_operand(cause.operand)}")
    return lines


def site_lines(verb: str, site: Site) -> list[str]:
    called = [f"called from {_place(site.user_line)}"] if site.user_line else []
    return [f"{verb} at {_place(site.line)}", *called]


def count(number: int, one: str, many: str) -> str:
    return f"{number:,} {one if number == 1 else many}"


def join_truncated(names: Sequence[str], most: int) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(shorten(name, 200) for name in names[:most]) + rest


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}...{text[-most // 2 :]}"


def _verb(before: LeafType, after: LeafType) -> str:
    wider = (after.kind, after.dtype.itemsize) > (before.kind, before.dtype.itemsize)
    return "promoted" if wider else "changed"


def _place(line: Line) -> str:
    file = short_name(line.file).removeprefix(os.getcwd() + os.sep)
    return f"{file}:{line.number}   {shorten(line.text, 160)}".rstrip()


def _operand(operand: Operand) -> str:
    return {
        "carry": f"the leaf {operand.path} ({operand.type})",
        "argument": f"the argument {operand.path} ({operand.type})",
        "gradient": f"a gradient ({operand.type})",
        "constant": f"a constant ({operand.type})",
        "computed": f"a value converted in the step ({operand.type})",
        "cast": "an explicit cast",
        "operation": "the operation's own result type",
    }[operand.source]


def html_table(caption: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Every string is escaped here, so a dict key or a source line stays text."""

    def row(tag: str, cells: Sequence[str]) -> str:
        style = "text-align:left;vertical-align:top;white-space:pre-wrap"
        return "".join(f'<{tag} style="{style}">{html.escape(cell)}</{tag}>' for cell in cells)

    body = "".join(f"<tr>{row('td', cells)}</tr>" for cells in rows)
    return (
        f"<table><caption>{html.escape(caption)}</caption>"
        f"<thead><tr>{row('th', header)}</tr></thead><tbody>{body}</tbody></table>"
    )
