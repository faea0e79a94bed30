"""The names that pickles of earlier releases refer to."""

import sys

from ._optimizer.formats.states import EightBitState, StochasticState

__all__ = ["StochasticState", "sized_class", "with_origin"]


def with_origin(state: object, _parameters: object) -> object:
    """Format 5 was pickled with the types of its parameters."""
    return state


def sized_class(_size: int, _has_wide_weights: bool) -> type:
    """Format 6 had a subclass of `EightBitState` for each size."""
    return EightBitState


def _Sized(name: str, bases: tuple[type, ...], _namespace: object) -> type:
    """cloudpickle saved that subclass by value. It sets attributes on what this returns."""
    return type(name, bases, {"__new__": lambda _, *fields: EightBitState(*fields)})


sys.modules["stable_state._optimizer.formats.whole_size"] = sys.modules[__name__]
