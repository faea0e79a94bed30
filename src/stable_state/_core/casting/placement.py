"""The devices, shardings and memory that arrays are on.

Most of this is not part of an array's type, but `jit` still compiles again when it changes.
"""

from collections.abc import Collection
from typing import NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, Sharding
from jax.tree_util import KeyPath
from jaxtyping import Array, PyTree

from .. import compat
from ..pytrees.diff import Drift
from ..pytrees.paths import by_ending, by_path
from ..pytrees.rules import join_varying
from ..pytrees.types import Leaf, aval_of, is_concrete, offloaded, type_of
from .leaves import widen


class Placement(NamedTuple):
    """Where an array is. Unlike the array, this can still be read after donation."""

    sharding: Sharding
    committed: bool
    ndim: int
    axis_order: tuple[int, ...] | None


def place_beside(state: PyTree, params: PyTree) -> PyTree:
    """Replicates the uncommitted leaves of `state`, such as counters, on the devices of `params`.

    The first step would move them there anyway, and the second would then compile again.
    """
    shardings = replicated_shardings(params)
    if len(shardings) != 1 or None in shardings:
        return state
    (sharding,) = shardings
    return jax.tree.map(
        lambda x: jax.device_put(x, sharding) if is_concrete(x) and not x.committed else x, state
    )


def place_start(carry: PyTree, args: PyTree) -> PyTree:
    """Places a carry beside its committed leaves, or else on the one device of the arguments."""
    follows = _follows_arguments(placements(carry).values(), placements(args).values())
    return place_beside(carry, args if follows else carry)


def _follows_arguments(carry: Collection[Placement], args: Collection[Placement]) -> bool:
    """If the arguments are on several devices, the step may insist on any sharding of the carry."""
    is_single = all(len(x.sharding.device_set) == 1 for x in args if x.committed)
    return is_single and not any(x.committed for x in carry)


def without_shared_arrays(state: PyTree, params: PyTree) -> PyTree:
    """Copies each leaf that is a parameter or another leaf, since an array can be donated once."""
    taken = {id(leaf) for leaf in jax.tree.leaves(params)}
    leaves, treedef = jax.tree.flatten(state)
    unshared = []
    for leaf in leaves:
        unshared.append(copy_of(leaf) if id(leaf) in taken and is_concrete(leaf) else leaf)
        taken.add(id(leaf))
    return treedef.unflatten(unshared)


def copy_of(x: Array) -> Array:
    """Returns a copy in a new buffer, with the same type, placement and layout."""
    if offloaded(x):
        return jax.device_put(x, x.sharding, may_alias=False)
    return laid_out_like(jnp.copy(x), x)


def replicated_shardings(tree: PyTree) -> set[Sharding | None]:
    """Returns a replicated sharding for each set of devices that leaves are committed to."""
    committed = (x for x in jax.tree.leaves(tree) if is_concrete(x) and x.committed)
    return {_replicated(x.sharding) for x in committed}


def shard_like_parameters(state: PyTree, params: PyTree) -> PyTree:
    """Along automatic mesh axes, gives each leaf the sharding of the parameter that it belongs to.

    Zeros do not depend on the parameters, so under `jit` the compiler would replicate them:
    https://github.com/jax-ml/jax/issues/15600.
    """
    on_a_mesh = {keys: x for keys, x in by_path(params).items() if _has_automatic_axes(x)}

    def shard(keys: KeyPath, leaf: Leaf) -> Leaf:
        param = by_ending(keys, on_a_mesh)
        if not isinstance(leaf, jax.Array) or param is None or leaf.shape != param.shape:
            return leaf
        if isinstance(param, Tracer):
            own = type_of(leaf)
            other = type_of(param)
            explicit_axes_agree = (own.spec, own.reduced) == (other.spec, other.reduced)
            return _depending_on(param, leaf) if leaf.ndim and explicit_axes_agree else leaf
        if is_concrete(leaf) and leaf.committed:  # The optimizer has placed it on purpose.
            return leaf
        if param.sharding.mesh.explicit_axes:  # A sharding constraint cannot name those.
            return leaf
        return lax.with_sharding_constraint(
            leaf, NamedSharding(param.sharding.mesh, param.sharding.spec)
        )

    return jax.tree.map_with_path(shard, state) if on_a_mesh else state


def _depending_on(param: Array, leaf: Array) -> Array:
    """Returns `leaf`, but computed elementwise from `param`, so that it inherits its sharding.

    `jax.experimental.shard_alike` would say this directly, but the newest JAX has removed it.
    """
    # The barrier hides these constants, or the compiler would remove the dependence.
    true, unused = lax.optimization_barrier((jnp.ones((), bool), jnp.zeros((), leaf.dtype)))
    always = true | (on_device(param) == 0)
    same = jnp.where(always, on_device(leaf), unused)
    return in_memory_spaces(same, offloaded(leaf))


def _has_automatic_axes(x: Leaf) -> bool:
    """Whether `x` is on a mesh where the compiler decides some of its sharding."""
    if isinstance(x, Tracer):
        mesh = type_of(x).mesh or jax.sharding.get_abstract_mesh()
    else:
        mesh = getattr(x.sharding, "mesh", None) if is_concrete(x) else None
    if mesh is None or mesh.empty:
        return False
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def vary_beside(state: PyTree, params: PyTree) -> PyTree:
    """In `shard_map`, makes each parameter's state vary over the same axes as the parameter.

    `jnp.full` never does that by itself, and in older JAX neither does `jnp.zeros_like`.
    """
    if not any(isinstance(x, Tracer) and type_of(x).varying for x in jax.tree.leaves(params)):
        return state
    types = {keys: type_of(x) for keys, x in by_path(params).items()}

    def vary(keys: KeyPath, leaf: Leaf) -> Leaf:
        param = by_ending(keys, types)
        if param is None or param.shape != getattr(leaf, "shape", None):
            return leaf
        return widen(leaf, join_varying(type_of(leaf), param))

    return jax.tree.map_with_path(vary, state)


def on_device(tree: PyTree) -> PyTree:
    """Moves the leaves that are in host memory to the device."""
    return in_memory_spaces(tree, dict.fromkeys(offloaded(tree), "device"))


def in_memory_spaces(tree: PyTree, spaces: dict[int, str]) -> PyTree:
    if not spaces:
        return tree
    leaves, treedef = jax.tree.flatten(tree)
    for position, space in spaces.items():
        leaves[position] = compat.to_memory_space(leaves[position], space)
    return treedef.unflatten(leaves)


def place_like(x: Leaf, like: Leaf) -> Leaf:
    """Moves `x` to the devices and layout of `like`. Tracers and non-arrays pass through."""
    if isinstance(x, Tracer) or isinstance(like, Tracer):
        return x
    if not isinstance(like, jax.Array | jax.ShapeDtypeStruct) or like.dtype == jax.dtypes.float0:
        return x
    sharding = like.sharding
    committed = _has_devices(sharding) and getattr(like, "committed", True)
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.update(sharding=sharding) if committed else x
    if not is_concrete(x):
        x = jax.device_put(x, sharding) if committed else jnp.asarray(x)
    if not _has_devices(sharding):
        return x
    if x.committed != committed or not _equivalent(x.sharding, sharding, x.ndim):
        can_uncommit = not committed and not type_of(x).weak_type and x.is_fully_addressable
        x = _uncommitted(x) if can_uncommit else jax.device_put(x, sharding)
    return laid_out_like(x, like)


def laid_out_like(x: Array, like: Leaf) -> Array:
    if not is_concrete(x):  # Under a trace, even a copy of a concrete array is a tracer.
        return x
    if x.ndim < 2 or compat.axis_order(like) in (None, compat.axis_order(x)):
        return x
    return jax.device_put(x, like.format)


def placements(tree: PyTree) -> dict[KeyPath, Placement]:
    return {keys: _placement(x) for keys, x in by_path(tree).items() if aval_of(x)}


def _placement(x: Leaf) -> Placement:
    """Returns where `x` is. A Python number or a NumPy array goes to the default device."""
    if is_concrete(x):
        order = None if x.ndim < 2 or x.is_deleted() else compat.axis_order(x)
        return Placement(x.sharding, x.committed, x.ndim, order)
    if isinstance(x, jax.ShapeDtypeStruct) and _has_devices(x.sharding):
        return Placement(x.sharding, True, x.ndim, None)
    default = compat.single_device_sharding(jax.local_devices()[0])
    return Placement(default, False, len(type_of(x).shape), None)


def _has_devices(sharding: Sharding | None) -> TypeGuard[Sharding]:
    return sharding is not None and not isinstance(getattr(sharding, "mesh", None), AbstractMesh)


def moved(
    before: dict[KeyPath, Placement],
    after: dict[KeyPath, Placement],
    root: str,
    *,
    or_committed: bool,
) -> list[Drift]:
    """Lists the leaves that moved between two results of `placements`.

    With `or_committed`, a leaf that only became committed or uncommitted counts too.
    """
    drifts = []
    for keys, old in before.items():
        new = after.get(keys, old)
        if old.ndim != new.ndim:
            continue
        if not _equivalent(old.sharding, new.sharding, old.ndim) or (
            or_committed and old.committed != new.committed
        ):
            drifts.append(Drift(keys, _describe(old), _describe(new), ("placement",), root))
        elif old.axis_order and new.axis_order and old.axis_order != new.axis_order:
            texts = [f"layout {order}" for order in (old.axis_order, new.axis_order)]
            drifts.append(Drift(keys, texts[0], texts[1], ("placement",), root))
    return drifts


def is_placed_beside(
    before: dict[KeyPath, Placement], after: dict[KeyPath, Placement], others: Collection[Placement]
) -> bool:
    """Whether `place_start` would start each leaf of `before` where it is in `after`."""
    beside = others if _follows_arguments(before.values(), others) else before.values()
    shardings = {_replicated(x.sharding) for x in beside if x.committed}
    sharding = shardings.pop() if len(shardings) == 1 else None
    placed = {
        keys: x._replace(sharding=sharding, committed=True) if sharding and not x.committed else x
        for keys, x in before.items()
    }
    return not moved(placed, after, "", or_committed=True)


def _uncommitted(x: Array) -> Array:
    """Returns `x` as an uncommitted array. Only a copy through the host can do that."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        data = _uncommitted(jax.random.key_data(x))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    return jnp.asarray(np.asarray(x))


def _equivalent(a: Sharding, b: Sharding, ndim: int) -> bool:
    return a == b or (a.memory_kind == b.memory_kind and a.is_equivalent_to(b, ndim))


def _replicated(sharding: Sharding) -> Sharding | None:
    if isinstance(sharding, NamedSharding):
        return NamedSharding(sharding.mesh, PartitionSpec())
    return sharding if len(sharding.device_set) == 1 else None


def _describe(place: Placement) -> str:
    sharding, committed, _, _ = place
    devices = sharding.device_set
    if len(devices) == 1:
        return f"{'committed to' if committed else 'uncommitted on'} {next(iter(devices))}"
    if sharding.is_fully_replicated:
        return f"replicated on {len(devices)} devices"
    layout = (
        f"P{compat.partitions(sharding.spec)}" if isinstance(sharding, NamedSharding) else sharding
    )
    return f"sharded {layout} on {len(devices)} devices"
