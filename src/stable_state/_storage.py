"""Pickles from version 0.1 refer to `StochasticState` by this module name, so it has to stay."""

from ._codecs.storage import StochasticState

__all__ = ["StochasticState"]
