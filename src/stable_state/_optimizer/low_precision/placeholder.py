"""Answering `optax.tree_utils.tree_map_params`, which calls `init` on an empty placeholder.

It needs the containers of the state that it maps over. Those depend on the dtypes of the weights,
which the placeholder does not show, so they are copied from that state.
"""

import jax
from jaxtyping import PyTree

from ..._core.tracing.trace import Failure, attempt
from ..formats.states import residuals_of, wrappers_in
from ..inspection.callers import optax_callers
from .settings import Settings


def is_placeholder(params: PyTree) -> bool:
    return type(params).__name__ == "_ParamsPlaceholder"


def wrapped_like_mapped_state(inner: PyTree, placeholder: PyTree, settings: Settings) -> PyTree:
    """Puts the inner optimizer's result into the wrapper that the mapped state has around it."""
    mapped = next(
        (f.f_locals["state"] for name, f in optax_callers() if name == "tree_map_params"), None
    )
    structure = jax.tree.structure(inner, is_placeholder)
    wrappers = wrappers_in(mapped).values() if settings.may_protect or settings.narrows else ()
    for node in wrappers:
        if not isinstance(attempt(lambda node=node: structure.flatten_up_to(node.inner)), Failure):
            residuals = {} if residuals_of(node) is None else {"residuals": placeholder}
            return node._replace(inner=inner, **residuals)
    return inner
