"""A fused step gives the results of the step itself, without a stack of gradients."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, PartitionSpec
from models import LAYERS, MODELS, WIDTH, X, layer, normal, plain, stack
from steps import (
    ADAM,
    CLIPPED,
    OPTIMIZERS,
    assert_same_results,
    assert_same_steps,
    check,
    norm,
    passes,
    run,
    step_of,
)
from support import (
    assert_same_bits,
    bf16,
    collectives,
    f32,
    mesh_of,
    nbytes,
    put,
    recent_jax,
    recorded_warnings,
    using,
)

import stable_state as ss

pytestmark = pytest.mark.filterwarnings("error:fuse_backward")


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_models(name):
    check(MODELS[name](), optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.1, 0.5)))


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(name):
    check(plain(), OPTIMIZERS[name])


@pytest.mark.slow
@pytest.mark.parametrize(
    "tx",
    [
        ss.stabilize(ADAM, state_dtype="8bit"),
        ss.stabilize(ADAM, state_dtype=bf16, weights="compensated"),
        optax.apply_if_finite(ss.stabilize(ADAM, state_dtype="8bit", weights="compensated"), 2),
    ],
)
def test_narrow_state_and_rounded_weights_keep_their_noise(tx):
    params = {"w": normal(1, 4, 128, 128).astype(bf16) / 4, "b": normal(2, 4, 128).astype(bf16)}
    step = step_of(tx, lambda p, x: (lax.scan(layer, x, p)[0] ** 2).mean())
    got, want = (
        run(f, tx, params, 2, normal(3, 2, 128))[:2] for f in (ss.fuse_backward(step), step)
    )
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        # A 16-bit residual shows float32's last bits, which depend on how XLA fuses a kernel.
        is_same = abs(a - b) <= 2 if a.dtype == jnp.int16 else a == b
        assert np.mean(np.asarray(is_same)) > 0.99, a.dtype


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "tx", [CLIPPED, ss.stabilize(optax.MultiSteps(ADAM, 2), state_dtype="8bit")]
)
def test_no_stack_is_among_the_temporaries(tx, axis):
    def loss(params, x):
        weights = jnp.moveaxis(params, axis, 0)
        return lax.scan(jax.checkpoint(lambda h, w: (jnp.tanh(h @ w), None)), x, weights)[0].sum()

    params = jnp.moveaxis(jnp.ones((48, 64, 64)), 0, axis)
    args = params, jax.eval_shape(tx.init, params), jnp.ones((2, 64))
    step = step_of(tx, loss)
    usual, fused = (
        ss.memory(jax.jit(f, donate_argnums=(0, 1)), *args) for f in (step, ss.fuse_backward(step))
    )
    assert fused.temporary < 0.3 * nbytes(params)
    assert usual.temporary > nbytes(params)


@pytest.mark.parametrize(
    ("tx", "backward_passes"),
    [
        (ADAM, 1),
        (optax.chain(optax.clip(0.1), ADAM), 1),
        (optax.MultiSteps(ADAM, 2), 1),
        (ss.stabilize(ADAM, state_dtype="8bit"), 1),
        (CLIPPED, 2),
        (optax.adafactor(1e-2), 2),
        (
            OPTIMIZERS["lamb"],
            3,
        ),  # optax takes the norm, guards it against zero, and takes it again.
    ],
)
@pytest.mark.parametrize(("model", "scans"), [("remat", 1), ("two scans", 2)])
def test_the_backward_pass_is_repeated_only_for_a_value_from_all_layers(
    tx, backward_passes, model, scans
):
    params, loss = MODELS[model]()
    step = ss.fuse_backward(step_of(tx, loss))
    assert passes(step, params, jax.eval_shape(tx.init, params), X) == scans * (1 + backward_passes)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1024.0, np.inf])
def test_loss_scaling_a_weight_average_and_other_outputs(scale):
    params, loss = plain()

    def step(params, average, *, scale, label):
        grads = jax.grad(lambda p: scale * loss(p, X))(params)
        is_finite = jnp.stack([jnp.isfinite(g).all() for g in jax.tree.leaves(grads)]).all()
        new = jax.tree.map(
            lambda w, g: jnp.where(is_finite, w - 0.01 * g / scale, w), params, grads
        )
        average = ss.incremental_update(new, average, 0.25, key=0)
        return new, average, {label: is_finite, "old": norm(params), "text": label}

    args = params, optax.tree_utils.tree_cast(params, bf16)
    got, want = (
        eqx.filter_jit(f)(*args, scale=f32(scale), label="finite")
        for f in (ss.fuse_backward(step), step)
    )
    assert got[2].pop("text") == want[2].pop("text")
    assert got[2]["finite"] == np.isfinite(scale)
    assert_same_results(got, want, rtol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "use",
    [
        lambda g: g.sum(0),
        lambda g: jnp.vdot(g, g),
        lambda g: (g.max(), g.min((0, 2)), (1 + g).prod(0), (g > 9).any(), (g < 9).all(0)),
        lambda g: ((g - 9).max(), (g + 9).min(), (g - 9).astype(jnp.int32).max()),
        lambda g: lax.scan(lambda x, c: (x * c + g, None), g, jnp.arange(3.0), reverse=True)[0],
        lambda g: g.reshape(-1, WIDTH).T @ g.reshape(-1, WIDTH),
        lambda g: g * jnp.arange(g.size).reshape(g.shape),
        lambda g: g.ravel() * jnp.arange(g.size),
        lambda g: g * jnp.arange(LAYERS)[:, None, None] - g.mean(0),
        lambda g: jnp.pad(g[:, 1:, ::-1], ((0, 0), (1, 0), (0, 0))).cumsum(1),
        lambda g: jnp.concatenate([g, -g], 2)[:, :1].squeeze(1),
        lambda g: g.astype(bf16).sum(),
        lambda g: lax.cond(g.sum() > 0, jnp.sin, jnp.cos, g),
        lambda g: lax.switch(jnp.int32(2), [jnp.sin, jnp.cos, jnp.tanh], g),
        lambda g: lax.fori_loop(0, 3, lambda i, x: x @ g + i, g),
        lambda g: g / jnp.linalg.norm(g / jnp.linalg.norm(g) + 1),
    ],
)
def test_operations_on_a_gradient(use):
    params, loss = plain()
    step = lambda params: use(jax.grad(loss)(params, X)["stack"]["w"])
    assert_same_results(jax.jit(ss.fuse_backward(step))(params), jax.jit(step)(params), 1e-2, 1e-4)


def test_a_half_precision_sum_over_many_layers_does_not_stall():
    def loss(layers):
        return lax.scan(lambda x, w: (x * w.sum(), None), bf16(1), layers)[0]

    step = ss.fuse_backward(lambda layers: jnp.vdot(jax.grad(loss)(layers), layers))
    assert jax.jit(step)(jnp.ones((512, 1), bf16)) == 512


@pytest.mark.slow
@pytest.mark.parametrize(
    ("use", "operation"),
    [
        (lambda g: jnp.sort(g, axis=-1), "sort"),
        (lambda g: g.cumsum(0), "cumsum"),
        (lambda g: g[::-1], "rev"),
        (lambda g: lax.while_loop(lambda x: abs(x).max() > 0.01, lambda x: x / 2, g), "while"),
    ],
)
def test_an_operation_without_a_rule_is_warned_about_once_and_changes_no_result(use, operation):
    def step(params):
        grads = jax.grad(lambda p: lax.scan(layer, X, p[0] | {"w": p[0]["w"] + p[1]})[0].sum())(
            params
        )
        return params[0]["w"] - use(grads[0]["w"]), params[0]["b"] - grads[0]["b"]

    params = stack(1), stack(3)["w"]
    with recorded_warnings() as caught:
        got = jax.jit(ss.fuse_backward(step))(params)
    assert_same_results(got, step(params))
    (warning,) = caught
    for part in (
        "params[0]['w']\n",
        f"`{operation}`",
        f"test_fuse_backward.py:{use.__code__.co_firstlineno}",
    ):
        assert part in str(warning.message)


def test_a_stack_that_two_scans_share_is_held_whole():
    twice = lambda p, x: lax.scan(layer, lax.scan(layer, x, p)[0], p)[0].mean()
    with pytest.warns(UserWarning, match=r"(?s)params\['w'\].*another scan"):
        check((stack(1), twice), CLIPPED)


def first_layer_apart(p, x):
    first, _ = layer(x, jax.tree.map(lambda w: w[0], p))
    return (lax.scan(layer, first, jax.tree.map(lambda w: w[1:], p))[0] ** 2).mean()


def stacked_in_the_step(p, x):
    return (lax.scan(layer, x, jax.tree.map(lambda *ws: jnp.stack(ws), *p))[0] ** 2).mean()


def layers_at_each_time(p, x):
    advance = lambda h, row: (lax.scan(layer, h + row, p)[0], None)
    return (lax.scan(advance, x[0], x)[0] ** 2).mean()


@pytest.mark.slow
@pytest.mark.parametrize("loss", [first_layer_apart, stacked_in_the_step, layers_at_each_time])
def test_scanned_layers_that_cannot_be_fused_are_named_and_not_refused(loss):
    params = stack(1)
    if loss is stacked_in_the_step:
        params = [jax.tree.map(lambda w, i=i: w[i], params) for i in range(3)]
    with pytest.warns(UserWarning, match=r"params(\[0\])?\['w'\]"):
        check((params, loss), ADAM, "held" if loss is layers_at_each_time else "fused")


def test_the_gradient_of_scanned_activations_is_not_taken_for_that_of_weights():
    def loss(p, x):
        per_layer = p["table"][jnp.arange(LAYERS * len(x)).reshape(LAYERS, -1) % 5]
        body = lambda h, inputs: layer(h + inputs[0], inputs[1])
        return (lax.scan(body, x, (per_layer, p["stack"]))[0] ** 2).mean()

    check(({"table": normal(1, 5, WIDTH), "stack": stack(2)}, loss), ADAM)


def test_a_gradient_penalty_is_not_blamed_on_a_side_effect():
    params, loss = plain()
    penalty = lambda p, x: (jax.grad(loss, argnums=1)(p, x) ** 2).sum()
    with pytest.warns(UserWarning, match="another scan") as caught:
        check((params, penalty), ADAM)
    assert "side effect" not in str(caught[0].message)


def test_clipped_per_example_gradients_are_fused():
    params, loss = plain()

    def step(params):
        grads = jax.vmap(jax.grad(loss), (None, 0))(params, X)
        scales = 1 / jnp.maximum(jax.vmap(norm)(grads), 0.1)
        return jax.tree.map(lambda w, g: w - jnp.tensordot(scales, g, 1) / 100, params, grads)

    assert_same_results(jax.jit(ss.fuse_backward(step))(params), jax.jit(step)(params))


def over_microbatches(gradient, params):
    add = lambda total, x: (jax.tree.map(jnp.add, total, gradient(params, x)), None)
    return lax.scan(add, jax.tree.map(jnp.zeros_like, params), X.reshape(2, -1, WIDTH))[0]


def in_a_branch(gradient, params):
    return lax.cond(params["in"].sum() < 100, lambda p: gradient(p, X), lambda p: p, params)


def in_a_while_loop(gradient, params):
    descend = lambda p: jax.tree.map(lambda w, g: w - g / 100, p, gradient(p, X))
    again = lambda carry: (carry[0] + 1, descend(carry[1]))
    return lax.while_loop(lambda carry: carry[0] < 2, again, (0, params))[1]


def on_each_device(gradient, params):
    def local(params):
        gather = lambda w: lax.all_gather(w, "d", axis=w.ndim - 1, tiled=True)
        body = lambda h, shards: layer(h, jax.tree.map(gather, shards))
        return jax.grad(lambda p: lax.scan(body, X, p)[0].mean())(params)

    specs = {"w": PartitionSpec(None, None, "d"), "b": PartitionSpec(None, "d")}
    mesh = mesh_of(AxisType.Auto)
    mapped = jax.shard_map(local, mesh=mesh, in_specs=(specs,), out_specs=specs, check_vma=False)
    return mapped(params["stack"])


@pytest.mark.parametrize(
    "enclosing, operation",
    [
        (over_microbatches, "scan"),
        (in_a_branch, "cond"),
        (in_a_while_loop, "while"),
        (on_each_device, "shard_map"),
    ],
)
def test_a_backward_pass_inside_something_else_is_warned_about_once(enclosing, operation):
    params, loss = plain()
    step = lambda params: enclosing(jax.grad(loss), params)
    with pytest.warns(UserWarning) as caught:
        results = jax.jit(ss.fuse_backward(step))(params)
    (message,) = [str(warning.message) for warning in caught]
    assert "params['stack']['w']" in message
    assert "params['in']" not in message
    assert f"inside a `{operation}`" in message
    assert "test_fuse_backward.py" in message
    assert_same_results(results, jax.jit(step)(params))


def test_side_effects_happen_once_and_in_order():
    seen = []
    params, loss = plain()

    def step(params):
        grads = jax.grad(loss)(params, X)
        jax.debug.callback(lambda _: seen.append("norm"), norm(grads), ordered=True)
        jax.debug.callback(lambda: seen.append("after"), ordered=True)
        log = lambda g: jax.debug.callback(lambda: seen.append("untaken")) or g
        return lax.cond(False, log, jnp.negative, grads["stack"]["b"] / norm(grads))

    with pytest.warns(UserWarning, match="cond"):
        jax.block_until_ready(jax.jit(ss.fuse_backward(step))(params))
    jax.effects_barrier()
    assert seen == ["norm", "after"]


def test_a_backward_pass_with_a_side_effect_is_not_repeated():
    seen = []
    noisy = jax.custom_vjp(lambda h: h)
    noisy.defvjp(
        lambda h: (h, None), lambda _, g: (jax.debug.callback(lambda: seen.append(1)) or g,)
    )
    params, loss = plain(lambda h, w: layer(noisy(h), w))
    with pytest.warns(UserWarning, match="side effect"):
        jax.block_until_ready(
            run(ss.fuse_backward(step_of(CLIPPED, loss)), CLIPPED, params, steps=1)
        )
    jax.effects_barrier()
    assert len(seen) == LAYERS


def test_a_derivative_of_the_step_keeps_custom_rules_and_it_can_be_batched():
    params, loss = plain()
    halving = jax.custom_jvp(lambda x: x)
    halving.defjvp(lambda primals, tangents: (primals[0], tangents[0] / 2))

    def after(rate, wrap):
        step = lambda p, rate: jax.tree.map(
            lambda w, g: w - halving(rate * g), p, jax.grad(loss)(p, X)
        )
        return loss(wrap(step)(params, rate), X)

    both = jax.jit(jax.vmap(jax.value_and_grad(after), (0, None)), static_argnums=1)
    rates = jnp.array([0.01, 0.02])
    assert_same_results(both(rates, ss.fuse_backward), both(rates, lambda step: step))


def test_a_step_with_no_gradient_says_so():
    with pytest.raises(ValueError, match="no gradient in this step"):
        ss.fuse_backward(lambda w: w / 2)(X)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({"adamw", "muon"} & OPTIMIZERS.keys()))
@pytest.mark.parametrize("kind", [AxisType.Auto, pytest.param(AxisType.Explicit, marks=recent_jax)])
def test_fsdp_gives_the_same_results_and_moves_no_more_arrays(kind, name):
    mesh = mesh_of(kind)
    params = {"w": put(normal(1, LAYERS, 16, 32), mesh, None, None, "d")}
    x = put(normal(2, 8, 16), mesh, "d")
    is_explicit = kind == AxisType.Explicit
    whole = lambda w: jax.sharding.reshard(w, PartitionSpec()) if is_explicit else w
    body = jax.checkpoint(lambda h, p: (h + jnp.tanh(h @ whole(p["w"])) @ whole(p["w"]).T, None))
    if is_explicit and name == "muon":  # Its products cannot contract an explicitly sharded axis.
        params = {"w": put(params["w"], mesh)}
    tx = ss.stabilize(OPTIMIZERS[name], state_dtype="8bit")

    def step(params, state, x):
        grads = jax.grad(lambda p: (lax.scan(body, x, p)[0] ** 2).mean())(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, ()

    with using(mesh):
        got, want = (run(f, tx, params, 1, x)[0] for f in (ss.fuse_backward(step), step))
        moved = [
            collectives(jax.jit(f), params, tx.init(params), x)
            for f in (ss.fuse_backward(step), step)
        ]
    assert_same_results(got, want, atol=1e-4)
    assert_same_steps(params, got, want)
    assert got["w"].sharding.is_equivalent_to(want["w"].sharding, 3)
    gathers = [[result for kind, result in each if kind == "all-gather"] for each in moved]
    assert len(gathers[0]) <= len(gathers[1]), moved


def test_inside_shard_map_with_averaged_gradients():
    params, loss = plain()

    def step(params, x):
        grads = jax.grad(lambda p: lax.pmean(loss(p, x), "d"))(params)
        return jax.tree.map(lambda w, g: w - g / norm(grads), params, grads)

    specs = {"in_specs": (PartitionSpec(), PartitionSpec("d")), "out_specs": PartitionSpec()}
    got, want = (
        jax.jit(jax.shard_map(f, mesh=mesh_of(), **specs))(params, X)
        for f in (ss.fuse_backward(step), step)
    )
    assert_same_results(got, want)


def test_without_jit_and_around_a_jitted_step():
    params, loss = plain()
    step = jax.jit(lambda p: jax.tree.map(jnp.subtract, p, jax.grad(loss)(p, X)))
    assert_same_results(ss.fuse_backward(step)(params), step(params))
    assert_same_bits(params, plain()[0])
