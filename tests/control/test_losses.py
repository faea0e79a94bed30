"""No loop changes a value in silence."""

import jax
import jax.numpy as jnp
import pytest
from loops import every_carrier, every_loop, with_and_without_jit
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
@pytest.mark.parametrize(
    ("narrow", "wide"),
    [(i8, i32), (jnp.uint8, i8), (f32, f64), (bf16, f16), (bf16, i32), (f32, i32)],
)
def test_a_cast_that_can_change_a_value_warns_once(loop, mode, narrow, wide, x64):
    def step(carry):
        return {"x": (carry["x"] + 1).astype(wide)}

    with mode(), recorded_warnings() as caught:
        assert_same_bits(loop(ss, step)({"x": narrow(0)}), {"x": narrow(3)})
    (warning,) = caught
    assert warning.category is ss.PrecisionWarning
    for part in "['x']", f"test_losses.py:{step.__code__.co_firstlineno + 1}", "settle":
        assert part in str(warning.message)


def test_an_index_stored_in_bfloat16():
    with pytest.warns(ss.PrecisionWarning, match=r'(?s)lambda i, _: i.*on_drift="widen"'):
        assert ss.fori_loop(0, 1002, lambda i, _: i, bf16(0)) == 1000
    assert ss.fori_loop(0, 1002, lambda i, _: i, bf16(0), on_drift="widen") == 1001


@every_carrier
@with_and_without_jit
@pytest.mark.parametrize(
    ("start", "new"),
    [
        (lambda: i32(0), lambda c: c.astype(i8)),
        (lambda: f32(0), lambda c: c.astype(bf16)),
        (lambda: bf16(0), lambda c: c > 0),
        (lambda: i8(0), lambda c: 5),
        (lambda: jnp.ones(3, bf16), lambda c: 0.1),
        (lambda: jnp.ones(3, bf16), lambda c: jnp.zeros(())),
        (lambda: jnp.ones(3, i8), lambda c: jnp.full(3, 7)),
        (lambda: jnp.ones((1, 3)), lambda c: c[0]),
    ],
)
def test_harmless_repairs_are_quiet(loop, mode, start, new):
    with mode(), recorded_warnings() as caught:
        assert not ss.diff(start(), loop(ss, new)(start()))
    assert not caught


@every_carrier
@pytest.mark.parametrize(("dtype", "literal"), [(bf16, 1001), (f16, 1e6), (f16, 1e-9)])
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_literal_that_does_not_fit(loop, dtype, literal):
    with pytest.warns(ss.PrecisionWarning):
        loop(ss, lambda _: literal)(dtype(0))


@every_carrier
@with_and_without_jit
def test_a_broadcast_mean_warns(loop, mode):
    with mode(), pytest.warns(ss.DriftWarning, match=r"(?s)\['r'\].*\.mean\(\)") as caught:
        end = loop(ss, lambda c: {"r": c["r"].mean()})({"r": jnp.arange(3.0)})
    assert [len(warning.message.drifts) for warning in caught] == [1]
    assert_close(end["r"], [1, 1, 1])


@every_carrier
def test_check_values(loop):
    run = lambda n: loop(ss, lambda c: c + i32(n), check_values=True)(i8(0))
    assert_same_bits(run(40), i8(120))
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


@every_carrier
def test_warn_on_a_lossy_repair_is_one_warning_of_both_kinds(loop):
    with recorded_warnings() as caught:
        loop(ss, lambda c: c + i32(1), on_drift="warn")(i8(0))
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
        (lambda: 1001, lambda c: c + bf16(1), lambda: f32(1004)),
        (lambda: 0, lambda c: c + bf16(1), lambda: bf16(3)),
        (lambda: i8(-1), lambda c: jnp.uint8(200), lambda: jnp.int16(200)),
        (lambda: i8(1), lambda c: 0, lambda: i8(0)),
        (lambda: i8(1), lambda c: 1000, lambda: jnp.int16(1000)),
        (lambda: f32(1), lambda c: c.astype(bf16), lambda: f32(1)),
        (lambda: False, lambda c: c + i8(1), lambda: i8(3)),
        (lambda: 1, lambda c: c + jnp.ones(2), lambda: jnp.full(2, 4, f32)),
        (lambda: (0, f16(0)), lambda c: (c[0] + f16(1), c[0]), lambda: (f16(3), f16(2))),
        (lambda: (i8(0), i8(0)), lambda c: (c[1], c[1] + i32(100)), lambda: (i32(200), i32(300))),
    ],
)
def test_widen_takes_the_least_type_that_loses_nothing(loop, mode, init, step, want):
    with mode():
        assert_same_bits(loop(ss, step, on_drift="widen")(init()), want())


@every_loop
def test_widen_checks_a_start_that_no_float_holds(loop):
    run = loop(ss, lambda c: c + f32(0), on_drift="widen")
    for each in run, jax.jit(run):
        assert each(i32(2**24)) == 2**24
        with pytest.raises(Exception, match="rounded an integer"):
            jax.block_until_ready(each(i32(2**24 + 1)))


@every_loop
def test_widen_refuses_growth(loop):
    with pytest.raises(ss.DriftError, match="shape"):
        loop(ss, lambda c: jnp.concatenate([c, c]), on_drift="widen")(jnp.ones(1))


@every_loop
def test_widen_is_cached(loop):
    traces = []
    run = loop(ss, lambda c: traces.append(1) or c + f32(1), on_drift="widen")
    run(bf16(0))
    traces.clear()
    with compilations() as compiled:
        run(bf16(0))
    assert (traces, compiled) == ([], [])


@every_loop
def test_widen_in_shard_map(loop):
    run = lambda x: loop(ss, lambda c: c + x, on_drift="widen")(jnp.ones(1, i32))
    assert_close(per_device(run, jnp.arange(4.0) / 2), [1, 2.5, 4, 5.5])
