import collections
import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from loop_cases import with_and_without_jit
from support import (
    assert_close,
    assert_same_bits,
    bf16,
    compilations,
    eager_and_jit,
    f16,
    f32,
    i8,
    i32,
    operations,
    per_device,
)

import stable_state as ss


def as_cond(module, first, second, *operands, **options):
    return lambda flag: module.cond(flag, first, second, *operands, **options)


def as_switch(module, first, second, *operands, **options):
    return lambda flag: module.switch(
        jnp.where(flag, 0, 2), [first, second, second], *operands, **options
    )


both = pytest.mark.parametrize("branch", [as_cond, as_switch])


@both
def test_branches_that_agree_are_laxs_program(branch):
    traces = collections.Counter()

    def program(module):
        first = lambda x: traces.update([module]) or {"y": jnp.sin(x), "n": 1}
        return lambda flag, x: branch(module, first, lambda x: {"y": x * 2, "n": i32(2)}, x)(flag)

    arguments = True, jnp.ones(2)
    assert operations(program(ss), *arguments) == operations(program(jax.lax), *arguments)
    assert traces[ss] == traces[jax.lax]
    assert_same_bits(program(ss)(*arguments), program(jax.lax)(*arguments))


@both
@with_and_without_jit
@pytest.mark.parametrize(
    ("first", "second", "dtype", "shape"),
    [
        (lambda: i32(1001), lambda: bf16(0.5), f32, ()),
        (lambda: i8(-3), lambda: jnp.uint8(200), jnp.int16, ()),
        (lambda: f16(1 + 2**-10), lambda: bf16(2**20), f32, ()),
        (lambda: 0, lambda: jnp.ones(3, bf16) * 3, bf16, (3,)),
        (lambda: 1001, lambda: jnp.ones(3, bf16) * 3, f32, (3,)),
        (lambda: 1000, lambda: i8(3), jnp.int16, ()),
        (lambda: 2**31 + 1, lambda: jnp.uint32(3), jnp.uint32, ()),
        (lambda: jnp.zeros(()), lambda: jnp.arange(3.0), f32, (3,)),
        (lambda: True, lambda: 0.5, f32, ()),
        (lambda: jnp.arange(1.0), lambda: f32(2) * 2, f32, (1,)),
    ],
)
def test_each_leaf_takes_the_least_type_that_holds_both(branch, mode, first, second, dtype, shape):
    with mode():
        for flag, taken in (True, first), (False, second):
            got = branch(ss, first, second)(flag)
            assert (got.dtype, got.shape) == (dtype, shape)
            assert_close(got, np.asarray(taken(), np.float64))


@both
@eager_and_jit
def test_an_integer_that_no_float_holds_is_caught_only_if_it_is_chosen(branch, wrap):
    pick = wrap(jax.vmap(lambda flag, n: branch(ss, lambda n: n, lambda n: f32(0.5), n)(flag)))
    numbers = jnp.array([7, 2**24 + 1])
    assert_close(pick(jnp.array([True, False]), numbers), [7, 0.5])
    with pytest.raises(Exception, match="rounded an integer"):
        jax.block_until_ready(pick(jnp.array([True, True]), numbers))


@both
@with_and_without_jit
@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda x: {"obs": x[:2]}, r"float32\[2\]"),
        (lambda x: {"obs": x.mean()}, "Only a literal"),
        (lambda x: {"obs": None}, "None"),
        (lambda x: {}, "absent"),
        (lambda x: {"obs": "text"}, "'text'"),
        (lambda x: {"obs": jax.random.split(jax.random.key(0), 3)}, "key"),
    ],
)
def test_what_cannot_be_joined(branch, mode, other, message):
    def first(x):
        doubled = x * 2
        return {"obs": doubled}

    with mode(), pytest.raises(ss.DriftError, match=message) as caught:
        branch(ss, first, other, jnp.ones(3))(True)
    assert [drift.path for drift in caught.value.drifts] == ["output['obs']"]
    for line in first.__code__.co_firstlineno + 1, other.__code__.co_firstlineno:
        assert f"test_branches.py:{line} " in str(caught.value)


@both
@with_and_without_jit
def test_raise_joins_nothing(branch, mode):
    with mode():
        assert branch(ss, lambda: 1.0, lambda: f32(2), on_drift="raise")(True) == 1
        with pytest.raises(ss.DriftError, match=r"(?s)int8.*float32.*widen"):
            branch(ss, lambda: i8(1), lambda: f32(2), on_drift="raise")(True)


@both
@with_and_without_jit
def test_update_or_skip_a_whole_model(branch, mode):
    model = eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.25), {1, 2}
    double = lambda m: (jax.tree.map(lambda x: 2 * x if eqx.is_array(x) else x, m), 1)
    with mode():
        (mlp, dropout, tags), count = branch(ss, double, lambda m: (m, 0.0), model)(True)
    assert (mlp.activation, tags, count) == (model[0].activation, {1, 2}, 1)
    assert (type(dropout.p), dropout.inference) == (float, False)
    assert_close(mlp.layers[0].weight, 2 * model[0].layers[0].weight)


@both
def test_transformations(branch):
    def reset(done, x):
        return branch(ss, lambda x: 0, lambda x: x**2, x)(done)

    x = jnp.array([1.0, 3.0])
    assert_close(jax.jit(reset)(False, x), [1, 9])
    assert_close(jax.vmap(reset)(jnp.array([True, False]), x), [0, 9])
    assert_close(jax.grad(lambda x: reset(False, x).sum())(x), [2, 6])
    assert_close(per_device(lambda x: reset(x[0] > 1, x), jnp.arange(4.0)), [0, 1, 0, 0])
    total = ss.scan(lambda c, done: (reset(done, c) + 1, None), x, jnp.array([False, True, False]))
    assert_close(total[0], [2, 2])
    with jax.checking_leaks():
        jax.jit(lambda x: reset(True, x))(x)


@both
def test_integers_and_floats_in_shard_map(branch):
    pick = lambda n: branch(ss, lambda: n, lambda: 0.5)(n[0] > 1)
    assert_close(per_device(pick, jnp.arange(4)), [0.5, 0.5, 2, 3])


@both
def test_repeated_calls_neither_trace_nor_compile_nor_keep_a_branch(branch):
    traces = []
    first = lambda x: traces.append(1) or 0
    run = branch(ss, first, jnp.sin, jnp.ones(2))
    run(True)
    traces.clear()
    with compilations() as compiled:
        run(False)
    assert (traces, compiled) == ([], [])
    reference = weakref.ref(first)
    del first, run
    gc.collect()
    assert reference() is None


@both
def test_with_jit_disabled_a_branch_may_read_values(branch):
    with jax.disable_jit():
        assert branch(ss, lambda x: float(x), lambda x: 1 / 0, f32(3))(True) == 3


def test_laxs_older_keyword():
    assert ss.cond(False, lambda x: 0, jnp.negative, operand=f32(2)) == -2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ss.cond(True, 1, abs), "true_fun must be callable"),
        (lambda: ss.switch(0, [abs, None], 1), r"branches\[1\] must be callable"),
        (lambda: ss.switch(0, []), "Empty"),
        (lambda: ss.cond(True, abs, abs, 1, on_drift="cast"), "on_drift must be"),
        (lambda: ss.cond(jnp.ones(2), abs, abs, 1), "scalar"),
        (lambda: ss.cond(True, lambda x: len(5), abs, 1), "has no len"),
        (lambda: ss.cond(True, abs, abs, 1, operand=1), "not both"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


POOL = [0, -7, 300, 1001, 0.5, 70000.0, True, i8(-100), jnp.uint8(200), jnp.int16(1001), i32(70001)]
POOL += [f16(1 + 2**-10), bf16(2**30), f32(1 + 2**-20)]


def is_flag_and_integer(values):
    return {"b"} < {jnp.asarray(value).dtype.kind for value in values} <= set("biu")


@pytest.mark.slow
@settings(max_examples=100)
@given(st.lists(st.sampled_from(POOL), min_size=2, max_size=3), st.integers(-1, 3))
def test_random_branches_against_lax_and_python(values, index):
    branches = [lambda value=value: value for value in values]
    if is_flag_and_integer(values):
        with pytest.raises(ss.DriftError, match="return a boolean from each branch"):
            ss.switch(index, branches)
        return
    got = ss.switch(index, branches)
    assert float(got) == float(values[min(max(index, 0), len(values) - 1)])
    if not is_flag_and_integer(values[:2]):
        assert float(ss.cond(index > 0, *branches[:2])) == float(values[index <= 0])
    try:
        want = jax.lax.switch(index, branches)
    except TypeError:
        return
    assert_same_bits(got, want)


@pytest.mark.parametrize("depth", [3, 7])
def test_each_branch_of_a_drifting_chain_is_traced_once(depth):
    traces = []

    def chain(level, x):
        traces.append(level)
        return ss.cond(x > level, lambda x: 0, lambda x: chain(level - 1, x), x) if level else x

    assert chain(depth, f32(0.5)) == 0.5
    assert len(traces) == depth + 1


def test_an_error_deep_in_a_chain_is_raised_without_tracing_again():
    traces = []

    def chain(level):
        traces.append(level)
        return ss.cond(True, lambda: 0, lambda: chain(level - 1)) if level else len(level)

    with pytest.raises(TypeError, match="has no len"):
        chain(5)
    assert len(traces) == 6


@pytest.mark.parametrize("other", [lambda n: f32(0), lambda n: 0], ids=["agrees", "drifts"])
def test_a_nested_check_raises_only_for_the_branch_that_is_taken(other):
    inner = lambda n: ss.cond(n > 0, lambda: n, lambda: f32(0.5))
    outer = jax.vmap(lambda taken, n: ss.cond(taken, inner, other, n))
    numbers = jnp.array([3, 2**24 + 1])
    assert outer(jnp.array([True, False]), numbers).tolist() == [3, 0]
    with pytest.raises(Exception, match="rounded an integer"):
        jax.block_until_ready(outer(jnp.array([True, True]), numbers))


def test_a_negative_constant_beside_an_unsigned_value():
    choose = lambda pred, n: ss.cond(pred, lambda: -1, lambda: n)
    assert (choose(True, jnp.uint32(3)).item(), choose(False, jnp.uint32(3)).item()) == (-1, 3)
    with pytest.raises(Exception, match="wrapped an integer"):
        choose(False, jnp.uint32(2**31))


@pytest.mark.parametrize(
    "leaves", [("relu", "gelu"), (jnp.sin, jnp.cos), (lambda x: x, lambda x: -x)]
)
def test_unequal_static_leaves_are_refused_and_told_apart(leaves):
    with pytest.raises(ss.DriftError, match="same object") as caught:
        ss.cond(False, lambda: (0, leaves[0]), lambda: (f32(1), leaves[1]))
    (drift,) = caught.value.drifts
    assert drift.before != drift.after


def test_unequal_equinox_settings_come_from_the_branch_that_is_taken():
    branches = [lambda p=p: eqx.nn.Dropout(p) for p in (0.25, 0.5)]
    assert [float(ss.switch(i, branches).p) for i in (0, 1)] == [0.25, 0.5]


def test_varying_axes_are_joined():
    same = jnp.ones(1)
    choose = lambda x: ss.cond(False, lambda: jnp.sin(same), lambda: (x + 1).astype(bf16))
    assert per_device(choose, jnp.arange(4.0)).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["direct", "behind a jit"])
def test_every_nested_check_counts(wrap):
    inner = wrap(lambda n: ss.cond(n > 0, lambda: n, lambda: f32(0.5)))
    outer = lambda n: ss.cond(True, lambda n: inner(n) + inner(n // 2), lambda n: 0, n)
    assert outer(jnp.int32(4)) == 6
    with pytest.raises(Exception, match="rounded an integer"):
        jax.block_until_ready(outer(jnp.int32(2**24 + 1)))
