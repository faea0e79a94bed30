"""The warnings of `stabilize`, about setups that run but may not train as the user expects."""

import math
from collections.abc import Collection, Iterable

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.tree_util import KeyPath, keystr
from jaxtyping import PyTree

from .._cast.placement import possible_shard_counts
from .._codecs.fields import field_name, measures_distance, with_places
from .._codecs.int8 import is_quantized
from .._codecs.selection import Selection
from .._codecs.storage import array_of, is_encoded, is_unit
from .._compat import flax_nnx
from .._core.diff import Comparison
from .._core.rules import holds
from .._core.trees import by_ending, by_path
from .._core.types import FLOAT16, DType, Leaf, Optimizer, dtype_of, is_half, is_inexact
from .._report.errors import warn_precision
from .._report.formatting import join_truncated
from .options import Options, Weights
from .probes import Known, known_about

_PROTECT = 'weights="stochastic" (no memory) or weights="compensated"'


def warn_of_half_precision(
    tx: Optimizer,
    options: Options,
    floats: PyTree,
    state: PyTree,
    protected_inside: dict[KeyPath, Weights],
) -> None:
    """Gives one warning for everything that can go wrong because weights are in half precision."""
    if options.compute_dtype is None and hasattr(tx.update, "stabilized"):
        return  # The inner wrapper has already warned.
    weights = by_path(floats)
    half = [keys for keys, leaf in weights.items() if is_half(dtype_of(leaf))]
    if not half:
        return
    parts = []
    unprotected = [k for k in _with_state(half, weights, state) if k not in protected_inside]
    if options.weights is None and unprotected:
        parts.append(
            f"these weights are in half precision: {_names('params', unprotected)}. A step below "
            "0.2% to 0.4% of a bfloat16 weight rounds away, which can stop fine-tuning. Pass "
            f'{_PROTECT} to stabilize, or weights="nearest" if you intend that rounding.'
        )
    if options.compute_dtype is not None and not options.protects_weights:
        parts += _weakened_protection(half, weights, protected_inside)
    inherited = _inherited(known_about(tx), state) if options.compute_dtype is None else []
    if inherited:
        parts.append(
            "optimizer state is in half precision because the parameters are: "
            f"{_names('state', inherited)}. Running averages stall there (in bfloat16, Adam's "
            "second moment stops moving). Protecting the weights fixes that too, as does "
            "state_dtype=jnp.float32 or, to keep the memory saving, state_dtype=jnp.bfloat16, "
            'rounding="stochastic".'
        )
    if options.shows_noisy_weights and measures_distance(state):
        parts.append(
            "this optimizer takes its rate from how far the weights have moved, and will mistake "
            f"the rounding noise in {_names('params', half)} for progress. Pass "
            'weights="compensated" to stabilize, with float32 or bfloat16 state.'
        )
    if parts:
        warn_precision(" Also, ".join(parts))


def warn_of_flushed_updates(updates: Comparison, protected_inside: Collection[KeyPath]) -> None:
    narrowed = [
        c
        for c in updates.changes
        if c.before.dtype == FLOAT16 and not holds(FLOAT16, c.after.dtype)
    ]
    paths = [d.keys for d in updates.drifts(narrowed) if d.keys not in protected_inside]
    if paths:
        warn_precision(
            f"updates are cast down to float16: {_names('updates', paths)}. "
            "A step below 3e-8 becomes zero there, and one below 6e-5 loses digits. For float16 "
            'weights, pass weights="stochastic" or weights="compensated" to stabilize, or '
            'weights="nearest" if you intend that rounding. For wider weights, pass params to '
            "update, or set updates_like=None."
        )


def warn_of_wide_leaves(selection: Selection) -> None:
    if selection.undecided:
        warn_precision(
            f"{_names('state', selection.undecided)} will stay in float32. Only elementwise state "
            "is narrowed. It is found by tracing init on parameters of other shapes, and that "
            f"{selection.obstacle}. Let init take any shapes, or name these leaves in store or "
            "keep_wide."
        )
    if selection.complex_leaves:
        warn_precision(
            f"{_names('state', selection.complex_leaves)} will stay at full width, because there "
            "is no narrow format for complex numbers. To save the memory, wrap the optimizer in "
            "optax.contrib.split_real_and_imaginary. To accept it, name these leaves in keep_wide."
        )


def warn_of_widened_leaves(paths: list[KeyPath], options: Options) -> None:
    if paths:
        warn_precision(
            f"the optimizer asks for half precision in {_names('state', paths)}, but stabilize "
            f"keeps these leaves in {options.compute_dtype}, so no memory is saved. Remove the "
            "optimizer's own option (such as mu_dtype or accumulator_dtype), which rounds to the "
            "nearest value, and name the field in store, as in "
            f"store={{{field_name(paths[0]) or 'mu'!r}: jnp.bfloat16}}."
        )


def warn_of_accumulators(state: PyTree, selection: Selection, options: Options) -> None:
    if options.rounding == "stochastic" or not options.store:
        return
    places = (place for place, _ in with_places(state, is_unit) if place.is_accumulator)
    paths = [place.keys for place in places if selection.formats.get(place.keys) == "bfloat16"]
    if paths:
        warn_precision(
            "gradients are accumulated in bfloat16 with rounding to the nearest value: "
            f"{_names('state', paths)}. Later gradients would round away. Pass "
            'rounding="stochastic".'
        )


def warn_of_unseen_dtypes(changed: list[str], dtype: DType | None) -> None:
    if changed:
        warn_precision(
            f"this optimizer treats leaves by their dtype, but is run on them in {dtype}, which "
            f"changes {join_truncated(changed, 5)}. Choose the leaves by path. A mask or label "
            "function is shown the original dtypes only if stabilize can find it, so build the "
            "optimizer before you wrap it, and do not call it through a global variable."
        )


def warn_of_unshardable_scales(state: PyTree, floats: PyTree) -> None:
    """Warns if the block scales of int8 state may not take the sharding of their parameter."""
    params, paths, nnx = by_path(floats), [], flax_nnx()
    for keys, unit in jax.tree.leaves_with_path(state, is_unit):
        param = by_ending(keys, params) if is_quantized(unit) else None
        if param is None or param.shape != unit["int8_codes"].shape:
            continue
        splits = zip(possible_shard_counts(param), unit["block_scales"].shape, strict=True)
        indivisible = any(blocks % count for counts, blocks in splits for count in counts)
        # `nnx.eval_shape` gives a variable its parameter's sharding, and fails if it holds two
        # arrays.
        abstract_nnx = nnx and isinstance(unit, nnx.State) and isinstance(param, Tracer)
        if indivisible or (abstract_nnx and jax.sharding.get_abstract_mesh().size > 1):
            paths.append(keys)
    if paths:
        warn_precision(
            "int8 state keeps an array of block scales beside the codes of "
            f"{_names('state', paths)}, and it may not fit the sharding of the parameter on this "
            'mesh. Use state_dtype="8bit", which stores one array with the shape of the parameter.'
        )


def _weakened_protection(
    half: list[KeyPath], weights: dict[KeyPath, Leaf], protected_inside: dict[KeyPath, Weights]
) -> list[str]:
    """Describes how promoting the weights keeps an inner `stabilize` from doing as it was asked."""
    if not protected_inside.keys() <= weights.keys():
        effect = "cannot tell which weights are in half precision, and protects none"
    elif "compensated" in map(protected_inside.get, half):
        effect = "keeps no residuals, and rounds stochastically instead"
    else:
        return []
    return [
        f"the outer stabilize promotes {_names('params', half)}, so the inner one {effect}. "
        "Pass weights to the outermost stabilize."
    ]


def _with_state(half: list[KeyPath], weights: dict[KeyPath, Leaf], state: PyTree) -> list[KeyPath]:
    """Returns the weights among `half` that have state. The others may well be frozen."""
    paths, with_state = {keys: keys for keys in weights}, set()
    total_size = sum(math.prod(jnp.shape(weight)) for weight in weights.values())
    for keys, stored in jax.tree.leaves_with_path(state, is_leaf=is_encoded):
        if not (is_encoded(stored) or is_inexact(stored)):
            continue
        shape, weight = array_of(stored).shape, by_ending(keys, paths)
        if weight is not None and (shape or not jnp.ndim(weights[weight])):
            with_state.add(weight)
        elif shape == (total_size,):  # `optax.flatten` keeps one array for all the weights.
            return half
    return [keys for keys in half if keys in with_state]


def _inherited(known: Known, state: PyTree) -> list[KeyPath]:
    """Returns the state's half-precision leaves, except those that the optimizer pins so."""
    leaves = by_path(state)
    wide_dtypes = known.wide_dtypes_of(state) or [None] * len(leaves)
    pairs = zip(leaves.items(), wide_dtypes, strict=True)
    return [keys for (keys, leaf), wide in pairs if is_half(dtype_of(leaf)) and not is_half(wide)]


def _names(root: str, paths: Iterable[KeyPath]) -> str:
    return join_truncated([root + keystr(keys) for keys in paths], 5)
