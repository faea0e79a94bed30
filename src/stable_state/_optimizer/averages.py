"""`incremental_update`, a moving average that does not stall in half precision."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, PyTree

from .._core.pytrees.types import Leaf, dtype_of, is_half, is_inexact, is_python_scalar
from .cast_like import cast_like
from .formats.rounding import Key, check_key

Tree = TypeVar("Tree")


def incremental_update(new: PyTree, old: Tree, step_size: ArrayLike, *, key: Key) -> Tree:
    """Like `optax.incremental_update`, but a half-precision average moves by small steps too.

    The average is computed in at least float32, and rounded stochastically into the dtypes of
    `old`. Leaves that are not float arrays, such as counters and functions, are taken from `new`.

    Args:
        new: The latest values, such as the weights. They may be wider than `old`.
        old: The average so far, such as a target network.
        step_size: The weight of `new`, from 0 to 1.
        key: A random key or an integer seed. Use a new one on each step.

    Returns:
        `step_size * new + (1 - step_size) * old`, in the types of `old`.

    Raises:
        ValueError: If the trees differ in structure.

    Examples:
        >>> old = jnp.ones(10_000, jnp.bfloat16)
        >>> average = ss.incremental_update(2 * old, old, 0.002, key=0)
        >>> round(average.mean(dtype=jnp.float32).item(), 3)
        1.002
    """
    check_key(key)

    def widened(x: Leaf) -> Leaf:
        return jnp.asarray(x, jnp.float32) if is_half(dtype_of(x)) else x

    rate = widened(step_size)

    def average(latest: Leaf, previous: Leaf) -> Leaf:
        if not is_inexact(previous) or is_python_scalar(previous):
            return latest
        return rate * widened(latest) + (1.0 - rate) * widened(previous)

    return cast_like(jax.tree.map(average, new, old), old, key=key)
