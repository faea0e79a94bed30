"""Stochastic rounding, and the noise that drives it. A resumed run depends on its exact bits.

The noise is a hash of each element's index. That is many times cheaper than `jax.random`, and needs
no communication, however the array is sharded.

Rounding is done on the bits, because under `jit` XLA removes a cast to bfloat16 that is followed by
a cast back (https://github.com/jax-ml/jax/issues/6283).

For example, 1 + 2**-9 lies a quarter of the way from the bfloat16 value 1 to the next one. Adding
16 random bits below bfloat16's last bit carries into that bit a quarter of the time.
"""

import collections
import dataclasses
import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Float32, PyTree, UInt32

from ..._core.casting.leaves import convert
from ..._core.compat import Axes, to_memory_space
from ..._core.pytrees.types import (
    BFLOAT16,
    DType,
    Kind,
    Leaf,
    is_concrete,
    is_inexact,
    kind_of,
    type_of,
)
from .small_arrays import unstack

Key = ArrayLike  # a typed or raw random key, or an integer seed
Noise = UInt32[Array, "3"]  # two words of seed, and the step count
Stream = UInt32[Array, "2"]  # the offset and the salt of one leaf's hash on one step
Floats = Float32[Array, "*shape"]

_u32 = np.uint32
_GOLDEN = _u32(0x9E3779B1)
_MAGNITUDE = _u32(0x7FFFFFFF)
_INFINITY = _u32(0x7F800000)
_QUIET = _u32(0x00400000)
_LARGEST_BF16 = _u32(0x7F7F0000)
_UPPER_HALF = _u32(0xFFFF0000)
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
    shape = np.shape(key)
    if shape in _RAW_KEYS:
        key = jax.random.wrap_key_data(jnp.asarray(key), impl=_RAW_KEYS[shape])
    elif isinstance(key, int) or kind_of(type_of(key).dtype) == Kind.INT:
        key = jax.random.key(key)
    return jnp.append(jax.random.bits(key, (2,), jnp.uint32), _u32(0))


def noise_from(params: PyTree) -> Noise:
    """Returns noise whose seed depends on the values of the float arrays in `params`.

    With a fixed seed, a program that calls `init` in every round would round each weight the same
    way in every round, and the errors would add up. This seed is still reproducible. It is a sum
    of integers, because a sum of floats would depend on how the arrays are sharded. A sample of the
    arrays would compile faster, but those might be the ones that a program never trains.

    In `shard_map` nothing is communicated, since each device may have a run of its own. If some
    arrays are replicated, only those count, because their replicas need the same noise.
    """
    arrays = [x for x in jax.tree.leaves(params) if isinstance(x, jax.Array | np.ndarray)]
    floats = [x for x in arrays if is_inexact(x)]
    common = common_varying_axes(floats)
    by_devices = collections.defaultdict(list)
    for leaf in floats:
        if type_of(leaf).varying == common:
            by_devices[_devices_of(leaf)].append(leaf)
    checksums = [_checksum(arrays) for arrays in by_devices.values()]
    if len(checksums) > 1 and all(is_concrete(checksum) for checksum in checksums):
        checksums = jax.device_get(checksums)  # They are on different devices.
    seed = jnp.sum(jnp.asarray(checksums, jnp.uint32), dtype=jnp.uint32)
    # `jax.random` is avoided, as it fails under a `vmap` over an explicitly sharded axis.
    return seed * np.array([1, _GOLDEN, 0], _u32)


def _devices_of(leaf: Leaf) -> Hashable:
    """Returns a value that is equal for arrays that one program can take together."""
    if not is_concrete(leaf) or not leaf.committed:
        return None
    return getattr(leaf.sharding, "mesh", None) or frozenset(leaf.devices())


@jax.jit
def _checksum(arrays: list[Array]) -> UInt32[Array, ""]:
    total = jnp.asarray(_GOLDEN)
    for x in arrays:
        if type_of(x).memory_space != "device":
            x = to_memory_space(x, "device")
        value = jnp.real(unmarked(lax.stop_gradient(x))).astype(jnp.float32)
        # Each sum starts from the last, or the CPU would hold the hashes of all arrays at once.
        bits = lax.bitcast_convert_type(value, jnp.uint32) + total
        if x.ndim:
            bits += lax.broadcasted_iota(jnp.uint32, x.shape, 0)
        # This hash is short, since every leaf adds it to the program. It only has to be nonlinear,
        # so that a weight that rose does not cancel one that fell.
        total += jnp.sum(bits * (bits >> 16), dtype=jnp.uint32)
    return mix(total)


def common_varying_axes(arrays: Sequence[Leaf]) -> Axes:
    """Returns the axes of `shard_map` over which all these arrays vary."""
    axes = [type_of(x).varying for x in arrays]
    return frozenset.intersection(*axes) if axes else frozenset()


def next_noise(noise: Noise) -> Noise:
    return noise + np.array([0, 0, 1], _u32)


def streams(noise: Noise, numbers: Sequence[int]) -> list[Stream]:
    """Returns a stream for each number. Streams with different numbers are independent.

    Each leaf needs its own. A weight that jumps to its neighbouring value always jumps downhill, so
    weights that shared their noise would jump together, and overshoot.

    All streams are computed as one array. Otherwise each would add its own scalar arithmetic to a
    leaf's kernel, which takes long to compile.
    """
    if not numbers:
        return []
    return unstack(_stacked_streams(noise, np.array(numbers, _u32)), axis=0)


@jax.jit
def _stacked_streams(noise: Noise, numbers: UInt32[Array, " leaves"]) -> UInt32[Array, "leaves 2"]:
    offsets = mix(mix(noise[0] ^ mix(noise[2])) + numbers * _GOLDEN)
    salts = mix(offsets ^ noise[1] ^ noise[2])
    return lax.optimization_barrier(jnp.stack([offsets, salts], -1))


def random_bits(x: Float32[Array, "*shape"], stream: Stream) -> UInt32[Array, "*shape"]:
    """Returns 32 random bits for each element of `x`. The upper ones are the most random."""
    offset, salt = jnp.unstack(lax.optimization_barrier(stream))
    counter = _indices(x.shape) + offset
    if type_of(x).varying:
        # In `shard_map` every shard has the same indices, so the value is hashed too. Unlike the
        # device's index, it keeps equal replicas equal. Its lower half is left out, so that
        # replicas whose gradients differ by a ULP still get the same noise.
        counter ^= mix(lax.bitcast_convert_type(x, jnp.uint32) & _UPPER_HALF)
    return _nearly_mixed(counter, salt)


def uniform(x: Float32[Array, "*shape"], stream: Stream) -> Float32[Array, "*shape"]:
    """Returns a random number in [0, 1) for each element of `x`."""
    return (random_bits(x, stream) >> 16).astype(jnp.int32).astype(jnp.float32) * 2.0**-16


def _indices(shape: tuple[int, ...]) -> UInt32[Array, "..."]:
    """Returns each element's row-major index. It avoids a reshape, which could gather shards.

    Each step computes `index * stride + position`, but with no product of the outer axes alone.
    XLA's GPU backend would keep such a product in memory, and merge the kernels of all the leaves
    that share it. Merged kernels compile separately, and hold several layers' gradients at once.
    """
    index = lax.broadcasted_iota(jnp.uint32, shape, 0) if shape else jnp.zeros((), jnp.uint32)
    for axis, size in list(enumerate(shape))[1:]:
        stride = jnp.asarray(_GOLDEN if isinstance(size, int) and size >> 32 else size, _u32)
        position = lax.broadcasted_iota(jnp.uint32, shape, axis)
        both = index + position
        index = both * (2 * stride - 1) - (both + position) * (stride - 1)
    return index


def mix(x: UInt32[Array, "..."], salt: ArrayLike = _GOLDEN) -> UInt32[Array, "..."]:
    """This is MurmurHash3's finalizer. The salt keeps streams from being shifts of each other."""
    x = _nearly_mixed(x, salt)
    return x ^ (x >> 16)


def _nearly_mixed(x: UInt32[Array, "..."], salt: ArrayLike) -> UInt32[Array, "..."]:
    x = (x ^ (x >> 16)) * _u32(0x85EBCA6B)
    return (x ^ (x >> 13) ^ salt) * _u32(0xC2B2AE35)


@functools.partial(jax.jit, static_argnums=2)
def round_stochastically(
    x: Float[Array, "*shape"], stream: Stream, dtype: DType
) -> Float[Array, "*shape"]:
    """Rounds up or down at random, so that the mean is exact.

    It is differentiated as if it were a plain cast.
    """
    rounded = _round(to_float32(unmarked(x)), stream, dtype)
    return marked_like(rounded, x)


def stochastic(x: Floats, stream: Stream, dtype: DType) -> Floats:
    """Rounds `x` stochastically to a value of `dtype`, but returns it as a float32."""
    if dtype == BFLOAT16:
        return lax.bitcast_convert_type(_noisy_bits(x, stream) & _UPPER_HALF, jnp.float32)
    spacing = ulp(x, dtype)
    below = jnp.floor(abs(x) / spacing)
    up = uniform(x, stream) < abs(x) / spacing - below
    chosen = jnp.copysign(jnp.where(up, below + 1, below) * spacing, x)
    # Beyond the largest finite value, the ordinary cast decides between that value and overflow.
    return jnp.where(abs(x) < float(jnp.finfo(dtype).max), chosen, x)


def nearest(x: Floats, dtype: DType) -> Floats:
    """Rounds `x` to the nearest value of `dtype`, but returns it as a float32."""
    if dtype == BFLOAT16:
        return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    spacing = ulp(x, dtype)  # `reduce_precision` would flush float16's subnormals to zero.
    return jnp.round(x / spacing) * spacing


def ulp(x: Floats, dtype: DType) -> Floats:
    """Returns the distance between neighbouring values of `dtype` at `x`.

    It has a lower limit, so that a small fraction of it is still a normal float32.
    """
    info = jnp.finfo(dtype)
    return jnp.clip(power_of_two(x), 2.0 ** max(info.minexp, -100), 2.0**127) * 2.0**-info.nmant


def power_of_two(x: Floats) -> Floats:
    """Returns the largest power of two that is at most `abs(x)`."""
    exponent = lax.bitcast_convert_type(x, jnp.uint32) & _INFINITY
    return lax.bitcast_convert_type(exponent, jnp.float32)


def to_float32(x: Float[Array, "*shape"]) -> Floats:
    """Casts `x` to float32, clipping finite float64 values so that they stay finite."""
    if x.dtype == jnp.float64:
        largest = float(jnp.finfo(jnp.float32).max)
        excess = jnp.where(jnp.isfinite(x) & (abs(x) > largest), x, 0)
        x = jnp.where(excess == 0, x, jnp.sign(excess) * largest)
    return x.astype(jnp.float32)


def unmarked(x: Array) -> Array:
    """Removes any `reduced` mesh axes from the type of `x`, which JAX's bit operations refuse."""
    own = type_of(x)
    return convert(x, own, dataclasses.replace(own, reduced=frozenset())) if own.reduced else x


def marked_like(x: Array, like: Array) -> Array:
    """Undoes `unmarked`: it gives `x` the `reduced` mesh axes of `like`."""
    own = type_of(x)
    reduced = type_of(like).reduced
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
    """Adds 16 random bits below bfloat16's last bit. The caller truncates the result."""
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    magnitude = bits & _MAGNITUDE
    # The largest values get no noise, which could carry them to infinity. A NaN gets a mantissa
    # bit that survives the truncation.
    special = jnp.where(magnitude > _INFINITY, bits | _QUIET, bits)
    return jnp.where(magnitude < _LARGEST_BF16, bits + (random_bits(x, stream) >> 16), special)
