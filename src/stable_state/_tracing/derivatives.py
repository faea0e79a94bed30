"""Refusing a derivative that would be wrong."""

import functools

import jax
from jaxtyping import Array


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def refusing_derivatives(x: Array, error: type[Exception], message: str) -> Array:
    """Returns `x`, and raises this error if it is differentiated."""
    return x


@refusing_derivatives.defjvp
def _refuse(
    error: type[Exception], message: str, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    raise error(message)
