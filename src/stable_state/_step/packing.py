"""Carrying non-array leaves, and the memory of which leaves began weak, through `lax`."""

import inspect
from collections.abc import Collection, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from .._compat import PyTreeDef
from .._core.trees import containers, key_name
from .._core.types import Leaf, as_operand, aval_of, is_python_scalar, is_traceable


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


def setting_positions(tree: PyTree, *, even_if_traced: bool = False) -> frozenset[int]:
    """Where the settings are among the leaves.

    `jit` and `lax` turn a Python scalar into a weak array. `even_if_traced` finds those too,
    in the fields that Equinox declares as Python numbers.
    """
    found = set()
    for position, (leaf, module, field) in _scalars_in_modules(tree, even_if_traced).items():
        declared = _declared_by_equinox(module, field)
        if declared is not None and (is_python_scalar(leaf) or declared in (float, int, bool)):
            found.add(position)
    return frozenset(found)


def floats_in_own_modules(tree: PyTree) -> list[KeyPath]:
    """The Python floats in the user's modules, which `equinox.filter_grad` would pass over."""
    positions = [
        position
        for position, (leaf, module, field) in _scalars_in_modules(tree, False).items()
        if isinstance(leaf, float | complex) and _declared_by_equinox(module, field) is None
    ]
    items = jax.tree.leaves_with_path(tree) if positions else []
    return [items[position][0] for position in positions]


def _scalars_in_modules(tree: PyTree, weak_too: bool) -> dict[int, tuple[object, type, object]]:
    """By position: the scalar, the innermost module that holds it, and in which field."""

    def is_scalar(leaf: object) -> bool:
        aval = aval_of(leaf) if weak_too else None
        return is_python_scalar(leaf) or (aval is not None and aval.weak_type and not aval.shape)

    if not any(map(is_scalar, jax.tree.leaves(tree))):
        return {}
    items, treedef = jax.tree.flatten_with_path(tree)
    return {
        position: (leaf, container, key_name(key))
        for position, ((keys, leaf), outer) in enumerate(
            zip(items, containers(treedef), strict=True)
        )
        if is_scalar(leaf)
        for container, key in zip(outer, keys, strict=True)
        if issubclass(container, eqx.Module)
    }


def _declared_by_equinox(module: type, field: object) -> object:
    """The field's annotation in one of Equinox's layers, which `module` may extend."""
    layers = (base for base in module.__mro__ if base.__module__.startswith("equinox.nn"))
    annotations = (inspect.get_annotations(layer) for layer in layers)
    return next((declared[str(field)] for declared in annotations if field in declared), None)
