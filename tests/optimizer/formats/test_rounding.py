"""Stochastic rounding, seen through an optimizer whose state is its last gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    STOCHASTIC,
    assert_close,
    assert_same_bits,
    bf16,
    f32,
    f64,
    fixed_step,
    iterate,
    mean,
    types,
)

import stable_state as ss

remember = optax.GradientTransformation(
    lambda params: jax.tree.map(jnp.zeros_like, params), lambda g, s, p=None: (g, g)
)
ULP = 2.0**-7  # between 1 and 2


def rounded(values, key=0, steps=1):
    tx = ss.stabilize(remember, **STOCHASTIC | {"key": key})
    state = tx.init(values)
    for _ in range(steps):
        state = tx.update(values, state)[1]
    return state.inner


@pytest.mark.parametrize("fraction", [0.01, 0.25, 0.5, 0.9])
@pytest.mark.parametrize("sign", [1, -1])
def test_unbiased_between_the_two_neighbours(fraction, sign):
    ups = (
        sign * np.asarray(rounded(jnp.full(200_000, sign * (1 + fraction * ULP))), f32) - 1
    ) / ULP
    assert set(ups.tolist()) == {0, 1}
    assert_close(ups.mean(), fraction, atol=0.004)


def test_every_bf16_value_passes_unchanged():
    every = jax.lax.bitcast_convert_type(jnp.arange(1 << 16).astype(jnp.uint16), bf16)
    wide = jax.lax.bitcast_convert_type(jnp.arange(1 << 16, dtype=jnp.uint32) << 16, f32)
    got, nan = rounded(wide), np.isnan(wide)
    assert_same_bits(got[~nan], every[~nan])
    assert jnp.isnan(got[nan]).all()


def test_nan_stays_nan_and_finite_stays_finite():
    nans = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF] * 99, np.uint32).view(np.float32)
    assert jnp.isnan(rounded(jnp.asarray(nans))).all()
    assert jnp.isfinite(rounded(jnp.array([1, -1] * 99) * jnp.finfo(f32).max)).all()


def test_from_float64(x64):
    values = jnp.array([1e300, -1e300, np.inf, np.nan, 1.5], f64)
    got = ss.master_weights(values, (), bf16)
    largest = float(jnp.finfo(bf16).max)
    assert_close(got, [largest, -largest, np.inf, np.nan, 1.5])


def test_noise_is_independent():
    half = jnp.full((256, 256), 1 + ULP / 2)
    twice = optax.GradientTransformation(lambda w: (0 * w, 0 * w), lambda g, s, _: (g, (g, g)))
    tx = ss.stabilize(twice, key=0, store=lambda *_: bf16)
    first, second = tx.update(half, tx.init(half), half)[1].inner
    assert_same_bits(first, rounded([half], key=0)[0])
    others = [second, rounded([half], steps=2)[0], rounded([half], key=1)[0], first.T]
    others += [jnp.roll(first, shift, axis) for shift in (1, 2, 16) for axis in (0, 1)]
    for other in others:
        assert_close((first == other).mean(), 0.5, atol=0.012)


def test_reproducible_from_any_form_of_key():
    x = jnp.linspace(1, 2, 999)
    for key in jax.random.key(7), jax.random.PRNGKey(7), np.int64(7):
        assert_same_bits(rounded(x, key), rounded(x, 7))
    assert_same_bits(jax.jit(lambda: rounded(x, 7))(), rounded(x, 7))
    assert_same_bits(rounded(x, None), jax.jit(lambda x: rounded(x, None))(x))
    rbg = jax.random.key(7, impl="rbg")
    assert_same_bits(rounded(x, jax.random.key_data(rbg)), rounded(x, rbg))


def test_an_axis_of_2_to_the_32_elements():
    huge = jax.ShapeDtypeStruct((2, 1 << 32), f32)
    assert jax.eval_shape(rounded, huge).dtype == bf16


def test_gradients_pass_straight_through():
    gradient = jax.grad(lambda x: 3 * rounded(x).astype(f32).sum())(jnp.linspace(1, 2, 5))
    assert_close(gradient, 3)


def test_the_saved_format():
    """Checkpoints hold these paths and types."""
    state = ss.stabilize(optax.trace(0.9), **STOCHASTIC).init(jnp.ones(2))
    assert [jax.tree_util.keystr(k) for k, _ in jax.tree.leaves_with_path(state)] == [
        ".inner.trace",
        ".noise",
    ]
    assert types(state.noise) == types(jnp.zeros(3, jnp.uint32))
    assert state.trace is state.inner.trace


@pytest.mark.parametrize("options", [STOCHASTIC, {"weights": "stochastic"}])
def test_count_is_the_inner_states(options):
    state = ss.stabilize(optax.scale_by_adam(), **options).init(jnp.ones(2))
    assert state.count is state.inner.count


def test_a_bare_state_is_told_how_to_continue():
    with pytest.raises(ss.DriftError, match="convert_state"):
        ss.stabilize(remember, **STOCHASTIC).update(jnp.ones(2), jnp.ones(2))


@pytest.mark.parametrize("dtype", [jnp.float16, bf16, jnp.float8_e5m2])
def test_the_largest_value_is_not_rounded_up_to_infinity(dtype):
    largest = float(jnp.finfo(dtype).max)
    just_above = jnp.full(4096, largest * (1 + float(jnp.finfo(dtype).eps) / 8))
    assert mean(ss.cast_like(just_above, jnp.zeros(4096, dtype), key=0)) == largest


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float16])
def test_cast_like_rounds_any_narrow_float_without_bias(dtype):
    value = 1 + float(jnp.finfo(dtype).eps) / 4
    got = ss.cast_like(jnp.full(1 << 14, value), jnp.zeros(1 << 14, dtype), key=1)
    assert_close(mean(got) - 1, value - 1, rtol=0.06)


def test_init_in_every_round_draws_new_noise():
    def train(**options):
        tx = ss.stabilize(optax.sgd(1e-4), weights="stochastic", **options)
        one_round = lambda w: iterate(fixed_step(tx, jnp.ones(2048)), (w, tx.init(w)), 10)[0]
        return np.asarray(iterate(one_round, jnp.ones(2048, bf16), 100), f32)

    assert abs(train() - 0.9).max() < 0.1 < abs(train(key=0) - 0.9).max()


@pytest.mark.parametrize("dtype", [bf16, jnp.float16, f32])
def test_the_seed_changes_when_any_one_weight_of_many_leaves_moves(dtype):
    init = jax.jit(ss.stabilize(optax.adam(1e-3), state_dtype=bf16).init)
    start = [np.full((4, 8), i % 2, dtype) for i in range(20)]
    seeds = {init(start).noise.tobytes()}
    for position in range(len(start)):
        moved = [x.copy() for x in start]
        moved[position][2, 3] += 2.0**-7
        seeds.add(init(moved).noise.tobytes())
    assert len(seeds) == len(start) + 1
