"""Scalars in Equinox's own layers, such as a dropout rate. They are settings, not data."""

import inspect

import equinox as eqx
import jax
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from .trees import containers, key_name
from .types import aval_of, is_python_scalar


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
