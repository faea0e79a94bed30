"""Whatever else a step does, it still does once it is fused."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from models import MODELS, X, layer, plain
from steps import CLIPPED, alike, assert_same_results, check, norm
from support import (
    assert_same_bits,
    enable_x64,
    mesh_of,
    operations,
    put,
    recent_jax,
    recorded_warnings,
)

import stable_state as ss

pytestmark = pytest.mark.filterwarnings("error:fuse_backward")

W = jnp.arange(1.0, 17.0).reshape(4, 4) / 8
product = lambda w, x=1.0: lax.scan(lambda x, w: (x * w, None), x * jnp.ones(4), w)[0].sum()
sgd = lambda w: w - jax.grad(product)(w) / 4


def fused_operations(step, *args):
    return operations(ss.fuse_backward(step), *args)


@pytest.mark.parametrize("reduce", [lax.pmean, lax.pmax, lax.psum])
def test_data_parallelism_by_vmap(reduce):
    replica = lambda w, x: w - reduce(jax.grad(product)(w, x), "i")
    alike(jax.vmap(replica, (None, 0), None, axis_name="i"), W, W + 1)


@pytest.mark.slow
@pytest.mark.parametrize("bad_layer", [None, 0, 2])
@pytest.mark.parametrize(
    "is_good", [lambda g: jnp.isfinite(g).all(), lambda g: ~jnp.isinf(g).any()], ids=["all", "any"]
)
def test_one_layer_that_is_not_finite_skips_the_whole_step(bad_layer, is_good):
    loss = lambda w: lax.scan(lambda x, w: (x + jnp.sqrt(w), None), jnp.ones(4), w)[0].sum()
    w = W if bad_layer is None else W.at[bad_layer, 1].set(0)
    step = lambda w: (lambda g: lax.cond(is_good(g), lambda: w - g, lambda: w))(jax.grad(loss)(w))
    got, _ = alike(step, w)
    assert (got == w).all() == (bad_layer is not None)


@pytest.mark.parametrize(
    "rarely",
    [
        lambda w, g: (lambda: product(w), lambda: 0.0),
        lambda w, g: (lambda: jnp.tanh(w.astype(jnp.bfloat16)).sum(), lambda: jnp.bfloat16(0)),
        lambda w, g: (lambda: w / 2, lambda: w),
        lambda w, g: (lambda: norm(g), lambda: 0.0),
    ],
    ids=["evaluation", "cast", "average", "log"],
)
def test_a_rare_branch_stays_a_branch(rarely):
    def step(w, is_due):
        g = jax.grad(product)(w)
        new = w - g
        return new, lax.cond(is_due, *rarely(new, g))

    with recorded_warnings() as caught:
        alike(step, W, True)
        assert "cond" in fused_operations(step, W, True)
    assert bool(caught) == ("g" in rarely(W, W)[0].__code__.co_freevars)


def test_a_selected_branch_keeps_its_weak_type():
    def step(w, is_good):
        loss, g = jax.value_and_grad(product)(w)
        return lax.cond(is_good, lambda: (w - g, loss), lambda: (w, 0.0))

    alike(step, W, True)
    assert "cond" not in fused_operations(step, W, True)


@pytest.mark.parametrize(
    "costly",
    [
        lambda g: lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, g),
        lambda g: jax.pure_callback(np.negative, g, g),
        lambda g: jnp.linalg.cholesky(g @ g.T),
        lambda g: jnp.linalg.eigh(g)[1],
        lambda g: jnp.linalg.inv(g),
        lambda g: jnp.linalg.qr(g)[0],
        lambda g: jnp.linalg.svd(g)[0],
        lambda g: lax.fori_loop(0, 1000, lambda _, x: x / 2, g),
        lambda g: jax.grad(lambda x: jnp.sin(x).sum())(g),
    ],
)
def test_a_costly_branch_of_the_update_never_runs_untaken(costly):
    step = lambda w, is_due: w - lax.cond(is_due, costly, jnp.sin, jax.grad(product)(w))
    with pytest.warns(UserWarning, match="`cond`"):
        assert "cond" in fused_operations(step, W, False)


def test_a_checkpoint_that_holds_a_recurrence_stays():
    params, loss = plain()
    block = jax.checkpoint(lambda w, x: lax.scan(lambda h, row: (h / 2 + row,) * 2, x[0], x @ w)[1])
    model = params | {"block": params["in"] + 1}, lambda p, x: loss(p, block(p["block"], x))
    step = lambda p: jax.tree.map(jnp.subtract, p, jax.grad(model[1])(p, X))
    count = lambda names: sum(name.startswith(("remat", "checkpoint")) for name in names)
    assert count(fused_operations(step, model[0])) == count(operations(step, model[0])) == 1
    alike(step, model[0])


def test_a_checkpoint_around_the_model_keeps_its_barrier():
    params, loss = MODELS["checkpointed whole"]()
    names = fused_operations(lambda p: norm(jax.grad(loss)(p, X)), params)
    assert names.index("optimization_barrier") < names.index("scan")


def test_nested_checkpoints():
    params, loss = plain(jax.checkpoint(jax.checkpoint(layer)))
    # JAX 0.6 names the inner backward scan as a recomputation, so the step is left as it is there.
    outcome = "fused" if jax.__version_info__ >= (0, 7) else "small_saving"
    check((params, jax.checkpoint(jax.checkpoint(loss))), CLIPPED, outcome)


@pytest.mark.slow
@pytest.mark.parametrize("spec", [PartitionSpec(None, "d"), PartitionSpec("d")])
@pytest.mark.parametrize("way", ["out_shardings", "constraint", "whole step"])
def test_the_steps_own_shardings_are_kept(spec, way):
    split = NamedSharding(mesh_of(), spec)
    step = {
        "out_shardings": lambda w: jax.jit(jnp.subtract, out_shardings=split)(
            w, jax.grad(product)(w)
        ),
        "constraint": lambda w: lax.with_sharding_constraint(sgd(w), split),
        "whole step": jax.jit(sgd, out_shardings=split),
    }[way]
    got, _ = alike(step, put(W, mesh_of()))
    assert got.sharding.is_equivalent_to(split, 2)


def test_a_constraint_on_the_layer_axis_of_a_gradient_is_kept():
    split = NamedSharding(mesh_of(), PartitionSpec("d"))
    step = lambda w: w - lax.with_sharding_constraint(jax.grad(product)(w), split)
    with pytest.warns(UserWarning, match="sharding_constraint"):
        got, want = alike(step, put(W, mesh_of()))
    assert got.sharding.is_equivalent_to(want.sharding, 2)


@pytest.mark.slow
@recent_jax
@pytest.mark.parametrize("name", ["plain", "listed"])
def test_a_ref_is_written_once(name):
    params, loss = MODELS[name]()

    def step(params, total):
        grads = jax.grad(loss)(params, X)
        total[...] += norm(grads)
        return jax.tree.map(lambda w, g, size=total[...] * norm(grads): w - g / size, params, grads)

    refs = jax.new_ref(jnp.ones(())), jax.new_ref(jnp.ones(()))
    got, want = jax.jit(ss.fuse_backward(step))(params, refs[0]), jax.jit(step)(params, refs[1])
    assert_same_results((got, refs[0][...]), (want, refs[1][...]))
    with pytest.raises(TypeError, match="without fuse_backward"):
        jax.grad(lambda p: norm(ss.fuse_backward(step)(p, jax.new_ref(jnp.ones(())))))(params)


def test_a_gradient_with_an_integer_leaf():
    step = lambda w: jax.grad(lambda p: product(p[0]), allow_int=True)((w, jnp.arange(2)))
    got = jax.jit(ss.fuse_backward(step))(W)
    assert_same_results(got[0], step(W)[0])
    assert got[1].dtype == jax.dtypes.float0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain", "listed"])
def test_a_norm_in_64_bits(name):
    params, loss = MODELS[name]()

    def step(params):
        grads = jax.tree.map(lambda g: 1e30 * g, jax.grad(loss)(params, X))
        with enable_x64(True):
            wide = [g.astype(float).ravel() for g in jax.tree.leaves(grads)]
            size = jnp.sqrt(functools.reduce(jnp.add, [x @ x for x in wide])).astype("f4")
        return jax.tree.map(lambda w, g: w - 0.5 * g / size, params, grads), size

    with recorded_warnings() as seen:
        assert jnp.isfinite(alike(step, params)[0][1])
    assert bool(seen) == (jax.__version_info__ < (0, 8))  # which leaves such a step as it is


def test_with_jit_disabled():
    with jax.disable_jit():
        assert_same_bits(ss.fuse_backward(sgd)(W), sgd(W))


def test_containers_that_the_step_fills():
    @dataclasses.dataclass
    class Tracker:
        last: object = None

    def step(w, logs, history, tracker):
        logs["inner"]["size"] = tracker.last = norm(jax.grad(product)(w))
        del logs["stale"]
        history.append(w.sum())
        return sgd(w)

    def call(step, w):
        inner, history, tracker = {}, [1.0], Tracker()
        logs = {"inner": inner, "stale": 0}
        return step(w, logs, history, tracker), logs, inner, history, tracker.last

    assert_same_results(
        *(jax.jit(call, static_argnums=0)(f, W) for f in (ss.fuse_backward(step), step))
    )
