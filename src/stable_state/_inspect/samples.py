"""The small parameters and the gradients that a trial run is fed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from .._cast.rounding import nearest
from .._codecs.conversion import plain_state
from .._core.tracing import Failure, try_trace
from .._core.types import BFLOAT16, FLOAT32, Leaf, Optimizer, aval_of, is_inexact
from .mixes import Mix

_TYPICAL_WEIGHT = 0.05  # for parameters that are given without values


def gradients(like: list[Leaf], key: Array, sizes: Float[Array, "3"]) -> list[Array]:
    """Leaves of one shape share a gradient, rounded to bfloat16 to be the same in any dtype."""

    @functools.cache
    def draw(shape: tuple[int, ...]) -> Array:
        noise = correlated = jax.random.normal(key, shape, FLOAT32)
        for axis, size in enumerate(shape):
            rotation = np.linalg.qr(np.random.default_rng(size).normal(size=(size, size)))[0]
            mixing = (rotation * np.logspace(0, -2.5, size)).astype(np.float32)
            correlated = jnp.moveaxis(jnp.tensordot(mixing, correlated, (1, axis)), 0, axis)
        return nearest(sizes[0] + sizes[1] * noise + sizes[2] * correlated, BFLOAT16)

    return [draw(x.shape).astype(x.dtype) for x in like]


def small_copy(tx: Optimizer, params: PyTree, mix: Mix) -> PyTree:
    """Shrinks each axis, but not so far that the optimizer changes its state's layout."""
    typed = mix.retyped_params(params)

    def shrunk(most: int) -> PyTree:
        def shrink(x: Leaf) -> Leaf:
            if aval_of(x) is None:
                return x
            limits = [4] * (len(x.shape) - 2) * (most <= 16) + [most] * len(x.shape)
            return jax.ShapeDtypeStruct(tuple(map(min, x.shape, limits)), x.dtype)

        return jax.tree.map(shrink, typed)

    def layout(tree: PyTree) -> list[bool] | None:
        state = try_trace(lambda p: plain_state(tx.init(p)), tree)
        if isinstance(state, Failure):
            return None
        return [getattr(leaf, "size", 1) == 1 for leaf in state.leaves.values()]

    def filled(struct: Leaf, given: Leaf) -> Leaf:
        if not is_inexact(struct):
            return struct if aval_of(struct) is None else jnp.zeros(struct.shape, struct.dtype)
        if not mix.as_given:
            return jnp.ones(struct.shape, struct.dtype)
        readable = getattr(given, "is_fully_addressable", True)
        if isinstance(given, jax.ShapeDtypeStruct) or not readable:
            return jnp.full(struct.shape, _TYPICAL_WEIGHT, struct.dtype)
        return jnp.asarray(np.asarray(given)[tuple(map(slice, struct.shape))], struct.dtype)

    structs = shrunk(16) if layout(shrunk(16)) == layout(typed) else shrunk(128)
    if layout(structs) is None:  # the optimizer was built for these shapes alone
        structs = typed
    return jax.tree.map(filled, structs, params)
