"""Flax NNX's objects, which a step changes in place."""

import jax
from jaxtyping import PyTree

from ..compat import flax_nnx


def with_references_of(tree: PyTree, repaired: PyTree) -> PyTree:
    """Writes `repaired` into the NNX objects of `tree`, and returns it with those objects."""
    nnx = flax_nnx()
    if nnx is None or repaired is tree:
        return repaired

    def keep(original: PyTree, copy: PyTree) -> PyTree:
        if not is_nnx_object(original):
            return copy
        leaves = zip(jax.tree.leaves(original), jax.tree.leaves(copy), strict=True)
        if any(old is not new for old, new in leaves):
            nnx.update(original, copy if isinstance(copy, nnx.Variable) else nnx.state(copy))
        return original

    return jax.tree.map(keep, tree, repaired, is_leaf=is_nnx_object)


def nnx_classes() -> tuple[type, ...]:
    nnx = flax_nnx()
    # In newer Flax, modules derive from `Pytree` and not from `Object`.
    return () if nnx is None else (getattr(nnx, "Pytree", nnx.Object), nnx.Variable)


def is_nnx_object(node: object) -> bool:
    return isinstance(node, nnx_classes())


def with_sharing_of(originals: PyTree, copies: PyTree) -> PyTree:
    """Returns `copies`, with the variables tied again that copying the trees has parted."""
    nnx = flax_nnx()
    if nnx is None:
        return copies
    leaves = jax.tree.leaves(originals, lambda node: isinstance(node, nnx.Variable))
    variables = [id(leaf) for leaf in leaves if isinstance(leaf, nnx.Variable)]
    if len(set(variables)) == len(variables):
        return copies
    return with_references_of(nnx.clone(originals), copies)
