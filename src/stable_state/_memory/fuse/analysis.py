"""Finding the loops over layers, and the equations that can move into each."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from ..._core import compat
from ..._core.tracing.program import Atom, nbytes, size, variables
from .gradients import Flow, rows_of
from .rules import Split, split_of


@dataclasses.dataclass(eq=False)
class LayerLoop:
    """A `scan` over the layers.

    Attributes:
        needed: What the rest of the program takes from it: its carry, reductions over its layers,
            and values that have to be stacked.
    """

    eqn: JaxprEqn
    parts: compat.Loop
    needed: dict[Var, None] = dataclasses.field(default_factory=dict)

    @property
    def layers(self) -> int:
        return self.eqn.params["length"]

    @property
    def carry(self) -> list[Var]:
        return self.eqn.outvars[: self.parts.carried]

    @property
    def stacks(self) -> list[Var]:
        return self.eqn.outvars[self.parts.carried :]


class Layered(NamedTuple):
    """A value that a loop computes one layer at a time, along `axis`, from its output `source`."""

    loop: LayerLoop
    axis: int
    source: Var


@dataclasses.dataclass
class Analysis:
    """A program, divided between its loops over layers and the rest.

    Attributes:
        loops: The loops, by their equations.
        layered: The values that exist inside a loop.
        moved: The loop that each equation has moved into, and how it is split there.
        held: The gradients that an equation needs whole, with that equation.
    """

    flow: Flow
    loops: dict[JaxprEqn, LayerLoop] = dataclasses.field(default_factory=dict)
    layered: dict[Var, Layered] = dataclasses.field(default_factory=dict)
    moved: dict[JaxprEqn, tuple[LayerLoop, Split]] = dataclasses.field(default_factory=dict)
    held: dict[Var, JaxprEqn] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def results(self) -> set[Var]:
        """The step's results, which are stacked anyway. A sharding constraint copies nothing."""
        results = set(variables(self.flow.program.outputs))
        for eqn in reversed(self.flow.program.eqns):
            if eqn.primitive.name == "sharding_constraint" and eqn.outvars[0] in results:
                results.update(variables(eqn.invars))
        return results

    @property
    def bytes_of_one_layer(self) -> int:
        """What the loops hold of the weights and the state. It can outweigh a short stack."""
        outputs = [x for x in variables(self.flow.program.outputs) if x in self.layered]
        return sum(nbytes(var) // self.layered[var].loop.layers for var in outputs)

    def loop_of(self, var: Var) -> LayerLoop | None:
        """Returns the loop that computes `var` one layer at a time, if there is one."""
        return self.layered[var].loop if var in self.layered else None


def analyse(flow: Flow) -> Analysis:
    analysis = Analysis(flow)
    sizes = {size(var) for var in flow.stacked_gradients}
    used = {var for eqn in flow.program.eqns for var in variables(eqn.invars)} | analysis.results
    unstored = set(flow.stacked_gradients)  # These come from a gradient, and not through a result.
    for eqn in flow.program.eqns:
        parts = compat.loop_of(eqn) if eqn.primitive.name == "scan" else None
        whole = eqn.invars if parts else _place(analysis, eqn)
        _need_whole(analysis, eqn, whole, unstored)
        if not unstored.isdisjoint(variables(eqn.invars)):
            unstored.update(x for x in eqn.outvars if x not in analysis.results and size(x) > 1)
        if parts is None:
            continue

        gradients = dict.fromkeys(var for var in eqn.outvars if var in flow.stacked_gradients)
        # A forward loop is rewritten too if its weights are cast or transposed before it, or a
        # converted copy of the stack would exist.
        converted = [x for x in variables(rows_of(eqn)) if x in flow.producers and size(x) in sizes]
        converts = any(x not in analysis.layered and flow.inputs_behind(x) for x in converted)
        loop = LayerLoop(eqn, parts)
        if compat.has_side_effects(eqn):
            analysis.held.update(dict.fromkeys(gradients, eqn))
        elif loop.layers > 1 and (gradients or converts):
            analysis.loops[eqn] = loop
            analysis.layered.update({var: Layered(loop, 0, var) for var in gradients})
            loop.needed.update((x, None) for x in eqn.outvars if x in used and x not in gradients)
    for var in variables(flow.program.outputs):
        if loop := analysis.loop_of(var):
            loop.needed[var] = None
    return analysis


def _place(analysis: Analysis, eqn: JaxprEqn) -> list[Atom]:
    """Moves an equation into the loop that its operands come from, if it can go there.

    Returns the operands that it needs whole.
    """
    operands = {
        position: analysis.layered[atom]
        for position, atom in enumerate(eqn.invars)
        if isinstance(atom, Var) and atom in analysis.layered
    }
    if not operands:
        return []
    # A stack that two loops share can be finished only in the later one.
    order = list(analysis.loops.values())
    position, chosen = max(operands.items(), key=lambda item: order.index(item[1].loop))
    own = {i: value for i, value in operands.items() if value.loop is chosen.loop}
    split = split_of(eqn, position, chosen.axis, chosen.loop.layers)
    if split is None or any(split.operands[i] != value.axis for i, value in own.items()):
        return eqn.invars
    # A result of the step is stacked anyway, so it can be measured or constrained after the loop.
    changes_nothing = eqn.primitive.name in ("optimization_barrier", "sharding_constraint")
    only_results = all(eqn.invars[i] in analysis.results for i in own)
    if only_results and (split.result is None or changes_nothing):
        return eqn.invars

    analysis.moved[eqn] = chosen.loop, split
    for var in eqn.outvars:
        if split.result is None:
            chosen.loop.needed[var] = None
        else:
            analysis.layered[var] = chosen._replace(axis=split.result)
    return [eqn.invars[i] for i in operands if i not in own]


def _need_whole(
    analysis: Analysis, eqn: JaxprEqn, atoms: Iterable[Atom], unstored: set[Var]
) -> None:
    for var in variables(atoms):
        value = analysis.layered.get(var)
        if value is not None:
            value.loop.needed[var] = None
            is_gradient = var in unstored and var not in analysis.results
            if is_gradient and size(var) >= size(value.source):
                analysis.held.setdefault(value.source, eqn)
