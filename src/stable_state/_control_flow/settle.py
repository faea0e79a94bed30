"""`settle`, which finds an initial carry whose type a step does not change."""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from .._arguments import check_callable
from .._casting.checks import check_casts
from .._casting.leaves import widen
from .._messages.errors import DriftError, OutgrownStateError, Replay, drift_error, warn_precision
from .._messages.formatting import join_truncated
from .._pytrees.diff import Comparison, Drift, compare
from .._pytrees.paths import by_path, names_of, none_paths, one_level, with_leaves
from .._pytrees.rules import (
    Value,
    join_dtypes,
    join_shapes,
    join_varying,
    only_strengthened,
    promote_types,
    python_zero,
    refusal_of,
)
from .._pytrees.types import FLOAT32, Kind, Leaf, LeafType, aval_of, is_half, type_of
from .._steps.calling import Step, StepCall
from .._tracing.totals import totals_among
from .._tracing.trace import Failure, Trace, try_trace
from .._tracing.varying import letting_carry_vary

Carry = TypeVar("Carry")

# A leaf that has to change more often than this is taken to grow without end.
_MOST_WIDENINGS = 12


def settle(step: Step, carry: Carry, *args: PyTree, has_aux: bool = False) -> Carry:
    """Widens `carry` as little as possible, until `step` returns it in the same types.

    Dtypes, weak types, shapes and varying axes are widened. A `None` or a missing dict key that the
    step fills becomes zeros. A Python scalar that the step only adds to becomes float32 rather than
    half-precision, in which it would stall. The step is only traced, so nothing is computed.

    No value changes, unless the step turns a Python float into a dtype that is too narrow for it.
    Then it is rounded, with a `PrecisionWarning`. A strongly typed leaf that the step resets to a
    Python scalar is left as it is. Loops accept that, and under `jit`, `stabilize_step` prevents
    the second trace.

    Args:
        step: A function from `(carry, *args)` to the next carry.
        carry: The initial carry. Its leaves may be `ShapeDtypeStruct`s.
        *args: Example values for the other arguments of `step`.
        has_aux: Whether `step` returns `(carry, aux)`.

    Returns:
        A carry with the same values, which any loop over `step` accepts without a cast.

    Raises:
        DriftError: If the step narrows a leaf, removes one, or makes one grow without end.

    Examples:
        >>> step = lambda c: {"n": c["n"] + jnp.float32(0.5), "last": c["n"]}
        >>> ss.settle(step, {"n": jnp.int32(1), "last": None})
        {'last': Array(0., dtype=float32), 'n': Array(1., dtype=float32)}
    """
    check_callable("step", step)
    with letting_carry_vary():
        template = _fixed_point(StepCall(step, args, {}, has_aux).on(carry))
    given = by_path(carry)
    wanted = by_path(template)
    abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in given.values())
    targets = {
        position: type_of(wanted[keys])
        for position, (keys, leaf) in enumerate(given.items())
        if wanted[keys] is not leaf
    }
    slots = {k: x if abstract else _zeros(x) for k, x in wanted.items() if k not in given}
    return with_leaves(template, by_path(widened(carry, targets, check_values=True)) | slots)


def _fixed_point(call: Replay) -> PyTree:
    """Returns the carry, with a `ShapeDtypeStruct` in place of each leaf that has to change."""
    carry, *args = call.arguments
    given = by_path(carry)
    nodes = {keys[:i] for keys in (*given, *none_paths(carry), ()) for i in range(len(keys) + 1)}
    types = {keys: type_of(leaf) for keys, leaf in given.items() if aval_of(leaf)}
    weak_floats = {keys for keys, own in types.items() if own.weak_type and own.kind == Kind.FLOAT}
    widenings: collections.Counter[KeyPath] = collections.Counter()
    while True:
        traced = try_trace(call.step, carry, *args)
        if isinstance(traced, Failure):
            carry = _with_room_for(traced.error, carry, widenings)
            continue
        comparison = compare(carry, traced.result, "carry")
        drifts = comparison.drifts()
        replay = call._replace(arguments=(carry, *args))
        targets = {} if comparison.mismatches else _targets(comparison, traced, given)
        left = [drift for drift in drifts if not only_strengthened(drift.after, drift.before)]
        if comparison.mismatches:
            broken = [drift for drift in drifts if drift.is_structural]
            if any(drift.before not in ("None", "absent") for drift in broken):
                raise _never_settles(drifts, replay)
            grown = {_last_among(nodes, drift.keys) for drift in broken}
            carry = _filled(carry, comparison.tree)
        elif targets:
            grown = set(targets)
            carry = with_leaves(carry, {keys: t.struct() for keys, t in targets.items()})
        elif left:
            # If the step insists on a dtype too narrow for a Python float, it is rounded after all.
            rounded = [d for d in left if _to_half(d) and d.keys in weak_floats]
            if not rounded:
                raise _never_settles(left, replay)
            _warn_of_rounded_start(rounded)
            grown = {drift.keys for drift in rounded}
            weak_floats -= grown
            carry = with_leaves(carry, {keys: traced.leaves[keys] for keys in grown})
        else:  # Every loop accepts a leaf that is merely reset to a Python scalar.
            return carry
        widenings.update(grown)
        if max(widenings.values()) > _MOST_WIDENINGS:
            raise _never_settles(drifts, replay)


def _with_room_for(
    error: Exception, carry: PyTree, widenings: collections.Counter[KeyPath]
) -> PyTree:
    """Widens the state of an optimizer that has outgrown it. Any other error is raised again.

    The error does not say where the state is in the carry, so it is found by its paths and shapes.
    """
    if not isinstance(error, OutgrownStateError):
        raise error

    def form(tree: PyTree) -> object:
        leaves = jax.tree.leaves_with_path(tree)
        return type(tree), [(names_of(keys), getattr(x, "shape", ())) for keys, x in leaves]

    def is_the_state(node: PyTree) -> bool:
        return type(node) is type(error.before) and form(node) == form(error.before)

    items, treedef = jax.tree.flatten_with_path(carry, is_leaf=is_the_state)
    nodes = [node for _, node in items]
    position = next((i for i, node in enumerate(nodes) if is_the_state(node)), None)
    drifts = [drift for drift in error.drifts if drift.root == "state" and refusal_of(drift)]
    loses_a_leaf = any(d.is_structural and d.before not in ("None", "absent") for d in drifts)
    if position is None or loses_a_leaf:
        raise error
    widenings.update([items[position][0]])
    if max(widenings.values()) > _MOST_WIDENINGS:
        raise error
    returned = by_path(error.after)
    wider = {drift.keys: returned[drift.keys] for drift in drifts if not drift.is_structural}
    nodes[position] = with_leaves(_filled(nodes[position], error.after), wider)
    return treedef.unflatten(nodes)


def _targets(
    comparison: Comparison, traced: Trace, given: dict[KeyPath, Leaf]
) -> dict[KeyPath, LeafType]:
    wider = wider_dtypes(comparison, traced.literals)
    changed = zip(comparison.changes, comparison.drifts(), strict=True)
    narrowed = [d.keys for c, d in changed if c.before.weak_type and is_half(c.after.dtype)]
    totals = totals_among(traced, narrowed)
    targets = {}
    for (position, before, after), drift in zip(
        comparison.changes, comparison.drifts(), strict=True
    ):
        target = wider.get(position, before)
        if before.dtype == after.dtype and not after.weak_type:
            target = dataclasses.replace(target, weak_type=False)
        if drift.keys in totals:
            target = dataclasses.replace(target, dtype=FLOAT32, weak_type=False)
        target = join_shapes(join_varying(target, after), after)
        if target != before:
            targets[drift.keys] = (
                holding(target, given[drift.keys]) if drift.keys in given else target
            )
    return targets


def _to_half(drift: Drift) -> bool:
    return "dtype" in drift.changes and is_half(getattr(drift.after, "dtype", None))


def _warn_of_rounded_start(drifts: list[Drift]) -> None:
    leaves = join_truncated([f"{drift.path} ({drift.after})" for drift in drifts], 5)
    warn_precision(
        "the step returns a dtype that may not hold the initial value, which is rounded: "
        f"{leaves}. Start from a value of that dtype, or return a wider one."
    )


def _filled(old: PyTree, new: PyTree) -> PyTree:
    """Returns `old`, with its empty slots filled from `new`."""
    if old is None:
        return new
    if jax.tree_util.all_leaves([old]):
        return old
    olds = dict(one_level(old)[0])
    news, treedef = one_level(new)
    return treedef.unflatten([_filled(olds.get(key), child) for key, child in news])


def _last_among(nodes: set[KeyPath], keys: KeyPath) -> KeyPath:
    return next(keys[:i] for i in range(len(keys), -1, -1) if keys[:i] in nodes)


def _never_settles(drifts: list[Drift], replay: Replay) -> DriftError:
    return drift_error("the carry never settles: after every widening it still", drifts, replay)


def _zeros(struct: Leaf) -> Leaf:
    if aval_of(struct) is None:
        return struct
    target = type_of(struct)
    if target.kind == Kind.OPAQUE:
        return widen(jnp.zeros(target.shape, target.dtype), target)
    return widen(jnp.asarray(python_zero(target.kind)), target)


Literals = Callable[[], Mapping[KeyPath, np.ndarray]]  # Finding them can take a trace.


def wider_dtypes(comparison: Comparison, literals: Literals) -> dict[int, LeafType]:
    """Returns a new type, by position, for each leaf that is too narrow for what the step returned.

    If any weak leaf is promoted, only those are returned. Whatever is computed from a weak leaf may
    get another dtype on the next pass, so it is too early to widen that.
    """
    changes = [c for c in comparison.changes if c.before.dtype != c.after.dtype]
    wider = {
        position: promote_types(before, after)
        for position, before, after in changes
        if before.weak_type and promote_types(before, after) != before
    }
    if wider:
        return wider
    known = literals() if any(c.after.weak_type for c in changes) else {}
    for (position, before, after), drift in zip(changes, comparison.drifts(changes), strict=True):
        target = join_dtypes([Value(before), Value(after, known.get(drift.keys))])
        if target.dtype != before.dtype:
            wider[position] = target
    return wider


def holding(target: LeafType, initial: Leaf) -> LeafType:
    """Returns `target`, or a wider type if `target` cannot hold the initial value."""
    value = Value.of(initial)
    return target if value.fits(target.dtype) else join_dtypes([Value(target), value])


def widened(carry: PyTree, targets: Mapping[int, LeafType], check_values: bool | None) -> PyTree:
    """Casts the leaves to their targets, which are given by position."""
    leaves, treedef = jax.tree.flatten(carry)
    leaves = [widen(x, targets[i]) if i in targets else x for i, x in enumerate(leaves)]
    wider = treedef.unflatten(leaves)
    return check_casts(carry, wider, "carry", check_values)
