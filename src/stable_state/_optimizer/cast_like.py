"""`cast_like`, which gives one tree the types and placement of another."""

import dataclasses
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from .._core.arguments import optional_flag
from .._core.casting.checks import check_casts
from .._core.casting.enforce import enforce
from .._core.casting.leaves import convert
from .._core.casting.placement import place_like
from .._core.messages.errors import warn_precision
from .._core.pytrees.diff import Change, Comparison, compare
from .._core.pytrees.rules import holds
from .._core.pytrees.types import FLOAT32, LeafType, is_half, type_of
from .formats.rounding import Key, check_key, round_stochastically, start_noise, streams

Tree = TypeVar("Tree")


def cast_like(
    tree: Tree, like: PyTree, *, check_values: bool | None = None, key: Key | None = None
) -> Tree:
    """Casts `tree` to the types of `like`, as far as the cast rules allow.

    Outside `jit`, each array also moves to the devices and layout of its counterpart. A restored
    checkpoint then runs on the program that was compiled for `like`. To cast without moving, give
    it `ShapeDtypeStruct`s that have no sharding.

    Args:
        tree: The values to cast.
        like: A tree of the same structure, with arrays, scalars or `ShapeDtypeStruct`s as leaves.
        check_values: Which casts are checked at run time. By default it is those that could wrap
            an integer. `True` checks every cast for overflow and for a changed integer, and
            `False` checks nothing.
        key: A random key or an integer seed. If it is given, casts to bfloat16, float16 and float8
            round stochastically, so that a moving average does not stall. Use a new one on each
            step.

    Returns:
        The values of `tree`, in the types of `like`.

    Raises:
        DriftError: If the structures differ, or the cast rules refuse a leaf.

    Examples:
        >>> ss.cast_like({"w": jnp.ones(2)}, {"w": jnp.zeros(2, jnp.bfloat16)})
        {'w': Array([1, 1], dtype=bfloat16)}
    """
    comparison = compare(like, tree, "tree")
    cast = enforce([comparison], "the tree")[0] if key is None else _with_noise(comparison, key)
    cast = check_casts(tree, cast, "tree", optional_flag("check_values", check_values))
    leaves, treedef = jax.tree.flatten(cast)
    pairs = zip(leaves, jax.tree.leaves(like), strict=True)
    return treedef.unflatten([place_like(leaf, other) for leaf, other in pairs])


def _with_noise(comparison: Comparison, key: Key) -> PyTree:
    """Casts the compared tree, going through float32 and stochastic rounding where it narrows."""
    check_key(key)

    def narrows(change: Change) -> bool:
        position, before, after = change
        concrete = not isinstance(comparison.leaves[position], jax.ShapeDtypeStruct)
        return concrete and is_half(before.dtype) and not holds(before.dtype, after.dtype)

    def in_float32(change: Change) -> LeafType:
        if not narrows(change):
            return change.before
        return dataclasses.replace(change.before, dtype=FLOAT32, memory_space="device")

    if any(c.before.dtype == FLOAT32 and c.after.dtype == jnp.float64 for c in comparison.changes):
        warn_precision(
            "key applies only to floats narrower than 32 bits, so float64 is rounded to the "
            "nearest float32. Leave the key out for those leaves."
        )
    leaves = jax.tree.leaves(enforce([comparison.retarget(in_float32)], "the tree")[0])
    targets = {c.position: c.before for c in comparison.changes if narrows(c)}
    for (position, target), stream in zip(
        targets.items(), streams(start_noise(key), list(targets)), strict=True
    ):
        rounded = round_stochastically(leaves[position], stream, target.dtype)
        leaves[position] = convert(rounded, type_of(rounded), target)
    return comparison.treedef.unflatten(leaves)
