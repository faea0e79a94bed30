"""Pickles of format 1 name this module, so it has to stay."""

from ._codecs.storage import StochasticState

__all__ = ["StochasticState"]
