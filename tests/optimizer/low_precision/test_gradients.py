"""Half-precision gradients of wider weights train as float32 gradients do."""

import jax
import jax.numpy as jnp
import optax
import pytest
from support import assert_close, assert_same_bits, bf16, f16, f32, iterate

import stable_state as ss

TARGET = jnp.linspace(0.5, 1.5, 64)
CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-2))


def final_loss(tx, size, dtype, passes_params=True):
    def step(carry):
        w, state = carry
        grads = (size * (w - TARGET) / 32).astype(dtype)
        updates, state = tx.update(grads, state, w if passes_params else None)
        return optax.apply_updates(w, updates), state

    w = jnp.zeros(64)
    return jnp.mean((iterate(step, (w, tx.init(w)), 150)[0] - TARGET) ** 2)


@pytest.mark.parametrize("size", [2000.0, 3e-3], ids=["overflow", "underflow"])
@pytest.mark.parametrize(
    ("bare", "options", "passes_params"),
    [
        (CLIPPED, {}, True),
        (CLIPPED, {}, False),
        (CLIPPED, {"weights": "nearest"}, True),
        (optax.chain(optax.clip_by_global_norm(1.0), optax.rmsprop(5e-3, eps=1e-14)), {}, True),
    ],
)
def test_float16_gradients(size, bare, options, passes_params):
    want = final_loss(bare, size, f32)
    assert_close(final_loss(ss.stabilize(bare, **options), size, f16, passes_params), want, 0.02)
    assert not abs(final_loss(bare, size, f16) / want - 1) < 0.2


@pytest.mark.parametrize("dtype", [f16, bf16])
def test_beside_half_precision_weights_that_are_frozen(dtype):
    parts = {"base": optax.set_to_zero(), "adapter": optax.adam(0.1)}
    tx = ss.stabilize(optax.multi_transform(parts, {"base": "base", "adapter": "adapter"}))
    params = {"base": jnp.ones(4, dtype), "adapter": jnp.ones(4)}
    grads = jax.tree.map(lambda w: jnp.full(4, 1e-4, dtype), params)
    want = tx.update(grads | {"adapter": grads["adapter"].astype(f32)}, tx.init(params), params)
    assert_same_bits(tx.update(grads, tx.init(params), params), want)


@pytest.mark.filterwarnings("ignore::stable_state.PrecisionWarning")
def test_without_params_one_wide_field_shows_that_the_weight_is_wide():
    tx = ss.stabilize(optax.adam(0.125, mu_dtype=bf16))
    assert_close(tx.update(jnp.full(2, 1e-4, f16), tx.init(jnp.ones(2)))[0], -0.125, 0.01)


def test_a_gradient_among_the_extra_arguments_is_promoted_too():
    update = lambda g, s, p, *, grad: (grad * grad, s)
    tx = ss.stabilize(optax.GradientTransformationExtraArgs(lambda _: (), update))
    grads = jnp.full(2, 1024, f16)
    assert_close(tx.update(grads, (), jnp.ones(2), grad=grads)[0], 1024**2)


def test_audit_finds_it():
    rows = [
        next(row for row in ss.audit(tx, {"w": jnp.ones(4)}).rows if row.mix == "f32, f16 grads")
        for tx in (CLIPPED, ss.stabilize(CLIPPED))
    ]
    assert (rows[0].wrong_updates, rows[0].cure) == (("params['w']",), "stabilize(tx)")
    assert rows[1].sound
