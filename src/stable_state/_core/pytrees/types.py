"""The type of a leaf, which includes everything that JAX's loops and caches compare."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import AbstractValue, ShapedArray, Tracer
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from .. import compat
from ..compat import Axes

DType: TypeAlias = np.dtype
Leaf: TypeAlias = Any  # Any leaf of a pytree, whether or not it is an array.


class Optimizer(Protocol):
    """An `optax.GradientTransformation`, an `optax.MultiSteps`, or one of our layers."""

    @property
    def init(self) -> Callable[..., Any]: ...

    @property
    def update(self) -> Callable[..., Any]: ...


FLOAT32 = np.dtype(jnp.float32)
BFLOAT16 = np.dtype(jnp.bfloat16)
FLOAT16 = np.dtype(jnp.float16)
INT16 = np.dtype(np.int16)
INT8 = np.dtype(np.int8)
UINT8 = np.dtype(np.uint8)


class Kind(enum.IntEnum):
    """The kind of a dtype. A number of one kind can be expressed in any higher kind."""

    OPAQUE = -1  # random keys, and float0
    BOOL = 0
    INT = 1
    FLOAT = 2
    COMPLEX = 3


@functools.cache
def kind_of(dtype: DType | None) -> Kind:
    if not isinstance(dtype, np.dtype):  # It is a key's dtype, or the leaf is not an array.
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
    """Returns the width of a float, or of each part of a complex number. It is 0 otherwise."""
    return jnp.finfo(dtype).bits if kind_of(dtype) >= Kind.FLOAT else 0


def is_half(dtype: DType | None) -> bool:
    """Whether this is a float narrower than 32 bits."""
    return 0 < float_bits(dtype) < 32


def is_narrower(dtype: DType | None, than: DType) -> bool:
    return 0 < float_bits(dtype) < float_bits(than)


def default_float() -> DType:
    return np.dtype(jax.dtypes.canonicalize_dtype(jnp.float64))


@dataclasses.dataclass(frozen=True, slots=True, repr=False)
class LeafType:
    """The type of an array, as JAX's loops and caches see it.

    Attributes:
        shape: The array's shape.
        dtype: The array's dtype.
        weak_type: Whether it behaves like a Python scalar, and takes the dtype of the other
            operand.
        spec: The explicit mesh axes that each dimension is sharded over. It is empty if there are
            none.
        varying: The `shard_map` axes along which the value differs between devices.
        reduced: The explicit or manual mesh axes that are marked as reduced.
        unreduced: The mesh axes over which the value still has to be summed.
        memory_space: `"device"` or `"host"`.
        layout: The layout in memory, if it is part of the type.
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
        return PartitionSpec(*self.spec, **compat.reduction_keywords(self._marks, explicit))

    @property
    def sharding(self) -> NamedSharding | None:
        if self.memory_space == "host":
            mesh = AbstractMesh((), ()) if self.mesh is None else self.mesh
            return NamedSharding(mesh, self.partition, memory_kind="pinned_host")
        return None if self.mesh is None else NamedSharding(self.mesh, self.partition)

    @property
    def _marks(self) -> compat.AxisMarks:
        return compat.AxisMarks(self.varying, self.reduced, self.unreduced, self.unreduced_kind)

    def struct(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            self.shape,
            self.dtype,
            weak_type=self.weak_type,
            sharding=self.sharding,
            **compat.manual_keywords(self._marks, self.manual_axes),
        )

    def __repr__(self) -> str:
        axes = self.spec or (None,) * len(self.shape)
        sizes = (f"{n}@{a}" if a else str(n) for n, a in zip(self.shape, axes, strict=True))
        name = "float0" if self.dtype == jax.dtypes.float0 else self.dtype
        text = f"{'weak ' if self.weak_type else ''}{name}[{','.join(sizes)}]"
        for mark in "varying", "reduced", "unreduced":
            if over := getattr(self, mark):
                text += f" {mark} over {','.join(sorted(str(axis) for axis in over))}"
        if self.memory_space != "device":
            text += f" in {self.memory_space} memory"
        return text if self.layout is None else f"{text} with {self.layout}"

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Leaves out the mesh, because its devices cannot be pickled."""
        names = (field.name for field in dataclasses.fields(self))
        return LeafType, tuple(None if name == "mesh" else getattr(self, name) for name in names)


def aval_of(leaf: object) -> ShapedArray | None:
    """Returns JAX's type for `leaf`, or `None` if it is neither an array nor a scalar."""
    # Reading the attribute is ten times faster than `jax.typeof`. It must be the class's own,
    # because a Flax variable forwards the attributes of the array that it holds.
    aval = getattr(leaf, "aval", None)
    if type(aval) is ShapedArray and hasattr(type(leaf), "aval"):
        return aval
    aval = _jax_type(leaf)
    # The abstract type of a Flax variable would pass `isinstance`, though it is not an array.
    return aval if type(aval) is ShapedArray else None


def is_traceable(leaf: object) -> bool:
    """Whether JAX can trace `leaf`. Besides arrays and scalars, tokens and refs can be traced."""
    return _jax_type(leaf) is not None


def is_ref(leaf: object) -> bool:
    return compat.is_ref(_jax_type(leaf))


def as_operand(leaf: Leaf) -> Leaf:
    """Gives an unsigned dtype to a Python integer that is too large for JAX's signed one."""
    if type(leaf) is int and leaf >= 1 << 31:
        unsigned = np.dtype(jax.dtypes.canonicalize_dtype(np.uint64))
        if leaf.bit_length() == 8 * unsigned.itemsize:
            return unsigned.type(leaf)
    return leaf


def _jax_type(leaf: object) -> AbstractValue | None:
    operand = as_operand(leaf)
    if operand is not leaf:
        return ShapedArray((), operand.dtype, weak_type=True)
    try:
        return compat.typeof(leaf)
    except (TypeError, ValueError, OverflowError):
        return None


def is_concrete(leaf: object) -> bool:
    """Whether `leaf` is a JAX array that lives on a device."""
    return isinstance(leaf, jax.Array) and not isinstance(leaf, Tracer)


def is_python_scalar(leaf: object) -> bool:
    return isinstance(leaf, bool | int | float | complex) and not hasattr(leaf, "dtype")


def from_aval(aval: ShapedArray) -> LeafType:
    mesh = aval.sharding.mesh
    spec = compat.partitions(aval.sharding.spec)
    marks = compat.AxisMarks(compat.varying_axes(aval)) if mesh.empty else compat.axis_marks(aval)
    return LeafType(
        aval.shape,
        aval.dtype,
        bool(aval.weak_type),
        spec if any(spec) else (),
        mesh=None if mesh.empty else mesh,
        memory_space=compat.memory_space(aval),
        layout=compat.explicit_layout(aval),
        **marks._asdict(),
    )


def type_of(leaf: Leaf) -> LeafType:
    """Returns the type of an array, a scalar or a `ShapeDtypeStruct`."""
    found = from_aval(aval_of(leaf) or jax.typeof(leaf))
    # Resharding outside `jit` needs the mesh with real devices, and not the abstract one.
    if found.mesh is not None and is_concrete(leaf) and isinstance(leaf.sharding, NamedSharding):
        return dataclasses.replace(found, mesh=leaf.sharding.mesh)
    return found


def dtype_of(leaf: object) -> DType | None:
    """Returns the dtype that JAX gives `leaf`, or `None` if it is not an array or scalar."""
    aval = aval_of(leaf)
    return None if aval is None else aval.dtype


def is_inexact(leaf: object) -> bool:
    return kind_of(dtype_of(leaf)) >= Kind.FLOAT


def offloaded(tree: PyTree) -> dict[int, str]:
    """Returns the memory space of each leaf that is not on the device, by position."""
    spaces = (compat.memory_space(getattr(x, "aval", None)) for x in jax.tree.leaves(tree))
    return {position: space for position, space in enumerate(spaces) if space != "device"}
