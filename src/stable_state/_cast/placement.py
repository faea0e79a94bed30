"""Where concrete arrays live. This is no part of their type, but `jit` compiles for it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, Sharding
from jax.tree_util import KeyPath
from jaxtyping import Array, PyTree

from .. import _compat
from .._core.diff import Drift
from .._core.rules import join_varying
from .._core.trees import by_ending, by_path
from .._core.types import Leaf, as_operand, aval_of, is_concrete, type_of
from .leaves import widen


class Placement(NamedTuple):
    """Where an array lives, in a form that outlasts its donation."""

    sharding: Sharding
    committed: bool
    ndim: int
    axis_order: tuple[int, ...] | None


def place_beside(state: PyTree, params: PyTree) -> PyTree:
    """Replicates the leaves that have no home yet, such as counters, where `params` live."""
    homes = homes_of(params)
    if len(homes) != 1 or None in homes:
        return state
    (home,) = homes
    return jax.tree.map(
        lambda x: jax.device_put(x, home) if is_concrete(x) and not x.committed else x, state
    )


def homes_of(tree: PyTree) -> set[Sharding | None]:
    """For each set of devices that leaves are committed to, the sharding that replicates on it."""
    committed = (x for x in jax.tree.leaves(tree) if is_concrete(x) and x.committed)
    return {_replicated(x.sharding) for x in committed}


def sharded_like(x: Array, param: Array) -> Array:
    """Shards `x` as `param` is, along the automatic axes that divide it."""
    home = param.sharding
    if not isinstance(home, NamedSharding) or home.mesh.explicit_axes:
        return x

    def divides(names: str | tuple[str, ...], size: int) -> bool:
        axes = names if isinstance(names, tuple) else (names,)
        return size % math.prod(home.mesh.shape[name] for name in axes) == 0

    axes = zip(home.spec, x.shape, strict=False)
    spec = PartitionSpec(*(names if names and divides(names, n) else None for names, n in axes))
    return jax.lax.with_sharding_constraint(x, NamedSharding(home.mesh, spec))


def vary_beside(state: PyTree, params: PyTree) -> PyTree:
    """In `shard_map`, makes each parameter's state as varying as the parameter is.

    `jnp.full` never does that by itself, nor in older JAX does `jnp.zeros_like`.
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
    """Fetches the leaves that live in host memory."""
    return in_memory_spaces(tree, dict.fromkeys(offloaded(tree), "device"))


def offloaded(tree: PyTree) -> dict[int, str]:
    """By position, the memory space of each leaf that is not on the device."""
    spaces = (_compat.memory_space(getattr(x, "aval", None)) for x in jax.tree.leaves(tree))
    return {position: space for position, space in enumerate(spaces) if space != "device"}


def in_memory_spaces(tree: PyTree, spaces: dict[int, str]) -> PyTree:
    if not spaces:
        return tree
    leaves, treedef = jax.tree.flatten(tree)
    for position, space in spaces.items():
        leaves[position] = _compat.to_memory_space(leaves[position], space)
    return treedef.unflatten(leaves)


def place_like(x: Leaf, like: Leaf) -> Leaf:
    """`x`, living where `like` does. Tracers and non-array leaves pass through."""
    if isinstance(x, Tracer) or isinstance(like, Tracer):
        return x
    if not isinstance(like, jax.Array | jax.ShapeDtypeStruct) or like.dtype == jax.dtypes.float0:
        return x
    home = like.sharding
    homeless = home is None or isinstance(getattr(home, "mesh", None), AbstractMesh)
    pinned = getattr(like, "committed", True) and not homeless
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.update(sharding=home) if pinned else x
    if not is_concrete(x):
        x = jax.device_put(x, home) if pinned else jnp.asarray(x)
    if home is None or homeless:
        return x
    if x.committed != pinned or not _equivalent(x.sharding, home, x.ndim):
        stays = pinned or type_of(x).weak_type or not x.is_fully_addressable
        x = jax.device_put(x, home) if stays else _uncommitted(x)
    return laid_out_like(x, like)


def laid_out_like(x: Array, like: Leaf) -> Array:
    if x.ndim < 2 or _compat.axis_order(like) in (None, _compat.axis_order(x)):
        return x
    return jax.device_put(x, like.format)


def placements(tree: PyTree) -> dict[KeyPath, Placement]:
    arrays = {keys: x for keys, x in by_path(tree).items() if aval_of(x)}
    return {
        k: placement(x if is_concrete(x) else jnp.asarray(as_operand(x))) for k, x in arrays.items()
    }


def placement(x: Array) -> Placement:
    order = None if x.ndim < 2 or x.is_deleted() else _compat.axis_order(x)
    return Placement(x.sharding, x.committed, x.ndim, order)


def moved(
    before: dict[KeyPath, Placement],
    after: dict[KeyPath, Placement],
    root: str,
    *,
    or_committed: bool,
) -> list[Drift]:
    """The leaves that moved between two `placements`; optionally those pinned in place too."""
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


def _uncommitted(x: Array) -> Array:
    """`jit` compiles apart for committed arrays, and only a trip to the host undoes that."""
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
        f"P{_compat.partitions(sharding.spec)}" if isinstance(sharding, NamedSharding) else sharding
    )
    return f"sharded {layout} on {len(devices)} devices"
