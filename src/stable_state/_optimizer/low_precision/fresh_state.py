"""Building the state that `init` returns, as a plan describes it."""

import jax
import optax
from jaxtyping import PyTree

from ..._core.casting.placement import replicated_shardings, shard_like_parameters, vary_beside
from ..._core.messages.errors import warn_precision
from ..._core.messages.formatting import spell_paths
from ..._core.pytrees.partition import partition
from ..._core.pytrees.paths import by_names, names_of
from ..._core.pytrees.types import Leaf, Optimizer, dtype_of, is_concrete, is_half
from ..._core.tracing.trace import Failure, attempt
from ..._core.user_steps.packing import pack, unpack
from ..formats.fields import Format, Place, field_name, with_places
from ..formats.rounding import Key, noise_from, start_noise
from ..formats.storage import encode_new, wrap
from ..formats.weights import zero_residuals
from ..inspection.closures import Parts
from ..inspection.parameters import trainable
from .plan import Plan
from .promotion import showing_own_dtypes
from .shards import partly_sharded_axes


def fresh_state(
    inner: Optimizer, parts: Parts, plan: Plan, key: Key | None, params: PyTree
) -> optax.OptState:
    assert plan.promotion is not None
    if plan.wrapper is None:
        return _stored_state(inner, parts, plan, params)

    # The seed is computed first, so that its temporary memory is free again for the state.
    floats = trainable(params)
    trained = [x for names, x in by_names(floats).items() if names not in plan.promotion.frozen]
    noise = noise_from(trained) if key is None else start_noise(key)
    stored = _stored_state(inner, parts, plan, params)
    residuals = None
    if plan.residual_dtype is not None:
        residuals = zero_residuals(floats, plan.protected, plan.residual_dtype)
        residuals = shard_like_parameters(vary_beside(residuals, floats), floats)
    state = wrap(plan.wrapper, stored, noise, residuals)
    return state._replace(inner=shard_like_parameters(state.inner, floats))


def _stored_state(inner: Optimizer, parts: Parts, plan: Plan, params: PyTree) -> PyTree:
    """Builds narrow state in one compiled program, so that the float32 state never exists."""
    arrays, combine = partition(params, is_concrete)
    if not plan.formats or not arrays or len(replicated_shardings(params)) > 1:
        return _encoded_state(inner, parts, plan, params)

    def build(arrays: list[Leaf]) -> PyTree:
        return pack(_encoded_state(inner, parts, plan, combine(arrays)))

    program = jax.jit(build, keep_unused=True)
    if not parts.has_foreign_code:
        return unpack(program(arrays))
    # An `init` that keeps its parameters would be left with tracers, so it is run eagerly.
    with jax.checking_leaks():
        traced = attempt(lambda: program.trace(arrays))
    if isinstance(traced, Failure):
        return _encoded_state(inner, parts, plan, params)
    return unpack(traced.lower().compile()(arrays))


def _encoded_state(inner: Optimizer, parts: Parts, plan: Plan, params: PyTree) -> PyTree:
    promotion = plan.promotion
    assert promotion is not None
    with showing_own_dtypes(parts, plan.model):
        state = inner.init(promotion(params))
    items = with_places(state)
    formats: list[Format | None] = [plan.formats.get(names_of(place.keys)) for place, _ in items]
    pinned = [
        place
        for (place, leaf), format in zip(items, formats, strict=True)
        if is_half(dtype_of(leaf)) and format is None and not promotion.leaves_alone(place, leaf)
    ]
    _warn_of_widened_leaves(pinned, plan)

    leaves, treedef = jax.tree.flatten(promotion.of_state(state))
    axes = partly_sharded_axes([x for x, f in zip(leaves, formats, strict=True) if f == "8bit"])
    for position, ((place, _), format) in enumerate(zip(items, formats, strict=True)):
        if format is not None:
            leaves[position] = encode_new(leaves[position], format, place, axes)
    return treedef.unflatten(leaves)


def _warn_of_widened_leaves(places: list[Place], plan: Plan) -> None:
    if places and plan.promotion is not None:
        paths = [place.keys for place in places]
        warn_precision(
            f"the optimizer asks for half precision in {spell_paths('state', paths)}, but "
            f"stabilize keeps these leaves in {plan.promotion.dtype}, so no memory is saved. "
            "Remove the optimizer's own option (such as mu_dtype or accumulator_dtype), which "
            "rounds to the nearest value, and name the field in store, as in "
            f"store={{{field_name(paths[0]) or 'mu'!r}: jnp.bfloat16}}."
        )
