"""Measuring which state leaves stall in half precision, against a float32 run."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from .._codecs.plan import half_precision_paths
from .._core.tracing import trace
from .._core.types import Optimizer, aval_of
from .._optim.frozen import default_grads
from .._optim.stabilize import stabilize
from .mixes import Keywords, Mix, extra_arguments, retyped

# The gradient is 1, then falls to 1/8. Both are exact in every float dtype.
_STEPS, _FALLEN = 2000, 0.125
_TOLERANCE = 0.2


def stalled_leaves(tx: Optimizer, params: PyTree, mix: Mix, keywords: Keywords) -> tuple[str, ...]:
    """The half-precision leaves whose mean magnitude ends far from that of float32 state."""
    small = _small_copy(tx, retyped(params, mix.params))
    narrow = half_precision_paths(trace(stabilize(tx).init, small).result)
    if not narrow:
        return ()
    actual, expected = (
        _run(stabilize(tx, state_dtype=dtype), small, mix, keywords)
        for dtype in (None, jnp.float32)
    )

    def stalls(keys: Any) -> bool:
        got, want = actual[keys], expected[keys]
        near = abs(got - want) <= _TOLERANCE * want + 1e-6
        return bool(np.any(np.isfinite(want) & ~near))

    return tuple("state" + jax.tree_util.keystr(keys) for keys in narrow if stalls(keys))


def _small_copy(tx: Optimizer, params: PyTree) -> PyTree:
    """Shrinks each axis, but not so far that Adafactor and the like change their layout."""

    def shrunk(most: int) -> PyTree:
        def shrink(x: Any) -> Any:
            if aval_of(x) is None:
                return x
            return jax.ShapeDtypeStruct(tuple(min(n, most) for n in x.shape), x.dtype)

        return jax.tree.map(shrink, params)

    def layout(tree: PyTree) -> list[bool]:
        state = trace(stabilize(tx).init, tree).result
        return [getattr(leaf, "size", 1) == 1 for leaf in jax.tree.leaves(state)]

    return shrunk(4) if layout(shrunk(4)) == layout(params) else shrunk(128)


def _run(tx: Optimizer, structs: PyTree, mix: Mix, keywords: Keywords) -> dict[Any, Any]:
    """Each leaf's mean magnitude before and after the fall.

    The parameters stay fixed, so that their own rounding is not blamed on the state.
    """
    params = jax.tree.map(
        lambda x: x if aval_of(x) is None else jnp.ones(x.shape, x.dtype), structs
    )

    def step(state: PyTree, size: Any) -> tuple[PyTree, None]:
        def loss(p: PyTree) -> Any:  # its gradient at `params` is `size`
            offsets = [
                jnp.real(x).astype(jnp.float32) - 1 for x in jax.tree.leaves(default_grads(p))
            ]
            return 1 + sum(jnp.sum(size * d + d * d / 2) for d in offsets)

        like = retyped(default_grads(params), mix.grads)
        grads = jax.tree.map(lambda x: jnp.full(x.shape, size, x.dtype), like)
        extra = extra_arguments(keywords, loss, params, grads, mix)
        return tx.update(grads, state, params, **extra)[1], None

    def phase(state: PyTree, size: Any) -> tuple[PyTree, dict[Any, Any]]:
        state, _ = jax.lax.scan(step, state, jnp.full(_STEPS, size))
        return state, jax.tree.map(_mean_magnitude, state)

    with jax.disable_jit(False):
        _, means = jax.lax.scan(phase, tx.init(params), jnp.array([1, _FALLEN], jnp.float32))
    return {keys: np.asarray(mean) for keys, mean in jax.tree.leaves_with_path(means)}


def _mean_magnitude(leaf: Any) -> Any:
    is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
    return jnp.abs(leaf).astype(jnp.float32).mean() if is_float else None
