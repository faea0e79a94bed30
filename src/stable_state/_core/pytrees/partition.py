"""Passing a tree through a trace, though only some of its leaves can be traced."""

from collections.abc import Callable, Iterable

import equinox as eqx
import jax
from jaxtyping import PyTree

from .types import Leaf

Combine = Callable[[Iterable[Leaf]], PyTree]


def partition(tree: PyTree, is_chosen: Callable[[Leaf], bool]) -> tuple[list[Leaf], Combine]:
    """Returns the chosen leaves, and a function that rebuilds the tree with others in their place.

    Equinox gets the list of leaves and not the tree, since some containers refuse a `None`.
    """
    leaves, treedef = jax.tree.flatten(tree)
    chosen, rest = eqx.partition(leaves, is_chosen)
    values, slots = jax.tree.flatten(chosen)
    return values, lambda new: treedef.unflatten(eqx.combine(slots.unflatten(new), rest))
