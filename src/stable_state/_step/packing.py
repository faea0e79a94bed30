"""Carrying non-array leaves, and the memory of which leaves began weak, through `lax`."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
from jaxtyping import PyTree

from .._compat import PyTreeDef
from .._core.types import Leaf, as_operand, aval_of, is_traceable


class _Unhashable:
    """Equal only to itself: the value may be mutated, so no trace of it can be reused."""

    def __init__(self, value: object) -> None:
        self.value = value


class Layout(NamedTuple):
    treedef: PyTreeDef
    statics: tuple[tuple[int, type, object], ...]  # position, type and value of each non-array
    weak: tuple[int, ...]  # the positions of the leaves that began weak


class Packed:
    """A tree as its arrays. The layout is static, so JAX keys its caches on it."""

    __slots__ = ("arrays", "layout")

    def __init__(self, layout: Layout, arrays: Sequence[Leaf]) -> None:
        self.layout = layout
        self.arrays = arrays


jax.tree_util.register_pytree_node(Packed, lambda p: (p.arrays, p.layout), Packed)


def pack(tree: PyTree, *, as_carry: bool = False, settings: Collection[int] = ()) -> PyTree:
    """`tree` itself, unless `lax` could not carry it or has weak leaves to promote.

    The scalars at the positions in `settings` stay Python's.
    """
    if tree is None:
        return None
    leaves, treedef = jax.tree_util.tree_flatten(tree)
    arrays, statics, weak = [], [], []
    for position, leaf in enumerate(leaves):
        aval = aval_of(leaf)
        operand = as_operand(leaf) if type(leaf) is int else leaf
        if (
            (aval is None and not is_traceable(leaf))
            or (settings and position in settings)
            or (operand is not leaf and not as_carry)
        ):
            statics.append((position, type(leaf), _hashable(leaf)))
            continue
        arrays.append(operand)
        if as_carry and aval is not None and aval.weak_type:
            weak.append(position)
    if not statics and not weak:
        return tree
    return Packed(Layout(treedef, tuple(statics), tuple(weak)), arrays)


def repack(tree: PyTree, like: PyTree) -> PyTree:
    """Packs a tree whose structure and non-array leaves are known to be those of `like`."""
    if type(like) is not Packed:
        return tree
    static = static_leaves(like)
    leaves = enumerate(jax.tree.leaves(tree))
    return Packed(like.layout, [as_operand(leaf) for i, leaf in leaves if i not in static])


def unpack(packed: PyTree) -> PyTree:
    if type(packed) is not Packed:
        return packed
    leaves = list(packed.arrays)
    for position, value in static_leaves(packed).items():
        leaves.insert(position, value)
    return packed.layout.treedef.unflatten(leaves)


def static_leaves(packed: PyTree) -> dict[int, Leaf]:
    statics = packed.layout.statics if type(packed) is Packed else ()
    return {i: value.value if type(value) is _Unhashable else value for i, _, value in statics}


def weak_positions(packed: PyTree) -> frozenset[int]:
    return frozenset(packed.layout.weak if type(packed) is Packed else ())


def _hashable(value: object) -> object:
    try:
        hash(value)
    except TypeError:
        return _Unhashable(value)
    return value
