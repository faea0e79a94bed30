"""Pickles from version 0.1 refer to `StochasticState` by this module name, so it has to stay."""

from ._formats.states import StochasticState

__all__ = ["StochasticState"]
