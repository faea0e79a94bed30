"""Keeps XLA's CPU backend from copying all of a narrow state at once.

Both the updates and the new state read the old state. To write a donated buffer in place,
XLA first copies it, and on the CPU it schedules every such copy at the start: as much
temporary memory as the state itself, and over twice the time. Here each parameter's leaves
are decoded in a `cond` that waits for the one before, so they take turns in one buffer that
stays in the cache. It also waits for their gradient, or every turn would be over before the
backward pass is. No value changes, and no device waits for another.
"""

import collections
import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import export
from jaxtyping import Array, Float, PyTree

from .._compat import any_staged
from .._core.trees import by_ending, by_path
from .._core.types import Kind, Leaf, type_of
from .int8 import dequantize, is_quantized
from .storage import Stored, is_stored_apart

_SMALLEST = 1 << 16  # elements; below this a copy is cheaper than a `cond`

Turn = Float[Array, ""]


def one_parameter_at_a_time(
    stored: PyTree, weights: PyTree, grads: PyTree
) -> tuple[PyTree, PyTree]:
    """`stored` and `weights` with the same values. Large int8 state comes back in bfloat16."""
    narrow = stored, weights
    if not any_staged(jax.tree.leaves((narrow, grads))) or jax.default_backend() != "cpu":
        return narrow
    items, treedef = jax.tree.flatten_with_path(narrow, is_leaf=is_stored_apart)
    leaves, gradients = [leaf for _, leaf in items], by_path(grads)
    owners = {keys: keys for keys in gradients}
    groups, awaited = collections.defaultdict(list), {}
    for position, ((side, *keys), leaf) in enumerate(items):
        if (owner := by_ending(tuple(keys), owners)) is None:
            continue
        if side.idx == 0:  # a parameter without state may be frozen, its gradient never computed
            awaited[owner] = gradients[owner]
        if _is_large_and_narrow(leaf):
            groups[owner].append(position)
    if len(groups) < 2:
        return narrow
    turn = jax.lax.optimization_barrier(jnp.ones((), jnp.float32))  # 1, unknown to XLA
    for owner, positions in groups.items():
        group = [leaves[position] for position in positions]
        copies, turn = _in_turn(group, _if_typed_like(awaited.get(owner), group[-1]), turn)
        for position, copy in zip(positions, copies, strict=True):
            leaves[position] = copy
    return treedef.unflatten(leaves)


@jax.jit
def _in_turn(leaves: list[Stored], grad: Array | None, turn: Turn) -> tuple[list[Array], Turn]:
    copies, turn = jax.lax.cond(turn > 0, _take, _never, leaves, grad, turn)
    # XLA can fuse neither step, so they hold the next turn back until this one's work is done.
    turn = turn / jnp.sqrt(turn)
    return copies, jax.lax.cond(turn > 0, lambda turn: turn / turn, jnp.negative, turn)


def _take(leaves: list[Stored], _: Array | None, turn: Turn) -> tuple[list[Array], Turn]:
    return [dequantize(leaf) if is_quantized(leaf) else leaf for leaf in leaves], turn / turn


def _never(leaves: list[Stored], grad: Array | None, turn: Turn) -> tuple[list[Array], Turn]:
    """Unlike `_take`, or the `cond` would be removed. It reads `grad`, or that would be."""
    copies = [-(x["int8_codes"].astype(jnp.bfloat16) if is_quantized(x) else x) for x in leaves]
    if grad is not None:
        copies[-1] += jax.lax.stop_gradient(grad).astype(copies[-1].dtype)
    return copies, turn


def _if_typed_like(grad: Leaf, leaf: Stored) -> Array | None:
    """The gradient, if adding it to `leaf` changes no type and moves no data."""
    if not isinstance(grad, jax.Array) or (own := type_of(grad)).kind != Kind.FLOAT:
        return None
    like = type_of(leaf["int8_codes"] if is_quantized(leaf) else leaf)
    return grad if dataclasses.replace(own, dtype=like.dtype, weak_type=False) == like else None


def _is_large_and_narrow(leaf: Stored) -> bool:
    if is_quantized(leaf):
        leaf = leaf["int8_codes"]
    if not isinstance(leaf, jax.Array) or leaf.dtype.itemsize > 2 or leaf.dtype == bool:
        return False
    size = math.prod(leaf.shape)
    return not export.is_symbolic_dim(size) and size >= _SMALLEST
