"""Which state leaves are stored in bfloat16, and what carries the rounding noise."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from .._blame.graph import Graph
from .._cast.dtypes import promote, recast
from .._cast.rounding import Noise
from .._core.diff import Keys
from .._core.tracing import array_paths, trace
from .._core.types import Kind, Optimizer, aval_of, dtype_of, is_half, kind_of, type_of
from .._report.errors import warn_precision
from .._report.text import join_truncated


class StochasticState(NamedTuple):
    """The state under `rounding="stochastic"`. Saved checkpoints depend on these fields."""

    inner: optax.OptState
    noise: Noise


def _inner_field(self: StochasticState, name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(self.inner, name)


# `MultiSteps.has_updated`, `schedule_free_eval_params` and jinns read fields by name.
setattr(StochasticState, "__getattr__", _inner_field)  # noqa: B010

_LARGE = 1024  # elements

# By name, as older optax exports few of these classes.
_FULL_PRECISION_FIELDS = {
    # Zeros at first, then weights or gradients that are subtracted from nearly equal ones.
    "ScaleByLBFGSState": ("params", "updates"),
    "ScaleByZoomLinesearchState": ("grad",),
    "ScaleByBacktrackingLinesearchState": ("grad",),
    "SAMState": ("cache",),
    "DoGState": ("init_params",),
    # Its running maximum would keep the peaks of the rounding noise.
    "ScaleByAmsgradState": ("nu",),
    "InjectHyperparamsState": ("hyperparams",),
    "InjectStatefulHyperparamsState": ("hyperparams", "hyperparams_states"),
}


def store_in_bf16(tx: Optimizer, params: PyTree, state: PyTree) -> PyTree:
    """Narrows the leaves of a new state that grow with the model and can bear it."""
    kept = _weight_copies(tx, params) | _listed_fields(state)
    kept |= _small_fixed_leaves(tx, params, state)
    items = jax.tree.leaves_with_path(state)

    def choose(position: int, dtype: Any) -> Any:
        keys, leaf = items[position]
        narrow = leaf.ndim > 0 and kind_of(dtype) == Kind.FLOAT and keys not in kept
        return jnp.dtype(jnp.bfloat16) if narrow else None

    return recast(state, choose)


def half_precision_paths(state: PyTree) -> list[Keys]:
    items = jax.tree.leaves_with_path(state)
    return [keys for keys, x in items if aval_of(x) is not None and is_half(dtype_of(x))]


def warn_if_narrowed_by(params: PyTree, tx: Optimizer, state: PyTree) -> None:
    """Warns of state that is half precision only because the parameters are."""
    if not any(is_half(dtype_of(leaf)) for leaf in jax.tree.leaves(params)):
        return
    narrow = half_precision_paths(state)
    if narrow:
        wide = trace(lambda p: tx.init(promote(p, jnp.dtype(jnp.float32))), params).result
        chosen = set(half_precision_paths(wide))
        narrow = [keys for keys in narrow if keys not in chosen]
    if narrow:
        names = ["state" + jax.tree_util.keystr(keys) for keys in narrow]
        warn_precision(
            f"optimizer state is in half precision because the parameters are: {join_truncated(names, 5)}. "
            "Running averages stall there (in bfloat16, Adam's second moment stops moving). Pass "
            "state_dtype=jnp.float32 to stabilize or, to keep the memory saving, "
            'state_dtype=jnp.bfloat16, rounding="stochastic", key=0.'
        )


def _weight_copies(tx: Optimizer, params: PyTree) -> set[Keys]:
    """The leaves whose first value is computed from the parameters' values."""
    traced = trace(tx.init, params)
    graph = Graph(traced.jaxpr)
    graph.mark([graph.inputs])
    outputs = zip(array_paths(traced.result), graph.outputs, strict=True)
    return {keys for keys, node in outputs if node.marks}


def _listed_fields(state: PyTree, prefix: Keys = ()) -> set[Keys]:
    found: set[Keys] = set()
    nodes = jax.tree.leaves_with_path(
        state, is_leaf=lambda x: x is not state and type(x).__name__ in _FULL_PRECISION_FIELDS
    )
    fields = _FULL_PRECISION_FIELDS.get(type(state).__name__, ())
    for keys, node in nodes:
        if fields and getattr(keys[0], "name", None) in fields:
            found.add(prefix + keys)
        elif type(node).__name__ in _FULL_PRECISION_FIELDS:
            found |= _listed_fields(node, prefix + keys)
    return found


def _small_fixed_leaves(tx: Optimizer, params: PyTree, state: PyTree) -> set[Keys]:
    """The leaves that a model twice the size would not enlarge, such as coefficients."""
    doubled = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct([2 * n for n in type_of(x).shape], dtype_of(x)), params
    )
    try:
        larger = dict(jax.tree.leaves_with_path(trace(tx.init, doubled).result))
    except Exception:  # the optimizer was built for these shapes alone
        return set()
    return {
        keys
        for keys, leaf in jax.tree.leaves_with_path(state)
        if aval_of(leaf)
        and leaf.shape == getattr(larger.get(keys), "shape", ())
        and leaf.size < _LARGE  # last, as a symbolic size cannot be compared
    }
