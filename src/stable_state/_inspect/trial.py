"""A trial run of an optimizer beside its float32 self, judged by updates and weights.

Both runs get the same gradients at the same fixed weights, so any difference is precision's.
The gradients are first steady, then steady at an eighth of the size, which shows averages that
stall and differences that cancel. Then they are noisy and correlated between rows, which
shows statistics that have to stay positive definite.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath, keystr
from jaxtyping import Array, Float, PyTree

from .._cast.rounding import nearest
from .._codecs.fields import measures_distance
from .._codecs.int8 import is_quantized
from .._codecs.recoding import plain_state
from .._codecs.storage import PrecisionState, is_unit, is_wrapper
from .._core.tracing import Failure, try_trace
from .._core.trees import by_path
from .._core.types import BFLOAT16, FLOAT32, Leaf, Optimizer, aval_of, dtype_of, is_half, is_inexact
from .._optim.frozen import default_grads
from .._optim.options import Options
from .._optim.stabilize import stabilize, stabilized
from .mixes import Keywords, Mix, extra_arguments

_STEPS = 750  # in each window. The fall then comes halfway through a sum over 1,000 or 1,024
# For each window: the mean gradient, the independent noise, and the correlated noise.
_WINDOWS = np.array([(1, 0.05, 0)] * 2 + [(1 / 8, 0.05 / 8, 0)] * 2 + [(0, 0, 1)], np.float32)
_JUDGED_STATE = [1, 3]  # the ends of the two steady stretches
_TOLERANCE = 0.2


class Findings(NamedTuple):
    stalls: tuple[str, ...] = ()  # state leaves whose size ends far from float32's
    wrong_updates: tuple[str, ...] = ()  # parameters whose updates are far from float32's
    stuck_weights: tuple[str, ...] = ()  # parameters that right updates do not move rightly


def run_trial(tx: Optimizer, params: PyTree, mix: Mix, keywords: Keywords) -> Findings:
    """Weights are judged only as the user gave them."""
    made = stabilized(tx)
    inner = made.inner if made else tx
    own = stabilize(inner, updates_like=None, **(_storage_of(made.options) if made else {}))
    small = small_copy(own, params, mix)
    state = try_trace(own.init, small)
    if isinstance(state, Failure):
        return Findings()
    narrow = _narrow_paths(state.result)
    protected = (made and made.options.protects_weights) or _protects_inside(state.result)
    judged = mix.as_given and not protected
    all_half = [keys for keys, x in by_path(small).items() if is_half(dtype_of(x))]
    half = all_half if judged else []
    # The weights stand still in this run, so it cannot show what their noise does.
    noisy = mix.as_given and made and made.options.shows_noisy_weights
    misled = all_half if noisy and measures_distance(state.result) else []
    if not narrow and not half:
        return Findings(wrong_updates=tuple("params" + keystr(keys) for keys in misled))

    exact = stabilize(inner, updates_like=None, state_dtype=FLOAT32)
    with jax.disable_jit(False):
        sums, sizes = jax.jit(functools.partial(_run, own, exact, small, mix, keywords))()
    sums, sizes = by_path(sums), [by_path(each) for each in sizes]
    weights = by_path(small)

    def stalls(keys: KeyPath) -> bool:
        got, want = (np.asarray(each[keys])[_JUDGED_STATE] for each in sizes)
        return bool(np.any(np.isfinite(want) & ~(abs(got - want) <= _TOLERANCE * want + 1e-6)))

    def is_off(keys: KeyPath, column: int) -> bool:
        return _is_off(
            np.asarray(sums[keys], np.float64), column, getattr(weights.get(keys), "size", 1)
        )

    wrong = [keys for keys in sums if keys in misled or (narrow and is_off(keys, 1))]
    return Findings(
        tuple("state" + keystr(keys) for keys in narrow if keys in sizes[1] and stalls(keys)),
        tuple("params" + keystr(keys) for keys in wrong),
        tuple("params" + keystr(keys) for keys in half if keys in sums and is_off(keys, 3)),
    )


def _storage_of(options: Options) -> dict[str, Any]:
    """Protection is left out, and judged apart: it makes single updates coarse on purpose."""
    if options.narrow_dtype is None:
        return {"state_dtype": options.compute_dtype}
    return {name: getattr(options, name) for name in ("state_dtype", "rounding", "keep_wide")}


def _is_off(sums: Float[np.ndarray, "windows 5"], column: int, size: int) -> bool:
    """Whether in some window a step's length, or its part along float32's, is far from it."""
    want, along, length = sums[:, 0], sums[:, column], sums[:, column + 1]
    judged = np.isfinite(want) & (want > 0)
    tolerance = _TOLERANCE + 0.25 / math.sqrt(size or 1)  # few elements average out less noise
    ratios = np.stack([along[judged] / want[judged], np.sqrt(length[judged] / want[judged])])
    return not np.all(abs(ratios - 1) <= tolerance)


def _run(
    own: Optimizer, exact: Optimizer, params: PyTree, mix: Mix, keywords: Keywords
) -> tuple[PyTree, list[PyTree]]:
    """For each window, each update's sums of products, and each state leaf's mean magnitude."""
    like, treedef = jax.tree.flatten(mix.retyped_grads(params))
    weights = by_path(params)

    def products(keys: KeyPath, got: Array, want: Array) -> Float[Array, "5"]:
        got, want = (jnp.real(x).astype(FLOAT32) for x in (got, want))
        moved = want
        if is_half(dtype := dtype_of(weights.get(keys))) and dtype is not None:
            old = weights[keys].astype(FLOAT32)
            moved = nearest(old + want, dtype) - old
        pairs = (want, want), (got, want), (got, got), (moved, want), (moved, moved)
        return jnp.stack([jnp.sum(a * b) for a, b in pairs])

    def step(states: list[PyTree], inputs: tuple[Array, Array]) -> tuple[list[PyTree], PyTree]:
        grads = treedef.unflatten(gradients(like, *inputs))

        def loss(p: PyTree) -> Array:  # its gradient at `params` is `grads`
            trees = (jax.tree.leaves(default_grads(t)) for t in (p, params))
            offsets = (
                jnp.real(x).astype(FLOAT32) - jnp.real(y) for x, y in zip(*trees, strict=True)
            )
            slopes = (jnp.real(g) for g in jax.tree.leaves(grads))
            return jnp.ones((), FLOAT32) + sum(
                jnp.sum(g * d + d * d / 2) for g, d in zip(slopes, offsets, strict=True)
            )

        extra = extra_arguments(keywords, loss, params, grads, mix)
        results = [
            tx.update(grads, s, params, **extra) for tx, s in zip((own, exact), states, strict=True)
        ]
        (got, own_state), (want, exact_state) = results
        return [own_state, exact_state], jax.tree.map_with_path(products, got, want)

    def window(states: list[PyTree], inputs: tuple[Array, Array]) -> tuple[list[PyTree], PyTree]:
        key, sizes = inputs
        steps = jax.random.split(key, _STEPS), jnp.broadcast_to(sizes, (_STEPS, 3))
        states, sums = jax.lax.scan(step, states, steps)
        magnitudes = [jax.tree.map(_mean_magnitude, plain_state(state)) for state in states]
        return states, (jax.tree.map(lambda x: x.sum(0), sums), magnitudes)

    keys = jax.random.split(jax.random.key(0), len(_WINDOWS))
    return jax.lax.scan(
        window, [own.init(params), exact.init(params)], (keys, jnp.asarray(_WINDOWS))
    )[1]


def _narrow_paths(state: PyTree) -> list[KeyPath]:
    """By their paths in the plain state."""
    found = []
    for keys, node in jax.tree.leaves_with_path(state, lambda x: is_wrapper(x) or is_quantized(x)):
        if is_wrapper(node):
            found += [keys + inner for inner in _narrow_paths(node.inner)]
        elif is_quantized(node) or is_half(dtype_of(node)):
            found.append(keys)
    return found


def _protects_inside(state: PyTree) -> bool:
    """Whether a nested `stabilize` may be protecting the weights."""
    inner = state.inner if is_wrapper(state) else state
    return any(isinstance(x, PrecisionState) for x in jax.tree.leaves(inner, is_unit))


def _mean_magnitude(leaf: Leaf) -> Array | None:
    return jnp.abs(leaf).astype(FLOAT32).mean() if is_inexact(leaf) else None


_TYPICAL_WEIGHT = 0.05  # for parameters that are given without values


def gradients(like: list[Leaf], key: Array, sizes: Float[Array, "3"]) -> list[Array]:
    """Leaves of one shape share a gradient, rounded to bfloat16 to be the same in any dtype."""

    @functools.cache
    def draw(shape: tuple[int, ...]) -> Array:
        noise = correlated = jax.random.normal(key, shape, FLOAT32)
        for axis, size in enumerate(shape):
            rotation = np.linalg.qr(np.random.default_rng(size).normal(size=(size, size)))[0]
            mixing = (rotation * np.logspace(0, -2.5, size)).astype(np.float32)
            correlated = jnp.moveaxis(jnp.tensordot(mixing, correlated, (1, axis)), 0, axis)
        return nearest(sizes[0] + sizes[1] * noise + sizes[2] * correlated, BFLOAT16)

    return [draw(x.shape).astype(x.dtype) for x in like]


def small_copy(tx: Optimizer, params: PyTree, mix: Mix) -> PyTree:
    """Shrinks each axis, but not so far that the optimizer changes its state's layout."""
    typed = mix.retyped_params(params)

    def shrunk(most: int) -> PyTree:
        def shrink(x: Leaf) -> Leaf:
            if aval_of(x) is None:
                return x
            limits = [4] * (len(x.shape) - 2) * (most <= 16) + [most] * len(x.shape)
            return jax.ShapeDtypeStruct(tuple(map(min, x.shape, limits)), x.dtype)

        return jax.tree.map(shrink, typed)

    def layout(tree: PyTree) -> list[bool] | None:
        state = try_trace(lambda p: plain_state(tx.init(p)), tree)
        if isinstance(state, Failure):
            return None
        return [getattr(leaf, "size", 1) == 1 for leaf in state.leaves.values()]

    def filled(struct: Leaf, given: Leaf) -> Leaf:
        if not is_inexact(struct):
            return struct if aval_of(struct) is None else jnp.zeros(struct.shape, struct.dtype)
        if not mix.as_given:
            return jnp.ones(struct.shape, struct.dtype)
        readable = getattr(given, "is_fully_addressable", True)
        if isinstance(given, jax.ShapeDtypeStruct) or not readable:
            return jnp.full(struct.shape, _TYPICAL_WEIGHT, struct.dtype)
        return jnp.asarray(np.asarray(given)[tuple(map(slice, struct.shape))], struct.dtype)

    structs = shrunk(16) if layout(shrunk(16)) == layout(typed) else shrunk(128)
    if layout(structs) is None:  # the optimizer was built for these shapes alone
        structs = typed
    return jax.tree.map(filled, structs, params)
