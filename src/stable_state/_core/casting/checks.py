"""Checking at run time that casts lost no value."""

import contextlib
import contextvars
import functools
from collections.abc import Collection, Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.tree_util import keystr
from jaxtyping import Array, Bool, PyTree

from .. import compat
from ..pytrees.paths import paths_at
from ..pytrees.rules import holds
from ..pytrees.types import DType, Kind, Leaf, aval_of, dtype_of, kind_of, type_of
from ..tracing.modes import holding

Flag = Bool[Array, ""] | np.bool_
Checks = dict[str, Flag]  # Each error message, and whether it is to be raised.

# The trace of the innermost branch of `cond` or `switch`, and the checks that were made in it.
_deferred: contextvars.ContextVar[tuple[object, Checks] | None] = contextvars.ContextVar(
    "deferred checks", default=None
)


def check_casts(before: PyTree, after: PyTree, root: str, check_values: bool | None) -> PyTree:
    """Returns `after`, but raises at run time if casting a leaf of `before` lost its value.

    With `check_values=None`, only casts from one integer dtype to another are checked.
    """
    if check_values is False:
        return after
    old_leaves = jax.tree.leaves(before)
    leaves, treedef = jax.tree.flatten(after)
    risky = {}
    for position, (old, new) in enumerate(zip(old_leaves, leaves, strict=True)):
        if isinstance(old, jax.ShapeDtypeStruct) or aval_of(old) is None:
            continue
        value = old if isinstance(old, jax.Array) else np.asarray(old)  # NumPy may hold 64 bits.
        dtype = dtype_of(new)
        assert dtype is not None
        is_wanted = check_values or kind_of(value.dtype) == kind_of(dtype) == Kind.INT
        if is_wanted and loss_message("", value.dtype, dtype):
            risky[position] = value
    if not risky:
        return after

    checks: Checks = {}
    for position, keys in paths_at(before, old_leaves, set(risky)).items():
        value = risky[position]
        dtype = type_of(leaves[position]).dtype
        message = loss_message(root + keystr(keys), value.dtype, dtype)
        add_check(checks, message, is_lost(value, dtype))
    return treedef.unflatten(raise_if_broken(leaves, risky, checks))


def add_check(checks: Checks, message: str, broken: Flag) -> None:
    checks[message] = checks[message] | broken if message in checks else broken


@contextlib.contextmanager
def deferring_checks() -> Iterator[Checks]:
    """Collects the checks made in a branch, so that the caller can raise after the `cond`.

    Under `vmap` every branch runs on every element, so a check inside a branch would also raise
    for elements that take another one. The collection is a context variable because the user's
    code lies between the two. A check inside a further `jit` or loop cannot be collected, as its
    flag would leak from that trace.
    """
    checks: Checks = {}
    with holding(_deferred, (compat.current_trace(), checks)):
        yield checks


def loss_message(path: str, source: DType, target: DType) -> str:
    """Describes how this cast can lose a value. It is empty if a float can only be rounded."""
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
    """Whether casting `x` to `target` would overflow, or change an integer.

    It compares with the dtype's limits, because XLA may remove a cast there and back.
    """
    xp = jnp if isinstance(x, jax.Array) else np
    if type_of(x).memory_space != "device":
        x = compat.to_memory_space(x, "device")
    if kind_of(x.dtype) == Kind.INT:
        own = jnp.iinfo(x.dtype)
        is_integer = kind_of(target) == Kind.INT
        limits = jnp.iinfo(target) if is_integer else jnp.finfo(target)
        # Before ml_dtypes 0.7, `int` of the largest bfloat16 overflows.
        low = max(own.min, int(limits.min if is_integer else float(limits.min)))
        high = min(own.max, int(limits.max if is_integer else float(limits.max)))
        lost = (x < xp.asarray(low, x.dtype)) | (x > xp.asarray(high, x.dtype))
        digits = jnp.finfo(target).nmant + 1 if kind_of(target) >= Kind.FLOAT else own.bits
        if digits < own.bits:  # The integer's bits must span no more than the float's digits.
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
    if np.isfinite(np.float32(np.nan).astype(target)):  # This dtype has no inf or NaN.
        return xp.any(~(size < rounds_past_max))
    return xp.any(xp.isfinite(size) & (size >= rounds_past_max))


def raise_if_broken(leaves: list[Leaf], positions: Collection[int], checks: Checks) -> list[Leaf]:
    """Returns the leaves. Using one at the given positions raises if any check is broken."""
    staged = {message: flag for message, flag in checks.items() if isinstance(flag, Tracer)}
    for message, broken in checks.items():
        if message not in staged and broken:
            raise eqx.EquinoxRuntimeError(message)
    if not staged:
        return leaves
    trace, deferred = _deferred.get() or (None, {})
    if trace is not None and trace == compat.current_trace():
        for message, broken in staged.items():
            add_check(deferred, message, broken)
        return leaves
    # The last broken check is reported, because under `vmap` Equinox reads the largest index.
    indices = (jnp.where(broken, i, -1) for i, broken in enumerate(staged.values()))
    last = functools.reduce(jnp.maximum, indices)
    if axes := type_of(last).varying:
        last = jax.lax.pmax(last, tuple(sorted(axes, key=str)))
    # Only a scalar goes through the callback, since an array would be gathered onto one device.
    with jax.check_tracer_leaks(False):  # On older JAX, Equinox itself fails that check.
        failed = eqx.branched_error_if(jnp.zeros((), bool), last >= 0, last, list(staged))
    compat.forget_copied_locals()
    return [_after(failed, x) if i in positions else x for i, x in enumerate(leaves)]


def _after(failed: Bool[Array, ""], x: Array) -> Array:
    """Returns `x` in a form that depends on `failed`, so that XLA cannot remove the check."""
    own = type_of(x)
    if own.memory_space != "device":
        checked = _after(failed, compat.to_memory_space(x, "device"))
        return compat.to_memory_space(checked, own.memory_space)
    # `failed` is true only under EQX_ON_ERROR=nan.
    spoiled = jnp.iinfo(own.dtype).max if own.kind == Kind.INT else np.nan
    return jnp.where(failed, jnp.full_like(x, spoiled), x)
