"""Applying float32 steps to half-precision weights without losing the small ones.

The user's code adds the update to the weight, and that sum is rounded where we cannot influence
it. So we choose the new weight here, and return its difference from the old weight as the update.
Adding that difference gives exactly the chosen weight.

A step that takes more than half of a weight away leaves a difference with too many digits for the
weight's dtype. Then the step is rounded instead of the new weight, and the sum is again exact.

With `weights="compensated"`, the part of a step that rounding removed is kept in a residual. The
residual is stored as a fraction of the weight's last bit (ULP). Float32 master weights would go
stale if the user edited the weights, whereas a residual is then wrong by half a ULP at most.

For example, the ULP of the bfloat16 weight 1.0 is 2**-7. A step of 2**-10 leaves the weight as it
is, and adds an eighth of a ULP to the residual: 8192 in an int16 residual, which counts 65536ths.
The fifth such step moves the weight to 1 + 2**-7, and leaves a residual of minus three eighths.
"""

import dataclasses
from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath
from jaxtyping import Array, Float, Int, PyTree

from ..._core.casting.leaves import convert
from ..._core.pytrees.paths import Names, by_names, names_of
from ..._core.pytrees.types import BFLOAT16, FLOAT32, INT8, DType, Leaf, type_of
from .rounding import (
    Floats,
    Noise,
    Stream,
    marked_like,
    nearest,
    power_of_two,
    stochastic,
    streams,
    to_float32,
    ulp,
    uniform,
    unmarked,
)

Weight = Float[Array, "*shape"]
Residual = Int[Array, "*shape"]

_FIRST_STREAM = 1 << 30  # The weights' streams of noise count up from here, and the state's from 0.


def zero_residuals(params: PyTree, protected: Collection[Names], dtype: DType) -> PyTree:
    def zeros(keys: KeyPath, leaf: Leaf) -> Residual | None:
        return jnp.zeros_like(leaf, dtype) if names_of(keys) in protected else None

    return jax.tree.map_with_path(zeros, params)


def with_residuals(params: PyTree, residuals: dict[Names, Residual]) -> PyTree:
    """Returns `params`, with master weights in place of the weights that have a residual."""

    def add(keys: KeyPath, weight: Leaf) -> Leaf:
        residual = residuals.get(names_of(keys))
        return weight if residual is None else master(weight, residual)

    return jax.tree.map_with_path(add, params) if residuals else params


def round_onto_weights(
    updates: PyTree, weights: dict[Names, Weight], residuals: PyTree, noise: Noise
) -> tuple[PyTree, PyTree]:
    """Returns updates that these half-precision weights take exactly, and the new residuals."""
    steps = by_names(updates)
    kept = by_names(residuals)
    paths = [names for names in steps if names in weights]
    numbers = range(_FIRST_STREAM, _FIRST_STREAM + len(paths))
    for names, stream in zip(paths, streams(noise, numbers), strict=True):
        steps[names], residual = _round_step(weights[names], steps[names], kept.get(names), stream)
        if residual is not None:
            kept[names] = residual
    return (
        jax.tree.structure(updates).unflatten(steps.values()),
        jax.tree.structure(residuals).unflatten(kept.values()),
    )


@jax.jit
def master(weight: Weight, residual: Residual) -> Floats:
    """Returns the float32 value that a weight and its residual stand for together."""
    plain, parts = _sharded_alike(weight, residual)
    wide = _with_gradient_of(_stored_value(plain), plain.astype(FLOAT32))
    part = ulp(wide, weight.dtype) / _parts_per_ulp(residual.dtype)
    if weight.dtype == BFLOAT16:
        # A bfloat16 weight is exactly zero only if someone set it, so ignore its residual.
        part = jnp.where(wide == 0, 0, part)
    value = wide + parts.astype(FLOAT32) * part
    return marked_like(value, weight) if type_of(value).spec == type_of(weight).spec else value


def _stored_value(weight: Weight) -> Floats:
    """Returns the weight in float32.

    If the weight was cast from float32 in the same `jit`, XLA's GPU backend drops both casts. So
    it is widened in a way that XLA keeps: https://github.com/openxla/xla/issues/41605.
    """
    weight = jax.lax.stop_gradient(weight)
    if weight.dtype == BFLOAT16:
        bits = jax.lax.bitcast_convert_type(weight, jnp.uint16).astype(jnp.uint32)
        return jax.lax.bitcast_convert_type(bits << 16, FLOAT32)
    return nearest(weight.astype(FLOAT32), weight.dtype)


def convert_residual(residual: Residual, dtype: DType) -> Residual:
    if residual.dtype == dtype:
        return residual
    ratio = _parts_per_ulp(dtype) / _parts_per_ulp(residual.dtype)
    return _clipped(jnp.round(jnp.asarray(residual, FLOAT32) * ratio), dtype)


@jax.jit
def _round_step(
    weight: Weight, step: Float[Array, "..."], residual: Residual | None, stream: Stream
) -> tuple[Weight, Residual | None]:
    """Returns one weight's update, and its new residual."""
    arrays = (weight, step) if residual is None else (weight, step, residual)
    old, wanted, *residuals = _sharded_alike(*arrays)
    old = jax.lax.stop_gradient(old)
    wanted = to_float32(wanted)
    size = jax.lax.stop_gradient(wanted)
    if residual is None:
        update = _stochastic_update(old, size, stream)
    else:
        update, new_residual = _compensated(old, size, residuals[0], stream)
        residual = _placed_like(new_residual, residual)
    update = _with_gradient_of(update, jnp.broadcast_to(wanted, update.shape))
    like = step if type_of(step).spec and step.shape == weight.shape else weight
    return _placed_like(update.astype(weight.dtype), like), residual


def _stochastic_update(weight: Weight, step: Floats, stream: Stream) -> Floats:
    old = _stored_value(weight)
    exact = old + step
    step_is_coarser = power_of_two(step) > power_of_two(exact)
    rounded = stochastic(jnp.where(step_is_coarser, step, exact), stream, weight.dtype)
    return jnp.where(step_is_coarser, rounded, _difference(old, rounded))


def _compensated(
    weight: Weight, step: Floats, residual: Residual, stream: Stream
) -> tuple[Floats, Residual]:
    dtype = weight.dtype
    old = _stored_value(weight)
    exact = master(weight, residual) + step
    # A zero step must change nothing, even if the residual is exactly half a ULP.
    chosen = jnp.where(step == 0, old, nearest(exact, dtype))
    # A step of more than half the weight is itself rounded, and may miss `chosen`. The residual
    # has to be measured from the weight that the user will really get.
    update = nearest(_difference(old, chosen), dtype)
    new = nearest(old + update, dtype)
    parts = (exact - new) / (ulp(new, dtype) / _parts_per_ulp(residual.dtype))
    if residual.dtype == INT8:  # This residual is so coarse that it needs stochastic rounding too.
        parts = jnp.floor(parts + uniform(exact, stream))
    return update, jnp.where(step == 0, residual, _clipped(jnp.round(parts), residual.dtype))


def _sharded_alike(*arrays: Array) -> list[Array]:
    """Gives a weight, its step and its residual one explicit sharding, and unmarks them.

    Under ZeRO-1 the weight is replicated and the others are sharded, and `jnp.where` refuses such
    a mix. The last sharded array decides, so that the weight is sliced and nothing is gathered.
    """
    plain = [unmarked(x) for x in arrays]
    shape = arrays[0].shape
    sharded = [x for x in plain if x.shape == shape and type_of(x).spec]
    return [_placed_like(x, sharded[-1]) if sharded and x.shape == shape else x for x in plain]


def _placed_like(x: Array, like: Array) -> Array:
    """Returns `x` with the explicit sharding of `like`."""
    own = type_of(x)
    other = type_of(like)
    target = dataclasses.replace(own, spec=other.spec, reduced=other.reduced)
    return x if target == own else convert(x, own, dataclasses.replace(target, mesh=other.mesh))


def _difference(old: Floats, new: Floats) -> Floats:
    """Returns `new - old`, except that adding it leaves -0.0 and infinities as they are."""
    return jnp.where(new == old, jnp.where(old == 0, old, 0), new - old)


def _parts_per_ulp(dtype: DType) -> int:
    """Returns the number of parts into which a residual of this dtype divides one ULP.

    With int16, a bfloat16 weight gets all of float32's digits. With int8 the number is 254 and
    not 256, because the residual has to reach half a ULP, or a slow weight would never move.
    """
    return 254 if dtype == INT8 else 1 << 16


def _clipped(parts: Floats, dtype: DType) -> Residual:
    most = jnp.iinfo(dtype).max
    return jnp.clip(parts, -most, most).astype(dtype)


@jax.custom_jvp
def _with_gradient_of(value: Array, other: Array) -> Array:
    """Returns `value`, but is differentiated as if it were `other`."""
    return value


_with_gradient_of.defjvp(lambda primals, tangents: (primals[0], tangents[1]))
