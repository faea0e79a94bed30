"""Telling the shards of one array from independent runs, in `shard_map` and `pmap`.

Shards have to agree on their array's exponent. Independent runs must not communicate: one that
diverges would spoil the others, and runs that stop at different steps would hang.
"""

from collections.abc import Sequence

import jax
from jaxtyping import Array, PyTree

from .._formats.eight_bit import ShardAxes
from .._formats.rounding import common_varying_axes
from .._pytrees.types import type_of
from .plan import Plan, model_of


def partly_sharded_axes(arrays: Sequence[Array]) -> ShardAxes:
    """Returns the axes over which only some arrays vary. Separate runs would share no array."""
    varying = frozenset().union(*(type_of(x).varying for x in arrays))
    return tuple(sorted(varying - common_varying_axes(arrays), key=str))


def shard_axes(plan: Plan, params: PyTree, arrays: Sequence[Array], headers: Array) -> ShardAxes:
    """Returns the axes over which these arrays of codes are split. `params` has local shapes."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if not manual:
        return ()
    is_split = plan.was_made_for_more_than(model_of(params))
    # Under `pmap` and `check_vma=False` no value is marked as varying, not even the device's index.
    if not type_of(jax.lax.axis_index(manual[0])).varying:
        return tuple(manual) if is_split else ()
    if plan.is_from_init and not is_split:
        varying = frozenset(partly_sharded_axes(arrays))
    else:
        varying = frozenset().union(*(type_of(x).varying for x in arrays))
    return tuple(sorted(varying - type_of(headers).varying, key=str))
