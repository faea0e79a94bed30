"""The `"8bit"` format: one byte for each element, and one exponent for the whole array.

There are no blocks, so the codes have the array's own shape. The exponent is taken from the
previous step, so no maximum is needed before the codes can be written, and XLA can update a
parameter and its state in one kernel, in place.

The codes number the points of a grid of float32 values. The grid is fine just below the power of
two that the exponent names, and coarse further away. An octave is a factor of two:

    zone          codes per octave    octaves, signed    octaves, never negative
    upper tail           1                  16                    36
    ------------------------------------------------------------------  2 ** exponent
    fine                 8                   6                     9
    medium               4                   9                    26
    coarse               2                   6                     8
    lower tail           1                  12                    24

The upper tail takes a value that outgrows last step's exponent. Most elements lie in the fine
zone, and Lion trains worse if it is any narrower. The zones below it are for rows whose gradients
are far smaller than the largest.

For example, take a signed array whose largest magnitude is 0.75. The exponent names 1.0, which
has code 111. The eight codes below it, 103 to 110, are 0.5, 0.5625, ..., 0.9375. So -0.6 is stored
as -104 (-0.5625) with probability 0.4, and as -105 (-0.625) with probability 0.6.

Code 0 is zero. A numerator, such as a momentum, is rounded to it stochastically from below the
lowest code, so that it can die away. Any other array may be a divisor, and stays at the lowest
code. Codes 1 and 2 are NaN and infinity. They are the smallest so that the largest code is always a
finite value. Signed arrays are int8, and the others are uint8.

An array of zeros has no exponent to go by, so its next values are stored on the starting grid.
That is the same grid stretched over four times as many octaves, which covers nearly all of float32.
It is used until the array grows, and has more rounding noise.

Beside the codes, each array has a 32-bit header. Saved checkpoints depend on all of this.

    bits 0-7     the exponent of the stored codes, biased as in float32; 0 for the starting grid
    bits 8-15    the exponent that the next step will use, which `exponents` chooses
    bit 16       whether all codes have the same magnitude, as after `init`
    bits 20-31   the largest finite magnitude that is stored, as the upper bits of a bfloat16

A code that contradicts the last two fields belongs to another header, and is decoded as NaN.
"""

import functools
import itertools
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import (
    Array,
    ArrayLike,
    BFloat16,
    Bool,
    Float,
    Float32,
    Int,
    Int32,
    Integer,
    UInt32,
)

from ..._core.messages.errors import DriftError
from ..._core.pytrees.types import INT8, UINT8, dtype_of
from ..._core.tracing.derivatives import refusing_derivatives
from .largest import largest_code
from .rounding import Stream, marked_like, random_bits, to_float32, unmarked

Codes = Integer[Array, "*shape"]
Header = UInt32[Array, "*ensemble"]  # a scalar, unless the state was made under `vmap`
Scale = Int32[Array, "*ensemble 7"]  # the fields of `_Scale`
ShardAxes = tuple[Hashable, ...]  # the axes of `shard_map` over which an array is split

_NO_DERIVATIVE = (
    'no gradient passes through "8bit" optimizer state, so a derivative across steps would be '
    "wrong. Use state_dtype=jnp.bfloat16 or jnp.float32 to differentiate through training, or "
    "pass the gradients and parameters through jax.lax.stop_gradient."
)

FIRST_CODE = 3
STRETCH = 2  # The starting grid is 2**2 times as wide as the others.
BF16_OCTAVE = 1 << 7  # in the bits of a bfloat16

_NAN_CODE = 1
_MAGNITUDE = 0x7FFFFFFF
_INFINITY = 0x7F800000
_OCTAVE = 1 << 23  # in the bits of a float32
_BF16_LARGEST = 0x7F7F
_BF16_NAN = 0x7FC0


class HeaderFields(NamedTuple):
    """The fields of a header, or of a vector of headers."""

    exponent: Int32[Array, "..."]
    next_exponent: Int32[Array, "..."]
    is_uniform: Int32[Array, "..."] | int
    largest: Int32[Array, "..."]

    @classmethod
    def of(cls, header: UInt32[Array, "..."]) -> "HeaderFields":
        fields = header & 255, (header >> 8) & 255, (header >> 16) & 1, (header >> 16) & 0x7FF0
        return cls._make(field.astype(jnp.int32) for field in fields)

    def packed(self) -> UInt32[Array, "..."]:
        upper = self.largest | self.is_uniform
        return (self.exponent | (self.next_exponent << 8) | (upper << 16)).astype(jnp.uint32)


class Coded(NamedTuple):
    """An array of codes, paired with its header for the length of one call.

    Attributes:
        scale: What `scales_of` makes of the header. It is computed for all arrays at once, since
            each array's own scalar kernels would take longer to compile than its update.
    """

    codes: Codes
    header: Header
    scale: Scale


class _Scale(NamedTuple):
    """The grid of the stored codes, the magnitudes that they may have, and the next grid.

    Each field is ready for use, since on a GPU any arithmetic on it would be a kernel of its own,
    for every array.
    """

    origin: Array
    stretch: Array
    least: Array
    most: Array
    next_power: Array
    next_stretch: Array
    next_zero: Array

    @classmethod
    def of(cls, scale: Scale, like: Array) -> "_Scale":
        """Shapes the fields so that they broadcast against the array."""
        # XLA's GPU backend gives a kernel at most 96 operands, and would hold the decoded arrays in
        # memory to stay below that. Behind a barrier, these numbers are one operand.
        fields = jnp.unstack(lax.optimization_barrier(scale), axis=-1)
        return cls._make(
            jnp.expand_dims(x, tuple(range(x.ndim, like.ndim))) if x.ndim else x for x in fields
        )


class _Grid(NamedTuple):
    """The width of each zone in octaves, and the exponent of the starting grid."""

    upper_tail: int
    fine: int
    medium: int
    coarse: int
    lower_tail: int
    starting_exponent: int

    @property
    def octaves_down(self) -> list[int]:
        """How many octaves below the exponent each of the lower four zones ends."""
        return list(itertools.accumulate([self.fine, self.medium, self.coarse, self.lower_tail]))

    @property
    def codes_down(self) -> list[int]:
        """How many codes below the exponent each of the lower four zones ends."""
        sizes = [8 * self.fine, 4 * self.medium, 2 * self.coarse, self.lower_tail]
        return list(itertools.accumulate(sizes))

    @property
    def exponent_code(self) -> int:
        """The code of `2 ** exponent`."""
        return FIRST_CODE + self.codes_down[-1]

    def anchor(self, exponent: Int32[Array, "..."]) -> tuple[Array, Array]:
        """Returns the exponent to measure from, and the base-2 logarithm of the stretch."""
        starting = exponent == 0
        stretch = jnp.where(starting, np.int32(STRETCH), np.int32(0))
        return jnp.where(starting, self.starting_exponent, exponent), stretch

    def origin(self, exponent: Int32[Array, "..."]) -> tuple[Array, Array]:
        """Returns what `_magnitude_bits` measures from, and the logarithm of the stretch."""
        exponent, stretch = self.anchor(exponent)
        return 8 * exponent - (self.exponent_code << stretch), stretch


_SIGNED = _Grid(
    upper_tail=16, fine=6, medium=9, coarse=6, lower_tail=12, starting_exponent=127 + 22
)
_UNSIGNED = _Grid(
    upper_tail=36, fine=9, medium=26, coarse=8, lower_tail=24, starting_exponent=127 + 48
)


@jax.jit
def scales_of(
    header: UInt32[Array, "*shape"], signed: Bool[ArrayLike, "..."]
) -> Int32[Array, "*shape 7"]:
    fields = HeaderFields.of(header)
    signed = jnp.broadcast_to(signed, header.shape)
    pairs = zip(_scale_on(_SIGNED, fields), _scale_on(_UNSIGNED, fields), strict=True)
    return jnp.stack([jnp.where(signed, *pair) for pair in pairs], -1)


def _scale_on(grid: _Grid, header: HeaderFields) -> _Scale:
    exponent, stretch = grid.anchor(header.next_exponent)
    lowest = -grid.octaves_down[-1] << stretch
    return _Scale(
        *grid.origin(header.exponent),
        *_allowed_bits(header, grid),
        next_power=exponent * _OCTAVE,
        next_stretch=stretch,
        next_zero=(lowest - 127 - 32) * _OCTAVE,  # less a float32's bias, and 32 bits of noise
    )


def is_byte_array(leaf: object) -> bool:
    return dtype_of(leaf) in (INT8, UINT8)


@functools.partial(jax.jit, static_argnames=("signed", "is_numerator"))
def encode(
    x: Float[Array, "*shape"],
    scale: Scale,
    stream: Stream | None,
    signed: bool,
    is_numerator: bool,
) -> Codes:
    """Rounds `x` onto the scale's next grid.

    Rounding is stochastic, or to the nearest code if there is no stream. A negative value in an
    array that should have none becomes NaN, so that the mistake shows.
    """
    grid = _SIGNED if signed else _UNSIGNED
    value = refusing_derivatives(to_float32(unmarked(x)), DriftError, _NO_DERIVATIVE)
    bits = _float32_bits(value, hide_constants=stream is None)
    magnitude = bits & _MAGNITUDE
    *_, power, stretch, zero = _Scale.of(scale, value)

    # Within an octave a float's bits are linear in its value, so this rounding has no bias.
    fine, medium, coarse, lowest = (-octaves * _OCTAVE for octaves in grid.octaves_down)
    unstretched = magnitude - power
    distance = jnp.clip(unstretched >> stretch, lowest, grid.upper_tail * _OCTAVE)
    # Each term doubles the number of codes per octave, from the exponent down to a zone's end.
    finer = sum(2**i * jnp.maximum(distance, end) for i, end in enumerate([coarse, medium, fine]))
    level = distance + jnp.minimum(finer, 0)
    noise = np.uint32(1 << 31) if stream is None else random_bits(value, stream)
    code = (level + (noise >> 9).astype(jnp.int32) + grid.exponent_code * _OCTAVE) >> 23

    # A CPU flushes subnormal numbers, and a GPU keeps them. Taking them for zero makes both alike.
    is_zero = magnitude < _OCTAVE
    if is_numerator:
        # Is it less than a random fraction of the lowest code? This divides on the bits.
        fraction = lax.bitcast_convert_type(jnp.asarray(noise, jnp.float32), jnp.int32)
        is_zero |= unstretched < fraction + zero
    # As unsigned numbers, the bits of a NaN and of a negative value lie above those of infinity.
    order = (magnitude if signed else bits).astype(jnp.uint32)
    special = _NAN_CODE + (order == _INFINITY).astype(jnp.int32)
    code = jnp.where(order < _INFINITY, code, special)
    code = jnp.where(is_zero, 0, code)
    codes = jnp.where(bits < 0, -code, code).astype(INT8) if signed else code.astype(UINT8)
    return marked_like(codes, x)


@functools.partial(jax.jit, static_argnames=("signed", "is_numerator", "ensemble_axes", "axes"))
def encode_afresh(
    x: Float[Array, "*shape"],
    stream: Stream | None,
    signed: bool,
    is_numerator: bool,
    ensemble_axes: int,
    axes: ShardAxes,
) -> Coded:
    """Encodes an array that has no previous step, with an exponent that is fitted to it."""
    value = lax.stop_gradient(to_float32(unmarked(x)))
    magnitude = _float32_bits(value, hide_constants=True) & _MAGNITUDE
    element_axes = tuple(range(ensemble_axes, x.ndim))
    finite = jnp.where(magnitude < _INFINITY, magnitude >> 16, 0)
    top = max_over_shards(finite.max(element_axes, initial=0), axes)
    exponent = jnp.where(top < BF16_OCTAVE, 0, exponent_above(top))
    header = HeaderFields(exponent, exponent, 0, jnp.zeros_like(top))
    scale = jnp.stack(_scale_on(_SIGNED if signed else _UNSIGNED, header), -1)
    codes = encode(x, scale, stream, signed, is_numerator)

    code = max_over_shards(largest_code(codes, ensemble_axes), axes)
    smallest = abs(unmarked(codes)).min(element_axes, initial=jnp.iinfo(codes.dtype).max)
    is_uniform = (-max_over_shards(-smallest.astype(jnp.int32), axes) == code).astype(jnp.int32)
    largest = largest_value(code, exponent, signed)
    packed = header._replace(is_uniform=is_uniform, largest=largest).packed()
    return Coded(codes, packed, scales_of(packed, signed))


@jax.jit
def decode(coded: Coded) -> BFloat16[Array, "*shape"]:
    """Returns the stored values. bfloat16 holds every point of the grid exactly."""
    codes = unmarked(coded.codes)
    code = codes.astype(jnp.int32)
    size = abs(code)
    grid = _SIGNED if codes.dtype == INT8 else _UNSIGNED
    origin, stretch, least, most, *_ = _Scale.of(coded.scale, codes)

    bits = _magnitude_bits(size, origin, stretch, grid)
    agrees = bits <= most
    if grid is _UNSIGNED:  # Only these start from a constant other than zero, as in Adagrad.
        agrees &= bits >= least
    bits = jnp.where(agrees, bits, _BF16_NAN)
    # Without its sign, -64 times the code is the bits of zero, NaN or infinity.
    bits = jnp.where(size < FIRST_CODE, -64 * size, bits) & 0x7FFF
    signed = (bits | (code & -0x8000)).astype(jnp.int16)
    return marked_like(lax.bitcast_convert_type(signed, jnp.bfloat16), coded.codes)


@jax.jit
def contradicts_header(coded: Coded) -> Bool[Array, ""]:
    codes = unmarked(coded.codes)
    return jnp.any(jnp.isnan(decode(coded._replace(codes=codes))) & (abs(codes) != _NAN_CODE))


def largest_value(
    code: Int32[Array, "..."], exponent: Int32[Array, "..."], signed: bool | Bool[Array, "..."]
) -> Int32[Array, "..."]:
    """Returns the bfloat16 bits of an array's largest code, or 0 if that is not a finite number."""
    if_signed = _magnitude_bits(code, *_SIGNED.origin(exponent), _SIGNED)
    if_unsigned = _magnitude_bits(code, *_UNSIGNED.origin(exponent), _UNSIGNED)
    return jnp.where(code < FIRST_CODE, 0, jnp.where(signed, if_signed, if_unsigned))


def exponent_above(bfloat16_bits: Int32[Array, "..."]) -> Int32[Array, "..."]:
    return bfloat16_bits // BF16_OCTAVE + 1


def max_over_shards(x: Array, axes: ShardAxes) -> Array:
    """In `shard_map`, the shards of one array have to agree on its exponent."""
    return lax.pmax(x, axes) if axes else x


def _allowed_bits(header: HeaderFields, grid: _Grid) -> tuple[Array, Array]:
    """Returns the range of magnitudes that agree with a header, as bits of a bfloat16.

    It has room for one more code at each end. XLA may compute the codes twice, once to store them
    and once to find their maximum, and the two can differ where a value is about to round up.
    """
    origin, stretch = grid.origin(header.exponent)
    # An array whose codes are all equal has a fitted exponent, so they lie in the fine zone.
    one_code = jnp.where(header.is_uniform, BF16_OCTAVE // 8, BF16_OCTAVE << stretch)
    lowest = _magnitude_bits(jnp.full_like(stretch, FIRST_CODE), origin, stretch, grid)
    least = (header.largest - one_code) * header.is_uniform
    most = jnp.clip(header.largest + one_code, lowest, _BF16_LARGEST)
    return least, most


def _magnitude_bits(
    code: Int[Array, "*shape"], origin: Int[Array, "..."], stretch: Int[Array, "..."], grid: _Grid
) -> Int[Array, "*shape"]:
    """Returns the bits of the bfloat16 value that each code from `FIRST_CODE` up stands for."""
    top = grid.exponent_code
    # Each term halves the distance between codes, from the exponent down to a zone's end.
    finer = sum(2**i * jnp.maximum(code, top - grid.codes_down[i]) for i in range(3))
    position = 8 * code - jnp.minimum(finer, 7 * top)  # in eighths of an octave
    eighths = jnp.clip(origin + (position << stretch), 8, _BF16_LARGEST // 16)
    return eighths * (BF16_OCTAVE // 8)


def _float32_bits(x: Float32[Array, "*shape"], *, hide_constants: bool) -> Int32[Array, "*shape"]:
    """Returns the bits of `x`.

    In `init`, `x` is usually a constant, and XLA would encode it element by element while it
    compiles, which is very slow. `hide_constants` prevents that.
    """
    bits = lax.bitcast_convert_type(x, jnp.int32)
    return bits + lax.optimization_barrier(jnp.zeros((), jnp.int32)) if hide_constants else bits
