"""Reading and writing the leaves of a wrapped state.

`unwrap` pairs each array of codes with its header, as a `Coded`. Every leaf of the result describes
its own format, so it can be read without the optimizer. `wrap` does the reverse.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.tree_util import KeyPath, keystr
from jaxtyping import PyTree

from ..._core.casting.leaves import astype
from ..._core.casting.placement import on_device
from ..._core.compat import to_memory_space
from ..._core.messages.errors import DriftError
from ..._core.messages.formatting import join_truncated, spell_paths
from ..._core.pytrees.diff import Drift
from ..._core.pytrees.paths import is_none
from ..._core.pytrees.types import BFLOAT16, FLOAT32, INT8, Leaf, dtype_of, offloaded, type_of
from . import eight_bit
from .eight_bit import Coded, ShardAxes
from .exponents import Groups, Headers, checksum, starting_together
from .fields import Format, Place, with_places
from .rounding import Noise, Stream, round_stochastically
from .small_arrays import map_small_arrays, unstack
from .states import EightBitState, PrecisionState, StochasticState, Wrapper, is_wrapper

Stored = Any  # an array, or a `Coded`

_EDIT_DECODED = (
    "To copy, average or edit stored values, take stable_state.plain_state(state) first, and store "
    "the result with stable_state.convert_state(edited, tx.init(params))."
)


def is_coded(node: object) -> bool:
    return isinstance(node, Coded)


def is_stored_leaf(node: object) -> bool:
    """Whether this node is handled as a whole: one leaf's codes, or a nested wrapper's state."""
    return is_coded(node) or is_wrapper(node)


def is_in_nested_wrapper(place: Place) -> bool:
    return any(issubclass(container, Wrapper) for container in place.containers)


def array_of(stored: Stored) -> Leaf:
    """Returns the array that has the leaf's shape: its codes, or the leaf itself."""
    return stored.codes if is_coded(stored) else stored


def format_of(stored: Stored) -> Format:
    if is_coded(stored):
        return "8bit"
    return "bfloat16" if not is_wrapper(stored) and dtype_of(stored) == BFLOAT16 else "wide"


def decode_to_bfloat16(stored: Stored) -> Leaf:
    """Decodes codes, which bfloat16 holds exactly. An ordinary array is returned as it is."""
    return eight_bit.decode(stored) if is_coded(stored) else stored


def encode_new(x: Leaf, format: Format, place: Place, axes: ShardAxes) -> Stored:
    """Stores a leaf of a fresh state, rounding to the nearest value."""
    if offloaded(x):  # The optimizer's own `init` has put it on the host, so it goes back there.
        stored = encode_new(on_device(x), format, place, axes)
        moved = to_memory_space(array_of(stored), type_of(x).memory_space)
        return stored._replace(codes=moved) if is_coded(stored) else moved
    if format == "8bit":
        return eight_bit.encode_afresh(x, None, place.can_be_negative, place.is_numerator, 0, axes)
    return astype(x, BFLOAT16 if format == "bfloat16" else FLOAT32)


def encode_like(
    values: Sequence[Leaf], like: Sequence[tuple[Place, Stored]], streams: Sequence[Stream | None]
) -> list[Stored]:
    """Stores each value in its counterpart's format. With no stream, it rounds to the nearest."""
    rows = list(zip(values, like, streams, strict=True))
    calls = [
        (x, old.scale, stream, bool(old.codes.dtype == INT8), place.is_numerator)
        for x, (place, old), stream in rows
        if is_coded(old)
    ]
    codes = iter(map_small_arrays(eight_bit.encode, calls))

    def store(x: Leaf, old: Stored, stream: Stream | None) -> Stored:
        if is_coded(old):
            return old._replace(codes=next(codes))
        if stream is None or old.dtype != BFLOAT16:
            return astype(x, old.dtype)
        return round_stochastically(x, stream, BFLOAT16)

    return [store(x, old, stream) for x, (_, old), stream in rows]


def coded_leaves(stored: PyTree) -> tuple[list[Place], list[Coded]]:
    items = [(place, x) for place, x in with_places(stored, _has_own_bytes) if is_coded(x)]
    return [place for place, _ in items], [coded for _, coded in items]


def wrap(
    kind: type[Wrapper],
    stored: PyTree,
    noise: Noise,
    residuals: PyTree,
    headers: Headers | None = None,
) -> Wrapper:
    """Builds a wrapper. If `headers` is given, it replaces the headers that the leaves have."""
    if issubclass(kind, StochasticState):
        return kind(stored, noise)
    if issubclass(kind, PrecisionState):
        return kind(stored, noise, residuals)
    leaves, treedef = jax.tree.flatten(stored, is_leaf=_has_own_bytes)
    inner = treedef.unflatten([array_of(leaf) for leaf in leaves])
    places, coded = coded_leaves(stored)
    if headers is None:
        headers = _own_headers(places, coded, noise)

    if not any(_is_bytes(leaf) for leaf in leaves):
        # Orbax cannot save an empty array, so the checksum is there even if there are no codes.
        vector = jnp.concatenate([headers, checksum(headers, places)[..., None]], -1)
        return kind(inner, noise, residuals, vector)
    each = iter(unstack(headers, headers.ndim - 1))
    byte_arrays = [leaf for leaf in leaves if is_coded(leaf) or _is_bytes(leaf)]
    exponents = tuple(next(each) if is_coded(leaf) else None for leaf in byte_arrays)
    return kind(inner, noise, residuals, exponents)


def _own_headers(places: list[Place], coded: list[Coded], noise: Noise) -> Headers:
    if not coded:  # This empty vector has the noise's leading axes and placement.
        return jnp.zeros_like(jax.lax.slice_in_dim(noise, 0, 0, axis=-1))
    stacked = jnp.stack(on_device([leaf.header for leaf in coded]), -1)
    return starting_together(stacked, Groups.of(places, [leaf.codes for leaf in coded]))


def unwrap(wrapper: Wrapper) -> tuple[PyTree, Headers | None]:
    """Returns the inner state with its codes as `Coded`s, and their headers as one vector.

    If the codes do not belong with the headers, it raises. Under `jit` they are decoded as NaN.
    """
    if not isinstance(wrapper, EightBitState):
        return wrapper.inner, None
    items = with_places(wrapper.inner, _has_own_bytes)
    positions = [i for i, (_, leaf) in enumerate(items) if _is_bytes(leaf)]
    entries = jax.tree.leaves(wrapper.exponents, is_leaf=is_none)  # NNX may box them.
    is_tuple = any(entry is None for entry in entries)
    described = len(entries) if is_tuple else entries[0].shape[-1] - 1
    if described != len(positions):
        raise _count_mismatch(items, len(positions), described)
    if is_tuple:
        positions = [i for i, entry in zip(positions, entries, strict=True) if entry is not None]
    if not positions:
        return wrapper.inner, None
    if any(entry.dtype != jnp.uint32 for entry in entries if entry is not None):
        raise DriftError(f"state.exponents was cast, and is no longer uint32. {_EDIT_DECODED}")

    if is_tuple:
        headers = jnp.stack([entry for entry in entries if entry is not None], -1)
    else:
        headers = _verified(jnp.asarray(entries[0]), [items[i][0] for i in positions])
    leaves = [leaf for _, leaf in items]
    scales = eight_bit.scales_of(headers, np.array([leaves[i].dtype == INT8 for i in positions]))
    rows = (unstack(each, headers.ndim - 1) for each in (headers, scales))
    for position, header, scale in zip(positions, *rows, strict=True):
        leaves[position] = Coded(leaves[position], header, scale)
    if not isinstance(headers, Tracer):
        _check_codes({items[i][0].keys: leaves[i] for i in positions})
    return jax.tree.structure(wrapper.inner, _has_own_bytes).unflatten(leaves), headers


def without_wrappers(state: PyTree) -> PyTree:
    """Returns the stored leaves of every wrapper, on the device and at their plain paths."""

    def opened(node: PyTree) -> PyTree:
        return without_wrappers(unwrap(on_device(node))[0]) if is_wrapper(node) else node

    return jax.tree.map(opened, state, is_leaf=is_stored_leaf)


def has_checksum(wrapper: EightBitState) -> bool:
    """A tuple of exponents has none, and neither has the vector that format 3 saved."""
    entries = jax.tree.leaves(wrapper.exponents, is_leaf=is_none)
    if len(entries) != 1 or entries[0] is None or isinstance(wrapper.exponents, tuple | list):
        return False
    return isinstance(entries[0], Tracer) or bool(jnp.all(entries[0][..., -1] != 0))


def _verified(vector: Headers, places: list[Place]) -> Headers:
    """Returns the headers in `state.exponents`, or empty ones if its checksum is wrong."""
    headers = jax.lax.slice_in_dim(vector, 0, len(places), axis=-1)
    saved = jax.lax.index_in_dim(vector, len(places), -1, keepdims=False)
    is_intact = (saved == 0) | (saved == checksum(headers, places))
    if not isinstance(is_intact, Tracer) and not is_intact.all():
        names = join_truncated(["state.inner" + keystr(place.keys) for place in places], 3)
        raise DriftError(
            f"state.exponents does not match the codes in {names}. Either it was changed, as by a "
            "pass through float32, or the leaves now have another order than when it was saved. "
            "Restore a checkpoint into the classes that saved it, or give it to convert_state. "
            f"{_EDIT_DECODED}"
        )
    return jnp.where(is_intact[..., None], headers, np.uint32(0))


def _check_codes(leaves: dict[KeyPath, Coded]) -> None:
    flags = {keys: eight_bit.contradicts_header(on_device(x)) for keys, x in leaves.items()}
    wrong = [keys for keys, flag in flags.items() if not isinstance(flag, Tracer) and flag]
    if wrong:
        names = spell_paths("state.inner", wrong)
        raise DriftError(
            f"the codes in {names} do not belong with state.exponents, which gives their scale. "
            f"They were copied from another state, or used in arithmetic. {_EDIT_DECODED}"
        )


def _has_own_bytes(node: object) -> bool:
    """Whether the one-byte arrays in this node are described by something else than our wrapper."""
    return isinstance(node, Coded | PrecisionState | EightBitState)


def _is_bytes(node: object) -> bool:
    return not _has_own_bytes(node) and eight_bit.is_byte_array(node)


def _count_mismatch(items: list[tuple[Place, Stored]], arrays: int, headers: int) -> DriftError:
    drifts = [
        Drift(place.keys, "one-byte codes", type_of(leaf), ("dtype",), "state")
        for place, leaf in items
        if place.narrowest == "8bit" and not _has_own_bytes(leaf) and not _is_bytes(leaf)
        if jnp.ndim(leaf)
    ]
    if arrays > headers or not drifts:
        return DriftError(
            f"state.inner has {arrays} one-byte arrays, but state.exponents describes {headers}, "
            f"so leaves were added, removed or cast. {_EDIT_DECODED}"
        )
    names = join_truncated([f"{drift.path} ({drift.after})" for drift in drifts], 5)
    return DriftError(
        f"these leaves should hold one-byte codes, but were cast or used in arithmetic: {names}. "
        f"Codes are not the values that they stand for. {_EDIT_DECODED}",
        drifts,
    )
