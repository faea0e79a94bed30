"""Landing float32 steps on half-precision weights without losing the small ones.

The caller adds the update to the weight, and that sum is rounded out of our sight. So the new
weight is chosen here, and the update is the difference, which the sum then lands on exactly.

A residual is what rounding took off a weight, as a share of the gap between that weight's
neighbours. A float32 copy would go stale when the user edits the weights; a share does not.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from .._cast.rounding import (
    Floats,
    Noise,
    Stream,
    marked_like,
    nearest,
    spacing,
    stochastic,
    streams,
    to_float32,
    uniform,
    unmarked,
)
from .._core.trees import by_path, with_leaves
from .._core.types import BFLOAT16, FLOAT32, INT8, DType, Leaf, dtype_of, is_half

Weight = Float[Array, "*shape"]
Residual = Int[Array, "*shape"]

_FIRST_STREAM = 1 << 30  # clear of those of the state's leaves


def zero_residuals(params: PyTree, dtype: DType) -> PyTree:
    def zeros(leaf: Leaf) -> Residual | None:
        return jnp.zeros_like(leaf, dtype) if is_half(dtype_of(leaf)) else None

    return jax.tree.map(zeros, params)


def with_residuals(params: PyTree, residuals: PyTree) -> PyTree:
    """The weights that have a residual, in float32 and with it added."""
    if residuals is None:
        return params
    weights = by_path(params)
    pairs = by_path(residuals).items()
    return with_leaves(params, {keys: master(weights[keys], residual) for keys, residual in pairs})


def round_onto_weights(
    updates: PyTree, params: PyTree, residuals: PyTree, noise: Noise
) -> tuple[PyTree, PyTree]:
    """The updates in their weights' dtypes, and the new residuals."""
    weights, kept, steps = by_path(params), by_path(residuals), by_path(updates)
    paths = [keys for keys in steps if is_half(dtype_of(weights.get(keys)))]
    numbers = range(_FIRST_STREAM, _FIRST_STREAM + len(paths))
    for keys, stream in zip(paths, streams(noise, numbers), strict=True):
        steps[keys], residual = _land(weights[keys], steps[keys], kept.get(keys), stream)
        if residual is not None:
            kept[keys] = residual
    return (
        jax.tree.structure(updates).unflatten(steps.values()),
        jax.tree.structure(residuals).unflatten(kept.values()),
    )


@jax.jit
def master(weight: Weight, residual: Residual) -> Floats:
    wide = unmarked(weight).astype(FLOAT32)
    unit = spacing(wide, weight.dtype) / _shares(residual.dtype)
    if weight.dtype == BFLOAT16:  # nothing that matters rounds to its zero, so that was set
        unit = jnp.where(wide == 0, 0, unit)
    return marked_like(wide + unmarked(residual).astype(FLOAT32) * unit, weight)


def convert_residual(residual: Residual, dtype: DType) -> Residual:
    if residual.dtype == dtype:
        return residual
    ratio = _shares(dtype) / _shares(residual.dtype)
    return _clipped(jnp.round(jnp.asarray(residual, FLOAT32) * ratio), dtype)


@jax.jit
def _land(
    weight: Weight, step: Float[Array, "..."], residual: Residual | None, stream: Stream
) -> tuple[Weight, Residual | None]:
    """The update to return, and the new residual."""
    old, wanted = jax.lax.stop_gradient(unmarked(weight)), to_float32(unmarked(step))
    step, start = jax.lax.stop_gradient(wanted), old.astype(FLOAT32)
    if residual is None:
        update = _difference(start, stochastic(start + step, stream, weight.dtype))
    else:
        update, residual = _compensated(old, step, unmarked(residual), stream)
        residual = marked_like(residual, weight)
    update = _with_gradient_of(update, jnp.broadcast_to(wanted, update.shape))
    return marked_like(update.astype(weight.dtype), weight), residual


def _compensated(
    weight: Weight, step: Floats, residual: Residual, stream: Stream
) -> tuple[Floats, Residual]:
    dtype, old, exact = weight.dtype, weight.astype(FLOAT32), master(weight, residual) + step
    # A residual of half a gap could flip the weight on a zero step.
    chosen = jnp.where(step == 0, old, nearest(exact, dtype))
    # Where the step is larger than the weight, the difference is itself rounded.
    update = nearest(_difference(old, chosen), dtype)
    new = nearest(old + update, dtype)
    shares = (exact - new) / (spacing(new, dtype) / _shares(residual.dtype))
    if residual.dtype == INT8:  # so coarse that it needs stochastic rounding of its own
        shares = jnp.floor(shares + uniform(exact, stream))
    return update, jnp.where(step == 0, residual, _clipped(jnp.round(shares), residual.dtype))


def _difference(old: Floats, new: Floats) -> Floats:
    """Adding +0 to -0 would change a bit, and inf - inf is not zero."""
    return jnp.where(new == old, jnp.where(old == 0, old, 0), new - old)


def _shares(dtype: DType) -> int:
    """Into how many a gap is cut.

    With 16 bits a bfloat16 weight has all of float32's digits. With 8, half a gap has to be
    within reach, or a slow weight would stick just short of it.
    """
    return 254 if dtype == INT8 else 1 << 16


def _clipped(shares: Floats, dtype: DType) -> Residual:
    most = jnp.iinfo(dtype).max
    return jnp.clip(shares, -most, most).astype(dtype)


@jax.custom_jvp
def _with_gradient_of(value: Array, other: Array) -> Array:
    return value


_with_gradient_of.defjvp(lambda primals, tangents: (primals[0], tangents[1]))
