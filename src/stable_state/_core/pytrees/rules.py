"""The cast rules, which decide from two types alone whether a change can be undone."""

import dataclasses
import enum
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import ArrayLike

from .diff import Drift
from .types import DType, Kind, Leaf, LeafType, is_half, kind_of, type_of


class Refusal(enum.Enum):
    """Why a drift cannot be repaired."""

    STRUCTURE = enum.auto()
    STATIC = enum.auto()
    OPAQUE = enum.auto()
    HIGHER_KIND = enum.auto()
    SHAPE = enum.auto()
    VARYING = enum.auto()
    REDUCTION = enum.auto()
    LAYOUT = enum.auto()


def refusal(before: LeafType, after: LeafType) -> Refusal | None:
    """Returns why a value of type `after` cannot be cast to `before`, or `None` if it can."""
    if before.dtype != after.dtype:
        if Kind.OPAQUE in (before.kind, after.kind):
            return Refusal.OPAQUE
        if after.kind > before.kind:
            return Refusal.HIGHER_KIND
    if not (reshapes(after.shape, before.shape) or broadcasts(after.shape, before.shape)):
        return Refusal.SHAPE
    if not after.varying <= before.varying:
        return Refusal.VARYING
    if not _reduces_alike(before, after):
        return Refusal.REDUCTION
    return None if before.layout == after.layout else Refusal.LAYOUT


def _reduces_alike(before: LeafType, after: LeafType) -> bool:
    """Whether resharding can give `after` the reduced and unreduced axes of `before`.

    On explicit axes it can finish a pending sum, and add or remove the `reduced` mark. In
    `shard_map` these marks decide which values get summed, and only the user knows what is right.
    """
    marked = (before.reduced ^ after.reduced) | (before.unreduced ^ after.unreduced)
    if marked & (before.manual_axes | after.manual_axes):
        return False
    same_kind = before.unreduced_kind == after.unreduced_kind
    return not before.unreduced or (before.unreduced <= after.unreduced and same_kind)


def refusal_of(drift: Drift) -> Refusal | None:
    if "structure" in drift.changes:
        return Refusal.STRUCTURE
    if "static" in drift.changes:
        return Refusal.STATIC
    if isinstance(drift.before, LeafType) and isinstance(drift.after, LeafType):
        return refusal(drift.before, drift.after)
    return None


def leniency(drift: Drift) -> int:
    """Returns 0 if `lax` refuses this, 1 if it promotes the start, and 2 if it overlooks it."""
    before, after = drift.before, drift.after
    if isinstance(before, str) or isinstance(after, str):
        return 0
    if drift.changes == ("weak_type",):
        return 2
    is_promoted = before.weak_type and promote_types(before, after).dtype == after.dtype
    return int(is_promoted and {"dtype", "weak_type"}.issuperset(drift.changes))


def only_strengthened(before: LeafType | str, after: LeafType | str) -> bool:
    """Whether a weak type became strong, and nothing else changed.

    We do not undo that. If the leaf were weak again, a bfloat16 operand could narrow it later.
    """
    if isinstance(before, str) or isinstance(after, str) or not before.weak_type:
        return False
    return dataclasses.replace(before, weak_type=False) == after


def mixes_flag_and_integer(types: Iterable[LeafType]) -> bool:
    """Whether joining these types would make a boolean an integer, on which `~` gives -1 or -2."""
    return {each.kind for each in types} == {Kind.BOOL, Kind.INT}


def mixes_real_and_complex(types: Iterable[LeafType | str]) -> bool:
    """Whether joining these types would make a real array complex. A Python number is no array."""
    own = [each for each in types if isinstance(each, LeafType)]
    has_real = any(each.kind < Kind.COMPLEX and not each.weak_type for each in own)
    return has_real and any(each.kind == Kind.COMPLEX for each in own)


def reshapes(source: tuple[int, ...], target: tuple[int, ...]) -> bool:
    return source == target or [n for n in source if n != 1] == [n for n in target if n != 1]


def broadcasts(source: tuple[int, ...], target: tuple[int, ...]) -> bool:
    if len(source) != len(target):
        return not source
    return all(n in (1, m) for n, m in zip(source, target, strict=True))


@functools.cache
def holds(wide: DType, narrow: DType) -> bool:
    """Whether `wide` can represent every value of `narrow` exactly."""
    kinds = kind_of(wide), kind_of(narrow)
    if wide == narrow or Kind.OPAQUE in kinds or kinds[0] < kinds[1]:
        return wide == narrow
    if kinds[1] == Kind.BOOL:
        return True
    if kinds[0] == Kind.INT:
        outer = jnp.iinfo(wide)
        inner = jnp.iinfo(narrow)
        return outer.min <= inner.min and inner.max <= outer.max
    outer = jnp.finfo(wide)
    if kinds[1] == Kind.INT:
        return jnp.iinfo(narrow).max <= min(2 ** (outer.nmant + 1), float(outer.max))
    inner = jnp.finfo(narrow)
    return (
        inner.nmant <= outer.nmant
        and float(inner.max) <= float(outer.max)
        and float(outer.smallest_subnormal) <= float(inner.smallest_subnormal)
    )


def holds_literal(dtype: DType, literal: ArrayLike, *, exactly: bool = False) -> bool:
    """Whether `dtype` can represent a constant that the user wrote.

    No binary float is exactly 0.1. So unless `exactly` is set, a float need only stay in range.
    """
    value = np.asarray(literal)
    if kind_of(value.dtype) > kind_of(dtype):
        return False
    with np.errstate(all="ignore"):
        cast = value.astype(dtype)
    if kind_of(value.dtype) < Kind.FLOAT:  # Python compares integers and floats exactly.
        widest = np.complex128 if kind_of(dtype) >= Kind.FLOAT else object
        return cast.astype(widest).tolist() == value.tolist()
    value = value.astype(np.complex128)
    cast = cast.astype(np.complex128)
    return bool(np.allclose(cast, value, 0 if exactly else 2**-4, 0, equal_nan=True))


def is_coarse(before: LeafType, after: LeafType) -> bool:
    """Whether casting back would round a strongly typed value to fewer than 32 bits."""
    return is_half(before.dtype) and not after.weak_type and not holds(before.dtype, after.dtype)


# If JAX's own promotion would lose digits, we take the first of these dtypes that does not.
_LADDER = [np.dtype(code) for code in "i2 u2 i4 u4 i8 u8 f4 f8 c8 c16".split()]  # noqa: SIM905


class Value(NamedTuple):
    """A leaf's type, and its value if it is a constant."""

    type: LeafType
    literal: np.ndarray | None = None

    @classmethod
    def of(cls, leaf: Leaf) -> "Value":
        own = type_of(leaf)
        known = own.weak_type and not isinstance(leaf, Tracer | jax.ShapeDtypeStruct)
        return cls(own, np.asarray(leaf) if known else None)

    def fits(self, dtype: DType) -> bool:
        """Whether `dtype` can hold this. For a weak constant only the value matters."""
        if self.literal is not None and self.type.weak_type:
            return holds_literal(dtype, self.literal, exactly=is_half(dtype))
        return holds(dtype, self.type.dtype)


def promote_types(before: LeafType, after: LeafType) -> LeafType:
    """Returns `before`, with the dtype and weak type that JAX's promotion gives the two."""
    if before.dtype == after.dtype:
        return dataclasses.replace(before, weak_type=before.weak_type and after.weak_type)
    if Kind.OPAQUE in (before.kind, after.kind):
        return before
    try:
        with jax.numpy_dtype_promotion("standard"):
            dtype, weak_type = jax.dtypes.result_type(
                _operand(before), _operand(after), return_weak_type_flag=True
            )
    except ValueError:  # JAX refuses to promote 8-bit floats and 4-bit integers.
        dtype = max(before, after, key=lambda t: (t.kind, t.dtype.itemsize)).dtype
        weak_type = False
    return dataclasses.replace(before, dtype=jnp.dtype(dtype), weak_type=weak_type)


def join_dtypes(values: Sequence[Value]) -> LeafType:
    """Returns the first value's type, with the narrowest dtype that holds all the values.

    There may be no such dtype. Outside 64-bit mode, for example, no float holds every int32. The
    widest one is then returned, and the caller has to check the values or warn.
    """
    joined = values[0].type
    for value in values[1:]:
        joined = promote_types(joined, value.type)
    if joined.kind == Kind.OPAQUE or all(value.fits(joined.dtype) for value in values):
        return joined
    ladder = [
        dtype
        for dtype in _LADDER
        if kind_of(dtype) == joined.kind and jax.dtypes.canonicalize_dtype(dtype) == dtype
    ]
    # A computed value may turn out to fit at run time, but a constant that does not fit never will.
    constants = [value for value in values if value.literal is not None and value.type.weak_type]
    widest = max(
        [joined.dtype, *ladder],
        key=lambda dtype: (all(value.fits(dtype) for value in constants), dtype.itemsize),
    )
    dtype = next((d for d in ladder if all(value.fits(d) for value in values)), widest)
    if dtype == joined.dtype:
        return joined
    return dataclasses.replace(joined, dtype=dtype, weak_type=False)


def join_varying(before: LeafType, after: LeafType) -> LeafType:
    if after.varying <= before.varying:
        return before
    return dataclasses.replace(before, varying=before.varying | after.varying, mesh=after.mesh)


def join_shapes(before: LeafType, after: LeafType) -> LeafType:
    """Gives `before` the shape and sharding of `after`, if a reshape or broadcast can do that."""
    if not (reshapes(before.shape, after.shape) or broadcasts(before.shape, after.shape)):
        return before
    return dataclasses.replace(
        before,
        shape=after.shape,
        spec=after.spec,
        mesh=after.mesh if before.mesh is None else before.mesh,
        reduced=(after.reduced - after.manual_axes) | (before.reduced & before.manual_axes),
        memory_space=after.memory_space,
    )


def python_zero(kind: Kind) -> complex:
    return (False, 0, 0.0, 0j)[kind]


def _operand(leaf: LeafType) -> complex | DType:
    # A weak unsigned type comes from `as_operand`.
    signed = leaf.weak_type and leaf.dtype.kind != "u"
    return python_zero(leaf.kind) if signed else leaf.dtype
