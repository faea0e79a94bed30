"""A codec for each leaf of an optimizer's state."""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from .._cast.convert import astype
from .._cast.noise import Noise, Stream, streams
from .._cast.rounding import round_stochastically
from .._compat import PyTreeDef
from .._core.types import BFLOAT16, FLOAT32, Leaf, dtype_of
from .blocks import Shape
from .int8 import Quantized, dequantize, is_quantized, quantize
from .states import PrecisionState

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
