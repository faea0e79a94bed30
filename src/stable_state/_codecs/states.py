"""The containers that wrap an optimizer's state. Saved checkpoints depend on their fields."""

from typing import NamedTuple

import optax
from jaxtyping import PyTree

from .._cast.noise import Noise


class StochasticState(NamedTuple):
    """The state under stochastic bfloat16 storage, when the weights are not protected.

    Any other attribute is read from `inner`.
    """

    inner: optax.OptState
    noise: Noise


class PrecisionState(NamedTuple):
    """The state under int8 storage or protected weights.

    Any other attribute is read from `inner`.

    Attributes:
        inner: The inner optimizer's state, as it is stored.
        noise: Two words of seed, and the step.
        residuals: With `weights="compensated"`, the parameters' tree with an integer array
            for each half-precision leaf. Otherwise `None`.
    """

    inner: optax.OptState
    noise: Noise
    residuals: PyTree = None


Wrapper = StochasticState | PrecisionState


def is_wrapper(node: object) -> bool:
    return isinstance(node, Wrapper)


def _inner_field(self: Wrapper, name: str) -> object:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(self.inner, name)


# `MultiSteps.has_updated`, `schedule_free_eval_params` and jinns read fields by name.
for _wrapper in StochasticState, PrecisionState:
    _wrapper.__module__ = "stable_state"  # what a pickle names
    setattr(_wrapper, "__getattr__", _inner_field)  # noqa: B010
    for _name in "count", "index":  # or a tuple's methods would be found first
        setattr(_wrapper, _name, property(lambda self, name=_name: _inner_field(self, name)))
