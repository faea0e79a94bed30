"""A jaxpr as one data-flow graph, with its calls, branches and loops inlined."""

import dataclasses
from collections.abc import Callable

import numpy as np
from jax.core import AbstractValue
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from .. import compat
from ..pytrees.types import Kind, kind_of


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Node:
    """One value in the graph.

    Attributes:
        equations: The equation that computes the value, followed by each one that encloses it. It
            is empty for an input, a constant, or a node that only passes on its inputs.
        marks: Bit `i` is set if the value is computed from the i-th group given to `Graph.mark`.
        is_zero: Whether the value is zero whatever the inputs are.
    """

    aval: AbstractValue
    inputs: list["Node"]
    equations: tuple[JaxprEqn, ...] = ()
    marks: int = 0
    is_zero: bool = False

    @property
    def operation(self) -> str:
        """The name of the primitive that computes the value, or `"copy"` if there is none."""
        return self.equations[0].primitive.name if self.equations else "copy"


class Graph:
    def __init__(self, jaxpr: Jaxpr, opens: Callable[[JaxprEqn], bool] = lambda _: True) -> None:
        """An equation that `opens` declines counts as one operation, whatever is inside it."""
        self.nodes: list[Node] = []
        self._opens = opens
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
            for node in self.nodes:
                for source in node.inputs:
                    if source.marks & ~node.marks and _carries_magnitude(source, node):
                        node.marks |= source.marks
                        changed = True

    def _add(
        self, aval: AbstractValue, inputs: list[Node], equations: tuple[JaxprEqn, ...] = ()
    ) -> Node:
        self.nodes.append(Node(aval, inputs, equations, is_zero=_gives_zero(inputs, equations)))
        return self.nodes[-1]

    def _open(self, jaxpr: Jaxpr, operands: list[Node], scope: tuple[JaxprEqn, ...]) -> list[Node]:
        known = dict(zip(jaxpr.invars, operands, strict=True))
        known.update((var, self._add(var.aval, [])) for var in jaxpr.constvars)

        def read(atom: Var | Literal) -> Node:
            if not isinstance(atom, Literal):
                return known[atom]
            node = self._add(atom.aval, [])
            node.is_zero = bool(np.all(np.asarray(atom.val) == 0))
            return node

        for eqn in jaxpr.eqns:
            results = self._apply([read(atom) for atom in eqn.invars], (eqn, *scope))
            known.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _apply(self, operands: list[Node], scope: tuple[JaxprEqn, ...]) -> list[Node]:
        eqn = scope[0]
        if eqn.primitive.name in compat.PASSING_ON:
            return [
                self._add(v.aval, [x], scope) for v, x in zip(eqn.outvars, operands, strict=True)
            ]
        branches = compat.branches_of(eqn)
        loop = compat.loop_of(eqn)
        body = compat.callee_of(eqn)
        if not (branches or loop or body is not None) or not self._opens(eqn):
            operands = operands[compat.VALUE_OPERANDS.get(eqn.primitive.name, slice(None))]
            return [self._add(var.aval, operands, scope) for var in eqn.outvars]
        if loop:
            sources = self._loop(loop, operands[loop.skipped :], scope)
        elif body is not None:
            sources = [[node] for node in self._open(body, operands, scope)]
        else:
            results = [self._open(branch, operands[1:], scope) for branch in branches]
            sources = [list(alternatives) for alternatives in zip(*results, strict=True)]
        return [self._add(var.aval, s) for var, s in zip(eqn.outvars, sources, strict=True)]

    def _loop(
        self, loop: compat.Loop, operands: list[Node], scope: tuple[JaxprEqn, ...]
    ) -> list[list[Node]]:
        body, _, start, count = loop
        carry = [self._add(node.aval, [node]) for node in operands[start : start + count]]
        for node in carry:
            node.is_zero = False  # Only its first value is known.
        results = self._open(body, [*operands[:start], *carry, *operands[start + count :]], scope)
        for node, result in zip(carry, results, strict=False):
            node.inputs.append(result)
        return [[node] for node in carry + results[count:]]


def _gives_zero(inputs: list[Node], equations: tuple[JaxprEqn, ...]) -> bool:
    name = equations[0].primitive.name if equations else "copy"
    if name in ("mul", "div"):
        # A scalar factor does not count. It may be a learning rate that only starts at zero.
        factors = inputs if name == "mul" else inputs[:1]
        return any(node.is_zero and getattr(node.aval, "shape", ()) for node in factors)
    return name in compat.KEEP_ZERO and bool(inputs) and all(node.is_zero for node in inputs)


def _carries_magnitude(source: Node, node: Node) -> bool:
    """Whether `node` still holds a number, and not a mask, index or key made from one."""
    before, after = (kind_of(getattr(n.aval, "dtype", None)) for n in (source, node))
    return after >= min(before, Kind.FLOAT) or node.operation == "bitcast_convert_type"
