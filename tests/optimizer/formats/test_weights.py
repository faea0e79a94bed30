import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from emulation import evaluated
from support import (
    EIGHT_BIT,
    assert_close,
    assert_same_bits,
    bf16,
    eager_and_jit,
    f16,
    f32,
    fixed_step,
    i32,
    iterate,
    mean,
    protected,
    recorded_warnings,
    types,
)

import stable_state as ss

halves = pytest.mark.parametrize("dtype", [bf16, f16])
protections = pytest.mark.parametrize("weights", ["stochastic", "compensated"])


def trained(tx, w, grads, steps):
    return iterate(fixed_step(tx, grads), (w, tx.init(w)), steps)


@pytest.mark.slow
@protected
@halves
def test_small_steps_move_the_weights_as_in_float32(options, dtype):
    bare, grads = optax.adam(1e-5), jnp.ones(4096)
    w = jnp.linspace(0.07, 0.13, 4096).astype(dtype)
    moved = lambda tx, w: mean(trained(tx, w, grads, 2000)[0]) - mean(w)
    assert_close(moved(ss.stabilize(bare, **options), w), moved(bare, w.astype(f32)), rtol=0.02)
    assert moved(ss.stabilize(bare, state_dtype=f32, weights="nearest"), w) == 0


@pytest.mark.slow
@halves
@pytest.mark.parametrize(("options", "atol"), [({}, 2e-5), (EIGHT_BIT, 3e-3)])
def test_compensated_weights_follow_float32_element_by_element(dtype, options, atol):
    """They cross zero and many powers of two on the way."""
    w, grads = jnp.linspace(-1, 1, 2048).astype(dtype), jnp.cos(jnp.arange(2048.0))
    tx = ss.stabilize(optax.sgd(1e-4), weights="compensated", **options)
    want = trained(optax.sgd(1e-4), w.astype(f32), grads, 2000)[0]
    assert_close(ss.master_weights(*trained(tx, w, grads, 2000)), want, atol=atol)


def test_an_8_bit_residual_does_not_stick_short_of_half_a_gap():
    tx = ss.stabilize(
        optax.sgd(2**-17), weights="compensated", **EIGHT_BIT
    )  # a quarter of its unit
    end = trained(tx, jnp.full(1024, 1.25, bf16), -jnp.ones(1024), 4096)
    assert_close(mean(ss.master_weights(*end)) - 1.25, 2**-5, rtol=0.01)


@protections
def test_float16_steps_below_its_smallest_number(weights):
    tx = ss.stabilize(optax.sgd(1e-8), weights=weights)
    assert_close(mean(trained(tx, jnp.zeros(4096, f16), -jnp.ones(4096), 1000)[0]), 1e-5, rtol=0.02)


@pytest.mark.slow
@protected
@eager_and_jit
@pytest.mark.parametrize("apply", [optax.apply_updates, eqx.apply_updates])
def test_a_zero_update_changes_no_bit(options, wrap, apply):
    every = jax.lax.bitcast_convert_type(jnp.arange(1 << 16).astype(jnp.uint16), bf16)
    w = every[(abs(every) > 1e-30) | (np.asarray(every).view(np.uint16) % (1 << 15) == 0)]
    tx = ss.stabilize(optax.identity(), **options)

    @wrap
    def step(w, state, update):
        updates, state = tx.update(update, state, w)
        return apply(w, updates), state

    half_gaps = jnp.where(abs(w) < 1e38, w.astype(f32) * 2**-8, 0)
    before = step(w, tx.init(w), half_gaps)
    after = step(*before, jnp.zeros(w.shape))
    assert_same_bits((after[0], after[1].residuals), (before[0], before[1].residuals))
    assert_same_bits(step(w, tx.init(w), jnp.zeros(w.shape))[0], w)


@pytest.mark.slow
@protected
def test_accumulation_between_updates_changes_no_bit(options):
    tx = ss.stabilize(optax.MultiSteps(optax.adam(1e-3), 4), **options)
    w, grads = jax.random.normal(jax.random.key(0), (2, 1024), bf16)
    after = [trained(tx, w, grads, steps) for steps in (4, 7, 8)]
    assert_same_bits(after[1][0], after[0][0])
    assert_same_bits(*(ss.plain_state(state).inner_opt_state for _, state in after[:2]))
    assert not np.array_equal(after[2][0], after[0][0])


@protections
def test_edited_weights_are_respected(weights):
    tx = ss.stabilize(optax.sgd(1e-4), weights=weights)
    _, state = trained(tx, jnp.full(3, 100, bf16), jnp.full(3, 2000.0), 1)
    edited = jnp.array([0, 1e-3, -7], bf16)
    assert_close(ss.master_weights(edited, state), edited, rtol=2**-8)
    assert_close(
        fixed_step(tx, jnp.full(3, 1e-30))((edited, state))[0], edited, rtol=2**-7, atol=1e-30
    )


def test_the_optimizer_sees_weight_plus_residual():
    w = jnp.ones(2, bf16)
    tx = ss.stabilize(
        optax.chain(optax.add_decayed_weights(1.0), optax.sgd(1e-3)), weights="compensated"
    )
    assert_close(ss.master_weights(*trained(tx, w, jnp.zeros(2), 500)), 0.999**500, rtol=1e-5)


@protected
def test_other_leaves_are_left_alone(options):
    params = {"half": jnp.ones(64, bf16), "wide": jnp.linspace(1, 2, 64), "n": i32(3)}
    grads = {"half": jnp.ones(64), "wide": jnp.linspace(1, 2, 64), "n": None}
    end, state = trained(ss.stabilize(optax.sgd(1e-3), **options), params, grads, 5)
    assert types(end) == types(params)
    assert_same_bits(end["wide"], trained(optax.sgd(1e-3), params["wide"], grads["wide"], 5)[0])
    assert ss.master_weights(end, state)["wide"] is end["wide"]
    assert len(jax.tree.leaves(state.residuals)) == (options["weights"] == "compensated")


@protections
def test_a_nan_step_is_visible(weights):
    tx, w = ss.stabilize(optax.sgd(1.0), weights=weights), jnp.ones(3, bf16)
    assert_close(trained(tx, w, jnp.array([np.nan, np.inf, 0.5]), 1)[0], [np.nan, -np.inf, 0.5])


@protections
def test_a_derivative_passes_through_the_rounding(weights):
    def after(rate):
        tx = ss.stabilize(optax.sgd(rate), weights=weights)
        return trained(tx, jnp.ones(4, bf16), jnp.ones(4), 3)[0].astype(f32).mean()

    assert_close(jax.grad(after)(1e-3), -3)


@pytest.mark.slow
@protected
@halves
def test_under_strict_promotion(options, dtype):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        w = jnp.ones((2, 2), dtype)
        end, _ = trained(ss.stabilize(optax.sgd(0.25, 0.5), **options), w, w, 1)
    assert_close(end, 0.75)


@protections
def test_params_are_required(weights):
    tx, w = ss.stabilize(optax.sgd(0.1), weights=weights), jnp.ones(2, bf16)
    with pytest.raises(ValueError, match=r"update\(grads, state, params\)"):
        tx.update(w, tx.init(w))


def test_master_weights_of_other_parameters():
    state = ss.stabilize(optax.sgd(0.1), weights="compensated").init({"w": jnp.ones(2, bf16)})
    with pytest.raises(ValueError, match=r"residual for params\['w'\]"):
        ss.master_weights({"v": jnp.ones(2, bf16)}, state)


def test_master_weights_inside_another_optimizer():
    inner = ss.stabilize(optax.sgd(2**-12), weights="compensated")
    tx = optax.multi_transform({"a": inner, "b": optax.set_to_zero()}, ["a", "b"])
    w = [jnp.ones(1, bf16)] * 2
    assert_close(ss.master_weights(*trained(tx, w, w, 1)), [[1 - 2**-12], [1]])


@pytest.mark.slow
@protected
@pytest.mark.parametrize("dtype", [bf16, f32])
@pytest.mark.parametrize(
    "tx",
    [optax.contrib.dog(), optax.apply_if_finite(optax.contrib.mechanize(optax.adam(1.0)), 3)],
    ids=["dog", "mechanic"],
)
def test_noisy_weights_warn_if_the_optimizer_measures_their_distance(tx, dtype, options):
    with recorded_warnings() as caught:
        ss.stabilize(tx, **options).init(jnp.ones(2, dtype))
    noisy = options["weights"] == "stochastic" or options["state_dtype"] == "8bit"
    assert ["how far" in str(w.message) for w in caught] == [True] * (noisy and dtype == bf16)


@pytest.mark.parametrize("options", [{}, {"state_dtype": f32}])
def test_updates_are_not_flushed_to_the_float16_of_the_gradients(options):
    tx = ss.stabilize(optax.sgd(2e-8, 0.9), **options)
    assert_close(tx.update(jnp.ones(2, f16), tx.init(jnp.ones(2)))[0], -2e-8, rtol=1e-6)


@halves
@pytest.mark.parametrize("noisy", [True, False])
def test_a_moving_average_moves_only_with_a_key(dtype, noisy):
    def step(average, key):
        wide = 0.9999 * average.astype(f32) + 0.0001 * 2
        return ss.cast_like(wide, average, key=key if noisy else None), None

    end, _ = jax.lax.scan(step, jnp.ones(4096, dtype), jax.random.split(jax.random.key(0), 3000))
    assert_close(mean(end), 2 - 0.9999**3000 if noisy else 1, rtol=0.005)


def test_cast_like_with_a_key_follows_the_other_rules():
    tree = {"a": jnp.full(4096, 1 + 2**-8), "b": jnp.full(4096, 1 + 2**-8), "n": 3, "x": 0.5}
    like = {
        "a": jnp.ones(4096, bf16),
        "b": jnp.ones(4096, bf16),
        "n": i32(0),
        "x": jnp.ones(2, f16),
    }
    cast = ss.cast_like(tree, like, key=0)
    assert types(cast) == types(like)
    assert_close((cast["a"] > 1).mean(), 0.5, atol=0.04)
    assert_close((cast["a"] == cast["b"]).mean(), 0.5, atol=0.04)
    with pytest.raises(ss.DriftError, match="fraction"):
        ss.cast_like(tree | {"n": 0.5}, like, key=0)
    with pytest.raises(TypeError, match="key must be"):
        ss.cast_like(tree, like, key="seed")


def test_the_residual_of_a_step_larger_than_its_weight_points_to_the_target():
    """Such an update is itself rounded, so the weight may miss its target by more than half a ULP.

    The residual makes up for half a ULP of that miss, to within one of its 65536 parts.
    """
    tx = ss.stabilize(optax.sgd(1.0), weights="compensated")
    w, grads = jnp.linspace(1, 2, 512).astype(bf16), jnp.linspace(2.1, 3.3, 512)
    new, state = fixed_step(tx, grads)((w, tx.init(w)))
    target = w.astype(f32) - grads
    miss = abs(new.astype(f32) - target)
    ulp = 2.0 ** (jnp.floor(jnp.log2(abs(new.astype(f32)))) - 7)
    assert (miss > ulp / 2).any()
    assert_close(
        abs(ss.master_weights(new, state) - target), jnp.maximum(miss - ulp / 2, 0), atol=2**-21
    )


@halves
@pytest.mark.parametrize("step", [-0.3001, -0.7001, -0.9901, -1.3001, -2.3001, 1.3001])
def test_a_large_step_is_rounded_without_bias(dtype, step):
    w = jnp.ones(1 << 16, dtype)
    new = trained(ss.stabilize(optax.identity()), w, jnp.full(w.shape, step), 1)[0]
    assert_close(mean(new), 1 + step, atol=0.02 * float(jnp.finfo(dtype).eps))


@protections
@halves
def test_a_zero_step_keeps_a_weight_whose_cast_the_compiler_dropped(weights, dtype):
    """XLA's GPU backend drops a cast to half precision that is followed by a cast back."""
    tx = ss.stabilize(optax.identity(), weights=weights)
    wide = jnp.linspace(1, 2, 4096)
    state = tx.init(wide.astype(dtype))
    update = lambda w, step: tx.update(step, state, w.astype(dtype))[0].astype(f32)
    assert not evaluated(update, wide, 0 * wide, dropping_casts_to=dtype).any()
