"""The type of a leaf: shape, dtype, weakness, explicit sharding and varying axes."""

import dataclasses
import enum
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.core import ShapedArray, Tracer
from jax.sharding import NamedSharding

from .. import _compat

Optimizer = optax.GradientTransformation | optax.MultiSteps


class Kind(enum.IntEnum):
    """What a dtype can mean. A number fits in any higher kind."""

    OPAQUE = -1  # keys and float0
    BOOL = 0
    INT = 1
    FLOAT = 2
    COMPLEX = 3


@functools.cache
def kind_of(dtype: Any) -> Kind:
    if not isinstance(dtype, np.dtype):  # a key's dtype, or the `None` of a non-array leaf
        return Kind.OPAQUE
    for parent, kind in (
        (jnp.bool_, Kind.BOOL),
        (jnp.integer, Kind.INT),
        (jnp.floating, Kind.FLOAT),
        (jnp.complexfloating, Kind.COMPLEX),
    ):
        if jnp.issubdtype(dtype, parent):
            return kind
    return Kind.OPAQUE


@functools.cache
def float_bits(dtype: Any) -> int:
    """The width of a float, or of each half of a complex number; 0 for anything else."""
    return jnp.finfo(dtype).bits if kind_of(dtype) >= Kind.FLOAT else 0


def is_half(dtype: Any) -> bool:
    """Whether this is a float narrower than 32 bits."""
    return 0 < float_bits(dtype) < 32


@dataclasses.dataclass(frozen=True, slots=True, repr=False)
class LeafType:
    """The type of an array leaf, as JAX's loops and caches see it."""

    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool = False
    # The explicit mesh axes of each dimension; empty when no dimension has any.
    spec: tuple[Any, ...] = ()
    varying: frozenset[Any] = frozenset()
    mesh: Any = dataclasses.field(default=None, compare=False)

    @property
    def kind(self) -> Kind:
        return kind_of(self.dtype)

    @property
    def sharding(self) -> NamedSharding | None:
        if self.mesh is None:
            return None
        return NamedSharding(self.mesh, jax.sharding.PartitionSpec(*self.spec))

    def struct(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            self.shape,
            self.dtype,
            weak_type=self.weak_type,
            sharding=self.sharding,
            **_compat.varying_argument(self.varying),
        )

    def __repr__(self) -> str:
        axes = self.spec or (None,) * len(self.shape)
        sizes = (f"{n}@{a}" if a else str(n) for n, a in zip(self.shape, axes, strict=True))
        name = "float0" if self.dtype == jax.dtypes.float0 else self.dtype
        text = f"{'weak ' if self.weak_type else ''}{name}[{','.join(sizes)}]"
        if self.varying:
            text += f" varying over {','.join(sorted(map(str, self.varying)))}"
        return text


def aval_of(leaf: object) -> ShapedArray | None:
    """JAX's type for `leaf`, or `None` if it is neither an array nor a scalar."""
    aval = getattr(leaf, "aval", None)  # ten times faster than `jax.typeof`
    if type(aval) is ShapedArray:
        return aval
    aval = _jax_type(leaf)
    return aval if isinstance(aval, ShapedArray) else None


def is_traceable(leaf: object) -> bool:
    """Whether `leaf` can be an operand: an array or scalar, but also a token or a ref."""
    return _jax_type(leaf) is not None


def _jax_type(leaf: object) -> Any:
    try:
        return _compat.typeof(leaf)
    except (TypeError, ValueError, OverflowError):
        return None


def is_concrete(leaf: object) -> bool:
    """Whether `leaf` is a JAX array that lives on a device."""
    return isinstance(leaf, jax.Array) and not isinstance(leaf, Tracer)


def is_python_scalar(leaf: object) -> bool:
    return isinstance(leaf, bool | int | float | complex) and not hasattr(leaf, "dtype")


def is_none(node: object) -> bool:
    return node is None


def from_aval(aval: ShapedArray) -> LeafType:
    varying, mesh = _compat.varying_axes(aval), aval.sharding.mesh
    if mesh.empty:
        return LeafType(aval.shape, aval.dtype, aval.weak_type, (), varying)
    spec = tuple(aval.sharding.spec)
    return LeafType(aval.shape, aval.dtype, aval.weak_type, spec * any(spec), varying, mesh)


def type_of(leaf: Any) -> LeafType:
    """The type of an array, scalar or `ShapeDtypeStruct`."""
    found = from_aval(aval_of(leaf) or jax.typeof(leaf))
    # Outside `jit`, only a mesh that names real devices can be resharded onto.
    if found.mesh is not None and is_concrete(leaf) and isinstance(leaf.sharding, NamedSharding):
        return dataclasses.replace(found, mesh=leaf.sharding.mesh)
    return found


def dtype_of(leaf: object) -> Any:
    """The dtype that JAX gives `leaf`, or `None` if it has none."""
    aval = aval_of(leaf)
    return None if aval is None else aval.dtype


def is_inexact(leaf: object) -> bool:
    aval = aval_of(leaf)
    return aval is not None and kind_of(aval.dtype) >= Kind.FLOAT
