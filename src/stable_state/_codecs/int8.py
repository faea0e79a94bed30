"""A float32 array as one byte an element, and two for each block of about 32.

A code counts steps down from the block's top on float32's own grid, so the grid stays still
as the top moves, and a decoded value is encoded again exactly. The first 14 octaves keep four
bits of mantissa, or three and a sign if the block has a negative value. Below that knee the
grid keeps one bit, for 14 more octaves (6 with a sign), so that a rare small gradient
beside a large one still has a second moment.

    scale:  twice the top's place on the one-bit grid, plus 1 if the block is signed
    code:   0 is zero, and the two largest are infinity and NaN. A sign is the highest bit
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, BFloat16, Float, Int, Int8, Int16, Int32

from .._cast.leaves import convert
from .._cast.rounding import Stream, marked_like, random_bits, to_float32, unmarked
from .._core.types import type_of
from .._report.errors import warn_precision


class Quantized(TypedDict):
    """One leaf of int8 state. It is a dict, which every checkpointer keeps; in NNX, a `State`."""

    int8_codes: Int8[Array, "*shape"]
    block_scales: Int16[Array, "*blocks"]


Shape = tuple[int, ...]

_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000
_LARGEST = 0x7F700000  # on the grid, so that rounding up cannot reach infinity
_COARSE, _FINE = 22, 19  # the bits that each grid drops; a sign costs the fine one another
_FINE_RANGE = 14 << 23


def is_quantized(node: object) -> bool:
    return isinstance(node, Mapping) and node.keys() == Quantized.__required_keys__


@functools.partial(jax.jit, static_argnums=2)
def quantize(x: Float[Array, "*shape"], stream: Stream | None, blocks: Shape) -> Quantized:
    """Rounds stochastically, or to the nearest code without a stream."""
    value = _not_differentiable(to_float32(unmarked(x)))
    bits = lax.bitcast_convert_type(value, jnp.int32)
    if stream is None:  # as in `init`. XLA would encode a constant while compiling, slowly
        bits += lax.optimization_barrier(jnp.zeros((), jnp.int32))
    magnitude = bits & _MAGNITUDE

    # Adding to the exponent turns infinity and NaN negative, so they set no block's top.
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
    # Without a sign nothing above zero may round to zero: it could be a divisor.
    code = jnp.clip(code, 1 - grid.signed, grid.infinite - 1)
    code = jnp.where(magnitude >= _INFINITY, grid.infinite + jnp.sign(magnitude - _INFINITY), code)
    code = jnp.where(magnitude == 0, 0, code | ((bits >> 31) & (grid.signed << 7)))
    return Quantized(
        int8_codes=marked_like(code.astype(jnp.int8), x),
        block_scales=marked_like(scales.astype(jnp.int16), x),
    )


@jax.jit
def dequantize(stored: Quantized) -> BFloat16[Array, "*shape"]:
    """bfloat16 holds every value of the grid exactly."""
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
    """What a block's scale means, for each of its elements."""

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


@jax.custom_jvp
def _not_differentiable(x: Array) -> Array:
    return x


@_not_differentiable.defjvp
def _warn_of_lost_gradient(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    warn_precision(
        "no gradient passes through int8 optimizer state, so a derivative across steps misses "
        "that path. Use state_dtype=jnp.bfloat16 or jnp.float32 to differentiate through training."
    )
    return primals[0], tangents[0]


_BLOCK = 32  # elements
_SHARDS = 8  # an axis that can be split this many ways is never blocked across them


def scales_shape(shape: Shape) -> Shape:
    """Blocks lie along the last axis, and reach into earlier ones only if that is short."""
    counts, wanted = [], _BLOCK
    for size in reversed(shape):
        segments = math.gcd(size, _SHARDS)
        length = size // segments
        blocks = max(1, round(length / wanted))
        counts.append(segments * blocks)
        wanted = max(1, round(wanted * blocks / length))
    return tuple(reversed(counts))


def block_maxima(arrays: Sequence[Array], shape: Shape) -> Sequence[Array]:
    """The largest value in each block of each array, or 0 if that is more. It takes one pass."""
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
    """For each element of `like`, the scale of its block."""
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
    if spare := block * count // segments - length:
        x = _split(x, axis, segments)
        x = _merge(jnp.pad(x, [(0, spare * (i == axis + 1)) for i in range(x.ndim)]), axis)
    return _split(x, axis, count)


def _cut(size: int, count: int) -> tuple[int, int, int]:
    """How many segments an axis has, how long each is, and how long a block is."""
    segments = math.gcd(size, count)
    return segments, size // segments, -(-size // count)


def _split(x: Array, axis: int, parts: int) -> Array:
    return x.reshape(*x.shape[:axis], parts, x.shape[axis] // parts, *x.shape[axis + 1 :])


def _merge(x: Array, axis: int) -> Array:
    return x.reshape(*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])


def _gathered_unless_it_divides(x: Array, axis: int, segments: int) -> Array:
    """An explicit mesh refuses a block that crosses shards, where an automatic one gathers."""
    own = type_of(x)
    if own.mesh is None or not own.spec or (names := own.spec[axis]) is None:
        return x
    sizes = (own.mesh.shape[name] for name in (names if isinstance(names, tuple) else (names,)))
    if segments % math.prod(sizes) == 0:
        return x
    spec = (*own.spec[:axis], None, *own.spec[axis + 1 :])
    return convert(x, own, dataclasses.replace(own, spec=spec * any(spec)))
