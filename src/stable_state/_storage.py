"""Pickles refer to these by this module's name, so it has to stay."""

from ._formats.origins import with_origin
from ._formats.states import StochasticState

__all__ = ["StochasticState", "with_origin"]
