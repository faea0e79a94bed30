"""One pass over the layers: the body of a `scan`, followed by the equations that moved into it.

Other operands are computed a layer at a time too, down to an input, a broadcast or an `iota`.
Otherwise the decoded state and the rounding noise would exist whole.

Each stacked result is a buffer in the loop's carry. It starts as the input that it replaces, and
that input's layers are read from the buffer, so XLA can work in place.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxtyping import Array, Int

from ..._core.casting.leaves import convert
from ..._core.compat import in_default_layout
from ..._core.pytrees.types import FLOAT32, LeafType, from_aval, is_half, is_inexact, type_of
from ..._core.tracing.program import body_of, value_of
from .analysis import Analysis, LayerLoop
from .finite import all_finite, as_finite_as_before
from .rules import REDUCTIONS, Split, apply_to_layer, split_of

Index = Int[Array, ""]


class Slice(NamedTuple):
    """The current layer of a variable, along an axis."""

    var: Var
    axis: int


class _Carry(NamedTuple):
    own: list[Array]  # the carry of the original `scan`
    buffers: list[Array]
    totals: list[Array]
    read_ahead: list[Array]


def run_loop(
    analysis: Analysis,
    loop: LayerLoop,
    results: Sequence[Var],
    values: dict[Var, Array],
    was_finite: dict[Var, Array],
) -> dict[Var, Array]:
    """Computes these results of the loop. `values` has everything that exists whole.

    The first pass adds to `was_finite` a flag for each layer of each gradient.
    """
    own = set(loop.eqn.outvars)
    reduced = [var for var in results if var not in analysis.layered and var not in own]
    unstacked = {*reduced, *loop.carry}
    stacked = [
        Slice(var, analysis.layered[var].axis if var in analysis.layered else 0)
        for var in results
        if var not in unstacked
    ]
    body = _LayerBody(analysis, loop, values, was_finite)
    body.prepare(stacked, reduced, needs_carry=any(var in loop.carry for var in results))
    replaced = _replaced_inputs(analysis, stacked, body.reads)
    is_first_of_several = body.runs_scan and any(
        var not in values and var not in results for var in loop.needed
    )
    new_gradients = [
        var
        for var in loop.stacks
        if is_first_of_several and var in analysis.layered and var not in was_finite
        if is_inexact(var)
    ]
    last = loop.layers - 1
    reverse = loop.eqn.params["reverse"]

    # A matrix product may prefer a transposed layout. XLA would pass that on to a whole buffer, and
    # copy it before and after the loop. On a mesh, though, a layout constraint gathers its operand.
    meshes = [_type(result.var).mesh for result in stacked]
    pins_layouts = body.multiplies_matrices and all(m is None or m.size == 1 for m in meshes)

    def read_layers(buffers: list[Array], layer: Index | int) -> list[Array]:
        return [_layer_of(buffers[i], x.axis, layer, loop.layers) for i, x in replaced.items()]

    def step(carry: _Carry, layer: Index) -> tuple[_Carry, list[Array]]:
        slices = dict(zip(replaced.values(), carry.read_ahead, strict=True))
        own, slices, terms = body.run(carry.own, slices, layer)
        flags = [all_finite(slices[Slice(var, 0)]) for var in new_gradients]
        if pins_layouts:
            slices.update((result, in_default_layout(slices[result])) for result in stacked)
        buffers = [
            _with_layer(buffer, slices[result], result.axis, layer)
            for buffer, result in zip(carry.buffers, stacked, strict=True)
        ]
        totals = [
            REDUCTIONS[analysis.flow.producers[var].primitive.name].combine(
                total, terms[var].astype(total.dtype)
            )
            for total, var in zip(carry.totals, reduced, strict=True)
        ]
        # The next layer is read after this one is written. If one iteration reads a buffer and
        # then writes it, XLA's CPU backend copies the whole buffer each time.
        following = jnp.clip(layer - 1 if reverse else layer + 1, 0, last)
        return _Carry(own, buffers, totals, read_layers(buffers, following)), flags

    buffers = [
        values[replaced[i].var] if i in replaced else _filled(_type(result.var), 0)
        for i, result in enumerate(stacked)
    ]
    start = _Carry(
        body.initial_carry(),
        buffers,
        [_starting_total(analysis.flow.producers[var]) for var in reduced],
        read_layers(buffers, last if reverse else 0),
    )
    layers = jnp.arange(loop.layers, dtype=jnp.int32)
    end, flags = lax.scan(
        step, start, layers, reverse=reverse, unroll=loop.eqn.params["unroll"] or True
    )
    was_finite.update(zip(new_gradients, flags, strict=True))

    computed = dict(zip(loop.carry, end.own, strict=False))
    computed.update((result.var, x) for result, x in zip(stacked, end.buffers, strict=True))
    computed.update((v, x.astype(_type(v).dtype)) for v, x in zip(reduced, end.totals, strict=True))
    return {var: computed[var] for var in results}


@dataclasses.dataclass
class _LayerBody:
    """What one iteration computes.

    Attributes:
        reads: The slices that are taken from whole values.
        splits: The ways in which each equation is done on one layer.
        runs_scan: Whether the original body is needed. A later pass may find all it needs stacked.
    """

    analysis: Analysis
    loop: LayerLoop
    values: dict[Var, Array]
    was_finite: dict[Var, Array]
    reads: list[Slice] = dataclasses.field(default_factory=list)
    splits: dict[JaxprEqn, list[Split]] = dataclasses.field(default_factory=dict)
    runs_scan: bool = False

    def prepare(self, stacked: list[Slice], reduced: list[Var], needs_carry: bool) -> None:
        """Walks back from the results, to find the equations and the slices that they need."""
        pending = list(stacked)
        for var in reduced:
            eqn = self.analysis.flow.producers[var]
            pending += self._add(eqn, self.analysis.moved[eqn][1])
        if needs_carry:
            pending += self._add_scan()
        visited = set()
        while pending:
            wanted = pending.pop()
            if wanted in visited:
                continue
            visited.add(wanted)
            eqn = self.analysis.flow.producers.get(wanted.var)
            is_stacked_already = wanted.var in self.values and (
                eqn in self.analysis.moved or eqn in self.analysis.loops
            )
            if eqn is None or is_stacked_already:
                self.reads.append(wanted)
            elif eqn is self.loop.eqn:
                pending += self._add_scan()
            elif split := split_of(eqn, None, wanted.axis, self.loop.layers):
                pending += self._add(eqn, split)
            else:
                self.reads.append(wanted)

    @property
    def multiplies_matrices(self) -> bool:
        return any(eqn.primitive.name == "dot_general" for eqn in self.splits)

    def initial_carry(self) -> list[Array]:
        if not self.runs_scan:
            return []
        _, carry, _ = self.loop.parts.split(self.loop.eqn.invars)
        return [value_of(atom, self.values) for atom in carry]

    def run(
        self, carry: list[Array], slices: dict[Slice, Array], layer: Index
    ) -> tuple[list[Array], dict[Slice, Array], dict[Var, Array]]:
        """Returns the next carry, this layer's slices, and its terms of the reductions."""
        layers = self.loop.layers
        for read in self.reads:
            if read not in slices:
                slices[read] = _layer_of(self.values[read.var], read.axis, layer, layers)

        def operand(atom: Any, axis: int | None) -> Array:
            return value_of(atom, self.values) if axis is None else slices[Slice(atom, axis)]

        terms = {}
        for eqn in self.analysis.flow.program.eqns:
            if eqn is self.loop.eqn and self.runs_scan:
                constants, _, stacks = self.loop.parts.split(eqn.invars)
                rows = [lax.squeeze(operand(atom, 0), [0]) for atom in stacks]
                constants = [value_of(atom, self.values) for atom in constants]
                outputs = body_of(eqn.params["jaxpr"])(*constants, *carry, *rows)
                carry = list(outputs[: len(carry)])
                for var, row in zip(self.loop.stacks, outputs[len(carry) :], strict=True):
                    # Without a barrier, XLA may fuse the update into the product that gives the
                    # gradient, and skip the gradient's rounding to its dtype.
                    row = lax.optimization_barrier(row) if var in self.analysis.layered else row
                    if var in self.was_finite:
                        row = as_finite_as_before(row, self.was_finite[var][layer])
                    slices.setdefault(Slice(var, 0), lax.expand_dims(row, [0]))
            for split in self.splits.get(eqn, ()):
                pairs = zip(eqn.invars, split.operands, strict=True)
                results = apply_to_layer(
                    eqn, split, [operand(*pair) for pair in pairs], layer, layers
                )
                for var, result in zip(eqn.outvars, results, strict=True):
                    if split.result is None:
                        terms[var] = result
                    else:
                        slices[Slice(var, split.result)] = result
        return carry, slices, terms

    def _add(self, eqn: JaxprEqn, split: Split) -> list[Slice]:
        if split not in self.splits.setdefault(eqn, []):
            self.splits[eqn].append(split)
        pairs = zip(eqn.invars, split.operands, strict=True)
        return [Slice(cast(Var, atom), axis) for atom, axis in pairs if axis is not None]

    def _add_scan(self) -> list[Slice]:
        if self.runs_scan:
            return []
        self.runs_scan = True
        _, _, stacks = self.loop.parts.split(self.loop.eqn.invars)
        return [Slice(cast(Var, var), 0) for var in stacks]


def _replaced_inputs(
    analysis: Analysis, stacked: list[Slice], reads: list[Slice]
) -> dict[int, Slice]:
    """Pairs each output of the step, by its position in `stacked`, with the input that it replaces.

    That is the nearest input of the same type that it is computed from, as the old momentum is for
    the new one. A wrong guess costs a copy, and changes no value.
    """
    free = collections.defaultdict(dict)
    for read in reads:
        if read.var not in analysis.flow.producers:
            free[read.axis, _type(read.var)][read.var] = read
    results = {i: result for i, result in enumerate(stacked) if result.var in analysis.results}
    pools = {i: free[result.axis, _type(result.var)] for i, result in results.items()}
    candidates = [
        (rank, position, var)
        for position, result in results.items()
        for rank, var in enumerate(analysis.flow.inputs_behind(result.var))
    ]
    replaced = {}
    for _, position, var in sorted(candidates, key=lambda candidate: candidate[:2]):
        if position not in replaced and var in pools[position]:
            replaced[position] = pools[position].pop(var)
    for position, pool in pools.items():
        if position not in replaced and pool:
            replaced[position] = pool.pop(next(iter(pool)))
    return replaced


def _type(var: Any) -> LeafType:
    return from_aval(var.aval)


def _layer_of(x: Array, axis: int, layer: Index | int, layers: int) -> Array:
    size = x.shape[axis] // layers
    return lax.dynamic_slice_in_dim(x, layer * size, size, axis, allow_negative_indices=False)


def _with_layer(buffer: Array, update: Array, axis: int, layer: Index) -> Array:
    start = layer * update.shape[axis]
    return lax.dynamic_update_slice_in_dim(
        buffer, update, start, axis, allow_negative_indices=False
    )


def _starting_total(eqn: JaxprEqn) -> Array:
    """Sums in half precision are accumulated in float32, as one reduction would accumulate them."""
    own = _type(eqn.outvars[0])
    dtype = FLOAT32 if is_half(own.dtype) else own.dtype
    start = REDUCTIONS[eqn.primitive.name].start(dtype)
    return _filled(dataclasses.replace(own, dtype=dtype), start)


def _filled(target: LeafType, value: Any) -> Array:
    if jnp.issubdtype(target.dtype, jax.dtypes.prng_key):
        array = jnp.zeros(target.shape, target.dtype)
    else:
        array = jnp.full(target.shape, value, target.dtype)
    return convert(array, type_of(array), target)
