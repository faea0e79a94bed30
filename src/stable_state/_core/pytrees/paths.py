"""Helpers for the paths and containers of pytrees."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import jax
from jax.tree_util import DictKey, KeyPath, SequenceKey
from jaxtyping import PyTree

from ..compat import PyTreeDef
from .types import Leaf

T = TypeVar("T")
Key = TypeVar("Key")
Names = tuple[str, ...]


def is_none(node: object) -> bool:
    return node is None


def one_level(node: PyTree) -> tuple[list[tuple[KeyPath, PyTree]], PyTreeDef]:
    """Returns the children of `node` with their keys, and the treedef of that level alone."""
    visits = iter([False])  # JAX asks about `node` itself first.
    return jax.tree.flatten_with_path(node, is_leaf=lambda _: next(visits, True))


def by_path(tree: PyTree) -> dict[KeyPath, Leaf]:
    return dict(jax.tree.leaves_with_path(tree))


def paths_at(tree: PyTree, leaves: list[Leaf], positions: set[int]) -> dict[int, KeyPath]:
    """Returns the paths of the leaves at these positions. `leaves` is the flattened tree.

    JAX builds all paths at once, and with 100,000 leaves the garbage collector then takes longer
    than the work itself. So dicts and lists, where large trees keep their leaves, are walked lazily
    here.
    """
    found = {}
    position = 0
    stack: list[tuple[KeyPath, Iterator[tuple[KeyPath, PyTree]]]] = [((), iter([((), tree)]))]
    while stack and len(found) < len(positions):
        outer, children = stack[-1]
        for keys, child in children:
            if child is leaves[position] or jax.tree_util.all_leaves([child]):
                if position in positions:
                    found[position] = outer + keys
                position += 1
                if len(found) == len(positions):
                    break
            else:
                stack.append((outer + keys, _children(child)))
                break
        else:
            stack.pop()
    return found


def _children(node: PyTree) -> Iterator[tuple[KeyPath, PyTree]]:
    if type(node) is dict:
        return (((DictKey(key),), node[key]) for key in sorted(node))
    if type(node) is list:
        return (((SequenceKey(i),), child) for i, child in enumerate(node))
    return iter(one_level(node)[0])


def none_paths(tree: PyTree) -> list[KeyPath]:
    return [keys for keys, x in jax.tree.leaves_with_path(tree, is_leaf=is_none) if x is None]


def with_leaves(tree: PyTree, leaves: Mapping[KeyPath, PyTree]) -> PyTree:
    """Returns `tree` with the leaves or `None`s at these paths replaced."""
    if not leaves:
        return tree
    return jax.tree.map_with_path(leaves.get, tree, is_leaf=is_none)


def containers(treedef: PyTreeDef) -> Iterator[tuple[type, ...]]:
    """Yields, for each leaf, the classes of the containers that it is in, outermost first."""
    stack: list[tuple[PyTreeDef, tuple[type, ...]]] = [(treedef, ())]
    while stack:
        node, outer = stack.pop()
        data = node.node_data()
        if data is None:
            yield outer
        else:
            stack.extend((child, (*outer, data[0])) for child in reversed(node.children()))


def key_name(key: object) -> object:
    """Returns the field name or dict key in one entry of a path, or `None` for an index."""
    return getattr(key, "name", getattr(key, "key", None))


def name_of(key: Any) -> str:
    """Returns one entry of a path as a checkpoint spells it, be it a field, a key or an index."""
    return str(key.idx if isinstance(key, SequenceKey) else key_name(key))


def names_of(keys: KeyPath) -> Names:
    """Returns a path in a form that does not depend on the classes of the containers.

    Flax NNX boxes each array under the name `value` in some trees and not in others, so that name
    is dropped from the end. No two leaves of a tree get the same names from that.
    """
    names = [name_of(key) for key in keys]
    while names and names[-1] == "value":
        names.pop()
    return tuple(names)


def by_names(tree: PyTree) -> dict[Names, Leaf]:
    return {names_of(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}


def by_ending(keys: tuple[Key, ...], values: Mapping[tuple[Key, ...], T]) -> T | None:
    """Returns the value whose key is the longest suffix of `keys`.

    An optimizer's state holds copies of the parameters' tree, so this finds a state leaf's
    parameter.
    """
    return next((values[keys[i:]] for i in range(len(keys) + 1) if keys[i:] in values), None)


def counterparts(tree: PyTree, other: PyTree) -> list[Leaf]:
    """Returns, for each leaf of `tree`, the leaf at the same path in `other`, or `None`.

    The trees need not match exactly. Equinox puts `None` in one where the other has a leaf, and
    Lookahead's parameters and updates hold two copies of the gradients' tree, one level down.
    """
    leaves, other_treedef = jax.tree.flatten(other)
    if jax.tree.structure(tree) == other_treedef:
        return leaves
    paths = by_path(tree)
    others = by_path(other)
    for depth in (0, 1):
        found = [others.get(keys[depth:]) for keys in paths]
        if any(leaf is not None for leaf in found):
            return found
    return [None] * len(paths)
