"""The type of a leaf: all that JAX's loops and caches tell apart."""

import dataclasses
import enum
import functools
from collections.abc import Hashable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.core import AbstractValue, ShapedArray, Tracer
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from .. import _compat
from .._compat import Axes

Optimizer = optax.GradientTransformation | optax.MultiSteps
DType: TypeAlias = np.dtype
Leaf: TypeAlias = Any  # an array, tracer, scalar or `ShapeDtypeStruct`, or no array at all

FLOAT32, BFLOAT16, FLOAT16 = map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16))
INT8, UINT8 = np.dtype(np.int8), np.dtype(np.uint8)


class Kind(enum.IntEnum):
    """What a dtype can mean. A number fits in any higher kind."""

    OPAQUE = -1  # keys and float0
    BOOL = 0
    INT = 1
    FLOAT = 2
    COMPLEX = 3


@functools.cache
def kind_of(dtype: DType | None) -> Kind:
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
def float_bits(dtype: DType | None) -> int:
    """The width of a float, or of each half of a complex number; 0 for anything else."""
    return jnp.finfo(dtype).bits if kind_of(dtype) >= Kind.FLOAT else 0


def is_half(dtype: DType | None) -> bool:
    """Whether this is a float narrower than 32 bits."""
    return 0 < float_bits(dtype) < 32


def default_float() -> DType:
    return np.dtype(jax.dtypes.canonicalize_dtype(jnp.float64))


@dataclasses.dataclass(frozen=True, slots=True, repr=False)
class LeafType:
    """The type of an array leaf, as JAX's loops and caches see it.

    Attributes:
        spec: The explicit mesh axes of each dimension; empty when no dimension has any.
        varying: The `shard_map` axes over which the value differs between devices.
        reduced, unreduced: The mesh axes that carry these marks, explicit or manual.
        memory_space: `"device"` or `"host"`.
        layout: The layout, if it is part of the type.
    """

    shape: tuple[int, ...]
    dtype: DType
    weak_type: bool = False
    spec: tuple[Hashable, ...] = ()
    varying: Axes = frozenset()
    mesh: Mesh | AbstractMesh | None = dataclasses.field(default=None, compare=False)
    reduced: Axes = frozenset()
    unreduced: Axes = frozenset()
    unreduced_kind: Hashable = None
    memory_space: str = "device"
    layout: Hashable = None

    @property
    def kind(self) -> Kind:
        return kind_of(self.dtype)

    @property
    def manual_axes(self) -> Axes:
        return frozenset(() if self.mesh is None else self.mesh.abstract_mesh.manual_axes)

    @property
    def partition(self) -> PartitionSpec:
        explicit = (self.reduced | self.unreduced) - self.manual_axes
        return PartitionSpec(*self.spec, **_compat.reduction_keywords(self._marks, explicit))

    @property
    def sharding(self) -> NamedSharding | None:
        if self.memory_space == "host":
            mesh = AbstractMesh((), ()) if self.mesh is None else self.mesh
            return NamedSharding(mesh, self.partition, memory_kind="pinned_host")
        return None if self.mesh is None else NamedSharding(self.mesh, self.partition)

    @property
    def _marks(self) -> _compat.AxisMarks:
        return _compat.AxisMarks(self.varying, self.reduced, self.unreduced, self.unreduced_kind)

    def struct(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            self.shape,
            self.dtype,
            weak_type=self.weak_type,
            sharding=self.sharding,
            **_compat.manual_keywords(self._marks, self.manual_axes),
        )

    def __repr__(self) -> str:
        axes = self.spec or (None,) * len(self.shape)
        sizes = (f"{n}@{a}" if a else str(n) for n, a in zip(self.shape, axes, strict=True))
        name = "float0" if self.dtype == jax.dtypes.float0 else self.dtype
        text = f"{'weak ' if self.weak_type else ''}{name}[{','.join(sizes)}]"
        for mark in "varying", "reduced", "unreduced":
            if over := getattr(self, mark):
                text += f" {mark} over {','.join(sorted(map(str, over)))}"
        if self.memory_space != "device":
            text += f" in {self.memory_space} memory"
        return text if self.layout is None else f"{text} with {self.layout}"

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """A mesh holds devices, which do not pickle."""
        names = (field.name for field in dataclasses.fields(self))
        return LeafType, tuple(None if name == "mesh" else getattr(self, name) for name in names)


def aval_of(leaf: object) -> ShapedArray | None:
    """JAX's type for `leaf`, or `None` if it is neither an array nor a scalar."""
    aval = getattr(leaf, "aval", None)  # ten times faster than `jax.typeof`
    if type(aval) is ShapedArray and hasattr(type(leaf), "aval"):  # a Flax variable only forwards
        return aval
    aval = _jax_type(leaf)
    # Not `isinstance`: the type of a Flax variable poses as that of the array in it.
    return aval if type(aval) is ShapedArray else None


def is_traceable(leaf: object) -> bool:
    """Whether `leaf` can be an operand: an array or scalar, but also a token or a ref."""
    return _jax_type(leaf) is not None


def as_operand(leaf: Leaf) -> Leaf:
    """JAX takes a Python integer that only fits an unsigned dtype once it is given that dtype."""
    if type(leaf) is int and leaf >= 1 << 31:
        unsigned = np.dtype(jax.dtypes.canonicalize_dtype(np.uint64))
        if leaf.bit_length() == 8 * unsigned.itemsize:
            return unsigned.type(leaf)
    return leaf


def _jax_type(leaf: object) -> AbstractValue | None:
    if (operand := as_operand(leaf)) is not leaf:
        return ShapedArray((), operand.dtype, weak_type=True)
    try:
        return _compat.typeof(leaf)
    except (TypeError, ValueError, OverflowError):
        return None


def is_concrete(leaf: object) -> bool:
    """Whether `leaf` is a JAX array that lives on a device."""
    return isinstance(leaf, jax.Array) and not isinstance(leaf, Tracer)


def is_python_scalar(leaf: object) -> bool:
    return isinstance(leaf, bool | int | float | complex) and not hasattr(leaf, "dtype")


def from_aval(aval: ShapedArray) -> LeafType:
    mesh = aval.sharding.mesh
    spec = _compat.partitions(aval.sharding.spec)
    marks = (
        _compat.AxisMarks(_compat.varying_axes(aval)) if mesh.empty else _compat.axis_marks(aval)
    )
    return LeafType(
        aval.shape,
        aval.dtype,
        bool(aval.weak_type),
        spec * any(spec),
        mesh=None if mesh.empty else mesh,
        memory_space=_compat.memory_space(aval),
        layout=_compat.explicit_layout(aval),
        **marks._asdict(),
    )


def type_of(leaf: Leaf) -> LeafType:
    """The type of an array, scalar or `ShapeDtypeStruct`."""
    found = from_aval(aval_of(leaf) or jax.typeof(leaf))
    # Outside `jit`, only a mesh that names real devices can be resharded onto.
    if found.mesh is not None and is_concrete(leaf) and isinstance(leaf.sharding, NamedSharding):
        return dataclasses.replace(found, mesh=leaf.sharding.mesh)
    return found


def dtype_of(leaf: object) -> DType | None:
    """The dtype that JAX gives `leaf`, or `None` if it has none."""
    aval = aval_of(leaf)
    return None if aval is None else aval.dtype


def is_inexact(leaf: object) -> bool:
    return kind_of(dtype_of(leaf)) >= Kind.FLOAT
