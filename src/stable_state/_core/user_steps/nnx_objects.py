"""Flax NNX's objects, which a step changes in place."""

import contextlib
import gc
from collections.abc import Iterator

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


def _nnx_classes() -> tuple[type, ...]:
    nnx = flax_nnx()
    # In newer Flax, modules derive from `Pytree` and not from `Object`.
    return () if nnx is None else (getattr(nnx, "Pytree", nnx.Object), nnx.Variable)


def is_nnx_object(node: object) -> bool:
    return isinstance(node, _nnx_classes())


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


@contextlib.contextmanager
def leaving_objects_unharmed(remedy: str = "") -> Iterator[None]:
    """Restores the NNX objects that a failed trace has emptied, and explains the failure.

    When `nnx.jit` returns, it clears each object that it was given and then fills it again. If the
    object is from outside our trace, Flax raises between the two. A step can reach such an object
    through any closure or global, so all live ones are recorded.
    """
    if flax_nnx() is None:
        yield
        return
    from flax.errors import TraceContextError

    recorded = [(x, dict(vars(x))) for x in _live_objects() if hasattr(x, "__dict__")]
    try:
        yield
    except Exception as error:
        for each, attributes in recorded:
            if not attributes.keys() <= vars(each).keys():
                vars(each).update(attributes)
        if not isinstance(error, TraceContextError):
            raise
        raise ValueError(
            "this step changes Flax NNX objects that are not among its arguments, or passes them "
            f"to nnx.jit, so it cannot be traced. They are unharmed. {remedy}"
        ) from error


def _live_objects() -> list[object]:
    everything = gc.get_objects()
    classes = {kind for kind in set(map(type, everything)) if issubclass(kind, _nnx_classes())}
    return [x for x in everything if type(x) in classes]
