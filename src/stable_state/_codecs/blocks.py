"""Cutting an array into the blocks that share a scale.

The shapes of the array and of its scales say all there is to know: an axis of `n` elements
with `k` scales is `gcd(n, k)` equal segments, each cut into blocks. So the same state is
valid on any mesh, in `shard_map` and under `vmap`, and no block crosses a segment.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from .._cast.convert import convert
from .._core.types import type_of

Shape = tuple[int, ...]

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
