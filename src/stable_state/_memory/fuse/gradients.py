"""Finding the gradients in a program, and the weights that scans take."""

import collections
import dataclasses
import functools
import math
from collections.abc import Collection

from jax.extend.core import JaxprEqn, Var

from ..._core import compat
from ..._core.compat import is_backward, is_under_transpose
from ..._core.tracing.program import Atom, Program, all_equations, nbytes, size, variables

# A `scan` may take a part of a stack, or layers that the step has stacked.
_REGROUPING = {"concatenate", "dynamic_slice", "slice", "split", "stack"}


def stacks_of(eqn: JaxprEqn) -> list[Var]:
    """Returns the stacked outputs of a `scan`, and nothing for any other equation."""
    parts = compat.loop_of(eqn)
    return [] if parts is None else eqn.outvars[parts.carried :]


def products_in(eqn: JaxprEqn) -> list[Var]:
    """Returns the results of the matrix products and convolutions that an equation is or holds."""
    eqns = all_equations([eqn])
    return [
        x.outvars[0] for x in eqns if x.primitive.name in ("dot_general", "conv_general_dilated")
    ]


def rows_of(eqn: JaxprEqn) -> list[Atom]:
    """Returns the arrays that a `scan` scans over, and nothing for any other equation."""
    parts = compat.loop_of(eqn) if eqn.primitive.name == "scan" else None
    return [] if parts is None else parts.split(eqn.invars)[2]


@dataclasses.dataclass(frozen=True)
class Flow:
    """Where a program's values come from.

    Attributes:
        producers: The equation that computes each variable.
        backward: The equations of the backward pass.
    """

    program: Program
    producers: dict[Var, JaxprEqn]
    backward: set[JaxprEqn]

    @classmethod
    def of(cls, program: Program) -> "Flow":
        producers = {var: eqn for eqn in program.eqns for var in eqn.outvars}
        backward = set()
        from_cotangents: set[Var] = set()
        for eqn in program.eqns:
            follows = not from_cotangents.isdisjoint(variables(eqn.invars))
            # Under `jax_remat3`, each layer's recomputation lies between the backward equations.
            recomputes = follows and is_under_transpose(eqn) and eqn.primitive.name != "scan"
            if is_backward(eqn) or recomputes:
                backward.add(eqn)
                if follows or eqn.primitive.name != "optimization_barrier":
                    from_cotangents.update(eqn.outvars)
        return cls(program, producers, backward)

    @functools.cached_property
    def passes(self) -> list[list[JaxprEqn]]:
        """The runs of backward equations during which nothing else uses a gradient."""
        derived: set[Var] = set()
        runs: list[list[JaxprEqn]] = [[]]
        for eqn in self.program.eqns:
            if eqn in self.backward:
                runs[-1].append(eqn)
            elif derived.isdisjoint(variables(eqn.invars)):
                continue
            elif runs[-1]:
                runs.append([])
            derived.update(eqn.outvars)
        return [run for run in runs if run]

    def gradient_bytes(self, eqns: list[JaxprEqn]) -> int:
        return sum(nbytes(var) for eqn in eqns for var in eqn.outvars if var in self.gradients)

    def ending_with(self, last: list[JaxprEqn]) -> "Flow":
        """Returns a flow in which the backward passes after this one are ordinary equations."""
        later = self.passes[self.passes.index(last) + 1 :]
        return dataclasses.replace(self, backward=self.backward.difference(*later))

    @functools.cached_property
    def gradients(self) -> dict[Var, None]:
        """The results of the backward pass that the rest of the program takes, in order."""
        others = (eqn for eqn in self.program.eqns if eqn not in self.backward)
        taken = {var for eqn in others for var in variables(eqn.invars)}
        taken.update(variables(self.program.outputs))
        pairs = self.producers.items()
        return dict.fromkeys(var for var, eqn in pairs if eqn in self.backward and var in taken)

    @functools.cached_property
    def stacked_gradients(self) -> dict[Var, None]:
        """The gradients of weights that backward scans stack."""
        scans = (eqn for eqn in self.program.eqns if eqn in self.backward)
        return dict.fromkeys(
            var for eqn in scans for var in stacks_of(eqn) if self.weights_for(var)
        )

    def inputs_behind(self, atom: Atom, through: Collection[str] = ()) -> list[Var]:
        """Returns the inputs that a value is computed from through values of its own size.

        The nearest come first. The operations that `through` names may change the size.
        """
        found = []
        pending = collections.deque(variables([atom]))
        visited = set(pending)
        while pending:
            var = pending.popleft()
            eqn = self.producers.get(var)
            if eqn is None:
                found.append(var)
            elif eqn.primitive.name != "scan":
                may_resize = eqn.primitive.name in through
                unvisited = [x for x in variables(eqn.invars) if x not in visited]
                new = [x for x in unvisited if size(x) == size(var) or (may_resize and size(x) > 1)]
                visited.update(new)
                pending.extend(new)
        return found

    def weights_for(self, stack: Atom) -> Collection[Var]:
        """Returns the scanned inputs of which a backward `scan`'s output may be the gradient."""
        shape = stack.aval.shape
        if size(stack) in self._scanned_inputs or len(shape) < 3:
            return self._scanned_inputs.get(size(stack), ())
        # `vmap` puts the examples of a per-example gradient on axis 1.
        return self._scanned_inputs.get(shape[0] * math.prod(shape[2:]), ())

    @functools.cached_property
    def _scanned_inputs(self) -> dict[int, dict[Var, None]]:
        """For the size of each stack that a `scan` takes, the inputs that such stacks come from."""
        found: dict[int, dict[Var, None]] = {}
        for eqn in self.program.eqns:
            for stack in rows_of(eqn):
                inputs = self.inputs_behind(stack, through=_REGROUPING)
                # A backward loop's other stacks are residuals, which have no gradient.
                if inputs or eqn not in self.backward:
                    found.setdefault(size(stack), {}).update(dict.fromkeys(inputs))
        return found
