"""Reading the block format that `state_dtype=jnp.int8` wrote. Nothing writes it any more.

A leaf is a dict of `int8_codes`, with one byte for each element, and `block_scales`, with one int16
for each block of about 32 elements. The scale gives the block's top: its largest magnitude, rounded
up to one bit of mantissa. A code numbers a point on a grid of float32 values below that top. For
the first 14 octaves the grid keeps four bits of mantissa, or three if the block needs a sign. Below
that point, the knee, it keeps one bit.

    scale:  twice the upper 10 bits of the top as a float32, plus 1 if the block is signed
    code:   0 is zero, and the two largest are infinity and NaN. The highest bit is any sign

For example, take a block with no negative value whose largest is 0.9. Its top is 1.0, so its scale
is 508. Code 253 stands for 1.0, and the 16 codes below it for 0.5, 0.53125, ..., 0.96875.
"""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, BFloat16, Int, Int8, Int16

_INFINITY = 0x7F800000
# How many of float32's low bits each part of the grid drops. A sign costs the fine part one more.
_COARSE = 22
_FINE = 19
_FINE_RANGE = 14 << 23


def is_block_format(node: object) -> bool:
    return isinstance(node, Mapping) and set(node) == {"int8_codes", "block_scales"}


@jax.jit
def decode_blocks(
    codes: Int8[Array, "*shape"], scales: Int16[Array, "*blocks"]
) -> BFloat16[Array, "*shape"]:
    """Returns the stored values. bfloat16 holds every point of the grid exactly."""
    scale = _for_each_element(scales.astype(jnp.int32), codes.shape)
    signed = scale & 1
    knee = ((scale >> 1) << _COARSE) - _FINE_RANGE
    infinity_code = 254 - 128 * signed
    byte = codes.astype(jnp.int32) & 255
    code = byte & (infinity_code + 1)
    level = code - (29 - 16 * signed)
    bits = knee + (level << jnp.where(level >= 0, _FINE + signed, _COARSE))
    bits = jnp.where(code >= infinity_code, _INFINITY + ((code & 1) << 22), bits)
    half = (jnp.where(code == 0, 0, bits) >> 16) | ((byte - code) << 8)
    return jax.lax.bitcast_convert_type(half.astype(jnp.uint16), jnp.bfloat16)


def _for_each_element(scales: Int[Array, "*blocks"], shape: tuple[int, ...]) -> Int[Array, "..."]:
    """Each axis is cut into equal segments, and each segment into blocks. The last may be short."""
    for axis, (size, count) in enumerate(zip(shape, scales.shape, strict=True)):
        segments = math.gcd(size, count)
        segment, offset = np.divmod(np.arange(size), size // segments)
        block = segment * (count // segments) + offset // math.ceil(size / count)
        scales = jnp.take(scales, block, axis)
    return scales
