"""Keeps XLA's CPU backend from copying all of a narrow state at once.

Both the updates and the new state read the old state. To write a donated buffer in place,
XLA first copies it, and on the CPU it schedules every such copy at the start: as much
temporary memory as the state itself, and over twice the time. Here each parameter's leaves
pass through a `cond` that waits for the one before, so the copies take turns in one buffer
that stays in the cache. No value changes, and no device waits for another.
"""

import collections
import math

import jax
import jax.numpy as jnp
from jax import export
from jaxtyping import Array, Float, PyTree

from .._compat import any_staged
from .plan import Plan

_SMALLEST = 1 << 16  # elements; below this a copy is cheaper than a `cond`


def one_parameter_at_a_time(plan: Plan, state: PyTree, grads: PyTree) -> PyTree:
    if not plan.codecs or not any_staged(jax.tree.leaves((state, grads))):
        return state
    leaves, treedef = plan.treedef.flatten_up_to(state), plan.treedef
    groups = _by_parameter({i: jax.tree.leaves(leaves[i])[-1].shape for i in plan.codecs}, grads)
    if len(groups) < 2 or jax.default_backend() != "cpu":
        return state
    turn = jax.lax.optimization_barrier(jnp.ones((), jnp.float32))  # 1, unknown to XLA
    for positions in groups:
        copies, turn = jax.lax.cond(turn > 0, _take, _never, [leaves[i] for i in positions], turn)
        turn = turn / jnp.sqrt(turn)  # too costly to fuse, so it spaces the turns out
        for position, copy in zip(positions, copies, strict=True):
            leaves[position] = copy
    return treedef.unflatten(leaves)


def _take(leaves: list[Array], turn: Float[Array, ""]) -> tuple[list[Array], Array]:
    return leaves, turn / turn


def _never(leaves: list[Array], turn: Float[Array, ""]) -> tuple[list[Array], Array]:
    return jax.tree.map(
        jnp.negative, leaves
    ), turn  # unlike `_take`, or the `cond` would be removed


def _by_parameter(shapes, grads: PyTree) -> list[list[int]]:
    """State repeats the parameters' tree, so leaves of one shape recur in one order."""
    sharing = collections.Counter(getattr(grad, "shape", ()) for grad in jax.tree.leaves(grads))
    seen = collections.Counter()
    groups = collections.defaultdict(list)
    for position, shape in shapes.items():
        if sharing[shape]:
            size = math.prod(shape)
            if not export.is_symbolic_dim(size) and size >= _SMALLEST:
                groups[shape, seen[shape] % sharing[shape]].append(position)
            seen[shape] += 1
    return list(groups.values())
