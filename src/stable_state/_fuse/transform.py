"""`fuse_backward`, which updates each scanned layer inside the backward loop.

The step is traced, and its jaxpr goes through three stages:

1. `inlining` removes the calls and branches, so that one list of equations remains.
2. `analysis` finds the gradients that a backward `scan` stacks, and follows them through every
   operation that `rules` can do a layer at a time.
3. `interpreter` runs the other equations as they are, and `loops` runs those inside the `scan`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.core import eval_jaxpr
from jax.extend.core import ClosedJaxpr
from jax.tree_util import keystr
from jaxtyping import Array, PyTree

from .._arguments import check_callable
from .._compat import flax_nnx
from .._steps.calling import is_nnx_object, positional_names
from .analysis import analyse
from .inlining import inlined
from .interpreter import run_fused
from .reporting import warn_of_whole_gradients

Step = TypeVar("Step", bound=Callable[..., Any])


def fuse_backward(step: Step) -> Step:
    """Rewrites a training step so that each scanned layer is updated inside the backward pass.

    The gradient of the whole stack of layers then never exists. The results are those of `step`,
    up to the order of sums. If the update needs a value from all layers, as clipping by the global
    norm does, the backward pass runs twice.

    Put it inside `jit`, and donate the weights and the optimizer's state. Flax NNX objects among
    the arguments are updated in place.

    Args:
        step: A function of any signature that takes a gradient and applies any optimizer. The
            model has to `scan` over its layers.

    Returns:
        A function with the same signature and results as `step`. If some gradient has to be held
        whole, tracing it gives a `UserWarning` that names the parameter and the operation. If no
        gradient comes from scanned layers, it raises `ValueError`.

    Raises:
        TypeError: If `step` is not callable.

    Examples:
        >>> import jax
        >>> def loss(layers):
        ...     return jax.lax.scan(lambda x, w: (x * w, None), 1.0, layers)[0]
        >>> step = ss.fuse_backward(lambda layers: layers - jax.grad(loss)(layers) / 4)
        >>> jax.jit(step)(jnp.array([2.0, 4.0]))
        Array([1. , 3.5], dtype=float32)
    """
    check_callable("step", step)

    @functools.wraps(step, updated=())
    def fused_step(*args: PyTree, **kwargs: PyTree) -> PyTree:
        names = positional_names(step, len(args))
        arguments = dict(zip(names, args, strict=True)) | kwargs

        def call(arguments: dict[str, PyTree]) -> PyTree:
            return step(*[arguments[name] for name in names], **{k: arguments[k] for k in kwargs})

        if any(is_nnx_object(x) for x in jax.tree.leaves(arguments, is_nnx_object)):
            return _call_with_objects(call, arguments)
        return _call_fused(call, arguments)

    return cast(Step, fused_step)


def _call_with_objects(call: Callable[..., PyTree], arguments: dict[str, PyTree]) -> PyTree:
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
    output, new_state = _call_fused(pure_call, inputs)
    nnx.update(objects, new_state)
    return jax.tree.map(lambda x: objects[x] if isinstance(x, _Argument) else x, output)


class _Argument(str):
    """The name of an NNX object that the step returns, which stands in for the caller's own."""


def _call_fused(call: Callable[..., PyTree], arguments: dict[str, PyTree]) -> PyTree:
    """Traces `call` on the arrays among its arguments. Other leaves pass through unchanged."""
    items, treedef = jax.tree.flatten_with_path(arguments)
    arrays = {i: leaf for i, (_, leaf) in enumerate(items) if _is_array(leaf)}
    returned = []

    def flat_call(*values: Array) -> list[Array]:
        traced = dict(zip(arrays, values, strict=True))
        output = call(treedef.unflatten([traced.get(i, x) for i, (_, x) in enumerate(items)]))
        leaves, structure = jax.tree.flatten(output)
        others = {i: leaf for i, leaf in enumerate(leaves) if not _is_array(leaf)}
        returned[:] = structure, others
        return [leaf for leaf in leaves if _is_array(leaf)]

    closed = jax.make_jaxpr(flat_call)(*arrays.values())
    names = [_spell(items[i][0]) for i in arrays]
    results = iter(_run(closed, list(arrays.values()), names))
    structure, others = returned
    positions = range(structure.num_leaves)
    return structure.unflatten([others[i] if i in others else next(results) for i in positions])


def _run(closed: ClosedJaxpr, arrays: list[Array], names: Sequence[str]) -> list[Array]:
    jaxpr = closed.jaxpr

    def as_written(constants: list[Array], arrays: list[Array]) -> list[Array]:
        return list(eval_jaxpr(jaxpr, constants, *arrays))

    @jax.custom_jvp
    def fused(constants: list[Array], arrays: list[Array]) -> list[Array]:
        flat = inlined(jaxpr, constants, arrays)
        labels = ["a value that the step closes over"] * len(constants) + list(names)
        analysis = analyse(flat.jaxpr)
        warn_of_whole_gradients(analysis, labels)
        return run_fused(analysis, [*flat.consts, *constants, *arrays])

    # Inlining loses custom derivatives, so a derivative of the step is taken of the original.
    fused.defjvp(lambda primals, tangents: jax.jvp(as_written, primals, tangents))
    return fused(list(closed.consts), arrays)


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and leaf.dtype != jax.dtypes.float0


def _spell(keys: jax.tree_util.KeyPath) -> str:
    return f"{keys[0].key}{keystr(keys[1:])}"
