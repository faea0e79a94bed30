"""The cast rules: from two types alone, keep, cast or refuse."""

import dataclasses
import enum
import functools

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .diff import Drift
from .types import DType, Kind, LeafType, is_half, kind_of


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
    """Why a value of type `after` cannot be given type `before`, or `None` if it can."""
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
    """Resharding can finish a pending sum, and mark or unmark an explicit axis as reduced.

    In `shard_map` these marks decide which values are summed, which only the user knows.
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


def only_strengthened(before: LeafType | str, after: LeafType | str) -> bool:
    """A leaf that merely turned strong is kept: weak again, a bf16 operand could narrow it."""
    if isinstance(before, str) or isinstance(after, str) or not before.weak_type:
        return False
    return dataclasses.replace(before, weak_type=False) == after


def reshapes(source: tuple[int, ...], target: tuple[int, ...]) -> bool:
    return source == target or [n for n in source if n != 1] == [n for n in target if n != 1]


def broadcasts(source: tuple[int, ...], target: tuple[int, ...]) -> bool:
    if len(source) != len(target):
        return not source
    return all(n in (1, m) for n, m in zip(source, target, strict=True))


@functools.cache
def holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` is one of `wide`."""
    kinds = kind_of(wide), kind_of(narrow)
    if wide == narrow or Kind.OPAQUE in kinds or kinds[0] < kinds[1]:
        return wide == narrow
    if kinds[1] == Kind.BOOL:
        return True
    if kinds[0] == Kind.INT:
        outer, inner = jnp.iinfo(wide), jnp.iinfo(narrow)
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
    """Whether a number that the user wrote survives in `dtype`.

    No binary float is `0.1`, so a float is taken to survive wherever it stays in range,
    unless it is wanted `exactly`.
    """
    value = np.asarray(literal)
    if kind_of(value.dtype) > kind_of(dtype):
        return False
    with np.errstate(all="ignore"):
        cast = value.astype(dtype)
    if kind_of(value.dtype) < Kind.FLOAT:  # Python compares integers and floats exactly
        widest = np.complex128 if kind_of(dtype) >= Kind.FLOAT else object
        return cast.astype(widest).tolist() == value.tolist()
    value, cast = value.astype(np.complex128), cast.astype(np.complex128)
    return bool(np.allclose(cast, value, 0 if exactly else 2**-4, 0, equal_nan=True))


def is_coarse(before: LeafType, after: LeafType) -> bool:
    """Whether casting back rounds a strong value into a float narrower than 32 bits."""
    return is_half(before.dtype) and not after.weak_type and not holds(before.dtype, after.dtype)
