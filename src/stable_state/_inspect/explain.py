"""`explain`: what drifts in a step, and on which line."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from jaxtyping import PyTree

from .._core.diff import Drift, compare
from .._core.tracing import Trace, trace
from .._report import html
from .._report.errors import check_callable, with_causes
from .._report.text import MOST_LISTED, Record, block, cause_lines, count, group, leaf_line
from .._step.calling import Step, argument_names, carry_only

_LEAVES_A_FINDING = 3


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` found. False when nothing drifts; iterates over its records.

    Attributes:
        records: One for each drifted leaf, with `.drift`, `.cause`, `.remedy` and `.step`.
    """

    records: tuple[Record, ...]

    @property
    def drifts(self) -> tuple[Drift, ...]:
        return tuple(record.drift for record in self.records)

    @property
    def findings(self) -> list[list[Record]]:
        """The records, gathered by cause."""
        return group(self.records)

    def __len__(self) -> int:
        return len(self.records)

    def __iter__(self) -> Iterator[Record]:
        return iter(self.records)

    def __repr__(self) -> str:
        findings = self.findings
        blocks = [block(members, _LEAVES_A_FINDING) for members in findings[:MOST_LISTED]]
        if len(findings) > MOST_LISTED:
            blocks.append(f"  ... and {len(findings) - MOST_LISTED:,} more findings in .findings")
        return "\n\n".join([self._headline(findings), *blocks])

    def _repr_html_(self) -> str:
        findings = self.findings
        rows = [
            (
                str(len(members)),
                "\n".join(map(leaf_line, members[:_LEAVES_A_FINDING])),
                "\n".join(cause_lines(members[0])),
                members[0].remedy,
            )
            for members in findings
        ]
        return html.table(self._headline(findings), ("leaves", "change", "cause", "remedy"), rows)

    def _headline(self, findings: list[list[Record]]) -> str:
        if not findings:
            return "nothing drifts"
        leaves = count(len(self), "leaf drifts", "leaves drift")
        return f"{leaves}, in {count(len(findings), 'finding', 'findings')}"


def explain(step: Step, carry: PyTree, *args: Any, has_aux: bool = False) -> Explanation:
    """Reports each leaf of the carry that `step` changes in type, and the line to blame.

    The step is traced, not run, so `ShapeDtypeStruct`s will do for arrays.

    >>> report = ss.explain(lambda c, x: {"n": c["n"] + x}, {"n": jnp.int32(0)}, jnp.ones(()))
    >>> report.drifts
    (Drift(carry['n']: int32[] -> float32[]),)
    >>> report.records[0].cause.operand.path
    'x'
    """
    check_callable("step", step)
    records = two_steps(carry_only(step, has_aux), carry, args, argument_names(step, len(args)))
    return Explanation(tuple(records))


def two_steps(
    step: Step,
    carry: PyTree,
    args: Sequence[Any],
    names: Sequence[str],
    *,
    second_args: Sequence[Any] | None = None,
    most_blamed: int | None = None,
) -> list[Record]:
    """The drifts of the first step, then those that only the second shows."""
    first = trace(step, carry, *args)
    records = _records(first, 1, set(), names, most_blamed)
    try:
        second = trace(step, first.result, *(args if second_args is None else second_args))
    except Exception:
        if records:  # the step cannot even take its own output; the records say why
            return records
        raise
    return records + _records(second, 2, {r.drift.keys for r in records}, names, most_blamed)


def _records(
    traced: Trace, step: int, known: set[Any], names: Sequence[str], most_blamed: int | None
) -> list[Record]:
    drifts = compare(traced.arguments[0], traced.result, names[0]).drifts()
    records = [Record(drift, step=step) for drift in drifts if drift.keys not in known]
    blamed = with_causes(records[:most_blamed], lambda: traced, names)
    return blamed + records[len(blamed) :]
