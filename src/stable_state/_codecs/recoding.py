"""Reading stored state, and moving it between settings."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.tree_util import GetAttrKey, KeyPath, keystr
from jaxtyping import PyTree

from .._cast.enforce import promote
from .._cast.like import cast_like
from .._cast.placement import on_device
from .._cast.rounding import Noise, start_noise, streams
from .._core.diff import compare
from .._core.tracing import trace
from .._core.trees import by_path, none_paths, with_leaves
from .._core.types import FLOAT32, Leaf, dtype_of, is_half
from .._report.errors import drift_error
from .int8 import is_quantized
from .storage import Plan, PrecisionState, Wrapper, codec_of, is_wrapper
from .weights import convert_residual, master

Tree = TypeVar("Tree")


def plain_state(state: PyTree) -> PyTree:
    """The inner optimizer's own state, with narrow leaves decoded to float32.

    This is what `optax.tree_utils.tree_get` and optax's other helpers can read. State that
    `stabilize` did not wrap comes back unchanged.

    >>> tx = ss.stabilize(optax.scale_by_rss(0.5), state_dtype=jnp.int8)
    >>> ss.plain_state(tx.init(jnp.ones(2)))
    ScaleByRssState(sum_of_squares=Array([0.5, 0.5], dtype=float32))
    """
    if not _wrappers(state):
        return state
    if _is_abstract(state):
        return trace(plain_state, state).result

    def unwrap(node: PyTree) -> PyTree:
        if not is_wrapper(node):
            return node
        return plain_state(Plan.of(node.inner).decode(on_device(node.inner)))

    return jax.tree.map(unwrap, state, is_leaf=is_wrapper)


def convert_state(state: PyTree, like: Tree) -> Tree:
    """One optimizer's state under any setting, bare included, in the form of `like`.

    Noise and residuals are kept where both have them. Where only `state` has residuals they
    are dropped, so take `master_weights` first.

    Args:
        state: The values.
        like: The same optimizer's state under the new setting, usually `tx.init(params)`.

    >>> bare, w = optax.trace(0.9), jnp.ones(2)
    >>> tx = ss.stabilize(bare, state_dtype=jnp.int8)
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
    if resized := [d for d in comparison.drifts() if d.is_structural or "shape" in d.changes]:
        hint = ": convert_state needs the state of the same optimizer, on the same parameters"
        raise drift_error("the state", resized, hint=hint)
    return cast_like(_stored_like(like, values, _wrappers(state), (), None), like)


def master_weights(params: Tree, state: PyTree) -> Tree:
    """The weights in float32, with their residuals added where `state` has any.

    Leaves that are not half-precision floats come back unchanged.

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
        for path, residual in by_path(on_device(_residuals(wrapper))).items():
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
    """Every wrapper, by its path in the plain state. Of two around one state, the outer counts."""
    found = {}
    for keys, node in jax.tree.leaves_with_path(state, is_leaf=is_wrapper):
        if is_wrapper(node):
            found |= _wrappers(node.inner, prefix + keys) | {prefix + keys: node}
    return found


def _stored_like(
    like: PyTree, values: PyTree, old: dict[KeyPath, Wrapper], at: KeyPath, noise: Noise | None
) -> PyTree:
    """`values`, a plain state, wrapped and encoded as `like` is."""
    items, treedef = jax.tree.flatten_with_path(like, lambda x: is_wrapper(x) or is_quantized(x))
    leaves = treedef.flatten_up_to(values)
    for position, (keys, stored) in enumerate(items):
        if is_wrapper(stored):
            leaves[position] = _wrapped_like(stored, leaves[position], old, at + keys)
        elif noise is not None and (codec := codec_of(stored)):
            (stream,) = streams(noise, [position])
            leaves[position] = codec.encode(jnp.asarray(leaves[position]), stream)
    return treedef.unflatten(leaves)


def _wrapped_like(
    like: Wrapper, values: PyTree, old: dict[KeyPath, Wrapper], at: KeyPath
) -> Wrapper:
    source = old.get(at)
    (noise,) = jax.tree.leaves((like if source is None else source).noise)  # NNX boxes it
    noise = start_noise(0) if _is_abstract(noise) else jnp.asarray(on_device(noise))
    # The next update draws from `noise` itself, and must not round the same way again.
    inner = _stored_like(like.inner, on_device(values), old, at, ~noise)
    noise = jax.tree.structure(like.noise).unflatten([noise])
    if not isinstance(like, PrecisionState):
        return type(like)(inner, noise)
    kept = by_path(on_device(_residuals(source)))

    def residual(keys: KeyPath, slot: Leaf) -> Leaf:
        if keys in kept:
            return convert_residual(kept[keys], slot.dtype)
        return jnp.zeros(slot.shape, slot.dtype)

    return PrecisionState(inner, noise, jax.tree.map_with_path(residual, like.residuals))


def _residuals(wrapper: Wrapper | None) -> PyTree:
    return wrapper.residuals if isinstance(wrapper, PrecisionState) else None


def _without_box(keys: KeyPath) -> KeyPath:
    """Flax NNX holds a leaf as a variable's `value` in some trees, and bare in others."""
    return keys[:-1] if keys[-1:] == (GetAttrKey("value"),) else keys


def _is_abstract(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(tree))
