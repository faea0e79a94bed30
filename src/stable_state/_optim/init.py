"""The `init` of a stabilized optimizer."""

import jax
import optax
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from .._cast.enforce import made_strong, promote
from .._cast.placement import (
    place_beside,
    replicated_shardings,
    shard_like_parameters,
    vary_beside,
    without_shared_buffers,
)
from .._cast.rounding import Key, Noise, noise_from, start_noise
from .._codecs.eight_bit import Coded
from .._codecs.fields import with_places
from .._codecs.selection import Selection
from .._codecs.storage import EightBitState, Wrapper, encode_new, is_unit, is_wrapper, wrap
from .._codecs.weights import zero_residuals
from .._core.tracing import Failure, attempt
from .._core.trees import by_path
from .._core.types import Optimizer, default_float, dtype_of, is_concrete, is_half
from .._step.packing import pack, unpack
from .cautions import (
    warn_of_accumulators,
    warn_of_half_precision,
    warn_of_unseen_dtypes,
    warn_of_unshardable_scales,
    warn_of_wide_leaves,
    warn_of_widened_leaves,
)
from .nesting import enclosure, is_enclosed
from .options import Options, Weights, check_available
from .probes import InnerInit
from .state_check import note_formats


def init_state(tx: Optimizer, options: Options, key: Key | None, params: PyTree) -> optax.OptState:
    """Traces the inner `init` as far as is needed, then calls it, then wraps its state."""
    check_available(options.state_dtype)
    inner, dtype = InnerInit(tx, params), options.compute_dtype
    if inner.is_promoted_by(default_float()):
        inner.learn_wide_dtypes()
    changed = [] if is_enclosed() else inner.changed_by_promotion(dtype)
    selection = inner.selection(options) if options.chooses_formats else Selection()

    # The seed is computed first, so that its temporary memory is free again for the state.
    noise = None
    if options.wrapper is not None:
        noise = noise_from(inner.floats) if key is None else start_noise(key)
    made = _Made(inner, options)
    if selection is None:
        wide = made.wide_state(inner.floats)
        selection = inner.selection_from(wide, options)
        stored = made.encoded(wide, selection)
    else:
        stored = made.stored_state(selection)

    if options.protects_weights:
        enclosure().protected_inside.update(dict.fromkeys(by_path(inner.floats), options.weights))
    warn_of_wide_leaves(selection)
    warn_of_accumulators(stored, selection, options)
    warn_of_unshardable_scales(stored, inner.floats)
    if not is_enclosed():
        warn_of_widened_leaves([k for k in made.pinned if k not in selection.formats], options)
        warn_of_half_precision(tx, options, inner.floats, stored, made.protected_inside)
        warn_of_unseen_dtypes(changed, dtype)
    if dtype is not None:
        note_formats(inner.known, options, stored)

    state = _wrapped(stored, inner, options, noise)
    return without_shared_buffers(place_beside(state, params), params)


class _Made:
    """The one real call to the inner `init`, and what it showed.

    Attributes:
        pinned: The leaves that the optimizer made in half precision from promoted parameters.
        protected_inside: The weights that a nested `stabilize` was asked to protect.
    """

    def __init__(self, inner: InnerInit, options: Options) -> None:
        self._inner, self._options = inner, options
        self.pinned: list[KeyPath] = []
        self.protected_inside: dict[KeyPath, Weights] = {}

    def wide_state(self, floats: PyTree) -> PyTree:
        """Returns the inner state, strongly typed and in at least the dtype of the arithmetic."""
        inner, dtype = self._inner, self._options.compute_dtype
        state = made_strong(inner.call(floats, dtype, self.protected_inside))
        inner.known.is_wrapped = is_wrapper(state)
        if not inner.is_promoted_by(default_float()):
            inner.known.note_wide_state(jax.tree.leaves(state))
        if dtype is not None:
            half = [place for place, leaf in with_places(state) if is_half(dtype_of(leaf))]
            self.pinned = [place.keys for place in half if not any(map(_wraps, place.containers))]
            state = promote(state, dtype)
        return shard_like_parameters(vary_beside(state, floats), floats)

    def encoded(self, wide: PyTree, selection: Selection) -> PyTree:
        if not selection.formats:
            return wide
        self._options.check_formats(selection.formats.values())
        leaves = [
            encode_new(leaf, selection.formats.get(place.keys, "wide"), place)
            for place, leaf in with_places(wide)
        ]
        return jax.tree.structure(wide).unflatten(leaves)

    def stored_state(self, selection: Selection) -> PyTree:
        """Builds narrow state in one compiled program, so that the float32 state never exists."""
        floats = self._inner.floats

        def build(floats: PyTree) -> PyTree:
            return self.encoded(self.wide_state(floats), selection)

        concrete = any(map(is_concrete, jax.tree.leaves(floats)))
        if not selection.formats or not concrete or len(replicated_shardings(floats)) > 1:
            return build(floats)
        program = jax.jit(lambda floats: pack(build(floats)), keep_unused=True)
        if not self._inner.known.masks.has_foreign_code:
            return unpack(program(floats))
        # An `init` that keeps its parameters would be left with tracers, so it is run eagerly.
        with jax.checking_leaks():
            traced = attempt(lambda: program.trace(floats))
        return (
            build(floats)
            if isinstance(traced, Failure)
            else unpack(traced.lower().compile()(floats))
        )


def _wraps(container: type) -> bool:
    return issubclass(container, Wrapper)


def _wrapped(stored: PyTree, inner: InnerInit, options: Options, noise: Noise | None) -> PyTree:
    kind, floats = options.wrapper, inner.floats
    if kind is None or noise is None:
        return stored
    if callable(options.store):
        # Only now do we know whether the function chose "8bit". `tree_map_params` calls `init`
        # on an empty placeholder, and must then get the same class as the real state has.
        if jax.tree.leaves(floats):
            has_codes = any(isinstance(x, Coded) for x in jax.tree.leaves(stored, is_unit))
            inner.known.results["wrapper", options] = EightBitState if has_codes else kind
        kind = (
            kind if kind is EightBitState else inner.known.results.get(("wrapper", options), kind)
        )
    residuals = None
    if options.residual_dtype is not None:
        residuals = vary_beside(zero_residuals(floats, options.residual_dtype), floats)
        residuals = shard_like_parameters(residuals, floats)
    state = wrap(kind, stored, noise, residuals)
    return state._replace(inner=shard_like_parameters(state.inner, floats))
