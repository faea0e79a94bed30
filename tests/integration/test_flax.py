import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from support import STOCHASTIC, bf16, compilations, f32

import stable_state as ss

X, Y = jnp.linspace(-1, 1, 24).reshape(8, 3), jnp.ones((8, 2))
settings = pytest.mark.parametrize("options", [{"state_dtype": f32}, STOCHASTIC])


def widened(grads):
    return jax.tree.map(lambda g: g.astype(f32), grads)


def train_linen(tx):
    model = nn.Dense(2, param_dtype=bf16)
    state = TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), X), tx=tx)

    def step(state):
        error = lambda p: jnp.mean((state.apply_fn(p, X) - Y) ** 2)
        loss, grads = jax.value_and_grad(error)(state.params)
        return state.apply_gradients(grads=widened(grads)), loss

    step, buffers, losses = jax.jit(step, donate_argnums=0), jax.tree.leaves(state.opt_state), []
    with compilations() as compiled:
        for _ in range(40):
            state, loss = step(state)
            losses.append(loss)
    return len(compiled), buffers, losses


def train_nnx(tx):
    model = nnx.Linear(3, 2, param_dtype=bf16, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda m: jnp.mean((m(X) - Y) ** 2))(model)
        optimizer.update(model, widened(grads))
        return loss

    buffers = jax.tree.leaves(optimizer.opt_state)
    with compilations() as compiled:
        losses = [step(model, optimizer) for _ in range(40)]
    return len(compiled), buffers, losses


@settings
@pytest.mark.parametrize("train", [train_linen, train_nnx])
def test_one_compile_and_every_buffer_donated(train, options):
    compiles, buffers, losses = train(ss.stabilize(optax.adam(0.05), **options))
    assert compiles == 1
    assert all(buffer.is_deleted() for buffer in buffers)
    assert losses[-1] < losses[0] / 10


@pytest.mark.parametrize("train", [train_linen, train_nnx])
def test_bare_optax_compiles_twice_and_keeps_buffers(train):
    compiles, buffers, _ = train(optax.adam(0.05))
    assert compiles == 2
    assert not all(buffer.is_deleted() for buffer in buffers)
