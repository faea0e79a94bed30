"""Passing trees through `lax` that it could not take as they are.

`lax` accepts only arrays as leaves. So a tree with other leaves is packed into a node whose
children are its arrays, and whose static data holds the rest. A carry also records which leaves
were weakly typed at the start, since `lax` may have promoted them by the time the body sees them.

A Python number in one of Equinox's layers, such as a dropout rate, must not be traced, because the
layer branches on its value.
"""

import dataclasses
import enum
import functools
import inspect
import types
from collections.abc import Collection, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from ..compat import PyTreeDef
from ..pytrees.paths import containers, key_name
from ..pytrees.types import Leaf, as_operand, aval_of, is_python_scalar, is_traceable

_CONSTANTS = type | types.ModuleType | enum.Enum | None


class _Mutable:
    """Wraps a value that may change. It is equal only to itself, so JAX reuses no trace with it."""

    def __init__(self, value: object) -> None:
        self.value = value


class Layout(NamedTuple):
    """The static part of a packed tree.

    Attributes:
        statics: The position, class and value of each leaf that is not an array.
        weak: The positions of the leaves that were weakly typed at the start.
        weak_scalars: Those among them that were scalars.
    """

    treedef: PyTreeDef
    statics: tuple[tuple[int, type, object], ...]
    weak: tuple[int, ...]
    weak_scalars: tuple[int, ...]


class Packed:
    """A tree reduced to its arrays. The layout is static, so it is part of JAX's cache keys."""

    __slots__ = ("arrays", "layout")

    def __init__(self, layout: Layout, arrays: Sequence[Leaf]) -> None:
        self.layout = layout
        self.arrays = arrays


jax.tree_util.register_pytree_node(Packed, lambda p: (p.arrays, p.layout), Packed)


def pack(tree: PyTree, *, as_carry: bool = False, kept_static: Collection[int] = ()) -> PyTree:
    """Packs the tree if that is needed, and otherwise returns it as it is.

    The Python numbers at the positions in `kept_static` are not traced.
    """
    if tree is None:
        return None
    leaves, treedef = jax.tree_util.tree_flatten(tree)
    arrays = []
    statics = []
    weak = {}  # The shape of each weak leaf, by position.
    for position, leaf in enumerate(leaves):
        aval = aval_of(leaf)
        operand = as_operand(leaf) if type(leaf) is int else leaf
        if (
            (aval is None and not is_traceable(leaf))
            or (kept_static and position in kept_static)
            or (operand is not leaf and not as_carry)
        ):
            statics.append((position, type(leaf), _as_cache_key(leaf)))
            continue
        arrays.append(operand)
        if as_carry and aval is not None and aval.weak_type:
            weak[position] = aval.shape
    if not statics and not weak:
        return tree
    scalars = tuple(position for position, shape in weak.items() if not shape)
    return Packed(Layout(treedef, tuple(statics), tuple(weak), scalars), arrays)


def repack(tree: PyTree, like: PyTree) -> PyTree:
    """Packs a tree that is known to have the same structure and static leaves as `like`."""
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
    return {i: value.value if type(value) is _Mutable else value for i, _, value in statics}


def weak_positions(packed: PyTree) -> frozenset[int]:
    return frozenset(packed.layout.weak if type(packed) is Packed else ())


def weak_scalar_positions(packed: PyTree) -> frozenset[int]:
    return frozenset(packed.layout.weak_scalars if type(packed) is Packed else ())


def _as_cache_key(value: object) -> object:
    return _Mutable(value) if _may_change(value) else value


def _may_change(value: object) -> bool:
    """Whether `value` could be changed in place, and still be equal to what it was."""
    if inspect.ismethod(value):
        return _may_change(value.__self__)
    if isinstance(value, functools.partial):
        return _may_change((value.func, *value.args, *value.keywords.values()))
    if isinstance(value, tuple | frozenset):
        return any(_may_change(item) for item in value)
    if isinstance(value, _CONSTANTS) or inspect.isroutine(value):
        return False
    if callable(value) and _is_from_jax(value):
        return False  # It is a function under one of JAX's transformations.
    if type(value).__hash__ in (None, object.__hash__):
        return True
    if dataclasses.is_dataclass(value):
        fields = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        return is_mutable_dataclass(value) or _may_change(tuple(fields))
    # JAX's own objects with a hash, such as shardings, keep caches in their attributes.
    return bool(getattr(value, "__dict__", None)) and not _is_from_jax(value)


def is_mutable_dataclass(value: object) -> bool:
    options = getattr(type(value), "__dataclass_params__", None)
    return options is not None and not options.frozen


def _is_from_jax(value: object) -> bool:
    return type(value).__module__.partition(".")[0] in ("jax", "jaxlib", "numpy")


def layer_numbers(tree: PyTree, *, even_if_traced: bool = False) -> frozenset[int]:
    """Returns the positions of the Python numbers in Equinox's layers.

    `jit` and `lax` turn a Python number into a weak array. With `even_if_traced`, such arrays count
    too, if Equinox declares their field as a Python number.
    """
    found = set()
    for position, (leaf, module, field) in _scalars_in_modules(tree, even_if_traced).items():
        declared = _declared_by_equinox(module, field)
        if declared is not None and (is_python_scalar(leaf) or declared in (float, int, bool)):
            found.add(position)
    return frozenset(found)


def floats_in_own_modules(tree: PyTree) -> list[KeyPath]:
    """Finds the Python floats in the user's modules, which `equinox.filter_grad` skips."""
    positions = [
        position
        for position, (leaf, module, field) in _scalars_in_modules(tree, False).items()
        if isinstance(leaf, float | complex) and _declared_by_equinox(module, field) is None
    ]
    items = jax.tree.leaves_with_path(tree) if positions else []
    return [items[position][0] for position in positions]


def _scalars_in_modules(tree: PyTree, weak_too: bool) -> dict[int, tuple[object, type, object]]:
    """Returns, by position, each scalar with its innermost Equinox module and field name."""

    def is_scalar(leaf: object) -> bool:
        aval = aval_of(leaf) if weak_too else None
        return is_python_scalar(leaf) or (aval is not None and aval.weak_type and not aval.shape)

    if not any(is_scalar(leaf) for leaf in jax.tree.leaves(tree)):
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
    """Returns the field's annotation, if `module` inherits it from an Equinox layer."""
    layers = (base for base in module.__mro__ if base.__module__.startswith("equinox.nn"))
    annotations = (inspect.get_annotations(layer) for layer in layers)
    return next((declared[str(field)] for declared in annotations if field in declared), None)
