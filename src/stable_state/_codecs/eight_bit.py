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

Code 0 is zero, and no other value is rounded to it, since that value may be a divisor. Codes 1 and
2 are NaN and infinity. They are the smallest so that the largest code is always a finite value.
Signed arrays are int8, and the others are uint8.

An array of zeros has no exponent to go by, so its next values are stored on the starting grid.
That is the same grid stretched over four times as many octaves, which covers nearly all of float32.
It is used for that one step, which therefore has more rounding noise.

Beside the codes, each array has a 32-bit header. Saved checkpoints depend on all of this.

    bits 0-7     the exponent of the stored codes, biased as in float32; 0 for the starting grid
    bits 8-15    the exponent that the next step will use
    bits 16-31   the largest finite magnitude that is stored, as the bits of a bfloat16
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, BFloat16, Bool, Float, Float32, Int, Int32, Integer, UInt32

from .._cast.rounding import (
    Stream,
    axes_that_may_vary,
    marked_like,
    random_bits,
    to_float32,
    unmarked,
)
from .._compat import Axes
from .._core.types import INT8, UINT8, dtype_of, type_of
from .._report.errors import warn_precision

Codes = Integer[Array, "*shape"]
Header = UInt32[Array, "*ensemble"]  # a scalar, unless the state was made under `vmap`

_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000
_OCTAVE = 1 << 23  # in the bits of a float32
_BF16_OCTAVE, _BF16_LARGEST, _BF16_INFINITY, _BF16_NAN = 1 << 7, 0x7F7F, 0x7F80, 0x7FC0
_NAN_CODE, _INFINITY_CODE, _FIRST_CODE = 1, 2, 3
_STRETCH = 2  # The starting grid is 2**2 times as wide as the others.


class Coded(NamedTuple):
    """An array of codes, paired with its header for the length of one call."""

    codes: Codes
    header: Header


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
        return _FIRST_CODE + self.codes_down[-1]

    def anchor(self, exponent: Int32[Array, "..."]) -> tuple[Array, Array]:
        """Returns the exponent to measure from, and the base-2 logarithm of the stretch."""
        starting = exponent == 0
        stretch = jnp.where(starting, np.int32(_STRETCH), np.int32(0))
        return jnp.where(starting, self.starting_exponent, exponent), stretch


_SIGNED = _Grid(
    upper_tail=16, fine=6, medium=9, coarse=6, lower_tail=12, starting_exponent=127 + 22
)
_UNSIGNED = _Grid(
    upper_tail=36, fine=9, medium=26, coarse=8, lower_tail=24, starting_exponent=127 + 48
)


def is_byte_array(leaf: object) -> bool:
    return dtype_of(leaf) in (INT8, UINT8)


@functools.partial(jax.jit, static_argnames="signed")
def encode(x: Float[Array, "*shape"], header: Header, stream: Stream | None, signed: bool) -> Codes:
    """Rounds `x` onto the grid of the header's next exponent.

    Rounding is stochastic, or to the nearest code if there is no stream. A negative value in an
    array that should have none becomes NaN, so that the mistake shows.
    """
    grid = _SIGNED if signed else _UNSIGNED
    value = warn_if_differentiated(to_float32(unmarked(x)))
    bits = float32_bits(value, hide_constants=stream is None)
    magnitude = bits & _MAGNITUDE
    exponent, stretch = grid.anchor(_per_element((header >> 8) & 255, value))

    # Within an octave a float's bits are linear in its value, so this rounding has no bias.
    fine, medium, coarse, lowest = (-octaves * _OCTAVE for octaves in grid.octaves_down)
    distance = (magnitude - exponent * _OCTAVE) >> stretch
    distance = jnp.clip(distance, lowest, grid.upper_tail * _OCTAVE)
    # Each term doubles the number of codes per octave, from the exponent down to a zone's end.
    below = jnp.minimum(distance, 0)
    level = (
        distance
        + jnp.maximum(below, coarse)
        + 2 * jnp.maximum(below, medium)
        + 4 * jnp.maximum(below, fine)
    )
    noise = 1 << 15 if stream is None else random_bits(value, stream).astype(jnp.int32)
    code = ((level + (noise << 7)) >> 23) + grid.exponent_code

    code = jnp.where(magnitude == _INFINITY, _INFINITY_CODE, code)
    invalid = magnitude > _INFINITY if signed else (magnitude > _INFINITY) | (bits < 0)
    code = jnp.where(magnitude == 0, 0, jnp.where(invalid, _NAN_CODE, code))
    codes = jnp.where(bits < 0, -code, code).astype(INT8) if signed else code.astype(UINT8)
    return marked_like(codes, x)


@jax.jit
def decode(coded: Coded) -> BFloat16[Array, "*shape"]:
    """Returns the stored values. bfloat16 holds every point of the grid exactly."""
    codes = unmarked(coded.codes)
    grid, code = _grid_of(codes), codes.astype(jnp.int16)
    bits = _magnitude_bits(abs(code), _per_element(coded.header & 255, codes), grid)
    if grid is _SIGNED:
        bits |= code & np.int16(-0x8000)
    return marked_like(lax.bitcast_convert_type(bits, jnp.bfloat16), coded.codes)


@functools.partial(jax.jit, static_argnames="ensemble_axes")
def header_for(x: Float[Array, "*shape"], ensemble_axes: int) -> Header:
    """Returns a header whose next exponent fits `x`, for an array that has no previous step."""
    value = lax.stop_gradient(to_float32(unmarked(x)))
    magnitude = float32_bits(value, hide_constants=True) & _MAGNITUDE
    finite = jnp.where(magnitude < _INFINITY, magnitude >> 16, 0)
    largest = _max_over_shards(finite.max(tuple(range(ensemble_axes, x.ndim)), initial=0))
    exponent = jnp.where(largest == 0, 0, _exponent_above(largest))
    return _pack(exponent, exponent, largest)


def next_headers(arrays: Sequence[Coded]) -> UInt32[Array, "*ensemble arrays"]:
    """Returns the headers of freshly encoded arrays, given the headers they were encoded with.

    All headers are computed as one vector. Otherwise each array would add its own scalar kernels
    and, in `shard_map`, its own collective.
    """
    largest = [_largest_code(codes, jnp.ndim(header)) for codes, header in arrays]
    signed = np.array([_grid_of(codes) is _SIGNED for codes, _ in arrays])
    headers = jnp.stack([header for _, header in arrays], -1)
    return _advance(headers, jnp.stack(largest, -1), signed)


def split_headers(vector: UInt32[Array, "*ensemble arrays"]) -> list[Header]:
    """Returns the entries along the last axis.

    Each index is hidden from the compiler in a constant array. XLA's CPU backend would build a
    plain index into that leaf's kernels, and compile them separately for every leaf.
    """
    zero = lax.optimization_barrier(jnp.zeros(2, jnp.uint32))
    return [_entry(vector, zero, np.array([i, i + 1], np.uint32)) for i in range(vector.shape[-1])]


@jax.jit
def _entry(vector: Array, zero: UInt32[Array, "2"], index: UInt32[Array, "2"]) -> Header:
    return lax.dynamic_index_in_dim(vector, (zero + index)[0], vector.ndim - 1, keepdims=False)


@jax.jit
def _advance(
    headers: UInt32[Array, "*ensemble arrays"],
    largest_code: Int32[Array, "*ensemble arrays"],
    signed: Bool[Array, " arrays"],
) -> UInt32[Array, "*ensemble arrays"]:
    exponent, previous = ((headers >> 8) & 255).astype(jnp.int32), (headers >> 16).astype(jnp.int32)
    largest_code = jnp.where(largest_code < _FIRST_CODE, 0, largest_code)
    largest = jnp.where(
        signed,
        _magnitude_bits(largest_code, exponent, _SIGNED),
        _magnitude_bits(largest_code, exponent, _UNSIGNED),
    )
    largest, largest_code = _max_over_shards(
        jnp.stack([largest, largest_code]), except_over=type_of(headers).varying
    )
    # The exponent moves only when the largest value has risen. While a parameter gets no
    # gradient its momentum decays, and an exponent that followed it down would clip the next one.
    following = jnp.where(largest > previous, _exponent_above(largest), exponent)
    # An array that has decayed to the lowest code starts afresh. Moving to the starting grid may
    # round it up by as much as four octaves, which must not count as a rise.
    idle = largest_code <= _FIRST_CODE
    largest = jnp.where(idle, largest + (_BF16_OCTAVE << _STRETCH), largest)
    return _pack(exponent, jnp.where(idle, 0, following), largest)


@functools.partial(jax.jit, static_argnames="ensemble_axes")
def _largest_code(codes: Codes, ensemble_axes: int) -> Int32[Array, "*ensemble"]:
    # Without the barrier, XLA's GPU backend fuses the reduction into the update, which can then no
    # longer work in place. With an `abs` before the reduction, the CPU encodes everything twice.
    codes, axes = lax.optimization_barrier(unmarked(codes)), tuple(range(ensemble_axes, codes.ndim))
    largest = codes.max(axes, initial=0).astype(jnp.int32)
    if _grid_of(codes) is _UNSIGNED:
        return largest
    return jnp.maximum(largest, -codes.min(axes, initial=0).astype(jnp.int32))


def _magnitude_bits(
    code: Int[Array, "*shape"], exponent: Int32[Array, "..."], grid: _Grid
) -> Int[Array, "*shape"]:
    """Returns the bits of the bfloat16 value that each non-negative code stands for.

    Nothing here overflows 16 bits, in which a CPU decodes twice as many elements at once.
    """
    exponent, stretch = (x.astype(code.dtype) for x in grid.anchor(exponent))
    level = code - grid.exponent_code
    below = jnp.minimum(level, 0)
    fine, medium, coarse = (jnp.maximum(below, -codes) for codes in grid.codes_down[:3])
    eighths_of_an_octave = 8 * level - 4 * coarse - 2 * medium - fine
    # bfloat16 has 16 values in each eighth of an octave.
    eighths = jnp.clip(8 * exponent + (eighths_of_an_octave << stretch), 8, _BF16_LARGEST // 16)
    special = jnp.where(code == _INFINITY_CODE, _BF16_INFINITY, _BF16_NAN)
    return jnp.where(code == 0, 0, jnp.where(code < _FIRST_CODE, special, eighths * 16))


def _max_over_shards(x: Array, except_over: Axes = frozenset()) -> Array:
    """In `shard_map`, the shards of one array have to agree on its exponent."""
    axes = tuple(axis for axis in axes_that_may_vary(x) if axis not in except_over)
    return lax.pmax(x, axes) if axes else x


def _exponent_above(bfloat16_bits: Int32[Array, "..."]) -> Int32[Array, "..."]:
    return bfloat16_bits // _BF16_OCTAVE + 1


def _pack(exponent: Array, next_exponent: Array, largest: Array) -> Header:
    return (exponent | (next_exponent << 8) | (largest << 16)).astype(jnp.uint32)


def _per_element(field: Header, like: Array) -> Int32[Array, "..."]:
    """Shapes a field of the header so that it broadcasts against the array."""
    return jnp.expand_dims(field.astype(jnp.int32), tuple(range(field.ndim, like.ndim)))


def _grid_of(codes: Codes) -> _Grid:
    return _SIGNED if codes.dtype == INT8 else _UNSIGNED


def float32_bits(x: Float32[Array, "*shape"], *, hide_constants: bool) -> Int32[Array, "*shape"]:
    """Returns the bits of `x`.

    In `init`, `x` is usually a constant, and XLA would encode it element by element while it
    compiles, which is very slow. `hide_constants` prevents that.
    """
    bits = lax.bitcast_convert_type(x, jnp.int32)
    return bits + lax.optimization_barrier(jnp.zeros((), jnp.int32)) if hide_constants else bits


@jax.custom_jvp
def warn_if_differentiated(x: Array) -> Array:
    """Returns `x`, which is about to become integers and so to lose its derivative."""
    return x


@warn_if_differentiated.defjvp
def _warn_of_lost_gradient(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    warn_precision(
        'no gradient passes through "8bit" or int8 optimizer state, so a derivative across steps '
        "misses that path. Use state_dtype=jnp.bfloat16 or jnp.float32 to differentiate through "
        "training."
    )
    return primals[0], tangents[0]
