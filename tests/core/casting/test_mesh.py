import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from support import (
    EIGHT_BIT,
    SOME_PROTECTED,
    STOCHASTIC,
    assert_close,
    assert_same_bits,
    bf16,
    collectives,
    f32,
    i32,
    mean,
    mesh_of,
    per_device,
    put,
    run_counting,
    types,
    using,
)

import stable_state as ss

SETTINGS = [{}, {"state_dtype": f32}, STOCHASTIC, EIGHT_BIT, *SOME_PROTECTED.values()]


def shrink(tx):
    """A step whose gradient is the parameters, which needs no communication."""

    def step(carry):
        params, state = carry
        updates, state = tx.update(jax.tree.map(lambda p: p.astype(f32), params), state, params)
        return optax.apply_updates(params, updates), state

    return step


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("options", SETTINGS)
def test_adam_compiles_once_with_no_collective(kind, options):
    mesh, tx = mesh_of(kind), ss.stabilize(optax.adam(0.125), **options)
    rows, columns = jnp.ones((512, 128), bf16), jnp.ones((128, 512), bf16)
    params = [put(rows, mesh, "d"), put(columns, mesh, None, "d")]
    step, start = jax.jit(shrink(tx)), (params, tx.init(params))
    (params, _), compiles = run_counting(step, start)
    assert compiles == 1
    assert_close(mean(params[0]), 0.625, atol=0.01)
    moved = [result for _, result in collectives(step, start)]
    if options.get("state_dtype") == "8bit":  # The shards agree on each leaf's largest code.
        moved = [result for result in moved if re.search(r"\[\d", result)]
    assert not moved
    for leaf in jax.tree.leaves(start[1]):
        assert leaf.ndim < 2 or leaf.addressable_data(0).size == leaf.size // 4


def test_the_bare_counter_is_named():
    w, tx = put(jnp.ones(8), mesh_of(), "d"), optax.adam(0.1)
    with pytest.raises(AssertionError, match=r"placement(.|\n)*count.*replicated on 4 devices"):
        ss.testing.assert_compiles_once(shrink(tx), (w, tx.init(w)))


def test_parameters_committed_to_one_device():
    w, tx = jax.device_put(jnp.ones(8), jax.devices()[2]), ss.stabilize(optax.adam(0.1))
    assert run_counting(jax.jit(shrink(tx)), (w, tx.init(w)))[1] == 1


def test_equivalent_shardings_are_not_drift():
    mesh = mesh_of(AxisType.Explicit)
    assert not ss.diff(put(jnp.ones((4, 2)), mesh, "d"), put(jnp.ones((4, 2)), mesh, "d", None))
    assert not ss.diff(put(jnp.ones(4), mesh), jnp.ones(4))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_noise_does_not_depend_on_the_sharding(kind):
    mesh, tx = mesh_of(kind, (2, 2), ("a", "b")), ss.stabilize(optax.trace(0.5), **STOCHASTIC)
    x = jnp.linspace(1, 2, 256).reshape(16, 16)
    stored = lambda x: jax.jit(tx.update)(x, tx.init(x))[1].inner.trace
    for spec in ("a", "b"), (None, ("a", "b")):
        assert_same_bits(stored(put(x, mesh, *spec)), stored(x))


def test_noise_in_shard_map_differs_between_shards_and_not_between_replicas():
    tx = ss.stabilize(optax.trace(0.5), **STOCHASTIC)
    stored = lambda x: tx.update(x, tx.init(x))[1].inner.trace
    shards = per_device(
        stored, jnp.full((4, 4096), 1 + 2**-8) + jnp.array([[0], [2**-20], [2**-6], [0]])
    )
    assert_same_bits(shards[0], shards[3])
    assert (shards[0] == shards[1]).mean() > 0.99  # A few ULPs apart, they are still replicas.
    assert_close((shards[0] == shards[2] - 2**-6).mean(), 0.5, atol=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("options", SOME_PROTECTED.values(), ids=SOME_PROTECTED)
def test_equal_replicas_stay_equal_in_shard_map(options):
    tx, w = ss.stabilize(optax.adam(0.01), **options), jnp.linspace(1, 2, 64).astype(bf16)

    def train(target):  # equal everywhere, but typed as varying
        def step(_, carry):
            updates, state = tx.update(carry[0] - target[0], carry[1], carry[0])
            return carry[0] + updates, state

        return ss.fori_loop(0, 10, step, (w, tx.init(w)))[0][None]

    replicas = np.asarray(per_device(train, jnp.zeros((4, 64))), np.float32)
    assert not np.ptp(replicas, axis=0).any()
    assert_close(replicas.mean(), 1.4, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("shape", "spec"),
    [
        ((1000,), ["d"]),
        ((3, 12, 20), [None, None, "d"]),
    ],
)
def test_sharded_codes_exchange_only_scalars(kind, shape, spec):
    tx = ss.stabilize(optax.trace(0.5), **EIGHT_BIT)
    x = jax.random.normal(jax.random.key(0), shape)
    step = jax.jit(lambda state, x: tx.update(x, state, x)[1])
    sharded = put(x, mesh_of(kind), *spec)
    state, compiles = run_counting(lambda state: step(state, sharded), tx.init(sharded))
    assert (compiles, set(collectives(step, state, sharded))) == (1, {("all-reduce", "s8[]")})
    assert_same_bits(state, run_counting(lambda state: step(state, x), tx.init(x))[0])


def test_widening_for_a_loop_is_not_cached_for_other_callers():
    update = jax.jit(ss.stabilize(optax.trace(0.5)).update)
    alone = lambda x: update(x, optax.TraceState(jnp.zeros(1)))[0]
    looped = lambda x: ss.fori_loop(
        0, 2, lambda _, s: update(x, s)[1], optax.TraceState(jnp.zeros(1))
    )[0]
    assert_close(per_device(looped, jnp.ones(4)), 1.5)
    with pytest.raises(ss.DriftError, match="differs between devices"):
        per_device(alone, jnp.ones(4))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_cast_like_restores_placement(kind):
    mesh = mesh_of(kind)
    like = {"w": put(jnp.ones((4, 4), bf16), mesh, "d"), "n": put(i32(0), mesh)}
    for w in np.ones((4, 4)), jnp.ones((4, 4)), put(jnp.ones((4, 4)), mesh, None, "d"), 1:
        cast = ss.cast_like({"w": w, "n": 3}, like)
        assert types(cast) == types(like)
        for name, x in cast.items():
            assert x.sharding.is_equivalent_to(like[name].sharding, x.ndim)


def test_cast_like_frees_what_the_template_leaves_uncommitted():
    like = [jnp.ones(2), jax.random.key(0)]
    cast = ss.cast_like(jax.device_put(like, jax.devices()[1]), like)
    assert_same_bits(cast, like)
    assert not any(x.committed for x in cast)


def test_explicit_sharding_is_part_of_the_type():
    mesh = mesh_of(AxisType.Explicit)
    rows, columns = put(jnp.ones((4, 4)), mesh, "d"), put(jnp.ones((4, 4)), mesh, None, "d")
    assert [d.changes for d in ss.diff(rows, columns)] == [("sharding",)]
    with using(mesh):
        transpose = lambda _, x: x.T + 1
        end = ss.fori_loop(0, 2, transpose, rows)
        assert jax.typeof(end) == jax.typeof(rows)
        assert_close(end, 3)
        with pytest.raises(ss.DriftError, match=r"float32\[4@d,4\] -> float32\[4,4@d\]"):
            ss.fori_loop(0, 2, transpose, rows, on_drift="raise")
        with pytest.raises(AssertionError, match="4@d"):
            ss.testing.assert_carry_invariant(jnp.transpose, rows)
        settled = ss.settle(lambda c: (c[0] + rows, rows), (0.0, None))
        assert [jax.typeof(x) for x in settled] == [jax.typeof(rows)] * 2
        assert_close(ss.fori_loop(0, 2, lambda _, x: x + rows, jnp.zeros((4, 4))), 2)


@pytest.mark.parametrize("start", [0, np.zeros((), np.float32)])
@pytest.mark.parametrize("loop", ["scan", "while_loop", "fori_loop", "settle"])
def test_a_constant_carry_turns_per_device(loop, start):
    def total(x):
        step = lambda c: (c[0] + 1, c[2], c[2] + x[0])  # varies one leaf after another
        init = (0, start, start)
        end = {
            "scan": lambda: ss.scan(lambda c, _: (step(c), None), init, length=3)[0],
            "while_loop": lambda: ss.while_loop(lambda c: c[0] < 3, step, init),
            "fori_loop": lambda: ss.fori_loop(0, 3, lambda _, c: step(c), init),
            "settle": lambda: jax.lax.fori_loop(0, 3, lambda _, c: step(c), ss.settle(step, init)),
        }[loop]()
        return end[1][None]

    assert_close(per_device(total, jnp.arange(4.0)), [0, 2, 4, 6])


def test_invariant_is_made_varying():
    reset = lambda x: jax.lax.fori_loop(0, 2, lambda _, c: ss.cast_like(jnp.ones(1), c), x)
    assert_close(per_device(reset, jnp.zeros(4)), 1)


@pytest.mark.parametrize(
    "attempt",
    [
        lambda x: ss.cast_like(x, np.zeros(1, np.float32)),
        lambda x: ss.stabilize_step(jnp.add)(np.zeros(1, np.float32), x),
        lambda x: ss.fori_loop(0, 1, lambda _, c: c + x, np.zeros(1, np.float32), on_drift="raise"),
        lambda x: ss.stabilize(optax.trace(0.5)).update(x, optax.TraceState(jnp.zeros(1)))[0],
    ],
)
def test_varying_is_never_cast_to_invariant(attempt):
    with pytest.raises(ss.DriftError, match=r"varying over d.*differs between devices"):
        per_device(attempt, jnp.zeros(4))


def test_optimizer_state_turns_per_device_inside_a_loop():
    tx = ss.stabilize(optax.sgd(0.5, momentum=0.5))

    def train(target):
        def step(_, carry):
            updates, state = tx.update(carry[0] - target, carry[1], carry[0])
            return carry[0] + updates, state

        w = jnp.zeros(1)
        return ss.fori_loop(0, 2, step, (w, tx.init(w)))[0]

    assert_close(per_device(train, jnp.arange(4.0)), [0, 1, 2, 3])
