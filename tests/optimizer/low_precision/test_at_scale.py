"""The steps around training on a mesh: creating, sharding, donating and converting state."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from support import (
    PROTECTED,
    assert_close,
    assert_same_bits,
    bf16,
    collectives,
    eager_and_jit,
    fixed_step,
    mean,
    mesh_of,
    nbytes,
    on_host,
    operations,
    per_device,
    put,
    recent_jax,
    using,
)

import stable_state as ss
from stable_state._core.tracing.program import all_equations

NAMES = [name for name in PROTECTED if name.startswith(("bfloat16", "8bit"))]
narrow = pytest.mark.parametrize("options", [PROTECTED[name] for name in NAMES], ids=NAMES)
W = jnp.ones((64, 64), bf16)


def fraction_on_one_device(tree):
    return sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(tree)) / nbytes(tree)


@pytest.mark.slow
@narrow
@recent_jax
def test_zero1_gathers_no_more_than_bare_optax(options):
    mesh, bare = mesh_of(AxisType.Explicit), optax.adamw(1e-2)
    w, gathers = put(W, mesh), []
    for tx in bare, ss.stabilize(bare, **options):
        state = jax.tree.map(lambda x: put(x, mesh, "d") if x.ndim == 2 else x, tx.init(w))
        step = jax.jit(lambda c, tx=tx: fixed_step(tx, c[0])(c), out_shardings=(w.sharding, None))
        with using(mesh):
            gathers.append(
                [kind for kind, result in collectives(step, (w, state)) if "64" in result]
            )
            new, state = step((w, state))
    assert gathers[1] == gathers[0] == ["all-gather"]
    assert_close(mean(new), 0.99, atol=0.003)
    assert fraction_on_one_device(state) < 0.26


@pytest.mark.slow
@narrow
def test_state_is_born_sharded_unless_the_user_says_otherwise(options):
    tx, mesh = ss.stabilize(optax.adam(0.1), **options), mesh_of()
    w, replicated = put(W, mesh, "d"), NamedSharding(mesh, PartitionSpec())
    with using(mesh):
        assert fraction_on_one_device(jax.jit(tx.init)(w)) < 0.26
        assert fraction_on_one_device(jax.jit(tx.init, out_shardings=replicated)(w)) == 1
    assert fraction_on_one_device(tx.init(w)) < 0.26


def test_state_is_born_sharded_from_weights_that_jit_closes_over():
    tx, w = ss.stabilize(optax.adam(0.1), **PROTECTED["8bit-compensated"]), put(W, mesh_of(), "d")
    assert fraction_on_one_device(jax.jit(lambda: tx.init(w))()) < 0.26


@eager_and_jit
def test_state_is_born_sharded_on_a_mesh_with_automatic_and_explicit_axes(wrap):
    tx = ss.stabilize(optax.adam(0.1), **PROTECTED["8bit-compensated"])
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Auto, AxisType.Explicit))
    with using(mesh):
        assert fraction_on_one_device(wrap(tx.init)(put(W, mesh, "a", "b"))) < 0.26


@recent_jax
def test_an_ensemble_can_be_explicitly_sharded_over_its_members():
    tx = ss.stabilize(optax.sgd(0.125, 0.9), **PROTECTED["8bit-compensated"])
    mesh = jax.make_mesh((4,), ("d",), axis_types=(AxisType.Explicit,))
    w = put(W, mesh, "d")
    with using(mesh):
        state = jax.jit(jax.vmap(tx.init))(w)
        new, _ = jax.jit(jax.vmap(fixed_step(tx, jnp.ones(64))))((w, state))
    assert fraction_on_one_device(state) == 0.25
    assert_close(new, np.full(W.shape, 0.875), atol=0)


def test_residuals_that_a_jitted_conversion_adds_are_sharded():
    bare, w = optax.adam(0.1), put(W, mesh_of(), "d")
    like = ss.stabilize(bare, **PROTECTED["8bit-compensated"]).init(w)
    assert fraction_on_one_device(jax.jit(ss.convert_state)(bare.init(w), like)) < 0.26


@recent_jax
@pytest.mark.parametrize(
    "options", [{"weights": "nearest", "state_dtype": jnp.float32}, PROTECTED["8bit-compensated"]]
)
def test_state_is_born_sharded_from_offloaded_weights(options):
    tx, w = ss.stabilize(optax.adam(0.1), **options), put(W, mesh_of(), "d")
    state = jax.jit(tx.init)(on_host(w))
    assert fraction_on_one_device(state) < 0.26
    assert_same_bits(state, jax.jit(tx.init)(w))


@recent_jax
@pytest.mark.parametrize("state_dtype", [None, bf16, "8bit"])
def test_state_that_the_optimizer_offloads_itself_starts_on_the_host(state_dtype):
    adam, w = optax.adam(0.125), put(W.astype(jnp.float32), mesh_of(), "d")

    def init(params):
        return jax.device_put(adam.init(params), jax.memory.Space.Host)

    def update(grads, state, params=None):
        updates, state = adam.update(grads, jax.device_put(state, jax.memory.Space.Device))
        return updates, jax.device_put(state, jax.memory.Space.Host)

    rounding = state_dtype and "stochastic"
    offloading = optax.GradientTransformation(init, update)
    tx = ss.stabilize(offloading, state_dtype=state_dtype, rounding=rounding)
    state = jax.jit(tx.init)(w)
    new, new_state = jax.jit(fixed_step(tx, w))((w, state))
    assert_close(new, 0.875 * w, atol=1e-5)
    arrays = [x for x in jax.tree.leaves((state, new_state)) if x.ndim == 2]
    assert {x.sharding.memory_kind for x in arrays} == {"pinned_host"}


@pytest.mark.slow
@recent_jax
@pytest.mark.parametrize("options", [{}, PROTECTED["8bit-compensated"]])
def test_offloaded_state_gives_the_same_bits_when_it_is_fetched_in_stages(options):
    clipped = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, 0.9))
    tx = ss.stabilize(optax.apply_if_finite(clipped, 2), **options)
    params = [jnp.full((2, 1 << 15), i, bf16) for i in (1, 2, 3)] + [jnp.ones(3, bf16)]
    params = jax.device_put(params, jax.devices()[0])
    step, state = jax.jit(fixed_step(tx, params)), tx.init(params)
    got = step((params, on_host(state)))
    assert {x.sharding.memory_kind for x in jax.tree.leaves(got[1])} == {"pinned_host"}
    assert_same_bits(jax.device_get(got), jax.device_get(step((params, state))))
    assert "optimization_barrier" in operations(step, (params, on_host(state)))


def test_the_seed_does_not_depend_on_the_sharding():
    tx = ss.stabilize(optax.sgd(0.1), weights="stochastic")
    w = jax.random.normal(jax.random.key(0), W.shape, bf16)
    assert_same_bits(tx.init(put(w, mesh_of(), "d")).noise, tx.init(w).noise)
    assert not np.array_equal(tx.init(w[::-1]).noise, tx.init(w).noise)


@pytest.mark.parametrize("make", [optax.contrib.prodigy, optax.contrib.dog])
def test_fresh_state_can_be_donated_with_the_weights(make):
    tx, w = ss.stabilize(make(0.1)), jnp.ones(64)
    assert jax.jit(fixed_step(tx, jnp.ones(64)), donate_argnums=0)((w, tx.init(w)))[0].max() < 1


@pytest.mark.slow
@narrow
def test_replicas_whose_gradients_are_one_ulp_apart_stay_together(options):
    tx = ss.stabilize(optax.adam(1e-5), **options)

    def train(w):
        def step(i, carry):
            g = jax.random.normal(jax.random.key(i), w.shape)
            return fixed_step(tx, jnp.where(jax.lax.axis_index("d") == 1, jnp.nextafter(g, 9), g))(
                carry
            )

        return jax.lax.fori_loop(0, 200, step, (w, tx.init(w)))[0]

    start = jnp.tile(jnp.linspace(0.01, 0.03, 1024), (4, 1)).astype(bf16)
    copies = np.asarray(per_device(train, start))
    assert mean(copies[0] != start[0]) > 0.3
    assert mean(copies[0] != copies[1]) < 0.02


@pytest.mark.slow
@narrow
def test_sharded_state_is_converted_without_gathering_it(options):
    bare, w = optax.scale_by_adam(), put(W, mesh_of(), "d")
    old = jax.tree.map(lambda x: x + 1, bare.init(w.astype(jnp.float32)))
    like = ss.stabilize(bare, **options).init(w)
    new = ss.convert_state(old, like)
    assert fraction_on_one_device(new) < 0.26
    assert_close(ss.plain_state(new).nu, 1)
    assert "all-gather" not in dict(collectives(jax.jit(ss.convert_state), old, like))


@pytest.mark.slow
@narrow
def test_an_ensembles_state_is_converted(options):
    bare, w = optax.trace(0.9), W[:4]
    like = jax.vmap(ss.stabilize(bare, **options).init)(w)
    values = w.astype(jnp.float32) * jnp.array([[1], [2], [2**-30], [2**30]])
    new = ss.convert_state(optax.TraceState(values), like)
    assert not ss.diff(like, new)
    assert_close(ss.plain_state(new).trace, values)


def test_replicated_weights_get_one_seed_beside_sharded_ones_in_shard_map():
    tx = ss.stabilize(optax.sgd(0.1))
    seed = lambda w: tx.init([w, jnp.ones(2, bf16)]).noise[None] + 0 * w[:1, None].astype("uint32")
    noise = np.asarray(per_device(seed, jnp.arange(8).astype(bf16)))
    assert (noise == noise[0]).all()


def test_state_whose_leaves_share_a_buffer_can_be_donated():
    bare = optax.GradientTransformation(
        lambda w: (0 * w,) * 2, lambda g, s, _: (g, (s[0] + g, s[1] - g))
    )
    tx, w = ss.stabilize(bare), jnp.ones(4)
    assert_close(jax.jit(lambda s: tx.update(w, s, None)[1], donate_argnums=0)(tx.init(w))[1], -1)


def test_init_needs_no_buffer_pointer(monkeypatch):
    """Arrays behind a proxy, as on Pathways, have none."""
    monkeypatch.setattr(type(W), "unsafe_buffer_pointer", lambda _: pytest.fail("it was asked for"))
    assert ss.stabilize(optax.contrib.dog()).init(jnp.ones(4)) is not None


OFFLOADED = jax.device_put([jnp.linspace(1, 2, 5000) * i for i in (1, 2, 3)], jax.devices()[0])


@recent_jax
def test_side_effects_on_offloaded_state_keep_their_order():
    def update(grads, state, params=None):
        for i, x in enumerate(state):  # The state is fetched in the opposite order.
            jax.debug.callback(lambda _: None, x.ravel()[: i + 1], ordered=True)
        return grads, jax.tree.map(jnp.add, state, grads)

    # JAX cannot lower ordered effects beside host memory, so this reads the jaxpr.
    tx = ss.stabilize(optax.GradientTransformation(optax.tree_utils.tree_zeros_like, update))
    jaxpr = jax.make_jaxpr(tx.update)(OFFLOADED, on_host(tx.init(OFFLOADED)), OFFLOADED)
    assert "optimization_barrier" in str(jaxpr)
    callbacks = [eqn for eqn in all_equations(jaxpr.eqns) if eqn.primitive.name == "debug_callback"]
    assert [eqn.invars[0].aval.size for eqn in callbacks] == [1, 2, 3]


@recent_jax
@pytest.mark.parametrize(
    ("dtype", "options"), [(jnp.float32, {}), (bf16, {"weights": "compensated"})]
)
def test_a_gradient_passes_through_offloaded_state(dtype, options):
    tx = ss.stabilize(optax.scale_by_rms(initial_scale=1.0), **options)
    params = optax.tree_utils.tree_cast(OFFLOADED, dtype)

    @jax.jit
    @jax.grad
    def derivative(grads, state):
        _, state = tx.update(grads, state, params)
        return tx.update(grads, state, params)[0][1].astype(jnp.float32).sum()

    got, want = (derivative(OFFLOADED, x) for x in (on_host(tx.init(params)), tx.init(params)))
    assert want[1].all()
    assert_close(got, np.asarray(want), 1e-5)
