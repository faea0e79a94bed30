"""A jaxpr as one data-flow graph, with calls, branches and loops opened up."""

import dataclasses
from typing import Any

from jax.extend.core import JaxprEqn, Literal

from .. import _compat
from .._core.types import Kind, kind_of


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Node:
    """One value. Without `equations` it is an input or constant, or passes its inputs on."""

    aval: Any
    inputs: list["Node"]
    # The equation that computes the value, then each one that encloses it.
    equations: tuple[JaxprEqn, ...] = ()
    # Bit `i` is set when the value is computed from the i-th group of marked inputs.
    marks: int = 0


# Predicates and indices choose among values, and have no say in the result's type.
_VALUE_OPERANDS = {
    "select_n": slice(1, None),
    "gather": slice(1),
    "dynamic_slice": slice(1),
    "dynamic_update_slice": slice(2),
    **{f"scatter{op}": slice(0, 3, 2) for op in ("", "-add", "-sub", "-mul", "-min", "-max")},
}


class Graph:
    def __init__(self, jaxpr: Any) -> None:
        self._nodes: list[Node] = []
        self.inputs = [self._add(var.aval, []) for var in jaxpr.invars]
        self.outputs = self._open(jaxpr, self.inputs, ())

    def mark(self, sources: list[list[Node]]) -> None:
        """Sets bit `i` of `marks` on every value whose magnitude comes from `sources[i]`."""
        for bit, nodes in enumerate(sources):
            for node in nodes:
                node.marks |= 1 << bit
        changed = True
        while changed:  # nodes are in program order, so only loops need a further pass
            changed = False
            for node in self._nodes:
                for source in node.inputs:
                    if source.marks & ~node.marks and _carries_magnitude(source, node):
                        node.marks |= source.marks
                        changed = True

    def _add(self, aval: Any, inputs: list[Node], equations: tuple[JaxprEqn, ...] = ()) -> Node:
        self._nodes.append(Node(aval, inputs, equations))
        return self._nodes[-1]

    def _open(self, jaxpr: Any, operands: list[Node], scope: tuple[JaxprEqn, ...]) -> list[Node]:
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        known = dict(zip(jaxpr.invars, operands, strict=True))
        known.update((var, self._add(var.aval, [])) for var in jaxpr.constvars)

        def read(atom: Any) -> Node:
            return self._add(atom.aval, []) if isinstance(atom, Literal) else known[atom]

        for eqn in jaxpr.eqns:
            results = self._apply([read(atom) for atom in eqn.invars], (eqn, *scope))
            known.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _apply(self, operands: list[Node], scope: tuple[JaxprEqn, ...]) -> list[Node]:
        eqn = scope[0]
        name, params = eqn.primitive.name, eqn.params
        if name == "cond":
            branches = [self._open(branch, operands[1:], scope) for branch in params["branches"]]
            sources = [list(alternatives) for alternatives in zip(*branches, strict=True)]
        elif name == "scan":
            sources = self._loop(
                params["jaxpr"], operands, *_compat.scan_operand_counts(eqn), scope
            )
        elif name == "while":
            operands = operands[params["cond_nconsts"] :]
            counts = params["body_nconsts"], len(eqn.outvars)
            sources = self._loop(params["body_jaxpr"], operands, *counts, scope)
        elif (body := _called_jaxpr(eqn)) is not None:
            sources = [[node] for node in self._open(body, operands, scope)]
        else:
            operands = operands[_VALUE_OPERANDS.get(name, slice(None))]
            return [self._add(var.aval, operands, scope) for var in eqn.outvars]
        return [self._add(var.aval, s) for var, s in zip(eqn.outvars, sources, strict=True)]

    def _loop(
        self, body: Any, operands: list[Node], start: int, count: int, scope: tuple[JaxprEqn, ...]
    ) -> list[list[Node]]:
        """Opens a loop whose carry is the `count` operands from `start`."""
        carry = [self._add(node.aval, [node]) for node in operands[start : start + count]]
        results = self._open(body, [*operands[:start], *carry, *operands[start + count :]], scope)
        for node, result in zip(carry, results, strict=False):
            node.inputs.append(result)
        return [[node] for node in carry + results[count:]]


def _called_jaxpr(eqn: JaxprEqn) -> Any:
    """The body of a plain call: `jit`, `checkpoint`, `shard_map` or a custom derivative."""
    if eqn.primitive.name.startswith(("scatter", "reduce", "pallas")):
        return None  # their jaxpr combines elements or blocks; it is not the operation
    for name in ("jaxpr", "call_jaxpr", "fun_jaxpr"):
        body: Any = getattr(eqn.params.get(name), "jaxpr", eqn.params.get(name))
        if hasattr(body, "invars") and (
            (len(body.invars), len(body.outvars)) == (len(eqn.invars), len(eqn.outvars))
        ):
            return body
    return None


def _carries_magnitude(source: Node, node: Node) -> bool:
    """False where a number turns into a mask, an index or a key."""
    if not (hasattr(source.aval, "dtype") and hasattr(node.aval, "dtype")):
        return False
    return kind_of(node.aval.dtype) >= min(kind_of(source.aval.dtype), Kind.FLOAT)
