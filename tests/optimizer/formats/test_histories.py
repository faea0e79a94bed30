"""8-bit state against float32, over long histories of gradients."""

import functools
import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from catalogue import OPTIMIZERS, keywords_of
from support import EIGHT_BIT, assert_close, enable_x64

import stable_state as ss
from stable_state._optimizer.formats.fields import with_places

STEPS, ROWS = 6000, 4
TIME = np.arange(STEPS)[:, None]
SMALLEST_NORMAL = 2.0**-126


def keeping_subnormals(bare):
    """Runs an optimizer in float64, and hands back subnormal float32 state as a GPU would."""

    def narrowed(x):
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return x
        bits = jnp.round(abs(x) * 2.0**149).astype(jnp.uint32) | (
            jnp.signbit(x).astype(jnp.uint32) << 31
        )
        subnormal = jax.lax.bitcast_convert_type(bits, jnp.float32)
        return jnp.where(abs(x) < SMALLEST_NORMAL, subnormal, x.astype(jnp.float32))

    def update(grads, state, params=None):
        wide = lambda x: x.astype(jnp.float64) if x.dtype == jnp.float32 else x
        updates, state = bare.update(*jax.tree.map(wide, (grads, state)))
        return updates.astype(jnp.float32), jax.tree.map(narrowed, state)

    return optax.GradientTransformation(bare.init, update)


def updates_for(tx, sizes, noise, columns, **extra):
    """The update at each step, when each row's gradients have the size that `sizes` gives."""
    w = jnp.zeros((sizes.shape[1], columns), jnp.float32)

    def step(state, inputs):
        key, size = inputs
        grads = size[:, None] * (1 + noise * jax.random.normal(key, w.shape, jnp.float32))
        return tx.update(grads, state, w, **extra)[::-1]

    inputs = jax.random.split(jax.random.key(0), len(sizes)), jnp.asarray(sizes, jnp.float32)
    return jax.lax.scan(step, tx.init(w), inputs)[1]


@functools.partial(jax.jit, static_argnames=("columns", "is_gpu"))
def adam_runs(sizes, noise, b2, eps, columns, is_gpu):
    bare = optax.scale_by_adam(b2=b2, eps=eps)
    tx = ss.stabilize(keeping_subnormals(bare) if is_gpu else bare, **EIGHT_BIT)
    return [updates_for(each, sizes, noise, columns) for each in (tx, bare)]


class Event(NamedTuple):
    kind: str
    start: int
    length: int
    decades: float

    def factors(self):
        """By how much the event multiplies each row's gradient at each step."""
        during = (self.start <= TIME) & (self.start + self.length > TIME)
        progress = np.clip((TIME - self.start) / self.length, 0, 1)
        odd_rows = np.arange(ROWS) % 2 == 1
        return {
            "pause": ~during,
            "some rows pause": ~(during & odd_rows),
            "some rows stop": ~((self.start <= TIME) & odd_rows),
            "sparse rows": ~(odd_rows & (TIME % 20 != 0)),
            "decay": 10 ** (-self.decades * progress),
            "spike": np.where(self.start == TIME, 10 ** min(self.decades, 4), 1),
            "rise": np.where(self.start > TIME, 10**-self.decades, 1),
        }[self.kind]


KINDS = ["pause", "some rows pause", "some rows stop", "sparse rows", "decay", "spike", "rise"]


class History(NamedTuple):
    events: list[Event]
    scale: float
    spread: int  # in decades, from the largest row to the smallest
    noise: float
    b2: float
    eps: float
    columns: int

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)
        events = [
            Event(
                rng.choice(KINDS), start, rng.choice([100, 400, 1200, 3000]), rng.choice([2, 5, 8])
            )
            for start in rng.sample(range(20, 3000), rng.randint(1, 3))
        ]
        return cls(
            events,
            scale=rng.choice([1e3, 1.0, 1e-3]),
            spread=rng.choice([0, 2, 4]),
            noise=rng.choice([0.0, 0.3, 3.0]),
            b2=rng.choice([0.95, 0.99, 0.999]),
            eps=rng.choice([1e-8, 1e-15]),
            columns=rng.choice([1, 32]),
        )


@pytest.mark.slow
@pytest.mark.parametrize("is_gpu", [False, True], ids=["flushed", "subnormals kept"])
def test_random_histories(is_gpu):
    for seed in range(150):
        history = History.draw(seed)
        print(history)  # pytest shows this if the test fails.
        assert_follows_float32(history, is_gpu)


def assert_follows_float32(history, is_gpu):
    events, scale, spread, noise, b2, eps, columns = history
    sizes = scale * np.logspace(0, -spread, ROWS) * np.ones_like(TIME)
    for event in events:
        sizes = sizes * event.factors()
    numbers = [np.float32(x) for x in (noise, b2, eps)]
    with enable_x64(is_gpu):
        got, want = jax.device_get(adam_runs(sizes, *numbers, columns, is_gpu))
    assert abs(got).max() <= 3 * abs(want).max()

    # A row of one element keeps the noise of its second moment, so such leaves are judged whole.
    axes = (0, 2) if columns > 1 else None
    assert_close(got.mean(axes), want.mean(axes), rtol=0.2, atol=0.03 * abs(want).max())

    has_stopped = abs(want[-1000:]).max((0, 2)) < 1e-25
    assert abs(got[-1000:, has_stopped]).sum() < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adam", "lion", "momentum"])
def test_a_row_that_gets_no_gradient_stops(name):
    sizes = np.where(TIME < 100, 1, [1, 0])
    tx = ss.stabilize(OPTIMIZERS[name](1.0), **EIGHT_BIT)
    assert not updates_for(tx, sizes, 1.0, 32)[-1000:, 1].any()


DIVIDING = "adam adamax adan amsgrad ademamix momo_adam prodigy simplified_ademamix yogi".split()  # noqa: SIM905


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in DIVIDING if name in OPTIMIZERS])
def test_a_leaf_that_wakes_takes_no_wild_step(name):
    bare = OPTIMIZERS[name](1.0)
    extra = dict.fromkeys(keywords_of(name), jnp.float32(1e9))
    early, wake = np.meshgrid([0, 1e-14, 1e-11, 1e-7], [1, 100, 400, 1500])
    time = TIME[:1600]
    sizes = [
        np.where(time < 50, e, 1e5 * (time == 50 + w))
        for e, w in zip(early.flat, wake.flat, strict=True)
    ]

    def largest(tx):
        return jax.lax.map(
            lambda s: abs(updates_for(tx, s, 1.0, 256, **extra)).max(), np.stack(sizes)
        )

    got, want = largest(ss.stabilize(bare, **EIGHT_BIT)), largest(bare)
    # On some stacks, bare Prodigy itself gives NaN if its first gradients are zero.
    has_no_baseline = np.isnan(want) & (early.ravel() == 0) & (name == "prodigy")
    assert np.all((got <= 3 * want) | has_no_baseline)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [1500, 6000])
@pytest.mark.parametrize(
    "bare", [optax.adam(1.0, b2=0.95, eps=1e-25), optax.rmsprop(1.0, eps=1e-36)]
)
def test_the_exponent_follows_a_smooth_decay(bare, steps):
    sizes = np.array([1, 1e-4]) * 1e-10 ** (TIME[:steps] / steps)
    got, want = (updates_for(tx, sizes, 0.0, 64) for tx in (ss.stabilize(bare, **EIGHT_BIT), bare))
    assert_close(got[-300:].mean((0, 2)), want[-300:].mean((0, 2)), rtol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("pause", [200, 1000, 5000])
@pytest.mark.parametrize("bare", [optax.adam(1.0), optax.adam(1.0, b2=0.95), optax.sgd(1.0, 0.99)])
def test_one_gradient_after_a_pause_moves_the_weights_as_far_as_in_float32(bare, pause):
    sizes = np.where(TIME < 100, 1.0, 100 * (100 + pause == TIME))
    got, want = (updates_for(tx, sizes, 0.3, 256) for tx in (ss.stabilize(bare, **EIGHT_BIT), bare))
    assert_close(got[100 + pause :].sum(), want[100 + pause :].sum(), rtol=0.1)


@pytest.mark.parametrize(("decay", "period"), [(0.9, 128), (0.95, 32)])
def test_the_exponent_follows_a_slow_fall_sooner_than_a_pause(decay, period):
    """A square that falls by two octaves in 32 steps does not yet count as pausing."""
    tx, w = ss.stabilize(optax.scale_by_rms(decay), **EIGHT_BIT), jnp.ones(64)
    sizes = 2.0 ** (-np.arange(400) / 30) if period == 32 else (np.arange(400) < 8) * 1.0

    def step(state, size):
        state = tx.update(size * w, state, w)[1]
        return state, state.exponents[0] & 255

    exponents = np.asarray(jax.lax.scan(step, tx.init(w), sizes)[1], int)
    falls = 120 + np.flatnonzero(np.diff(exponents[120:]) < 0)
    assert np.diff(falls).min() == period


def fields_in_8_bits(state):
    codes = {k: x for k, x in with_places(state.inner) if x.dtype in (jnp.int8, jnp.uint8)}
    return {place.optax_fields[0][1]: x for place, x in codes.items()}


@pytest.mark.parametrize(
    ("name", "numerators"),
    [("adam", "mu"), ("adan", "m v g"), ("amsgrad", "mu"), ("rmsprop", "")]
    + [("sophia", "mu")] * ("sophia" in OPTIMIZERS),
)
def test_only_a_numerator_may_round_to_zero(name, numerators):
    """Sophia's divisor can be negative, so its sign alone does not tell it from a numerator."""
    bare, tiny = OPTIMIZERS[name](0.1), jnp.full(64, 1e-36).at[0].set(1)
    plain = jax.tree.map(lambda x: tiny if x.shape == tiny.shape else x, bare.init(tiny))
    state = ss.convert_state(plain, ss.stabilize(bare, **EIGHT_BIT).init(tiny))
    zeroed = [field for field, codes in fields_in_8_bits(state).items() if not codes.all()]
    assert zeroed == numerators.split()
