"""Layers in a Python loop. `tests/h100` judges their memory."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec
from models import LAYERS, LISTED, X, listed
from steps import ADAM, CLIPPED, OPTIMIZERS, alike, assert_same_results, check, norm, run, step_of
from support import mesh_of, operations

import stable_state as ss

pytestmark = pytest.mark.filterwarnings("error:fuse_backward")


def programs(step, *args):
    return [operations(f, *args) for f in (ss.fuse_backward(step), step)]


def arguments(tx, params):
    return params, jax.eval_shape(tx.init, params), X


@pytest.mark.parametrize(
    ("tx", "repeats"),
    [
        (ADAM, 0),
        (optax.chain(optax.clip(0.1), ADAM), 0),
        (OPTIMIZERS["lamb"], 0),
        (ss.stabilize(ADAM, state_dtype="8bit"), 0),
        (CLIPPED, 1),
        (ss.stabilize(CLIPPED, state_dtype="8bit"), 1),
        (OPTIMIZERS["skipping"], 1),
        (OPTIMIZERS["accumulating"], 1),
        (optax.chain(CLIPPED, optax.clip_by_global_norm(1.0)), 2),
    ],
)
def test_the_backward_pass_is_repeated_only_for_a_value_from_all_layers(tx, repeats):
    params, loss = listed()
    fused, usual = programs(step_of(tx, loss), *arguments(tx, params))
    assert fused.count("tanh") == usual.count("tanh") + repeats * LAYERS
    # Each layer has three products. The head is not repeated.
    assert fused.count("dot_general") == usual.count("dot_general") + repeats * 3 * LAYERS
    assert "cond" not in fused
    assert ("wait_for" in fused) == bool(repeats)


@pytest.mark.slow
@pytest.mark.parametrize("name", LISTED)
def test_the_second_pass_waits_behind_a_barrier(name):
    params, loss = LISTED[name]()
    fused, usual = programs(step_of(CLIPPED, loss), *arguments(CLIPPED, params))
    after = fused[fused.index("wait_for") :]
    assert fused.count("dot_general") - usual.count("dot_general") >= LAYERS
    assert after.count("dot_general") >= LAYERS


@pytest.mark.slow
@pytest.mark.parametrize("name", ["skipping", "accumulating"])
def test_optimizers(name):
    check(listed(), OPTIMIZERS[name])


@pytest.mark.parametrize("name", ["clipped", "skipping"])
def test_a_step_whose_activations_outweigh_its_gradients_is_left_as_it_is(name):
    tx, (params, loss) = OPTIMIZERS[name], listed(lambda f: f)

    def batched(p, x):
        return jax.vmap(loss, (None, 0))(p, jnp.broadcast_to(x, (512, *x.shape))).mean()

    fused, usual = programs(step_of(tx, batched), *arguments(tx, params))
    assert [fused.count(x) for x in ("cond", "dot_general")] == [
        usual.count(x) for x in ("cond", "dot_general")
    ]


def test_a_branch_that_needs_no_norm_is_opened_without_a_second_pass():
    params, loss = listed()

    def step(params, is_due):
        descend = lambda grads: jax.tree.map(jnp.subtract, params, grads)
        return lax.cond(is_due, descend, lambda _: params, jax.grad(loss)(params, X))

    fused, usual = programs(step, params, True)
    assert "cond" not in fused and fused.count("tanh") == usual.count("tanh")
    for is_due in True, False:
        alike(step, params, is_due)


def test_side_effects_happen_once_and_in_order():
    seen = []
    params, loss = listed()
    note = lambda name, *xs: jax.debug.callback(lambda *_: seen.append(name), *xs, ordered=True)

    def step(params):
        note("start")
        grads = jax.grad(loss)(params, X)
        note("gradient", grads["layers"][2]["w"])
        size = norm(grads)
        size = jax.experimental.io_callback(
            lambda x: seen.append("norm") or x, jnp.zeros(()), size, ordered=True
        )
        new = jax.tree.map(lambda w, g: w - g / size, params, grads)
        note("end", new["head"])
        return new

    assert "wait_for" in programs(step, params)[0]
    jax.block_until_ready(jax.jit(ss.fuse_backward(step))(params))
    jax.effects_barrier()
    assert seen == ["start", "gradient", "norm", "end"]


def test_a_backward_pass_with_a_side_effect_is_not_repeated():
    seen = []
    noisy = jax.custom_vjp(lambda h: h)
    noisy.defvjp(
        lambda h: (h, None), lambda _, g: (jax.debug.callback(lambda: seen.append(1)) or g,)
    )
    params, loss = listed(lambda f: lambda h, w: f(noisy(h), w))
    step = ss.fuse_backward(step_of(CLIPPED, loss))
    with pytest.warns(UserWarning, match=r"(?s)params\['embed'\].*side effect"):
        jax.block_until_ready(run(step, CLIPPED, params, steps=1))
    jax.effects_barrier()
    assert len(seen) == LAYERS


def test_an_operation_on_all_gradients_at_once_is_warned_about():
    with pytest.warns(UserWarning, match=r"(?s)params\['embed'\].*`concatenate` takes them all"):
        check(listed(), optax.flatten(CLIPPED))


def test_two_gradients_in_one_step():
    params, loss = listed()

    def step(params):
        for x in X, -X:
            grads = jax.grad(loss)(params, x)
            params = jax.tree.map(lambda w, g, n=norm(grads): w - g / n / 8, params, grads)
        return params

    with pytest.warns(UserWarning, match=r"(?s)params\['embed'\].*two large backward passes"):
        alike(step, params)


def test_a_jitted_update_of_all_parameters_is_opened():
    params, loss = listed()
    scaled = jax.jit(lambda grads, size: jax.tree.map(lambda g: g / size, grads))

    def step(params):
        grads = jax.grad(loss)(params, X)
        return jax.tree.map(jnp.subtract, params, scaled(grads, norm(grads)))

    alike(step, params)
    assert "wait_for" in operations(ss.fuse_backward(step), params)


def test_inside_shard_map():
    params, loss = listed()

    def step(params, x):
        grads = jax.grad(lambda p: lax.pmean(loss(p, x), "d"))(params)
        size = norm(grads)
        return jax.tree.map(lambda w, g: w - g / size, params, grads)

    specs = {"in_specs": (PartitionSpec(), PartitionSpec("d")), "out_specs": PartitionSpec()}
    fused, usual = (
        jax.jit(jax.shard_map(f, mesh=mesh_of(), **specs)) for f in (ss.fuse_backward(step), step)
    )
    assert "wait_for" in operations(fused, params, X)
    assert_same_results(fused(params, X), usual(params, X))
