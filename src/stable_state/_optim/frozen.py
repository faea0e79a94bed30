"""Parameters that cannot be trained: integers, booleans, keys and non-array leaves.

The inner optimizer sees `None` in their place, so it keeps no state for them and they
cannot leak into the dtype that it picks for its own scalars.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from .._core.diff import Drift, Keys
from .._core.types import Kind, aval_of, dtype_of, is_inexact, is_none, is_python_scalar, type_of
from .._report.errors import DriftError
from .._report.text import MOST_LISTED, join_truncated
from .pairing import counterparts


def trainable(params: PyTree) -> PyTree:
    if all(map(is_inexact, jax.tree.leaves(params))):
        return params
    return jax.tree.map(lambda leaf: leaf if is_inexact(leaf) else None, params)


def default_grads(params: PyTree) -> PyTree:
    """A stand-in for the gradients of `params`: the float leaves that a loss would see."""
    return trainable(params.fast if isinstance(params, optax.LookaheadParams) else params)


def without_float0(tree: PyTree) -> PyTree:
    if not any(map(_is_float0, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda leaf: None if _is_float0(leaf) else leaf, tree)


class Frozen:
    """The frozen leaves of one call to `update`."""

    def __init__(self, grads: PyTree, params: PyTree, *, all_float_arrays: bool) -> None:
        self.grads, self.params = grads, params
        self._leaves: dict[Keys, Any] = {}
        self._zero_updates: dict[Keys, Any] = {}  # an array of the shape and dtype to give each
        if not all_float_arrays:
            self._hide(grads, params)

    def _hide(self, grads: PyTree, params: PyTree) -> None:
        self.grads = without_float0(grads)
        if params is None:
            for keys, grad in jax.tree.leaves_with_path(grads):
                if _is_float0(grad):  # adding `False` changes neither integers nor booleans
                    self._zero_updates[keys] = jax.ShapeDtypeStruct(grad.shape, jnp.bool_)
            return
        items, treedef = jax.tree.flatten_with_path(params)
        untrainable = []
        for (keys, param), grad in zip(items, counterparts(params, grads), strict=True):
            if grad is not None and not _is_float0(grad):
                if is_inexact(grad) and aval_of(param) is not None and not is_inexact(param):
                    changes = ("dtype",)
                    untrainable.append(
                        Drift(keys, type_of(param), type_of(grad), changes, "params")
                    )
            elif not is_inexact(param) or is_python_scalar(param):
                self._leaves[keys] = param
                # `optax.apply_updates` cannot add `None`; nothing can be added to a key.
                addable = aval_of(param) is not None and type_of(param).kind != Kind.OPAQUE
                if addable and (grad is not None or not is_python_scalar(param)):
                    self._zero_updates[keys] = param
        if untrainable:
            raise _make_it_a_float(untrainable)
        self.params = treedef.unflatten([None if k in self._leaves else x for k, x in items])

    def whole(self, params: PyTree) -> PyTree:
        """Puts the frozen leaves back, for the user's own functions."""
        return _fill(params, self._leaves)

    def complete(self, updates: PyTree) -> PyTree:
        """Adds the updates that leave frozen leaves unchanged."""
        return _fill(updates, {k: jnp.zeros_like(x) for k, x in self._zero_updates.items()})


def explain_missing_state(error: Exception, grads: PyTree, state: PyTree, params: PyTree) -> None:
    """Raises `DriftError` if `error` came of a gradient for a leaf that `init` froze."""
    if "None" not in str(error):
        return
    empty = [keys for keys, x in jax.tree.leaves_with_path(state, is_leaf=is_none) if x is None]
    endings = {keys[start:] for keys in empty if keys for start in range(len(keys) + 1)}
    pairs = zip(jax.tree.leaves_with_path(grads), counterparts(grads, params), strict=True)
    drifts = [
        Drift(keys, "no state", type_of(grad), ("structure",), "grads")
        for (keys, grad), param in pairs
        if keys in endings and aval_of(grad) is not None and not is_inexact(param)
    ]
    if drifts:
        raise _make_it_a_float(drifts) from error


def _make_it_a_float(drifts: list[Drift]) -> DriftError:
    leaves = [f"{d.path} ({d.before}, gradient {d.after})" for d in drifts]
    return DriftError(
        f"only float parameters can be trained: {join_truncated(leaves, MOST_LISTED)}. An integer would "
        "drop the fraction of every update. Make it a float before calling init, or freeze it "
        "with a None or float0 gradient.",
        drifts,
    )


def _fill(tree: PyTree, values: dict[Keys, Any]) -> PyTree:
    if not values:
        return tree
    return jax.tree.map_with_path(
        lambda keys, leaf: values.get(keys) if leaf is None else leaf, tree, is_leaf=is_none
    )


def _is_float0(leaf: Any) -> bool:
    dtype = dtype_of(leaf)
    return dtype is not None and dtype == jax.dtypes.float0
