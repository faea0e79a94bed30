"""Tracing a step as a function of arrays, though it may change its arguments in place."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.tree_util import keystr
from jaxtyping import Array, PyTree

from ..._core.compat import flax_nnx
from ..._core.pytrees.partition import partition
from ..._core.pytrees.paths import one_level
from ..._core.user_steps.nnx_objects import is_nnx_object, leaving_objects_unharmed
from ..._core.user_steps.packing import is_mutable_dataclass
from ..._core.user_steps.statics import contents_of, has_contents, set_contents

Run = Callable[[ClosedJaxpr, list[Array], Sequence[str]], list[Array]]


def call_on_arrays(call: Callable[..., PyTree], arguments: dict[str, PyTree], run: Run) -> PyTree:
    """Returns `call(arguments)`, which `run` computes from a jaxpr, its inputs and their names."""
    originals = list(_containers(arguments))
    changed_keys = {}

    def recording(arguments: dict[str, PyTree]) -> PyTree:
        copies = [(node, contents_of(node)) for node in _containers(arguments)]
        output = call(arguments)
        changes = {
            i: contents_of(x) for i, (x, old) in enumerate(copies) if not has_contents(x, old)
        }
        changed_keys.update((i, list(contents)) for i, contents in changes.items())
        return output, {i: list(contents.values()) for i, contents in changes.items()}

    has_objects = any(is_nnx_object(x) for x in jax.tree.leaves(arguments, is_nnx_object))
    output, changes = (_call_with_objects if has_objects else _call_traced)(
        recording, arguments, run
    )
    for i, values in changes.items():
        set_contents(originals[i], dict(zip(changed_keys[i], values, strict=True)))
    return output


def _containers(node: PyTree) -> Iterator[Any]:
    """Yields the nodes of a tree that a step could change. The trace gets copies of them."""
    if is_nnx_object(node) or node is None:
        return
    if isinstance(node, dict | list) or is_mutable_dataclass(node):
        yield node
    if not jax.tree_util.all_leaves([node]):
        for _, child in one_level(node)[0]:
            yield from _containers(child)


def _call_with_objects(
    call: Callable[..., PyTree], arguments: dict[str, PyTree], run: Run
) -> PyTree:
    """Passes the state of Flax NNX objects in and out, as they cannot be changed in a new trace."""
    nnx = flax_nnx()
    assert nnx is not None
    items, treedef = jax.tree.flatten_with_path(arguments, is_nnx_object)
    leaves = {_spell(keys): leaf for keys, leaf in items}
    objects = {name: leaf for name, leaf in leaves.items() if is_nnx_object(leaf)}
    graph, state = nnx.split(objects)

    def pure_call(inputs: dict[str, PyTree]) -> PyTree:
        copies = nnx.merge(graph, type(state)({name: inputs[name] for name in state}))
        output = call(treedef.unflatten([(inputs | copies)[name] for name in leaves]))
        new_graph, new_state = nnx.split(copies)
        if new_graph != graph:
            raise ValueError(
                "the step changes the attributes of an NNX object, and not only the values of its "
                "variables. Make that change outside the function that you pass to fuse_backward"
            )
        original = {id(copies[name]): _Argument(name) for name in copies}
        output = jax.tree.map(lambda x: original.get(id(x), x), output, is_leaf=is_nnx_object)
        return output, new_state

    inputs = {name: state.get(name) if name in objects else x for name, x in leaves.items()}
    output, new_state = _call_traced(pure_call, inputs, run)
    nnx.update(objects, new_state)
    return jax.tree.map(lambda x: objects[x] if isinstance(x, _Argument) else x, output)


class _Argument(str):
    """The name of an NNX object that the step returns, which stands in for the caller's own."""


def _call_traced(call: Callable[..., PyTree], arguments: dict[str, PyTree], run: Run) -> PyTree:
    """Traces `call` on the arrays among its arguments. Other leaves pass through unchanged."""
    arrays, combine = partition(arguments, _is_array)
    output_combiners = []

    def flat_call(*values: Array) -> list[Array]:
        output = jax.tree.map(_untraced, call(combine(values)))
        results, combine_output = partition(output, _is_array)
        output_combiners.append(combine_output)
        return results

    remedy = "Give fuse_backward a step that takes them as arguments."
    with leaving_objects_unharmed((call, arguments), remedy):
        closed = jax.make_jaxpr(flat_call)(*arrays)
    names = [_spell(keys) for keys, x in jax.tree.leaves_with_path(arguments) if _is_array(x)]
    return output_combiners[0](run(closed, arrays, names))


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and leaf.dtype != jax.dtypes.float0


def _untraced(leaf: Any) -> object:
    """The gradient of an integer has no values, but may still be a tracer."""
    is_float0 = isinstance(leaf, jax.Array) and not _is_array(leaf)
    return np.zeros(np.shape(leaf), jax.dtypes.float0) if is_float0 else leaf


def _spell(keys: jax.tree_util.KeyPath) -> str:
    return f"{keys[0].key}{keystr(keys[1:])}"
