"""No loop changes a value in silence."""

import jax
import jax.numpy as jnp
import pytest
from loop_cases import as_steps, every_carrier, every_loop, with_and_without_jit
from support import (
    assert_close,
    assert_same_bits,
    bf16,
    compilations,
    f16,
    f32,
    f64,
    i8,
    i32,
    per_device,
    recorded_warnings,
)

import stable_state as ss


@every_carrier
@with_and_without_jit
@pytest.mark.parametrize(("narrow", "wide"), [(i8, i32), (f32, f64), (bf16, f16), (bf16, i32)])
def test_a_cast_that_was_asked_for_is_quiet(loop, mode, narrow, wide, x64):
    run = loop(ss, lambda c: {"x": (c["x"] + 1).astype(wide)}, on_drift="cast")
    with mode(), recorded_warnings() as caught:
        assert_same_bits(run({"x": narrow(0)}), {"x": narrow(3)})
    assert not caught


@with_and_without_jit
@pytest.mark.parametrize(("narrow", "wide"), [(bf16, f32), (f16, f32), (bf16, f16), (bf16, i32)])
def test_a_step_refuses_to_round_to_half_precision(mode, narrow, wide):
    def step(carry):
        return {"x": (carry["x"] + 1).astype(wide)}

    with mode(), pytest.raises(ss.DriftError) as caught:
        ss.stabilize_step(step)({"x": narrow(0)})
    line = f"test_losses.py:{step.__code__.co_firstlineno + 1}"
    for part in "['x']", line, "in the wider dtype", 'on_drift="cast"':
        assert part in str(caught.value)


def test_a_step_casts_float64_back_and_checks_an_integer_that_becomes_a_float(x64):
    assert_same_bits(ss.stabilize_step(lambda c: c + f64(1))(f32(0)), f32(1))
    step = jax.jit(ss.stabilize_step(lambda _, n: n))
    assert step(f32(0), i32(2**24)) == 2**24
    with pytest.raises(Exception, match="rounded an integer"):
        jax.block_until_ready(step(f32(0), i32(2**24 + 1)))


def test_an_index_stored_in_bfloat16():
    assert ss.fori_loop(0, 1002, lambda i, _: i, bf16(0)) == 1001
    assert ss.fori_loop(0, 1002, lambda i, _: i, bf16(0), on_drift="cast") == 1000


@every_carrier
@with_and_without_jit
@pytest.mark.parametrize(
    ("start", "new"),
    [
        (lambda: i32(0), lambda c: c.astype(i8)),
        (lambda: f32(0), lambda c: c.astype(bf16)),
        (lambda: bf16(0), lambda c: c > 0),
        (lambda: i8(0), lambda c: 5),
        (lambda: jnp.ones(3, bf16), lambda c: 0.5),
        (lambda: jnp.ones(3), lambda c: jnp.zeros(())),
        (lambda: jnp.ones(3, i8), lambda c: jnp.full(3, 7)),
        (lambda: jnp.ones((1, 3)), lambda c: c[0]),
    ],
)
def test_harmless_repairs_are_quiet(loop, mode, start, new):
    with mode(), recorded_warnings() as caught:
        assert not ss.diff(start(), loop(ss, new)(start()))
    assert not caught


@every_loop
@pytest.mark.parametrize(("dtype", "literal"), [(bf16, 1001), (f16, 1e6), (f16, 1e-9)])
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_literal_that_does_not_fit(loop, dtype, literal):
    assert_close(loop(ss, lambda _: literal)(dtype(0)), literal, rtol=1e-7)
    with pytest.raises(ss.DriftError, match="in the wider dtype"):
        as_steps(ss, lambda _: literal)(dtype(0))


@every_carrier
@with_and_without_jit
def test_a_stray_mean_is_an_error_and_under_cast_a_warning(loop, mode):
    step = lambda c: {"r": c["r"].mean()}
    message = r"(?s)\['r'\].*\.mean\(\).*stray reduction"
    with mode(), pytest.raises(ss.DriftError, match=message):
        loop(ss, step)({"r": jnp.arange(3.0)})
    with mode(), pytest.warns(ss.DriftWarning, match=message) as caught:
        end = loop(ss, step, on_drift="cast")({"r": jnp.arange(3.0)})
    assert [len(warning.message.drifts) for warning in caught] == [1]
    assert_close(end["r"], [1, 1, 1])


@every_loop
@pytest.mark.parametrize(
    "start", [lambda: f32(0), lambda: jnp.zeros((3, 1)), lambda: jnp.full((3, 1), 0.0)]
)
def test_only_a_python_scalar_may_take_a_shape(loop, start):
    with pytest.raises(ss.DriftError, match=r"(?s)\['total'\].*final shape.*explain"):
        loop(ss, lambda c: {"total": c["total"] + jnp.ones(3)})({"total": start()})


@every_loop
def test_a_python_scalar_may_take_its_shape_in_two_rounds(loop):
    step = lambda c: (c[0] + c[1] + jnp.ones((1, 3)), c[1] + jnp.ones((2, 3)))
    assert_close(loop(ss, step)((0, 0))[0], jnp.full((2, 3), 6))


@pytest.mark.parametrize("on_drift", ["widen", "cast"])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize(("start", "dtype"), [(1000, i8), (1e5, f16)])
def test_a_later_round_of_promotion_does_not_narrow_a_python_start(on_drift, wrap, start, dtype):
    def delayed(start):
        body = lambda c, x: ((x, c[0]), c[1])
        return ss.scan(body, (0 * start, start), jnp.ones(2, dtype), on_drift=on_drift)[1]

    assert wrap(delayed)(start)[0] == start


@every_carrier
def test_no_integer_wraps_unless_the_check_is_off(loop):
    run = lambda n, **options: loop(ss, lambda c: c + i32(n), on_drift="cast", **options)(i8(0))
    assert_same_bits(run(40), i8(120))
    assert run(50, check_values=False) == -106
    with pytest.raises(Exception, match=r"carry.*wrapped"):
        jax.block_until_ready(run(50))


@every_carrier
@with_and_without_jit
def test_warn_reports_even_a_harmless_repair(loop, mode):
    with mode(), recorded_warnings() as caught:
        assert_same_bits(loop(ss, lambda c: (c + 1).astype(i8), on_drift="warn")(i32(0)), i32(3))
    (warning,) = caught
    assert warning.category is ss.DriftWarning
    assert "astype(i8)" in str(warning.message)


@every_loop
@with_and_without_jit
@pytest.mark.parametrize(("start", "term"), [(bf16(256), f32(1)), (i8(0), i32(100)), (0, f16(1))])
def test_warn_gives_the_defaults_result(loop, mode, start, term):
    with mode(), recorded_warnings() as caught:
        got = loop(ss, lambda c: c + term, on_drift="warn")(start)
    assert_same_bits(got, loop(ss, lambda c: c + term)(start))
    # `lax` promotes a Python scalar too, so that is no drift.
    assert [warning.category for warning in caught] == [ss.DriftWarning] * (type(start) is not int)


def test_warn_refuses_what_the_default_refuses():
    with pytest.raises(ss.DriftError, match="half precision"):
        ss.stabilize_step(lambda c: c + f32(1), on_drift="warn")(bf16(256))
    with pytest.raises(ss.DriftError, match="stray reduction"):
        ss.fori_loop(0, 2, lambda _, c: c.mean(), jnp.ones(2), on_drift="warn")


def test_warn_in_a_branch():
    with pytest.warns(ss.DriftWarning, match=r"(?s)int8\[\].*float32\[\]"):
        assert_same_bits(ss.cond(True, lambda: i8(2), lambda: f32(1), on_drift="warn"), f32(2))


@every_carrier
@with_and_without_jit
@pytest.mark.parametrize(
    ("start", "step"),
    [(False, lambda c: c + i8(1)), (jnp.bool_(0), lambda c: c | 1), (0, lambda c: c + f32(1) > 0)],
)
def test_a_boolean_never_becomes_an_integer(loop, mode, start, step):
    with mode(), pytest.raises(ss.DriftError, match="boolean"):
        loop(ss, step)(start)


def test_nor_does_it_in_a_branch_or_in_settle():
    with pytest.raises(ss.DriftError, match="boolean"):
        ss.cond(True, lambda x: x > 0, lambda x: 0, 1.0)
    with pytest.raises(ss.DriftError, match="boolean"):
        ss.settle(lambda done: done + i32(1), False)


def test_warn_on_a_lossy_repair_is_one_warning_of_both_kinds():
    with recorded_warnings() as caught:
        as_steps(ss, lambda c: c + i32(1), on_drift="warn")(i8(0))
    (warning,) = caught
    assert isinstance(warning.message, ss.DriftWarning)
    assert isinstance(warning.message, ss.PrecisionWarning)


@every_loop
@with_and_without_jit
@pytest.mark.parametrize(
    ("init", "step", "want"),
    [
        (lambda: i8(0), lambda c: c + i32(100), lambda: i32(300)),
        (lambda: bf16(256), lambda c: c + f32(1), lambda: f32(259)),
        (lambda: i32(1001), lambda c: c + bf16(0.5), lambda: f32(1002.5)),
        (lambda: 1001, lambda c: c + bf16(1), lambda: bf16(1004)),
        (lambda: 1001, lambda c: jnp.maximum(c, bf16(1)), lambda: f32(1001)),
        (lambda: 0, lambda c: c + bf16(1), lambda: bf16(3)),
        (lambda: i8(-1), lambda c: jnp.uint8(200), lambda: jnp.int16(200)),
        (lambda: i8(1), lambda c: 0, lambda: i8(0)),
        (lambda: i8(1), lambda c: 1000, lambda: jnp.int16(1000)),
        (lambda: f32(1), lambda c: c.astype(bf16), lambda: f32(1)),
        (lambda: False, lambda c: c + f16(1), lambda: f16(3)),
        (lambda: 1, lambda c: c + jnp.ones(2), lambda: jnp.full(2, 4, f32)),
        (lambda: (0, f16(0)), lambda c: (c[0] + f16(1), c[0]), lambda: (f16(3), f16(2))),
        (lambda: (i8(0), i8(0)), lambda c: (c[1], c[1] + i32(100)), lambda: (i32(200), i32(300))),
    ],
)
def test_widen_takes_the_least_type_that_loses_nothing(loop, mode, init, step, want):
    with mode():
        assert_same_bits(loop(ss, step)(init()), want())


@every_loop
def test_widen_checks_a_start_that_no_float_holds(loop):
    run = loop(ss, lambda c: c + f32(0))
    for each in run, jax.jit(run):
        assert each(i32(2**24)) == 2**24
        with pytest.raises(Exception, match="rounded an integer"):
            jax.block_until_ready(each(i32(2**24 + 1)))


@every_loop
def test_widen_refuses_growth(loop):
    with pytest.raises(ss.DriftError, match="shape"):
        loop(ss, lambda c: jnp.concatenate([c, c]))(jnp.ones(1))


@every_loop
def test_widen_is_cached(loop):
    traces = []
    run = loop(ss, lambda c: traces.append(1) or c + f32(1))
    run(bf16(0))
    traces.clear()
    with compilations() as compiled:
        run(bf16(0))
    assert (traces, compiled) == ([], [])


@every_loop
def test_widen_in_shard_map(loop):
    run = lambda x: loop(ss, lambda c: c + x)(jnp.ones(1, i32))
    assert_close(per_device(run, jnp.arange(4.0) / 2), [1, 2.5, 4, 5.5])
