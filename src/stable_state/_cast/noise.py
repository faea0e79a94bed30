"""The noise of stochastic rounding. A resumed run depends on its exact bits.

It is a hash of each element's index, which is many times cheaper than `jax.random` and needs
no communication, however the array is sharded.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float32, UInt32

from .._core.types import Kind, kind_of, type_of

Key = ArrayLike  # a typed or raw key, or an integer seed
Noise = UInt32[Array, "3"]  # two words of seed, and the step
Stream = UInt32[Array, "2"]  # the noise of one leaf on one step

_u32 = np.uint32
_GOLDEN = _u32(0x9E3779B1)
_RAW_KEYS = {(2,): "threefry2x32", (4,): "rbg"}


def check_key(key: object) -> None:
    if isinstance(key, jax.Array | np.ndarray | np.generic):
        typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        single = key.ndim == 0 and (typed or kind_of(key.dtype) == Kind.INT)
        if single or (key.shape in _RAW_KEYS and key.dtype == jnp.uint32):
            return
    elif isinstance(key, int) and not isinstance(key, bool):
        return
    raise TypeError(f"key must be one JAX random key or an integer seed, not {key!r}")


def start_noise(key: Key) -> Noise:
    if (shape := np.shape(key)) in _RAW_KEYS:
        key = jax.random.wrap_key_data(jnp.asarray(key), impl=_RAW_KEYS[shape])
    elif isinstance(key, int) or kind_of(type_of(key).dtype) == Kind.INT:
        key = jax.random.key(key)
    return jnp.append(jax.random.bits(key, (2,), jnp.uint32), _u32(0))


def next_noise(noise: Noise) -> Noise:
    return noise + np.array([0, 0, 1], _u32)


def streams(noise: Noise, numbers: Sequence[int]) -> list[Stream]:
    """An independent stream for each number.

    A number goes in as a constant array. XLA would build a scalar, or an index, into each
    leaf's kernel, and then have to compile every one of them apart.
    """
    if not numbers:
        return []
    step = _this_step(noise)
    return [step + np.array([number * int(_GOLDEN) % 2**32, 0], _u32) for number in numbers]


@jax.jit
def _this_step(noise: Noise) -> Stream:
    return jnp.stack([_mix(noise[0] ^ _mix(noise[2])), noise[1] ^ noise[2]])


def random_bits(x: Float32[Array, "*shape"], stream: Stream) -> UInt32[Array, "*shape"]:
    """16 random bits for each element of `x`."""
    offset = _mix(stream[0])
    counter = _indices(x.shape) + offset
    if type_of(x).varying:
        # In `shard_map` indices are local. The value tells shards apart, and, unlike the
        # device's index, keeps equal replicas equal.
        counter ^= _mix(lax.bitcast_convert_type(x, jnp.uint32))
    return _mix(counter, _mix(offset ^ stream[1])) >> 16


def uniform(x: Float32[Array, "*shape"], stream: Stream) -> Float32[Array, "*shape"]:
    """A number from 0 up to 1 for each element of `x`."""
    return random_bits(x, stream).astype(jnp.int32).astype(jnp.float32) * 2.0**-16


def _indices(shape: tuple[int, ...]) -> UInt32[Array, "..."]:
    """Each element's row-major index, made without a reshape, which could gather."""
    index = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        stride = _GOLDEN if isinstance(size, int) and size >> 32 else jnp.asarray(size, _u32)
        index = index * stride + lax.broadcasted_iota(jnp.uint32, shape, axis)
    return index


def _mix(x: UInt32[Array, "..."], salt: ArrayLike = _GOLDEN) -> UInt32[Array, "..."]:
    """MurmurHash3's finalizer. The salt keeps two streams from being shifts of each other."""
    x = (x ^ (x >> 16)) * _u32(0x85EBCA6B)
    x = (x ^ (x >> 13) ^ salt) * _u32(0xC2B2AE35)
    return x ^ (x >> 16)
