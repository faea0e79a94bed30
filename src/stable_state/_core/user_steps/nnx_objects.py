"""Flax NNX's objects, which a step changes in place."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jaxtyping import PyTree

from ..compat import flax_nnx
from .reachable import reachable_from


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


def map_arrays(function: Callable[[Any], Any], tree: PyTree) -> PyTree:
    """Like `jax.tree.map`, but it also enters modules that are no pytrees, and keeps ties."""
    nnx = flax_nnx()
    leaves, treedef = jax.tree.flatten(tree, is_nnx_object)
    objects = {i: x for i, x in enumerate(leaves) if is_nnx_object(x)}
    if nnx is not None and objects:
        graph, state = nnx.split(objects)
        objects = nnx.merge(graph, jax.tree.map(function, state))
    return treedef.unflatten(
        objects[i] if i in objects else function(x) for i, x in enumerate(leaves)
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Split:
    """A module with `pytree=False`, as a pytree."""

    state: PyTree
    graph: Any = dataclasses.field(metadata={"static": True})


def as_pytree(tree: PyTree) -> PyTree:
    """Splits each module that is no pytree, so that its arrays can be traced."""
    nnx: Any = flax_nnx()
    if not any(map(is_nnx_object, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda x: _Split(*nnx.split(x)[::-1]) if is_nnx_object(x) else x, tree)


def as_objects(tree: PyTree) -> PyTree:
    """Undoes `as_pytree`."""
    nnx: Any = flax_nnx()
    leaves, treedef = jax.tree.flatten(tree, lambda x: type(x) is _Split)
    if _Split not in map(type, leaves):
        return tree
    return treedef.unflatten(
        nnx.merge(x.graph, x.state) if type(x) is _Split else x for x in leaves
    )


@contextlib.contextmanager
def leaving_objects_unharmed(call: object, remedy: str) -> Iterator[None]:
    """Restores the NNX objects that a failed trace has emptied, and explains the failure.

    When `nnx.jit` returns, it clears each object that it was given and then fills it again. If the
    object is from outside our trace, Flax raises between the two. `call` holds the step and its
    arguments.
    """
    if flax_nnx() is None:
        yield
        return
    from flax.errors import TraceContextError

    classes = _nnx_classes()
    objects = [x for x in reachable_from(call) if issubclass(type(x), classes)]
    recorded = [(x, dict(vars(x))) for x in objects if hasattr(x, "__dict__")]
    try:
        yield
    except Exception as error:
        emptied = [(x, old) for x, old in recorded if not old.keys() <= vars(x).keys()]
        for each, attributes in emptied:
            vars(each).update(attributes)
        if not isinstance(error, TraceContextError):
            raise
        outcome = "They are unharmed"
        if not emptied:
            outcome = "If it passed one to nnx.jit, Flax may have emptied it, so create it again"
        raise ValueError(
            "this step changes Flax NNX objects that are not among its arguments, or passes them "
            f"to nnx.jit, so it cannot be traced. {outcome}. {remedy}"
        ) from error
