"""Where concrete arrays live. This is no part of their type, but `jit` compiles for it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jaxtyping import Array, PyTree

from .._core.diff import Drift, Keys
from .._core.rules import join_varying
from .._core.types import aval_of, is_concrete, type_of
from .convert import widen


def place_beside(state: PyTree, params: PyTree) -> PyTree:
    """Replicates the leaves that have no home yet, such as counters, where `params` live."""
    homes = {_replicated(x.sharding) for x in jax.tree.leaves(params) if _is_committed(x)}
    if len(homes) != 1 or None in homes:
        return state
    (home,) = homes
    return jax.tree.map(
        lambda x: jax.device_put(x, home) if is_concrete(x) and not x.committed else x, state
    )


def vary_beside(state: PyTree, params: PyTree) -> PyTree:
    """In `shard_map`, makes each parameter's state as per-device as the parameter is.

    `jnp.full` never does that by itself, nor in older JAX does `jnp.zeros_like`.
    """
    if not any(isinstance(x, Tracer) and type_of(x).varying for x in jax.tree.leaves(params)):
        return state
    types = {keys: type_of(x) for keys, x in jax.tree.leaves_with_path(params)}

    def vary(keys: Keys, leaf: Any) -> Any:
        param = next((types[keys[i:]] for i in range(len(keys) + 1) if keys[i:] in types), None)
        if param is None or param.shape != getattr(leaf, "shape", None):
            return leaf
        return widen(leaf, join_varying(type_of(leaf), param))

    return jax.tree.map_with_path(vary, state)


def place_like(x: Any, like: Any) -> Any:
    """`x`, living where `like` does. Tracers and non-array leaves pass through."""
    if isinstance(x, Tracer | jax.ShapeDtypeStruct) or isinstance(like, Tracer):
        return x
    if not isinstance(like, jax.Array | jax.ShapeDtypeStruct) or like.dtype == jax.dtypes.float0:
        return x
    home = like.sharding
    if home is None or isinstance(getattr(home, "mesh", None), jax.sharding.AbstractMesh):
        return x if is_concrete(x) else jnp.asarray(x)
    pinned = getattr(like, "committed", True)
    if not is_concrete(x):
        return jax.device_put(x, home) if pinned else jnp.asarray(x)
    if x.committed == pinned and _equivalent(x.sharding, home, x.ndim):
        return x
    if pinned or type_of(x).weak_type or not x.is_fully_addressable:
        return jax.device_put(x, home)
    return _uncommitted(x)


def placements(tree: PyTree) -> dict[Keys, tuple[Sharding, bool, int]]:
    """Where each array lives, in a form that outlasts its donation."""
    leaves = jax.tree.leaves_with_path(tree)
    found = {keys: x if is_concrete(x) else jnp.asarray(x) for keys, x in leaves if aval_of(x)}
    return {keys: (x.sharding, x.committed, x.ndim) for keys, x in found.items()}


def moved(before: dict[Any, Any], after: dict[Any, Any], *, or_committed: bool) -> list[Drift]:
    """The leaves that moved between two `placements`; optionally those pinned in place too."""
    drifts = []
    for keys, (old, was_committed, ndim) in before.items():
        new, committed, new_ndim = after.get(keys, (old, was_committed, ndim))
        if ndim == new_ndim and (
            not _equivalent(old, new, ndim) or (or_committed and was_committed != committed)
        ):
            texts = _describe(old, was_committed), _describe(new, committed)
            drifts.append(Drift(keys, *texts, ("placement",), "carry"))
    return drifts


def _uncommitted(x: Array) -> Array:
    """`jit` compiles apart for committed arrays, and only a trip to the host undoes that."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        data = _uncommitted(jax.random.key_data(x))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    return jnp.asarray(np.asarray(x))


def _is_committed(leaf: Any) -> bool:
    return is_concrete(leaf) and leaf.committed


def _equivalent(a: Sharding, b: Sharding, ndim: int) -> bool:
    return a == b or a.is_equivalent_to(b, ndim)


def _replicated(sharding: Sharding) -> Sharding | None:
    if isinstance(sharding, NamedSharding):
        return NamedSharding(sharding.mesh, PartitionSpec())
    return sharding if len(sharding.device_set) == 1 else None


def _describe(sharding: Sharding, committed: bool) -> str:
    devices = sharding.device_set
    if len(devices) == 1:
        return f"{'committed to' if committed else 'uncommitted on'} {next(iter(devices))}"
    if sharding.is_fully_replicated:
        return f"replicated on {len(devices)} devices"
    layout = f"P{tuple(sharding.spec)}" if isinstance(sharding, NamedSharding) else sharding
    return f"sharded {layout} on {len(devices)} devices"
