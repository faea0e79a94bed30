"""Which leaves of the parameters can be trained, and what their gradients look like."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from ..._core.pytrees.types import Leaf, is_inexact, is_python_scalar


def trainable(params: PyTree) -> PyTree:
    """Returns the float leaves, with `None` for the others.

    Python floats become weakly typed arrays, because many optimizers ask each leaf for its shape.
    """
    if all(is_inexact(x) and not is_python_scalar(x) for x in jax.tree.leaves(params)):
        return params

    def as_array(leaf: Leaf) -> Leaf:
        if not is_inexact(leaf):
            return None
        return jnp.asarray(leaf) if is_python_scalar(leaf) else leaf

    return jax.tree.map(as_array, params)


def fast_weights(params: PyTree) -> PyTree:
    """Returns the part of the parameters that has gradients. Lookahead keeps a second copy."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def default_grads(params: PyTree) -> PyTree:
    """Returns a tree with the types that the gradients of `params` would have."""
    return trainable(fast_weights(params))
