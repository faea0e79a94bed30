import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import optax
import pytest
from support import assert_close, bf16, compilations, f32, i8, i32

import stable_state as ss


def test_a_whole_mlp_trains_in_the_carry():
    model = eqx.nn.MLP("scalar", "scalar", 8, 1, jnp.tanh, key=jax.random.key(0), dtype=bf16)
    tx, x = ss.stabilize(optax.adam(0.03), weights="stochastic"), jnp.linspace(-1, 1, 16)

    def body(carry, _):
        model, state = carry
        loss, grads = ss.value_and_grad(lambda m: jnp.mean((jax.vmap(m)(x) - x) ** 2))(model)
        updates, state = tx.update(jax.tree.map(lambda g: g.astype(f32), grads), state, model)
        return (eqx.apply_updates(model, updates), state), loss

    start = model, tx.init(model)
    with compilations() as compiled:
        end, losses = ss.scan(body, start, length=50)
        ss.scan(body, end, length=50)
    assert len(compiled) == 1
    assert losses[-1] < losses[0] / 20
    assert not ss.diff(start, end)


def checkpointed_scan(step, init):
    return eqxi.scan(lambda c, _: (step(c), None), init, None, length=3, kind="checkpointed")[0]


def checkpointed_while(step, init):
    return eqxi.while_loop(lambda c: c[0] < 3, step, init, max_steps=8, kind="checkpointed")


@pytest.mark.parametrize("loop", [checkpointed_scan, checkpointed_while])
def test_checkpointed_loops_through_stabilize_step(loop):
    def cube(x, wrap):
        return loop(wrap(lambda c: (c[0] + i32(1), c[1] * x)), (i8(0), f32(1)))[1]

    with pytest.raises((TypeError, ValueError)):
        cube(f32(2), lambda step: step)
    assert_close(jax.value_and_grad(cube)(f32(2), ss.stabilize_step), [8, 12])
