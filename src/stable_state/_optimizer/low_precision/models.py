"""Finding the types of the parameters that one call trains, from its arguments alone."""

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from ..._core.pytrees.paths import Names, by_ending, by_names, counterparts, names_of
from ..._core.pytrees.types import (
    FLOAT32,
    DType,
    is_half,
    is_inexact,
    is_python_scalar,
    type_of,
)
from ..formats.fields import with_places
from ..formats.states import is_wrapper
from ..formats.storage import is_in_nested_wrapper
from .settings import Settings

Model = dict[Names, jax.ShapeDtypeStruct]  # the float arrays among the parameters


def model_of(params: PyTree) -> Model:
    floats = {
        k: x for k, x in by_names(params).items() if is_inexact(x) and not is_python_scalar(x)
    }
    types = {names: type_of(leaf) for names, leaf in floats.items()}
    return {names: jax.ShapeDtypeStruct(own.shape, own.dtype) for names, own in types.items()}


def trained(grads: PyTree, params: PyTree) -> PyTree:
    """Returns the parameters that have gradients, or the gradients if there are no parameters."""
    if params is None:
        return grads
    leaves, treedef = jax.tree.flatten(params)
    pairs = zip(leaves, counterparts(params, grads), strict=True)
    # Integers and the functions of an unfiltered Equinox model stay, since masks may look at them.
    kept = [None if grad is None and is_inexact(x) and jnp.ndim(x) else x for x, grad in pairs]
    return treedef.unflatten(kept)


def model_without_params(settings: Settings, grads: PyTree, state: PyTree) -> Model:
    """Returns the types of the parameters, as far as the gradients and the state show them."""
    model = model_of(grads)
    half = _half_weights(settings, state, model)
    return {
        names: x.update(dtype=half.get(names, FLOAT32 if is_half(x.dtype) else x.dtype))
        for names, x in model.items()
    }


def _half_weights(settings: Settings, state: PyTree, model: Model) -> dict[Names, DType]:
    if is_wrapper(state) or settings.narrows:
        return {}

    # optax keeps a weight's state in that weight's dtype, unless an option narrows some of it.
    own = {names: names for names in model}
    is_narrow: dict[Names | None, bool] = {}
    for place, leaf in with_places(state):
        weight = by_ending(names_of(place.keys), own)
        if weight is None or not is_inexact(leaf) or is_in_nested_wrapper(place):
            continue
        if type_of(leaf).shape == model[weight].shape:
            is_narrow[weight] = is_narrow.get(weight, True) and is_half(type_of(leaf).dtype)
    return {k: x.dtype for k, x in model.items() if is_half(x.dtype) and is_narrow.get(k)}
