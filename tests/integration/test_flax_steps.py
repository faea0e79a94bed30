"""Flax's steps as people write them, in the assertions and in `memory`."""

import concurrent.futures
import functools
import threading
import types

import cloudpickle
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from support import assert_same_bits, bf16, f32, mesh_of, put, run_counting

import stable_state as ss
from stable_state.testing import assert_carry_invariant, assert_compiles_once

X = jnp.ones((2, 4))
every_check = pytest.mark.parametrize("check", [assert_carry_invariant, assert_compiles_once])


def train_state(tx):
    model = nn.Dense(4, param_dtype=bf16)
    return TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), X), tx=tx)


def linen_step(state, x):
    loss, grads = jax.value_and_grad(lambda p: state.apply_fn(p, x).sum())(state.params)
    return state.apply_gradients(grads=jax.tree.map(f32, grads)), {"loss": loss}


@every_check
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_train_state(check, wrap):
    check(wrap(linen_step), train_state(ss.stabilize(optax.adam(0.1))), X, carry_argnums=0)
    with pytest.raises(AssertionError, match=r"\n  state\.opt_state\[0\]\.mu"):
        check(wrap(linen_step), train_state(optax.adam(0.1)), X, carry_argnums=0)


def test_a_train_state_on_a_mesh():
    step = lambda state: state.apply_gradients(grads=state.params)
    params = {"w": put(jnp.ones(4), mesh_of(), "d")}
    state = TrainState.create(apply_fn=None, params=params, tx=optax.adam(0.1))
    watched = ss.watch(jax.jit(step), on_drift="raise")
    with pytest.raises(ss.DriftError, match=r"state\.step .*replicated"):
        watched(watched(state))
    assert run_counting(jax.jit(lambda state: step(state)), ss.settle(step, state))[1] == 1


class Tied(nnx.Module):
    def __init__(self):
        self.first = self.second = nnx.Linear(4, 4, param_dtype=bf16, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(1))

    def __call__(self, x):
        return self.second(self.dropout(self.first(x)))


def objects(tx):
    model = Tied()
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


def nnx_step(model, optimizer, x):
    loss, grads = nnx.value_and_grad(lambda m: m(x).sum())(model)
    optimizer.update(model, jax.tree.map(f32, grads))
    return loss


@every_check
@pytest.mark.parametrize("wrap", [lambda f: f, functools.partial(nnx.jit, donate_argnums=(0, 1))])
def test_objects_that_change_in_place(check, wrap):
    given = objects(ss.stabilize(optax.adam(0.1)))
    before = jax.tree.leaves(given)
    check(wrap(nnx_step), *given, X, carry_argnums=(0, 1))
    assert all(
        a is b and not a.is_deleted() for a, b in zip(before, jax.tree.leaves(given), strict=True)
    )

    given = objects(optax.adam(0.1))
    with pytest.raises(AssertionError, match=r"\n  optimizer\.opt_state\[0\]\.mu"):
        check(wrap(nnx_step), *given, X, carry_argnums=(0, 1))
    settled = ss.settle(wrap(nnx_step), *given, X, carry_argnums=(0, 1))
    assert settled[0].first is settled[0].second
    check(wrap(nnx_step), *settled, X, carry_argnums=(0, 1))


BINDINGS = {
    "partial": (functools.partial, True),
    "cached_partial": (nnx.cached_partial, False),
    "closure": (lambda step, *bound: lambda x: step(*bound, x), False),
}


@pytest.mark.parametrize("name", BINDINGS)
def test_memory_harms_no_object_that_a_step_has_bound(name):
    bind, is_planned = BINDINGS[name]
    given, untouched = objects(optax.sgd(0.1)), objects(optax.sgd(0.1))
    step = bind(nnx.jit(nnx_step), *given)
    if is_planned:
        assert ss.memory(step, X).parts["model"] >= 2 * 20
    else:
        with pytest.raises(ValueError, match=r"not among its arguments.*functools\.partial"):
            ss.memory(step, X)
    assert_same_bits(step(X), nnx.jit(nnx_step)(*untouched, X))
    assert_same_bits(jax.tree.leaves(given), jax.tree.leaves(untouched))


TRACERS = {
    "explain": ss.explain,
    "settle": ss.settle,
    "assert_carry_invariant": assert_carry_invariant,
    "assert_compiles_once": assert_compiles_once,
    "fuse_backward": lambda step, *args, carry_argnums=None: ss.fuse_backward(step)(*args),
}


@pytest.mark.parametrize("binding", BINDINGS)
@pytest.mark.parametrize("name", TRACERS)
def test_no_other_trace_harms_an_object_that_a_step_has_bound(name, binding):
    given, untouched = objects(optax.sgd(0.1)), objects(optax.sgd(0.1))
    jitted = nnx.jit(nnx_step)
    with pytest.raises(ValueError, match=r"not among its arguments.* as arguments"):
        TRACERS[name](BINDINGS[binding][0](jitted, *given), X)
    assert_same_bits(jax.tree.leaves(given), jax.tree.leaves(untouched))
    TRACERS[name](jitted, *given, X, carry_argnums=(0, 1))


def test_watch_harms_no_object_when_it_looks_for_a_line():
    model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    watched = ss.watch(functools.partial(nnx.jit(lambda model, h: model(h)), model))
    with pytest.warns(ss.DriftWarning, match="own earlier output"):
        twice = watched(watched(X.astype(bf16)))
    assert_same_bits(twice, model(model(X)))


def test_stabilize_step_harms_no_object_when_it_looks_for_totals():
    model = nnx.Linear(4, 4, dtype=bf16, rngs=nnx.Rngs(0))
    loss = nnx.jit(lambda model: model(X).sum())
    assert ss.stabilize_step(lambda total: total + loss(model))(0.0) == loss(model)


class Holder:
    """It reaches its model in each of the ways that a trainer does."""

    __slots__ = ("slot",)
    shared = None

    def advance(self, c):
        return double(self.slot), c


double = nnx.jit(lambda model: model.bias.set_value(model.bias[...] + 1))
settings = types.ModuleType("settings")


def reaching(way, model, monkeypatch):
    holder = Holder()
    holder.slot = model
    monkeypatch.setitem(globals(), "MODEL", model if way == "global" else None)
    monkeypatch.setattr(settings, "model", model if way == "module" else None, raising=False)
    monkeypatch.setattr(Holder, "shared", model if way == "class" else None)
    models = [model]
    cached = functools.cache(lambda: models.pop())
    cached()
    return {
        "method": holder.advance,
        "global": lambda c: (double(MODEL), c),  # noqa: F821
        "module": lambda c: (double(settings.model), c),
        "class": lambda c: (double(Holder.shared), c),
        "default": lambda c, models=([model],): (double(models[0][0]), c),
        "cache": lambda c: (double(cached()), c),
    }[way]


@pytest.mark.parametrize("way", ["method", "global", "module", "class", "default", "cache"])
def test_each_object_that_a_step_can_reach_is_unharmed(way, monkeypatch):
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="They are unharmed"):
        ss.explain(reaching(way, model, monkeypatch), X)
    assert model.bias[...].tolist() == [0, 0]


def test_an_object_that_is_out_of_reach_is_not_called_unharmed(monkeypatch):
    monkeypatch.setitem(globals(), "MODEL", nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match="may have emptied it") as caught:
        ss.explain(lambda c: (double(globals()["MODEL"]), c)[1], X)
    assert "unharmed" not in str(caught.value)


def test_a_tuple_that_another_thread_is_building_is_left_alone():
    started, resume = threading.Event(), threading.Event()

    def load():
        return tuple(started.set() or resume.wait(60) for _ in range(2))

    def step(c):
        resume.set()
        assert loading.result() == (True, True)
        return c

    with concurrent.futures.ThreadPoolExecutor() as pool:
        loading = pool.submit(load)
        assert started.wait(60)
        ss.settle(step, X)


@every_check
@pytest.mark.parametrize("is_jitted", [False, True])
@pytest.mark.parametrize("form", ["no pytree", "ref"])
def test_an_assertion_leaves_the_model_as_it_was(check, form, is_jitted):
    class Model(nnx.Module, pytree=form == "ref"):
        def __init__(self, dtype=f32):
            self.w = nnx.Param(jnp.ones(2, dtype), ref=form == "ref")

    def step(model):
        model.w.set_value(model.w[...] * f32(2))

    step = (jax.jit if form == "ref" else nnx.jit)(step) if is_jitted else step
    model = Model()
    check(step, model, carry_argnums=0)
    assert model.w[...].tolist() == [1, 1]
    if form == "no pytree":
        with pytest.raises(AssertionError, match=r"model.*'w'.*bfloat16"):
            check(step, Model(bf16), carry_argnums=0)


@every_check
@pytest.mark.parametrize(
    "pack",
    [lambda *both: both, lambda loss, state: {"loss": loss, "state": state}, lambda loss, _: loss],
)
def test_a_state_that_does_not_come_first_never_passes(check, pack):
    graph, state = nnx.split(objects(optax.adam(0.1)))

    @jax.jit
    def step(state, x):
        given = nnx.merge(graph, state)
        return pack(nnx_step(*given, x), nnx.state(given))

    with pytest.raises(AssertionError, match="must come first"):
        check(step, state, X, carry_argnums=0)


@every_check
def test_a_copy_of_a_model_that_does_not_come_first_never_passes(check):
    step = jax.jit(lambda model: (0.0, jax.tree.map(f32, model)))
    with pytest.raises(AssertionError, match="returns model, or a tree like it"):
        check(step, nnx.Linear(2, 2, param_dtype=bf16, rngs=nnx.Rngs(0)), carry_argnums=0)


@every_check
@pytest.mark.parametrize("name", ["loss", "actor"])
def test_a_dict_of_modules_beside_a_dict_of_metrics(check, name):
    step = lambda models, x: {name: models["actor"](x).sum()}
    check(step, {"actor": Tied()}, X, carry_argnums=0)


def test_a_rebuilt_optimizer_is_named():
    model = Tied()
    for build, path in (
        (lambda: nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), ".tx"),
        (lambda: TrainState.create(apply_fn=None, params=X, tx=optax.sgd(0.1)), ".tx"),
    ):
        (drift,) = ss.diff(build(), build())
        assert drift.path == path and drift.before != drift.after and len(drift.before) < 120


def test_cloudpickle_spoils_no_class():
    tx, w = ss.stabilize(optax.adam(0.1), state_dtype="8bit"), jnp.ones(8, bf16)
    for params in w, jnp.ones(16):
        assert type(cloudpickle.loads(cloudpickle.dumps(tx.init(params)))) is ss.EightBitState


def test_the_guard_sees_linens_own_apply():
    model = nn.Dense(5)
    params, apply = model.init(jax.random.key(0), X), jax.jit(model.apply)
    with ss.testing.assert_no_recompiles():
        apply(params, X), apply(params, X[:1]), jax.jit(nn.Dense(5, dtype=bf16).apply)(params, X)
    guard = ss.testing.assert_no_recompiles()
    with pytest.raises(AssertionError, match=r"(?s)apply compiled again.*bfloat16\[3,4\]"), guard:
        apply(params, jnp.ones((3, 4), bf16)), apply(params, jnp.ones((3, 4)))
