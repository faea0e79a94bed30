"""`settle`, which finds an initial carry whose type a step does not change."""

import collections
import dataclasses
from collections.abc import Collection
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath, SequenceKey
from jaxtyping import PyTree

from .._core.arguments import check_callable
from .._core.casting.leaves import widen
from .._core.casting.placement import place_start
from .._core.compat import PASSING_ON
from .._core.messages.errors import (
    DriftError,
    OutgrownStateError,
    Replay,
    drift_error,
    warn_precision,
)
from .._core.messages.formatting import join_truncated
from .._core.pytrees.diff import Comparison, Drift, compare
from .._core.pytrees.paths import by_path, names_of, none_paths, one_level, with_leaves
from .._core.pytrees.rules import join_shapes, join_varying, python_zero, refusal_of
from .._core.pytrees.types import (
    FLOAT32,
    Kind,
    Leaf,
    LeafType,
    as_operand,
    aval_of,
    is_half,
    is_python_scalar,
    type_of,
)
from .._core.tracing.graph import Graph, Node
from .._core.tracing.modes import letting_carry_vary
from .._core.tracing.totals import KEEPING, SUMS, path_of_sums, totals_among
from .._core.tracing.trace import Failure, Trace, try_trace
from .._core.user_steps.calling import Step, StepCall
from .._core.user_steps.carried import ArgumentNumbers
from .guard import refused_by_default
from .totals import trace_in_float32, warn_of_stalling
from .widening import note_widening, widened, widened_to_hold, wider_dtypes

Carry = TypeVar("Carry")

# A leaf that has to change more often than this is taken to grow without end.
_MOST_WIDENINGS = 12
_ADDING = SUMS | {"scatter-add"}
_NOT_READING = (KEEPING | PASSING_ON) - {"select_n"}


def settle(
    step: Step,
    carry: Carry,
    *args: PyTree,
    has_aux: bool = False,
    carry_argnums: ArgumentNumbers = None,
    **kwargs: PyTree,
) -> Carry:
    """Widens `carry` as little as possible, until `step` no longer makes it wider.

    Dtypes, weak types, shapes and varying axes are widened. A `None` or a missing dict key
    becomes zeros, if the step overwrites it or only adds to it. A Python number that the step
    changes becomes an array. One that the step only adds to becomes float32 rather than
    half-precision, in which it would stall. Arrays that are not committed to a device are placed
    beside those that are, or on the one device of `args`, so that a jitted step compiles once.
    The step is only traced.

    No value changes, unless the step turns a Python float into a dtype that is too narrow for it.
    Then it is rounded, with a `PrecisionWarning`. A leaf that the step returns in a narrower type,
    or resets to a constant, is left as it is. Our loops and `stabilize_step` cast that back.

    Args:
        step: A function from `(carry, *args)` to the next carry.
        carry: The initial carry. Its leaves may be `ShapeDtypeStruct`s.
        *args: Example values for the other arguments of `step`.
        has_aux: Whether `step` returns `(carry, aux)`.
        carry_argnums: The positions of the carried arguments, if there are several, as in
            `explain`. They are returned as a tuple.
        **kwargs: The keyword arguments of `step`.

    Returns:
        A carry with the same values, which a loop over `step` does not have to widen.

    Raises:
        DriftError: If the step removes a leaf, reduces its shape, makes it grow without end,
            mixes a boolean and an integer in it, or uses a value that the start does not give.

    Examples:
        >>> step = lambda c: {"n": c["n"] + jnp.float32(0.5), "last": c["n"]}
        >>> ss.settle(step, {"n": jnp.int32(1), "last": None})
        {'last': Array(0., dtype=float32), 'n': Array(1., dtype=float32)}
    """
    check_callable("step", step)
    call, start = StepCall.of(step, (carry, *args), kwargs, has_aux, carry_argnums)
    given = by_path(start)
    template, traced = settled_types(call.on(start), given)
    wanted = by_path(template)
    targets = {
        position: type_of(wanted[keys])
        for position, (keys, leaf) in enumerate(given.items())
        if wanted[keys] is not leaf and aval_of(wanted[keys])
    }
    leaves = wanted | by_path(widened(start, targets, check_values=True))
    if not any(isinstance(x, jax.ShapeDtypeStruct) for x in given.values()):
        leaves |= {keys: _zeros(x) for keys, x in wanted.items() if keys not in given}
        numbers = [keys for keys in changed_paths(traced) if is_python_scalar(leaves[keys])]
        leaves |= {keys: jnp.asarray(as_operand(leaves[keys])) for keys in numbers}
    settled = with_leaves(template, leaves)
    return call.as_arguments(place_start(settled, (call.args, kwargs)))


def settled_types(call: Replay, values: dict[KeyPath, Leaf]) -> tuple[PyTree, Trace]:
    """Returns the carry with a `ShapeDtypeStruct` for each leaf that changes, and its trace.

    The new types hold the initial `values`.
    """
    start, *args = call.arguments
    carry = start
    given = by_path(carry)
    nodes = {keys[:i] for keys in (*given, *none_paths(carry), ()) for i in range(len(keys) + 1)}
    types = {keys: type_of(leaf) for keys, leaf in given.items() if aval_of(leaf)}
    weak_floats = {keys for keys, own in types.items() if own.weak_type and own.kind == Kind.FLOAT}
    widenings: collections.Counter[KeyPath] = collections.Counter()
    while True:
        with letting_carry_vary():
            traced = try_trace(call.step, carry, *args)
        if isinstance(traced, Failure):
            if not isinstance(traced.error, OutgrownStateError):
                note_widening(traced.error, start, carry)
                raise traced.error
            carry = _with_room_for(traced.error, carry, widenings)
            continue
        comparison = compare(carry, traced.result, call.names[0])
        drifts = comparison.drifts()
        replay = call._replace(arguments=(carry, *args))
        targets = {} if comparison.mismatches else _targets(comparison, replay, traced, values)
        rounded = [drift for drift in drifts if _to_half(drift) and drift.keys in weak_floats]
        if comparison.mismatches:
            broken = [drift for drift in drifts if drift.is_structural]
            if any(drift.before not in ("None", "absent") for drift in broken):
                raise _never_settles(drifts, replay)
            grown = {_last_among(nodes, drift.keys) for drift in broken}
            carry = _filled(carry, comparison.tree)
        elif targets:
            grown = set(targets)
            carry = with_leaves(carry, {keys: t.struct() for keys, t in targets.items()})
        elif rounded:  # The step insists on a dtype that is too narrow for a Python float.
            _warn_of_rounded_start(rounded)
            grown = {drift.keys for drift in rounded}
            weak_floats -= grown
            carry = with_leaves(carry, {keys: traced.leaves[keys] for keys in grown})
        else:
            if refused := refused_by_default(comparison, traced):
                raise _never_settles(refused, replay)
            _refuse_read_slots(traced, given.keys(), call.names[0])
            return carry, traced
        widenings.update(grown)
        if max(widenings.values()) > _MOST_WIDENINGS:
            raise _never_settles(drifts, replay)


def _refuse_read_slots(traced: Trace, given: Collection[KeyPath], root: str) -> None:
    """Raises unless each slot that was empty is overwritten or only added to.

    Zero is the wrong start for anything else, such as a minimum or an average.
    """
    slots = [keys for keys in traced.output_paths if keys not in given]
    if not slots:
        return
    graph = Graph(traced.jaxpr)
    inputs = dict(zip(traced.input_paths, graph.inputs, strict=True))
    outputs = dict(zip(traced.output_paths, graph.outputs, strict=True))
    starts = [inputs[SequenceKey(0), *keys] for keys in slots]
    graph.mark([[start] for start in starts])
    users = collections.defaultdict(list)
    for node in graph.nodes:
        for source in node.inputs:
            users[source].append(node)

    def is_read(value: Node, sums: set[Node]) -> bool:
        """Whether anything but the slot's own sum uses this value before something is added."""
        before_adding = [x for x in users[value] if x not in sums or x.operation not in _ADDING]
        return any(
            not (x in sums or x.operation in _NOT_READING) or is_read(x, sums)
            for x in before_adding
        )

    drifts = []
    for bit, (keys, start) in enumerate(zip(slots, starts, strict=True)):
        sums = path_of_sums(outputs[keys], 1 << bit, may_guess=False, sums=_ADDING)
        if (outputs[keys].marks >> bit & 1 and not sums) or is_read(start, sums):
            drifts.append(Drift(keys, "None", type_of(traced.leaves[keys]), ("structure",), root))
    if drifts:
        leaves = join_truncated([f"{drift.path} ({drift.after})" for drift in drifts], 5)
        raise DriftError(
            f"settle cannot choose a start for {leaves}. It fills an empty slot with zeros only "
            "if the step overwrites it or only adds to it, and this step uses its value in "
            "another way. Give it a start of that type: jnp.inf for a minimum, the first value "
            "for an average, or zeros if they are right. Or take the first step before the loop.",
            drifts,
        )


def changed_paths(traced: Trace) -> list[KeyPath]:
    """Returns the leaves of the carry that the step does not return as they came."""
    graph = Graph(traced.jaxpr)
    inputs = dict(zip(graph.inputs, traced.input_paths, strict=True))
    changed = []
    for keys, node in zip(traced.output_paths, graph.outputs, strict=True):
        while not node.equations and len(node.inputs) == 1:
            node = node.inputs[0]
        if inputs.get(node) != (SequenceKey(0), *keys):
            changed.append(keys)
    return changed


def _with_room_for(
    error: OutgrownStateError, carry: PyTree, widenings: collections.Counter[KeyPath]
) -> PyTree:
    """Widens the state of an optimizer that has outgrown it.

    The error does not say where the state is in the carry, so it is found by its paths and shapes.
    """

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
    comparison: Comparison, replay: Replay, traced: Trace, given: dict[KeyPath, Leaf]
) -> dict[KeyPath, LeafType]:
    wider = wider_dtypes(comparison, traced.literals)
    changed = zip(comparison.changes, comparison.drifts(), strict=True)
    narrowed = [d.keys for c, d in changed if c.before.weak_type and is_half(c.after.dtype)]
    totals = totals_among(traced, narrowed)
    if totals and isinstance(trace_in_float32(replay, totals), Failure):
        warn_of_stalling(totals)
        totals = []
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
                widened_to_hold(target, given[drift.keys]) if drift.keys in given else target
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
    subject = "the carry never settles: after every widening it still"
    return drift_error(subject, drifts, replay)


def _zeros(struct: Leaf) -> Leaf:
    if aval_of(struct) is None:
        return struct
    target = type_of(struct)
    if target.kind == Kind.OPAQUE:
        return widen(jnp.zeros(target.shape, target.dtype), target)
    return widen(jnp.asarray(python_zero(target.kind)), target)
