"""Replacing or refusing a derivative that would be wrong."""

import functools
from collections.abc import Callable

import jax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, PyTree

from ..pytrees.types import is_inexact

Function = Callable[..., list[Array]]


def differentiated_as(original: Function, rewritten: Function) -> Function:
    """Returns a function that computes `rewritten`, but is differentiated as `original`.

    Opening a call loses its custom derivative, and a barrier cannot take a tangent on the host.
    """
    function = jax.custom_jvp(lambda *inputs: rewritten(*inputs))

    def derivative(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> PyTree:
        moving = {i: x for i, x in enumerate(tangents) if type(x) is not SymbolicZero}

        def of_moving(given: dict[int, Array]) -> list[Array]:
            return original(*[given.get(i, x) for i, x in enumerate(primals)])

        results, changes = jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))
        # `jvp` forgets the memory space of an integer's tangent.
        return results, [
            change if is_inexact(x) else SymbolicZero(jax.typeof(x).to_tangent_aval())
            for x, change in zip(results, changes, strict=True)
        ]

    function.defjvp(derivative, symbolic_zeros=True)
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
