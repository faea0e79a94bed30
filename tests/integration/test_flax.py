import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from support import (
    PROTECTED,
    STOCHASTIC,
    assert_close,
    assert_same_bits,
    bf16,
    compilations,
    f32,
    i8,
    i32,
    mesh_of,
    protected,
    using,
)

import stable_state as ss

X, Y = jnp.linspace(-1, 1, 24).reshape(8, 3), jnp.ones((8, 2))
settings = pytest.mark.parametrize(
    "options",
    [
        {"state_dtype": f32, "weights": "nearest"},
        STOCHASTIC | {"weights": "nearest"},
        *PROTECTED.values(),
    ],
)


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


class Mixed(nnx.Module):
    def __init__(self):
        self.half, self.wide = nnx.Param(jnp.ones(4096, bf16)), nnx.Param(jnp.ones(2))


@protected
def test_small_steps_reach_an_nnx_model(options):
    model = Mixed()
    optimizer = nnx.Optimizer(model, ss.stabilize(optax.adam(1e-4), **options), wrt=nnx.Param)
    step = lambda m, o: o.update(m, nnx.grad(lambda m: m.half[...].sum() + m.wide[...].sum())(m))
    step(model, optimizer)
    jitted = nnx.jit(step)
    for _ in range(99):
        jitted(model, optimizer)
    master = ss.master_weights(nnx.state(model), optimizer.opt_state)
    assert_close(master["half"][...].mean(), 0.99, atol=4e-4)


class Sharded(nnx.Module):
    """With leaves large enough to take turns."""

    def __init__(self):
        ones = lambda: nnx.Param(jnp.ones((256, 256), bf16), out_sharding=("d", None))
        self.a, self.b = ones(), ones()


@pytest.mark.parametrize("name", ["8bit-stochastic", "8bit-compensated"])
def test_8bit_state_in_nnx_is_sharded_carried_saved_and_converted(name, tmp_path):
    def start():
        model = Sharded()
        tx = ss.stabilize(optax.adam(0.125), **PROTECTED[name])
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    def step(_, carry):
        carry[1].update(carry[0], nnx.grad(lambda m: (m.a[...] + m.b[...]).sum())(carry[0]))
        return carry

    with using(mesh_of()), ocp.StandardCheckpointer() as checkpointer:
        trained, resumed = start(), start()
        nnx.fori_loop(0, 2, step, trained)
        checkpointer.save(tmp_path / "run", nnx.state(trained))
        checkpointer.wait_until_finished()
        nnx.update(resumed, checkpointer.restore(tmp_path / "run", nnx.state(resumed)))
        for run in trained, resumed:
            nnx.fori_loop(0, 2, step, run)
    assert_same_bits(nnx.state(resumed), nnx.state(trained))
    assert_close(trained[0].a[...].mean(dtype=f32), 0.5, atol=0.01)
    state = trained[1].opt_state
    assert all(
        x.addressable_data(0).size == x.size // 4 for x in jax.tree.leaves(state) if x.ndim > 1
    )
    assert_close(ss.plain_state(state)[0].nu["a"][...].mean(), 1 - 0.999**4, rtol=0.01)
    with using(mesh_of()):
        other = nnx.Optimizer(
            trained[0],
            ss.stabilize(optax.adam(0.125), **STOCHASTIC, weights="stochastic"),
            wrt=nnx.Param,
        )
    converted = ss.convert_state(state, other.opt_state)
    assert not ss.diff(other.opt_state, converted)
    assert_same_bits(ss.plain_state(converted), ss.plain_state(state))
    assert_same_bits(ss.convert_state(state, state), state)


def linear():
    model = nnx.Linear(2, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.sgd(0.125), wrt=nnx.Param)


def train(carry):
    model, optimizer, count = carry
    optimizer.update(model, nnx.grad(lambda m: m(jnp.ones(2)).sum())(model))
    return model, optimizer, count + i32(1)


NNX_RUNS = {
    "eager": lambda step, c: step(step(c)),
    "jit": lambda step, c: nnx.jit(step)(nnx.jit(step)(c)),
    "fori_loop": lambda step, c: nnx.fori_loop(0, 2, lambda _, c: step(c), c),
    "while_loop": lambda step, c: nnx.while_loop(lambda c: c[2] < 2, step, c),
    "scan": lambda step, c: nnx.scan(step, in_axes=(nnx.Carry,), out_axes=nnx.Carry, length=2)(c),
}


@pytest.mark.parametrize("dtype", [i32, i8], ids=["unchanged", "repaired"])
@pytest.mark.parametrize("run", NNX_RUNS)
def test_stabilize_step_trains_the_callers_model(run, dtype):
    model, optimizer = linear()
    end = NNX_RUNS[run](ss.stabilize_step(train), (model, optimizer, dtype(0)))
    assert_close(model.kernel[...], 0.75)
    assert (optimizer.step[...], end[2], end[2].dtype) == (2, 2, dtype)


@pytest.mark.parametrize("run", NNX_RUNS)
@pytest.mark.parametrize("hold", [lambda m: m, lambda m: m.half], ids=["module", "variable"])
def test_stabilize_step_repairs_a_variable_in_place(run, hold):
    def step(carry):
        variable = carry[0].half if isinstance(carry[0], Mixed) else carry[0]
        variable.set_value(variable[...] + f32(1))
        return carry[0], None, carry[2] + 1

    model = Mixed()
    NNX_RUNS[run](ss.stabilize_step(step, on_drift="cast"), (hold(model), None, i32(0)))
    assert model.half.dtype == bf16
    assert_close(model.half[...], 3)


def test_watch_sees_what_an_nnx_step_did_to_its_argument():
    def widen(model):
        model.half.set_value(model.half[...] * f32(2))

    step, model = ss.watch(nnx.jit(widen)), Mixed()
    step(model)
    with pytest.warns(ss.DriftWarning, match=r"(?s)model.half.*own earlier output.*f32\(2\)"):
        step(model)
    assert_close(model.half[...], 4)


def test_explain_with_a_hijax_variable():
    variable = nnx.Variable(jnp.ones(2), hijax=True)
    report = ss.explain(lambda c: (c[0] + c[1][...], c[1]), (jnp.ones(2, bf16), variable))
    assert [drift.path for drift in report.drifts] == ["carry[0]"]
    assert report.records[0].cause.sites


@pytest.mark.parametrize("name", ["8bit-stochastic", "8bit-compensated"])
def test_nnx_resumes_from_the_pure_dict_that_orbax_restores(name, tmp_path):
    def start():
        model = nnx.Linear(32, 32, param_dtype=bf16, rngs=nnx.Rngs(0))
        tx = ss.stabilize(optax.adam(0.125), **PROTECTED[name])
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    (model, trained), (_, resumed) = start(), start()
    trained.update(model, nnx.grad(lambda m: m(jnp.ones(32)).sum())(model))
    ocp.PyTreeCheckpointer().save(tmp_path / "run", nnx.to_pure_dict(nnx.state(trained)))
    saved = ocp.PyTreeCheckpointer().restore(tmp_path / "run")
    nnx.replace_by_pure_dict(state := nnx.state(resumed), saved)
    nnx.update(resumed, state)
    assert_same_bits(*(jax.tree.leaves(nnx.state(optimizer)) for optimizer in (resumed, trained)))
