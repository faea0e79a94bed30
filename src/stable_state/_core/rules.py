"""The cast rules: from two types alone, keep, cast or refuse."""

import dataclasses
import enum
from typing import Any

import jax
import jax.numpy as jnp

from .diff import Drift
from .types import Kind, LeafType, is_half


class Refusal(enum.Enum):
    """Why a drift cannot be repaired."""

    STRUCTURE = enum.auto()
    STATIC = enum.auto()
    OPAQUE = enum.auto()
    HIGHER_KIND = enum.auto()
    SHAPE = enum.auto()
    VARYING = enum.auto()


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
    return None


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


def loses_precision(before: LeafType, after: LeafType) -> bool:
    """Whether casting back rounds into a float narrower than 32 bits.

    A weak value has no precision of its own to lose: any operand would narrow it too.
    """
    if not is_half(before.dtype) or after.weak_type or before.dtype == after.dtype:
        return False
    return after.kind == Kind.FLOAT or (after.kind == Kind.INT and after.dtype.itemsize > 1)


def join_dtypes(before: LeafType, after: LeafType) -> LeafType:
    """`before`, with the least dtype and weakness that holds both, by JAX's promotion."""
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


def join_varying(before: LeafType, after: LeafType) -> LeafType:
    if after.varying <= before.varying:
        return before
    return dataclasses.replace(before, varying=before.varying | after.varying, mesh=after.mesh)


def join(before: LeafType, after: LeafType) -> LeafType:
    """The type nearest to `after` that a value of type `before` can take without loss."""
    joined = join_varying(join_dtypes(before, after), after)
    if reshapes(before.shape, after.shape) or broadcasts(before.shape, after.shape):
        mesh = after.mesh if joined.mesh is None else joined.mesh
        return dataclasses.replace(joined, shape=after.shape, spec=after.spec, mesh=mesh)
    return joined


def python_zero(kind: Kind) -> Any:
    return (False, 0, 0.0, 0j)[kind]


def _operand(leaf: LeafType) -> Any:
    return python_zero(leaf.kind) if leaf.weak_type else leaf.dtype
