"""A float32 array as one byte an element, and two for each block of about 32.

A code counts steps down from the block's top on float32's own grid, so the grid stays still
as the top moves, and a decoded value is encoded again exactly. The first 14 octaves keep four
bits of mantissa, or three and a sign if the block has a negative value. Below that knee the
grid keeps one bit, for 14 more octaves (6.5 with a sign), so that a rare small gradient
beside a large one still has a second moment.

    scale:  twice the top's place on the one-bit grid, plus 1 if the block is signed
    code:   0 is zero, the largest magnitude is infinity, and `_NAN` or a negative zero is NaN
"""

import functools
from typing import TypedDict

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int8, Int16, Int32

from .._cast.noise import Stream, random_bits
from .._cast.rounding import marked_like, to_float32, unmarked
from .._report.errors import warn_precision
from .blocks import Shape, block_max, spread


class Quantized(TypedDict):
    """One leaf of int8 state. It is a dict, the one node that every checkpointer and NNX keep."""

    int8_codes: Int8[Array, "*shape"]
    block_scales: Int16[Array, "*blocks"]


_MAGNITUDE, _INFINITY, _QUIET_NAN = 0x7FFFFFFF, 0x7F800000, 0x7FC00000
_LARGEST = 0x7F700000  # on the grid, so that rounding up cannot reach infinity
_COARSE, _FINE = 22, 19  # the bits that each grid drops; a sign costs the fine one another
_FINE_RANGE = 14 << 23
_KNEE, _INFINITE = 29, 254  # unsigned codes. With a sign, these are halved
_NAN, _SIGN = 255, 128


def is_quantized(node: object) -> bool:
    return type(node) is dict and node.keys() == Quantized.__required_keys__


@functools.partial(jax.jit, static_argnums=2)
def quantize(x: Float[Array, "*shape"], stream: Stream | None, blocks: Shape) -> Quantized:
    """Rounds stochastically, or to the nearest code without a stream."""
    value = _not_differentiable(to_float32(unmarked(x)))
    bits = lax.bitcast_convert_type(value, jnp.int32)
    magnitude = bits & _MAGNITUDE
    size = jnp.minimum(magnitude, _LARGEST)
    negative = (bits < 0) & (magnitude > 0)

    place = jnp.where(magnitude < _INFINITY, (size + (1 << _COARSE) - 1) >> _COARSE, 0)
    scales = 2 * block_max(place, blocks) + block_max(negative.astype(jnp.int32), blocks)
    scale = spread(scales, value)
    signed, above_knee = scale & 1, size - _knee(scale)

    shift = jnp.where(above_knee >= 0, _FINE + signed, _COARSE)
    noise = 1 << 15 if stream is None else random_bits(value, stream).astype(jnp.int32)
    level = (above_knee + (noise << (shift - 16))) >> shift
    infinite = _INFINITE >> signed
    # Without a sign nothing above zero may round to zero: it could be a divisor.
    code = jnp.clip(level + (_KNEE >> signed), 1 - signed, infinite - 1)
    code = jnp.where(magnitude == 0, 0, jnp.where(magnitude == _INFINITY, infinite, code))
    code = jnp.where(negative & (code > 0), code | _SIGN, code)
    code = jnp.where(magnitude > _INFINITY, _NAN - signed * (_NAN - _SIGN), code)
    return Quantized(
        int8_codes=marked_like(code.astype(jnp.int8), x),
        block_scales=marked_like(scales.astype(jnp.int16), x),
    )


@jax.jit
def dequantize(stored: Quantized) -> Float32[Array, "*shape"]:
    codes = unmarked(stored["int8_codes"])
    scale = spread(unmarked(stored["block_scales"]).astype(jnp.int32), codes)
    signed, byte = scale & 1, codes.astype(jnp.int32) & 255
    code = byte & (255 >> signed)
    level = code - (_KNEE >> signed)
    bits = _knee(scale) + (level << jnp.where(level >= 0, _FINE + signed, _COARSE))
    bits = jnp.where(code == 0, 0, jnp.where(code == _INFINITE >> signed, _INFINITY, bits))
    bits = jnp.where(byte == _NAN - signed * (_NAN - _SIGN), _QUIET_NAN, bits)
    value = lax.bitcast_convert_type(bits | ((byte - code) << 24), jnp.float32)
    return marked_like(value, stored["int8_codes"])


def _knee(scale: Int32[Array, "*shape"]) -> Int32[Array, "*shape"]:
    """The bits of the value at which the fine grid begins."""
    return ((scale >> 1) << _COARSE) - _FINE_RANGE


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
