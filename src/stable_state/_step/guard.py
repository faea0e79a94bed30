"""`stabilize_step`, and the casting and warning that it shares with the drop-in loops."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar, cast

import numpy as np
from jaxtyping import PyTree

from .._cast.enforce import OnDrift, enforce, is_refused, repairs
from .._core.diff import Change, Comparison, Drift, compare
from .._core.rules import holds, holds_literal, promote_types, reshapes
from .._core.types import Kind, is_half, is_python_scalar
from .._report.errors import (
    DriftWarning,
    LossyDriftWarning,
    Replay,
    changed_in,
    check_callable,
    check_choice,
    check_flag,
    warn,
    warn_precision,
    with_causes,
)
from .._report.formatting import (
    MOST_LISTED,
    Record,
    cause_lines,
    count,
    group,
    join_truncated,
    listing,
)
from .._report.sites import site_of_return
from .calling import GetFunction, Step, StepCall, snapshot, with_references_of

AnyStep = TypeVar("AnyStep", bound=Step)


def stabilize_step(
    step: AnyStep, *, has_aux: bool = False, on_drift: OnDrift = "cast", check_values: bool = False
) -> AnyStep:
    """Wraps a step so that it returns a carry with the types that it was given.

    Use it with `jit`, or as the body of another library's loop. A leaf that comes in weakly typed
    may still be promoted, as those loops expect. Start from `settle` to prevent that. Flax NNX
    objects keep their identity, and are updated in place.

    Args:
        step: A function from `(carry, *args)` to the next carry.
        has_aux: Whether `step` returns `(carry, aux)`. The second value is passed through
            unchanged.
        on_drift: `"cast"` casts the carry back, and warns if that can change a value. `"warn"`
            warns of every cast. `"raise"` raises `DriftError`.
        check_values: Whether to raise at run time if a cast overflows or changes an integer.

    Returns:
        A function with the same signature as `step`. It raises `DriftError` if the carry changes in
        a way that no cast can undo.

    Raises:
        ValueError: If an option is invalid.

    Examples:
        >>> step = ss.stabilize_step(lambda n, k: k)
        >>> step(jnp.int32(1), jnp.int8(2))
        Array(2, dtype=int32)
    """
    check_callable("step", step)
    if on_drift == "widen":
        raise ValueError(
            'on_drift="widen" needs the initial carry, which stabilize_step never sees. Start '
            "from stable_state.settle(step, carry, ...) instead"
        )
    check_choice("on_drift", on_drift, "cast", "raise", "warn")
    check_flag("check_values", check_values)
    advice = "To lose nothing, start from stable_state.settle(...)."
    guard = CarryGuard("the carry of the step", on_drift, check_values, advice, lambda: step)

    @functools.wraps(step, updated=())
    def stable_step(carry: PyTree, *args: PyTree, **kwargs: PyTree) -> PyTree:
        before, call = snapshot(carry), StepCall(step, args, kwargs, has_aux)
        new, aux = call(carry)
        comparison = compare(before, new, "carry")
        if comparison.changes or comparison.mismatches:
            began_weak = {c.position for c in comparison.changes if c.before.weak_type}
            new = with_references_of(
                new, guard.cast_back_or_promote(comparison, lambda: call.on(before), began_weak)
            )
        return (new, aux) if has_aux else new

    return cast(AnyStep, stable_step)


GetReplay = Callable[[], Replay]  # Building a `Replay` can take a trace, so it is deferred.


@dataclasses.dataclass
class CarryGuard:
    """Casts a carry back to its old types, and gives each warning about that only once."""

    subject: str
    on_drift: OnDrift
    check_values: bool
    widening_advice: str
    get_function: GetFunction
    _seen: set[Change] = dataclasses.field(default_factory=set)

    def cast_back(self, comparison: Comparison, replay: GetReplay) -> PyTree:
        if comparison.mismatches:  # The promotion of a Python scalar is not worth reporting.
            faults = [drift for drift in comparison.mismatches if not _is_promotion(drift)]
            comparison = dataclasses.replace(comparison, mismatches=faults)
        strict = self.on_drift == "raise"
        fails = is_refused(comparison) or (strict and bool(repairs(comparison)))
        (carry,) = enforce(
            [comparison],
            self.subject,
            on_drift="raise" if strict else "cast",
            replay=replay() if fails else None,
            check_values=self.check_values,
        )
        self._report(comparison, replay)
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
        copies = promoting and all(c.after.weak_type for c in loosened.changes)
        if copies and not is_refused(loosened):
            return enforce([loosened], self.subject, check_values=self.check_values)[0]
        return self.cast_back(loosened, replay)

    def _report(self, comparison: Comparison, get_replay: GetReplay) -> None:
        def written(change: Change) -> np.ndarray | None:
            leaf = comparison.leaves[change.position]
            return np.asarray(leaf) if is_python_scalar(leaf) else None

        changes = [
            c
            for c in repairs(comparison)
            if c not in self._seen
            and (
                self.on_drift == "warn"
                or self._is_lossy(c, written(c))
                or _is_broadcast(c, written(c))
            )
        ]
        if not changes:
            return
        self._seen.update(changes)
        replay = get_replay()
        traced, drifts = replay.retrace(), comparison.drifts(changes)
        literals = traced.literals() if traced else {}
        lossy, broadcast = [], []
        for change, drift in zip(changes, drifts, strict=True):
            literal = literals.get(drift.keys) if written(change) is None else written(change)
            if self._is_lossy(change, literal):
                lossy.append(drift)
            if _is_broadcast(change, literal):
                broadcast.append(drift)

        def blamed(drifts: Sequence[Drift]) -> list[Record]:
            records = with_causes([Record(d) for d in drifts[:MOST_LISTED]], traced, replay.names)
            return list(map(self._with_a_line, records))

        if self.on_drift == "warn":
            outcome = ", which can change values" if lossy else ""
            headline = f"{changed_in(self.subject, len(drifts))}, and was cast back{outcome}"
            category = LossyDriftWarning if lossy else DriftWarning
            warn(category(listing(headline, blamed(drifts), len(drifts)), drifts))
            return
        if lossy:
            warn_precision(self._lossy_message(blamed(lossy), len(lossy)))
        if broadcast:
            warn(
                DriftWarning(self._broadcast_message(blamed(broadcast), len(broadcast)), broadcast)
            )

    def _with_a_line(self, record: Record) -> Record:
        """If no line converts the leaf, points at the line that returns it."""
        if record.cause is None or record.cause.sites:
            return record
        sites = tuple(filter(None, [site_of_return(self.get_function())]))
        return record._replace(cause=record.cause._replace(sites=sites, replaced=True))

    def _is_lossy(self, change: Change, literal: np.ndarray | None) -> bool:
        _, before, after = change
        if holds(before.dtype, after.dtype) or (self.check_values and after.kind == Kind.INT):
            return False
        return literal is None or not holds_literal(
            before.dtype, literal, exactly=not after.weak_type
        )

    def _lossy_message(self, records: list[Record], total: int) -> str:
        advice = f"{self.widening_advice} If the cast is meant, write it in the body."
        if not self.check_values:
            advice += " check_values=True raises on overflow."
        if any(is_half(getattr(record.drift.before, "dtype", None)) for record in records):
            advice += (
                " For optimizer state, use stable_state.stabilize(tx, state_dtype=jnp.float32)."
            )
        headline = (
            f"{self.subject} is cast back on every step, which can round or wrap "
            f"{count(total, 'leaf', 'leaves')}:"
        )
        return "\n".join([headline, *_blocks(records), advice])

    def _broadcast_message(self, records: list[Record], total: int) -> str:
        return "\n".join(
            [
                f"{self.subject} has a computed value broadcast over "
                f"{count(total, 'leaf', 'leaves')}, which may hide a stray reduction:",
                *_blocks(records),
                "If that is meant, write jnp.broadcast_to or jnp.full_like in the body.",
            ]
        )


def _blocks(records: list[Record]) -> list[str]:
    lines = []
    for members in group(records):
        leaves = [f"{d.path} ({d.after} -> {d.before})" for d, _, _ in members]
        lines += [
            f"  {join_truncated(leaves, 5)}",
            *(f"      {x}" for x in cause_lines(members[0])),
        ]
    return lines


def _is_broadcast(change: Change, literal: np.ndarray | None) -> bool:
    return literal is None and not reshapes(change.after.shape, change.before.shape)


def _is_promotion(drift: Drift) -> bool:
    weak = getattr(drift.before, "weak_type", False)
    return weak and {"dtype", "weak_type"}.issuperset(drift.changes)
