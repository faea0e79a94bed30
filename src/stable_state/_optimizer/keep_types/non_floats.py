"""Parameters that cannot be trained: integers, booleans, keys and leaves that are not arrays.

The inner optimizer sees `None` in their place. So it keeps no state for them, and they cannot
affect the dtype that it picks for its own scalars.

A Python float is an exception. `init` cannot know whether it will get a gradient, so it gives it
state. If no gradient comes, the optimizer gets a zero, and its update is dropped.
"""

import contextlib

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from ..._core.messages.errors import DriftError
from ..._core.messages.formatting import MOST_LISTED, join_truncated
from ..._core.pytrees.diff import Drift
from ..._core.pytrees.paths import (
    by_ending,
    by_path,
    counterparts,
    is_none,
    names_of,
    none_paths,
    with_leaves,
)
from ..._core.pytrees.types import (
    Kind,
    Leaf,
    Optimizer,
    aval_of,
    dtype_of,
    is_inexact,
    is_python_scalar,
    kind_of,
    type_of,
)
from ..._core.tracing.trace import Failure, attempt
from ..inspection.closures import parts_of
from ..inspection.masks import Mask, showing_masks
from ..inspection.parameters import fast_weights


def showing_model(tx: Optimizer, model: PyTree) -> contextlib.AbstractContextManager[None]:
    """Makes the optimizer's masks see the leaves of `model`, where it has `None` or wider ones."""
    found = by_path(fast_weights(model)) | by_path(model)
    leaves = {keys: leaf for keys, leaf in found.items() if aval_of(leaf)}

    def call(mask: Mask, arrays: PyTree) -> PyTree:
        hidden = {keys: leaves[keys] for keys in none_paths(arrays) if keys in leaves}
        scalars = {k: leaves[k] for k in by_path(arrays) if is_python_scalar(leaves.get(k))}
        floats = with_leaves(arrays, scalars)
        if not hidden and not scalars:
            return mask(arrays)
        with_hidden = attempt(lambda: mask(with_leaves(floats, hidden)))
        without_hidden = attempt(lambda: mask(floats)) if hidden else with_hidden
        if isinstance(with_hidden, Failure):  # The mask may be written for float arrays alone.
            return mask(arrays) if isinstance(without_hidden, Failure) else without_hidden
        # The result for a hidden leaf only affects the state's structure. Saved states have what
        # the mask says of `None` in that place, so that is what is used.
        of_none = {} if isinstance(without_hidden, Failure) else by_path(without_hidden)
        return with_leaves(with_hidden, {keys: of_none.get(keys) for keys in hidden})

    dtypes = {names_of(keys): type_of(leaf).dtype for keys, leaf in leaves.items()}
    return showing_masks(parts_of(tx), dtypes, call)


class NonFloats:
    """The leaves that one call to `update` hides from the inner optimizer.

    Attributes:
        grads: The gradients as the inner optimizer sees them, in the user's dtypes.
        params: Likewise the parameters, or `None` if the user passed none.
        model: The user's own parameters or, failing those, gradients.
    """

    def __init__(self, grads: PyTree, params: PyTree, state: PyTree) -> None:
        self.grads = grads
        self.params = params
        self.model = grads if params is None else params
        self._leaves: dict[KeyPath, Leaf] = {}
        self._zero_updates: dict[KeyPath, Leaf] = {}  # Each has the type of a zero update.
        self._unused: list[KeyPath] = []  # These float scalars have state, but no gradient.
        self._masked_slots: list[KeyPath] = []
        leaves = jax.tree.leaves((grads, () if params is None else params), is_leaf=is_none)
        if not all(hasattr(leaf, "dtype") and is_inexact(leaf) for leaf in leaves):
            self._unused = _scalars_without_gradient(grads, params, state)
            self._masked_slots = _slots_of_integer_gradients(grads, state)
            self._hide(grads, params)

    @property
    def hides_leaves(self) -> bool:
        return bool(self._leaves or self._zero_updates or self._unused)

    def as_gradients(self, tree: PyTree) -> PyTree:
        """Returns a tree of gradients in the form that the inner optimizer expects."""
        if any(_is_float0(leaf) for leaf in jax.tree.leaves(tree)):
            tree = jax.tree.map(lambda leaf: None if _is_float0(leaf) else leaf, tree)
        return _fill(tree, {keys: jnp.asarray(0.0) for keys in self._unused})

    def with_masked_slots(self, state: PyTree) -> PyTree:
        """Returns the state that the bare optimizer would have if a mask froze integer leaves.

        An integer gradient is passed on, since we cannot tell whether it is zero. If a mask or a
        label freezes its leaf, optax expects a `MaskedNode` in the state, where `init` left `None`.
        """
        return with_leaves(state, dict.fromkeys(self._masked_slots, optax.MaskedNode()))

    def without_masked_slots(self, state: PyTree) -> PyTree:
        if not self._masked_slots:
            return state
        return jax.tree.map_with_path(
            lambda keys, node: None if keys in self._masked_slots else node,
            state,
            is_leaf=_is_masked,
        )

    def whole(self, params: PyTree) -> PyTree:
        """Puts the hidden leaves back into `params`, for a call to the user's own function."""
        return with_leaves(params, dict.fromkeys(self._unused) | self._leaves)

    def complete(self, updates: PyTree) -> PyTree:
        """Adds a zero update for each hidden leaf that needs one."""
        if not self.hides_leaves:
            return updates
        updates = with_leaves(updates, dict.fromkeys(self._unused))
        return _fill(updates, {k: jnp.zeros_like(x) for k, x in self._zero_updates.items()})

    def _hide(self, grads: PyTree, params: PyTree) -> None:
        self.grads = self.as_gradients(grads)
        if params is None:
            for keys, grad in jax.tree.leaves_with_path(grads):
                if _is_float0(grad):  # Adding `False` changes no integer and no boolean.
                    self._zero_updates[keys] = jax.ShapeDtypeStruct(grad.shape, jnp.bool_)
            return
        untrainable = []
        for (keys, param), grad in zip(
            by_path(params).items(), counterparts(params, grads), strict=True
        ):
            if grad is not None and not _is_float0(grad):
                if is_inexact(grad) and aval_of(param) is not None and not is_inexact(param):
                    types = type_of(param), type_of(grad)
                    untrainable.append(Drift(keys, *types, ("dtype",), "params"))
            elif not is_inexact(param) or is_python_scalar(param) or keys in self._unused:
                self._leaves[keys] = param
                # `optax.apply_updates` needs a zero for each number, but cannot add one to a key.
                addable = aval_of(param) is not None and type_of(param).kind != Kind.OPAQUE
                if addable and (grad is not None or not is_python_scalar(param)):
                    self._zero_updates[keys] = param
        if untrainable:
            raise _make_it_a_float(untrainable)
        shown = {keys: jnp.asarray(self._leaves.get(keys, 0.0)) for keys in self._unused}
        self.params = with_leaves(params, dict.fromkeys(self._leaves) | shown)


def gradients_without_state(grads: PyTree, state: PyTree, params: PyTree) -> DriftError | None:
    """Returns an error if there are gradients for leaves that `init` froze."""
    endings = _endings(none_paths(state))
    pairs = zip(jax.tree.leaves_with_path(grads), counterparts(grads, params), strict=True)
    drifts = [
        Drift(keys, "no state", type_of(grad), ("structure",), "grads")
        for (keys, grad), param in pairs
        if keys in endings and aval_of(grad) is not None and not is_inexact(param)
    ]
    return _make_it_a_float(drifts) if drifts else None


def _scalars_without_gradient(grads: PyTree, params: PyTree, state: PyTree) -> list[KeyPath]:
    """Returns the paths at which `init` was given a float scalar, but there is no gradient."""

    def is_scalar(leaf: Leaf) -> bool:
        return is_inexact(leaf) and not type_of(leaf).shape

    if not any(is_scalar(leaf) for leaf in jax.tree.leaves((state, params))):
        return []
    given = by_path(params)
    missing = none_paths(grads)
    scalars = [keys for keys in missing if is_scalar(given.get(keys))]
    nodes = jax.tree.leaves_with_path(state, _is_masked)
    masked = _endings([keys for keys, node in nodes if _is_masked(node)])
    slots = _endings([keys for keys, node in nodes if is_scalar(node)]) | (masked & set(scalars))
    size = sum(jnp.size(leaf) for leaf in jax.tree.leaves(grads) if is_inexact(leaf))
    if any(getattr(node, "shape", ()) == (size + len(scalars),) for _, node in nodes):
        # `optax.flatten` keeps one array, which has room for these scalars too.
        slots.update(scalars)
    slots -= _endings(none_paths(state))
    return [keys for keys in missing if keys in slots]


def _slots_of_integer_gradients(grads: PyTree, state: PyTree) -> list[KeyPath]:
    integers = {
        k: x for k, x in by_path(grads).items() if kind_of(dtype_of(x)) in (Kind.BOOL, Kind.INT)
    }
    empty = none_paths(state) if integers else ()
    return [keys for keys in empty if by_ending(keys, integers) is not None]


def _is_masked(node: object) -> bool:
    return isinstance(node, optax.MaskedNode)


def _endings(paths: list[KeyPath]) -> set[KeyPath]:
    return {keys[start:] for keys in paths if keys for start in range(len(keys) + 1)}


def _make_it_a_float(drifts: list[Drift]) -> DriftError:
    leaves = [f"{d.path} ({d.before}, gradient {d.after})" for d in drifts]
    return DriftError(
        f"only float parameters can be trained: {join_truncated(leaves, MOST_LISTED)}. An integer "
        "would drop the fraction of every update. Make it a float before calling init, or "
        "freeze it with a None or float0 gradient.",
        drifts,
    )


def _fill(tree: PyTree, values: dict[KeyPath, Leaf]) -> PyTree:
    """Puts these values where `tree` has `None`."""
    empty = none_paths(tree) if values else ()
    return with_leaves(tree, {keys: values[keys] for keys in empty if keys in values})


def _is_float0(leaf: Leaf) -> bool:
    dtype = dtype_of(leaf)
    return dtype is not None and dtype == jax.dtypes.float0
