"""Choosing the exponent with which each `"8bit"` array will be stored on the next step.

All that a step shows is each array's largest code, since reading the gradients again would add a
sixth to the memory traffic. That value rises only when a gradient arrives.

The arrays that one optimizer keeps for one parameter form a group, such as Adam's `mu` and `nu`.
Their exponents move together. A gradient far above the grid is clipped, and if the divisor were
clipped more than the numerator, the next step would be huge.

    what the group's largest values did     what its exponents do
    one of them rose                        each is fitted to its own largest value
    they fell slowly                        they follow, by an octave in 32 steps
    they fell quickly, as in a pause        they follow by an octave in 128 steps, so that there is
                                            room for the next gradient
    a numerator fell to zero                they stay
    an array fell to its lowest code        it moves to the starting grid, where nothing is clipped.
                                            A numerator waits until its divisors are there

A group with no divisor does not follow a fall, as its rounding has no bias at any depth.

All headers are computed as one vector. Otherwise each array would add its own scalar kernels and,
in `shard_map`, its own collective.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32, UInt32

from ..._core.pytrees.paths import names_of
from ..._core.pytrees.types import INT8
from .eight_bit import (
    BF16_OCTAVE,
    FIRST_CODE,
    STRETCH,
    Codes,
    HeaderFields,
    ShardAxes,
    exponent_above,
    largest_value,
    max_over_shards,
)
from .fields import Place
from .largest import largest_code
from .rounding import mix
from .small_arrays import map_small_arrays

Headers = UInt32[Array, "*ensemble arrays"]
Flags = Bool[Array, "*ensemble arrays"]

_FOLLOWING_STEPS = 32
_PAUSED_STEPS = 128
_LAG_OF_A_PAUSE = 6  # in octaves


class Groups(NamedTuple):
    """The role of each array, and the positions of the arrays in its group.

    Short rows of `members` are padded with the array's own position.
    """

    is_signed: Bool[np.ndarray, " arrays"]
    is_numerator: Bool[np.ndarray, " arrays"]
    members: Int32[np.ndarray, "arrays most"]

    @classmethod
    def of(cls, places: Sequence[Place], arrays: Sequence[Codes]) -> "Groups":
        positions = collections.defaultdict(list)
        for position, place in enumerate(places):
            positions[place.without_field].append(position)
        rows = [positions[place.without_field] for place in places]
        most = max(len(row) for row in rows)
        return cls(
            np.array([codes.dtype == INT8 for codes in arrays]),
            np.array([place.is_numerator for place in places]),
            np.array([row + [i] * (most - len(row)) for i, row in enumerate(rows)], np.int32),
        )

    def any(self, flags: Flags) -> Flags:
        """Returns, for each array, whether any array in its group has the flag."""
        # On a mesh with explicit axes, JAX 0.6 cannot infer the sharding of a gather.
        sharding = jax.typeof(flags).sharding
        like_flags = sharding if sharding.mesh.explicit_axes else None
        return flags.at[..., self.members].get(mode="clip", out_sharding=like_flags).any(-1)


def next_headers(
    headers: Headers,
    arrays: Sequence[Codes],
    groups: Groups,
    step: UInt32[Array, "*ensemble"],
    axes: ShardAxes,
) -> Headers:
    """Returns the headers of freshly encoded arrays, given the headers they were encoded with."""
    codes = jnp.stack(map_small_arrays(largest_code, [(x, headers.ndim - 1) for x in arrays]), -1)
    return _advance(headers, max_over_shards(codes, axes), groups, step)


@jax.jit
def _advance(
    headers: Headers,
    code: Int32[Array, "*ensemble arrays"],
    groups: Groups,
    step: UInt32[Array, "*ensemble"],
) -> Headers:
    _, exponent, _, previous = HeaderFields.of(headers)
    is_numerator = jnp.broadcast_to(groups.is_numerator, headers.shape)
    is_signed = jnp.broadcast_to(groups.is_signed, headers.shape)
    largest = largest_value(code, exponent, is_signed)
    fitted = exponent_above(largest)

    # An array of squares moves two octaves for each octave of the gradient.
    stride = jnp.where(is_signed, np.int32(1), np.int32(2))
    lag = (exponent - fitted) // stride
    is_paused = groups.any(lag > _LAG_OF_A_PAUSE)
    period = jnp.where(is_paused, np.uint32(_PAUSED_STEPS), np.uint32(_FOLLOWING_STEPS))
    is_due = (step[..., None] % period == 0) & (lag > 0)
    follows = is_due & groups.any(~is_numerator) & ~groups.any(largest == 0)
    chosen = jnp.where(follows, exponent - stride, exponent)
    chosen = jnp.where(groups.any(largest > previous) & (largest > 0), fitted, chosen)

    has_faded = code <= FIRST_CODE
    divisor_remains = groups.any(~is_numerator & ~has_faded & (chosen != 0))
    restarts = has_faded & ~(is_numerator & divisor_remains)
    # Moving to the starting grid may round a value up by four octaves, which is not a rise.
    largest = jnp.where(restarts & (largest > 0), largest + (BF16_OCTAVE << STRETCH), largest)
    advanced = HeaderFields(exponent, jnp.where(restarts, 0, chosen), 0, largest)
    return starting_together(advanced.packed(), groups)


@jax.jit
def starting_together(headers: Headers, groups: Groups) -> Headers:
    """Moves a divisor to the starting grid if one of its numerators will be stored there."""
    fields = HeaderFields.of(headers)
    is_numerator = jnp.broadcast_to(groups.is_numerator, headers.shape)
    must_start = groups.any(is_numerator & (fields.next_exponent == 0)) & ~is_numerator
    return fields._replace(next_exponent=jnp.where(must_start, 0, fields.next_exponent)).packed()


def checksum(headers: Headers, places: Sequence[Place]) -> UInt32[Array, "*ensemble"]:
    """Returns a number that changes if a header does, or if the leaves change their order.

    It is never zero, which stands for a state that was saved without a checksum.
    """
    names = [names_of(place.keys) for place in places]
    alphabetical = np.array(sorted(range(len(names)), key=names.__getitem__), np.uint32)
    return _checksum(headers, alphabetical)


@jax.jit
def _checksum(headers: Headers, order: UInt32[Array, " arrays"]) -> UInt32[Array, "*ensemble"]:
    positions = jnp.arange(len(order), dtype=jnp.uint32)
    salts = jnp.broadcast_to(mix(order + mix(positions)), headers.shape)
    return mix(headers ^ salts).sum(-1, dtype=jnp.uint32) | 1
