"""With no options, half-precision weights learn as float32 ones do, or the call is refused."""

import copy

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from support import (
    assert_close,
    assert_same_bits,
    bf16,
    f16,
    f32,
    fixed_step,
    iterate,
    mean,
    nbytes,
    operations,
)

import stable_state as ss

W = jnp.ones(2048, bf16)
ADAM = optax.adam(1e-4)
MIXED = {"base": jnp.ones((8, 8), bf16), "adapter": jnp.ones((8, 2))}
LORA = optax.multi_transform(
    {"train": ADAM, "freeze": optax.set_to_zero()}, {"base": "freeze", "adapter": "train"}
)


def trained(tx, w=W, steps=1000):
    grads = jax.tree.map(jnp.ones_like, w)
    return iterate(fixed_step(tx, grads), (w, tx.init(w)), steps)[0]


@pytest.mark.parametrize("state_dtype", [None, bf16, "8bit"])
@pytest.mark.parametrize("dtype", [bf16, f16])
def test_half_precision_weights_learn(dtype, state_dtype):
    w = trained(ss.stabilize(ADAM, state_dtype=state_dtype), W.astype(dtype))
    assert w.dtype == dtype
    assert_close(mean(w), 0.9, atol=0.006)


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_float8_weights_learn(dtype):
    assert_close(mean(trained(ss.stabilize(optax.sgd(1e-3)), W.astype(dtype), 200)), 0.8, atol=0.01)


def anchored():
    """An optimizer of one's own whose rate is the distance from where it started."""

    def update(grads, start, params):
        return -grads * (1e-4 + jnp.abs(params - start).max()), start

    return optax.GradientTransformation(lambda params: params, update)


@pytest.mark.parametrize("state_dtype", [None, "8bit"])
@pytest.mark.parametrize(
    ("bare", "is_misled"),
    [
        (optax.contrib.schedule_free_adamw(1e-3), True),
        (optax.contrib.prodigy(), True),
        (optax.MultiSteps(optax.contrib.dog(), 2), True),
        (optax.contrib.mechanize(ADAM), True),
        (anchored(), True),
        (ADAM, False),
        (
            optax.chain(ADAM, optax.GradientTransformation(lambda w: w, lambda u, _, w: (u, w))),
            False,
        ),
    ],
)
def test_residuals_are_kept_where_noise_would_mislead(bare, is_misled, state_dtype):
    state = jax.eval_shape(ss.stabilize(bare, state_dtype=state_dtype).init, W)
    assert [x.dtype for x in jax.tree.leaves(state.residuals)] == [jnp.int16] * is_misled


@pytest.mark.parametrize(
    "bare",
    [
        optax.contrib.schedule_free_adamw(1e-3),
        optax.contrib.prodigy(),
        optax.contrib.dog(),
        optax.contrib.dowg(),
        optax.contrib.mechanize(ADAM),
        optax.scale_by_distance_over_gradients(),
    ],
)
def test_asking_for_noisy_weights_where_they_mislead_gives_a_warning(bare):
    with pytest.warns(ss.PrecisionWarning, match="how far the weights have moved"):
        jax.eval_shape(ss.stabilize(bare, weights="stochastic").init, W)


def test_an_optimizer_that_measures_distance_follows_float32_only_with_its_residuals():
    moved = lambda tx, w: 1 - mean(trained(optax.chain(tx), w, 8))
    want = moved(anchored(), W.astype(f32))
    assert_close(moved(ss.stabilize(anchored()), W), want, atol=2**-9)
    assert moved(ss.stabilize(anchored(), weights="stochastic"), W) > 5 * want


def test_update_needs_the_parameters_of_half_precision_weights_only():
    tx = ss.stabilize(ADAM)
    with pytest.raises(ValueError, match=r"params\['base'\].*update\(grads, state, params\)"):
        tx.update(optax.tree_utils.tree_cast(MIXED, f32), tx.init(MIXED))
    for options in {}, {"state_dtype": bf16}, {"state_dtype": "8bit", "weights": "nearest"}:
        tx = ss.stabilize(ADAM, **options)
        assert_close(tx.update(W, tx.init(W.astype(f32)))[0], -1e-4, rtol=0.01)


@pytest.mark.parametrize(
    "around",
    [
        lambda tx: optax.chain(tx, optax.scale(0.5)),
        lambda tx: optax.chain(optax.chain(optax.clip(1.0), tx), optax.adam(0.1)),
        lambda tx: optax.named_chain(("first", tx), ("second", optax.ema(0.5))),
        lambda tx: optax.chain(optax.flatten(tx), optax.clip(1e-3)),
        lambda tx: optax.chain(optax.apply_if_finite(tx, 1), optax.add_decayed_weights(0.1)),
        lambda tx: optax.contrib.schedule_free(tx, 1e-4),
        lambda tx: optax.contrib.mechanize(tx),
        lambda tx: optax.contrib.sam(tx, optax.sgd(0.1)),
    ],
)
def test_a_later_stage_is_refused_and_the_remedy_works(around):
    bare = around(ss.stabilize(ADAM))
    w = {"w": W}
    with pytest.raises(ss.DriftError, match=r"params.*Wrap the outermost"):
        jax.eval_shape(lambda: bare.update(w, bare.init(w), w))
    tx = ss.stabilize(bare)
    assert jax.eval_shape(lambda: tx.update(w, tx.init(w), w))[0]["w"].dtype == bf16


def weight_average():
    return optax.GradientTransformation(
        lambda w: jax.tree.map(lambda x: x.astype(f32), w),
        lambda u, old, w: (u, jax.tree.map(lambda a, b: 0.9 * a + 0.1 * b, old, w)),
    )


@pytest.mark.parametrize(
    "around",
    [
        lambda tx: optax.chain(optax.clip(9.0), tx),
        lambda tx: optax.chain(tx, optax.identity(), weight_average()),
        lambda tx: optax.chain(tx, optax.zero_nans()),
        lambda tx: optax.chain(optax.masked(tx, [True, False]), optax.masked(tx, [False, True])),
        lambda tx: optax.multi_transform({0: tx, 1: tx}, [0, 1]),
        lambda tx: optax.apply_if_finite(tx, 1),
        lambda tx: optax.MultiSteps(tx, 1),
    ],
)
def test_a_wrapper_whose_updates_reach_the_weights_is_accepted(around):
    assert_close(mean(trained(around(ss.stabilize(optax.sgd(1e-4))), [W, W])), 0.9, atol=0.004)


def test_a_stage_gets_float32_state_and_no_protection():
    tx = optax.chain(ss.stabilize(optax.scale_by_adam(), updates_like=None), optax.scale(-1e-4))
    updates, state = tx.update(W, tx.init(W), W)
    assert (type(state[0]), state[0].nu.dtype) == (optax.ScaleByAdamState, f32)
    assert_close(updates, -1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "bare",
    [
        optax.sgd(optax.linear_schedule(0, 2e-4, 1000)),
        optax.inject_hyperparams(optax.sgd, hyperparam_dtype=f32)(
            optax.linear_schedule(0, 2e-4, 1000)
        ),
    ],
)
def test_a_rate_that_starts_at_zero_freezes_nothing(bare):
    assert_close(mean(trained(ss.stabilize(bare))), 0.9, atol=0.004)


@pytest.mark.parametrize("dtype, name", [(bf16, "b2"), (jnp.float16, "eps")])
def test_a_hyperparameter_that_is_rounded_to_zero_or_one_outside_is_refused(dtype, name):
    make = lambda rate, b2=0.999, eps=1e-8: ss.stabilize(optax.adam(rate, b2=b2, eps=eps))
    w = W.astype(dtype)
    with pytest.raises(ss.DriftError, match=rf"hyperparams\['{name}'\].*hyperparam_dtype"):
        optax.inject_hyperparams(make)(1e-4).init(w)
    for tx in (
        optax.inject_hyperparams(make, hyperparam_dtype=f32)(1e-4),
        optax.inject_hyperparams(make)(1e-4, b2=0.95, eps=1e-4),
        ss.stabilize(optax.inject_hyperparams(make)(1e-4)),
    ):
        assert_close(mean(trained(tx, w)), 0.9, atol=0.004)


def test_a_rate_of_zero_that_is_injected_from_outside_freezes_nothing():
    make = lambda rate: ss.stabilize(optax.sgd(rate))
    tx = optax.inject_hyperparams(make, hyperparam_dtype=f32)(optax.linear_schedule(0, 2e-4, 1000))
    assert_close(mean(trained(tx)), 0.9, atol=0.004)


@pytest.mark.parametrize(
    "bare",
    [
        LORA,
        optax.chain(optax.clip_by_global_norm(1.0), LORA, optax.scale(0.5)),
        optax.apply_if_finite(LORA, 2),
    ],
)
def test_a_frozen_base_gets_the_bare_tree_and_the_bare_program(bare):
    tx = ss.stabilize(bare)
    assert_same_bits(tx.init(MIXED), bare.init(MIXED))
    programs = [operations(each.update, MIXED, tx.init(MIXED), MIXED) for each in (tx, bare)]
    assert programs[0] == programs[1]


@pytest.mark.parametrize("options", [{}, {"state_dtype": "8bit", "weights": "compensated"}])
def test_a_frozen_base_takes_no_more_state_than_bare_under_accumulation(options):
    bare = optax.MultiSteps(LORA, 2)
    params = MIXED | {"base": jnp.ones((64, 64), bf16)}
    tx = ss.stabilize(bare, **options)
    assert nbytes(tx.init(params)) < nbytes(bare.init(params)) + 32
    end = trained(tx, params, 4)
    assert_same_bits(end["base"], params["base"])
    assert_close(end["adapter"], 1 - 2e-4, atol=4e-5)


def test_a_base_without_gradients_gets_the_bare_tree():
    adapters, _ = eqx.partition(MIXED, lambda x: x.dtype == f32)
    tx = ss.stabilize(ADAM)
    assert_same_bits(
        tx.update(adapters, tx.init(adapters), MIXED), ADAM.update(adapters, ADAM.init(adapters))
    )


def test_update_works_on_restored_state_when_init_was_never_called():
    make = lambda: ss.stabilize(optax.adam(1e-4), state_dtype="8bit")
    tx = make()
    state = tx.init(W)
    assert_same_bits(make().update(W, copy.deepcopy(state), W), tx.update(W, state, W))


def test_tree_map_params_finds_the_leaves_of_protected_weights():
    tx = ss.stabilize(optax.contrib.schedule_free_sgd(0.1))
    marked = optax.tree_utils.tree_map_params(tx, lambda _: "weight", tx.init(W))
    assert (marked.z, marked.residuals) == ("weight", "weight")


@pytest.mark.parametrize("start", [lambda w: jnp.zeros_like(w, bf16), lambda w: bf16(0)])
def test_state_that_would_be_rounded_to_half_precision_beside_float32_weights_is_refused(start):
    bare = optax.GradientTransformation(start, lambda g, total, _: (g, total + g.mean()))
    w = W.astype(f32)
    with pytest.raises(ss.DriftError, match=r"(?s)bfloat16.*float32.*stall.*state_dtype"):
        trained(ss.stabilize(bare), w)


def test_an_integer_in_the_state_does_not_wrap():
    bare = optax.GradientTransformation(
        lambda _: jnp.int8(0), lambda g, n, _: (g, n + jnp.int32(1))
    )
    with pytest.raises(Exception, match="wrapped an integer"):
        jax.block_until_ready(trained(ss.stabilize(bare), jnp.ones(2), 200))
    with pytest.raises(Exception, match="wrapped an integer"):
        ss.cast_like(jnp.int32(1000), jnp.int8(0))
    assert ss.cast_like(jnp.int32(1000), jnp.int8(0), check_values=False) == -24
