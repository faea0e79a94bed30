"""Each leaf has its own rounding noise."""

import jax
import jax.numpy as jnp
import optax
import pytest
from support import EIGHT_BIT, assert_same_bits, bf16, f16, f32, fixed_step, iterate, training_step

import stable_state as ss

normal = lambda seed, *shape: jax.random.normal(jax.random.key(seed), shape)


def assert_independent(leaves, exact):
    """The mean error of independent leaves falls with the square root of their number."""
    errors = jnp.stack(leaves).astype(f32) - exact
    assert 0 < errors.mean(0).std() < 1.3 * errors.std() / len(leaves) ** 0.5


@pytest.mark.parametrize("dtype", [bf16, f16])
def test_in_the_weights(dtype):
    tx, params = ss.stabilize(optax.sgd(1e-4)), [jnp.full(512, 1.25, dtype)] * 8
    end, _ = iterate(fixed_step(tx, [jnp.ones(512)] * 8), (params, tx.init(params)), 200)
    assert_independent(end, 1.23)


@pytest.mark.parametrize("options", [{"state_dtype": bf16}, EIGHT_BIT])
def test_in_the_state(options):
    tx, params = ss.stabilize(optax.trace(0.5), **options), [jnp.full(512, 0.7)] * 8
    _, state = iterate(fixed_step(tx, params), (params, tx.init(params)), 30)
    assert_independent(ss.plain_state(state).trace, 1.4)


def test_in_a_conversion_an_export_and_an_average():
    wide, narrow = [jnp.full(512, 0.7)] * 8, [jnp.zeros(512, bf16)] * 8
    like = ss.stabilize(optax.trace(0.9), state_dtype=bf16).init(wide)
    assert_independent(ss.convert_state(optax.TraceState(wide), like).trace, 0.7)
    assert_independent(ss.master_weights(wide, (), bf16), 0.7)
    assert_independent(ss.incremental_update(wide, narrow, 0.5, key=0), 0.35)


def through_scales(scales, x):
    return x * jnp.stack(list(scales)).astype(f32).prod(0)


def through_matrices(matrices, x):
    return jax.lax.scan(lambda x, w: (x @ w, None), x, jnp.stack(list(matrices)).astype(f32))[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "start"),
    [
        (through_scales, 1 + 0.03 * normal(0, 16, 1024)),
        (through_matrices, jnp.eye(64) + 0.003 * normal(0, 12, 64, 64)),
    ],
)
def test_a_leaf_for_each_layer_trains_as_one_stacked_leaf_does(model, start):
    x = normal(1, 128, start.shape[-1])
    target = model(start + 0.003 * normal(2, *start.shape), x)
    loss = lambda params: jnp.mean((model(params, x) - target) ** 2)
    tx = ss.stabilize(optax.adam(2e-5))

    def final_loss(params):
        step = lambda carry, _: (training_step(tx, loss)(carry), loss(carry[0]))
        return jax.lax.scan(step, (params, tx.init(params)), length=1000)[1][-300:].mean()

    assert final_loss(list(start.astype(bf16))) < 1.25 * final_loss(start.astype(bf16))


def test_two_copies_of_a_weight_stay_equal_with_residuals():
    w = (0.02 * normal(0, 1024)).astype(bf16)
    tx = ss.stabilize(optax.adam(1e-5), weights="compensated")
    end, _ = iterate(fixed_step(tx, [normal(1, 1024)] * 2), ([w, w], tx.init([w, w])), 100)
    assert_same_bits(*end)
    assert (end[0] != w).mean() > 0.1
