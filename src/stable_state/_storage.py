"""Pickles refer to these by this module's name, so it has to stay."""

from jaxtyping import PyTree

from ._optimizer.formats.states import StochasticState
from ._optimizer.formats.whole_size import sized_class, with_whole_size

__all__ = ["StochasticState", "sized_class", "with_origin"]


def with_origin(state: PyTree, _parameters: object) -> PyTree:
    """Opens a state of format 5, which was pickled with the types of its parameters."""
    return with_whole_size(state)
