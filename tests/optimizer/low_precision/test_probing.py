"""The user's optimizer is called, and otherwise left alone."""

import types

import jax
import jax.numpy as jnp
import optax
import pytest
from support import PROTECTED, assert_close, bf16, f32, fixed_step, iterate, mean, recorded_warnings

import stable_state as ss

SETTINGS = {"nearest": {"weights": "nearest", "state_dtype": f32}} | {
    name: PROTECTED[name] for name in ("bfloat16-stochastic", "8bit-compensated")
}
any_setting = pytest.mark.parametrize("options", SETTINGS.values(), ids=SETTINGS)
MIXED = {"base": jnp.ones(4, bf16), "adapter": jnp.ones(4)}


def recording(calls):
    inner = optax.trace(0.9)

    def init(params):
        calls.append(params)
        return inner.init(params)

    return optax.GradientTransformation(init, inner.update)


def freezing_bf16():
    labels = lambda p: jax.tree.map(lambda x: "freeze" if x.dtype == bf16 else "train", p)
    return optax.multi_transform({"train": optax.adam(0.1), "freeze": optax.set_to_zero()}, labels)


@pytest.mark.slow
@any_setting
def test_the_real_call_to_init_is_the_last(options):
    calls, w = [], jnp.full((3, 5), 2, bf16)
    tx = ss.stabilize(recording(calls), **options)
    state = tx.init(w)
    assert_close(calls[-1], w)
    count = len(calls)
    jax.jit(tx.update)(w, tx.update(w, state, w)[1], w)
    assert len(calls) == count


def test_with_default_options_init_is_called_once():
    calls, w = [], jnp.ones(3)
    tx = ss.stabilize(recording(calls))
    tx.update(w, tx.init(w), w)
    assert len(calls) == 1
    assert calls[0] is w


@any_setting
def test_probing_is_remembered(options):
    calls, w = [], jnp.ones(3, bf16)
    tx = ss.stabilize(recording(calls), **options)
    jax.eval_shape(lambda w: tx.init(w), w)
    calls.clear()
    jax.eval_shape(lambda w: tx.init(w), w)
    assert len(calls) == 1


def test_writes_beside_a_masked_optimizer_are_kept():
    box = {"tx": freezing_bf16(), "updates": 0}

    def update(*args):
        box["updates"] += 1
        return box["tx"].update(*args)

    tx = ss.stabilize(optax.GradientTransformation(box["tx"].init, update), weights="stochastic")
    state = tx.init(MIXED)
    box["updates"] = 0
    assert_close(tx.update(MIXED, state, MIXED)[0]["base"], 0)
    assert box["updates"] > 0


def test_a_schedules_data_is_not_walked():
    class Data(list):
        def __iter__(self):
            raise AssertionError("the data was walked")

    data = Data([0.1])
    tx = ss.stabilize(optax.adamw(lambda _: data[0], mask=lambda _: True), weights="stochastic")
    assert tx.update(MIXED, tx.init(MIXED), MIXED)[0]["adapter"][0] < 0


@pytest.mark.parametrize(
    "hide", [jax.jit, lambda update: lambda g, s, p, update=update: update(g, s, p)]
)
def test_a_mask_behind_a_jit_or_a_default_argument_sees_the_users_dtypes(hide):
    parts = freezing_bf16()
    bare = optax.GradientTransformation(parts.init, hide(parts.update))
    tx = ss.stabilize(bare, weights="stochastic")
    assert_close(tx.update(MIXED, tx.init(MIXED), MIXED)[0]["base"], 0)


DECAY = optax.add_decayed_weights(0.5, lambda p: jax.tree.map(lambda x: x.dtype == f32, p))


HIDDEN = types.SimpleNamespace(tx=DECAY)


def test_a_mask_behind_a_global_sees_the_users_dtypes():
    bare = optax.GradientTransformation(lambda p: DECAY.init(p), lambda *args: DECAY.update(*args))
    tx = ss.stabilize(bare)
    updates, _ = tx.update(MIXED, tx.init(MIXED), MIXED)
    assert_close([updates["base"][0], updates["adapter"][0]], [1, 1.5])


def test_a_mask_that_is_out_of_reach_is_refused():
    bare = optax.GradientTransformation(
        lambda p: HIDDEN.tx.init(p), lambda *args: HIDDEN.tx.update(*args)
    )
    with pytest.raises(ss.DriftError, match=r"updates\['base'\].*by path"):
        ss.stabilize(bare).init(MIXED)


def test_an_integer_leaf_may_have_a_gradient_of_integer_zeros():
    params = {"w": jnp.ones(2), "rows": jnp.arange(2)}
    labels = lambda p: jax.tree.map_with_path(lambda path, _: path[0].key, p)
    tx = ss.stabilize(
        optax.multi_transform({"w": optax.adam(0.1), "rows": optax.set_to_zero()}, labels)
    )
    updates, _ = jax.jit(tx.update)(jax.tree.map(jnp.zeros_like, params), tx.init(params), params)
    assert optax.apply_updates(params, updates)["rows"].tolist() == [0, 1]


@pytest.mark.parametrize("outer", [{}, {"state_dtype": f32}, {"weights": "compensated"}])
def test_an_outer_wrapper_keeps_the_inner_protection_and_does_not_warn(outer):
    tx = ss.stabilize(ss.stabilize(optax.sgd(1e-4, 0.0), weights="stochastic"), **outer)
    w = jnp.ones(1024, bf16)
    assert_close(
        mean(iterate(fixed_step(tx, jnp.ones(1024)), (w, tx.init(w)), 1000)[0]), 0.9, atol=0.005
    )


def test_an_outer_wrapper_keeps_the_residuals_that_an_inner_one_asks_for():
    tx = ss.stabilize(optax.chain(ss.stabilize(optax.sgd(1e-4), weights="compensated")))
    w = jnp.ones(64, bf16)
    end = iterate(fixed_step(tx, w), (w, tx.init(w)), 100)
    assert_close(ss.master_weights(*end), 0.99, atol=1e-5)


def test_an_inner_wrapper_does_not_take_promoted_state_for_another_setting():
    inner = ss.stabilize(optax.trace(0.5), state_dtype=bf16)
    tx, w = ss.stabilize(optax.chain(inner), state_dtype=f32), jnp.ones(4)
    with recorded_warnings() as caught:
        tx.update(w, tx.init(w), w)
    assert not caught


def test_an_inner_wrapper_adds_no_noise_to_compensated_weights():
    tx = ss.stabilize(ss.stabilize(optax.sgd(1e-4), weights="stochastic"), weights="compensated")
    w = jnp.ones(64, bf16)
    assert_close(
        ss.master_weights(*iterate(fixed_step(tx, w), (w, tx.init(w)), 100)), 0.99, atol=1e-5
    )


def test_the_bare_optimizers_masks_are_left_as_they_were():
    bare = freezing_bf16()
    ss.stabilize(bare, weights="stochastic").init(MIXED)
    wide = optax.tree_utils.tree_cast(MIXED, f32)
    assert_close(bare.update(wide, bare.init(wide), wide)[0]["base"], -0.1, rtol=1e-4)
