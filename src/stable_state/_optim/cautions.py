"""The warnings of `stabilize`: setups that run, but may not train as the user expects."""

import math
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath, keystr
from jaxtyping import PyTree

from .._cast.enforce import promote
from .._codecs.fields import measures_distance
from .._codecs.int8 import is_quantized
from .._codecs.selection import Selection
from .._codecs.storage import PrecisionState
from .._core.diff import Comparison
from .._core.graph import Graph
from .._core.rules import holds
from .._core.tracing import Failure, try_trace
from .._core.trees import by_ending, by_path, containers
from .._core.types import FLOAT16, FLOAT32, DType, Leaf, Optimizer, dtype_of, is_half, is_inexact
from .._report.errors import warn_precision
from .._report.formatting import join_truncated
from .frozen import default_grads, own_leaves, trainable
from .inner import enclosing
from .masks import showing
from .options import Options


def warn_of_half_precision(tx: Optimizer, options: Options, params: PyTree, state: PyTree) -> None:
    """One warning, for all that can go wrong because the weights are in half precision."""
    if options.compute_dtype is None and hasattr(tx.update, "stabilized"):
        return  # the inner wrapper has had its say
    floats = trainable(params)
    if not any(is_half(dtype_of(leaf)) for leaf in jax.tree.leaves(floats)):
        return
    parts = []
    if options.weights is None and (weights := _unprotected(floats, state, options)):
        parts.append(
            f"these weights are in half precision: {_names('params', weights)}. A step below 0.2% "
            "to 0.4% of a bfloat16 weight rounds away, which can stop fine-tuning. Pass "
            'weights="stochastic" (no memory) or weights="compensated" to stabilize, or '
            'weights="nearest" if the rounding is meant.'
        )
    if options.compute_dtype is None and (narrow := _inherited(tx, params, state)):
        parts.append(
            "optimizer state is in half precision because the parameters are: "
            f"{_names('state', narrow)}. Running averages stall there (in bfloat16, Adam's second "
            "moment stops moving). Protecting the weights cures that too, as does "
            "state_dtype=jnp.float32 or, to keep the memory saving, state_dtype=jnp.bfloat16, "
            'rounding="stochastic".'
        )
    if options.shows_noisy_weights and measures_distance(state):
        weights = [keys for keys, leaf in by_path(floats).items() if is_half(dtype_of(leaf))]
        parts.append(
            "this optimizer takes its rate from how far the weights have moved, and will mistake "
            f"the rounding noise in {_names('params', weights)} for progress. Pass "
            'weights="compensated" to stabilize, with float32 or bfloat16 state.'
        )
    if parts:
        warn_precision(" Also, ".join(parts))


def warn_of_flushed_updates(updates: Comparison) -> None:
    flushed = [
        c
        for c in updates.changes
        if c.before.dtype == FLOAT16 and not holds(FLOAT16, c.after.dtype)
    ]
    if flushed:
        names = _names("updates", [drift.keys for drift in updates.drifts(flushed)])
        warn_precision(
            f"updates are cast down to float16: {names}. "
            "A step below 3e-8 becomes zero there, and one below 6e-5 loses digits. For float16 "
            'weights, pass weights="stochastic" or weights="compensated" to stabilize, or '
            'weights="nearest" if the rounding is meant. For wider weights, pass params to '
            "update, or set updates_like=None."
        )


def warn_of_undecided_leaves(selection: Selection) -> None:
    if selection.undecided:
        obstacle = selection.obstacle
        reason = "gave another state" if obstacle is None else f"raised {type(obstacle).__name__}"
        warn_precision(
            f"{_names('state', selection.undecided)} will stay in float32. Only elementwise state "
            "is narrowed, which is found by tracing init on parameters of other shapes, and that "
            f"{reason}. Let init take any shapes, or name these leaves in keep_wide."
        )


def warn_of_unseen_dtypes(tx: Optimizer, dtype: DType | None, params: PyTree) -> None:
    """Warns if promotion changes what is trained, by a rule that `masks` could not reach."""
    floats = trainable(params)
    dtypes = set(map(dtype_of, jax.tree.leaves(floats)))
    if dtype is None or not any(own is not None and not holds(own, dtype) for own in dtypes):
        return
    init, update = (showing(own_leaves(params), getattr(tx, f)) for f in ("init", "update"))

    def behaviour(cast: Callable[[PyTree], PyTree]) -> dict[KeyPath, int] | None:
        """The state's paths or, if a rule could tell leaves apart, what each update reads."""

        def first_update(grads: PyTree, floats: PyTree) -> PyTree:
            state = init(cast(floats))
            return state, update(cast(grads), state, cast(floats))[0]

        with enclosing(dtype):
            state = try_trace(lambda floats: init(cast(floats)), floats)
            step = (
                try_trace(first_update, default_grads(floats), floats) if len(dtypes) > 1 else None
            )
        if isinstance(state, Failure):
            return None
        found = {("state", *keys): 0 for keys in state.leaves}
        if step is None or isinstance(step, Failure):
            return found
        graph = Graph(step.jaxpr)
        inputs = list(zip(step.input_paths, graph.inputs, strict=True))
        graph.mark([[node for keys, node in inputs if keys[0].idx == i] for i in (0, 1)])
        outputs = zip(step.output_paths, graph.outputs, strict=True)
        return found | {("updates", *keys[1:]): n.marks for keys, n in outputs if keys[0].idx == 1}

    own, wide = behaviour(lambda tree: tree), behaviour(lambda tree: promote(tree, dtype))
    if own is None or wide is None:
        return
    differing = [
        k
        for k in own | wide
        if own.get(k) != wide.get(k) and (k[0] == "state" or (k in own and k in wide))
    ]
    if differing:
        names = join_truncated([root + keystr(tuple(keys)) for root, *keys in differing], 5)
        warn_precision(
            f"this optimizer treats leaves by their dtype, but is run on them in {dtype}, which "
            f"changes {names}. Choose the leaves by path, or with a mask function given to "
            "optax.masked or optax.partition, which is shown their own dtypes."
        )


def _unprotected(floats: PyTree, state: PyTree, options: Options) -> list[KeyPath]:
    """The half-precision weights that have state: the others are frozen, or it cannot be told."""
    params = by_path(floats)
    half = [keys for keys, leaf in params.items() if is_half(dtype_of(leaf))]
    owners, owned = {keys: keys for keys in params}, set()
    items, treedef = jax.tree.flatten_with_path(state, is_leaf=is_quantized)
    for (keys, stored), outer in zip(items, containers(treedef), strict=True):
        leaf: Leaf = stored["int8_codes"] if is_quantized(stored) else stored
        protected = options.compute_dtype is None and PrecisionState in outer
        if protected or not (is_quantized(stored) or is_inexact(leaf)):
            continue
        owner = by_ending(keys, owners)
        if owner is not None and (leaf.ndim or not jnp.ndim(params[owner])):
            owned.add(owner)
        elif leaf.shape == (sum(math.prod(jnp.shape(p)) for p in params.values()),):
            return half  # flattened
    return [keys for keys in half if keys in owned]


def _inherited(tx: Optimizer, params: PyTree, state: PyTree) -> list[KeyPath]:
    """The half-precision leaves of the state, but for those that the optimizer pins so."""
    narrow = [keys for keys, leaf in by_path(state).items() if is_half(dtype_of(leaf))]
    if not narrow:
        return []
    init = showing(own_leaves(params), tx.init)
    with enclosing(FLOAT32):
        wide = try_trace(lambda floats: init(promote(floats, FLOAT32)), trainable(params))
    pinned = {} if isinstance(wide, Failure) else wide.leaves
    return [keys for keys in narrow if not is_half(dtype_of(pinned.get(keys)))]


def _names(root: str, paths: Iterable[KeyPath]) -> str:
    return join_truncated([root + keystr(keys) for keys in paths], 5)
