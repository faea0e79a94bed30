"""The `jnp.int8` format: one byte for each element, and a 16-bit scale for each block of about 32.

The scale gives the block's top: its largest magnitude, rounded up to one bit of mantissa. A code
numbers a point on a grid of float32 values below that top. For the first 14 octaves the grid keeps
four bits of mantissa, or three if the block has a negative value and so needs a sign. Below that
point, the knee, it keeps one bit for 14 more octaves (6 with a sign), so that a small gradient
beside a large one still has a second moment. A decoded value is encoded again exactly.

    scale:  twice the upper 10 bits of the top as a float32, plus 1 if the block is signed
    code:   0 is zero, and the two largest are infinity and NaN. The highest bit is any sign

For example, take a block with no negative value whose largest is 0.9. Its top is 1.0, so its scale
is 508. Code 253 stands for 1.0, and the 16 codes below it for 0.5, 0.53125, ..., 0.96875.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import export, lax
from jaxtyping import Array, BFloat16, Float, Int, Int8, Int16, Int32

from .._cast.leaves import convert
from .._cast.rounding import Stream, marked_like, random_bits, to_float32, unmarked
from .._core.types import type_of
from .eight_bit import float32_bits, warn_if_differentiated


class Quantized(TypedDict):
    """One leaf of `jnp.int8` state.

    It is a plain dict, so that every checkpointer can save it. Under Flax NNX it is an `nnx.State`.

    Attributes:
        int8_codes: One code for each element.
        block_scales: One scale for each block of about 32 elements.
    """

    int8_codes: Int8[Array, "*shape"]
    block_scales: Int16[Array, "*blocks"]


Shape = tuple[int, ...]

_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000
_LARGEST = 0x7F700000  # This is a point of the grid, so rounding up cannot reach infinity.
# How many of float32's low bits each part of the grid drops. A sign costs the fine part one more.
_COARSE, _FINE = 22, 19
_FINE_RANGE = 14 << 23
_BLOCK = 32  # A block has about this many elements.
_SHARDS = 8  # If an axis can be sharded this many ways, no block crosses those shards.


def is_quantized(node: object) -> bool:
    return isinstance(node, Mapping) and node.keys() == Quantized.__required_keys__


@functools.partial(jax.jit, static_argnums=2)
def quantize(x: Float[Array, "*shape"], stream: Stream | None, blocks: Shape) -> Quantized:
    """Rounds `x` stochastically, or to the nearest code if there is no stream."""
    value = warn_if_differentiated(to_float32(unmarked(x)))
    bits = float32_bits(value, hide_constants=stream is None)
    magnitude = bits & _MAGNITUDE

    # Adding 1 to the exponent makes infinity and NaN negative, so they are never a block's top.
    top, sign = block_maxima([magnitude + (1 << 23), bits.astype(jnp.uint32)], blocks)
    top = jnp.clip(top - (1 << 23), 0, _LARGEST)
    scales = 2 * ((top + (1 << _COARSE) - 1) >> _COARSE) + jnp.where(
        sign > np.uint32(1 << 31), 1, 0
    )
    grid = _Grid.of(spread(scales, value))

    above_knee = jnp.minimum(magnitude, _LARGEST) - grid.knee
    shift = jnp.where(above_knee >= 0, grid.fine, _COARSE)
    noise = 1 << 15 if stream is None else random_bits(value, stream).astype(jnp.int32)
    code = ((above_knee + (noise << (shift - 16))) >> shift) + grid.knee_code
    # In a block with no negative value, nothing is rounded to zero, since it may be a divisor.
    code = jnp.clip(code, 1 - grid.signed, grid.infinite - 1)
    code = jnp.where(magnitude >= _INFINITY, grid.infinite + jnp.sign(magnitude - _INFINITY), code)
    code = jnp.where(magnitude == 0, 0, code | ((bits >> 31) & (grid.signed << 7)))
    return Quantized(
        int8_codes=marked_like(code.astype(jnp.int8), x),
        block_scales=marked_like(scales.astype(jnp.int16), x),
    )


@jax.jit
def dequantize(stored: Quantized) -> BFloat16[Array, "*shape"]:
    """Returns the stored values. bfloat16 holds every point of the grid exactly."""
    codes = unmarked(stored["int8_codes"])
    grid = _Grid.of(spread(unmarked(stored["block_scales"]).astype(jnp.int32), codes))
    byte = codes.astype(jnp.int32) & 255
    code = byte & (grid.infinite + 1)
    level = code - grid.knee_code
    bits = grid.knee + (level << jnp.where(level >= 0, grid.fine, _COARSE))
    bits = jnp.where(code >= grid.infinite, _INFINITY + ((code & 1) << 22), bits)
    half = (jnp.where(code == 0, 0, bits) >> 16) | ((byte - code) << 8)
    value = lax.bitcast_convert_type(half.astype(jnp.uint16), jnp.bfloat16)
    return marked_like(value, stored["int8_codes"])


class _Grid(NamedTuple):
    """The grid that a block's scale describes, repeated for each element of the block."""

    signed: Int32[Array, "*shape"]
    fine: Int32[Array, "*shape"]  # the bits that are dropped above the knee
    knee: Int32[Array, "*shape"]  # as a float32's bits
    knee_code: Int32[Array, "*shape"]
    infinite: Int32[Array, "*shape"]  # the code of infinity

    @classmethod
    def of(cls, scale: Int32[Array, "*shape"]) -> "_Grid":
        signed = scale & 1
        knee = ((scale >> 1) << _COARSE) - _FINE_RANGE
        return cls(signed, _FINE + signed, knee, 29 - 16 * signed, 254 - 128 * signed)


def has_blocks(shape: Shape) -> bool:
    """Whether an array of this shape can be cut into blocks. If not, it is stored in bfloat16."""
    size = math.prod(shape)
    return not export.is_symbolic_dim(size) and size > 0


def scales_shape(shape: Shape) -> Shape:
    """Returns how many blocks each axis has.

    Blocks lie along the last axis, and extend into earlier axes only if the last one is short.
    """
    counts, wanted = [], _BLOCK
    for size in reversed(shape):
        segments = math.gcd(size, _SHARDS)
        length = size // segments
        blocks = max(1, round(length / wanted))
        counts.append(segments * blocks)
        wanted = max(1, round(wanted * blocks / length))
    return tuple(reversed(counts))


def block_maxima(arrays: Sequence[Array], shape: Shape) -> Sequence[Array]:
    """Returns the largest value in each block of each array, or 0 if all are negative."""
    x = arrays[0]
    for axis in reversed(range(x.ndim)):
        size, count = x.shape[axis], shape[axis]
        if size == count:
            continue
        arrays = [_in_blocks(each, axis, count) for each in arrays]
        zeros = [np.zeros((), each.dtype) for each in arrays]
        arrays = lax.reduce(arrays, zeros, lambda a, b: list(map(lax.max, a, b)), [axis + 1])
    return arrays


def spread(scales: Int[Array, "*scales"], like: Array) -> Int[Array, "*shape"]:
    """Returns the scale of its block for each element of `like`."""
    for axis, size in enumerate(like.shape):
        count = scales.shape[axis]
        if size == count:
            continue
        segments, length, block = _cut(size, count)
        scales = jnp.expand_dims(scales, axis + 1)
        shape = (*scales.shape[: axis + 1], block, *scales.shape[axis + 2 :])
        scales = _merge(jnp.broadcast_to(scales, shape), axis)
        if block * count != size:
            scales = _split(scales, axis, segments)
            scales = _merge(scales[(slice(None),) * (axis + 1) + (slice(length),)], axis)
    own, spec = type_of(scales), type_of(like).spec
    return convert(scales, own, dataclasses.replace(own, spec=spec)) if own.spec != spec else scales


def _in_blocks(x: Array, axis: int, count: int) -> Array:
    """Splits an axis into `count` blocks, padding each segment with zeros if it has to."""
    segments, length, block = _cut(x.shape[axis], count)
    x = _gathered_unless_it_divides(x, axis, segments)
    spare = block * count // segments - length
    if spare:
        x = _split(x, axis, segments)
        x = _merge(jnp.pad(x, [(0, spare if i == axis + 1 else 0) for i in range(x.ndim)]), axis)
    return _split(x, axis, count)


def _cut(size: int, count: int) -> tuple[int, int, int]:
    """Returns the number of segments in an axis, their length, and the length of a block.

    A segment is a part of the axis that may be one shard. No block crosses from one into the next.
    """
    segments = math.gcd(size, count)
    return segments, size // segments, -(-size // count)


def _split(x: Array, axis: int, parts: int) -> Array:
    return x.reshape(*x.shape[:axis], parts, x.shape[axis] // parts, *x.shape[axis + 1 :])


def _merge(x: Array, axis: int) -> Array:
    return x.reshape(*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])


def _gathered_unless_it_divides(x: Array, axis: int, segments: int) -> Array:
    """Gathers an explicitly sharded axis if its blocks would cross shards.

    On an automatic mesh the compiler does that by itself, but on an explicit mesh JAX would raise.
    """
    own = type_of(x)
    names = own.spec[axis] if own.spec else None
    if own.mesh is None or names is None:
        return x
    sizes = (own.mesh.shape[name] for name in (names if isinstance(names, tuple) else (names,)))
    if segments % math.prod(sizes) == 0:
        return x
    spec = (*own.spec[:axis], None, *own.spec[axis + 1 :])
    return convert(x, own, dataclasses.replace(own, spec=spec if any(spec) else ()))
