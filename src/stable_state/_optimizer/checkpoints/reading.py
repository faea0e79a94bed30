"""`plain_state` and `master_weights`, which read the values in a stored state."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.tree_util import keystr
from jax.typing import DTypeLike
from jaxtyping import PyTree

from ..._core.casting.enforce import promote
from ..._core.casting.placement import on_device
from ..._core.compat import is_optax_state
from ..._core.pytrees.paths import by_names, names_of
from ..._core.pytrees.rules import holds
from ..._core.pytrees.types import FLOAT32, Kind, dtype_of, is_half, is_python_scalar, kind_of
from ..._core.tracing.trace import trace
from ..formats.rounding import (
    Key,
    check_key,
    noise_from,
    round_stochastically,
    start_noise,
    streams,
)
from ..formats.states import residuals_of, wrappers_in
from ..formats.storage import Stored, decode_to_bfloat16, format_of, is_coded, without_wrappers
from ..formats.weights import with_residuals
from .saved import inner_with, is_saved_wrapper, refuse_unknown_order, with_wrappers

Tree = TypeVar("Tree")


def plain_state(state: PyTree) -> PyTree:
    """Returns the inner optimizer's own state, with narrow leaves decoded to float32.

    Use it to log or inspect state, or with helpers such as `optax.tree_utils.tree_get`.

    Args:
        state: The state of any optimizer. It may be `nnx.state(optimizer)`, or what a checkpointer
            returns without a template. Its leaves may be `ShapeDtypeStruct`s.

    Returns:
        The tree that the bare optimizer would have, in the containers of `state`. State that
        `stabilize` did not wrap is returned unchanged.

    Raises:
        DriftError: If one-byte codes in `state` were changed, or parted from their exponents,
            or if the state has lost its classes and does not show the order of its codes.
            Under `jit` some of these mistakes give NaN instead.

    Examples:
        >>> tx = ss.stabilize(optax.scale_by_rss(0.5), state_dtype="8bit")
        >>> ss.plain_state(tx.init(jnp.ones(2)))
        ScaleByRssState(sum_of_squares=Array([0.5, 0.5], dtype=float32))
    """
    if not wrappers_in(with_wrappers(state)):
        return state
    if is_abstract(state):
        return trace(plain_state, state).result

    def decode(leaf: Stored) -> PyTree:
        return leaf if format_of(leaf) == "wide" else jnp.asarray(decode_to_bfloat16(leaf), FLOAT32)

    def opened(node: PyTree) -> PyTree:
        if not is_saved_wrapper(node):
            return node
        wrapper = with_wrappers(node)
        refuse_unknown_order(node, wrapper)
        decoded = jax.tree.map(decode, without_wrappers(wrapper), is_leaf=is_coded)
        return inner_with(node, by_names(decoded))

    return jax.tree.map(opened, state, is_leaf=is_saved_wrapper)


def master_weights(
    params: Tree, state: PyTree, dtype: DTypeLike | None = None, *, key: Key | None = None
) -> Tree:
    """Returns the weights with their residuals added, if `state` has any.

    Args:
        params: The parameters that `state` trains.
        state: The optimizer's state, in any form that `plain_state` reads. It has residuals only if
            the weights are compensated.
        dtype: The dtype in which to return all the real float leaves, as for an export. Half
            precision is reached by stochastic rounding, which keeps the residuals' progress on
            average. By default half-precision leaves become float32, and the others are unchanged.
        key: The random key or integer seed for that rounding. By default the seed is computed from
            the weights.

    Returns:
        A tree like `params`.

    Raises:
        TypeError: If `params` holds an optimizer's state, as when the arguments are swapped.
        ValueError: If `state` has a residual that matches no leaf of `params`, or `dtype` is not a
            float dtype.

    Examples:
        >>> tx = ss.stabilize(optax.sgd(2**-10), weights="compensated")
        >>> w = jnp.ones(1, jnp.bfloat16)
        >>> updates, state = tx.update(-jnp.ones(1), tx.init(w), w)
        >>> w = optax.apply_updates(w, updates)
        >>> w.item(), ss.master_weights(w, state).item()
        (1.0, 1.0009765625)
    """
    _refuse_state_in(params)
    weights = by_names(params)
    residuals = {}
    for wrapper in wrappers_in(with_wrappers(state)).values():
        for keys, residual in jax.tree.leaves_with_path(on_device(residuals_of(wrapper))):
            weight: Any = weights.get(names_of(keys))
            if not is_half(dtype_of(weight)) or jnp.shape(weight) != residual.shape:
                raise ValueError(
                    f"state has a residual for params{keystr(keys)}, but params has no "
                    f"half-precision leaf of shape {residual.shape} there. Pass the parameters "
                    "that this state trains."
                )
            if names_of(keys) in residuals:
                raise ValueError(
                    f"state has two residuals for params{keystr(keys)}. Pass only the state of the "
                    "optimizer that trains these parameters."
                )
            residuals[names_of(keys)] = residual
    masters = with_residuals(params, residuals)
    return promote(masters, FLOAT32) if dtype is None else _exported(masters, dtype, key)


def _refuse_state_in(params: PyTree) -> None:
    def is_state(node: object) -> bool:
        return is_saved_wrapper(node) or is_optax_state(type(node))

    for keys, node in jax.tree.leaves_with_path(params, is_state):
        if is_state(node):
            raise TypeError(
                f"params{keystr(keys)} is an optimizer's state. The parameters come first, as in "
                "master_weights(params, state)."
            )


def _exported(masters: PyTree, dtype: DTypeLike, key: Key | None) -> PyTree:
    target = jnp.dtype(dtype)
    if kind_of(target) != Kind.FLOAT:
        raise ValueError(f"dtype must be a float dtype, such as jnp.bfloat16, not {target}")
    if key is not None:
        check_key(key)
    leaves, treedef = jax.tree.flatten(masters)
    floats = {
        position: jnp.asarray(leaf)
        for position, leaf in enumerate(leaves)
        if kind_of(dtype_of(leaf)) == Kind.FLOAT and not is_python_scalar(leaf)
    }
    noise = noise_from(floats) if key is None else start_noise(key)
    for (position, x), stream in zip(floats.items(), streams(noise, list(floats)), strict=True):
        rounds = is_half(target) and not holds(target, x.dtype)
        leaves[position] = round_stochastically(x, stream, target) if rounds else x.astype(target)
    return treedef.unflatten(leaves)


def is_abstract(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(tree))
