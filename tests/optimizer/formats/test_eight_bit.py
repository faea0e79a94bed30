"""The "8bit" format, through the public functions."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, PartitionSpec
from support import (
    EIGHT_BIT,
    assert_close,
    assert_same_bits,
    bf16,
    collectives,
    f32,
    fixed_step,
    iterate,
    mean,
    mesh_of,
    nbytes,
    put,
    through,
    using,
)

import stable_state as ss
from stable_state._optimizer.formats import largest

remember = optax.GradientTransformation(
    lambda w: optax.TraceState(jax.tree.map(jnp.zeros_like, w)),
    lambda g, s, p=None: (s.trace, optax.TraceState(g)),
)
REMEMBER = ss.stabilize(remember, **EIGHT_BIT, key=0)


@jax.jit
def stored(*steps):
    """The state after storing each of these arrays in turn."""
    return through(REMEMBER, steps[0], jnp.stack(steps))[0]


def rounded(values):
    values = jnp.asarray(values, f32)
    return np.asarray(ss.plain_state(stored(values, values)).trace)


def normal(seed, *shape):
    return jax.random.normal(jax.random.key(seed), shape)


def adam_updates(grads, **options):
    tx = ss.stabilize(optax.adam(1.0, eps=1e-25), **options)
    return jax.jit(lambda grads: through(tx, grads[0], grads)[1])(grads)


def test_state_has_the_bare_tree_at_one_byte_per_element():
    params = {
        "a": jnp.ones((7, 1009), bf16),
        "b": jnp.ones((3, 3, 5, 48), bf16),
        "c": jnp.ones((0, 2)),
    }
    bare = optax.adamw(1e-3)
    state = ss.stabilize(bare, weights="stochastic", **EIGHT_BIT).init(params)
    assert jax.tree.map(jnp.shape, state.inner) == jax.tree.map(jnp.shape, bare.init(params))
    assert nbytes(state) < 1.01 * nbytes(params)


def test_the_worked_example_of_the_format():
    values = jnp.full(1 << 14, -0.6).at[0].set(0.75)
    codes = np.asarray(
        ss.convert_state(optax.TraceState(values), REMEMBER.init(values)).inner.trace[1:]
    )
    assert set(codes.tolist()) == {-104, -105}
    assert_close((codes == -105).mean(), 0.6, atol=0.02)


def test_the_saved_format():
    """Checkpoints hold these paths, types and bits."""
    tx, g = (
        ss.stabilize(optax.scale_by_adam(), **EIGHT_BIT, key=0),
        jnp.array([0, 1e-6, -0.01, 0.3, -2, 7]),
    )
    state = through(tx, g, jnp.stack([g, g]))[0]
    items = {jax.tree_util.keystr(keys): x for keys, x in jax.tree.leaves_with_path(state)}
    assert {path: (x.dtype.name, x.tolist()) for path, x in items.items()} == {
        ".inner.count": ("int32", 2),
        ".inner.mu": ("int8", [0, 14, -51, 77, -100, 112]),
        ".inner.nu": ("uint8", [0, 25, 110, 153, 195, 220]),
        ".noise": ("uint32", [4070199207, 4202968722, 2]),
        ".exponents": ("uint32", [1073774975, 1040219515, 3153159423]),
    }


@pytest.mark.parametrize("size", [0.9, -0.3, 1e-2, -1e-5, 1e-8])
def test_rounding_is_unbiased_in_every_zone(size):
    assert_close(rounded(jnp.full(1 << 16, size).at[0].set(1))[1:].mean(), size, rtol=0.004)


@settings(max_examples=25)
@given(st.integers(0, 999), st.sampled_from([1, 8, 25]), st.integers(-40, 60))
def test_a_decoded_value_is_stored_again_exactly(seed, octaves, exponent):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=64) * 2.0 ** (exponent - rng.uniform(0, octaves, 64))
    state, decoded = stored(*[jnp.asarray(values, f32)] * 2), []
    for _ in range(4):
        decoded.append(ss.plain_state(state).trace)
        state = jax.jit(REMEMBER.update)(decoded[-1], state, decoded[-1])[1]
    assert np.all(np.sign(decoded[0]) == np.sign(values))
    assert_same_bits(decoded[3], decoded[1])  # The first store may have moved the exponent.


def test_special_values_stay_and_do_not_move_the_others():
    got = rounded([np.nan, np.inf, -np.inf, 0, 0.5, -0.375, 1e-30])
    np.testing.assert_array_equal(got[:6], [np.nan, np.inf, -np.inf, 0, 0.5, -0.375])
    assert got[6] == 0


def test_a_numerator_is_rounded_to_zero_without_bias_and_a_divisor_never():
    values = jnp.full(1 << 16, 2e-11).at[0].set(0.9)
    got = rounded(values)[1:]
    assert set(got.tolist()) == {0, 2**-32}
    assert_close(got.mean(), 2e-11, rtol=0.03)
    tx = ss.stabilize(optax.scale_by_rss(), **EIGHT_BIT)
    state = ss.convert_state(optax.ScaleByRssState(values**3), tx.init(values))
    assert ss.plain_state(state).sum_of_squares.min() > 0


@pytest.mark.parametrize("bare", [optax.trace(0.9), optax.scale_by_rms()])
def test_a_subnormal_number_is_stored_as_zero(bare):
    """A GPU computes such numbers, which a CPU flushes."""
    values = np.array([1e-39, -1e-42, 1e-37], np.float32)
    like = ss.stabilize(bare, **EIGHT_BIT).init(values)
    (codes,) = ss.convert_state(type(like.inner)(values), like).inner
    assert (codes != 0).tolist() == [False, False, True]


def test_a_negative_value_in_a_field_of_squares_becomes_nan():
    tx = ss.stabilize(optax.scale_by_rss(), **EIGHT_BIT)
    state = ss.convert_state(optax.ScaleByRssState(jnp.array([-1.0, 1.0])), tx.init(jnp.ones(2)))
    np.testing.assert_array_equal(ss.plain_state(state).sum_of_squares, [np.nan, 1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scale", "most"),
    [(1e-13, 0.17), (1.0, 0.17), (1e10, 0.17), (np.where(np.arange(256) % 16, 1e-3, 1e2), 0.42)],
    ids=["tiny", "plain", "huge", "outliers"],
)
def test_adams_updates_follow_float32s(scale, most):
    grads = scale * (0.1 * normal(0, 16, 256) + normal(1, 600, 16, 256))
    got, want = adam_updates(grads, **EIGHT_BIT), adam_updates(grads)
    assert jnp.linalg.norm(got[-1] - want[-1]) / jnp.linalg.norm(want[-1]) < most
    assert_close(abs(got[:20]).mean(), abs(want[:20]).mean(), rtol=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("spike", [1e7, np.inf, np.nan])
@pytest.mark.parametrize("step", [0, 50])
def test_one_spike_does_not_stop_the_other_elements(spike, step):
    grads = jnp.ones((400, 256)).at[step, 0].set(spike)
    assert_close(mean(adam_updates(grads, **EIGHT_BIT)[:, 1:]), -1, atol=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("idle_steps", [30, 300, 3000])
def test_an_idle_leaf_takes_its_next_gradient_whole(idle_steps):
    tx = ss.stabilize(optax.trace(0.9), **EIGHT_BIT)
    grads = jnp.zeros((idle_steps + 12, 1024)).at[:10].set(0.3).at[-2].set(0.3)
    got, want = (through(t, grads[0], grads)[1][-1] for t in (tx, optax.trace(0.9)))
    assert_close(mean(got), mean(want), rtol=0.06)


def test_the_grid_follows_gradients_that_shrink():
    grads = normal(0, 1500, 512) * jnp.logspace(0, -12, 1500)[:, None]
    got, want = (
        through(t, grads[0], grads)[1][-1]
        for t in (ss.stabilize(optax.trace(0.9), **EIGHT_BIT), optax.trace(0.9))
    )
    assert jnp.linalg.norm(got - want) / jnp.linalg.norm(want) < 0.2


@pytest.mark.slow
def test_skipped_steps_change_no_weight_and_round_the_state_at_most_once():
    tx = ss.stabilize(
        optax.apply_if_finite(optax.adam(0.01), 99), weights="stochastic", **EIGHT_BIT
    )
    w = normal(0, 512).astype(bf16)
    skip = jax.jit(fixed_step(tx, jnp.full(512, np.nan)))
    trained = iterate(fixed_step(tx, normal(1, 512)), (w, tx.init(w)), 3)
    once, often = skip(trained), iterate(skip, trained, 20)
    assert_same_bits(often[0], trained[0])
    assert_same_bits(*(ss.plain_state(state).inner_state for _, state in (once, often)))


@pytest.mark.slow
def test_rows_can_be_reset_cut_and_padded():
    tx, w = ss.stabilize(optax.trace(0.9), **EIGHT_BIT), normal(0, 8, 4)
    state = through(tx, w, jnp.stack([w] * 3))[0]
    edit = lambda x: jnp.pad(x.at[0].set(0)[:6], ((0, 4), (0, 0)))
    edited = optax.tree_utils.tree_map_params(tx, edit, state)
    want = edit(ss.plain_state(state).trace)
    assert_close(tx.update(0 * want, edited, want)[0], 0.9 * want, rtol=1e-6)


def test_arithmetic_on_the_codes_is_refused():
    tx, w = ss.stabilize(optax.trace(0.9), **EIGHT_BIT), {"w": jnp.ones(64)}
    halved = optax.tree_utils.tree_map_params(tx, lambda x: x * 0.5, tx.init(w))
    with pytest.raises(ss.DriftError, match=r"trace\['w'\].*plain_state"):
        tx.update(w, halved, w)


def test_an_optimizers_own_bytes_are_not_taken_for_codes():
    def update(grads, state, params=None):
        return grads, {"a": state["a"] + 1, "m": grads, "z": state["z"] + 2}

    init = lambda w: {
        "a": jnp.zeros_like(w, jnp.int8),
        "m": jnp.zeros_like(w),
        "z": jnp.zeros_like(w, jnp.uint8),
    }
    tx = ss.stabilize(optax.GradientTransformation(init, update), store={"m": "8bit"})
    w = jnp.full(4, 0.5)
    state = through(tx, w, jnp.stack([w] * 3))[0]
    assert state.inner["m"].dtype == jnp.int8
    assert jax.tree.map(mean, ss.plain_state(state)) == {"a": 3, "m": 0.5, "z": 6}


def test_each_member_of_an_ensemble_has_its_own_scale():
    values = jnp.array([1e-9, 1, 1e9])[:, None] * jnp.linspace(0.5, 1, 64)
    state = jax.vmap(stored)(values, values)
    assert_close(ss.plain_state(state).trace, values, rtol=0.13)
    converted = ss.convert_state(optax.TraceState(values[::-1]), state)
    assert_close(ss.plain_state(converted).trace, values[::-1], rtol=0.13)


@pytest.mark.slow
@pytest.mark.parametrize("check_vma", [True, False])
def test_shards_of_different_scale_decode_as_one_array(check_vma):
    values = jnp.array([1e-3, 1e-2, 1, 10])[:, None] * jnp.linspace(1, 1.5, 2048)
    tx = ss.stabilize(remember, **EIGHT_BIT, shard_axes=None if check_vma else "d")
    state = tx.init(values)
    specs = jax.tree.map(lambda x: PartitionSpec("d") if x.ndim == 2 else PartitionSpec(), state)
    step = jax.shard_map(
        lambda g, s: iterate(lambda s: tx.update(g, s, g)[1], s, 3),
        mesh=mesh_of(),
        in_specs=(PartitionSpec("d"), specs),
        out_specs=specs,
        check_vma=check_vma,
    )
    decoded = ss.plain_state(jax.device_get(jax.jit(step)(values, state))).trace
    assert_close(decoded.mean(1), values.mean(1), rtol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharding_changes_no_bit_and_moves_no_array(kind):
    tx, mesh = ss.stabilize(optax.trace(0.5), **EIGHT_BIT), mesh_of(kind)
    grads = [normal(0, 256, 256), normal(1, 512, 256)]
    want, update = tx.update(grads, tx.init(grads), grads), jax.jit(tx.update)
    sharded = [put(g, mesh, "d") for g in grads]
    with using(mesh):
        state = tx.init(sharded)
        assert_same_bits(jax.device_get(update(sharded, state, sharded)), want)
        moved = collectives(update, sharded, state, sharded)
        assert not [result for _, result in moved if "256" in result]


@pytest.mark.parametrize("source", [{}, {"state_dtype": bf16, "rounding": "stochastic"}])
def test_conversion_from_other_settings(source):
    bare, grads = optax.scale_by_adam(), 1e-4 * (3 + normal(0, 3, 4096) / 2)
    old = through(ss.stabilize(bare, **source), grads[0], grads)[0]
    new = ss.convert_state(old, ss.stabilize(bare, **EIGHT_BIT).init(grads[0]))
    for got, want in zip(ss.plain_state(new), ss.plain_state(old), strict=True):
        assert_close(got, want, rtol=0.25)
        assert_close(mean(got), mean(want), rtol=0.005)


def test_nearest_rounding_is_refused():
    with pytest.raises(ValueError, match="would stall"):
        ss.stabilize(optax.adam(0.1), rounding="nearest", **EIGHT_BIT)


def test_complex_state_says_that_it_stays_wide():
    with pytest.warns(ss.PrecisionWarning, match="trace will stay at full width"):
        ss.stabilize(optax.trace(0.9), **EIGHT_BIT).init(jnp.ones(64, jnp.complex64))


def test_a_leaf_that_has_decayed_away_starts_again_at_any_scale():
    tx, steps = ss.stabilize(optax.trace(0.9), **EIGHT_BIT), jnp.arange(500)[:, None]

    def stored_on_return(returning_step):
        grads = jnp.where(steps < 5, 4e-12, steps == returning_step) * jnp.ones(512)
        return through(tx, grads[0], grads)[1][returning_step + 1].mean()

    assert_close(jax.vmap(stored_on_return)(jnp.arange(400, 499, 20)), 0.9, rtol=0.02)


def test_the_exponent_follows_negative_values():
    values = -jnp.linspace(2e-8, 4e-8, 64)
    assert_close(rounded(values), values, rtol=0.13)


def test_a_leaf_recovers_from_being_all_nan():
    values = jnp.linspace(2e-8, 4e-8, 64)
    assert_close(ss.plain_state(stored(values * np.nan, values, values)).trace, values, rtol=0.13)


def test_conversion_ignores_special_values_when_it_chooses_the_exponent():
    values = jnp.array([np.nan, np.inf, 0.375])
    state = ss.convert_state(optax.TraceState(values), REMEMBER.init(values))
    np.testing.assert_array_equal(ss.plain_state(state).trace, values)


def test_init_rounds_to_the_nearest_code():
    state = ss.stabilize(optax.scale_by_rss(0.62), **EIGHT_BIT).init(jnp.ones(8))
    assert_close(ss.plain_state(state).sum_of_squares, 0.625)


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.uint8])
@pytest.mark.parametrize("shape", [(3,), (3, 0), (3, 5, 7)])
def test_every_platform_finds_the_same_largest_code(dtype, shape):
    """Eagerly, the primitive computes as it does on a GPU."""
    codes = np.random.default_rng(0).integers(-127, 128, shape).astype(dtype)
    want = abs(codes.astype(int)).reshape(3, -1).max(1, initial=0)
    assert largest.largest_code(codes, 1).tolist() == want.tolist()
    assert jax.vmap(lambda x: largest.largest_code(x, 0))(codes).tolist() == want.tolist()
    with jax.disable_jit():
        assert largest.largest_code(jnp.asarray(codes), 1).tolist() == want.tolist()


def test_strict_promotion_changes_nothing():
    tx, w = ss.stabilize(optax.sgd(0.1, 0.9), state_dtype="8bit"), jnp.linspace(1, 2, 16)
    with jax.numpy_dtype_promotion("strict"):
        strict = tx.update(w, tx.init(w), w)
    assert_same_bits(strict, tx.update(w, tx.init(w), w))
