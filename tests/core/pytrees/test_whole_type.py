"""A leaf's type is all that JAX's is."""

import collections
import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import layout
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from loop_cases import every_loop
from support import (
    SOME_PROTECTED,
    assert_close,
    assert_same_bits,
    bf16,
    eager_and_jit,
    f32,
    fixed_step,
    mesh_of,
    on_host,
    per_device,
    put,
    recent_jax,
    using,
)

import stable_state as ss

RECENT = jax.__version_info__ >= (0, 9)


def test_jaxs_type_has_no_part_that_we_do_not_know():
    """If this fails, add the new part to `LeafType`, to `diff.ASPECTS` and to the draws below."""

    def parts(value):
        names = {name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ())}
        return {name for name in names | set(getattr(value, "__dict__", ())) if name[0] != "_"}

    aval = jax.typeof(jnp.ones(2))
    known = {
        "shape",
        "dtype",
        "weak_type",
        "sharding",
        "vma",
        "manual_axis_type",
        "memory_space",
        "layout",
    }
    assert {"shape", "sharding"} <= parts(aval) <= known
    marks = {"varying", "reduced", "unreduced", "unreduced_kind"}
    assert parts(getattr(aval, "manual_axis_type", None)) <= marks
    assert parts(aval.sharding.spec) <= marks


SPECS = [P(), P("a"), P(None, "a"), P(("a", "b"))]
SPECS += [P(reduced={"a"}), P("b", reduced={"a"}), P(unreduced={"a"})] if RECENT else []


@st.composite
def leaves(draw):
    mesh = mesh_of(AxisType.Explicit, draw(st.sampled_from([(2, 2), (2, 2), (4, 1)])), ("a", "b"))
    memory = draw(st.sampled_from([None, "pinned_host"])) if RECENT else None
    return jax.ShapeDtypeStruct(
        draw(st.sampled_from([(4, 4), (4, 4), (4, 8)])),
        draw(st.sampled_from([f32, f32, jnp.int32])),
        weak_type=draw(st.sampled_from([False, False, True])),
        sharding=NamedSharding(mesh, draw(st.sampled_from(SPECS)), memory_kind=memory),
    )


@settings(max_examples=300)
@given(
    leaves(),
    leaves(),
    st.sets(st.sampled_from(["shape", "dtype", "weak_type", "sharding"]), max_size=2),
)
def test_diff_agrees_with_jax(a, other, changed):
    b = a.update(**{name: getattr(other, name) for name in changed})
    assert bool(ss.diff(a, b)) == (jax.typeof(a) != jax.typeof(b))
    for drift in ss.diff(a, b):
        assert drift.changes
        assert jax.typeof(drift.after.struct()) == jax.typeof(b)


def test_diff_agrees_with_jax_in_shard_map():
    def compare_all(x):
        values = [jnp.ones(1), x]
        if RECENT:
            values += [
                jax.lax.pcast(x, "d", to="unreduced"),
                jax.lax.pcast(jnp.ones(1), "d", to="reduced"),
            ]
        for a, b in itertools.product(values, values):
            assert bool(ss.diff(a, b)) == (jax.typeof(a) != jax.typeof(b))
        for marked in values[2:]:
            with pytest.raises(ss.DriftError, match="still to be summed"):
                ss.cast_like(marked, x)
            assert not ss.explain(lambda c: c, marked)
        return x

    per_device(compare_all, jnp.ones(4))


to_device = lambda x: jax.device_put(x, jax.memory.Space.Device)


@recent_jax
def test_memory_space():
    host = on_host(jnp.ones(4, bf16))
    assert [d.changes for d in ss.diff(host, jnp.ones(4, bf16))] == [("memory_space",)]
    with pytest.raises(AssertionError, match=r"in host memory -> bfloat16\[4\]\n.*to_device"):
        ss.testing.assert_carry_invariant(to_device, host)
    with pytest.raises(AssertionError, match="memory space"):
        ss.testing.assert_compiles_once(jax.jit(to_device), host)
    for value, like in itertools.permutations([host, jnp.ones(4)]):
        for cast in ss.cast_like, jax.jit(ss.cast_like):
            assert jax.typeof(cast(value, like)) == jax.typeof(like)
    assert not ss.diff(ss.settle(to_device, host), to_device(host))


@recent_jax
@every_loop
def test_a_carry_goes_back_to_the_host(loop):
    end = jax.jit(loop(ss, lambda c: to_device(c) * 2))(on_host(jnp.ones(4)))
    assert end.sharding.memory_kind == "pinned_host"
    assert_close(end, 8)


@recent_jax
@eager_and_jit
def test_reduced_and_unreduced_axes(wrap):
    with using(mesh_of(AxisType.Explicit)):
        plain = jax.sharding.reshard(jnp.ones((4, 4)), P())
        reduced = jax.sharding.reshard(plain, P(reduced={"d"}))
        left, right = (jax.sharding.reshard(plain, spec) for spec in (P(None, "d"), P("d")))
        pending = jnp.dot(left, right, out_sharding=P(unreduced={"d"}))
        assert [d.changes for d in ss.diff(plain, reduced)] == [("reduced",)]
        assert jax.typeof(wrap(ss.cast_like)(plain, reduced)) == jax.typeof(reduced)
        assert_close(wrap(ss.cast_like)(pending, plain), 4)
        with pytest.raises(ss.DriftError, match="unreduced over d"):
            ss.cast_like(plain, pending)


@pytest.mark.slow
@recent_jax
@pytest.mark.parametrize("options", SOME_PROTECTED.values(), ids=SOME_PROTECTED)
def test_reduced_parameters_train(options):
    with using(mesh_of(AxisType.Explicit)):
        w = jax.sharding.reshard(jnp.ones(32, bf16), P(reduced={"d"}))
        tx = ss.stabilize(optax.sgd(0.25, 0.5), **options)
        start = w, tx.init(w)
        end = jax.jit(lambda c: fixed_step(tx, c[0])(c))(start)
        assert not ss.diff(start, end)
        assert_close(end[0], 0.75)


@recent_jax
def test_layouts():
    x = jnp.ones((2, 3))
    columns = layout.Format(layout.Layout((1, 0)), x.sharding)
    like = jax.device_put(x, columns)
    for template in like, jax.ShapeDtypeStruct(x.shape, f32, sharding=columns):
        assert ss.cast_like(np.ones((2, 3), np.float16), template).format == like.format
    ss.testing.assert_compiles_once(
        jax.jit(jnp.sin, in_shardings=columns, out_shardings=columns), like
    )
    with pytest.raises(AssertionError, match=r"layout \(1, 0\) -> layout \(0, 1\)"):
        ss.testing.assert_compiles_once(jnp.sin, like)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_an_abstract_leaf_keeps_its_sharding(kind):
    rows = NamedSharding(mesh_of(kind), P("d"))
    struct = lambda dtype, sharding=rows: jax.ShapeDtypeStruct((4,), dtype, sharding=sharding)
    assert ss.cast_like(struct(f32), struct(bf16)) == struct(bf16)
    assert ss.cast_like(struct(f32, None), struct(bf16)) == struct(bf16)
    assert ss.settle(lambda c: c * f32(1), struct(bf16)) == struct(f32)


def test_a_python_integer_that_only_fits_uint32():
    assert_same_bits(ss.cast_like(2**32 - 1, jnp.uint32(0)), jnp.uint32(2**32 - 1))
    assert_same_bits(ss.cast_like(2**31, f32(0)), f32(2**31))
    with pytest.raises(OverflowError):
        ss.cast_like(2**31, jnp.int32(0))


def test_an_error_on_an_explicit_mesh_pickles():
    mesh = mesh_of(AxisType.Explicit)
    like = put(jnp.ones(4, jnp.int32), mesh, "d"), jax.random.key(0)
    with pytest.raises(ss.DriftError) as caught:
        ss.cast_like((put(jnp.ones(4), mesh, "d"), 0), like)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.drifts) == (str(caught.value), caught.value.drifts)


@pytest.mark.parametrize("module", ["loader", __name__])
def test_two_classes_of_one_name_are_told_apart(module):
    first, second = (
        collections.namedtuple("State", "w", module=m)(1.0) for m in (__name__, module)
    )
    (drift,) = ss.diff(first, second)
    assert drift.before != drift.after and f"{module}.State" in drift.after
