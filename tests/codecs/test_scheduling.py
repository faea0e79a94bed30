"""Large leaves, which take turns on the CPU."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType
from support import (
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
    operations,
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


@protected
def test_large_leaves_taking_turns_changes_no_value(options):
    tx = ss.stabilize(optax.trace(0.5), **options)
    w = [jnp.linspace(0, i + 1, 1 << 16).astype(bf16) for i in range(3)]
    state = tx.update(w, tx.init(w), w)[1]
    nothing_narrow = options == {"state_dtype": f32, "weights": "stochastic"}
    assert ("cond" in operations(tx.update, w, state, w)) != nothing_narrow
    assert_same_bits(jax.jit(tx.update)(w, state, w), tx.update(w, state, w))


@pytest.mark.parametrize(
    ("options", "kept", "temporary"),
    [
        (PROTECTED["bfloat16-stochastic"], 4.01, 0.6),
        (PROTECTED["int8-stochastic"], 2.13, 0.6),
        (PROTECTED["int8-compensated"], 3.13, 2.5),
    ],
)
def test_a_donated_step_keeps_the_memory_saving(options, kept, temporary):
    """In bytes a parameter, as XLA plans them. Without turns, the temporaries exceed 2."""
    tx, w = ss.stabilize(optax.adam(0.1), **options), [jnp.ones((256, 256), bf16)] * 16
    size, state = 16 * 256 * 256, tx.init(w)
    step = jax.jit(lambda carry, grads: fixed_step(tx, grads)(carry), donate_argnums=0)
    assert nbytes(state) / size < kept
    assert (
        step.lower((w, state), w).compile().memory_analysis().temp_size_in_bytes / size < temporary
    )


@pytest.mark.parametrize("name", ["int8-stochastic", "int8-compensated"])
def test_the_saving_outlasts_a_backward_pass_and_clipping(name):
    """XLA may keep a second, bf16 gradient. Turns that do not wait for it take 5 to 8 bytes."""

    def temporaries(tx):
        return compiled_step(tx, [LAYER] * 16).memory_analysis().temp_size_in_bytes

    bare = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1))
    extra = temporaries(ss.stabilize(bare, **PROTECTED[name])) - temporaries(bare)
    assert extra / (16 * LAYER.size) < 3


def test_no_gradient_is_computed_for_a_frozen_weight():
    bare = optax.multi_transform(
        {"train": optax.adam(0.1), "freeze": optax.set_to_zero()}, ["freeze"] * 5 + ["train"]
    )
    tx = ss.stabilize(bare, **PROTECTED["int8-compensated"])
    products = [compiled_step(t, [LAYER] * 6).as_text().count(" dot(") for t in (bare, tx)]
    assert products[0] == products[1] > 0


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_turns_add_no_collective_to_a_data_parallel_step(kind):
    mesh, bare = mesh_of(kind), optax.sgd(0.1)
    layers, x = [put(LAYER, mesh)] * 3, put(jnp.ones((4, 256)), mesh, "d")
    tx = ss.stabilize(optax.adam(0.1), **PROTECTED["int8-compensated"])
    with using(mesh):
        want, got = (collectives(training_step(t), (layers, t.init(layers)), x) for t in (bare, tx))
    assert sum(r.count("256,256") for _, r in got) == sum(r.count("256,256") for _, r in want) == 3


def test_gradients_may_be_batched_varying_or_differentiated():
    tx, w = ss.stabilize(optax.trace(0.5), **STOCHASTIC), [jnp.ones((256, 256))] * 2
    scales = jnp.arange(4.0)

    def first(scale):
        return tx.update(grads := [scale * x for x in w], tx.init(grads))[0][1][0, 0]

    assert_close(jax.jit(jax.vmap(first))(scales), scales)
    assert_close(jax.jit(jax.grad(first))(2.0), 1)
    assert_close(per_device(lambda scale: first(scale[0])[None], scales), scales)
