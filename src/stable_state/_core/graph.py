"""A jaxpr as one data-flow graph, with its calls, branches and loops inlined."""

import dataclasses

from jax.core import AbstractValue
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from .. import _compat
from .types import Kind, kind_of


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Node:
    """One value in the graph.

    Attributes:
        equations: The equation that computes the value, followed by each one that encloses it. It
            is empty for an input, a constant, or a node that only passes on its inputs.
        marks: Bit `i` is set if the value is computed from the i-th group given to `Graph.mark`.
    """

    aval: AbstractValue
    inputs: list["Node"]
    equations: tuple[JaxprEqn, ...] = ()
    marks: int = 0


class Graph:
    def __init__(self, jaxpr: Jaxpr) -> None:
        self._nodes: list[Node] = []
        self.inputs = [self._add(var.aval, []) for var in jaxpr.invars]
        self.outputs = self._open(jaxpr, self.inputs, ())

    def mark(self, sources: list[list[Node]]) -> None:
        """Sets bit `i` of `marks` on each value that is computed from a node in `sources[i]`."""
        for bit, nodes in enumerate(sources):
            for node in nodes:
                node.marks |= 1 << bit
        changed = True
        while changed:  # The nodes are in program order, so only loops need a further pass.
            changed = False
            for node in self._nodes:
                for source in node.inputs:
                    if source.marks & ~node.marks and _carries_magnitude(source, node):
                        node.marks |= source.marks
                        changed = True

    def _add(
        self, aval: AbstractValue, inputs: list[Node], equations: tuple[JaxprEqn, ...] = ()
    ) -> Node:
        self._nodes.append(Node(aval, inputs, equations))
        return self._nodes[-1]

    def _open(self, jaxpr: Jaxpr, operands: list[Node], scope: tuple[JaxprEqn, ...]) -> list[Node]:
        known = dict(zip(jaxpr.invars, operands, strict=True))
        known.update((var, self._add(var.aval, [])) for var in jaxpr.constvars)

        def read(atom: Var | Literal) -> Node:
            return self._add(atom.aval, []) if isinstance(atom, Literal) else known[atom]

        for eqn in jaxpr.eqns:
            results = self._apply([read(atom) for atom in eqn.invars], (eqn, *scope))
            known.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _apply(self, operands: list[Node], scope: tuple[JaxprEqn, ...]) -> list[Node]:
        eqn = scope[0]
        branches, loop, body = (
            _compat.branches_of(eqn),
            _compat.loop_of(eqn),
            _compat.callee_of(eqn),
        )
        if branches:
            results = [self._open(branch, operands[1:], scope) for branch in branches]
            sources = [list(alternatives) for alternatives in zip(*results, strict=True)]
        elif loop:
            sources = self._loop(loop, operands[loop.skipped :], scope)
        elif body is not None:
            sources = [[node] for node in self._open(body, operands, scope)]
        else:
            operands = operands[_compat.VALUE_OPERANDS.get(eqn.primitive.name, slice(None))]
            return [self._add(var.aval, operands, scope) for var in eqn.outvars]
        return [self._add(var.aval, s) for var, s in zip(eqn.outvars, sources, strict=True)]

    def _loop(
        self, loop: _compat.Loop, operands: list[Node], scope: tuple[JaxprEqn, ...]
    ) -> list[list[Node]]:
        body, _, start, count = loop
        carry = [self._add(node.aval, [node]) for node in operands[start : start + count]]
        results = self._open(body, [*operands[:start], *carry, *operands[start + count :]], scope)
        for node, result in zip(carry, results, strict=False):
            node.inputs.append(result)
        return [[node] for node in carry + results[count:]]


def _carries_magnitude(source: Node, node: Node) -> bool:
    """Whether `node` still holds a number, and not a mask, index or key made from one."""
    before, after = (kind_of(getattr(n.aval, "dtype", None)) for n in (source, node))
    return after >= min(before, Kind.FLOAT)
