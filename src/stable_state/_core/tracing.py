"""Tracing a step for its types, without computing anything."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jaxtyping import PyTree

from .. import _compat
from .types import aval_of, type_of


class Trace(NamedTuple):
    """A traced call. The jaxpr's inputs and outputs are the array leaves of these trees."""

    jaxpr: Any
    arguments: tuple[PyTree, ...]
    result: PyTree  # with a `ShapeDtypeStruct` for each array


def trace(function: Callable[..., PyTree], *arguments: PyTree) -> Trace:
    """Like `jax.eval_shape`, but non-array leaves pass through and nothing is cached."""
    leaves, treedef = jax.tree.flatten(arguments)
    positions = [i for i, leaf in enumerate(leaves) if aval_of(leaf) is not None]
    results = []

    def flat_function(*arrays: Any) -> list[Any]:
        filled = list(leaves)
        for position, array in zip(positions, arrays, strict=True):
            filled[position] = _as_varying_as(array, leaves[position])
        result = function(*jax.tree.unflatten(treedef, filled))
        results.append(jax.tree.map(abstract, result))
        return [leaf for leaf in jax.tree.leaves(result) if aval_of(leaf) is not None]

    with jax.disable_jit(False):
        closed = jax.make_jaxpr(flat_function)(*(leaves[i] for i in positions))
    return Trace(closed.jaxpr, arguments, results[0])


def array_paths(tree: PyTree) -> list[tuple[Any, ...]]:
    """The paths of the leaves that `trace` turns into jaxpr variables, in order."""
    return [keys for keys, x in jax.tree.leaves_with_path(tree) if aval_of(x) is not None]


def abstract(leaf: Any) -> Any:
    return leaf if aval_of(leaf) is None else type_of(leaf).struct()


def _as_varying_as(tracer: Any, leaf: Any) -> Any:
    """Older JAX traces a `ShapeDtypeStruct` without its varying axes."""
    missing = _compat.varying_axes(aval_of(leaf)) - _compat.varying_axes(tracer.aval)
    return _compat.make_varying(tracer, missing) if missing else tracer
