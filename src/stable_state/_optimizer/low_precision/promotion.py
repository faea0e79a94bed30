"""Giving the inner optimizer wider floats than the model has."""

import contextlib
from typing import NamedTuple

import jax
from jaxtyping import PyTree

from ..._core.casting.enforce import promote, recast, same_form
from ..._core.pytrees.paths import Names, by_names, counterparts, names_of
from ..._core.pytrees.types import DType, Kind, Leaf, dtype_of, is_half, kind_of
from ..formats.fields import Place, with_places
from ..formats.storage import is_in_nested_wrapper
from ..inspection.closures import Parts
from ..inspection.extra_args import adapt_extra_args
from ..inspection.masks import showing_masks
from ..inspection.parameters import fast_weights
from .models import Model


class Promotion(NamedTuple):
    """Widens floats to at least `dtype`, except those that belong to the `frozen` weights."""

    dtype: DType
    model: Model
    frozen: frozenset[Names] = frozenset()

    def __call__(self, tree: PyTree) -> PyTree:
        """Promotes the parameters, their gradients or a loss."""
        items = jax.tree.leaves_with_path(tree) if self.frozen else []
        kept = {i for i, (keys, _) in enumerate(items) if names_of(keys) in self.frozen}
        return promote(tree, self.dtype, kept)

    def of_state(self, state: PyTree) -> PyTree:
        items = with_places(state)
        kept = {i for i, (place, leaf) in enumerate(items) if self.leaves_alone(place, leaf)}
        return promote(state, self.dtype, kept)

    def leaves_alone(self, place: Place, leaf: Leaf) -> bool:
        """Whether a leaf of the state is a frozen weight's, or a nested `stabilize`'s."""
        if is_in_nested_wrapper(place):
            return True
        if not self.frozen:
            return False
        names = names_of(place.keys)
        endings = (names[start:] for start in range(len(names) + 1))
        weight = next((ending for ending in endings if ending in self.model), None)
        if weight is None or weight not in self.frozen:
            return False
        return self.model[weight].shape == getattr(leaf, "shape", None)


def in_dtypes_of_weights(
    grads: PyTree, extra: dict[str, PyTree], params: PyTree, model: Model
) -> tuple[PyTree, dict[str, PyTree]]:
    """Widens each half-precision gradient to its weight's dtype, in the extra arguments too.

    Otherwise optax squares it in its own dtype, where float16 overflows and underflows. `model`
    gives the dtypes if there are no parameters.
    """
    if not any(is_half(dtype_of(leaf)) for leaf in jax.tree.leaves(grads)):
        return grads, extra
    if params is None:
        weights = [model.get(names) for names in by_names(grads)]
    else:
        weights = counterparts(grads, fast_weights(params))

    def choose(position: int, own: DType) -> DType | None:
        dtype = dtype_of(weights[position])
        return (
            dtype if is_half(own) and kind_of(dtype) == Kind.FLOAT and not is_half(dtype) else None
        )

    def widen(tree: PyTree) -> PyTree:
        return recast(tree, choose) if same_form(tree, grads) else tree

    wide = widen(grads)
    return wide, extra if wide is grads else adapt_extra_args(extra, grads, widen, lambda p: p)


def showing_own_dtypes(parts: Parts, model: Model) -> contextlib.AbstractContextManager[None]:
    """Hides the promotion from the optimizer's mask and label functions."""
    # Lookahead's masks see one of its two copies of the weights, one level further down.
    dtypes = {names[1:]: x.dtype for names, x in model.items() if names[:1] == ("fast",)}
    return showing_masks(parts, dtypes | {names: x.dtype for names, x in model.items()})
