"""Finding the running totals in a carry: the leaves that a step only adds to.

In half precision a total stops growing once it is a few hundred times as large as each term.
"""

from collections.abc import Collection, Mapping
from typing import TypeVar

from jax.tree_util import KeyPath

from .. import compat
from ..pytrees.types import is_half
from .graph import Graph, Node
from .trace import Trace

Key = TypeVar("Key")

SUMS = {"add", "add_any", "sub"}
# A choice keeps a total a total, as in `jnp.where(is_done, 0, total + reward)`.
KEEPING = compat.COPIES | {
    "pcast",
    "reduce_precision",
    "select_if_vmap",  # Equinox's loops pass every leaf through this.
    "select_n",
    "sharding_constraint",
    "squeeze",
    "stop_gradient",
}


def totals_among(step: Trace, paths: Collection[KeyPath]) -> list[KeyPath]:
    """Returns those paths that are half-precision totals. The step takes the carry first."""
    if not paths:
        return []
    graph = Graph(step.jaxpr)
    inputs = dict(zip(step.input_paths, graph.inputs, strict=True))
    starts = {keys[1:]: node for keys, node in inputs.items() if keys[0].idx == 0}
    ends = dict(zip(step.output_paths, graph.outputs, strict=True))
    return list(
        totals_in(graph, {k: (starts[k], ends[k]) for k in paths if k in starts and k in ends})
    )


def totals_in(
    graph: Graph, leaves: Mapping[Key, tuple[Node, Node]], may_guess: bool = True
) -> dict[Key, set[Node]]:
    """Returns the values that each total passes through, given each leaf's start and its end.

    A leaf counts if it is only added to, and is in half precision anywhere on the way. With
    `may_guess`, a primitive that we do not know is taken for an addition.
    """
    graph.mark([[start] for start, _ in leaves.values()])
    totals = {}
    for bit, (key, (_, end)) in enumerate(leaves.items()):
        path = path_of_sums(end, 1 << bit, may_guess)
        if any(is_half(getattr(node.aval, "dtype", None)) for node in path):
            totals[key] = path
    return totals


def path_of_sums(end: Node, mark: int, may_guess: bool, sums: set[str] = SUMS) -> set[Node]:
    """Returns the values that lead from the marked leaf to `end`, if it is only added to."""
    pending = [end] if end.marks & mark else []
    visited = set(pending)
    guessed = False
    while pending:
        node = pending.pop()
        marked = [x for x in node.inputs if x.marks & mark]
        if node.operation in sums:
            if len(marked) > 1 or (node.operation == "sub" and marked[0] is not node.inputs[0]):
                return set()
        elif node.operation not in KEEPING | compat.PASSING_ON:
            if not may_guess or compat.is_known(node.equations[0]):
                return set()
            guessed = True
        pending += [x for x in marked if x not in visited]
        visited.update(marked)
    return visited if guessed or any(node.operation in sums for node in visited) else set()
