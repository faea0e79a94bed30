"""The wording of reports: what drifted, where, and why that is refused."""

import html
import os
import textwrap
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import jax
from jax.tree_util import KeyPath, keystr
from jaxtyping import PyTree

from ..pytrees.diff import Drift
from ..pytrees.paths import Names, names_of
from ..pytrees.rules import Refusal, refusal_of
from ..pytrees.types import Kind, LeafType
from .causes import Cause, Operand
from .remedies import WRAP_OPTIMIZER, remedy
from .sites import Line, Site, short_name

MOST_LISTED = 20
_MOST_SITES = 3

_LOST = {
    Kind.COMPLEX: "casting back would drop the imaginary part",
    Kind.FLOAT: "casting back would drop the fraction",
    Kind.INT: "a boolean became an integer",
}
_REASONS: dict[Refusal | None, str] = {
    Refusal.STRUCTURE: "the structure changed",
    Refusal.STATIC: "a static field or a non-array leaf changed",
    Refusal.OPAQUE: "keys and float0 cannot be cast",
    Refusal.SHAPE: "no reshape or broadcast restores the shape",
    Refusal.VARYING: "it now differs between devices",
    Refusal.REDUCTION: "a cast cannot tell which values are still to be summed",
    Refusal.LAYOUT: "its explicit layout changed",
}
WATCH = (
    "this expects step(carry, *args) -> carry. If the step carries several arguments, pass "
    "carry_argnums. For a function of any other shape, use stable_state.watch"
)


class Record(NamedTuple):
    """One leaf that drifted.

    Attributes:
        drift: What changed.
        cause: The source lines and the operand that changed it, or `None` if they were not looked
            for.
        step: The step on which it changed, counted from 1.
        advice: The remedy, if the caller knows a better one than the types suggest.
    """

    drift: Drift
    cause: Cause | None = None
    step: int = 1
    advice: str = ""

    @property
    def remedy(self) -> str:
        if self.advice or not (self.cause and self.cause.is_in_bare_optimizer):
            return self.advice or remedy(self.drift)
        placing = ", and device_put the weights before init" * ("placement" in self.drift.changes)
        return f"{WRAP_OPTIMIZER}{placing}. Or by hand,\n{remedy(self.drift)}"


def group(records: Sequence[Record]) -> list[list[Record]]:
    """Groups the records that have the same cause and the same remedy."""
    groups: dict[object, list[Record]] = {}
    for record in records:
        sites, operand, replaced, _ = record.cause or Cause()
        pull = operand and (operand.source, operand.root)
        dtypes = [getattr(t, "dtype", None) for t in (record.drift.before, record.drift.after)]
        key = (sites, pull, replaced, *dtypes, record.drift.changes, record.remedy, record.step)
        groups.setdefault(key, []).append(record)
    return list(groups.values())


def listing(headline: str, records: Sequence[Record], total: int) -> str:
    """Lists `records` under the headline, and counts the rest of the `total`."""
    blocks = [block(members, len(members)) for members in group(records)]
    if total > len(records):
        blocks.append(f"  ... and {total - len(records):,} more")
    return "\n\n".join([headline, *blocks])


def block(members: Sequence[Record], most: int) -> str:
    """Lists up to `most` leaves that share a cause, then that cause, and then the remedy."""
    lines = [f"  {leaf_line(record)}" for record in members[:most]]
    if len(members) > most:
        lines.append(f"  ... and {len(members) - most:,} more with the same cause")
    advised = [x for line in members[0].remedy.splitlines() for x in textwrap.wrap(line, 94)]
    notes = [*cause_lines(members[0]), *advised]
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
        refusal_reason(drift),
        f"(on step {record.step})" if record.step > 1 else "",
    ]
    return "   ".join(part for part in parts if part)


def cause_lines(record: Record) -> list[str]:
    drift = record.drift
    cause = record.cause
    if cause is None:
        return []
    if isinstance(drift.before, str) or isinstance(drift.after, str):
        verb = "made" if cause.replaced else "returned"
        return [line for site in cause.sites for line in site_lines(verb, site)]
    verb = "made" if cause.replaced else _verb(drift.before, drift.after)
    lines = []
    for site in cause.sites[:_MOST_SITES]:
        lines += site_lines(verb, site)
    if len(cause.sites) > _MOST_SITES:
        lines.append(f"and on {count(len(cause.sites) - _MOST_SITES, 'more line', 'more lines')}")
    if not cause.sites:
        lines.append("source line not found")
    if cause.operand:
        lead = "replaced by a value whose type comes from" if cause.replaced else "by"
        lines.append(f"{lead} {_operand(cause.operand)}")
    return lines


def site_lines(verb: str, site: Site) -> list[str]:
    called = [f"called from {_place(site.user_line)}"] if site.user_line else []
    return [f"{verb} at {_place(site.line)}", *called]


def spell_change(change: str) -> str:
    return "static value" if change == "static" else change.replace("_", " ")


def count(number: int, one: str, many: str) -> str:
    return f"{number:,} {one if number == 1 else many}"


def join_truncated(names: Sequence[str], most: int) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(shorten(name, 200) for name in names[:most]) + rest


def spell_paths(root: str, paths: Iterable[KeyPath]) -> str:
    return join_truncated([root + keystr(keys) for keys in paths], 5)


def spell_leaves(root: str, tree: PyTree, names: Collection[Names]) -> str:
    """Spells the paths of those leaves of `tree` that have these names."""
    paths = [keys for keys, _ in jax.tree.leaves_with_path(tree) if names_of(keys) in names]
    return spell_paths(root, paths)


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
    """Builds a table. Every string is escaped, so a dict key or a source line stays text."""

    def row(tag: str, cells: Sequence[str]) -> str:
        style = "text-align:left;vertical-align:top;white-space:pre-wrap"
        return "".join(f'<{tag} style="{style}">{html.escape(cell)}</{tag}>' for cell in cells)

    body = "".join(f"<tr>{row('td', cells)}</tr>" for cells in rows)
    return (
        f"<table><caption>{html.escape(caption)}</caption>"
        f"<thead><tr>{row('th', header)}</tr></thead><tbody>{body}</tbody></table>"
    )


def refusal_reason(drift: Drift) -> str:
    """Says why a drift is refused. It is empty if the drift can be repaired."""
    refusal = refusal_of(drift)
    if refusal is Refusal.HIGHER_KIND and isinstance(drift.after, LeafType):
        return _LOST[drift.after.kind]
    return _REASONS.get(refusal, "")


def spell_bytes(size: int) -> str:
    for unit, factor in ("GB", 10**9), ("MB", 10**6), ("kB", 10**3):
        if size >= factor:
            return f"{size / factor:,.2f} {unit}"
    return f"{size} B"
