"""Keeping a repeated backward pass from overflowing where the first one did not.

On a GPU a scatter-add sums in any order, so two passes can differ in a last bit. The first pass
decides whether the step is taken, as under `apply_if_finite`. If the second one then overflowed,
nothing would keep its infinities out of the weights.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Inexact


@jax.jit
def all_finite(gradient: Inexact[Array, "*shape"]) -> Bool[Array, ""]:
    return jnp.isfinite(gradient).all()


@jax.jit
def as_finite_as_before(
    gradient: Inexact[Array, "*shape"], was_finite: Bool[Array, ""]
) -> Inexact[Array, "*shape"]:
    """Zeroes the elements that are not finite, if the first pass had none."""
    return jnp.where(was_finite & ~jnp.isfinite(gradient), jnp.zeros_like(gradient), gradient)
