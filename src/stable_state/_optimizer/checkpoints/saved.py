"""Finding our wrappers again in a state that has lost its classes.

Orbax and `flax.serialization` return nested dicts and lists if they have no template, and
`nnx.state` gives nested mappings. They keep the names of fields and keys, but not always the order.
"""

import collections
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath, keystr
from jaxtyping import PyTree

from ..._core.compat import is_optax_state
from ..._core.messages.errors import DriftError
from ..._core.messages.formatting import spell_paths
from ..._core.pytrees.paths import Names, by_names, name_of, names_of, one_level
from ..._core.pytrees.types import INT8, INT16, UINT8, Leaf, dtype_of
from ..formats.eight_bit import is_byte_array
from ..formats.states import EightBitState, PrecisionState, StochasticState, is_wrapper
from ..formats.storage import has_checksum
from .int8 import decode_blocks, is_block_format

_CLASSES = {frozenset(c._fields): c for c in (StochasticState, PrecisionState, EightBitState)}


def with_wrappers(saved: PyTree, template: PyTree = None) -> PyTree:
    """Returns `saved` with real wrappers in it, and with no leaf in a format that is only read.

    Exponents are stored in the order of the leaves, so that is taken from the plain `template`.
    Without one it is taken from the names, and `unwrap` checks it against the checksum.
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
        order = _in_declared_order(list(children))
        order.sort(key=lambda keys: first_position(children[keys], at + keys))
        return collections.OrderedDict((name_of(keys[0]), children[keys]) for keys in order)

    rebuilt = rebuild(saved, (), is_ordered=True)
    _refuse_loose_parts(rebuilt)
    return rebuilt


def is_saved_wrapper(node: object) -> bool:
    """Whether this is one of our wrappers, in any form."""
    return is_wrapper(node) or _wrapper_fields(node) is not None


def inner_with(wrapper: PyTree, values: dict[Names, Leaf], at: KeyPath = ()) -> PyTree:
    """Returns the inner state in the containers that it was given in, but with these leaves."""

    def fill(keys: KeyPath, node: PyTree) -> PyTree:
        if is_saved_wrapper(node):
            return inner_with(node, values, at + keys)
        return values[names_of(at + keys)]

    inner = wrapper.inner if is_wrapper(wrapper) else wrapper.get("inner")
    return jax.tree.map_with_path(
        fill, inner, is_leaf=lambda node: is_saved_wrapper(node) or is_block_format(node)
    )


def refuse_unknown_order(saved: PyTree, wrapper: PyTree) -> None:
    """Raises if nothing can confirm the order that `with_wrappers` has given a wrapper's codes."""
    if is_wrapper(saved) or not isinstance(wrapper, EightBitState) or has_checksum(wrapper):
        return
    items = jax.tree.leaves_with_path(wrapper.inner)
    codes = [keys for keys, leaf in items if is_byte_array(leaf)]
    if len(codes) > 1:
        raise DriftError(
            f"this state has lost its classes, and does not say which exponent belongs to each of "
            f"{spell_paths('state.inner', codes)}. Give it its classes back first, with "
            "stable_state.convert_state(state, tx.init(params))."
        )


def _in_declared_order(children: list[KeyPath]) -> list[KeyPath]:
    """Orders the entries of what was a tuple or a named tuple. A dict's are in order already."""
    names = {name_of(keys[0]): keys for keys in children}
    if names.keys() <= {str(i) for i in range(len(names))}:
        return [names[name] for name in sorted(names, key=int)]
    for kind in sorted(tuple.__subclasses__(), key=is_optax_state, reverse=True):
        fields = getattr(kind, "_fields", None)
        if isinstance(fields, tuple) and "State" in kind.__name__ and names.keys() == set(fields):
            return [names[name] for name in fields]
    return children


def _refuse_loose_parts(state: PyTree) -> None:
    """Raises if codes or residuals lie outside any wrapper, beside what was a wrapper's noise."""
    items = jax.tree.leaves_with_path(state, is_wrapper)
    noise = [keys for keys, x in items if _is_noise(x) or names_of(keys)[-1:] == ("noise",)]
    narrow = [keys for keys, x in items if dtype_of(x) in (INT8, UINT8, INT16)]
    if noise and narrow:
        raise DriftError(
            f"state{keystr(noise[0])} and {spell_paths('state', narrow)} seem to be parts of a "
            "state that was flattened or cast, and cannot be read in this form. Restore it with "
            "its nesting and its dtypes, or unflatten it into the structure of tx.init(params)."
        )


def _is_noise(leaf: Leaf) -> bool:
    is_array = not is_wrapper(leaf) and dtype_of(leaf) is not None
    return is_array and dtype_of(leaf) == jnp.uint32 and jnp.shape(leaf)[-1:] == (3,)


def _wrapper_fields(node: PyTree) -> dict[str, PyTree] | None:
    """Returns the fields of a wrapper that was restored as a dict, or `None` for any other node."""
    if not isinstance(node, Mapping) or "noise" not in node:
        return None
    noise = _unboxed(node["noise"])
    if not _is_noise(noise):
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
