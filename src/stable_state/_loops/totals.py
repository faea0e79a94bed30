"""Keeping a Python scalar that is only added to from stalling in half precision.

The loop is first traced as it is. If its equation has such a total, `exact_sums` runs that
equation. Otherwise `lax` is called again, finds the body in its cache, and gives its own program.
"""

import dataclasses
import functools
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
from .._core.tracing.program import Program, run, size, value_of
from .._core.tracing.totals import SUMS, totals_in
from .._core.tracing.trace import Failure, Trace, try_trace
from .._core.user_steps.packing import Packed, repack, unpack
from .exact_sums import ExactSums, Summed, can_pass_through, rounded

Loop = Callable[[PyTree], tuple[PyTree, PyTree]]  # from a packed carry to its end, and any outputs


def run_with_totals(
    loop: Loop,
    packed: Packed,
    init: PyTree,
    check_values: bool | None,
    required: Collection[int] = (),
) -> tuple[PyTree, PyTree] | None:
    """Returns `loop(packed)`, with the totals among the weakly typed leaves summed in float32.

    The sums start from the user's own values in `init`. It returns `None` if there is no total, or
    if a leaf at a `required` position is none.
    """
    traced = try_trace(loop, packed)
    if isinstance(traced, Failure):
        if compat.jit_is_disabled():  # The body may need values.
            return None
        raise traced.error
    program = Program.of(traced.jaxpr, traced.constants)
    eqn = next((eqn for eqn in program.eqns if compat.loop_of(eqn)), None)
    if eqn is None:
        return None
    positions = _weak_leaves(eqn, program, packed)
    totals = _totals_of(_Equation(eqn), tuple(positions))
    if not {positions[index] for index in totals.summed}.issuperset(required):
        return None
    if totals.stalling:
        paths = list(by_path(init))
        warn_of_stalling([paths[positions[index]] for index in totals.stalling])
    if totals.run is None:
        return None

    leaves = jax.tree.leaves(init)
    starts = {index: astype(leaves[positions[index]], FLOAT32) for index in totals.summed}
    values = program.values([x for x in packed.arrays if aval_of(x)])
    sums = {}
    for each in program.eqns:
        if each is not eqn:
            run(each, values)
            continue
        results = totals.run([value_of(atom, values) for atom in eqn.invars], starts)
        for index, (var, (value, exact)) in enumerate(zip(eqn.outvars, results, strict=True)):
            values[var] = value if exact is None else rounded(exact, value.dtype)
            if exact is not None:
                sums[positions[index]] = exact
    end, outputs = traced.with_arrays([value_of(atom, values) for atom in program.outputs])
    return repack(_checked(unpack(end), sums, check_values), end), outputs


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
        f"{spell_paths('carry', paths)} is only added to, in half precision, so it may stall after "
        "a few hundred terms. It cannot be summed in float32 here. Start it as jnp.float32(0), and "
        "let the body accept that. To accept the rounding, start it as a half-precision array."
    )


def _weak_leaves(eqn: JaxprEqn, program: Program, packed: Packed) -> dict[int, int]:
    """Maps the loop's carry to the user's, for the floats that began weakly typed.

    `lax` promotes those before the loop, adds a counter, and leaves out what never changes.
    """
    statics = {position for position, _, _ in packed.layout.statics}
    arrays = [i for i in range(packed.layout.treedef.num_leaves) if i not in statics]
    traced = [i for i, x in zip(arrays, packed.arrays, strict=True) if aval_of(x)]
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
        if isinstance(var, Var) and sources.get(var) in packed.layout.weak
        if kind_of(dtype_of(var)) == Kind.FLOAT
    }


class _Equation:
    """Makes an equation a cache key, so that a repeated eager call does not compile again."""

    def __init__(self, eqn: JaxprEqn) -> None:
        self.eqn = eqn
        self._key: Hashable = eqn.primitive, *eqn.params.items(), *(x.aval for x in eqn.invars)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: Any) -> bool:
        return self._key == other._key


class _Totals(NamedTuple):
    """The totals of a loop, by their positions in its carry.

    Attributes:
        run: Runs the loop, given its operands and the start of each sum. `None` if there is no sum.
        summed: The totals that get a float32 sum.
        stalling: Those that cannot.
    """

    run: Callable[[list[Array], dict[int, Array]], list[Summed]] | None
    summed: list[int]
    stalling: list[int]


@functools.lru_cache(maxsize=128)
def _totals_of(equation: _Equation, candidates: tuple[int, ...]) -> _Totals:
    eqn = equation.eqn
    parts = compat.loop_of(eqn)
    assert parts is not None

    def totals(graph: Graph) -> dict[int, Any]:
        _, carry, _ = parts.split(graph.inputs)
        return totals_in(graph, {i: (carry[i], graph.outputs[i]) for i in candidates})

    every = totals(Graph(parts.body))
    if not every:
        return _Totals(None, [], [])
    graph = Graph(parts.body, can_pass_through)
    paths = totals(graph)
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
    sums = ExactSums(additions, max(size(eqn.outvars[index]) for index in paths))

    @jax.jit
    def with_sums(operands: list[Array], starts: dict[int, Array]) -> list[Summed]:
        summed = [Summed(x) for x in operands]
        for index, start in starts.items():
            position = parts.skipped + parts.constants + index
            like = dataclasses.replace(type_of(operands[position]), dtype=FLOAT32, weak_type=False)
            summed[position] = Summed(operands[position], widen(start, like))
        return sums.loop(eqn, summed, (), list(paths))

    return _Totals(with_sums, list(paths), stalling)


def _checked(carry: PyTree, sums: dict[int, Array], check_values: bool | None) -> PyTree:
    """Raises at run time if a total has outgrown its dtype, as it can in float16 or float8."""
    leaves, treedef = jax.tree.flatten(carry)
    risky = {i: x for i, x in sums.items() if _has_less_range(leaves[i])}
    exact = treedef.unflatten(risky.get(i, leaf) for i, leaf in enumerate(leaves))
    return check_casts(exact, carry, "carry", check_values) if risky else carry


def _has_less_range(total: Array) -> bool:
    return jnp.finfo(total.dtype).maxexp < jnp.finfo(FLOAT32).maxexp
