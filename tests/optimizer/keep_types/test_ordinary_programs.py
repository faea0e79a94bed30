"""Programs that work with bare optax, and once were refused when wrapped."""

import warnings

import jax
import jax.numpy as jnp
import optax
import pytest
from support import (
    EIGHT_BIT,
    LINE_SEARCH,
    assert_close,
    assert_same_bits,
    bf16,
    f16,
    f32,
    fixed_step,
    iterate,
    training_step,
)

import stable_state as ss

W = jnp.ones(4, bf16)


def in_a_line_search(loss):
    outer = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(3), optax.scale(1.0))
    step = training_step(outer, lambda w: loss(W, w[None].astype(bf16)), keywords=LINE_SEARCH)
    return step((f32(W), outer.init(f32(W))))[0]


CALLERS = {"line search": in_a_line_search}
if hasattr(optax, "microbatching"):
    CALLERS["microbatch"] = lambda loss: optax.microbatching.microbatch(
        loss, argnums=1, microbatch_size=2
    )(W, jnp.ones((4, 4), bf16))
    CALLERS["micro_vmap"] = lambda loss: optax.microbatching.micro_vmap(
        lambda x: loss(W, x[None]), microbatch_size=2
    )(jnp.ones((4, 4), bf16))


@pytest.mark.parametrize("name", CALLERS)
def test_an_inner_step_in_a_loss_that_optax_calls(name):
    def result(tx):
        def loss(w, x):
            updates, _ = tx.update(x.mean(0), tx.init(w), w)
            return optax.apply_updates(w, updates).astype(f32).sum()

        return CALLERS[name](loss)

    assert_same_bits(result(ss.stabilize(optax.sgd(0.125))), result(optax.sgd(0.125)))


MIXED = {"k": jnp.full(4, 1 + 2j, jnp.complex64), "w": jnp.ones(4)}


@pytest.mark.parametrize("bare", [optax.adam(0.1), optax.sgd(0.1, 0.9)])
def test_real_and_complex_weights_under_flatten(bare):
    def train(tx):
        return iterate(fixed_step(tx, MIXED), (MIXED, tx.init(MIXED)), 5)[0]

    with warnings.catch_warnings(action="ignore"):  # `apply_updates` warns of its own cast.
        want = train(optax.flatten(bare))
    assert_same_bits(train(ss.stabilize(optax.flatten(bare))), want)


def test_complex_hyperparameters_are_refused_with_a_cure_that_works():
    def step(**options):
        tx = ss.stabilize(optax.inject_hyperparams(optax.sgd, **options)(0.5, momentum=0.5))
        return fixed_step(tx, MIXED)((MIXED, tx.init(MIXED)))[0]

    with pytest.raises(ss.DriftError, match=r"hyperparam_dtype=jnp\.float32"):
        step()
    assert_close(step(hyperparam_dtype=f32)["w"], 0.5)


@pytest.mark.parametrize("state_dtype", [f32, bf16])
@pytest.mark.parametrize(("loss_dtype", "grad_dtype"), [(bf16, bf16), (bf16, f32), (f16, f16)])
def test_a_line_search_on_a_half_precision_loss(state_dtype, loss_dtype, grad_dtype):
    search = optax.scale_by_backtracking_linesearch(10, store_grad=True)
    tx, w = ss.stabilize(optax.lbfgs(linesearch=search), state_dtype=state_dtype), jnp.full(3, 0.5)
    loss = lambda w: jnp.sum((w - 1) ** 2).astype(loss_dtype)
    end, _ = iterate(training_step(tx, loss, grad_dtype, LINE_SEARCH), (w, tx.init(w)), 5)
    assert_close(end, 1, atol=0.02)


@pytest.mark.parametrize(
    ("bare", "options"),
    [
        (optax.contrib.schedule_free_adamw(1e-4, warmup_steps=1), {}),
        (optax.adam(1e-4), EIGHT_BIT | {"weights": "compensated"}),
    ],
)
def test_an_edit_keeps_the_training_that_is_in_the_residuals(bare, options):
    tx = ss.stabilize(bare, **options)
    _, state = iterate(fixed_step(tx, W), (W, tx.init(W)), 10)
    assert state.residuals.all()
    assert_same_bits(ss.convert_state(ss.plain_state(state), state).residuals, state.residuals)
    assert not ss.convert_state(ss.plain_state(state), jax.eval_shape(tx.init, W)).residuals.any()


@pytest.mark.parametrize("bare", [optax.contrib.dog(), optax.contrib.schedule_free_adamw(0.1)])
@pytest.mark.parametrize("dtype", [f32, bf16])
def test_init_under_a_trace_that_closes_over_the_weights(bare, dtype):
    tx, w = ss.stabilize(bare, state_dtype=bf16), jnp.ones((4, 4), dtype)
    assert_same_bits(jax.jit(lambda: tx.init(w))(), tx.init(w))


@pytest.mark.parametrize("dtype", [f32, bf16])
def test_an_update_of_8_bit_state_needs_the_params_eagerly_and_under_jit(dtype):
    tx, grads = ss.stabilize(optax.sgd(0.5, 0.9), **EIGHT_BIT), jnp.ones(2)
    for update in tx.update, jax.jit(tx.update):
        with pytest.raises(ValueError, match="needs the weights"):
            update(grads, tx.init(grads.astype(dtype)))
