"""Checking at run time that casts lost no value."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.tree_util import keystr
from jaxtyping import Array, Bool, PyTree

from .. import _compat
from .._core.rules import holds
from .._core.types import DType, Kind, Leaf, aval_of, kind_of, type_of

Flag = Bool[Array, ""] | np.bool_


class Check(NamedTuple):
    broken: Flag
    message: str


def check_casts(before: PyTree, after: PyTree, root: str) -> PyTree:
    """`after`, with a run-time error if a leaf of `before` did not survive its cast."""
    items, (leaves, treedef) = jax.tree.leaves_with_path(before), jax.tree.flatten(after)
    checks = {}
    for position, ((keys, old), new) in enumerate(zip(items, leaves, strict=True)):
        if aval_of(old) is None or isinstance(old, jax.ShapeDtypeStruct):
            continue
        old = old if isinstance(old, jax.Array) else np.asarray(old)  # NumPy may hold 64 bits
        dtype = type_of(new).dtype
        if message := loss_message(root + keystr(keys), old.dtype, dtype):
            checks[position] = Check(is_lost(old, dtype), message)
    return treedef.unflatten(raise_if_broken(leaves, checks)) if checks else after


def loss_message(path: str, source: DType, target: DType) -> str:
    """What to say if this cast loses a value; empty if it can do no worse than round a float."""
    kinds = kind_of(source), kind_of(target)
    if Kind.OPAQUE in kinds or holds(target, source):
        return ""
    if kinds[0] == Kind.INT:
        wraps = kinds[1] == Kind.INT
        harm = "wrapped an integer around" if wraps else "rounded an integer, or made it inf or NaN"
    elif float(jnp.finfo(source).max) <= float(jnp.finfo(target).max):
        return ""
    elif np.isfinite(np.float32(np.nan).astype(target)):
        harm = "saturated a value that is out of its range"
    else:
        harm = "turned a finite value into inf or NaN"
    return f"{path or '<root>'}: casting {source} to {target} {harm}; give this leaf a wider dtype"


def is_lost(x: Leaf, target: DType) -> Flag:
    """Whether a cast would harm any element. XLA may drop a round trip, so none is made."""
    xp = jnp if isinstance(x, jax.Array) else np
    if type_of(x).memory_space != "device":
        x = _compat.to_memory_space(x, "device")
    if kind_of(x.dtype) == Kind.INT:
        own = jnp.iinfo(x.dtype)
        limits = jnp.iinfo(target) if kind_of(target) == Kind.INT else jnp.finfo(target)
        low, high = max(own.min, int(limits.min)), min(own.max, int(limits.max))
        lost = (x < xp.asarray(low, x.dtype)) | (x > xp.asarray(high, x.dtype))
        if kind_of(target) >= Kind.FLOAT and (digits := jnp.finfo(target).nmant + 1) < own.bits:
            size = xp.maximum(xp.abs(x).astype(f"u{x.dtype.itemsize}"), 1)
            lowest_digit = size & (~size + 1)
            lost |= size >> digits >= lowest_digit
        return xp.any(lost)
    info = jnp.finfo(target)
    rounds_past_max = float(info.max) + 2.0 ** (info.maxexp - info.nmant - 2)
    if kind_of(x.dtype) == Kind.COMPLEX:
        size = xp.maximum(abs(x.real), abs(x.imag))
    else:
        size = abs(x.astype(np.float32) if x.dtype.itemsize < 4 else x)
    if np.isfinite(np.float32(np.nan).astype(target)):  # it has no way to show inf or NaN
        return xp.any(~(size < rounds_past_max))
    return xp.any(xp.isfinite(size) & (size >= rounds_past_max))


def raise_if_broken(leaves: Sequence[Leaf], checks: Mapping[int, Check]) -> list[Leaf]:
    """The leaves, with those at the checked positions made to wait for the verdict."""
    staged = {}
    for position, check in checks.items():
        if isinstance(check.broken, Tracer):
            staged[position] = check
        elif check.broken:
            raise eqx.EquinoxRuntimeError(check.message)
    if not staged:
        return list(leaves)
    flags, messages = zip(*staged.values(), strict=True)
    # The last one counts, as under `vmap` Equinox reads the largest index.
    last = functools.reduce(jnp.maximum, (jnp.where(flag, i, -1) for i, flag in enumerate(flags)))
    if axes := type_of(last).varying:
        last = jax.lax.pmax(last, tuple(sorted(axes, key=str)))
    # A scalar goes through the callback: an array would be gathered onto one device.
    failed = eqx.branched_error_if(jnp.zeros((), bool), last >= 0, last, messages)
    return [_after(failed, x) if i in staged else x for i, x in enumerate(leaves)]


def _after(failed: Bool[Array, ""], x: Array) -> Array:
    """`x`, computed from `failed`, so that the check cannot be dropped as dead code."""
    own = type_of(x)
    if own.memory_space != "device":
        checked = _after(failed, _compat.to_memory_space(x, "device"))
        return _compat.to_memory_space(checked, own.memory_space)
    # `failed` is true only under EQX_ON_ERROR=nan.
    spoiled = jnp.iinfo(own.dtype).max if own.kind == Kind.INT else np.nan
    return jnp.where(failed, jnp.full_like(x, spoiled), x)
