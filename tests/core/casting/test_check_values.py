import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from support import (
    assert_close,
    bf16,
    collectives,
    eager_and_jit,
    f16,
    f32,
    i8,
    i32,
    mesh_of,
    per_device,
    put,
)

import stable_state as ss


def checked(x, dtype):
    return ss.cast_like({"x": x}, {"x": jax.ShapeDtypeStruct(x.shape, dtype)}, check_values=True)[
        "x"
    ]


@pytest.mark.slow
@eager_and_jit
@pytest.mark.parametrize(
    ("safe", "unsafe", "source", "target", "message"),
    [
        ([65504, np.inf, np.nan], 65520, f32, f16, "inf or NaN"),
        ([1024], 2**16, bf16, f16, "inf or NaN"),
        ([448.0], 1e4, f32, jnp.float8_e4m3fn, "inf or NaN"),
        ([6, -6], 8, f32, jnp.float4_e2m1fn, "saturated"),
        ([0.5], np.nan, f32, jnp.float4_e2m1fn, "saturated"),
        ([60_000], 70_000, i32, f16, "inf or NaN"),
        ([0, 256, -1000, -(2**31)], 1001, i32, bf16, "rounded an integer"),
        ([2**24, 2**30], -(2**24) - 1, i32, f32, "rounded an integer"),
        ([2**31], 2**32 - 1, jnp.uint32, f32, "rounded an integer"),
        ([127, -128], 128, i32, i8, "wrapped"),
        ([5], -1, i32, jnp.uint32, "wrapped"),
        ([2**31 - 1], 2**31, jnp.uint32, i32, "wrapped"),
    ],
)
def test_what_is_caught(wrap, safe, unsafe, source, target, message):
    cast = wrap(lambda x: checked(x, target))
    assert_close(np.asarray(cast(jnp.array(safe, source))).astype(np.float64), safe)
    with pytest.raises(Exception, match=rf"tree\['x'\].*{message}"):
        jax.block_until_ready(cast(jnp.array([unsafe], source)))


@pytest.mark.parametrize(("value", "dtype"), [(2**40, i32), (1e300, f32), (2**33 + 1, f32)])
@pytest.mark.filterwarnings("ignore:overflow")
def test_numpys_64_bits_are_seen(value, dtype):
    with pytest.raises(Exception, match=f"casting {np.array(value).dtype}"):
        checked(np.array([value]), dtype)


def test_a_numpy_int64_does_not_wrap_on_its_way_to_a_float():
    assert_close(checked(np.array([2**33]), f32), 2**33)


def test_the_error_names_the_leaf_at_fault_among_several():
    cast = jax.jit(lambda tree: ss.cast_like(tree, [i8(0)] * 3, check_values=True))
    with pytest.raises(Exception, match=r"tree\[1\]: casting"):
        jax.block_until_ready(cast([i32(1), i32(300), i32(1)]))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh_only_scalars_move(kind):
    cast = jax.jit(lambda w: ss.cast_like(w, w.astype(f16), check_values=True))
    w = put(jnp.ones(1024), mesh_of(kind), "d")
    moved = collectives(cast, w)
    assert moved
    assert all(kind == "all-reduce" and "[]" in result for kind, result in moved), moved
    assert cast(w).sharding.is_equivalent_to(w.sharding, 1)


def test_in_shard_map():
    cast = lambda w: ss.cast_like(w, w.astype(f16), check_values=True)
    assert_close(per_device(cast, jnp.ones(4)), 1)


def test_it_keeps_gradients_and_batches():
    tx = ss.stabilize(optax.sgd(1.0), check_values=True)
    update = lambda g: tx.update(g, tx.init(f16(1)), f16(1))[0].astype(f32)
    assert_close(jax.jit(jax.vmap(jax.grad(update)))(jnp.ones(2)), -1)
