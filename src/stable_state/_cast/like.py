"""`cast_like`: one tree, in the types and places of another."""

import dataclasses
from typing import TypeVar

import jax
from jaxtyping import PyTree

from .._core.diff import Change, Comparison, compare
from .._core.rules import holds
from .._core.types import BFLOAT16, FLOAT16, FLOAT32, LeafType, type_of
from .checks import check_casts
from .enforce import enforce
from .leaves import convert
from .placement import place_like
from .rounding import Key, check_key, round_stochastically, start_noise, streams

Tree = TypeVar("Tree")


def cast_like(
    tree: Tree, like: PyTree, *, check_values: bool = False, key: Key | None = None
) -> Tree:
    """Gives `tree` the types of `like`, by the cast rules, or raises `DriftError`.

    Outside a trace, arrays also move to the devices and layouts of their counterparts, so a
    restored checkpoint runs on the program that was compiled for `like`.

    Args:
        tree: The values.
        like: A tree of the same structure: arrays, scalars or `ShapeDtypeStruct`s.
        check_values: Raise at run time if a cast overflows, or changes an integer.
        key: With a random key or integer seed, narrowing to bfloat16 or float16 is stochastic,
            so that a moving average keeps moving. Pass a new one on each step.

    >>> ss.cast_like({"w": jnp.ones(2)}, {"w": jnp.zeros(2, jnp.bfloat16)})
    {'w': Array([1, 1], dtype=bfloat16)}
    """
    comparison = compare(like, tree, "tree")
    cast = enforce([comparison], "the tree")[0] if key is None else _with_noise(comparison, key)
    if check_values:
        cast = check_casts(tree, cast, "tree")
    leaves, treedef = jax.tree.flatten(cast)
    return treedef.unflatten(map(place_like, leaves, jax.tree.leaves(like)))


def _with_noise(comparison: Comparison, key: Key) -> PyTree:
    check_key(key)

    def narrows(change: Change) -> bool:
        position, before, after = change
        concrete = not isinstance(comparison.leaves[position], jax.ShapeDtypeStruct)
        half = before.dtype in (BFLOAT16, FLOAT16)
        return concrete and half and not holds(before.dtype, after.dtype)

    def in_float32(change: Change) -> LeafType:
        if not narrows(change):
            return change.before
        return dataclasses.replace(change.before, dtype=FLOAT32, memory_space="device")

    leaves = jax.tree.leaves(enforce([comparison.retarget(in_float32)], "the tree")[0])
    targets = {c.position: c.before for c in comparison.changes if narrows(c)}
    for (position, target), stream in zip(
        targets.items(), streams(start_noise(key), list(targets)), strict=True
    ):
        rounded = round_stochastically(leaves[position], stream, target.dtype)
        leaves[position] = convert(rounded, type_of(rounded), target)
    return comparison.treedef.unflatten(leaves)
