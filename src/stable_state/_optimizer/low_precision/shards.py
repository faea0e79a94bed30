"""Telling the shards of one array from independent runs, in `shard_map` and `pmap`.

Shards have to agree on their array's exponent. Independent runs must not communicate: one that
diverges would spoil the others, and runs that stop at different steps would hang.
"""

import dataclasses
from collections.abc import Sequence

import jax
from jaxtyping import Array, PyTree

from ..._core.casting.placement import on_device
from ..._core.messages.errors import DriftError
from ..._core.messages.formatting import spell_paths
from ..._core.pytrees.paths import Names, by_ending, names_of
from ..._core.pytrees.types import type_of
from ..formats.eight_bit import ShardAxes
from ..formats.fields import NARROW_FORMATS, Format
from ..formats.rounding import common_varying_axes
from ..formats.states import EightBitState, is_wrapper
from ..formats.storage import coded_leaves, format_of, is_stored_leaf, unwrap
from ..formats.whole_size import is_split
from .plan import Plan
from .state_check import CONVERT


def partly_sharded_axes(arrays: Sequence[Array]) -> ShardAxes:
    """Returns the axes over which only some arrays vary. Separate runs would share no array."""
    varying = frozenset().union(*(type_of(x).varying for x in arrays))
    return tuple(sorted(varying - common_varying_axes(arrays), key=str))


def types_show_shards() -> bool:
    """Whether this is a `shard_map` that marks its shards as varying.

    Under `pmap` and `check_vma=False` nothing is marked, not even an axis index.
    """
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return bool(manual and type_of(jax.lax.axis_index(manual[0])).varying)


def shard_axes(state: EightBitState, stored: PyTree) -> ShardAxes:
    """Returns the axes over which the codes of `state` are split. `stored` is its inner state."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes:
        return ()
    places, coded = coded_leaves(stored)
    if types_show_shards():
        varying = frozenset().union(*(type_of(leaf.codes).varying for leaf in coded))
        return tuple(sorted(varying - type_of(coded[0].header).varying, key=str))

    axes = tuple(axis for axis in mesh.manual_axes if mesh.shape[axis] > 1)
    if axes and is_split(state) is None:
        names = spell_paths("state.inner", [place.keys for place in places])
        raise DriftError(
            f"under pmap or check_vma=False, stabilize cannot tell whether {names} are shards or "
            "whole arrays, because this state does not say how large it was when it was made. "
            f"{CONVERT}. Do that outside the map, with the whole parameters."
        )
    return axes if is_split(state) else ()


def with_formats_of(state: PyTree, plan: Plan) -> Plan:
    """Takes the formats from the state. A `store` function may go by sizes that no shard shows."""
    if not is_wrapper(state):
        return plan
    leaves = jax.tree.leaves_with_path(unwrap(on_device(state))[0], is_stored_leaf)
    held = {names_of(keys): format_of(leaf) for keys, leaf in leaves}
    frozen = dict.fromkeys(plan.promotion.frozen if plan.promotion else (), True)
    formats: dict[Names, Format] = {
        names: format
        for names, format in held.items()
        if format in NARROW_FORMATS and not by_ending(names, frozen)
    }
    return dataclasses.replace(plan, formats=formats, wrapper=type(state))
