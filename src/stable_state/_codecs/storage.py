"""The containers that wrap an optimizer's state. Saved checkpoints depend on their fields."""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from .._cast.leaves import astype
from .._cast.rounding import Noise, Stream, round_stochastically, streams
from .._compat import PyTreeDef
from .._core.types import BFLOAT16, FLOAT32, Leaf, dtype_of
from .int8 import Quantized, Shape, dequantize, is_quantized, quantize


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


Stored = Leaf  # an array, or a `Quantized`


class Codec(abc.ABC):
    """How one float leaf is stored. Without a stream, it is rounded to the nearest value."""

    @abc.abstractmethod
    def encode(self, x: Leaf, stream: Stream | None) -> Stored: ...

    @abc.abstractmethod
    def decode(self, stored: Stored) -> Leaf:
        """The exact value, in float32."""


@dataclasses.dataclass(frozen=True)
class BFloat16(Codec):
    def encode(self, x: Leaf, stream: Stream | None) -> Stored:
        return astype(x, BFLOAT16) if stream is None else round_stochastically(x, stream, BFLOAT16)

    def decode(self, stored: Stored) -> Leaf:
        return jnp.asarray(stored, FLOAT32)


@dataclasses.dataclass(frozen=True)
class Int8(Codec):
    blocks: Shape
    mapping: Callable[[Quantized], Stored]  # the class of the node that holds codes and scales

    def encode(self, x: Leaf, stream: Stream | None) -> Stored:
        return self.mapping(quantize(x, stream, self.blocks))

    def decode(self, stored: Stored) -> Leaf:
        # On the CPU, `scheduling` may have done the first half.
        return (dequantize(stored) if is_quantized(stored) else stored).astype(FLOAT32)


def codec_of(stored: Stored) -> Codec | None:
    """A stored leaf describes itself, so state needs no optimizer to be read."""
    if is_quantized(stored):
        return Int8(stored["block_scales"].shape, type(stored))
    return BFloat16() if not is_stored_apart(stored) and dtype_of(stored) == BFLOAT16 else None


def is_stored_apart(node: object) -> bool:
    """Whether this is one unit of storage: a quantized leaf, or a nested wrapper's own state."""
    return is_quantized(node) or isinstance(node, PrecisionState)


@dataclasses.dataclass(frozen=True)
class Plan:
    """The codecs of a state's leaves, by position. The other leaves are stored as they are."""

    treedef: PyTreeDef
    codecs: dict[int, Codec]

    @classmethod
    def of(cls, stored: PyTree) -> "Plan":
        leaves, treedef = jax.tree.flatten(stored, is_leaf=is_stored_apart)
        return cls(treedef, {i: codec for i, x in enumerate(leaves) if (codec := codec_of(x))})

    def encoded_positions(self, state: PyTree) -> set[int]:
        """Where the leaves that have a codec are among all the leaves of a decoded state."""
        sizes = (len(jax.tree.leaves(unit)) for unit in self.treedef.flatten_up_to(state))
        starts = [0, *itertools.accumulate(sizes)]
        return {starts[position] for position in self.codecs}

    def decode(self, stored: PyTree) -> PyTree:
        leaves = self.treedef.flatten_up_to(stored)
        for position, codec in self.codecs.items():
            leaves[position] = codec.decode(leaves[position])
        return self.treedef.unflatten(leaves)

    def encode(self, state: PyTree, noise: Noise | None) -> PyTree:
        """Each leaf's position numbers its stream of noise."""
        leaves, positions = self.treedef.flatten_up_to(state), list(self.codecs)
        drawn: Sequence[Stream | None]
        drawn = [None] * len(positions) if noise is None else streams(noise, positions)
        for position, stream in zip(positions, drawn, strict=True):
            leaves[position] = self.codecs[position].encode(leaves[position], stream)
        return self.treedef.unflatten(leaves)


AS_IT_IS = Plan(jax.tree.structure(0), {})  # the whole state is one unit, with no codec
