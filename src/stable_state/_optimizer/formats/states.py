"""The classes that wrap an optimizer's state.

Saved checkpoints depend on the names and the order of their fields, and pickles on their module.
"""

from typing import Any, NamedTuple

import jax
import optax
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from ..._core.pytrees.paths import Names, names_of
from .rounding import Noise


def _inner_field(state: "Wrapper", name: str) -> object:
    """`MultiSteps.has_updated`, `schedule_free_eval_params` and jinns read fields by name."""
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(state.inner, name)


# The methods of `tuple` would hide these two fields.
_inner_count: Any = property(lambda state: _inner_field(state, "count"))
_inner_index: Any = property(lambda state: _inner_field(state, "index"))


class StochasticState(NamedTuple):
    """The state under stochastically rounded bfloat16 storage, with unprotected weights.

    Any other attribute is read from `inner`.

    Attributes:
        inner: The inner optimizer's state, as it is stored.
        noise: Two words of seed and the step count, from which the rounding noise is computed.
    """

    inner: optax.OptState
    noise: Noise

    __module__ = "stable_state"
    __getattr__ = _inner_field
    count = _inner_count
    index = _inner_index


class PrecisionState(NamedTuple):
    """The state with protected weights.

    Any other attribute is read from `inner`.

    Attributes:
        inner: The inner optimizer's state, as it is stored.
        noise: Two words of seed and the step count, from which the rounding noise is computed.
        residuals: With compensated weights, the parameters' tree with an integer array for
            each protected weight. Otherwise `None`.
    """

    inner: optax.OptState
    noise: Noise
    residuals: PyTree = None

    __module__ = "stable_state"
    __getattr__ = _inner_field
    count = _inner_count
    index = _inner_index


class EightBitState(NamedTuple):
    """The state under `"8bit"` storage.

    Any other attribute is read from `inner`.

    Attributes:
        inner: The inner optimizer's own tree, with an int8 or uint8 array of codes in place of
            each narrow leaf. Read the values with `plain_state`.
        noise: Two words of seed and the step count, from which the rounding noise is computed.
        residuals: With compensated weights, the parameters' tree with an integer array for
            each protected weight. Otherwise `None`.
        exponents: A small vector that gives the scale of each array of codes, in the order of the
            leaves, and ends in a checksum. If the optimizer has one-byte arrays of its own, it is
            a tuple instead, with `None` for each of those.
    """

    inner: optax.OptState
    noise: Noise
    residuals: PyTree
    exponents: PyTree

    __module__ = "stable_state"
    __getattr__ = _inner_field
    count = _inner_count
    index = _inner_index


Wrapper = StochasticState | PrecisionState | EightBitState


def is_wrapper(node: object) -> bool:
    return isinstance(node, Wrapper)


def residuals_of(state: PyTree) -> PyTree:
    return state.residuals if isinstance(state, PrecisionState | EightBitState) else None


def wrappers_in(state: PyTree, prefix: KeyPath = ()) -> dict[tuple[Names, int], Wrapper]:
    """Returns each wrapper by its path in the plain state, and by how many are around it there."""
    found = {}
    for keys, node in jax.tree.leaves_with_path(state, is_leaf=is_wrapper):
        if is_wrapper(node):
            names = names_of(prefix + keys)
            found[names, 0] = node
            for (inner, depth), wrapper in wrappers_in(node.inner, prefix + keys).items():
                found[inner, depth + (inner == names)] = wrapper
    return found
