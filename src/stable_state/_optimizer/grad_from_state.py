"""`value_and_grad_from_state`, which reuses what a line search has already computed."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from .._core.arguments import check_callable
from .._core.pytrees.paths import by_names, names_of
from .checkpoints.reading import plain_state
from .grad import value_and_grad


def value_and_grad_from_state(
    loss: Callable[..., Array],
) -> Callable[..., tuple[Array, PyTree]]:
    """Like `optax.value_and_grad_from_state`, but for mixed dtypes, any pytree and wrapped state.

    A line search ends with the loss and the gradient at the new weights. They are taken from the
    state if it has them, and computed otherwise, as on the first step.

    Args:
        loss: A function from `(params, *args, **kwargs)` to a scalar.

    Returns:
        A function from `(params, *args, state, **kwargs)` to the loss and its gradient, in the
        types that `value_and_grad` gives. It raises `ValueError` if the optimizer keeps no
        gradient.

    Raises:
        TypeError: If `loss` is not callable.

    Examples:
        >>> w = jnp.ones(2, jnp.bfloat16)
        >>> state = ss.stabilize(optax.lbfgs()).init(w)
        >>> ss.value_and_grad_from_state(jnp.sum)(w, state=state)
        (Array(2, dtype=bfloat16), Array([1, 1], dtype=bfloat16))
    """
    check_callable("loss", loss)

    def reusing(
        params: PyTree, *args: PyTree, state: PyTree, **kwargs: PyTree
    ) -> tuple[Array, PyTree]:
        plain = plain_state(state)
        value = optax.tree_utils.tree_get(plain, "value")
        grad = optax.tree_utils.tree_get(plain, "grad")
        if value is None or grad is None:
            raise ValueError(
                "this state has no value and grad to reuse. Use an optimizer whose line search "
                "keeps them, such as optax.lbfgs, or call stable_state.value_and_grad(loss)"
            )

        def compute() -> tuple[Array, PyTree]:
            return value_and_grad(loss)(params, *args, **kwargs)

        value_type, grad_types = jax.eval_shape(compute)
        stored = by_names(grad)

        def reuse() -> tuple[Array, PyTree]:
            grads = jax.tree.map_with_path(
                lambda keys, like: jnp.asarray(stored[names_of(keys)], like.dtype), grad_types
            )
            return jnp.asarray(value, value_type.dtype), grads

        return jax.lax.cond(jnp.isfinite(value), reuse, compute)

    return reusing
