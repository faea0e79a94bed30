"""Large leaves, which the CPU updates one parameter at a time."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType
from support import (
    EIGHT_BIT,
    PROTECTED,
    STOCHASTIC,
    assert_close,
    assert_same_bits,
    bf16,
    collectives,
    f32,
    fixed_step,
    mesh_of,
    nbytes,
    per_device,
    protected,
    put,
    using,
)

import stable_state as ss

LAYER = jnp.full((256, 256), 1 / 256, bf16)


def loss(layers, x):
    for layer in layers:
        x = jnp.tanh(x @ layer.astype(f32))
    return x.sum()


def training_step(tx):
    def step(carry, x):
        return fixed_step(tx, jax.grad(loss)(carry[0], x))(carry)

    return jax.jit(step, donate_argnums=0)


def compiled_step(tx, layers):
    return training_step(tx).lower((layers, tx.init(layers)), jnp.ones((4, 256))).compile()


@pytest.mark.slow
@protected
def test_scheduling_changes_no_value(options):
    tx = ss.stabilize(optax.trace(0.5), **options)
    w = [jnp.linspace(0, i + 1, 1 << 16).astype(bf16) for i in range(3)]
    state = tx.update(w, tx.init(w), w)[1]
    nothing_narrow = options == {"state_dtype": f32, "weights": "stochastic"}
    assert ("stablehlo.case" in jax.jit(tx.update).lower(w, state, w).as_text()) != nothing_narrow
    assert_same_bits(jax.jit(tx.update)(w, state, w), tx.update(w, state, w))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "kept", "temporary"),
    [
        (PROTECTED["bfloat16-stochastic"], 4.01, 0.6),
        (PROTECTED["8bit-stochastic"], 2.001, 0.3),
        (PROTECTED["8bit-compensated"], 3.001, 0.8),
    ],
)
def test_a_donated_step_keeps_the_memory_saving(options, kept, temporary):
    """In bytes a parameter, as XLA plans them. Without scheduling, the temporaries exceed 2."""
    tx, w = ss.stabilize(optax.adam(0.1), **options), [jnp.ones((256, 256), bf16)] * 16
    size, state = 16 * 256 * 256, tx.init(w)
    step = jax.jit(lambda carry, grads: fixed_step(tx, grads)(carry), donate_argnums=0)
    assert nbytes(state) / size < kept
    assert (
        step.lower((w, state), w).compile().memory_analysis().temp_size_in_bytes / size < temporary
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["8bit-stochastic", "8bit-compensated"])
def test_the_saving_outlasts_a_backward_pass_and_clipping(name):
    """XLA may keep a second, bf16 gradient. Reads that do not wait for it take 5 to 8 bytes."""

    def temporaries(tx):
        return compiled_step(tx, [LAYER] * 16).memory_analysis().temp_size_in_bytes

    bare = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1))
    extra = temporaries(ss.stabilize(bare, **PROTECTED[name])) - temporaries(bare)
    assert extra / (16 * LAYER.size) < 3


@pytest.mark.slow
def test_no_gradient_is_computed_for_a_frozen_weight():
    bare = optax.multi_transform(
        {"train": optax.adam(0.1), "freeze": optax.set_to_zero()}, ["freeze"] * 5 + ["train"]
    )
    tx = ss.stabilize(bare, **PROTECTED["8bit-compensated"])
    products = [compiled_step(t, [LAYER] * 6).as_text().count(" dot(") for t in (bare, tx)]
    assert products[0] == products[1] > 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_scheduling_adds_no_collective_to_a_data_parallel_step(kind):
    mesh, bare = mesh_of(kind), optax.sgd(0.1)
    layers, x = [put(LAYER, mesh)] * 3, put(jnp.ones((4, 256)), mesh, "d")
    tx = ss.stabilize(optax.adam(0.1), **PROTECTED["8bit-compensated"])
    with using(mesh):
        want, got = (collectives(training_step(t), (layers, t.init(layers)), x) for t in (bare, tx))
    assert sum(r.count("256,256") for _, r in got) == sum(r.count("256,256") for _, r in want) == 3


@pytest.mark.slow
@pytest.mark.parametrize("options", [STOCHASTIC, EIGHT_BIT], ids=["bf16", "8bit"])
def test_gradients_may_be_batched_varying_or_differentiated(options):
    tx, w = ss.stabilize(optax.trace(0.5), **options), [jnp.ones((256, 256))] * 2
    scales = jnp.array([0, 0.25, 1, 64])

    def second_update(scale):
        grads = [scale * x for x in w]
        return tx.update(grads, tx.update(grads, tx.init(grads), grads)[1], grads)[0][1][0, 0]

    assert_close(jax.jit(jax.vmap(second_update))(scales), 1.5 * scales)
    if options is STOCHASTIC:
        assert_close(jax.jit(jax.grad(second_update))(2.0), 1.5)
    else:
        with pytest.raises(ss.DriftError, match=r"no gradient passes.*bfloat16"):
            jax.jit(jax.grad(second_update))(2.0)
    assert_close(per_device(lambda scale: second_update(scale[0])[None], scales), 1.5 * scales)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_a_program_for_another_platform_has_no_branches(platform):
    tx, w = ss.stabilize(optax.adam(0.1), **PROTECTED["8bit-compensated"]), [LAYER] * 2
    traced = jax.jit(tx.update).trace(w, jax.eval_shape(tx.init, w), w)
    assert "stablehlo.case" not in traced.lower(lowering_platforms=(platform,)).as_text()


def test_reads_that_nothing_uses_are_removed():
    tx = ss.stabilize(optax.trace(0.5), **EIGHT_BIT)
    w = [jnp.ones((256, 256))] * 3
    state = tx.update(w, tx.init(w), w)[1]
    first = jax.jit(lambda grads, state: tx.update(grads, state, w)[0][0])
    assert_close(first(w, state), 1.5)
    assert (
        first.lower(w, state).as_text().partition("{\n")[2].partition("\n")[0].count("256x256") == 3
    )
