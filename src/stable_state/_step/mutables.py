"""Containers that a step may assign into.

Plain ones are copied, so that the assignment hides no change and spares the caller's. Flax
NNX objects are references: the caller expects to see them updated, so they stay themselves.
"""

import jax
from jaxtyping import PyTree

from .._compat import flax_nnx


def copy_containers(tree: PyTree) -> PyTree:
    """The same leaves and NNX objects, in new containers."""
    leaves, treedef = jax.tree.flatten(tree, is_leaf=_is_reference if flax_nnx() else None)
    return treedef.unflatten(leaves)


def snapshot(tree: PyTree) -> PyTree:
    """The same leaves in new containers throughout, which no later assignment reaches."""
    leaves, treedef = jax.tree.flatten(tree)
    return treedef.unflatten(leaves)


def with_references_of(tree: PyTree, repaired: PyTree) -> PyTree:
    """`repaired`, holding the NNX objects of `tree`, which are updated in place to match it."""
    nnx = flax_nnx()
    if nnx is None or repaired is tree:
        return repaired

    def keep(original: PyTree, copy: PyTree) -> PyTree:
        if not _is_reference(original):
            return copy
        leaves = zip(jax.tree.leaves(original), jax.tree.leaves(copy), strict=True)
        if any(old is not new for old, new in leaves):
            nnx.update(original, copy if isinstance(copy, nnx.Variable) else nnx.state(copy))
        return original

    return jax.tree.map(keep, tree, repaired, is_leaf=_is_reference)


def _is_reference(node: object) -> bool:
    nnx = flax_nnx()
    # Where Flax has `Pytree`, modules derive from that and no longer from `Object`.
    return nnx is not None and isinstance(node, getattr(nnx, "Pytree", nnx.Object) | nnx.Variable)
