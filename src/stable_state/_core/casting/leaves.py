"""The operations that give one leaf another type, once the cast rules have allowed it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, ArrayLike

from .. import compat
from ..pytrees.diff import on_other_meshes
from ..pytrees.rules import python_zero, reshapes
from ..pytrees.types import DType, Kind, Leaf, LeafType, is_python_scalar, kind_of, type_of


def astype(x: ArrayLike, dtype: DType) -> Array:
    """Casts `x` to a strong array. A Python integer that does not fit raises `OverflowError`."""
    if isinstance(x, np.ndarray | np.generic) and kind_of(x.dtype) < kind_of(dtype):
        x = x.astype(dtype)  # JAX would wrap a 64-bit integer to 32 bits first.
    elif type(x) is int and kind_of(dtype) >= Kind.FLOAT:
        x = float(x)
    return jnp.asarray(x, dtype) if is_python_scalar(x) else jax.lax.convert_element_type(x, dtype)


def convert(x: Leaf, source: LeafType, target: LeafType) -> Leaf:
    """Gives `x` the type `target` with as few operations as possible. It never makes `x` weak."""
    if isinstance(x, jax.ShapeDtypeStruct):
        return _convert_abstract(x, source, target)
    if source.memory_space != "device":  # JAX computes only on the device.
        x = compat.to_memory_space(x, "device")
    if source.dtype != target.dtype or (source.weak_type and not target.weak_type):
        x = astype(x, target.dtype)
    if source.shape != target.shape:
        resize = jnp.reshape if reshapes(source.shape, target.shape) else jnp.broadcast_to
        x = resize(x, target.shape)
    mesh = target.mesh or source.mesh
    if mesh is not None:
        own = type_of(x)
        if own.partition != target.partition or on_other_meshes(own, target):
            x = _reshard(x, dataclasses.replace(target, mesh=mesh))
    if target.varying and not target.varying <= type_of(x).varying:
        x = compat.make_varying(x, target.varying - type_of(x).varying)
    if target.memory_space != "device":
        x = compat.to_memory_space(x, target.memory_space)
    return x


def widen(x: Leaf, target: LeafType) -> Leaf:
    """Like `convert`, but a weak integer can also become a weak float, as an initial value may."""
    source = type_of(x)
    if target.weak_type and target.kind > source.kind and not isinstance(x, jax.ShapeDtypeStruct):
        x = x + python_zero(target.kind)  # JAX has no public way to cast to a weak type.
        source = type_of(x)
    return convert(x, source, target)


def _convert_abstract(x: jax.ShapeDtypeStruct, source: LeafType, target: LeafType) -> Leaf:
    """Converts a `ShapeDtypeStruct`, and keeps a sharding that is not part of its type."""
    retyped = dataclasses.replace(source, dtype=target.dtype, weak_type=target.weak_type)
    if retyped == target and not on_other_meshes(source, target) and not target.varying:
        return x.update(dtype=target.dtype, weak_type=target.weak_type)
    if target.sharding is None and x.sharding is not None and x.sharding.is_fully_replicated:
        return target.struct().update(sharding=x.sharding)
    return target.struct()


def _reshard(x: Leaf, target: LeafType) -> Array:
    assert target.mesh is not None
    marked = target.reduced or type_of(x).reduced or type_of(x).unreduced
    if isinstance(target.mesh, Mesh) and not isinstance(x, Tracer):
        sharding = NamedSharding(target.mesh, target.partition)
        return compat.reshard(x, sharding) if marked else jax.device_put(x, sharding)
    return compat.reshard(x, NamedSharding(target.mesh.abstract_mesh, target.partition))
