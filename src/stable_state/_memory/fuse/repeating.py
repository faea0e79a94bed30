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

from collections.abc import Collection

from jax.extend.core import JaxprEqn, Var

from ..._core import compat
from ..._core.compat import is_backward
from ..._core.pytrees.types import is_inexact
from ..._core.tracing.program import Program, Writer, in_stages, needed_for, size, variables
from .finite import all_finite, as_finite_as_before
from .gates import Gates
from .gradients import Flow, products_in
from .waiting import after


def with_passes(flow: Flow, repeated: Collection[JaxprEqn], gates: Gates) -> Program:
    """Returns the program with these equations run once more after each set of gates."""
    passes = _Passes(flow, set(repeated), gates.most_kept)
    operands = dict.fromkeys(var for eqn in repeated for var in variables(eqn.invars))
    cotangents = [var for var in operands if _is_cotangent(var, flow, passes.repeated)]
    for waited_for in gates.by_pass:
        others = [var for var in cotangents if var not in waited_for]
        flags = passes.add_pass([*waited_for, *others], is_last=False)
        passes.add_barrier([*waited_for, *flags], others)
        passes.forget_transients()
    passes.add_pass(variables(flow.program.outputs), is_last=True)
    return passes.writer.finished()


class _Passes:
    """Writes a new program, pass by pass."""

    def __init__(self, flow: Flow, repeated: set[JaxprEqn], most_kept: int) -> None:
        self.flow = flow
        self.repeated = repeated
        self.most_kept = most_kept
        self.writer = Writer(flow.program)
        self._transients: set[Var] = set()  # Each pass computes these for itself.
        self._finished_effects: set[JaxprEqn] = set()
        self._was_finite: dict[Var, Var] = {}  # a flag for each gradient of an earlier pass

    def add_pass(self, targets: list[Var], is_last: bool) -> list[Var]:
        """Adds the equations that the targets need, and returns the flags of the last stage."""
        eqns = needed_for(
            targets,
            self.flow.program.eqns,
            known=self.writer.names,
            finished=self._finished_effects,
            all_effects=is_last,
        )
        stages = sorted(in_stages(eqns, self._stages_of_repeated(eqns)).items())
        last_use = {}
        for number, stage in stages:
            last_use.update((var, number) for eqn in stage for var in variables(eqn.invars))

        wanted = set(targets)
        results: list[Var] = []
        flags: list[Var] = []
        for number, stage in stages:
            if results:
                self.add_barrier(results + flags, [max(self._cotangents_of(stage[0]), key=size)])
                flags = []
            results = []
            for eqn in stage:
                self._add(eqn)
                flags += self._guard_gradients(eqn, is_last)
                if eqn in self.flow.backward or not self._takes_transients(eqn):
                    continue
                for var in eqn.outvars:
                    is_read_later = size(var) <= self.most_kept and last_use.get(var, 0) > number
                    if var in wanted or is_read_later:
                        results.append(var)
        return flags

    def add_barrier(self, first: list[Var], then: list[Var]) -> None:
        self.writer.replace(lambda *xs: after(xs[: len(first)], xs[len(first) :]), first + then)

    def forget_transients(self) -> None:
        """Makes the next pass compute its large values, and those of the backward pass, again."""
        for var in self._transients:
            eqn = self.flow.producers[var]
            is_internal = eqn in self.repeated and var not in self.flow.gradients
            if (size(var) > self.most_kept or is_internal) and eqn not in self._finished_effects:
                del self.writer.names[var]
        self._transients.clear()

    def _add(self, eqn: JaxprEqn) -> None:
        # An equation may run again for only some of its results. The small gradients among the
        # others keep the values that the gates were computed from.
        names = self.writer.names
        kept = {var: names[var] for var in eqn.outvars if var in names}
        self.writer.copy(eqn)
        names.update(kept)
        if eqn in self.repeated or self._takes_transients(eqn):
            self._transients.update(eqn.outvars)
        if compat.has_side_effects(eqn):
            self._finished_effects.add(eqn)

    def _guard_gradients(self, eqn: JaxprEqn, is_last: bool) -> list[Var]:
        """Records whether each new gradient is finite, or keeps a repeated one as finite as it was.

        Returns the new flags.
        """
        flags = []
        for var in eqn.outvars if eqn in self.repeated else ():
            if var in self._was_finite:
                operands = var, self._was_finite[var]
                results = self.writer.call(lambda *xs: [as_finite_as_before(*xs)], operands)
                self.writer.names[var] = results[0]
            elif not is_last and self._is_large_gradient(var):
                flags += self.writer.call(lambda x: [all_finite(x)], [var])
                self._was_finite[var] = flags[-1]
        return flags

    def _is_large_gradient(self, var: Var) -> bool:
        return var in self.flow.gradients and size(var) > self.most_kept and is_inexact(var)

    def _takes_transients(self, eqn: JaxprEqn) -> bool:
        """Whether each pass has to run this again. `loops` decides that for a scan over layers."""
        is_kept = eqn in self.flow.backward and eqn not in self.repeated
        return not is_kept and not self._transients.isdisjoint(variables(eqn.invars))

    def _stages_of_repeated(self, eqns: list[JaxprEqn]) -> dict[Var | JaxprEqn, int]:
        """Starts a stage with the first product of a new cotangent after a gradient.

        Until then the old weight is still read.
        """
        stage_of = {}
        number = 0
        multiplied: set[Var] = set()
        has_gradient = False
        for eqn in eqns:
            if eqn not in self.repeated:
                continue
            cotangents = self._cotangents_of(eqn) if products_in(eqn) else []
            if has_gradient and cotangents and multiplied.isdisjoint(cotangents):
                number += 1
                has_gradient = False
                multiplied.clear()
            multiplied.update(cotangents)
            stage_of[eqn] = number
            has_gradient |= any(self._is_large_gradient(var) for var in eqn.outvars)
        return stage_of

    def _cotangents_of(self, eqn: JaxprEqn) -> list[Var]:
        producers = self.flow.producers
        return [x for x in variables(eqn.invars) if x in producers and is_backward(producers[x])]


def _is_cotangent(var: Var, flow: Flow, repeated: set[JaxprEqn]) -> bool:
    """Whether this is a cotangent from which the repeated pass starts.

    A saved activation is not. Behind a barrier, XLA could no longer fuse it away.
    """
    eqn = flow.producers.get(var)
    if eqn is None or not is_backward(eqn) or eqn in repeated:
        return False
    return var not in flow.stacked_gradients and (size(var) == 1 or bool(variables(eqn.invars)))
