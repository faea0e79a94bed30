"""`explain`, which says what drifts in a step, and on which line."""

import dataclasses
from collections.abc import Iterator, Sequence

from jax.tree_util import KeyPath, keystr
from jaxtyping import PyTree

from .._core.arguments import check_callable
from .._core.messages.errors import Replay, with_causes
from .._core.messages.formatting import (
    MOST_LISTED,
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
from .._core.messages.remedies import SUM_IN_FLOAT32
from .._core.pytrees.diff import Drift, compare
from .._core.pytrees.rules import leniency
from .._core.pytrees.types import dtype_of, is_half
from .._core.tracing.totals import totals_among
from .._core.tracing.trace import Failure, Trace, try_trace
from .._core.user_steps.calling import Step, StepCall
from .._core.user_steps.carried import CARRIED_FIRST, ArgumentNumbers
from .cures import Form, cures_for_a_loop, is_invariant, loop_accepts, spell_cures
from .refused import RefusedCall, explain_refusal

_LEAVES_PER_FINDING = 3
_CAST_BACK = "cast it back on that line, as the step raises if it is given its own result"


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` found. It is false if nothing drifts, and iterates over its records.

    Attributes:
        records: One for each leaf that drifts, with `.drift`, `.cause`, `.remedy` and `.step`.
        refused: If a loop or a branch inside the step raised, its `.function`, `.site`, `.reason`
            and `.remedy`. Otherwise `None`.
        totals: The paths of the half-precision leaves that the step only adds to. They keep their
            types, but may stall.
        cures: A sentence for each of `settle`, `stabilize_step` and `stabilize_loops` that was
            traced on this step, and works.
    """

    records: tuple[Record, ...]
    refused: RefusedCall | None = None
    totals: tuple[str, ...] = ()
    cures: tuple[str, ...] = ()

    @property
    def drifts(self) -> tuple[Drift, ...]:
        """The `Drift` of each record, or those that a loop inside the step refuses."""
        return self.refused.drifts if self.refused else tuple(x.drift for x in self.records)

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
        advice = [*hint_on_form(self.records), *spell_cures(self.cures)]
        return "\n\n".join([self._headline(findings), *blocks, *advice])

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
        rows += [("all", "", "", cure) for cure in self.cures]
        return html_table(self._headline(findings), ("leaves", "change", "cause", "remedy"), rows)

    def _headline(self, findings: list[list[Record]]) -> str:
        if not findings:
            return "nothing drifts" + (", but a total may stall" if self.totals else "")
        leaves = count(len(self), "leaf drifts", "leaves drift")
        return f"{leaves}, in {count(len(findings), 'finding', 'findings')}"


def explain(
    step: Step,
    carry: PyTree,
    *args: PyTree,
    has_aux: bool = False,
    carry_argnums: ArgumentNumbers = None,
    **kwargs: PyTree,
) -> Explanation:
    """Reports each leaf of the carry whose type `step` changes, and the line that changes it.

    Two steps are traced and nothing is computed, so `ShapeDtypeStruct`s can stand in for arrays.
    If anything drifts, each of our cures is traced too, and only those that work are named. The
    leaves that `lax` would refuse come first, and changes of weak type last.

    A leaf is followed through `jit`, `cond`, loops, `checkpoint` and custom derivatives, and each
    line that converts it is listed. If that line is in a library, so is the line of yours that led
    there. If the leaf is replaced and no single line is responsible, the report says "source line
    not found". If a loop or a branch inside the step refuses its types, in your code or in a
    library, it names that loop's leaf and line, and says whether `stabilize_loops` repairs it.

    `DriftError` and the assertions show the same lines. To stay fast, a `DriftError` leaves them
    out for trees of more than 5,000 leaves. `explain` has no such limit.

    Args:
        step: A function from `(carry, *args, **kwargs)` to the next carry.
        carry: The initial carry.
        *args: The other arguments of `step`. They need not be arrays.
        has_aux: Whether `step` returns `(carry, aux)`.
        carry_argnums: The positions of the carried arguments, for a step such as
            `step(model, opt_state, x)`. They must come back in that order at the start of its
            result, and the rest is ignored. With `has_aux`, they come back as the first half of
            the pair. A Flax NNX object that is changed in place need not come back. Your own
            objects are not changed.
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
    call, carry = StepCall.of(step, (carry, *args), kwargs, has_aux, carry_argnums)
    return two_steps(call.on(carry), Form(call.options))


def two_steps(
    call: Replay,
    form: Form,
    second_args: Sequence[PyTree] | None = None,
    most_blamed: int | None = None,
    check_weak_types: bool = True,
) -> Explanation:
    """Finds the drifts of the first step, and then those that appear only on the second."""
    if not check_weak_types and loop_accepts(call):
        return Explanation(())
    step, (carry, *args), names = call
    first = try_trace(step, carry, *args)
    if isinstance(first, Failure):
        return Explanation((), explain_refusal(first.error, call))
    records = _records(first, 1, set(), call, most_blamed)
    totals = totals_among(first, [k for k, x in first.leaves.items() if is_half(dtype_of(x))])
    known = {record.drift.keys for record in records}
    again = call._replace(arguments=(first.result, *(args if second_args is None else second_args)))
    second = try_trace(step, *again.arguments)
    if isinstance(second, Trace):
        records += _records(second, 2, known, again, most_blamed)
    elif not records:
        return Explanation((), explain_refusal(second.error, again))

    def advised(record: Record) -> Record:
        if record.drift.keys in totals:
            return record._replace(advice=SUM_IN_FLOAT32)
        is_bare = record.cause and record.cause.is_in_bare_optimizer
        if isinstance(second, Failure) and "dtype" in record.drift.changes and not is_bare:
            return record._replace(advice=_CAST_BACK)
        return record

    records = sorted(map(advised, records), key=lambda record: leniency(record.drift))
    if not check_weak_types:
        records = [record for record in records if not leniency(record.drift)] or records
    is_cured = is_invariant if check_weak_types else loop_accepts
    cures = cures_for_a_loop(call, form, is_cured) if records else ()
    steady = tuple(names[0] + keystr(keys) for keys in totals if keys not in known)
    return Explanation(tuple(records), totals=steady, cures=tuple(cures))


def hint_on_form(records: Sequence[Record]) -> list[str]:
    """Says what form a step must have, if it seems to return something other than its carry."""
    arguments = (x.drift for x in records if not x.drift.root and len(x.drift.keys) == 1)
    if any("structure" in drift.changes and drift.before != "None" for drift in arguments):
        return [f"Note that {CARRIED_FIRST}."]
    drifts = (record.drift for record in records if record.drift.root == "carry")
    unlike = any(
        ("structure" in d.changes and len(d.keys) < 2 and d.before not in ("None", "absent"))
        or ("shape" in d.changes and not d.keys)
        for d in drifts
    )
    return [f"Note that {WATCH}."] if unlike else []


def _records(
    traced: Trace, step: int, known: set[KeyPath], call: Replay, most_blamed: int | None
) -> list[Record]:
    drifts = compare(traced.arguments[0], traced.result, call.names[0]).drifts()
    records = [Record(x, step=step) for x in sorted(drifts, key=leniency) if x.keys not in known]
    blamed = with_causes(records[:most_blamed], call, traced)
    return blamed + records[len(blamed) :]
