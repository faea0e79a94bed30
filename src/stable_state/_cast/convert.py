"""The operations that give one leaf another type. The rules have already allowed it."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Bool

from .. import _compat
from .._core.rules import python_zero, reshapes
from .._core.types import Kind, LeafType, is_python_scalar, type_of

Narrow = Callable[[ArrayLike, Any], Array]


def astype(x: ArrayLike, dtype: Any) -> Array:
    """`x` as a strong array. A Python integer that does not fit raises `OverflowError`."""
    return jnp.asarray(x, dtype) if is_python_scalar(x) else jax.lax.convert_element_type(x, dtype)


def convert(x: Any, source: LeafType, target: LeafType, narrow: Narrow = astype) -> Any:
    """Emits only the operations that are needed. A strong leaf stays strong."""
    if isinstance(x, jax.ShapeDtypeStruct):
        return target.struct()
    if source.dtype != target.dtype or (source.weak_type and not target.weak_type):
        x = narrow(x, target.dtype)
    if source.shape != target.shape:
        resize = jnp.reshape if reshapes(source.shape, target.shape) else jnp.broadcast_to
        x = resize(x, target.shape)
    if (source.spec or target.spec) and type_of(x).spec != target.spec:
        mesh = source.mesh if target.mesh is None else target.mesh
        x = _reshard(x, mesh, target.spec)
    if target.varying and (missing := target.varying - type_of(x).varying):
        x = _compat.make_varying(x, missing)
    return x


def widen(x: Any, target: LeafType) -> Any:
    """Like `convert`, but for an initial value, which may also become a weak higher kind."""
    source = type_of(x)
    if target.weak_type and target.kind > source.kind and not isinstance(x, jax.ShapeDtypeStruct):
        x = x + python_zero(target.kind)  # JAX has no public cast to a weak type
        source = type_of(x)
    return convert(x, source, target)


def guard_values(original: Any, converted: Array, path: str) -> Array:
    """`converted`, with a run-time error if the cast overflowed or wrapped around."""
    source, target = type_of(original), type_of(converted)
    on_host = not isinstance(original, jax.Array)
    if on_host:  # NumPy may hold 64 bits where JAX sees 32
        original = np.asarray(original)
    if Kind.OPAQUE in (source.kind, target.kind) or _holds(target.dtype, original.dtype):
        return converted
    xp: Any = np if on_host else jnp
    if target.kind == Kind.INT:
        broken, harm = _out_of_range(xp, original, target.dtype), "wrapped an integer around"
    else:
        finite = xp.isfinite(original)
        fits = reshapes(original.shape, target.shape)
        finite = finite.reshape(target.shape) if fits else finite
        broken, harm = finite & ~jnp.isfinite(converted), "turned a finite value into inf or NaN"
    message = f"{path or '<root>'}: casting {original.dtype} to {target.dtype} {harm}"
    return eqx.error_if(converted, jnp.any(broken), f"{message}; give this leaf a wider dtype")


def _holds(target: Any, source: Any) -> bool:
    """Whether the range of `target` covers that of `source`."""
    if source in (target, jnp.bool_):
        return True
    wide, narrow = (
        jnp.iinfo(d) if jnp.issubdtype(d, jnp.integer) else jnp.finfo(d) for d in (target, source)
    )
    return float(wide.min) <= float(narrow.min) and float(narrow.max) <= float(wide.max)


def _out_of_range(xp: Any, x: Any, dtype: Any) -> Bool[Array, "..."]:
    own, target = jnp.iinfo(x.dtype), jnp.iinfo(dtype)
    low, high = max(own.min, target.min), min(own.max, target.max)
    return (x < xp.asarray(low, x.dtype)) | (x > xp.asarray(high, x.dtype))


def _reshard(x: Any, mesh: Any, spec: tuple[Any, ...]) -> Array:
    partition = jax.sharding.PartitionSpec(*spec)
    if isinstance(mesh, jax.sharding.Mesh) and not isinstance(x, Tracer):
        return jax.device_put(x, jax.sharding.NamedSharding(mesh, partition))
    return _compat.reshard(x, jax.sharding.NamedSharding(mesh.abstract_mesh, partition))
