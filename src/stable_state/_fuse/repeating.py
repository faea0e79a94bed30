"""Updating the layers of a Python loop during the backward pass.

All gradients are held if the update waits for a gate, such as their norm. So a first pass computes
only the gates, and a second computes the gradients again for the update:

    cotangent --> backward pass --> norm --+
        |                                  v
        +------------------------------> barrier --> backward pass --> update

The barrier keeps XLA from merging the two passes, or starting the second early. A gate that
depends on another takes one more pass.

Within a pass, XLA's scheduler often uses each gradient as it arrives, but not always. So a further
barrier makes each layer wait for whatever is computed from the gradients before it.
"""

import dataclasses
from collections.abc import Collection

from jax.extend.core import JaxprEqn, Var

from .. import _compat
from .._tracing.program import Atom, Program, renamed, size, traced_like, variables
from .gates import Gates
from .gradients import Flow, products_in
from .waiting import after


def with_passes(flow: Flow, repeated: Collection[JaxprEqn], gates: Gates) -> Program:
    """Returns the program with these equations run once more after each set of gates."""
    program = flow.program
    writer = _Writer(flow, set(repeated), gates.most_kept)
    operands = dict.fromkeys(var for eqn in repeated for var in variables(eqn.invars))
    cotangents = [var for var in operands if _is_cotangent(var, flow, writer.repeated)]
    for waited_for in gates.by_pass:
        others = [var for var in cotangents if var not in waited_for]
        writer.add_pass([*waited_for, *others], is_last=False)
        writer.add_barrier(list(waited_for), others)
        writer.forget_transients()
    writer.add_pass(variables(program.outputs), is_last=True)
    outputs = [writer.names.get(x, x) if isinstance(x, Var) else x for x in program.outputs]
    return dataclasses.replace(program, eqns=writer.eqns, outputs=outputs)


@dataclasses.dataclass
class _Writer:
    """Copies equations into a new program, pass by pass.

    Attributes:
        names: The new variable for each old one that exists by now.
        transients: The old variables that each pass computes for itself.
        finished_effects: The equations whose side effects have happened.
    """

    flow: Flow
    repeated: set[JaxprEqn]
    most_kept: int
    eqns: list[JaxprEqn] = dataclasses.field(default_factory=list)
    names: dict[Var, Atom] = dataclasses.field(default_factory=dict)
    transients: set[Var] = dataclasses.field(default_factory=set)
    finished_effects: set[JaxprEqn] = dataclasses.field(default_factory=set)

    def add_pass(self, targets: list[Var], is_last: bool) -> None:
        stages = self._in_stages(self._needed_for(targets, is_last))
        last_use = {
            x: n for n, eqns in enumerate(stages) for e in eqns for x in variables(e.invars)
        }
        wanted = set(targets)
        results: list[Var] = []
        for number, stage in enumerate(stages):
            if results:
                self.add_barrier(results, [max(self._cotangents_of(stage[0]), key=size)])
            for eqn in stage:
                self._add(eqn)
            results = [
                var
                for eqn in stage
                if eqn not in self.flow.backward and self._takes_transients(eqn)
                for var in eqn.outvars
                if var in wanted or (size(var) <= self.most_kept and last_use.get(var, 0) > number)
            ]

    def add_barrier(self, first: list[Var], then: list[Var]) -> None:
        tied = [*first, *then]
        barrier = traced_like(lambda *xs: after(xs[: len(first)], xs[len(first) :]), tied)
        inside = dict(zip(barrier.inputs, [self.names.get(x, x) for x in tied], strict=True))
        self.eqns.extend(renamed(eqn, inside) for eqn in barrier.eqns)
        self.names.update(zip(tied, [inside[var] for var in barrier.outputs], strict=True))

    def forget_transients(self) -> None:
        """Small values and those with side effects stay, unless the backward pass uses them."""
        for var in self.transients:
            eqn = self.flow.producers[var]
            is_internal = eqn in self.repeated and var not in self.flow.gradients
            if (size(var) > self.most_kept or is_internal) and eqn not in self.finished_effects:
                del self.names[var]
        self.transients.clear()

    def _add(self, eqn: JaxprEqn) -> None:
        for var in eqn.outvars:  # It may run again for only some of its results.
            self.names.pop(var, None)
        self.eqns.append(renamed(eqn, self.names))
        if eqn in self.repeated or self._takes_transients(eqn):
            self.transients.update(eqn.outvars)
        if _compat.has_side_effects(eqn):
            self.finished_effects.add(eqn)

    def _takes_transients(self, eqn: JaxprEqn) -> bool:
        """The result of a scan over layers is never one, as `loops` decides when to repeat it."""
        is_kept = eqn in self.flow.backward and eqn not in self.repeated
        return not is_kept and not self.transients.isdisjoint(variables(eqn.invars))

    def _needed_for(self, targets: list[Var], is_last: bool) -> list[JaxprEqn]:
        needed = set(targets)
        eqns = []
        effect_follows = is_last  # Side effects keep their order.
        for eqn in reversed(self.flow.program.eqns):
            has_effect = _compat.has_side_effects(eqn) and eqn not in self.finished_effects
            is_missing = any(var in needed and var not in self.names for var in eqn.outvars)
            if is_missing or (has_effect and effect_follows):
                eqns.append(eqn)
                needed.update(variables(eqn.invars))
                effect_follows = effect_follows or has_effect
        return eqns[::-1]

    def _in_stages(self, eqns: list[JaxprEqn]) -> list[list[JaxprEqn]]:
        """A stage starts with the first product of a new cotangent after a gradient.

        Until then the old weight is still read. All other equations run as soon as they can.
        """
        stages: list[list[JaxprEqn]] = [[]]
        stage_of: dict[Var, int] = {}
        multiplied: set[Var] = set()
        has_gradient = False
        last_effect = 0
        for eqn in eqns:
            number = max((stage_of.get(var, 0) for var in variables(eqn.invars)), default=0)
            if eqn in self.repeated:
                cotangents = self._cotangents_of(eqn) if products_in(eqn) else []
                if has_gradient and cotangents and multiplied.isdisjoint(cotangents):
                    stages.append([])
                    has_gradient = False
                    multiplied.clear()
                multiplied.update(cotangents)
                number = len(stages) - 1
                gradients = (var for var in eqn.outvars if var in self.flow.gradients)
                has_gradient |= any(size(var) > self.most_kept for var in gradients)
            elif _compat.has_side_effects(eqn):
                number = last_effect = max(number, last_effect)
            stages[number].append(eqn)
            stage_of.update(dict.fromkeys(eqn.outvars, number))
        return stages

    def _cotangents_of(self, eqn: JaxprEqn) -> list[Var]:
        return [
            x for x in variables(eqn.invars) if self.flow.producers.get(x) in self.flow.backward
        ]


def _is_cotangent(var: Var, flow: Flow, repeated: set[JaxprEqn]) -> bool:
    """Saved activations are left out. Behind a barrier, XLA could no longer fuse them away."""
    eqn = flow.producers.get(var)
    if eqn is None or eqn not in flow.backward or eqn in repeated:
        return False
    return var not in flow.stacked_gradients and (size(var) == 1 or bool(variables(eqn.invars)))
