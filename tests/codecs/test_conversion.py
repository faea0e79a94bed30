import itertools

import jax
import jax.numpy as jnp
import optax
import pytest
from optax import tree_utils as otu
from support import (
    INT8,
    LINE_SEARCH,
    PROTECTED,
    STOCHASTIC,
    assert_close,
    assert_same_bits,
    bf16,
    distance_to_two,
    f32,
    fixed_step,
    iterate,
    mean,
    protected,
    training_step,
)

import stable_state as ss

BARE = optax.chain(optax.clip(9.0), optax.adam(1e-3))
UNPROTECTED = {
    "f32": {"state_dtype": f32},
    "bf16": {"state_dtype": bf16},
    "noisy": STOCHASTIC,
    "int8": INT8,
}
SETTINGS = {name: ss.stabilize(BARE, weights="nearest", **o) for name, o in UNPROTECTED.items()}
SETTINGS |= {
    name: ss.stabilize(BARE, **PROTECTED[name])
    for name in ("float32-stochastic", "float32-compensated", "int8-compensated")
}
W = {"w": jnp.linspace(1, 2, 1024).astype(bf16)}
GRADS = {"w": jnp.linspace(1, 2, 1024)}


@pytest.fixture(scope="module")
def after_one_step():
    return {name: fixed_step(tx, GRADS)((W, tx.init(W))) for name, tx in SETTINGS.items()}


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(SETTINGS, 2)))
def test_every_setting_is_told_to_convert_and_converts(old, new, after_one_step):
    (w, state), tx = after_one_step[old], SETTINGS[new]
    with pytest.raises((ss.DriftError, ss.PrecisionWarning), match="convert_state"):
        tx.update(GRADS, state, w)
    state = ss.convert_state(state, tx.init(W))
    assert not ss.diff(tx.init(W), tx.update(GRADS, state, w)[1])
    assert otu.tree_get(state, "count") == 1
    nu = otu.tree_get(ss.plain_state(state), "nu")["w"]
    assert_close(nu, 0.001 * GRADS["w"] ** 2, rtol=0.13)
    assert_close(mean(nu / GRADS["w"] ** 2), 0.001, rtol=0.005)


@pytest.mark.parametrize("name", SETTINGS)
def test_converting_to_the_same_setting_keeps_every_value(name, after_one_step):
    w, state = after_one_step[name]
    for like in SETTINGS[name].init(W), jax.eval_shape(SETTINGS[name].init, W):
        same = ss.convert_state(state, like)
        assert_same_bits(ss.plain_state(same), ss.plain_state(state))
        assert_same_bits(
            fixed_step(SETTINGS[name], GRADS)((w, same))[0],
            fixed_step(SETTINGS[name], GRADS)((w, state))[0],
        )


def test_residuals_change_width(after_one_step):
    w, state = after_one_step["float32-compensated"]
    narrow = ss.convert_state(state, SETTINGS["int8-compensated"].init(W))
    assert_close(ss.master_weights(w, narrow)["w"], W["w"].astype(f32) - 1e-3, atol=4e-5)


def test_a_bare_state_with_slots_for_integers():
    params, bare = {"w": jnp.ones(2), "n": jnp.arange(2)}, optax.scale_by_adam()
    like = ss.stabilize(bare, **INT8).init(params)
    state = ss.convert_state(bare.update(params, bare.init(params))[1], like)
    assert not ss.diff(like, state)
    assert_close(ss.plain_state(state).mu["w"], 0.1, rtol=0.07)


def test_a_wrapper_inside_another_optimizer():
    bare, nested = (
        optax.chain(optax.clip(9.0), tx)
        for tx in (optax.trace(0.5), ss.stabilize(optax.trace(0.5), **INT8))
    )
    w = jnp.full(4, 1.5)
    want = bare.update(w, bare.init(w))[1]
    assert_same_bits(ss.plain_state(ss.convert_state(want, nested.init(w))), want)
    assert ss.plain_state(want) is want


@pytest.mark.parametrize(
    "other", [optax.trace(0.9).init(jnp.ones(2)), optax.scale_by_rms().init(jnp.ones(1))]
)
def test_another_optimizers_state_is_refused(other):
    with pytest.raises(ss.DriftError, match="same optimizer, on the same parameters"):
        ss.convert_state(other, ss.stabilize(optax.scale_by_rms(), **INT8).init(jnp.ones(2)))


@protected
def test_schedule_free_evaluation(options):
    def evaluated(tx, w):
        w, state = iterate(training_step(tx, distance_to_two), (w, tx.init(w)), 50)
        return optax.contrib.schedule_free_eval_params(
            ss.plain_state(state), ss.master_weights(w, state)
        )

    bare, w = optax.contrib.schedule_free_adamw(0.01), jnp.ones(512)
    assert_close(
        mean(evaluated(ss.stabilize(bare, **options), w.astype(bf16))),
        mean(evaluated(bare, w)),
        rtol=0.005,
    )


@pytest.mark.thorough
@protected
def test_value_and_grad_from_state(options):
    tx, w = ss.stabilize(optax.lbfgs(), **options), jnp.zeros(4, bf16)
    reuse = optax.value_and_grad_from_state(distance_to_two)

    def step(carry):
        w, state = carry
        value, grad = reuse(ss.master_weights(w, state), state=ss.plain_state(state))
        extra = dict(zip(LINE_SEARCH, (value, grad, distance_to_two), strict=True))
        updates, state = tx.update(grad, state, w, **extra)
        return optax.apply_updates(w, updates), state

    assert_close(iterate(step, (w, tx.init(w)), 4)[0], 2, atol=0.02)
