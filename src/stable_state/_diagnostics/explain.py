"""`explain`, which says what drifts in a step, and on which line."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from jax.tree_util import KeyPath, keystr
from jaxtyping import PyTree

from .._arguments import check_callable
from .._messages.errors import DriftError, Replay, with_causes
from .._messages.formatting import (
    MOST_LISTED,
    SUM_IN_FLOAT32,
    WATCH,
    Record,
    block,
    cause_lines,
    count,
    group,
    html_table,
    join_truncated,
    leaf_line,
    site_lines,
)
from .._messages.sites import Site, refused_call
from .._pytrees.diff import Drift, compare
from .._pytrees.types import dtype_of, is_half
from .._steps.calling import Step, StepCall
from .._tracing.totals import totals_among
from .._tracing.trace import Failure, Trace, try_trace

_LEAVES_PER_FINDING = 3


class RefusedCall(NamedTuple):
    """A `lax` loop or branch inside the step that raised. `reason` is JAX's own message."""

    function: str
    site: Site
    reason: str

    @property
    def remedy(self) -> str:
        if self.site.user_line and "optax" in PurePath(self.site.line.file).parts:
            return "wrap the optimizer in stable_state.stabilize(tx)"
        return f"use stable_state.{self.function}(...) in its place, or fix the line"

    @property
    def headline(self) -> str:
        return f"jax.lax.{self.function} refuses the types that it is given inside the step"

    def __str__(self) -> str:
        lines = [*site_lines("raised", self.site), "", *self.reason.splitlines(), "", self.remedy]
        return "\n".join([self.headline, "", *(f"  {line}".rstrip() for line in lines)])


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` found. It is false if nothing drifts, and iterates over its records.

    Attributes:
        records: One for each leaf that drifts, with `.drift`, `.cause`, `.remedy` and `.step`.
        refused: If a `lax` call inside the step raised, its `.function`, `.site`, `.reason` and
            `.remedy`. Otherwise `None`.
        totals: The paths of the half-precision leaves that the step only adds to. They keep their
            types, but may stall.
    """

    records: tuple[Record, ...]
    refused: RefusedCall | None = None
    totals: tuple[str, ...] = ()

    @property
    def drifts(self) -> tuple[Drift, ...]:
        """The `Drift` of each record."""
        return tuple(record.drift for record in self.records)

    @property
    def findings(self) -> list[list[Record]]:
        """The records, grouped by their cause."""
        return group(self.records)

    def __bool__(self) -> bool:
        return bool(self.records or self.refused)

    def __len__(self) -> int:
        return len(self.records)

    def __iter__(self) -> Iterator[Record]:
        return iter(self.records)

    def __repr__(self) -> str:
        if self.refused:
            return str(self.refused)
        findings = self.findings
        blocks = [block(members, _LEAVES_PER_FINDING) for members in findings[:MOST_LISTED]]
        if len(findings) > MOST_LISTED:
            blocks.append(f"  ... and {len(findings) - MOST_LISTED:,} more findings in .findings")
        if self.totals:
            advice = [f"      {line}" for line in SUM_IN_FLOAT32.splitlines()]
            blocks.append("\n".join([f"  {join_truncated(self.totals, 5)}", *advice]))
        return "\n\n".join([self._headline(findings), *blocks, *watch_hint(self.records)])

    def _repr_html_(self) -> str:
        if refused := self.refused:
            row = "\n".join(site_lines("raised", refused.site)), refused.reason, refused.remedy
            return html_table(refused.headline, ("call", "reason", "remedy"), [row])
        findings = self.findings
        rows = [
            (
                str(len(members)),
                "\n".join(leaf_line(member) for member in members[:_LEAVES_PER_FINDING]),
                "\n".join(cause_lines(members[0])),
                members[0].remedy,
            )
            for members in findings
        ]
        if self.totals:
            rows.append((str(len(self.totals)), join_truncated(self.totals, 5), "", SUM_IN_FLOAT32))
        return html_table(self._headline(findings), ("leaves", "change", "cause", "remedy"), rows)

    def _headline(self, findings: list[list[Record]]) -> str:
        if not findings:
            return "nothing drifts" + (", but a total may stall" if self.totals else "")
        leaves = count(len(self), "leaf drifts", "leaves drift")
        return f"{leaves}, in {count(len(findings), 'finding', 'findings')}"


def explain(
    step: Step, carry: PyTree, *args: PyTree, has_aux: bool = False, **kwargs: PyTree
) -> Explanation:
    """Reports each leaf of the carry whose type `step` changes, and the line that changes it.

    Two steps are traced and nothing is computed, so `ShapeDtypeStruct`s can stand in for arrays.

    A leaf is followed through `jit`, `cond`, loops, `checkpoint` and custom derivatives, and each
    line that converts it is listed. If that line is in a library, so is the line of yours that led
    there. If the leaf is replaced and no single line is responsible, the report says "source line
    not found". If a `lax` loop or branch inside the step raises, it gives that call's line, JAX's
    reason, and the replacement to use.

    `DriftError` and the assertions show the same lines. To stay fast, a `DriftError` leaves them
    out for trees of more than 5,000 leaves. `explain` has no such limit.

    Args:
        step: A function from `(carry, *args, **kwargs)` to the next carry.
        carry: The initial carry.
        *args: The other arguments of `step`. They need not be arrays.
        has_aux: Whether `step` returns `(carry, aux)`.
        **kwargs: The keyword arguments of `step`.

    Returns:
        An `Explanation`, which prints as a report and is false if nothing drifts.

    Raises:
        DriftError: If the step's output does not match `has_aux`.

    Examples:
        >>> report = ss.explain(lambda c, x: {"n": c["n"] + x}, {"n": jnp.int32(0)}, jnp.ones(()))
        >>> report.drifts
        (Drift(carry['n']: int32[] -> float32[]),)
        >>> report.records[0].cause.operand.path
        'x'
    """
    check_callable("step", step)
    return two_steps(StepCall(step, args, kwargs, has_aux).on(carry))


def two_steps(
    call: Replay, *, second_args: Sequence[PyTree] | None = None, most_blamed: int | None = None
) -> Explanation:
    """Finds the drifts of the first step, and then those that appear only on the second."""
    step, (carry, *args), names = call
    first = try_trace(step, carry, *args)
    if isinstance(first, Failure):
        return _of_failure(first)
    records = _records(first, 1, set(), names, most_blamed)
    totals = totals_among(first, [k for k, x in first.leaves.items() if is_half(dtype_of(x))])
    records = [record._replace(is_total=record.drift.keys in totals) for record in records]
    second = try_trace(step, first.result, *(args if second_args is None else second_args))
    if isinstance(second, Failure):
        # If the step cannot even take its own output, the records say why.
        return Explanation(tuple(records)) if records else _of_failure(second)
    known = {record.drift.keys for record in records}
    steady = tuple(names[0] + keystr(keys) for keys in totals if keys not in known)
    return Explanation((*records, *_records(second, 2, known, names, most_blamed)), totals=steady)


def watch_hint(records: Sequence[Record]) -> list[str]:
    """Suggests `watch` if the function seems to return something other than a carry."""
    drifts = (record.drift for record in records if record.drift.root == "carry")
    unlike = any(
        ("structure" in d.changes and len(d.keys) < 2 and d.before != "None")
        or ("shape" in d.changes and not d.keys)
        for d in drifts
    )
    return [f"Note that {WATCH}."] if unlike else []


def _of_failure(failure: Failure) -> Explanation:
    error = failure.error
    found = None if isinstance(error, DriftError) else refused_call(error)
    if found is None:
        raise error
    return Explanation((), RefusedCall(*found, str(error)))


def _records(
    traced: Trace, step: int, known: set[KeyPath], names: Sequence[str], most_blamed: int | None
) -> list[Record]:
    drifts = compare(traced.arguments[0], traced.result, names[0]).drifts()
    records = [Record(drift, step=step) for drift in drifts if drift.keys not in known]
    blamed = with_causes(records[:most_blamed], traced, names)
    return blamed + records[len(blamed) :]
