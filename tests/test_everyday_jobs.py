"""Moving averages, optax's own L-BFGS loop, and exporting weights."""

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
    f64,
    fixed_step,
    iterate,
    mean,
    types,
)

import stable_state as ss


@pytest.mark.parametrize(("dtype", "rate"), [(bf16, 0.005), (f16, 0.0005), (bf16, bf16(2**-10))])
def test_a_polyak_target_follows_float32s(dtype, rate):
    def target(update, dtype):
        online = jnp.full(4096, 1.25, dtype)
        step = lambda old, key: (update(online, old, key), None)
        keys = jax.random.split(jax.random.key(0), 1000)
        return jax.lax.scan(step, jnp.ones(4096, dtype), keys)[0]

    optaxs = lambda new, old, _: optax.incremental_update(new, old, float(rate))
    got = target(lambda new, old, key: ss.incremental_update(new, old, rate, key=key), dtype)
    assert got.dtype == dtype
    assert_close(mean(got), mean(target(optaxs, f32)), atol=0.002)
    assert abs(mean(target(optaxs, dtype)) - mean(got)) > 0.02


def test_an_average_of_a_whole_model_is_optaxs_in_float32():
    old = {
        "w": jnp.linspace(0, 1, 8),
        "n": jnp.int32(1),
        "act": jnp.tanh,
        "rate": 0.1,
        "none": None,
    }
    new = old | {"w": old["w"] ** 2, "n": jnp.int32(2)}
    got = ss.incremental_update(new, old, 0.3, key=0)
    assert_same_bits(got["w"], optax.incremental_update(new["w"], old["w"], 0.3))
    assert (got["n"], got["act"], got["rate"]) == (2, jnp.tanh, 0.1)


def minimize(tx, params, loss, steps=6):
    reuse = ss.value_and_grad_from_state(loss)

    def step(_, carry):
        params, state = carry
        value, grad = reuse(params, state=state)
        updates, state = tx.update(grad, state, params, value=value, grad=grad, value_fn=loss)
        return eqx.apply_updates(params, updates), state

    return ss.fori_loop(0, steps, step, (params, tx.init(params)), on_drift="raise")


@pytest.mark.parametrize(
    ("dtype", "loss_dtype", "options"),
    [(f32, f64, {}), pytest.param(bf16, f32, {"state_dtype": "8bit"}, marks=pytest.mark.slow)],
)
def test_lbfgs_reuses_its_line_search_in_mixed_dtypes(dtype, loss_dtype, options, x64):
    loss = lambda w: jnp.sum(jnp.array([1, 9], loss_dtype) * (w.astype(loss_dtype) - 2) ** 2)
    w, state = minimize(ss.stabilize(optax.lbfgs(), **options), jnp.zeros(2, dtype), loss)
    assert_close(w, 2, atol=0.02)
    marked = optax.tree_utils.tree_set(state, value=f32(7))
    got = ss.value_and_grad_from_state(loss)(w, state=marked)
    assert got[0] == 7
    assert types(got) == types(ss.value_and_grad(loss)(w))


@pytest.mark.slow
def test_lbfgs_on_an_unfiltered_model():
    model = eqx.nn.MLP(2, "scalar", 4, 1, jnp.tanh, key=jax.random.key(0)), eqx.nn.Dropout(0.5)
    loss = lambda m: (m[0](jnp.ones(2)) - 3) ** 2
    assert loss(minimize(ss.stabilize(optax.lbfgs()), model, loss)[0]) < 1e-6


def test_an_optimizer_with_no_line_search_has_nothing_to_reuse():
    with pytest.raises(ValueError, match="no value and grad"):
        ss.value_and_grad_from_state(jnp.sum)(jnp.ones(2), state=optax.adam(0.1).init(jnp.ones(2)))


@pytest.mark.parametrize("dtype", [bf16, f16])
def test_an_export_keeps_the_progress_in_the_residuals(dtype):
    params = {"w": jnp.full(1 << 14, 1.5, dtype), "norm": jnp.ones(2), "n": jnp.int32(3)}
    rate = float(jnp.finfo(dtype).eps) / 40
    tx = ss.stabilize(optax.sgd(rate), weights="compensated")
    grads = {"w": jnp.ones(1 << 14), "norm": jnp.zeros(2), "n": None}
    params, state = iterate(fixed_step(tx, grads), (params, tx.init(params)), 10)
    exported = ss.master_weights(params, state, dtype)
    assert [x.dtype for x in jax.tree.leaves(exported)] == [jnp.int32, dtype, dtype]
    assert_close(1.5 - mean(exported["w"]), 10 * rate, rtol=0.05)
    assert mean(ss.master_weights(params, state)["w"].astype(dtype)) == 1.5
    assert_same_bits(ss.master_weights(params, state, dtype), exported)
    assert (ss.master_weights(params, state, dtype, key=1)["w"] != exported["w"]).any()
    with pytest.raises(ValueError, match="float dtype"):
        ss.master_weights(params, state, jnp.int8)
