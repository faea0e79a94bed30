"""The classes that wrap an optimizer's state, and how the leaves in them are read and written.

Saved checkpoints depend on the names and the order of these classes' fields.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from .._cast.leaves import astype
from .._cast.placement import offloaded, on_device
from .._cast.rounding import Noise, Stream, round_stochastically, streams
from .._compat import PyTreeDef, flax_nnx, to_memory_space
from .._core.diff import Drift
from .._core.trees import is_none
from .._core.types import BFLOAT16, FLOAT32, INT8, Leaf, dtype_of, is_inexact, type_of
from .._report.errors import DriftError
from .._report.formatting import join_truncated
from . import eight_bit
from .eight_bit import Coded, Header
from .fields import Format, Place, with_places
from .int8 import dequantize, has_blocks, is_quantized, quantize, scales_shape


class StochasticState(NamedTuple):
    """The state under stochastically rounded bfloat16 storage, with unprotected weights.

    Any other attribute is read from `inner`.

    Attributes:
        inner: The inner optimizer's state, as it is stored.
        noise: Two words of seed and the step count, from which the rounding noise is computed.
    """

    inner: optax.OptState
    noise: Noise


class PrecisionState(NamedTuple):
    """The state with protected weights or int8 storage.

    Any other attribute is read from `inner`.

    Attributes:
        inner: The inner optimizer's state, as it is stored.
        noise: Two words of seed and the step count, from which the rounding noise is computed.
        residuals: With `weights="compensated"`, the parameters' tree with an integer array for
            each half-precision leaf. Otherwise `None`.
    """

    inner: optax.OptState
    noise: Noise
    residuals: PyTree = None


class EightBitState(NamedTuple):
    """The state under `"8bit"` storage.

    Any other attribute is read from `inner`.

    Attributes:
        inner: The inner optimizer's own tree, with an int8 or uint8 array of codes in place of
            each narrow leaf. Read the values with `plain_state`.
        noise: Two words of seed and the step count, from which the rounding noise is computed.
        residuals: With `weights="compensated"`, the parameters' tree with an int8 array for each
            half-precision leaf. Otherwise `None`.
        exponents: A small vector that gives the scale of each array of codes, in the order of the
            leaves. If the optimizer has one-byte arrays of its own, it is a tuple instead, with
            `None` for each of those.
    """

    inner: optax.OptState
    noise: Noise
    residuals: PyTree
    exponents: PyTree


Wrapper = StochasticState | PrecisionState | EightBitState
Stored = Any  # an array, a `Quantized` or a `Coded`

_EDIT_DECODED = (
    "To change stored values, edit stable_state.plain_state(state) and store the result with "
    "stable_state.convert_state(edited, state)."
)


def _inner_field(self: Wrapper, name: str) -> object:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(self.inner, name)


# `MultiSteps.has_updated`, `schedule_free_eval_params` and jinns read the state's fields by name.
for _wrapper in StochasticState, PrecisionState, EightBitState:
    _wrapper.__module__ = "stable_state"  # Pickles refer to the class by this name.
    setattr(_wrapper, "__getattr__", _inner_field)  # noqa: B010
    for _name in "count", "index":  # The methods of `tuple` would hide these two fields.
        setattr(_wrapper, _name, property(lambda self, name=_name: _inner_field(self, name)))


def is_wrapper(node: object) -> bool:
    return isinstance(node, Wrapper)


def is_encoded(node: object) -> bool:
    """Whether this node holds the codes of one leaf."""
    return isinstance(node, Coded) or is_quantized(node)


def is_unit(node: object) -> bool:
    """Whether this node is stored as a whole: one leaf's codes, or a nested wrapper's state."""
    return is_encoded(node) or isinstance(node, PrecisionState | EightBitState)


def is_in_nested_wrapper(place: Place) -> bool:
    return PrecisionState in place.containers or EightBitState in place.containers


def array_of(stored: Stored) -> Leaf:
    """Returns the array that has the leaf's shape: its codes, or the leaf itself."""
    if isinstance(stored, Coded):
        return stored.codes
    return stored["int8_codes"] if is_quantized(stored) else stored


def format_of(stored: Stored) -> Format:
    if is_encoded(stored):
        return "8bit" if isinstance(stored, Coded) else "int8"
    return "bfloat16" if not is_unit(stored) and dtype_of(stored) == BFLOAT16 else "wide"


def residuals_of(wrapper: Wrapper | None) -> PyTree:
    return wrapper.residuals if isinstance(wrapper, PrecisionState | EightBitState) else None


def unwrap(wrapper: Wrapper) -> PyTree:
    """Returns the inner state, with each array of 8-bit codes paired with its header.

    Every leaf of the result describes its own format, so it can be read without the optimizer.
    """
    units, treedef = jax.tree.flatten(wrapper.inner, is_leaf=is_unit)
    if any(map(_is_damaged_int8, units)):
        items = jax.tree.leaves_with_path(wrapper.inner, is_leaf=is_unit)
        raise _codes_changed({keys: array_of(x) for keys, x in items if _is_damaged_int8(x)})
    if not isinstance(wrapper, EightBitState):
        return wrapper.inner
    positions = [i for i, unit in enumerate(units) if _is_bytes(unit)]
    headers = _split_exponents(wrapper.exponents)
    if len(headers) != len(positions):
        raise _exponents_mismatch(wrapper.inner, len(positions), len(headers))
    for position, header in zip(positions, headers, strict=True):
        if header is not None:
            units[position] = Coded(units[position], header)
    return treedef.unflatten(units)


def wrap(kind: type[Wrapper], stored: PyTree, noise: Noise, residuals: PyTree) -> Wrapper:
    """Builds a wrapper around freshly encoded leaves. It is the inverse of `unwrap`."""
    if kind is StochasticState:
        return StochasticState(stored, noise)
    if kind is PrecisionState:
        return PrecisionState(stored, noise, residuals)
    units, treedef = jax.tree.flatten(stored, is_leaf=is_unit)
    inner = treedef.unflatten([x.codes if isinstance(x, Coded) else x for x in units])
    return EightBitState(inner, noise, residuals, _join_exponents(units, noise))


def _join_exponents(units: list[Stored], noise: Noise) -> PyTree:
    coded = on_device([unit for unit in units if isinstance(unit, Coded)])
    # The vector ends in a spare zero, because Orbax cannot save an empty array.
    spare = jnp.zeros_like(jax.lax.slice_in_dim(jax.tree.leaves(noise)[0], 0, 1, axis=-1))
    vector = jnp.concatenate([eight_bit.next_headers(coded), spare], -1) if coded else spare
    if not any(map(_is_bytes, units)):
        return vector
    headers = iter(_split_exponents(vector))
    byte_arrays = (unit for unit in units if isinstance(unit, Coded) or _is_bytes(unit))
    return tuple(next(headers) if isinstance(unit, Coded) else None for unit in byte_arrays)


def _split_exponents(exponents: PyTree) -> Sequence[Header | None]:
    """Returns the header of each one-byte array, or `None` if that array does not hold codes."""
    entries = jax.tree.leaves(exponents, is_leaf=is_none)  # NNX may hold them in variables.
    if any(map(is_none, entries)):
        return entries
    (vector,) = entries
    if isinstance(vector, jax.ShapeDtypeStruct):
        return [jax.ShapeDtypeStruct(vector.shape[:-1], vector.dtype)] * (vector.shape[-1] - 1)
    return eight_bit.split_headers(jnp.asarray(vector))[:-1]


def _is_bytes(unit: Stored) -> bool:
    return not is_unit(unit) and eight_bit.is_byte_array(unit)


def _is_damaged_int8(unit: Stored) -> bool:
    return is_quantized(unit) and any(map(is_inexact, jax.tree.leaves(unit)))


def _exponents_mismatch(inner: PyTree, arrays: int, headers: int) -> DriftError:
    promoted = {
        place.keys: leaf
        for place, leaf in with_places(inner, is_unit)
        if place.narrowest == "8bit"
        and not is_unit(leaf)
        and not _is_bytes(leaf)
        and jnp.ndim(leaf)
    }
    if arrays < headers and promoted:
        return _codes_changed(promoted)
    return DriftError(
        f"state.inner has {arrays} one-byte arrays, but state.exponents describes {headers}, so "
        f"leaves were added, removed or cast. {_EDIT_DECODED}"
    )


def _codes_changed(leaves: dict[KeyPath, Leaf]) -> DriftError:
    drifts = [
        Drift(keys, "one-byte codes", type_of(jax.tree.leaves(leaf)[0]), ("dtype",), "state")
        for keys, leaf in leaves.items()
    ]
    names = join_truncated([f"{drift.path} ({drift.after})" for drift in drifts], 5)
    return DriftError(
        f"these leaves should hold one-byte codes, but were cast or used in arithmetic: {names}. "
        f"Codes are not the values that they stand for. {_EDIT_DECODED}",
        drifts,
    )


def encode_new(x: Leaf, format: Format, place: Place) -> Stored:
    """Stores a leaf of a fresh state, rounding to the nearest value."""
    if format == "wide":
        return x
    if offloaded(x):  # The optimizer's own `init` has put it on the host, so it goes back there.
        stored = encode_new(on_device(x), format, place)
        space = type_of(x).memory_space
        if isinstance(stored, Coded):
            return Coded(to_memory_space(stored.codes, space), stored.header)
        return jax.tree.map(lambda array: to_memory_space(array, space), stored)
    if format == "float32":
        return astype(x, FLOAT32)
    if format == "8bit":
        header = eight_bit.header_for(x, ensemble_axes=0)
        return Coded(eight_bit.encode(x, header, None, signed=place.can_be_negative), header)
    if format == "bfloat16" or not has_blocks(x.shape):
        return astype(x, BFLOAT16)
    quantized, nnx = quantize(x, None, scales_shape(x.shape)), flax_nnx()
    # `nnx.Optimizer` would turn a dict into a `State` at the first update, and so recompile.
    return nnx.State(quantized) if nnx and nnx.State in place.containers else quantized


def encode_like(x: Leaf, like: Stored, stream: Stream | None) -> Stored:
    """Stores `x` in the format of `like`. Without a stream, it rounds to the nearest value."""
    if isinstance(like, Coded):
        signed = like.codes.dtype == INT8
        return Coded(eight_bit.encode(x, like.header, stream, signed=signed), like.header)
    if is_quantized(like):
        return type(like)(quantize(x, stream, like["block_scales"].shape))
    return astype(x, BFLOAT16) if stream is None else round_stochastically(x, stream, BFLOAT16)


def decode_to_bfloat16(stored: Stored) -> Leaf:
    """Decodes codes, which bfloat16 holds exactly. An ordinary array is returned as it is."""
    if isinstance(stored, Coded):
        return eight_bit.decode(stored)
    return dequantize(stored) if is_quantized(stored) else stored


@dataclasses.dataclass(frozen=True)
class NarrowLeaves:
    """The narrow leaves of an unwrapped state, by position."""

    treedef: PyTreeDef
    units: dict[int, Stored]

    @classmethod
    def of(cls, stored: PyTree) -> "NarrowLeaves":
        units, treedef = jax.tree.flatten(stored, is_leaf=is_unit)
        return cls(treedef, {i: x for i, x in enumerate(units) if format_of(x) != "wide"})

    def positions_in(self, decoded: PyTree) -> set[int]:
        """Returns where these leaves are among all the leaves of the decoded state."""
        sizes = (len(jax.tree.leaves(unit)) for unit in self.treedef.flatten_up_to(decoded))
        starts = [0, *itertools.accumulate(sizes)]
        return {starts[position] for position in self.units}

    def decode(self, stored: PyTree) -> PyTree:
        """Returns the state with these leaves in float32. Some may be half decoded already."""
        leaves = self.treedef.flatten_up_to(stored)
        for position in self.units:
            leaves[position] = jnp.asarray(decode_to_bfloat16(leaves[position]), FLOAT32)
        return self.treedef.unflatten(leaves)

    def encode(self, decoded: PyTree, noise: Noise | None) -> PyTree:
        """Stores these leaves as they were stored before. Each position has its own noise."""
        leaves, positions = self.treedef.flatten_up_to(decoded), list(self.units)
        drawn = [None] * len(positions) if noise is None else streams(noise, positions)
        for position, stream in zip(positions, drawn, strict=True):
            leaves[position] = encode_like(leaves[position], self.units[position], stream)
        return self.treedef.unflatten(leaves)


NO_NARROW_LEAVES = NarrowLeaves(jax.tree.structure(0), {})  # It treats any state as one unit.
