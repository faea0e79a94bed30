"""Telling the shards of one array from independent runs, in `shard_map` and `pmap`.

Shards have to agree on their array's exponent. Independent runs must not communicate: one that
diverges would spoil the others, and runs that stop at different steps would hang.
"""

import math
from collections.abc import Sequence

import jax
from jaxtyping import Array, PyTree

from .._formats.eight_bit import ShardAxes
from .._formats.origins import Origin
from .._formats.rounding import common_varying_axes
from .._formats.storage import coded_leaves
from .._messages.errors import DriftError
from .._messages.formatting import spell_paths
from .._pytrees.types import type_of
from .models import model_of
from .state_check import CONVERT


def partly_sharded_axes(arrays: Sequence[Array]) -> ShardAxes:
    """Returns the axes over which only some arrays vary. Separate runs would share no array."""
    varying = frozenset().union(*(type_of(x).varying for x in arrays))
    return tuple(sorted(varying - common_varying_axes(arrays), key=str))


def types_show_shards() -> bool:
    """Under `pmap` and `check_vma=False` nothing is marked as varying, not even an axis index."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return bool(manual and type_of(jax.lax.axis_index(manual[0])).varying)


def shard_axes(stored: PyTree, origin: Origin | None, params: PyTree) -> ShardAxes:
    """Returns the axes over which the codes in `stored` are split. `params` has local shapes."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes:
        return ()
    places, coded = coded_leaves(stored)
    if types_show_shards():
        varying = frozenset().union(*(type_of(leaf.codes).varying for leaf in coded))
        return tuple(sorted(varying - type_of(coded[0].header).varying, key=str))

    axes = tuple(axis for axis in mesh.manual_axes if mesh.shape[axis] > 1)
    whole = dict(origin.shapes if origin else ())
    if axes and not whole:
        names = spell_paths("state.inner", [place.keys for place in places])
        raise DriftError(
            f"under pmap or check_vma=False, stabilize cannot tell whether {names} are shards or "
            "whole arrays, because this state does not say what parameters it was made for. "
            f"{CONVERT}. Do that outside the map, with the whole parameters."
        )
    is_split = any(
        math.prod(whole.get(k, ())) > x.size for k, x in model_of(params).items() if k in whole
    )
    return axes if is_split else ()
