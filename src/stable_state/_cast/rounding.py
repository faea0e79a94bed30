"""Stochastic rounding to bfloat16.

The noise is a hash of each element's index, which is many times cheaper than
`jax.random` and needs no communication, however the array is sharded.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, BFloat16, Float, UInt32

from .._core.types import Kind, dtype_of, kind_of, type_of

Noise = UInt32[Array, "3"]  # two words of seed, and the step

_u32 = np.uint32
_MAGNITUDE, _INFINITY, _QUIET = _u32(0x7FFFFFFF), _u32(0x7F800000), _u32(0x00400000)
_LARGEST_BF16 = _u32(0x7F7F0000)
_GOLDEN = _u32(0x9E3779B1)


def start_noise(key: Any) -> Noise:
    if np.ndim(key) == 0 and (isinstance(key, int) or kind_of(dtype_of(key)) == Kind.INT):
        key = jax.random.key(key)
    return jnp.append(jax.random.bits(key, (2,), jnp.uint32), _u32(0))


def next_noise(noise: Noise) -> Noise:
    return noise + np.array([0, 0, 1], _u32)


@jax.jit
def round_stochastically(
    x: Float[Array, "*shape"], noise: Noise, leaf: UInt32[Array, ""]
) -> BFloat16[Array, "*shape"]:
    """Rounds up or down, with the odds that make the mean exact. `leaf` picks the stream."""
    if x.dtype != jnp.float32:
        largest = float(jnp.finfo(jnp.float32).max)
        if x.dtype == jnp.float64:
            excess = jnp.where(jnp.isfinite(x) & (abs(x) > largest), x, 0)
            x = jnp.where(excess == 0, x, jnp.sign(excess) * largest)
        x = x.astype(jnp.float32)
    stream = _mix(noise[0] ^ _mix(noise[2])) + leaf * _GOLDEN
    for axis in sorted(type_of(x).varying, key=str):  # in `shard_map`, indices are local
        stream = _mix(stream) + lax.axis_index(axis).astype(jnp.uint32)
    offset = _mix(stream)
    return _round(x, _mix(_indices(x.shape) + offset, _mix(offset ^ noise[1] ^ noise[2])) >> 16)


@jax.custom_jvp
def _round(x: Float[Array, "*shape"], noise: UInt32[Array, "*shape"]) -> BFloat16[Array, "*shape"]:
    """Adds 16 random bits below the last bf16 digit, then truncates."""
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    magnitude = bits & _MAGNITUDE
    # No noise where it could carry into infinity; a NaN keeps a bit that survives truncation.
    special = jnp.where(magnitude > _INFINITY, bits | _QUIET, bits)
    bits = jnp.where(magnitude < _LARGEST_BF16, bits + noise, special)
    return lax.bitcast_convert_type((bits >> 16).astype(jnp.uint16), jnp.bfloat16)


@_round.defjvp
def _straight_through(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _round(*primals), tangents[0].astype(jnp.bfloat16)


def _indices(shape: tuple[int, ...]) -> UInt32[Array, "..."]:
    """Each element's row-major index, made without a reshape, which could gather."""
    index = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        index = index * jnp.asarray(size, _u32) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    return index


def _mix(x: UInt32[Array, "..."], salt: Any = _GOLDEN) -> UInt32[Array, "..."]:
    """MurmurHash3's finalizer. The salt keeps two streams from being shifts of each other."""
    x = (x ^ (x >> 16)) * _u32(0x85EBCA6B)
    x = (x ^ (x >> 13) ^ salt) * _u32(0xC2B2AE35)
    return x ^ (x >> 16)
