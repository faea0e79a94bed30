"""The noise of stochastic rounding. A resumed run depends on its exact bits.

It is a hash of each element's index, which is many times cheaper than `jax.random` and needs
no communication, however the array is sharded.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Float32, UInt32

from .._core.types import BFLOAT16, DType, Kind, kind_of, type_of
from .leaves import convert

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
