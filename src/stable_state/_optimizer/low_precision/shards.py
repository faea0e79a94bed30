"""Telling the shards of one array from independent runs, in `shard_map` and `pmap`.

Shards have to agree on their array's exponent. Independent runs must not communicate: one that
diverges would spoil the others, and runs that stop at different steps would hang.
"""

import dataclasses
from collections.abc import Hashable, Sequence

import jax
from jaxtyping import Array, PyTree

from ..._core.casting.placement import on_device
from ..._core.messages.errors import DriftError
from ..._core.messages.formatting import spell_paths
from ..._core.pytrees.paths import Names, by_ending, names_of
from ..._core.pytrees.types import type_of
from ..._core.tracing.trace import Failure, attempt
from ..formats.eight_bit import ShardAxes
from ..formats.fields import NARROW_FORMATS, Format
from ..formats.rounding import common_varying_axes
from ..formats.states import is_wrapper
from ..formats.storage import coded_leaves, format_of, is_stored_leaf, unwrap
from .plan import Plan


def partly_sharded_axes(arrays: Sequence[Array]) -> ShardAxes:
    """Returns the axes over which only some arrays vary. Separate runs would share no array."""
    varying = frozenset().union(*(type_of(x).varying for x in arrays))
    return tuple(sorted(varying - common_varying_axes(arrays), key=str))


def shard_axes(stored: PyTree, given: ShardAxes | None) -> ShardAxes:
    """Returns the axes over which the codes in `stored` are split. `given` is the user's option."""
    mesh = jax.sharding.get_abstract_mesh()
    manual = mesh.manual_axes
    if not manual:  # The `pmap` of older JAX has no mesh, but it does bind the name of its axis.
        return tuple(axis for axis in given or () if _is_bound(axis))
    places, coded = coded_leaves(stored)
    # Under `pmap` and `check_vma=False` nothing is marked as varying, not even an axis index.
    if type_of(jax.lax.axis_index(manual[0])).varying:
        varying = frozenset().union(*(type_of(leaf.codes).varying for leaf in coded))
        return tuple(sorted(varying - type_of(coded[0].header).varying, key=str))

    split = [axis for axis in manual if mesh.shape[axis] > 1]
    if (given is None and not split) or (given is not None and all(map(_is_bound, given))):
        return given or ()
    names = spell_paths("state.inner", [place.keys for place in places])
    named = [axis for axis in split if isinstance(axis, str)] or ["the axis_name of the pmap"]
    fault = "" if given is None else f", and this map has no such axes as shard_axes={given}"
    raise DriftError(
        f"under pmap or check_vma=False, no type shows whether {names} are shards or whole "
        f"arrays{fault}. If the state is split over the devices, give stabilize the axes that it "
        f"is split over, as in shard_axes={tuple(named)}. For replicas or independent runs, pass "
        "shard_axes=()."
    )


def _is_bound(axis: Hashable) -> bool:
    return not isinstance(attempt(lambda: jax.lax.axis_size(axis)), Failure)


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
