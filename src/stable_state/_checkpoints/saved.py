"""Finding our wrappers again in what a checkpointer returns without a template.

Orbax and `flax.serialization` return nested dicts and lists. They keep the names of fields and
keys, but neither the classes nor, always, the order.
"""

import collections
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from .._formats.states import EightBitState, PrecisionState, StochasticState, is_wrapper
from .._pytrees.paths import by_names, name_of, names_of, one_level
from .int8 import decode_blocks, is_block_format

_CLASSES = {frozenset(c._fields): c for c in (StochasticState, PrecisionState, EightBitState)}


def with_wrappers(saved: PyTree, template: PyTree) -> PyTree:
    """Returns `saved` with real wrappers in it, and with no leaf in a format that is only read.

    Exponents are stored in the order of the leaves, so that is taken from the plain `template`.
    """
    positions = {names: position for position, names in enumerate(by_names(template))}

    def first_position(node: PyTree, at: KeyPath) -> float:
        paths = [names_of(at + keys) for keys, _ in jax.tree.leaves_with_path(node)]
        return min((positions.get(names, math.inf) for names in paths), default=math.inf)

    def rebuild(node: PyTree, at: KeyPath, is_ordered: bool) -> PyTree:
        if is_block_format(node):
            return decode_blocks(_unboxed(node["int8_codes"]), _unboxed(node["block_scales"]))
        if is_wrapper(node):
            return node._replace(inner=rebuild(node.inner, at, is_ordered=True))
        if node is None or jax.tree_util.all_leaves([node]):
            return node
        fields = _wrapper_fields(node)
        if fields is not None:
            fields["inner"] = rebuild(fields["inner"], at, is_ordered=False)
            return _CLASSES[frozenset(fields)](**fields)
        items, treedef = one_level(node)
        children = {keys: rebuild(child, at + keys, is_ordered) for keys, child in items}
        if is_ordered:
            return treedef.unflatten(children.values())
        order = sorted(children, key=lambda keys: first_position(children[keys], at + keys))
        return collections.OrderedDict((name_of(keys[0]), children[keys]) for keys in order)

    return rebuild(saved, (), is_ordered=True)


def _wrapper_fields(node: PyTree) -> dict[str, PyTree] | None:
    """Returns the fields of a wrapper that was restored as a dict, or `None` for any other node."""
    if not isinstance(node, Mapping) or "noise" not in node:
        return None
    noise = _unboxed(node["noise"])
    if getattr(noise, "dtype", None) != jnp.uint32 or noise.shape[-1:] != (3,):
        return None
    # Some checkpointers leave out the fields that hold no array.
    fields = {"inner": None, **node, "noise": noise}
    if "exponents" in fields:
        fields = {"residuals": None, **fields, "exponents": _exponents(fields["exponents"])}
    return fields if frozenset(fields) in _CLASSES else None


def _exponents(node: PyTree) -> PyTree:
    """Flax saves a tuple as a dict with the keys "0", "1" and so on."""
    if isinstance(node, Mapping) and "value" not in node:
        return tuple(_unboxed(node[key]) for key in sorted(node, key=int))
    return node


def _unboxed(node: PyTree) -> PyTree:
    """Flax NNX keeps each array in a variable."""
    leaves = jax.tree.leaves(node)
    return leaves[0] if len(leaves) == 1 else node
