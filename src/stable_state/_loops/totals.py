"""Keeping a scalar that is only added to from stalling in half precision.

The loop is first traced as it is. If its equation has such a total, `exact_sums` runs that
equation. Otherwise `lax` is called again, finds the body in its cache, and gives its own program.
"""

import dataclasses
import weakref
from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var
from jax.tree_util import KeyPath
from jaxtyping import Array, PyTree

from .._core import compat
from .._core.casting.checks import check_casts
from .._core.casting.leaves import astype, widen
from .._core.messages.errors import Replay, warn_precision
from .._core.messages.formatting import spell_paths
from .._core.pytrees.paths import by_path, with_leaves
from .._core.pytrees.types import FLOAT32, Kind, aval_of, dtype_of, is_half, kind_of, type_of
from .._core.tracing.graph import Graph
from .._core.tracing.program import Program, bodies_of, run, size, traced_like, value_of
from .._core.tracing.totals import SUMS, totals_in
from .._core.tracing.trace import Failure, Trace, try_trace
from .._core.user_steps.packing import repack, static_leaves, unpack, weak_positions
from .exact_sums import ExactSums, Summed, can_pass_through, rounded
from .policy import Policy
from .restarts import is_restart_requested

Loop = Callable[[PyTree], tuple[PyTree, PyTree]]  # from a packed carry to its end, and any outputs


def run_with_totals(
    loop: Loop, packed: PyTree, init: PyTree, policy: Policy, required: Collection[int] = ()
) -> tuple[PyTree, PyTree] | None:
    """Returns `loop(packed)`, with its totals summed in float32.

    The sums start from the user's own values in `init`. It returns `None` if there is no total, or
    if a leaf at a `required` position is none.
    """
    candidates = _candidates(packed, policy)
    if not candidates:
        return None
    traced = try_trace(loop, packed)
    if isinstance(traced, Failure):
        if compat.jit_is_disabled() and not is_restart_requested():  # The body may need values.
            return None
        raise traced.error
    program = Program.of(traced.jaxpr, traced.constants)
    eqn = next((eqn for eqn in program.eqns if compat.loop_of(eqn)), None)
    if eqn is None:
        return None
    positions = _positions(eqn, program, packed, candidates)
    totals = _cached_totals(eqn, tuple(positions))
    if not {positions[index] for index in totals.summed}.issuperset(required):
        return None
    if totals.stalling:
        paths = list(by_path(init))
        warn_of_stalling([paths[positions[index]] for index in totals.stalling])
    if totals.run is None:
        return None

    leaves = jax.tree.leaves(init)
    values = program.values([x for x in jax.tree.leaves(packed) if aval_of(x)])
    sums = {}
    for each in program.eqns:
        if each is not eqn:
            run(each, values)
            continue
        starts = [
            widen(astype(leaves[positions[index]], FLOAT32), type_of(_start_of_sum(eqn, index)))
            for index in totals.summed
        ]
        results = totals.run(*starts, *[value_of(atom, values) for atom in eqn.invars])
        values.update(zip(eqn.outvars, results[len(starts) :], strict=True))
        for index, exact in zip(totals.summed, results, strict=False):
            if positions[index] in weak_positions(packed):  # Nobody chose its narrow range.
                sums[positions[index]] = exact
            values[eqn.outvars[index]] = rounded(exact, values[eqn.outvars[index]].dtype)
    end, outputs = traced.with_arrays([value_of(atom, values) for atom in program.outputs])
    return repack(_checked(unpack(end), sums, policy.check_values), end), outputs


def trace_in_float32(step: Replay, totals: Collection[KeyPath]) -> Trace | Failure:
    """Traces a step with these leaves of its carry in float32, as a loop of `lax`'s would need."""
    carry, *args = step.arguments
    leaves = by_path(carry)
    wide = {
        keys: dataclasses.replace(type_of(leaves[keys]), dtype=FLOAT32, weak_type=False).struct()
        for keys in totals
    }
    return try_trace(step.step, with_leaves(carry, wide), *args)


def warn_of_stalling(paths: Collection[KeyPath]) -> None:
    warn_precision(
        f"{spell_paths('carry', paths)} seems to be only added to, in half precision, so it may "
        "stall after a few hundred terms. It cannot be summed in float32 here. Start it as "
        "jnp.float32(0), and let the body accept that. To accept the rounding, start it as a "
        'half-precision array, and give a loop of ours on_drift="cast".'
    )


def _candidates(packed: PyTree, policy: Policy) -> set[int]:
    """Returns the positions of the leaves that may be totals. Only a trace can tell which are."""
    began_weak = weak_positions(packed)
    leaves = jax.tree.leaves(unpack(packed))
    halves = {
        i for i, x in enumerate(leaves) if getattr(x, "shape", None) == () and is_half(dtype_of(x))
    }
    halves = set() if policy.on_drift == "cast" else halves
    if compat.jit_is_disabled():  # A user who is debugging expects the body to see no tracers.
        may_have_totals = any(is_half(dtype_of(leaves[i])) for i in began_weak)
    else:  # Unless the loop widens, it leaves it to `lax` to promote an integer to a float.
        kinds = {kind_of(dtype_of(leaves[i])) for i in began_weak}
        may_have_totals = Kind.FLOAT in kinds or (kinds and not policy.widens)
    return halves | began_weak if halves or may_have_totals else set()


def _positions(
    eqn: JaxprEqn, program: Program, packed: PyTree, candidates: set[int]
) -> dict[int, int]:
    """Maps the loop's carry to the user's, for the floats among the candidates.

    `lax` promotes weak leaves before the loop, adds a counter, and leaves out what never changes.
    """
    statics = static_leaves(packed)
    leaves = enumerate(jax.tree.leaves(unpack(packed)))
    traced = [i for i, x in leaves if i not in statics and aval_of(x)]
    sources = dict(zip(program.inputs, traced, strict=True))
    for each in program.eqns:
        if each.primitive.name in compat.COPIES and isinstance(each.invars[0], Var):
            sources[each.outvars[0]] = sources.get(each.invars[0], -1)
    parts = compat.loop_of(eqn)
    assert parts is not None
    _, carry, _ = parts.split(eqn.invars[parts.skipped :])
    return {
        index: sources[var]
        for index, var in enumerate(carry)
        if isinstance(var, Var) and sources.get(var) in candidates
        if kind_of(dtype_of(var)) == Kind.FLOAT
    }


class _Totals(NamedTuple):
    """The totals of a loop, by their positions in its carry.

    Attributes:
        run: A function from the start of each sum and the loop's operands, to the end of each sum
            and the loop's results. It is `None` if there is no sum.
        summed: The totals that get a float32 sum.
        stalling: Those that cannot.
    """

    run: Callable[..., list[Array]] | None
    summed: list[int]
    stalling: list[int]


# A repeated eager call must not compile again. The entries are held by the loop's body and by its
# predicate, and refer to neither, so the arrays that these close over can be freed.
_known = weakref.WeakKeyDictionary[Any, weakref.WeakKeyDictionary[Any, dict[Hashable, _Totals]]]()


def _cached_totals(eqn: JaxprEqn, candidates: tuple[int, ...]) -> _Totals:
    if not all(aval_of(x) for x in eqn.invars):  # A Ref or a token has no stand-in to trace with.
        return _totals_of(eqn, candidates)
    bodies = list(bodies_of(eqn))
    known = _known.setdefault(bodies[0], weakref.WeakKeyDictionary()).setdefault(bodies[-1], {})
    options = [(name, x) for name, x in eqn.params.items() if not hasattr(x, "eqns")]
    key = candidates, *options, *(x.aval for x in eqn.invars)
    if key not in known:
        run, summed, stalling = _totals_of(eqn, candidates)
        operands = [*(_start_of_sum(eqn, index) for index in summed), *eqn.invars]
        known[key] = _Totals(run and traced_like(run, operands), summed, stalling)
    return known[key]


def _totals_of(eqn: JaxprEqn, candidates: tuple[int, ...]) -> _Totals:
    parts = compat.loop_of(eqn)
    assert parts is not None

    def totals(graph: Graph, may_guess: bool) -> dict[int, Any]:
        _, carry, _ = parts.split(graph.inputs)
        return totals_in(graph, {i: (carry[i], graph.outputs[i]) for i in candidates}, may_guess)

    every = totals(Graph(parts.body), may_guess=True)
    if not every:
        return _Totals(None, [], [])
    graph = Graph(parts.body, can_pass_through)
    paths = totals(graph, may_guess=False)
    stalling = [index for index in every if index not in paths]
    if not paths:
        return _Totals(None, [], stalling)

    # An addition that the total does not come from reads the sum too, so that `total + x` has one
    # value wherever it is written. But `total - previous` must not see their rounding errors.
    _, carry, _ = parts.split(graph.inputs)
    for start, end in zip(carry, graph.outputs, strict=False):
        start.inputs.append(end)
    graph.mark([])
    on_path = set().union(*paths.values())
    additions = frozenset(
        node.equations
        for node in graph.nodes
        if node.operation in SUMS
        if node in on_path
        or (is_half(dtype_of(node)) and sum(bool(x.marks) for x in node.inputs) == 1)
    )
    sums = ExactSums(additions, frozenset({1, *(size(eqn.outvars[index]) for index in paths)}))
    first = parts.skipped + parts.constants

    def with_sums(*arrays: Array) -> list[Array]:
        summed = [Summed(x) for x in arrays[len(paths) :]]
        for index, start in zip(paths, arrays, strict=False):
            summed[first + index] = summed[first + index]._replace(exact=start)
        results = sums.loop(eqn, summed, (), list(paths))
        return [x.widened() for x in map(results.__getitem__, paths)] + [x.value for x in results]

    return _Totals(with_sums, list(paths), stalling)


def _start_of_sum(eqn: JaxprEqn, index: int) -> Var:
    total: Any = eqn.outvars[index].aval
    return Var(total.update(dtype=FLOAT32, weak_type=False))


def _checked(carry: PyTree, sums: dict[int, Array], check_values: bool | None) -> PyTree:
    """Raises at run time if a total has outgrown its dtype, as it can in float16 or float8."""
    leaves, treedef = jax.tree.flatten(carry)
    risky = {i: x for i, x in sums.items() if _has_less_range(leaves[i])}
    exact = treedef.unflatten(risky.get(i, leaf) for i, leaf in enumerate(leaves))
    return check_casts(exact, carry, "carry", check_values) if risky else carry


def _has_less_range(total: Array) -> bool:
    return jnp.finfo(total.dtype).maxexp < jnp.finfo(FLOAT32).maxexp
