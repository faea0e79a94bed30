"""Makes XLA's CPU backend update one parameter at a time, to save memory.

Both the updates and the new state are computed from the old state. Before it overwrites a donated
buffer that is still needed, XLA copies it, and on the CPU it schedules all such copies at the
start. That takes as much temporary memory as the state itself, and more than twice the time.

So each parameter's narrow leaves are read inside a `cond`, which XLA cannot fuse or move, and
each `cond` depends on the one before it. The copies then share one buffer, which stays in the
cache. Each `cond` also depends on its parameter's gradient, or they would all run before the
backward pass. No value changes, and no communication is added.

An `optimization_barrier` does not hold the copies back: it leaves 4 temporary bytes per parameter,
where the `cond`s leave 0.25.

Other platforms need none of this. The reads are therefore one primitive, which is lowered to the
`cond`s only when the program is compiled for a CPU. `lax.platform_dependent` could choose too, but
it traces both versions everywhere, and leaves branches of its own in an exported program.
"""

import collections
import dataclasses
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import export
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jax.interpreters import mlir, partial_eval
from jaxtyping import Array, Float, PyTree

from ..._core.compat import PyTreeDef, any_staged
from ..._core.pytrees.paths import by_ending, by_names, names_of
from ..._core.pytrees.types import BFLOAT16, Kind, Leaf, type_of
from ..formats.primitives import cpu_primitive
from ..formats.storage import Stored, array_of, decode_to_bfloat16, is_coded, is_stored_leaf

_SMALLEST = 1 << 16  # For an array with fewer elements, a copy is cheaper than a `cond`.

Token = Float[Array, ""]  # It always equals 1, but XLA does not know that.


def one_parameter_at_a_time(
    stored: PyTree, weights: PyTree, grads: PyTree
) -> tuple[PyTree, PyTree]:
    """Returns `stored` and `weights` with the same values. Large codes come back as bfloat16."""
    trees = stored, weights
    if not any_staged(jax.tree.leaves((trees, grads))):
        return trees
    items, treedef = jax.tree.flatten_with_path(trees, is_leaf=is_stored_leaf)
    leaves = [leaf for _, leaf in items]
    gradients = by_names(grads)
    parameters = {keys: keys for keys in gradients}
    positions_of = collections.defaultdict(list)
    gradient_of = {}
    for position, ((tree, *keys), leaf) in enumerate(items):
        parameter = by_ending(names_of(tuple(keys)), parameters)
        if parameter is None:
            continue
        # A parameter without state may be frozen, and then its gradient need never be computed.
        if tree.idx == 0:
            gradient_of[parameter] = gradients[parameter]
        if _is_large_and_narrow(leaf):
            positions_of[parameter].append(position)
    if len(positions_of) < 2:
        return trees

    groups = [
        ([leaves[i] for i in positions], _if_addable(gradient_of.get(name), leaves[positions[-1]]))
        for name, positions in positions_of.items()
    ]
    operands, structure = jax.tree.flatten(groups)
    copies = read_p.bind(*operands, structure=structure)
    for position, copy in zip(itertools.chain(*positions_of.values()), copies, strict=True):
        leaves[position] = copy
    return treedef.unflatten(leaves)


def is_for_many_parameters(read: JaxprEqn) -> bool:
    return len(read.params["structure"].children()) > 1


def read_each_alone(*operands: Array, structure: PyTreeDef) -> list[Array]:
    """Does what `read_p` does, but each parameter waits only for its own gradient."""
    groups = [jax.tree.flatten([group]) for group in structure.unflatten(operands)]
    return [x for leaves, treedef in groups for x in read_p.bind(*leaves, structure=treedef)]


def _read_in_any_order(*operands: Array, structure: PyTreeDef) -> list[Array]:
    groups = structure.unflatten(operands)
    return [decode_to_bfloat16(leaf) for leaves, _ in groups for leaf in leaves]


def _read_in_order(*operands: Array, structure: PyTreeDef) -> list[Array]:
    token = jax.lax.optimization_barrier(jnp.ones((), jnp.float32))
    copies = []
    for leaves, grad in structure.unflatten(operands):
        read, token = _read_after(token, leaves, grad)
        copies += read
    return copies


@jax.jit
def _read_after(
    token: Token, leaves: list[Stored], grad: Array | None
) -> tuple[list[Array], Token]:
    copies, token = jax.lax.cond(token > 0, _read, _never_runs, leaves, grad, token)
    # XLA can fuse neither of these steps, so they delay the next parameter's `cond` until the
    # work on this parameter is done.
    token = token / jnp.sqrt(token)
    return copies, jax.lax.cond(token > 0, lambda token: token / token, jnp.negative, token)


def _read(leaves: list[Stored], _: Array | None, token: Token) -> tuple[list[Array], Token]:
    return [decode_to_bfloat16(leaf) for leaf in leaves], token / token


def _never_runs(
    leaves: list[Stored], grad: Array | None, token: Token
) -> tuple[list[Array], Token]:
    """This branch must differ from `_read` and must use `grad`, or XLA removes them."""
    copies = [-(array_of(x).astype(jnp.bfloat16) if is_coded(x) else x) for x in leaves]
    if grad is not None:
        copies[-1] += jax.lax.stop_gradient(grad).astype(copies[-1].dtype)
    return copies, token


def _if_addable(grad: Leaf, leaf: Stored) -> Array | None:
    """Returns the gradient if adding it to `leaf` changes no type and moves no data."""
    if not isinstance(grad, jax.Array) or type_of(grad).kind != Kind.FLOAT:
        return None
    like = type_of(array_of(leaf))
    same = dataclasses.replace(type_of(grad), dtype=like.dtype, weak_type=False) == like
    return grad if same else None


def _is_large_and_narrow(leaf: Stored) -> bool:
    array = array_of(leaf)
    if not isinstance(array, jax.Array) or array.dtype.itemsize > 2 or array.dtype == bool:
        return False
    size = math.prod(array.shape)
    return not export.is_symbolic_dim(size) and size >= _SMALLEST


def _output_types(*operands: ShapedArray, structure: PyTreeDef) -> list[ShapedArray]:
    return [
        array_of(leaf).update(dtype=BFLOAT16) if is_coded(leaf) else leaf
        for leaves, _ in structure.unflatten(operands)
        for leaf in leaves
    ]


def _batched(
    _: object, operands: list[Array], axes: list[int | None], structure: PyTreeDef
) -> tuple[list[Array], list[int | None]]:
    """Reads a batch in any order. A leaf that is not batched stays so."""
    copies = []
    copy_axes = []
    positions = structure.unflatten(range(len(operands)))
    for leaf in (leaf for leaves, _ in positions for leaf in leaves):
        stored, own_axes = (jax.tree.map(x.__getitem__, leaf) for x in (operands, axes))
        is_batched = bool(jax.tree.leaves(own_axes))
        read = jax.vmap(decode_to_bfloat16, (own_axes,)) if is_batched else decode_to_bfloat16
        copies.append(read(stored))
        copy_axes.append(0 if is_batched else None)
    return copies, copy_axes


def _without_unused(used: list[bool], *others: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Drops the leaves that nothing reads, and with them the gradients that they wait for."""
    eqn = others[-1]  # The newest JAX passes one more argument before it.
    is_used = iter(used)
    groups = []
    for leaves, grad in eqn.params["structure"].unflatten(range(len(eqn.invars))):
        kept = [leaf for leaf in leaves if next(is_used)]
        if kept:  # The gradient has the type of the last leaf, and perhaps of no other.
            groups.append((kept, grad if kept[-1] is leaves[-1] else None))
    positions, structure = jax.tree.flatten(groups)
    needed = set(positions)
    smaller = eqn.replace(
        invars=[eqn.invars[position] for position in positions],
        outvars=list(itertools.compress(eqn.outvars, used)),
        params={"structure": structure},
    )
    return [i in needed for i in range(len(eqn.invars))], smaller if groups else None


read_p = cpu_primitive(
    "read_one_parameter_at_a_time",
    _read_in_any_order,
    output_types=_output_types,
    batched=_batched,
    lower_for_cpu=mlir.lower_fun(_read_in_order),
)
partial_eval.dce_rules[read_p] = _without_unused
