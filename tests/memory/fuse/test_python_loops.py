"""Layers in a Python loop. `tests/h100` judges their memory."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.experimental import io_callback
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
        check(listed(), optax.flatten(CLIPPED), "held")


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


def test_a_side_effect_of_a_gradient_waits_for_an_earlier_one_of_a_later_gradient():
    """The last layer's gradient comes first, but here its side effect has to come second."""
    seen = []
    params, loss = listed()

    def step(params):
        grads = jax.grad(loss)(params, X)
        for i, layer in enumerate(grads["layers"]):
            jax.debug.callback(lambda _, i=i: seen.append(i), layer["w"].sum(), ordered=True)
        return optax.apply_updates(params, CLIPPED.update(grads, CLIPPED.init(params), params)[0])

    assert "wait_for" in programs(step, params)[0]
    jax.block_until_ready(jax.jit(ss.fuse_backward(step))(params))
    jax.effects_barrier()
    assert seen == list(range(LAYERS))


def test_the_large_result_of_a_side_effect_is_kept_for_the_second_pass():
    calls = []
    params, loss = listed()

    def step(params):
        grads = jax.grad(loss)(params, X)
        first = grads["layers"][0]
        first["w"] = io_callback(lambda g: calls.append(1) or 2 * g, first["w"], first["w"])
        return jax.tree.map(lambda w, g, n=norm(grads): w - g / n, params, grads)

    assert "wait_for" in programs(step, params)[0]
    jax.block_until_ready(alike(step, params))
    assert len(calls) == 2  # once fused, and once unfused


@pytest.mark.parametrize("reads_new_weights", [False, True])
def test_a_small_second_gradient_does_not_switch_fusing_off(reads_new_weights):
    params, loss = listed()

    def step(params, probe):
        grads = jax.grad(loss)(params, X)
        new = jax.tree.map(lambda w, g, n=norm(grads): w - g / n, params, grads)
        features = X @ (new if reads_new_weights else params)["layers"][0]["w"]
        slope = jax.grad(lambda v: ((features @ v - 1) ** 2).mean())(probe)
        return new, probe - slope / norm([slope, grads["head"]])

    fused, usual = programs(step, params, X[0])
    assert fused.count("tanh") == usual.count("tanh") + LAYERS
    alike(step, params, X[0])


def test_a_gan_warns_and_its_remedy_works():
    params, loss = listed()
    half = lambda params: step_of(CLIPPED, loss)(params, CLIPPED.init(params), X)[0]
    with pytest.warns(UserWarning, match=r"(?s)two large backward passes.*function of its own"):
        alike(lambda a, b: (half(a), half(b)), params, params)
    each_fused = lambda a, b: (ss.fuse_backward(half)(a), ss.fuse_backward(half)(b))
    usual = operations(half, params).count("tanh")
    assert operations(each_fused, params, params).count("tanh") == 2 * (usual + LAYERS)


def test_sam_warns():
    params, loss = listed()

    def step(params):
        ascent = jax.grad(loss)(params, X)
        moved = jax.tree.map(lambda w, g, n=norm(ascent): w + g / n / 20, params, ascent)
        return jax.tree.map(lambda w, g: w - g / 8, params, jax.grad(loss)(moved, X))

    with pytest.warns(UserWarning, match="two large backward passes"):
        alike(step, params)


@pytest.fixture
def newest_checkpoints():
    """Switches on JAX's next implementation of `checkpoint`, in a release where it is complete."""
    options = {"jax_remat3": jax.config.jax_remat3} if jax.__version_info__ >= (0, 11) else {}
    for name in options:
        jax.config.update(name, True)
    yield
    for name, value in options.items():
        jax.config.update(name, value)


def test_layers_under_the_newest_checkpoints(newest_checkpoints):
    params, loss = listed()
    fused, usual = programs(step_of(CLIPPED, loss), *arguments(CLIPPED, params))
    assert fused.count("dot_general") >= usual.count("dot_general") + 2 * LAYERS
    check((params, loss), CLIPPED)
