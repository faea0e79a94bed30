"""A scalar that is only added to does not stall in half precision."""

import functools
import gc
import weakref

import equinox as eqx
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters import mlir
from support import (
    assert_close,
    assert_same_bits,
    bf16,
    compilations,
    eager_and_jit,
    f16,
    f32,
    per_device,
    types,
)

import stable_state as ss

LOSSES = (2.3 + 0.1 * jax.random.normal(jax.random.key(0), (2000,))).astype(bf16)
TOTAL = np.asarray(LOSSES, np.float64).sum()
add = lambda total, x: (total + x, None)
BODIES = {
    "reversed": lambda total, x: x + total,
    "subtracted": lambda total, x: total - (-x),
    "chosen": lambda total, x: jnp.where(x > 0, total + x, 0),
    "in a branch": lambda total, x: lax.cond(x > 0, lambda t: t + x, lambda t: t - x, total),
    "behind a barrier": lambda total, x: lax.optimization_barrier((total + x, x))[0],
    "named": lambda total, x: checkpoint_name(total + x, "total"),
    "checkpointed": jax.checkpoint(jax.jit(lambda total, x: total + x / 2 + x / 2)),
}


@pytest.mark.parametrize("name", BODIES)
def test_ways_to_add(name):
    body = lambda total, x: (BODIES[name](total, x), None)
    got, stalled = (module.scan(body, 0.0, LOSSES)[0] for module in (ss, lax))
    assert types(got) == types(stalled)
    assert_close(got, TOTAL, 0.005)
    assert stalled < TOTAL / 2


@pytest.mark.parametrize("on_drift", ["widen", "cast", "raise"])
@pytest.mark.parametrize(("start", "dtype"), [(0, f16), (0.0, bf16)])
def test_every_loop(on_drift, start, dtype):
    losses = LOSSES.astype(dtype)
    step = lambda c: (c[0] + 1, c[1] + losses[c[0]])
    for total in (
        ss.scan(add, start, losses, on_drift=on_drift)[0],
        ss.fori_loop(0, 2000, lambda i, total: total + losses[i], start, on_drift=on_drift),
        ss.while_loop(lambda c: c[0] < 2000, step, (0, start), on_drift=on_drift)[1],
    ):
        assert total.dtype == dtype
        assert_close(total, TOTAL, 0.005)


@eager_and_jit
@pytest.mark.parametrize("on_drift", ["widen", "warn", "raise"])
def test_a_total_that_one_loop_returns_and_the_next_is_given(wrap, on_drift):
    chunk = wrap(lambda total, row: ss.scan(add, total, row, on_drift=on_drift)[0])
    rows = LOSSES.reshape(4, -1)
    assert_close(functools.reduce(chunk, rows, 0.0), TOTAL, 0.01)
    assert_close(lax.scan(lambda t, row: (chunk(t, row), None), bf16(0), rows)[0], TOTAL, 0.01)


def test_cast_gives_a_half_precision_scalar_the_arithmetic_of_lax():
    got = ss.scan(add, bf16(0), LOSSES, on_drift="cast")
    assert_same_bits(got, lax.scan(add, bf16(0), LOSSES))


def test_a_total_over_symbolic_sizes():
    def totals(xs):
        inner = lambda t, row: ss.cond(row[0] > 0, lambda: (t + row[0], row), lambda: (t, row))
        return ss.scan(inner, 0.0, xs)[0]

    xs = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, m"), bf16)
    assert_close(jax.export.export(jax.jit(totals))(xs).call(LOSSES[:, None]), TOTAL, 0.005)


@pytest.mark.skipif("jax_remat3" not in jax.config.values, reason="older JAX has one checkpoint")
def test_a_total_under_the_next_checkpoint():
    was_on = jax.config.values["jax_remat3"]
    jax.config.update("jax_remat3", True)
    try:
        total = lambda xs: ss.scan(jax.checkpoint(add), 0.0, xs)[0]
        value, slopes = jax.value_and_grad(total)(LOSSES)
    finally:
        jax.config.update("jax_remat3", was_on)
    assert_close(value, TOTAL, 0.005)
    assert_close(slopes, 1)


def test_under_a_primitive_that_we_do_not_know_the_loop_is_that_of_lax_and_warns():
    plus = jax.extend.core.Primitive("plus")
    plus.def_abstract_eval(lambda a, b: b)
    mlir.register_lowering(plus, mlir.lower_fun(jnp.add, multiple_results=False))
    body = lambda total, x: (plus.bind(total, x), None)
    with pytest.warns(ss.PrecisionWarning, match="may stall"):
        assert_same_bits(ss.scan(body, bf16(0), LOSSES), lax.scan(body, bf16(0), LOSSES))


@pytest.mark.parametrize("dtype", [f32, bf16])
@pytest.mark.parametrize("where", ["body", "predicate"])
def test_a_loop_keeps_no_array_alive(dtype, where):
    step = lambda total: total + dtype(1)

    def run():
        weights = jnp.ones(100, dtype)
        model = jax.jit(lambda: weights.sum())
        if where == "body":
            ss.while_loop(lambda total: total < 200, lambda total: total + model(), 0.0)
        else:
            ss.while_loop(lambda total: total < model(), step, 0.0)
        return weakref.ref(weights)

    weights = run()
    jax.clear_caches()
    gc.collect()
    assert weights() is None


def test_nested_loops_under_jit_and_grad():
    def total(scale, start):
        epoch = lambda total, losses: ss.scan(add, total, scale * losses)
        return ss.scan(epoch, start, LOSSES.reshape(-1, 4))[0]

    assert_close(jax.jit(jax.value_and_grad(total))(bf16(1), 0.0)[0], TOTAL, 0.005)


def test_no_other_value_changes_its_type_or_an_averages_bits():
    def body(carry, x):
        total, average, _, own = carry
        return (total + x, 0.5 * average + x, total / 7, own + x), {"so far": total, "x": x}

    start = 0.0, 0.0, bf16(0), jnp.zeros(2, bf16)
    got, want = ss.scan(body, start, LOSSES), lax.scan(body, start, LOSSES)
    assert types(got) == types(want)
    assert_close(got[1]["so far"][-1], TOTAL, 0.005)
    assert_same_bits(got[0][1::2], want[0][1::2])


@pytest.mark.parametrize(
    "step",
    [
        lambda c, x: c + jnp.tanh(c + x),
        lambda c, x: c + x - c,
        lambda c, x: x - c,
        lambda c, x: (c + x) / 2,
    ],
)
def test_a_leaf_that_is_not_only_added_to_keeps_the_bits_of_lax(step):
    body = lambda c, x: (step(c, x), None)
    assert_same_bits(ss.scan(body, 0.0, LOSSES)[0], lax.scan(body, 0.0, LOSSES)[0])


def test_a_float32_total_is_the_program_of_lax():
    programs = [jax.make_jaxpr(lambda x, m=m: m.scan(add, 0.0, x))(jnp.ones(3)) for m in (ss, lax)]
    assert str(programs[0]) == str(programs[1])


@eager_and_jit
def test_a_start_that_half_precision_would_round_is_exact_in_the_sum(wrap):
    total = wrap(lambda start: ss.scan(add, start, jnp.full(4, -250, bf16))[0])
    assert_same_bits(total(1001), bf16(1))
    assert_same_bits(total(1000.1), bf16(f32(1000.1) - 1000))


def test_a_start_is_rounded_as_in_lax_if_the_body_takes_no_wider_one():
    body = lambda c, x: (lax.mul(c * x, x), None)
    assert_same_bits(ss.scan(body, 0.1, LOSSES[:3])[0], lax.scan(body, 0.1, LOSSES[:3])[0])


def test_a_series_ends_when_its_sum_stops_changing():
    def body(carry):
        total, _, term, k = carry
        return total + term, total + 0 * term, term * 2 / (k + 1).astype(bf16), k + 1

    for goes_on in lambda c: c[0] != c[1], lambda c: abs(c[0] - c[1]) > 1e-6:
        start, bounded = (0.0, bf16(-1), bf16(1), 0), lambda c, f=goes_on: f(c) & (c[3] < 1000)
        total, _, _, steps = ss.while_loop(bounded, body, start)
        assert abs(steps - lax.while_loop(bounded, body, start)[3]) <= 2
        assert_close(total, np.exp(2), 0.005)


def test_a_difference_from_a_copy_reaches_zero():
    def body(carry):
        total, previous, _, term = carry
        return total + term, total * 1, total - previous, term / 3

    end = ss.fori_loop(0, 50, lambda _, c: body(c), (0.0, bf16(0), bf16(1), bf16(1)))
    assert end[2] == 0


def test_a_copy_and_a_peak_follow_the_total():
    def body(carry, x):
        total, _, peak = carry
        return (total + x, total + x, jnp.maximum(peak, x + total)), total >= peak

    (total, last, peak), is_at_peak = ss.scan(body, (0.0, bf16(0), 0.0), LOSSES)
    assert total == last == peak and is_at_peak.all()
    assert_close(total, TOTAL, 0.005)


@pytest.mark.parametrize(
    "step",
    [
        lambda total, x: ss.cond(x > 0, lambda: total + x, lambda: total),
        lambda total, x: (total + x).astype(f32),
        lambda total, x: ss.fori_loop(0, 2, lambda _, t: t + x / 2, total).astype(f32),
    ],
)
def test_a_sum_in_half_precision_that_is_carried_in_float32(step):
    body = lambda total, x: (step(total, x), None)
    assert_close(ss.scan(body, 0.0, LOSSES)[0], TOTAL, 1e-4)
    assert_close(lax.scan(ss.stabilize_step(body, has_aux=True), 0.0, LOSSES)[0], TOTAL, 1e-4)


STRICT_BODIES = {
    "lax.add": lambda total, x: lax.add(total + x / 2, x / 2),
    "reset": lambda total, x: lax.cond(x < 0, lambda: bf16(0), lambda: total + x),
    "inner while": lambda total, x: lax.while_loop(
        lambda c: c[1] < 2, lambda c: (c[0] + x / 2, c[1] + 1), (total + 0 * x, 0)
    )[0],
}


@pytest.mark.parametrize("name", STRICT_BODIES)
@pytest.mark.parametrize("promotion", ["standard", "strict"])
def test_a_body_that_takes_only_the_types_of_lax(name, promotion):
    with jax.numpy_dtype_promotion(promotion):
        total, _ = ss.scan(lambda c, x: (STRICT_BODIES[name](c, x), None), 0.0, LOSSES)
    assert total.dtype == bf16
    assert_close(total, TOTAL, 0.005)


def test_where_no_sum_can_be_kept_the_loop_is_that_of_lax_and_warns():
    doubling = jax.custom_jvp(lambda x: x)
    doubling.defjvp(lambda primals, tangents: (primals[0], 2 * tangents[0]))
    body = lambda c, x: ({"loss": doubling(c["loss"] + x)}, None)
    run = lambda module, xs: module.scan(body, {"loss": 0.0}, xs)[0]["loss"]
    with pytest.warns(ss.PrecisionWarning, match=r"carry\['loss'\].*jnp.float32\(0\)"):
        got = jax.value_and_grad(lambda xs: run(ss, xs))(LOSSES[:4])
    assert_same_bits(got, jax.value_and_grad(lambda xs: run(lax, xs))(LOSSES[:4]))

    reset = lambda total, x: (STRICT_BODIES["reset"](total, x), None)
    with pytest.warns(ss.PrecisionWarning, match="may stall"):
        got = lax.scan(ss.stabilize_step(reset, has_aux=True), 0.0, LOSSES)
    assert_same_bits(got, lax.scan(reset, 0.0, LOSSES))
    with pytest.warns(ss.PrecisionWarning, match="may stall"):
        assert ss.settle(reset, 0.0, LOSSES[0], has_aux=True).dtype == bf16


@pytest.mark.parametrize(("dtype", "term"), [(f16, 100), (jnp.float8_e4m3fn, 1)])
def test_a_total_that_outgrows_its_dtype_raises_unless_the_check_is_off(dtype, term):
    xs = jnp.full(2000, term, dtype)
    assert ss.scan(add, 0.0, xs[:320])[0].astype(f32) == 320 * term
    errors = eqx.EquinoxRuntimeError, jax.errors.JaxRuntimeError
    with pytest.raises(errors, match=dtype.__name__) as caught:
        ss.scan(add, 0.0, xs)
    assert "widened" not in str(getattr(caught.value, "__notes__", ""))
    assert not np.isfinite(ss.scan(add, 0.0, xs, check_values=False)[0].astype(f32))


@pytest.mark.parametrize("combine", [jnp.maximum, jnp.minimum, jnp.multiply])
def test_only_a_sum_is_a_total(combine):
    step = lambda c, x: combine(c, x)
    assert ss.settle(step, 0.0, LOSSES[0]).dtype == bf16
    assert ss.explain(step, bf16(0), LOSSES[0]).totals == ()


@pytest.mark.parametrize("on_drift", ["widen", "cast"])
def test_with_jit_disabled(on_drift):
    with jax.disable_jit():
        assert ss.scan(add, 0.0, jnp.array([256] + [1] * 8, bf16), on_drift=on_drift)[0] == 264


def test_under_vmap_grad_and_shard_map():
    total = lambda xs: ss.scan(add, 0.0, xs)[0]
    rows = jnp.stack([LOSSES] * 4)
    assert_close(jax.vmap(total)(rows), TOTAL, 0.005)
    assert_close(per_device(lambda xs: total(xs[0])[None], rows), TOTAL, 0.005)
    assert_same_bits(jax.grad(total)(LOSSES), jnp.ones_like(LOSSES))


def test_a_repeated_call_compiles_nothing():
    ss.scan(add, 0.0, LOSSES)
    with compilations() as compiled:
        ss.scan(add, 0.0, LOSSES)
    assert not compiled


def test_settle_and_stabilize_step_keep_a_total_wide():
    step = lambda total, x: total + x
    assert_same_bits(ss.settle(step, 0.0, LOSSES[0]), f32(0))
    stable = ss.stabilize_step(step)
    assert_close(lax.scan(lambda c, x: (stable(c, x), None), 0.0, LOSSES)[0], TOTAL, 1e-5)


def test_explain_names_a_total():
    step = lambda c, x: {"loss": c["loss"] + x, "average": c["average"] / 2 + x}
    for start in 0.0, bf16(0):
        report = ss.explain(step, {"loss": start, "average": bf16(0)}, LOSSES[0])
        for text in str(report), report._repr_html_():
            assert "loss" in text and "jnp.float32(0)" in text
            assert ("settle" in text) == bool(report)
    assert not report
    assert report.totals == ("carry['loss']",)


@pytest.mark.parametrize("start", [0.0, bf16(0)])
def test_a_body_may_read_a_ref(start):
    new_ref = getattr(jax, "new_ref", None) or jax.experimental.mutable_array
    terms = new_ref(jnp.full(1000, 2, bf16))
    assert ss.fori_loop(0, 1000, lambda i, total: total + terms[i], start) == 2000


def test_a_total_that_starts_in_float16_overflows_as_in_lax_and_can_be_exported():
    total = jax.jit(lambda xs: ss.scan(lambda c, x: (c + x, None), f16(0), xs)[0])
    exported = jax.export.export(total)(jnp.ones(4000, f16))
    assert exported.call(jnp.ones(4000, f16)) == 4000
    assert exported.call(jnp.full(4000, 100, f16)) == np.inf


@pytest.mark.filterwarnings("error")
def test_a_protected_scalar_weight_is_no_total():
    tx = ss.stabilize(optax.sgd(1e-3))

    def step(carry, _=None):
        updates, state = tx.update(bf16(1), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    start = bf16(1), tx.init(bf16(1))
    assert_same_bits(ss.scan(step, start, length=500), lax.scan(step, start, length=500))
    assert not ss.explain(step, start, has_aux=True).totals
