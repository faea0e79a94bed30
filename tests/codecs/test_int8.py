import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import INT8, assert_close, assert_same_bits, f32, nbytes, through

import stable_state as ss

# Its state is the last gradient, or stays as it is.
remember = ss.stabilize(
    optax.GradientTransformationExtraArgs(
        lambda w: jax.tree.map(jnp.zeros_like, w),
        lambda g, s, p=None, keep=False: (g, s if keep else g),
    ),
    **INT8,
)


def stored(values):
    return remember.update(values, remember.init(values))[1]


def rounded(values):
    return np.asarray(ss.plain_state(stored(jnp.asarray(values, f32))))


@pytest.mark.parametrize("top", [1.0, -1.0])
@pytest.mark.parametrize("size", [0.3, 1e-2, 1e-4, 1e-5])
def test_unbiased_beside_a_larger_neighbour(top, size):
    values = np.where(np.arange(1 << 17) % 32 == 0, top, size)
    assert_close(rounded(values)[values == size].mean(), size, rtol=0.002)


@settings(max_examples=30)
@given(st.integers(0, 999), st.sampled_from([1, 8, 40]), st.integers(-120, 120), st.booleans())
def test_a_decoded_value_is_encoded_again_exactly(seed, octaves, exponent, signed):
    rng = np.random.default_rng(seed)
    values = 2.0 ** np.clip(exponent - octaves * rng.random(512), -125, 126)
    values *= rng.choice([0, 1, 1, 1, 1, -1 if signed else 1], 512)
    state = stored(jnp.asarray(values, f32))
    again = remember.update(jnp.zeros(512), state, keep=True)[1]
    assert_same_bits(ss.plain_state(again), ss.plain_state(state))
    blocks = abs(values).reshape(-1, 32)
    near_the_top = (blocks > blocks.max(1, keepdims=True) * 2**-13).ravel()
    assert_close(np.asarray(ss.plain_state(state))[near_the_top], values[near_the_top], rtol=1 / 8)


@pytest.mark.parametrize("neighbour", [0.5, -0.5])
def test_nan_infinity_and_zero_pass_and_spare_their_block(neighbour):
    values = np.full(256, neighbour)
    values[:4] = np.nan, np.inf, 0, np.inf * np.sign(neighbour)
    assert_close(rounded(values), values)
    assert np.isfinite(rounded(np.full(256, np.finfo(np.float32).max * np.sign(neighbour)))).all()


def test_without_a_negative_value_nothing_rounds_to_zero():
    assert (rounded(np.where(np.arange(256) % 32 == 0, 1e10, 1e-30)) > 0).all()


@pytest.mark.thorough
@pytest.mark.parametrize(
    "shape",
    [
        (4096,),
        (1009,),
        (1000,),
        (64, 64),
        (127, 129),
        (100, 10),
        (2048, 3),
        (3, 3, 16, 20),
        (5, 7, 31),
    ],
)
def test_any_shape_takes_little_more_than_a_byte(shape):
    values = 1 + np.random.default_rng(0).random(shape)
    assert_close(rounded(values), values, rtol=1 / 16)
    assert nbytes(stored(jnp.asarray(values)).inner) < 1.09 * values.size


@pytest.mark.parametrize("shape", [(), (1,), (0, 4), (2, 1)])
def test_tiny_shapes(shape):
    assert_close(rounded(np.full(shape, 1.5)), np.full(shape, 1.5))


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_the_second_moment_follows_a_fall_beside_steady_neighbours(size):
    steps, w = jnp.arange(6000)[:, None], jnp.ones(1024)
    fall = jnp.where((steps >= 1000) & (jnp.arange(1024) % 2 == 1), 0.1, 1.0)
    grads = size * fall * jax.random.normal(jax.random.key(0), fall.shape)
    want = through(optax.scale_by_adam(), w, grads)[0].nu
    ratio = np.asarray(
        ss.plain_state(through(ss.stabilize(optax.scale_by_adam(), **INT8), w, grads)[0]).nu / want
    )
    assert_close([ratio[::2].mean(), ratio[1::2].mean()], 1, rtol=0.03)
    assert ratio.std() < 0.25


@pytest.mark.parametrize("small", [1e-2, 1e-3, 1e-4])
def test_rare_small_gradients_take_steps_of_the_right_size(small):
    sizes = jnp.where(jnp.arange(4096) % 32 == 0, 1.0, small)
    grads = sizes * (jnp.arange(300)[:, None] % 50 == 0)
    want = through(optax.scale_by_adam(), sizes, grads)[1][:, 1]
    got = through(ss.stabilize(optax.scale_by_adam(), **INT8), sizes, grads)[1]
    assert abs(got).max() < 2
    assert_close(got[:, sizes < 1].sum(0).mean(), want.sum(), rtol=0.1)


def test_under_vmap():
    values = jax.random.normal(jax.random.key(0), (3, 100, 10))
    assert_same_bits(ss.plain_state(jax.vmap(stored)(values))[1], ss.plain_state(stored(values[1])))


def test_a_derivative_through_it_warns():
    with pytest.warns(ss.PrecisionWarning, match="no gradient passes"):
        jax.grad(lambda x: ss.plain_state(stored(x)).sum())(jnp.ones(4))


def test_the_saved_format():
    """Checkpoints hold these paths, types and bits."""
    tx = ss.stabilize(optax.trace(0.9), weights="compensated", key=0, **INT8)
    w = jnp.ones(64, jnp.bfloat16)
    state = tx.update((jnp.arange(64.0) - 3.3) / 1024, tx.init(w), w)[1]
    items = {jax.tree_util.keystr(keys): x for keys, x in jax.tree.leaves_with_path(state)}
    assert {path: (x.dtype.name, x[:6].tolist()) for path, x in items.items()} == {
        ".inner.trace['block_scales']": ("int16", [477, 482, 486, 488, 490, 490]),
        ".inner.trace['int8_codes']": ("int8", [-5, -10, -17, -34, 104, 115]),
        ".noise": ("uint32", [4070199207, 4202968722, 1]),
        ".residuals": ("int8", [44, 108, -42, -10, 22, 54]),
    }


def test_init_rounds_to_the_nearest_code():
    values = np.linspace(0.5, 1, 4096, dtype=np.float32)
    start = optax.GradientTransformation(
        lambda w: optax.TraceState(values), optax.identity().update
    )
    state = ss.stabilize(start, store={"trace": jnp.int8}).init(jnp.ones(4096))
    errors = np.asarray(ss.plain_state(state).trace) - values
    assert abs(errors.mean()) < 0.2 * abs(errors).max()
