"""Making some values wait for others, in a way that XLA cannot undo.

An `optimization_barrier` does this on a GPU or a TPU. The CPU backend removes it before it chooses
an order, so there the values wait for a `cond` that takes the others.
"""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import mlir
from jaxtyping import Array, Bool

from ..._core.compat import make_varying
from ..._core.pytrees.types import Kind, type_of
from ..._optimizer.formats.primitives import cpu_primitive


def after(first: Sequence[Array], then: Sequence[Array]) -> list[Array]:
    """Returns both groups unchanged, but the second only once the first exists."""
    return wait_p.bind(*first, *then, count=len(first))


def _behind_barriers(*values: Array, count: int) -> list[Array]:
    """In `shard_map`, one barrier can take only values that vary over the same axes."""
    groups = collections.defaultdict(list)
    for position, x in enumerate(values):
        groups[type_of(x).varying].append(position)
    results = list(values)
    for positions in groups.values():
        held = lax.optimization_barrier([values[i] for i in positions])
        if positions[0] >= count:
            held = [_if(_true_after(values[:count], x), x) for x in held]
        for position, x in zip(positions, held, strict=True):
            results[position] = x
    return results


def _behind_a_branch(*values: Array, count: int) -> list[Array]:
    return [*values[:count], *(_if(_true_after(values[:count], x), x) for x in values[count:])]


def _true_after(values: Sequence[Array], user: Array) -> Bool[Array, ""]:
    """The branch that reads the values never runs, but XLA does not know that."""
    axes = type_of(user).varying
    types = [(x, type_of(x)) for x in values]
    arrays = [
        x
        for x, t in types
        if t.varying <= axes and t.kind > Kind.OPAQUE and t.memory_space == "device"
    ]
    true = lax.optimization_barrier(jnp.ones((), bool))
    true = make_varying(true, axes) if axes else true

    def read(arrays: list[Array]) -> Bool[Array, ""]:
        return jnp.stack([true, *(jnp.any(x) for x in arrays)]).all()

    return lax.cond(true, lambda _: true, read, arrays)


def _if(flag: Bool[Array, ""], x: Array) -> Array:
    return x if x.dtype == jax.dtypes.float0 else jnp.where(flag, x, jnp.zeros_like(x))


def _batched(
    _: object, values: list[Array], axes: list[int | None], count: int
) -> tuple[list[Array], list[int | None]]:
    return wait_p.bind(*values, count=count), axes


def _output_types(*types: Any, count: int) -> list[Any]:
    return list(types)


wait_p = cpu_primitive(
    "wait_for",
    _behind_barriers,
    output_types=_output_types,
    batched=_batched,
    lower_for_cpu=mlir.lower_fun(_behind_a_branch),
)
