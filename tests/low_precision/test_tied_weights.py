"""Two copies of a weight that get the same gradients stay equal, as in bare optax."""

import jax
import jax.numpy as jnp
import optax
import pytest
from support import EIGHT_BIT, assert_same_bits, bf16, f16, fixed_step, mean

import stable_state as ss

W = (0.02 * jax.random.normal(jax.random.key(0), (1024,))).astype(bf16)
ADAM = optax.adam(1e-5)
APART = optax.multi_transform({0: ADAM, 1: ADAM}, {"embed": 0, "layer": 0, "out": {"head": 1}})


def tied(w):
    return {"embed": w, "layer": -w[:7], "out": {"head": w}}


def train(tx, params, state):
    gradient = lambda i: tied(jax.random.normal(jax.random.key(i), W.shape))
    return jax.lax.fori_loop(0, 100, lambda i, c: fixed_step(tx, gradient(i))(c), (params, state))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bare", "options", "dtype"),
    [
        (ADAM, {}, f16),
        (ADAM, {"state_dtype": bf16}, jnp.float32),
        (ADAM, EIGHT_BIT | {"weights": "compensated"}, bf16),
        (APART, {"state_dtype": bf16}, bf16),
    ],
)
def test_through_training_and_export(bare, options, dtype):
    tx, params = ss.stabilize(bare, **options), tied(W.astype(dtype))
    params, state = train(tx, params, tx.init(params))
    for tree in params, ss.master_weights(params, state, bf16):
        assert_same_bits(tree["embed"], tree["out"]["head"])
    assert mean(params["embed"] != W) > 0.1


def test_through_a_conversion_and_an_average():
    wide = tied(W.astype(jnp.float32) / 3)
    like = ss.stabilize(optax.trace(0.9), state_dtype=bf16).init(wide)
    converted = ss.convert_state(optax.TraceState(wide), like).trace
    for tree in converted, ss.incremental_update(wide, tied(W), 0.01, key=0):
        assert_same_bits(tree["embed"], tree["out"]["head"])
