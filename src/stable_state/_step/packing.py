"""Carrying non-array leaves, and the memory of which leaves began weak, through `lax`."""

from typing import Any, NamedTuple

import jax
from jaxtyping import PyTree

from .._core.types import aval_of, is_traceable


class _Unhashable:
    """Equal only to itself: the value may be mutated, so no trace of it can be reused."""

    def __init__(self, value: object) -> None:
        self.value = value


class Layout(NamedTuple):
    treedef: Any
    statics: tuple[tuple[int, type, Any], ...]  # position, type and value of each non-array
    weak: tuple[int, ...]  # the positions of the leaves that began weak


class Packed:
    """A tree as its arrays. The layout is static, so JAX keys its caches on it."""

    __slots__ = ("arrays", "layout")

    def __init__(self, layout: Layout, arrays: Any) -> None:
        self.layout = layout
        self.arrays = arrays


jax.tree_util.register_pytree_node(Packed, lambda p: (p.arrays, p.layout), Packed)


def pack(tree: PyTree, *, note_weak: bool = False) -> PyTree:
    """`tree` itself, unless `lax` could not carry it or has weak leaves to promote."""
    if tree is None:
        return None
    leaves, treedef = jax.tree_util.tree_flatten(tree)
    arrays, statics, weak = [], [], []
    for position, leaf in enumerate(leaves):
        aval = aval_of(leaf)
        if aval is None and not is_traceable(leaf):
            statics.append((position, type(leaf), _hashable(leaf)))
            continue
        arrays.append(leaf)
        if note_weak and aval is not None and aval.weak_type:
            weak.append(position)
    if not statics and not weak:
        return tree
    return Packed(Layout(treedef, tuple(statics), tuple(weak)), arrays)


def repack(tree: PyTree, like: PyTree) -> PyTree:
    """Packs a tree whose structure and non-array leaves are known to be those of `like`."""
    if type(like) is not Packed:
        return tree
    return Packed(like.layout, [leaf for leaf in jax.tree.leaves(tree) if is_traceable(leaf)])


def unpack(packed: PyTree) -> PyTree:
    if type(packed) is not Packed:
        return packed
    leaves = list(packed.arrays)
    for position, _, value in packed.layout.statics:
        leaves.insert(position, value.value if type(value) is _Unhashable else value)
    return packed.layout.treedef.unflatten(leaves)


def weak_positions(packed: PyTree) -> frozenset[int]:
    return frozenset(packed.layout.weak if type(packed) is Packed else ())


def _hashable(value: object) -> object:
    try:
        hash(value)
    except TypeError:
        return _Unhashable(value)
    return value
