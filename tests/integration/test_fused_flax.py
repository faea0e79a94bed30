import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.dynamic_scale import DynamicScale
from flax.training.train_state import TrainState
from support import assert_close

import stable_state as ss

pytestmark = pytest.mark.filterwarnings("error:fuse_backward")

X = jax.random.normal(jax.random.key(0), (4, 8))
TX = ss.stabilize(optax.chain(optax.clip_by_global_norm(0.1), optax.adam(1e-2, eps=1e-4)))


def assert_all_close(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert_close(a, b, rtol=1e-3, atol=1e-5)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, h, _):
        return h + nn.Dropout(0.2, deterministic=False)(jnp.tanh(nn.Dense(8)(h))), None


@pytest.mark.parametrize("axis", [0, 1])
def test_linen_with_dropout_and_a_dynamic_scale(axis):
    splits = {"params": True, "dropout": True}
    model = nn.scan(nn.remat(Layer), variable_axes={"params": axis}, split_rngs=splits, length=5)()

    def step(state, scale, key):
        loss = lambda p: (model.apply(p, X, None, rngs={"dropout": key})[0] ** 2).mean()
        scale, _, value, grads = scale.value_and_grad(loss)(state.params)
        return state.apply_gradients(grads=grads), scale, value

    state = TrainState.create(apply_fn=None, params=model.init(jax.random.key(0), X, None), tx=TX)
    args = state, DynamicScale(), jax.random.key(1)
    assert_all_close(jax.jit(ss.fuse_backward(step))(*args), jax.jit(step)(*args))


class Stack(nnx.Module):
    def __init__(self):
        self.layers = nnx.vmap(lambda rngs: nnx.Linear(8, 8, rngs=rngs))(nnx.Rngs(0).fork(split=5))
        self.calls = nnx.Variable(jnp.int32(0))

    def __call__(self, x):
        self.calls[...] += 1
        through = nnx.scan(
            lambda h, f: h + jnp.tanh(f(h)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry
        )
        return through(x, self.layers)


def nnx_step(model, optimizer, x):
    loss, grads = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
    optimizer.update(model, grads)
    return loss, model


def test_an_nnx_step_updates_its_objects_in_place():
    def trained(step):
        model = Stack()
        optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
        for _ in range(3):
            loss, returned = step(model, optimizer, X)
        assert returned is model
        assert model.calls[...] == optimizer.step[...] == 3
        return loss, nnx.state((model, optimizer))

    assert_all_close(trained(nnx.jit(ss.fuse_backward(nnx_step))), trained(nnx.jit(nnx_step)))


def test_an_nnx_step_that_adds_an_attribute_is_refused():
    def step(model):
        model.norm = nnx.Variable(optax.tree.norm(nnx.grad(lambda m: m(X).sum())(model)))

    with pytest.raises(ValueError, match="attributes of an NNX object"):
        ss.fuse_backward(step)(Stack())


def test_the_memory_of_an_nnx_step():
    model = Stack()
    args = model, nnx.Optimizer(model, TX, wrt=nnx.Param), X
    step = lambda *args: nnx_step(*args)[0]
    kept, donated = (ss.memory(nnx.jit(step, donate_argnums=d), *args) for d in ((), (0, 1)))
    assert (kept.not_donated, donated.not_donated) == (("args[0]", "args[1]"), ())
    assert kept.parts["args[1].mu"] == 5 * 72 * 4


class Block(nn.Module):
    @nn.compact
    def __call__(self, h):
        return h + jnp.tanh(nn.Dense(32)(h))


def listed_linen():
    model = nn.Sequential([nn.Dense(32), *(nn.remat(Block)() for _ in range(6))])

    def step(state):
        grads = jax.grad(lambda p: (model.apply(p, X) ** 2).mean())(state.params)
        return state.apply_gradients(grads=grads)

    return step, TrainState.create(apply_fn=None, params=model.init(jax.random.key(0), X), tx=TX)


def listed_equinox():
    def step(carry):
        grads = eqx.filter_grad(lambda mlp: (mlp(X[0]) ** 2).mean())(carry[0])
        updates, state = TX.update(grads, carry[1], carry[0])
        return eqx.apply_updates(carry[0], updates), state

    mlp = eqx.nn.MLP(8, 8, 64, 6, key=jax.random.key(0))
    return step, (mlp, TX.init(mlp))


@pytest.mark.parametrize("make", [listed_linen, listed_equinox])
def test_layers_in_a_python_loop(make):
    step, carry = make()
    got, want = (eqx.filter_jit(f)(carry) for f in (ss.fuse_backward(step), step))
    assert_all_close(*eqx.filter([got, want], eqx.is_array))
    assert "wait_for" in str(eqx.filter_make_jaxpr(ss.fuse_backward(step))(carry)[0])
