"""The least type that takes the values of several others."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from .rules import broadcasts, holds, holds_literal, reshapes
from .types import DType, Kind, Leaf, LeafType, is_half, kind_of, type_of

# Where JAX's promotion would lose digits, the first of these that does not is taken.
_LADDER = [np.dtype(code) for code in "i2 u2 i4 u4 i8 u8 f4 f8 c8 c16".split()]  # noqa: SIM905


class Value(NamedTuple):
    """What is known of a leaf: its type and, if it is a constant, the constant."""

    type: LeafType
    literal: np.ndarray | None = None

    @classmethod
    def of(cls, leaf: Leaf) -> "Value":
        own = type_of(leaf)
        known = own.weak_type and not isinstance(leaf, Tracer | jax.ShapeDtypeStruct)
        return cls(own, np.asarray(leaf) if known else None)

    def fits(self, dtype: DType) -> bool:
        """A weak constant has no dtype of its own to be held, only its value."""
        if self.literal is not None and self.type.weak_type:
            return holds_literal(dtype, self.literal, exactly=is_half(dtype))
        return holds(dtype, self.type.dtype)


def promote_types(before: LeafType, after: LeafType) -> LeafType:
    """`before`, with the dtype and weakness that JAX's promotion gives the two."""
    if before.dtype == after.dtype:
        return dataclasses.replace(before, weak_type=before.weak_type and after.weak_type)
    if Kind.OPAQUE in (before.kind, after.kind):
        return before
    try:
        with jax.numpy_dtype_promotion("standard"):
            dtype, weak_type = jax.dtypes.result_type(
                _operand(before), _operand(after), return_weak_type_flag=True
            )
    except ValueError:  # JAX promotes no 8-bit float or 4-bit integer
        dtype, weak_type = max(before, after, key=lambda t: (t.kind, t.dtype.itemsize)).dtype, False
    return dataclasses.replace(before, dtype=jnp.dtype(dtype), weak_type=weak_type)


def join_dtypes(values: Sequence[Value]) -> LeafType:
    """The first value's type, with the least dtype that holds them all.

    None may: outside 64-bit mode, no float holds every int32. Then it is the widest there
    is, and the caller has to check the values or warn.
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
    widest = max([joined.dtype, *ladder], key=lambda dtype: dtype.itemsize)
    dtype = next((d for d in ladder if all(value.fits(d) for value in values)), widest)
    if dtype == joined.dtype:
        return joined
    return dataclasses.replace(joined, dtype=dtype, weak_type=False)


def join_varying(before: LeafType, after: LeafType) -> LeafType:
    if after.varying <= before.varying:
        return before
    return dataclasses.replace(before, varying=before.varying | after.varying, mesh=after.mesh)


def join_shapes(before: LeafType, after: LeafType) -> LeafType:
    """`before`, shaped and placed as `after` is, if a reshape or a broadcast gets it there."""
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
    signed = leaf.weak_type and leaf.dtype.kind != "u"  # see `as_operand`
    return python_zero(leaf.kind) if signed else leaf.dtype
