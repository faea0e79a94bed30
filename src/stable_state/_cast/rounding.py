"""Rounding float32 onto the values of a narrower float.

XLA may drop a cast to a narrow float that is followed by a cast back, so all of this is done
on the bits, or with powers of two.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32

from .._core.types import BFLOAT16, DType, type_of
from .convert import convert
from .noise import Stream, random_bits, uniform

_u32 = np.uint32
_MAGNITUDE, _INFINITY, _QUIET = _u32(0x7FFFFFFF), _u32(0x7F800000), _u32(0x00400000)
_LARGEST_BF16, _UPPER_HALF = _u32(0x7F7F0000), _u32(0xFFFF0000)

Floats = Float32[Array, "*shape"]


@functools.partial(jax.jit, static_argnums=2)
def round_stochastically(
    x: Float[Array, "*shape"], stream: Stream, dtype: DType
) -> Float[Array, "*shape"]:
    """Rounds up or down, with the odds that make the mean exact. Gradients pass straight on."""
    rounded = _round(to_float32(unmarked(x)), stream, dtype)
    return marked_like(rounded, x)


def stochastic(x: Floats, stream: Stream, dtype: DType) -> Floats:
    """A neighbour of `x` among the values of `dtype`, still in float32."""
    if dtype == BFLOAT16:
        return lax.bitcast_convert_type(_noisy_bits(x, stream) & _UPPER_HALF, jnp.float32)
    gap = spacing(x, dtype)
    below = jnp.floor(abs(x) / gap)
    up = uniform(x, stream) < abs(x) / gap - below
    chosen = jnp.copysign(jnp.where(up, below + 1, below) * gap, x)
    return jnp.where(abs(x) < float(jnp.finfo(dtype).max), chosen, x)


def nearest(x: Floats, dtype: DType) -> Floats:
    """The value of `dtype` that a cast would give, still in float32."""
    if dtype == BFLOAT16:
        return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    gap = spacing(x, dtype)  # `reduce_precision` would flush float16's subnormals
    return jnp.round(x / gap) * gap


def spacing(x: Floats, dtype: DType) -> Floats:
    """The gap between the values of `dtype` at `x`. It and its small shares are normal floats."""
    info = jnp.finfo(dtype)
    power = lax.bitcast_convert_type(
        lax.bitcast_convert_type(x, jnp.uint32) & _INFINITY, jnp.float32
    )
    return jnp.clip(power, 2.0 ** max(info.minexp, -100), 2.0**127) * 2.0**-info.nmant


def to_float32(x: Float[Array, "*shape"]) -> Floats:
    """A finite float64 stays finite."""
    if x.dtype == jnp.float64:
        largest = float(jnp.finfo(jnp.float32).max)
        excess = jnp.where(jnp.isfinite(x) & (abs(x) > largest), x, 0)
        x = jnp.where(excess == 0, x, jnp.sign(excess) * largest)
    return x.astype(jnp.float32)


def unmarked(x: Array) -> Array:
    """`x` with no explicit axis marked as reduced: JAX cannot work on the bits of such a value."""
    own = type_of(x)
    return convert(x, own, dataclasses.replace(own, reduced=frozenset())) if own.reduced else x


def marked_like(x: Array, like: Array) -> Array:
    own, reduced = type_of(x), type_of(like).reduced
    return convert(x, own, dataclasses.replace(own, reduced=reduced)) if reduced else x


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _round(x: Floats, stream: Stream, dtype: DType) -> Float[Array, "*shape"]:
    if dtype == BFLOAT16:
        return lax.bitcast_convert_type((_noisy_bits(x, stream) >> 16).astype(jnp.uint16), dtype)
    return stochastic(x, stream, dtype).astype(dtype)


@_round.defjvp
def _straight_through(
    dtype: DType, primals: tuple[Floats, Stream], tangents: tuple[Floats, Stream]
) -> tuple[Array, Array]:
    return _round(*primals, dtype), tangents[0].astype(dtype)


def _noisy_bits(x: Floats, stream: Stream) -> Array:
    """Adds 16 random bits below the last bfloat16 digit, for the caller to truncate."""
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    magnitude = bits & _MAGNITUDE
    # No noise where it could carry into infinity; a NaN keeps a bit that survives truncation.
    special = jnp.where(magnitude > _INFINITY, bits | _QUIET, bits)
    return jnp.where(magnitude < _LARGEST_BF16, bits + random_bits(x, stream), special)
