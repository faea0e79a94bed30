"""Encoding and decoding many small arrays together, so that a CPU compiles them only once.

XLA's CPU backend takes time and memory for every instruction of every kernel, even if the kernels
are equal, and a model may have hundreds of biases and scales. So in a program for one CPU device,
the arrays that have the same type are stacked, and go through one kernel. No value changes.

Elsewhere each array is treated by itself: a GPU updates it in place only if it is not copied, and
on a mesh the stack could move data between devices. Only the compiler knows which case it is, so
the calls are one primitive, with a lowering for each case.
"""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import export
from jax.interpreters import mlir
from jaxtyping import Array, PyTree, UInt32

from ..._core.compat import any_staged
from ..._core.pytrees.partition import partition
from .primitives import cpu_primitive

_MOST_ELEMENTS = 4096  # The stacks are temporary copies, so larger arrays are left out.
_MANY = 16  # Fewer calls than this compile quickly enough by themselves.

Function = Callable[..., Array]


def map_small_arrays(function: Function, calls: Sequence[tuple[PyTree, ...]]) -> list[Array]:
    """Returns `[function(*args) for args in calls]`. Arguments that are not arrays are static."""
    groups: dict[object, list[int]] = collections.defaultdict(list)
    for position, args in enumerate(calls):
        leaves, treedef = jax.tree.flatten(args)
        if all(_is_static(x) or _is_small(x) for x in leaves) and any_staged(leaves):
            types = tuple(x if _is_static(x) else jax.typeof(x) for x in leaves)
            groups[treedef, types].append(position)

    results = {}
    for positions in groups.values():
        if len(positions) >= _MANY:
            together = _as_one_primitive(function, [calls[i] for i in positions])
            results.update(zip(positions, together, strict=True))
    return [results[i] if i in results else function(*args) for i, args in enumerate(calls)]


def unstack(stack: Array, axis: int) -> list[Array]:
    """Returns the slices along an axis.

    Each index is hidden from the compiler in a constant array. XLA's CPU backend would build a
    plain index into the kernels that use that slice, and compile them separately for every slice.
    """
    zero = jax.lax.optimization_barrier(jnp.zeros(2, jnp.uint32))
    indices = [np.array([i, i + 1], np.uint32) for i in range(stack.shape[axis])]
    return [_slice_at(stack, zero, index, axis) for index in indices]


@functools.partial(jax.jit, static_argnames="axis")
def _slice_at(
    stack: Array, zero: UInt32[Array, "2"], index: UInt32[Array, "2"], axis: int
) -> Array:
    return jax.lax.dynamic_index_in_dim(stack, (zero + index)[0], axis, keepdims=False)


def _is_static(leaf: object) -> bool:
    return isinstance(leaf, bool | int)


def _is_small(leaf: object) -> bool:
    """Whether this is a small array that, as far as its type tells, is not on a mesh."""
    if not isinstance(leaf, jax.Array) or not jax.typeof(leaf).sharding.mesh.empty:
        return False
    size = math.prod(leaf.shape)
    return not export.is_symbolic_dim(size) and size <= _MOST_ELEMENTS


def _as_one_primitive(function: Function, calls: Sequence[tuple[PyTree, ...]]) -> list[Array]:
    _, combine = partition(calls[0], lambda leaf: not _is_static(leaf))

    def of_arrays(*arrays: Array) -> Array:
        return function(*combine(arrays))

    operands = [x for x in jax.tree.leaves(calls) if not _is_static(x)]
    return map_p.bind(*operands, function=of_arrays, count=len(calls))


def _rows(operands: Sequence[Any], count: int) -> list[Sequence[Any]]:
    """Returns the operands of each call."""
    width = len(operands) // count
    return [operands[i * width : (i + 1) * width] for i in range(count)]


def _one_by_one(*operands: Array, function: Function, count: int) -> list[Array]:
    return [function(*row) for row in _rows(operands, count)]


def _stacked(*operands: Array, function: Function, count: int) -> list[Array]:
    stacks = [jnp.stack(column) for column in zip(*_rows(operands, count), strict=True)]
    compute = jax.vmap(function)
    result = jax.eval_shape(compute, *stacks)
    # Without the `cond`, XLA copies the whole computation into each kernel that uses a slice.
    always = jax.lax.optimization_barrier(jnp.array(True))
    stack = jax.lax.cond(always, compute, lambda *_: jnp.zeros_like(result), *stacks)
    return unstack(stack, axis=0)


def _lower_for_cpu(context: Any, *operands: Any, **params: Any) -> Any:
    is_alone = getattr(context.module_context.axis_context, "num_devices", None) == 1
    return mlir.lower_fun(_stacked if is_alone else _one_by_one)(context, *operands, **params)


def _output_types(*operands: Any, function: Function, count: int) -> list[Any]:
    return jax.make_jaxpr(function)(*_rows(operands, count)[0]).out_avals * count


def _batched(
    _: object, operands: list[Array], axes: list[int | None], function: Function, count: int
) -> tuple[list[Array], list[int | None]]:
    results = []
    result_axes = []
    for row, row_axes in zip(_rows(operands, count), _rows(axes, count), strict=True):
        is_batched = any(each is not None for each in row_axes)
        results.append((jax.vmap(function, tuple(row_axes)) if is_batched else function)(*row))
        result_axes.append(0 if is_batched else None)
    return results, result_axes


map_p = cpu_primitive(
    "map_small_arrays",
    _one_by_one,
    output_types=_output_types,
    batched=_batched,
    lower_for_cpu=_lower_for_cpu,
)
