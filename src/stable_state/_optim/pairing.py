"""Matching the leaves of parameters, gradients and updates, whose trees may differ."""

from typing import Any

import jax
from jaxtyping import PyTree


def counterparts(tree: PyTree, other: PyTree) -> list[Any]:
    """For each leaf of `tree`, the leaf in the same place in `other`, or `None`.

    Equinox leaves `None` in one tree where the other has a leaf. Lookahead's parameters
    and updates hold two copies of the gradients' tree, one level down.
    """
    treedef = jax.tree.structure(tree)
    leaves, other_treedef = jax.tree.flatten(other)
    if treedef == other_treedef:
        return leaves
    paths = [keys for keys, _ in jax.tree.leaves_with_path(tree)]
    by_path = dict(jax.tree.leaves_with_path(other))
    for depth in (0, 1):
        found = [by_path.get(keys[depth:]) for keys in paths]
        if any(leaf is not None for leaf in found):
            return found
    return [None] * len(paths)
