"""Finding the running totals in a carry: the leaves that a step only adds to.

In half precision a total stops growing once it is a few hundred times as large as each term.
"""

from collections.abc import Collection

from jax.tree_util import KeyPath

from .. import _compat
from .graph import Graph, Node
from .trace import Trace

_SUMS = {"add", "add_any", "sub"}
# A choice keeps a total a total, as in `jnp.where(is_done, 0, total + reward)`.
_KEEPING = _compat.COPIES | {"select_n", "stop_gradient", "sharding_constraint", "squeeze", "pcast"}


def totals_among(step: Trace, paths: Collection[KeyPath]) -> list[KeyPath]:
    """Returns those paths that are totals. The step takes the carry first, and returns it."""
    if not paths:
        return []
    graph = Graph(step.jaxpr)
    inputs = dict(zip(step.input_paths, graph.inputs, strict=True))
    starts = {keys[1:]: node for keys, node in inputs.items() if keys[0].idx == 0}
    ends = dict(zip(step.output_paths, graph.outputs, strict=True))
    candidates = [keys for keys in paths if keys in starts and keys in ends]
    graph.mark([[starts[keys]] for keys in candidates])
    return [keys for bit, keys in enumerate(candidates) if _only_adds(ends[keys], 1 << bit)]


def _only_adds(end: Node, mark: int) -> bool:
    """Whether something is added to the marked leaf, and nothing else is done to it."""
    adds = False
    pending = [end] if end.marks & mark else []
    visited = set(pending)
    while pending:
        node = pending.pop()
        name = node.equations[0].primitive.name if node.equations else "copy"
        marked = [x for x in node.inputs if x.marks & mark]
        if name in _SUMS:
            if len(marked) > 1 or (name == "sub" and marked[0] is not node.inputs[0]):
                return False
            adds = True
        elif name not in _KEEPING:
            return False
        pending += [x for x in marked if x not in visited]
        visited.update(marked)
    return adds
