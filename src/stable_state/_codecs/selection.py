"""Choosing the leaves to narrow: only those that are known to be elementwise and safe."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable

import jax
from jax import export
from jax.tree_util import KeyPath, keystr
from jaxtyping import PyTree

from .._compat import PyTreeDef, flax_nnx
from .._core.graph import Graph
from .._core.tracing import Failure, Trace, try_trace
from .._core.trees import containers, key_name
from .._core.types import BFLOAT16, INT8, DType, Kind, Leaf, dtype_of, kind_of, type_of
from .._report.formatting import join_truncated
from . import fields
from .int8 import Shape, scales_shape
from .storage import BFloat16, Codec, Int8, PrecisionState

KeepWide = tuple[Hashable, ...] | Callable[[KeyPath, Leaf], bool]
Init = Callable[[PyTree], PyTree]


@dataclasses.dataclass(frozen=True)
class Selection:
    """The codecs by path, and the leaves that stay wide only because `init` cannot be probed."""

    codecs: dict[KeyPath, Codec]
    undecided: list[KeyPath]
    obstacle: Exception | None


def select(
    init: Init,
    params: PyTree,
    traced: Trace | Failure,
    state: tuple[dict[KeyPath, Leaf], PyTreeDef],
    dtype: DType,
    keep_wide: KeepWide,
) -> Selection:
    """`traced` is the trace of `init(params)`, and `state` its leaves and structure."""
    leaves, treedef = state
    shapes = [type_of(param).shape for param in jax.tree.leaves(params)]
    probe = traced if isinstance(traced, Failure) else _probe(init, params)
    wide = _kept_by_user(leaves, keep_wide) if shapes else set()
    if isinstance(traced, Trace):
        wide |= _weight_copies(traced)
    probed = {} if isinstance(probe, Failure) else probe.leaves
    resized = () if isinstance(probe, Failure) else jax.tree.leaves(probe.arguments)
    elementwise = {(shape, x.shape) for shape, x in zip(shapes, resized, strict=False)}

    codecs, undecided = {}, []
    for (keys, leaf), outer in zip(leaves.items(), containers(treedef), strict=True):
        if keys in wide or kind_of(dtype_of(leaf)) != Kind.FLOAT or not leaf.shape:
            continue
        states = [
            (c.__name__, key_name(k))
            for c, k in zip(outer, keys, strict=True)
            if fields.is_optax_state(c)
        ]
        own = [field for field in states if field[1] not in fields.NESTING]
        if PrecisionState in outer or not all(field in fields.NARROWEST for field in own):
            continue
        if keys in probed:
            grows = probed[keys].shape != leaf.shape
            flat_or_reshaped = leaf.ndim == 1 or any(s in fields.RESHAPING for s, _ in states)
            safe = (leaf.shape, probed[keys].shape) in elementwise
            safe = safe or (bool(own) and grows and flat_or_reshaped)
        elif not (safe := bool(own) and leaf.shape in shapes):
            undecided.append(keys)
        if safe:
            codecs[keys] = _codec(leaf.shape, [dtype, *(fields.NARROWEST[f] for f in own)], outer)
    return Selection(codecs, undecided, probe.error if isinstance(probe, Failure) else None)


def _codec(shape: Shape, limits: list[DType], outer: tuple[type, ...]) -> Codec:
    size = math.prod(shape)
    if BFLOAT16 in limits or export.is_symbolic_dim(size) or size == 0:
        return BFloat16()
    assert set(limits) == {INT8}
    # `nnx.Optimizer` would turn a dict into a `State` at the first update.
    nnx = flax_nnx()
    return Int8(scales_shape(shape), nnx.State if nnx and nnx.State in outer else dict)


def _kept_by_user(leaves: dict[KeyPath, Leaf], keep_wide: KeepWide) -> set[KeyPath]:
    if callable(keep_wide):
        arrays = {keys: leaf for keys, leaf in leaves.items() if dtype_of(leaf) is not None}
        return {keys for keys, leaf in arrays.items() if keep_wide(keys, leaf)}
    names = {keys: list(map(key_name, keys)) for keys in leaves} if keep_wide else {}
    present = dict.fromkeys(itertools.chain.from_iterable(names.values()))
    if unknown := [repr(name) for name in keep_wide if name not in present]:
        known = join_truncated([repr(name) for name in present if name is not None], 20)
        paths = join_truncated(["state" + keystr(keys) for keys in leaves], 3)
        raise ValueError(
            f"keep_wide names {', '.join(unknown)}, which is on the path of no state leaf. "
            + (f"The names are {known}, as in {paths}" if known else "This state has no names")
        )
    return {keys for keys, path in names.items() if any(name in keep_wide for name in path)}


def _weight_copies(traced: Trace) -> set[KeyPath]:
    """The leaves whose first value is computed from the parameters' values."""
    graph = Graph(traced.jaxpr)
    graph.mark([graph.inputs])
    outputs = zip(traced.output_paths, graph.outputs, strict=True)
    return {keys for keys, node in outputs if node.marks}


def _probe(init: Init, params: PyTree) -> Trace | Failure:
    """Traces `init` with each axis at a new size of its own, which tells `(n, n)` from `(n, m)`.

    Sizes first grow by as little as they can, to stay on their side of thresholds such as
    Adafactor's. If `init` needs them to divide, they grow by multiples.
    """
    leaves, treedef = jax.tree.flatten(params)

    def resized(grow: Callable[[int, int], int]) -> Trace | Failure:
        sizes: dict[tuple[int, int, int], int] = {}

        def resize(leaf: Leaf) -> jax.ShapeDtypeStruct:
            own = type_of(leaf)
            axes = [(size, axis, len(own.shape)) for axis, size in enumerate(own.shape)]
            for axis in axes:
                if axis not in sizes:
                    larger = (grow(axis[0], step) for step in itertools.count(1))
                    sizes[axis] = next(n for n in larger if n not in sizes.values())
            return jax.ShapeDtypeStruct([sizes[axis] for axis in axes], own.dtype)

        return try_trace(lambda *flat: init(treedef.unflatten(flat)), *map(resize, leaves))

    probe = resized(lambda size, step: size + step)
    if isinstance(probe, Failure):
        return resized(lambda size, step: (size or 1) * (step + 1))
    return probe
