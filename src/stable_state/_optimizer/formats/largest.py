"""Finding the largest magnitude among an array's 8-bit codes, as each platform does it fastest.

A GPU needs the fewest instructions and kernels for one reduction in 32 bits. A CPU would store
those 32-bit magnitudes first, and is twice as fast with the maximum and the minimum of the bytes.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir
from jaxtyping import Array, Int32, Integer

from .primitives import cpu_primitive
from .rounding import unmarked


@functools.partial(jax.jit, static_argnames="ensemble_axes")
def largest_code(codes: Integer[Array, "*shape"], ensemble_axes: int) -> Int32[Array, "*ensemble"]:
    # Without the barrier, XLA's GPU backend fuses the reduction into the update, which can then no
    # longer work in place.
    codes = jax.lax.optimization_barrier(unmarked(codes))
    return largest_p.bind(codes, axes=tuple(range(ensemble_axes, codes.ndim)))[0]


def _of_magnitudes(codes: Array, axes: tuple[int, ...]) -> list[Array]:
    initial = 0 if 0 in codes.shape else None  # It would cost a kernel.
    return [abs(codes.astype(jnp.int32)).max(axes, initial=initial)]


def _of_extremes(codes: Array, axes: tuple[int, ...]) -> list[Array]:
    highest = codes.max(axes, initial=0).astype(jnp.int32)
    if codes.dtype == jnp.uint8:
        return [highest]
    return [jnp.maximum(highest, -codes.min(axes, initial=0).astype(jnp.int32))]


def _output_types(codes: Any, axes: tuple[int, ...]) -> list[Any]:
    return jax.make_jaxpr(functools.partial(_of_magnitudes, axes=axes))(codes).out_avals


def _batched(
    _: object, operands: list[Array], batch_axes: list[Any], axes: tuple[int, ...]
) -> tuple[list[Array], list[int | None]]:
    if batch_axes[0] is None:
        return largest_p.bind(*operands, axes=axes), [None]
    codes = jnp.moveaxis(operands[0], batch_axes[0], 0)
    return largest_p.bind(codes, axes=tuple(axis + 1 for axis in axes)), [0]


largest_p = cpu_primitive(
    "largest_code",
    _of_magnitudes,
    output_types=_output_types,
    batched=_batched,
    lower_for_cpu=mlir.lower_fun(_of_extremes),
)
