"""Reading stored state, and converting it from one setting of `stabilize` to another."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.tree_util import GetAttrKey, KeyPath, keystr
from jaxtyping import PyTree

from .._cast.enforce import promote
from .._cast.like import cast_like
from .._cast.placement import on_device, shard_like_parameters
from .._cast.rounding import Noise, start_noise, streams
from .._core.diff import compare
from .._core.tracing import trace
from .._core.trees import by_path, none_paths, with_leaves
from .._core.types import FLOAT32, Leaf, dtype_of, is_half
from .._report.errors import drift_error
from .eight_bit import Coded, header_for
from .storage import (
    NarrowLeaves,
    Wrapper,
    encode_like,
    format_of,
    is_encoded,
    is_wrapper,
    residuals_of,
    unwrap,
    wrap,
)
from .weights import convert_residual, master

Tree = TypeVar("Tree")


def plain_state(state: PyTree) -> PyTree:
    """Returns the inner optimizer's own state, with narrow leaves decoded to float32.

    Use it to log or inspect state, or with helpers such as `optax.tree_utils.tree_get`.

    Args:
        state: The state of any optimizer. Its leaves may be `ShapeDtypeStruct`s.

    Returns:
        The tree that the bare optimizer would have. State that `stabilize` did not wrap is
        returned unchanged.

    Raises:
        DriftError: If one-byte codes in `state` were cast or used in arithmetic.

    Examples:
        >>> tx = ss.stabilize(optax.scale_by_rss(0.5), state_dtype="8bit")
        >>> ss.plain_state(tx.init(jnp.ones(2)))
        ScaleByRssState(sum_of_squares=Array([0.5, 0.5], dtype=float32))
    """
    if not _wrappers(state):
        return state
    if _is_abstract(state):
        return trace(plain_state, state).result

    def decode(node: PyTree) -> PyTree:
        if not is_wrapper(node):
            return node
        stored = unwrap(on_device(node))
        return plain_state(NarrowLeaves.of(stored).decode(stored))

    return jax.tree.map(decode, state, is_leaf=is_wrapper)


def convert_state(state: PyTree, like: Tree) -> Tree:
    """Converts an optimizer's state to the storage of `like`.

    Either state may come from any setting of `stabilize`, or from the bare optimizer. Sharded state
    stays sharded, and the state of a vmapped ensemble is converted member by member.

    The rounding noise and the residuals are kept if both states have them. If only `state` has
    residuals they are dropped, so call `master_weights` first if you need them.

    Args:
        state: The state whose values you want.
        like: The same optimizer's state under the new setting, usually `tx.init(params)`. Its
            leaves may be `ShapeDtypeStruct`s.

    Returns:
        The values of `state`, with the structure, types and placement of `like`.

    Raises:
        DriftError: If the two states belong to different optimizers or parameter shapes.

    Examples:
        >>> bare, w = optax.trace(0.9), jnp.ones(2)
        >>> tx = ss.stabilize(bare, state_dtype="8bit")
        >>> state = ss.convert_state(bare.update(w, bare.init(w))[1], tx.init(w))
        >>> ss.plain_state(state).trace
        Array([1., 1.], dtype=float32)
    """
    template = trace(plain_state, like).result
    # A bare optimizer also keeps state for integer parameters, which `stabilize` freezes.
    values, frozen = plain_state(state), none_paths(template)
    if frozen and not _wrappers(state):
        values = with_leaves(values, dict.fromkeys(frozen))
    comparison = compare(template, values, "state")
    resized = [d for d in comparison.drifts() if d.is_structural or "shape" in d.changes]
    if resized:
        hint = ": convert_state needs the state of the same optimizer, on the same parameters"
        raise drift_error("the state", resized, hint=hint)
    return cast_like(_stored_like(like, values, _wrappers(state), (), None), like)


def master_weights(params: Tree, state: PyTree) -> Tree:
    """Returns the weights in float32, with their residuals added if `state` has any.

    Args:
        params: The parameters that `state` trains.
        state: The optimizer's state. Only `weights="compensated"` keeps residuals in it.

    Returns:
        `params` with each half-precision leaf in float32. Other leaves are unchanged.

    Raises:
        ValueError: If `state` has a residual that matches no leaf of `params`.

    Examples:
        >>> tx = ss.stabilize(optax.sgd(2**-10), weights="compensated")
        >>> w = jnp.ones(1, jnp.bfloat16)
        >>> updates, state = tx.update(-jnp.ones(1), tx.init(w), w)
        >>> w = optax.apply_updates(w, updates)
        >>> w.item(), ss.master_weights(w, state).item()
        (1.0, 1.0009765625)
    """
    weights = {_without_box(keys): (keys, x) for keys, x in by_path(params).items()}
    masters = {}
    for wrapper in _wrappers(state).values():
        for path, residual in by_path(on_device(residuals_of(wrapper))).items():
            keys, weight = weights.get(_without_box(path), ((), None))
            if not is_half(dtype_of(weight)) or jnp.shape(weight) != residual.shape:
                raise ValueError(
                    f"state has a residual for params{keystr(path)}, but params has no "
                    f"half-precision leaf of shape {residual.shape} there. Pass the parameters "
                    "that this state trains."
                )
            masters[keys] = master(weight, residual)
    return promote(with_leaves(params, masters), FLOAT32)


def _wrappers(state: PyTree, prefix: KeyPath = ()) -> dict[KeyPath, Wrapper]:
    """Returns each wrapper by its path in the plain state.

    If two wrappers are nested directly, they have the same path, and the outer one is returned.
    """
    found = {}
    for keys, node in jax.tree.leaves_with_path(state, is_leaf=is_wrapper):
        if is_wrapper(node):
            found |= _wrappers(node.inner, prefix + keys) | {prefix + keys: node}
    return found


def _stored_like(
    like: PyTree, values: PyTree, old: dict[KeyPath, Wrapper], at: KeyPath, noise: Noise | None
) -> PyTree:
    """Wraps and encodes the plain state `values` as `like` is. `at` is the path of both."""
    items, treedef = jax.tree.flatten_with_path(like, lambda x: is_wrapper(x) or is_encoded(x))
    leaves = treedef.flatten_up_to(values)
    for position, (keys, stored) in enumerate(items):
        if is_wrapper(stored):
            leaves[position] = _wrapped_like(stored, leaves[position], old, at + keys)
        elif noise is not None and format_of(stored) != "wide":
            value = jnp.asarray(leaves[position])
            if isinstance(stored, Coded):  # The exponent of `like` was fitted to other values.
                stored = Coded(stored.codes, header_for(value, ensemble_axes=stored.header.ndim))
            leaves[position] = encode_like(value, stored, *streams(noise, [position]))
    return treedef.unflatten(leaves)


def _wrapped_like(
    like: Wrapper, values: PyTree, old: dict[KeyPath, Wrapper], at: KeyPath
) -> Wrapper:
    source = old.get(at)
    (noise,) = jax.tree.leaves((like if source is None else source).noise)  # NNX boxes it.
    if _is_abstract(noise):
        noise = jnp.broadcast_to(start_noise(0), noise.shape)
    noise = jnp.asarray(on_device(noise))
    # The next update draws from `noise` itself, and must not repeat this rounding. An ensemble
    # has a row of noise for each member, but one will do, since every element gets its own bits.
    other_noise = ~noise.max(tuple(range(noise.ndim - 1)))
    stored = _stored_like(unwrap(like), on_device(values), old, at, other_noise)
    kept = by_path(on_device(residuals_of(source)))

    def residual(keys: KeyPath, slot: Leaf) -> Leaf:
        return convert_residual(kept[keys], slot.dtype) if keys in kept else jnp.zeros_like(slot)

    slots = residuals_of(like)
    residuals = shard_like_parameters(jax.tree.map_with_path(residual, slots), slots)
    converted = wrap(type(like), stored, noise, residuals)
    return jax.tree.structure(like).unflatten(jax.tree.leaves(converted))  # Restore NNX's boxes.


def _without_box(keys: KeyPath) -> KeyPath:
    """Drops a final `.value`, which Flax NNX has in some trees and not in others."""
    return keys[:-1] if keys[-1:] == (GetAttrKey("value"),) else keys


def _is_abstract(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(tree))
