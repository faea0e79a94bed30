"""Replacing or refusing a derivative that would be wrong."""

import functools
from collections.abc import Callable

import jax
from jaxtyping import Array

Function = Callable[..., list[Array]]


def differentiated_as(original: Function, rewritten: Function) -> Function:
    """Returns a function that computes `rewritten`, but is differentiated as `original`.

    Opening a call loses its custom derivative, and a barrier cannot take a tangent on the host.
    """
    function = jax.custom_jvp(lambda *inputs: rewritten(*inputs))
    function.defjvp(lambda primals, tangents: jax.jvp(original, primals, tangents))
    return function


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def refusing_derivatives(x: Array, error: type[Exception], message: str) -> Array:
    """Returns `x`, and raises this error if it is differentiated."""
    return x


@refusing_derivatives.defjvp
def _refuse(
    error: type[Exception], message: str, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    raise error(message)
