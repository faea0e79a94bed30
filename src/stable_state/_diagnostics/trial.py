"""A trial run of an optimizer beside the same optimizer in float32.

Both get the same gradients at the same fixed weights, so any difference comes from precision. The
gradients are steady at first, and then steady at an eighth of the size. That shows averages that
stall and differences that cancel. Next they are noisy and correlated between rows, which shows
statistics that have to stay positive definite. Last, half of the rows get none, which shows a
momentum that cannot die away.

Optimizers such as SOAP rotate their updates by a basis that the least noise changes. Their updates
differ from float32's though they train as well. So updates that differ get a second run, in which
the weights move, and are accepted if that reaches float32's loss.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from jaxtyping import Array, Float, PyTree

from .._core.pytrees.paths import by_path
from .._core.pytrees.types import (
    BFLOAT16,
    FLOAT32,
    INT16,
    Leaf,
    Optimizer,
    dtype_of,
    is_half,
    is_inexact,
)
from .._core.tracing.trace import Failure, attempt, trace, try_trace
from .._optimizer.checkpoints.reading import plain_state
from .._optimizer.formats.fields import is_misled_by_noise, widest, with_places
from .._optimizer.formats.rounding import nearest
from .._optimizer.formats.states import residuals_of
from .._optimizer.formats.storage import format_of, is_coded, without_wrappers
from .._optimizer.inspection.closures import parts_of
from .._optimizer.inspection.parameters import default_grads
from .._optimizer.low_precision.settings import Settings
from .._optimizer.stabilize import stabilize, stabilized
from .mixes import Keywords, Mix, extra_arguments, small_copy

_STEPS = 750  # per window. The gradient then shrinks halfway through a sum over 1,000 or 1,024.
# For each window: the mean gradient, the independent noise, the correlated noise, and whether the
# first half of the rows gets no gradient.
_WINDOWS = np.array(
    [(1, 0.05, 0, 0)] * 2 + [(1 / 8, 0.05 / 8, 0, 0)] * 2 + [(0, 0, 1, 0)] + [(1, 0.05, 0, 1)] * 2,
    np.float32,
)
_DENSE_WINDOWS = 5
_STEADY_ENDS = [1, 3]  # The state is judged at the end of these windows.
_TOLERANCE = 0.2
_TRAINING_STEPS = 600
_BATCH = 16

Magnitudes = Float[np.ndarray, " windows"]
Sums = Float[Array | np.ndarray, "*windows 3"]  # of want * want, got * want and got * got


class Findings(NamedTuple):
    """The paths that a trial found fault with, as `Row` describes them, and the narrow leaves."""

    stalls: Sequence[KeyPath] = ()
    wrong_updates: Sequence[KeyPath] = ()
    stuck_weights: Sequence[KeyPath] = ()
    narrow: Sequence[KeyPath] = ()

    @property
    def harms_training(self) -> bool:
        return bool(self.stalls or self.wrong_updates)


class Trial:
    """One optimizer on a small copy of the parameters, in one mix of dtypes."""

    def __init__(self, tx: Optimizer, params: PyTree, mix: Mix, keywords: Keywords) -> None:
        self._tx = tx
        self._mix = mix
        self._keywords = keywords
        made = stabilized(tx)
        self._inner = made.inner if made else tx
        self._settings = made.options.settings if made else Settings(weights="nearest")
        self._has_nested = bool(parts_of(self._inner).nested_options)
        # Weight protection makes single updates coarse on purpose, so these two run without it.
        storage = storage_options(self._settings)
        if self._settings.weights == "nearest" and not self._has_nested:
            storage["weights"] = "nearest"
        self._own = stabilize(self._inner, updates_like=None, **storage)
        self._exact = stabilize(self._inner, updates_like=None, state_dtype=FLOAT32)
        self._params = small_copy(self._own, params, mix)

    def run(self) -> Findings:
        """Runs the trial. Weights are judged only in the dtypes that the user gave them."""
        state = try_trace(self._own.init, self._params)
        if isinstance(state, Failure):
            return Findings()
        stored = trace(without_wrappers, state.result).result
        narrow = _narrow_paths(stored)
        weights = by_path(self._params)
        half = [k for k, x in weights.items() if self._mix.as_given and is_half(dtype_of(x))]
        # The weights stand still in this run, so it cannot show what their rounding noise does.
        misled = half if half and self._lacks_residuals() else []
        exposed = [] if self._settings.may_protect else half
        if not narrow and not exposed:
            return Findings(wrong_updates=misled)

        with jax.disable_jit(False):
            run = functools.partial(self._at_fixed_weights, bool(exposed) and self._has_nested)
            sums, sizes, moving = jax.device_get(jax.jit(run)())
        update_sums, weight_sums = (by_path(tree) for tree in sums)
        own, exact = (by_path(tree) for tree in sizes)

        def failing(paths: Iterable[KeyPath], sums: dict[KeyPath, Sums]) -> list[KeyPath]:
            return [k for k in paths if k in sums and _is_off(sums[k], np.size(weights.get(k, 1)))]

        plain = by_path(plain_state(state.result))
        stalled = [k for k in narrow if k in exact and _stalls(own[k], exact[k], plain[k].size)]
        wrong = failing(update_sums, update_sums) if narrow else []
        if wrong and not stalled and not _is_known_to_be_too_narrow(stored):
            wrong = self._failing_to_train(wrong, update_sums)
        never_stop = [keys for keys, shares in by_path(moving).items() if shares[-1] > 0.5]
        wrong = list(dict.fromkeys([*wrong, *never_stop, *misled]))
        return Findings(stalled, wrong, failing(exposed, weight_sums), narrow)

    def _lacks_residuals(self) -> bool:
        """Whether the user chose noisy weights for an optimizer that is known to need residuals."""
        if not self._settings.names_a_protection:
            return False
        state = trace(self._tx.init, self._params).result
        if any(leaf.dtype == INT16 for leaf in jax.tree.leaves(residuals_of(state))):
            return False
        return any(is_misled_by_noise(place) for place, _ in with_places(state))

    def _at_fixed_weights(self, runs_as_given: bool) -> tuple[PyTree, PyTree, PyTree]:
        """Returns three things for each window: the sums for the updates and for the weights, the
        sizes of the two states, and the share of elements that move without a gradient.

        A weight is judged by how much of its update survives the addition. If a nested `stabilize`
        protects some weights, that is the update of the optimizer as given, and not float32's.
        """
        params = self._params
        weights = by_path(params)
        like, treedef = jax.tree.flatten(self._mix.retyped_grads(params))
        optimizers = [self._own, self._exact, *([self._tx] if runs_as_given else [])]

        def applied(keys: KeyPath, update: Array) -> Sums:
            update = _real(update)
            weight = weights.get(keys)
            if weight is None or not is_half(dtype_of(weight)):
                return _sums(update, update)
            return _sums(nearest(_real(weight) + update, weight.dtype) - _real(weight), update)

        def step(states: list[PyTree], inputs: tuple[Array, Array]) -> tuple[list[PyTree], PyTree]:
            grads = treedef.unflatten(_gradients(like, *inputs))
            pairs = zip(optimizers, states, strict=True)
            updates, new = zip(*(self._update(tx, grads, s) for tx, s in pairs), strict=True)
            sums = jax.tree.map(_sums, *updates[:2]), jax.tree.map_with_path(applied, updates[-1])
            return list(new), (sums, jax.tree.map(_share_still_moving, *updates[:2]))

        def window(states: list[PyTree], inputs: tuple[Array, Array]) -> tuple[list, PyTree]:
            key, sizes = inputs
            steps = jax.random.split(key, _STEPS), jnp.broadcast_to(sizes, (_STEPS, 4))
            states, (sums, moving) = jax.lax.scan(step, states, steps)
            magnitudes = [jax.tree.map(_mean_magnitude, plain_state(s)) for s in states[:2]]
            totals = jax.tree.map(lambda x: x.sum(0), sums)
            return states, (totals, magnitudes, jax.tree.map(lambda x: x[-1], moving))

        keys = jax.random.split(jax.random.key(0), len(_WINDOWS))
        states = [tx.init(params) for tx in optimizers]
        sums, sizes, moving = jax.lax.scan(window, states, (keys, jnp.asarray(_WINDOWS)))[1]
        return jax.tree.map(lambda x: x[:_DENSE_WINDOWS], sums), sizes, moving

    def _failing_to_train(self, paths: list[KeyPath], sums: dict[KeyPath, Sums]) -> list[KeyPath]:
        """Returns the paths that do not reach float32's loss on a noisy, correlated regression."""
        like, treedef = jax.tree.flatten_with_path(self._mix.retyped_grads(self._params))
        if not all(np.isfinite(sums[keys]).all() for keys in paths) or any(
            keys not in sums for keys, _ in like
        ):
            return paths
        # The minimum lies 100 typical steps away, whatever the learning rate is.
        distances = {
            keys: 100 * math.sqrt(sums[keys][0, 0] / _STEPS / (x.size or 1)) or 1.0
            for keys, x in like
        }

        def step(tx: Optimizer, carry: PyTree, number: Array) -> tuple[PyTree, list[Array]]:
            errors, state = carry
            losses, slopes = zip(
                *(_regression(e, jax.random.key(number)) for e in errors), strict=True
            )
            grads = [slope.astype(x.dtype) for slope, (_, x) in zip(slopes, like, strict=True)]
            updates, state = self._update(tx, treedef.unflatten(grads), state)
            decay = jnp.cos(jnp.pi / 2 * number / _TRAINING_STEPS) ** 2
            steps = by_path(updates)
            moves = (
                _real(decay) * _real(steps[keys]) / distance for keys, distance in distances.items()
            )
            errors = [error + move for error, move in zip(errors, moves, strict=True)]
            return (errors, state), list(losses)

        def losses(tx: Optimizer) -> list[Array]:
            errors = [jax.random.normal(jax.random.key(-1), x.shape, FLOAT32) for _, x in like]
            start = errors, tx.init(self._params)
            numbers = jnp.arange(_TRAINING_STEPS)
            return jax.lax.scan(functools.partial(step, tx), start, numbers)[1]

        with jax.disable_jit(False):
            runs = jax.device_get(jax.jit(lambda: (losses(self._own), losses(self._exact)))())
        own, exact = (dict(zip(distances, run, strict=True)) for run in runs)
        return [k for k in paths if k not in own or not _trains_as_well(own[k], exact[k])]

    def _update(self, tx: Optimizer, grads: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        return _update(tx, grads, state, self._params, self._mix, self._keywords)


def spoiled_by_float16(
    tx: Optimizer, params: PyTree, mix: Mix, keywords: Keywords
) -> list[KeyPath]:
    """Returns the paths whose updates change if the same gradients come in float16.

    It tries gradients whose squares underflow in float16, and ones whose squares overflow.
    """
    params = small_copy(tx, params, mix)
    like = mix.retyped_grads(params)

    def updates(size: Array, dtype: type) -> PyTree:
        grads = jax.tree.map(
            lambda x: jnp.full(x.shape, size, dtype if is_half(x.dtype) else x.dtype), like
        )
        # A warmup makes the first update zero, so it is the second that counts.
        _, state = _update(tx, grads, tx.init(params), params, mix, keywords)
        return _update(tx, grads, state, params, mix, keywords)[0]

    def sums(size: Array) -> PyTree:
        return jax.tree.map(_sums, updates(size, jnp.float16), updates(size, jnp.float32))

    with jax.disable_jit(False):
        found = attempt(lambda: [by_path(jax.jit(sums)(size)) for size in (2.0**-14, 2.0**9)])
    if isinstance(found, Failure):
        return []
    return [k for k in found[0] if any(_is_off(each[k][None], 2**30) for each in found)]


def _update(
    tx: Optimizer, grads: PyTree, state: PyTree, params: PyTree, mix: Mix, keywords: Keywords
) -> tuple[PyTree, PyTree]:
    """Calls `update`, with a quadratic loss whose gradient at the parameters is `grads`."""

    def loss(other: PyTree) -> Array:
        leaves = (jax.tree.leaves(default_grads(tree)) for tree in (other, params, grads))
        terms = (
            jnp.sum((_real(grad) + (_real(x) - _real(at)) / 2) * (_real(x) - _real(at)))
            for x, at, grad in zip(*leaves, strict=True)
        )
        return sum(terms, jnp.ones((), FLOAT32))

    return tx.update(grads, state, params, **extra_arguments(keywords, loss, params, grads, mix))


def storage_options(settings: Settings) -> dict[str, Any]:
    """Returns the keywords of `stabilize` that store the state as these settings do."""
    store = settings.store if callable(settings.store) else dict(settings.store)
    rounding = settings.rounding if settings.narrows else None
    return {"state_dtype": settings.state_dtype, "store": store, "rounding": rounding}


def _share_still_moving(got: Array, want: Array) -> Float[Array, ""]:
    """Returns the share of the first half of the rows that move far more than in float32."""
    rows = got.shape[0] // 2 if got.ndim and got.size else 0
    if not rows:
        return jnp.zeros((), FLOAT32)
    negligible = 1e-12 * abs(_real(want)[rows:]).mean()
    moves = abs(_real(got)[:rows]) > 10 * abs(_real(want)[:rows]) + negligible
    return moves.mean(dtype=FLOAT32)


def _sums(got: Array, want: Array) -> Sums:
    got = _real(got)
    want = _real(want)
    return jnp.stack([jnp.sum(want * want), jnp.sum(got * want), jnp.sum(got * got)])


def _is_off(sums: Sums, size: int) -> bool:
    """Whether, in some window, the steps are too long, too short or in the wrong direction."""
    want, along, length = np.asarray(sums, np.float64).T
    # Once a schedule has ended, the steps are nothing but rounding error.
    judged = np.isfinite(want) & (want > 1e-4 * want[np.isfinite(want)].max(initial=0))
    tolerance = _TOLERANCE + 0.25 / math.sqrt(size or 1)  # A small leaf averages out less noise.
    ratios = np.stack([along[judged] / want[judged], np.sqrt(length[judged] / want[judged])])
    return not np.all(abs(ratios - 1) <= tolerance)


def _stalls(got: Magnitudes, want: Magnitudes, size: int) -> bool:
    got = got[_STEADY_ENDS]
    want = want[_STEADY_ENDS]
    tolerance = _TOLERANCE + 0.5 / math.sqrt(size or 1)  # A small leaf averages out less noise.
    return bool(np.any(np.isfinite(want) & ~(abs(got - want) <= tolerance * want + 1e-6)))


def _trains_as_well(got: Float[np.ndarray, " steps"], want: Float[np.ndarray, " steps"]) -> bool:
    """Whether the float32 run learns, and the other keeps up with it and ends near it."""
    got_end = got[-50:].mean()
    want_end = want[-50:].mean()
    keeps_up = got.mean() <= (1 + _TOLERANCE) * want.mean()
    return bool(want_end < want[0] / 2 and keeps_up and got_end <= 1.5 * want_end)


def _narrow_paths(stored: PyTree) -> list[KeyPath]:
    items = jax.tree.leaves_with_path(stored, is_coded)
    return [keys for keys, leaf in items if is_coded(leaf) or is_half(dtype_of(leaf))]


def _is_known_to_be_too_narrow(stored: PyTree) -> bool:
    """Whether `store` has narrowed a field that fails on harder problems than the trial's."""
    return any(
        widest(format_of(leaf), place.narrowest) != format_of(leaf)
        for place, leaf in with_places(stored, is_coded)
        if place.optax_fields and not place.is_accumulator
    )


def _real(x: Leaf) -> Array:
    return jnp.real(x).astype(FLOAT32)


def _mean_magnitude(leaf: Leaf) -> Array | None:
    return jnp.abs(leaf).astype(FLOAT32).mean() if is_inexact(leaf) else None


def _gradients(like: list[Leaf], key: Array, sizes: Float[Array, "4"]) -> list[Array]:
    """Draws one gradient for each shape. It is rounded to bfloat16, to be equal in any dtype."""

    @functools.cache
    def draw(shape: tuple[int, ...]) -> Array:
        noise = jax.random.normal(key, shape, FLOAT32)
        gradient = sizes[0] + sizes[1] * noise + sizes[2] * _correlated(noise)
        if shape:
            gradient = gradient.at[: shape[0] // 2].multiply(1 - sizes[3])
        return nearest(gradient, BFLOAT16)

    return [draw(x.shape).astype(x.dtype) for x in like]


def _correlated(x: Array) -> Array:
    for axis, size in enumerate(x.shape):
        x = jnp.moveaxis(jnp.tensordot(_mixing(size, decades=2.5), x, (1, axis)), 0, axis)
    return x


def _regression(error: Array, key: Array) -> tuple[Array, Array]:
    """Returns the loss of a linear layer with correlated inputs, and its gradient on one batch."""
    matrix = jnp.atleast_1d(error)
    inputs_key, noise_key = jax.random.split(key)
    mixing = _mixing(len(matrix), decades=1).T
    inputs = jax.random.normal(inputs_key, (_BATCH, len(matrix)), FLOAT32) @ mixing
    noise = jax.random.normal(noise_key, (_BATCH, *matrix.shape[1:]), FLOAT32) / 4
    gradient = jnp.tensordot(inputs.T, jnp.tensordot(inputs, matrix, 1) + noise, 1) / _BATCH
    # The second term is the part of the loss that the noise in the labels causes.
    loss = jnp.mean(jnp.tensordot(mixing, matrix, 1) ** 2) + 1 / (16 * len(matrix))
    return loss, gradient.reshape(error.shape)


def _mixing(size: int, decades: float) -> Float[np.ndarray, "size size"]:
    """Returns a fixed matrix whose singular values span this many powers of ten."""
    rotation = np.linalg.qr(np.random.default_rng(size).normal(size=(size, size)))[0]
    return (rotation * np.logspace(0, -decades, size)).astype(np.float32)
