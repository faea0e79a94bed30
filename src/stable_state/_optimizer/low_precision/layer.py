"""Decodes the state, promotes, calls the optimizer, rounds onto the weights, and encodes again."""

import dataclasses
from collections.abc import Callable, Collection, Sequence

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from ..._core.casting.enforce import floats_like, recast
from ..._core.casting.placement import in_memory_spaces, on_device
from ..._core.messages.formatting import spell_leaves
from ..._core.pytrees.diff import ChooseDtype
from ..._core.pytrees.paths import Names, by_names, names_of
from ..._core.pytrees.types import (
    DType,
    Leaf,
    Optimizer,
    dtype_of,
    is_half,
    is_narrower,
    offloaded,
)
from ..formats.eight_bit import ShardAxes, decode
from ..formats.exponents import Groups, Headers, next_headers
from ..formats.fields import Place, with_places
from ..formats.rounding import Key, Noise, Stream, next_noise, streams
from ..formats.small_arrays import map_small_arrays
from ..formats.states import EightBitState, PrecisionState, Wrapper, residuals_of
from ..formats.storage import (
    Stored,
    coded_leaves,
    encode_like,
    is_coded,
    is_stored_leaf,
    unwrap,
    wrap,
)
from ..formats.weights import round_onto_weights, with_residuals
from ..inspection.extra_args import adapt_extra_args
from .fresh_state import fresh_state
from .models import model_of, model_without_params, trained
from .outer_stages import check_outer_stages
from .placeholder import is_placeholder, wrapped_like_mapped_state
from .plan import Plan, Planner
from .promotion import in_dtypes_of_weights, showing_own_dtypes
from .scheduling import one_parameter_at_a_time
from .settings import Settings
from .shards import shard_axes, with_formats_of
from .state_check import check_formats, check_wrapper

Result = tuple[PyTree, optax.OptState]
NarrowLeaves = dict[int, tuple[Place, Stored]]  # by their positions in the stored state


@dataclasses.dataclass(frozen=True)
class LowPrecision:
    """An optimizer that trains half-precision weights, and keeps narrow state, as float32 would.

    Attributes:
        inner: An optimizer that returns its state in the types that it is given.
        promoted: The same as `inner`, for inputs that have been promoted.
        bare: The user's optimizer, which `inner` calls.
        probed: The same as `inner`, but it warns of nothing, so it can be traced unnoticed.
        settings: What the user asked for.
        key: The seed of the rounding noise.
        dtypes_of_updates: Takes the updates, the gradients and the parameters, and chooses the
            dtypes of the updates of unprotected weights.
    """

    inner: Optimizer
    promoted: Optimizer
    bare: Optimizer
    probed: Optimizer
    settings: Settings
    key: Key | None
    dtypes_of_updates: Callable[[PyTree, PyTree, PyTree], ChooseDtype]

    def init(self, params: PyTree) -> optax.OptState:
        if is_placeholder(params):
            return wrapped_like_mapped_state(self.inner.init(params), params, self.settings)
        check_outer_stages(self.settings, params)
        plan = self._planner.plan(params, model_of(params))
        if plan.promotion is None:
            return self.inner.init(params)
        return fresh_state(self.promoted, self._planner.parts, plan, self.key, params)

    def update(
        self, grads: PyTree, state: PyTree, params: PyTree = None, /, *args: object, **extra: PyTree
    ) -> Result:
        plan = self._plan(grads, state, params)
        check_outer_stages(self.settings, grads if params is None else params, plan.protected)
        wide_grads, extra = in_dtypes_of_weights(grads, extra, params, plan.model)
        if plan.promotion is None:
            updates, new = self.inner.update(wide_grads, state, params, *args, **extra)
        else:
            updates, new = self._update(plan, wide_grads, state, params, args, extra)
        is_promoted = plan.promotion is not None or wide_grads is not grads
        return self._narrowed(updates, grads, params) if is_promoted else updates, new

    def _update(
        self,
        plan: Plan,
        grads: PyTree,
        state: PyTree,
        params: PyTree,
        args: tuple[object, ...],
        extra: dict[str, PyTree],
    ) -> Result:
        memory_spaces = offloaded(state)
        state = on_device(state)
        stored, headers = (state, None) if plan.wrapper is None else unwrap(state)
        residuals = None if plan.wrapper is None else residuals_of(state)
        noise = None if plan.wrapper is None else state.noise
        items = with_places(stored, is_stored_leaf)
        check_formats(plan, items)
        narrow = {i: item for i, item in enumerate(items) if names_of(item[0].keys) in plan.formats}

        readable = stored
        weights = params
        if residuals is not None:
            readable, (weights, residuals) = one_parameter_at_a_time(
                stored, (params, residuals), grads
            )
        elif plan.formats:
            readable, _ = one_parameter_at_a_time(stored, None, grads)
        masters = with_residuals(weights, _protected(residuals, plan))
        updates, new = self._call(
            plan, grads, _decoded(readable, narrow, plan), masters, params, args, extra
        )

        if plan.protected:
            assert noise is not None
            protected = _protected(weights, plan)
            updates, residuals = round_onto_weights(updates, protected, residuals, noise)

        drawn = [None] * len(narrow)
        if noise is not None and self.settings.rounding != "nearest":
            drawn = streams(noise, list(narrow))
        new = _encoded(new, stored, narrow, drawn)
        if noise is not None:
            if headers is not None:
                axes = shard_axes(stored, self.settings.shard_axes)
                headers = _next_headers(headers, new, noise, axes)
            new = wrap(type(state), new, next_noise(noise), residuals, headers)
        return updates, in_memory_spaces(new, memory_spaces)

    @property
    def _planner(self) -> Planner:
        return Planner(self.bare, self.probed, self.settings)

    def _plan(self, grads: PyTree, state: PyTree, params: PyTree) -> Plan:
        """Returns the plan, which the call must fit."""
        evidence = jax.tree.leaves((grads, state) if params is None else params)
        is_wide = not any(is_half(dtype_of(leaf)) for leaf in evidence)
        if is_wide and not self.settings.names_a_precision and not isinstance(state, Wrapper):
            return Plan({})

        weights = trained(grads, params)
        if params is None:
            plan = self._planner.plan(grads, model_without_params(self.settings, grads, state))
            may_be_protected = isinstance(state, PrecisionState | EightBitState)
            if plan.protected or (may_be_protected and self.settings.may_protect):
                raise _needs_params(grads, plan.protected or plan.model)
        else:
            plan = self._planner.plan(weights, model_of(weights))
        if callable(self.settings.store) and jax.sharding.get_abstract_mesh().manual_axes:
            plan = with_formats_of(state, plan)
        check_wrapper(plan, self._planner.parts, self.settings, state, weights)
        return plan

    def _call(
        self,
        plan: Plan,
        grads: PyTree,
        state: PyTree,
        masters: PyTree,
        params: PyTree,
        args: tuple[object, ...],
        extra: dict[str, PyTree],
    ) -> Result:
        promotion = plan.promotion
        assert promotion is not None
        wide_grads = promotion(grads)
        wide_params = promotion(masters)
        is_altered = wide_grads is not grads or wide_params is not params
        restore = (lambda tree: floats_like(tree, params)) if is_altered else None
        extra = adapt_extra_args(extra, grads, promotion, restore)
        with showing_own_dtypes(self._planner.parts, plan.model):
            return self.promoted.update(wide_grads, state, wide_params, *args, **extra)

    def _narrowed(self, updates: PyTree, grads: PyTree, params: PyTree) -> PyTree:
        """Undoes the promotion of the updates that have not been rounded onto a weight."""
        wanted = self.dtypes_of_updates(updates, grads, params)

        def choose(position: int, own: DType) -> DType | None:
            dtype = wanted(position, own)
            return dtype if is_narrower(dtype, own) else None

        return recast(updates, choose)


def _needs_params(grads: PyTree, names: Collection[Names]) -> ValueError:
    return ValueError(
        f"stabilize needs the weights. If {spell_leaves('params', grads, names)} are in half "
        "precision, their steps round away unless it rounds them onto the weights. Call "
        "update(grads, state, params). If all weights are float32, or to accept that loss, you can "
        'pass weights="nearest" instead.'
    )


def _protected(tree: PyTree, plan: Plan) -> dict[Names, Leaf]:
    """Returns the leaves of `tree` that belong to protected weights."""
    return {names: leaf for names, leaf in by_names(tree).items() if names in plan.protected}


def _decoded(stored: PyTree, narrow: NarrowLeaves, plan: Plan) -> PyTree:
    """Returns the state in the dtype that the optimizer computes in."""
    assert plan.promotion is not None
    leaves, treedef = jax.tree.flatten(stored, is_stored_leaf)
    coded = [i for i in narrow if is_coded(leaves[i])]
    values = map_small_arrays(decode, [(leaves[i],) for i in coded])
    decoded = dict(zip(coded, values, strict=True))
    for position in narrow:
        value = decoded.get(position, leaves[position])
        leaves[position] = jnp.asarray(value, plan.promotion.dtype)
    return treedef.unflatten(leaves)


def _encoded(
    new: PyTree, stored: PyTree, narrow: NarrowLeaves, drawn: Sequence[Stream | None]
) -> PyTree:
    """Returns `new` in the formats of `stored`. A leaf with no stream rounds to the nearest."""
    treedef = jax.tree.structure(stored, is_stored_leaf)
    leaves = treedef.flatten_up_to(new)
    encoded = encode_like([leaves[i] for i in narrow], list(narrow.values()), drawn)
    for position, leaf in zip(narrow, encoded, strict=True):
        leaves[position] = leaf
    return treedef.unflatten(leaves)


def _next_headers(headers: Headers, stored: PyTree, noise: Noise, axes: ShardAxes) -> Headers:
    places, coded = coded_leaves(stored)
    arrays = [leaf.codes for leaf in coded]
    return next_headers(headers, arrays, Groups.of(places, arrays), noise[..., 2], axes)
