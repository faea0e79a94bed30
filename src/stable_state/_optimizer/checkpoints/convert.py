"""`convert_state`, which gives any saved state the storage of another."""

import dataclasses
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from ..._core.casting.placement import on_device, shard_like_parameters
from ..._core.messages.errors import DriftError
from ..._core.messages.formatting import MOST_LISTED, join_truncated
from ..._core.pytrees.diff import Drift, describe
from ..._core.pytrees.paths import Names, by_names, names_of, none_paths
from ..._core.pytrees.types import FLOAT32, INT8, Leaf, aval_of, dtype_of, is_half, type_of
from ..._core.tracing.trace import trace
from ..cast_like import cast_like
from ..formats import eight_bit
from ..formats.fields import Place, with_places
from ..formats.rounding import Noise, Stream, start_noise, streams
from ..formats.states import Wrapper, is_wrapper, residuals_of, wrappers_in
from ..formats.storage import (
    Stored,
    array_of,
    decode_to_bfloat16,
    encode_like,
    format_of,
    is_coded,
    is_stored_leaf,
    unwrap,
    without_wrappers,
    wrap,
)
from ..formats.weights import convert_residual
from .reading import is_abstract, plain_state
from .saved import with_wrappers

Tree = TypeVar("Tree")


def convert_state(state: PyTree, like: Tree) -> Tree:
    """Converts an optimizer's state to the storage of `like`.

    The state may come from the bare optimizer, from any setting of `stabilize`, or from any of its
    releases. Leaves are matched by their paths. Sharded state stays sharded, and the state of a
    vmapped ensemble is converted member by member.

    The rounding noise and each weight's residual come from `state` if it has them, and otherwise
    from `like`. So `convert_state(edited_plain_state, state)` loses no training. If only `state`
    has residuals they are dropped, so call `master_weights` first if you need them.

    Args:
        state: The state whose values you want. It may also be the nested dicts and lists that Orbax
            or `flax.serialization.msgpack_restore` returns without a template.
        like: The same optimizer's state under the new setting, usually `tx.init(params)`. Its
            leaves may be `ShapeDtypeStruct`s.

    Returns:
        The values of `state`, with the structure, types and placement of `like`.

    Raises:
        DriftError: If a leaf is missing, is left over, or has another shape.

    Examples:
        >>> tx = ss.stabilize(optax.trace(0.9), state_dtype="8bit")
        >>> saved = {"trace": jnp.ones(2)}
        >>> ss.plain_state(ss.convert_state(saved, tx.init(jnp.zeros(2))))
        TraceState(trace=Array([1., 1.], dtype=float32))
    """
    template = trace(plain_state, like).result
    state = with_wrappers(state, template)
    wrappers = wrappers_in(state)
    residuals = {k: x for w in wrappers.values() for k, x in by_names(residuals_of(w)).items()}
    source = _SavedState(_stored_leaves(state), wrappers, on_device(residuals))
    _check_leaves(source.leaves, template)
    return cast_like(source.stored_like(like, (), None), like)


@dataclasses.dataclass(frozen=True)
class _SavedState:
    """The parts of the saved state, by their paths in the plain state or in the parameters."""

    leaves: dict[Names, Stored]
    wrappers: dict[tuple[Names, int], Wrapper]
    residuals: dict[Names, Leaf]

    def stored_like(self, like: PyTree, at: KeyPath, noise: Noise | None) -> PyTree:
        """Returns the part of the state at the path `at`, wrapped and encoded as `like` is."""
        converted = []
        for position, (place, slot) in enumerate(with_places(like, is_stored_leaf)):
            if is_wrapper(slot):
                converted.append(self._wrapped_like(slot, at + place.keys))
            elif not is_coded(slot) and aval_of(slot) is None:
                converted.append(slot)
            else:
                is_wide = format_of(slot) == "wide"
                stream = None if is_wide or noise is None else streams(noise, [position])[0]
                saved = self.leaves[names_of(at + place.keys)]
                converted.append(_leaf_like(saved, slot, place, stream))
        return jax.tree.structure(like, is_stored_leaf).unflatten(converted)

    def _wrapped_like(self, like: Wrapper, at: KeyPath) -> Wrapper:
        source = self.wrappers.get((names_of(at), 0), like)
        (noise,) = jax.tree.leaves(source.noise)  # NNX boxes it.
        if is_abstract(noise):
            noise = jnp.broadcast_to(start_noise(0), noise.shape)
        noise = jnp.asarray(on_device(noise))
        # An ensemble has a row of noise for each member. One will do here, since every element
        # gets its own bits anyway.
        one_row = noise.max(axis=tuple(range(noise.ndim - 1)))
        # The next update draws from `noise` itself, and must not repeat this rounding.
        conversion_noise = ~one_row
        stored = self.stored_like(_slots_of(like), at, conversion_noise)

        def residual(keys: KeyPath, slot: Leaf) -> Leaf:
            saved = self.residuals.get(names_of(keys))
            if saved is not None:
                return convert_residual(saved, slot.dtype)
            return jnp.zeros_like(slot) if is_abstract(slot) else slot

        slots = residuals_of(like)
        residuals = shard_like_parameters(jax.tree.map_with_path(residual, slots), slots)
        converted = wrap(type(like), stored, noise, residuals)
        return jax.tree.structure(like).unflatten(jax.tree.leaves(converted))  # NNX's boxes return.


def _slots_of(like: Wrapper) -> PyTree:
    """Returns the types of the stored leaves. The values of `like` may be anything."""
    return trace(lambda wrapper: unwrap(on_device(wrapper))[0], like).result


def _leaf_like(saved: Stored, slot: Stored, place: Place, stream: Stream | None) -> Stored:
    """Stores one leaf in the format of `slot`. With no stream, `cast_like` will do that."""
    if is_coded(saved) and is_coded(slot) and saved.codes.dtype == slot.codes.dtype:
        return saved
    value = decode_to_bfloat16(saved)
    if not is_coded(slot) and jnp.issubdtype(slot.dtype, jax.dtypes.prng_key):
        if dtype_of(value) != jnp.uint32:
            return value
        return jax.random.wrap_key_data(value, impl=jax.random.key_impl(jnp.zeros((), slot.dtype)))
    if stream is None:
        return value
    value = jnp.asarray(on_device(value), FLOAT32 if is_half(dtype_of(value)) else None)
    if not is_coded(slot):
        return encode_like([value], [(place, slot)], [stream])[0]
    # In `shard_map`, values that vary where their header does not are the shards of one array.
    axes = tuple(sorted(type_of(value).varying - type_of(slot.header).varying, key=str))
    signed = slot.codes.dtype == INT8
    return eight_bit.encode_afresh(
        value, stream, signed, place.is_numerator, slot.header.ndim, axes
    )


def _stored_leaves(state: PyTree) -> dict[Names, Stored]:
    items = jax.tree.leaves_with_path(without_wrappers(state), is_coded)
    return {names_of(keys): x for keys, x in items if is_coded(x) or aval_of(x) is not None}


def _check_leaves(saved: dict[Names, Stored], template: PyTree) -> None:
    wanted = {keys: x for keys, x in jax.tree.leaves_with_path(template) if aval_of(x) is not None}
    drifts = []
    for keys, slot in wanted.items():
        leaf = array_of(saved.get(names_of(keys)))
        is_key = jnp.issubdtype(type_of(slot).dtype, jax.dtypes.prng_key)
        if leaf is None:
            drifts.append(Drift(keys, type_of(slot), "absent", ("structure",), "state"))
        elif type_of(leaf).shape != type_of(slot).shape and not is_key:
            drifts.append(Drift(keys, type_of(slot), type_of(leaf), ("shape",), "state"))
    # A bare optimizer also keeps state for integer parameters, where `stabilize` has `None`.
    known = {names_of(keys) for keys in (*wanted, *none_paths(template))}
    for names in saved.keys() - known:
        keys = tuple(jax.tree_util.DictKey(name) for name in names)
        drifts.append(
            Drift(keys, "absent", describe(array_of(saved[names])), ("structure",), "state")
        )
    if not drifts:
        return

    def fault(drift: Drift) -> str:
        if drift.after == "absent":
            return f"{drift.path} is missing"
        if drift.before == "absent":
            return f"{drift.path} is left over"
        return f"{drift.path} is {drift.after}, and not {drift.before}"

    faults = join_truncated([fault(drift) for drift in drifts], MOST_LISTED)
    raise DriftError(
        f"convert_state needs the state of the same optimizer, on the same parameters: {faults}. "
        "If the checkpoint also holds the weights, pass only the optimizer's part of it.",
        drifts,
    )
