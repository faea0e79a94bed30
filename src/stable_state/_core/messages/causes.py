"""Following a drifted output back to the source lines and the operand that changed its type."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import jax
from jax.core import ShapedArray
from jax.tree_util import KeyPath, keystr
from jaxtyping import PyTree

from .. import compat
from ..pytrees.diff import ASPECTS, Drift
from ..pytrees.paths import containers
from ..pytrees.rules import refusal_of
from ..pytrees.types import Kind, LeafType, from_aval
from ..tracing.graph import Graph, Node
from ..tracing.trace import Trace
from .sites import Site, files_of, is_explicit_cast, is_in_an_optimizer, is_in_stabilize, site_of

IsWrong = Callable[[Node], bool]


class Operand(NamedTuple):
    """The value that promoted a leaf to its new type.

    Attributes:
        source: One of `"carry"`, `"argument"`, `"gradient"`, `"constant"` and `"computed"`. It is
            `"cast"` if the code asked for the type, and `"operation"` if the operation always gives
            it.
        type: The value's type.
        root: For a leaf of the carry or of an argument, the name of that tree.
        keys: The path in that tree.
    """

    source: str
    type: LeafType | None = None
    root: str = ""
    keys: KeyPath = ()

    @property
    def path(self) -> str:
        return self.root + keystr(self.keys)


class Cause(NamedTuple):
    """Why a leaf drifted.

    Attributes:
        sites: The source lines that changed its type.
        operand: The value that it was promoted by.
        replaced: Whether the new value is computed without the old one.
        is_in_bare_optimizer: Whether it is optax's state, which `stabilize` would keep as it is.
    """

    sites: tuple[Site, ...] = ()
    operand: Operand | None = None
    replaced: bool = False
    is_in_bare_optimizer: bool = False


def find_causes(traced: Trace, drifts: Sequence[Drift], names: Sequence[str]) -> list[Cause]:
    """Returns a cause for each drift of a step's first argument, given the arguments' names."""
    graph = Graph(traced.jaxpr)
    inputs = dict(zip(traced.input_paths, graph.inputs, strict=True))
    outputs = dict(zip(traced.output_paths, graph.outputs, strict=True))
    named = {
        node: Operand(
            "argument" if at.idx else "carry", _type(node), names[int(at.idx)], tuple(keys)
        )
        for (at, *keys), node in inputs.items()
    }
    carry = {o.keys: node for node, o in named.items() if o.source == "carry"}
    # Every input also gets the last mark, so that only constants have no mark at all.
    graph.mark([[carry[d.keys]] if d.keys in carry else [] for d in drifts] + [graph.inputs])
    search = _Search(named)

    def cause(bit: int, drift: Drift) -> Cause:
        if drift.is_structural:
            made = (
                _site_of_value(x) for k, x in outputs.items() if k[: len(drift.keys)] == drift.keys
            )
            site = next(made, None) if drift.before in ("None", "absent") else None
            return Cause((site,) if site else (), replaced=True)
        if drift.keys in outputs and drift.keys in carry:
            return search.cause(outputs[drift.keys], 1 << bit, _wrong_as(drift))
        return Cause()

    in_optax = _in_optax_states(traced.arguments[0])

    def is_in_bare_optimizer(drift: Drift) -> bool:
        if drift.keys not in in_optax or drift.keys not in outputs or refusal_of(drift):
            return False
        # With float32 weights a wrapped optimizer has optax's own state, so only its code tells.
        stacks = (files_of(x.equations) for x, _ in _walk_back(outputs[drift.keys], lambda _: True))
        return not is_in_stabilize(next(filter(is_in_an_optimizer, stacks), []))

    return [
        cause(bit, drift)._replace(is_in_bare_optimizer=is_in_bare_optimizer(drift))
        for bit, drift in enumerate(drifts)
    ]


def _in_optax_states(tree: PyTree) -> set[KeyPath]:
    """Returns the paths of the leaves that lie in one of optax's state classes, and not in ours."""
    items, treedef = jax.tree.flatten_with_path(tree)
    return {
        keys
        for (keys, _), outer in zip(items, containers(treedef), strict=True)
        if any(map(compat.is_optax_state, outer))
        if all(container.__module__ != "stable_state" for container in outer)
    }


def output_sites(traced: Trace) -> dict[KeyPath, Site | None]:
    """Returns the source line that computes each output."""
    outputs = zip(traced.output_paths, Graph(traced.jaxpr).outputs, strict=True)
    return {keys: _site_of_value(output) for keys, output in outputs}


def _site_of_value(value: Node) -> Site | None:
    made = (node for node, _ in _walk_back(value, lambda _: True) if node.equations)
    return next((site_of(node.equations) for node in made), None)


def _type(node: Node) -> LeafType:
    return from_aval(cast(ShapedArray, node.aval))


def _wrong_as(drift: Drift) -> IsWrong:
    """Returns a test of whether a value already has the drift's most important change."""
    aspect = next((f for name, f in ASPECTS.items() if name in drift.changes), None)
    if aspect is None or isinstance(drift.after, str):
        return lambda _: False
    wrong = aspect(drift.after)
    return lambda node: type(node.aval) is ShapedArray and aspect(_type(node)) == wrong


def _walk_back(start: Node, follow: IsWrong) -> Iterator[tuple[Node, Node | None]]:
    """Yields each value that `start` is computed from, with the value that uses it.

    The walk passes only through values that `follow` accepts.
    """
    seen = {start}
    queue: collections.deque[tuple[Node, Node | None]] = collections.deque([(start, None)])
    while queue:
        node, user = queue.popleft()
        yield node, user
        for source in node.inputs:
            if source not in seen and follow(source):
                seen.add(source)
                queue.append((source, node))


def _weak_comparison(output: Node, is_wrong: IsWrong) -> Node | None:
    """Finds the comparison of weak numbers that produced a weak boolean, if there is one."""
    if not _type(output).weak_type or _type(output).kind != Kind.BOOL:
        return None
    made = (node for node, _ in _walk_back(output, is_wrong) if node.equations)
    return next((n for n in made if n.equations[0].primitive.name in compat.COMPARISONS), None)


class _Search:
    def __init__(self, named: dict[Node, Operand]) -> None:
        self._named = named
        self._sites: dict[Node, Site | None] = {}

    def cause(self, output: Node, own: int, is_wrong: IsWrong) -> Cause:
        """Explains one output. `own` is the mark of values that are computed from its own input."""
        if not is_wrong(output):
            return Cause()
        if comparison := _weak_comparison(output, is_wrong):
            sites = self._distinct_sites([comparison])
            return Cause(sites, Operand("operation"), replaced=True)
        if not output.marks & own:
            return self._replacement(output, is_wrong)
        users = dict(_walk_back(output, lambda n: bool(n.marks & own) and is_wrong(n)))
        conversions = [
            node
            for node in reversed(users)
            if node.equations and any(s.marks & own and not is_wrong(s) for s in node.inputs)
        ]
        # The earliest conversion comes first, because it may be the reason for the later ones.
        sites = self._distinct_sites(conversions)
        return Cause(sites, self._partner(conversions[0], users, is_wrong) if conversions else None)

    def _replacement(self, output: Node, is_wrong: IsWrong) -> Cause:
        """Explains a leaf that was replaced. A line is named only if it alone sets the type."""
        reached = list(_walk_back(output, is_wrong))
        converted = [
            n for n, _ in reached if n.equations and not all(is_wrong(x) for x in n.inputs)
        ]
        if converted:
            entries = [user for n, user in reached if n in self._named and user and user.equations]
            candidates = converted + entries
        elif any(node in self._named for node, _ in reached):
            candidates = []
        else:
            candidates = [node for node, _ in reached if node.equations]
        sites = {self._site(node) for node in candidates}
        found = tuple(site for site in sites if site and len(sites) == 1)
        return Cause(found, self._origin([output], is_wrong), replaced=True)

    def _partner(
        self, conversion: Node, users: dict[Node, Node | None], is_wrong: IsWrong
    ) -> Operand:
        """Finds the operand that the converted value is combined with on the same line."""
        if is_explicit_cast(conversion.equations):
            return Operand("cast")
        previous: Node | None = None
        node: Node | None = conversion
        while node and (not node.equations or self._site(node) == self._site(conversion)):
            others = [s for s in node.inputs if s is not previous and is_wrong(s)]
            if others and node.equations:
                return self._origin(others, is_wrong)
            previous = node
            node = users[node]
        return Operand("operation")

    def _origin(self, values: list[Node], is_wrong: IsWrong) -> Operand:
        """Finds where these values got their type, preferring a gradient or a named argument."""
        fallback = Operand("constant", _type(values[0]))
        for node, _ in _walk_back(Node(values[0].aval, values), is_wrong):
            if any(compat.is_under_transpose(eqn) for eqn in node.equations):
                return Operand("gradient", _type(node))
            if node in self._named:
                if not _type(node).weak_type:
                    return self._named[node]
                if _type(values[0]).weak_type:
                    fallback = self._named[node]
            elif node.equations and node.marks and not any(is_wrong(x) for x in node.inputs):
                fallback = Operand("computed", _type(values[0]))
        return fallback

    def _distinct_sites(self, nodes: Sequence[Node]) -> tuple[Site, ...]:
        """Returns the distinct source lines of these nodes, in order."""
        sites = dict.fromkeys(self._site(node) for node in nodes)
        return tuple(site for site in sites if site)

    def _site(self, node: Node) -> Site | None:
        if node not in self._sites:
            self._sites[node] = site_of(node.equations)
        return self._sites[node]
