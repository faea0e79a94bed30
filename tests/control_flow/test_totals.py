"""A Python scalar that is only added to does not stall in half precision."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_close, assert_same_bits, bf16, f16, f32, types

import stable_state as ss

LOSSES = (2.3 + 0.1 * jax.random.normal(jax.random.key(0), (2000,))).astype(bf16)
TOTAL = np.asarray(LOSSES, np.float64).sum()
add = lambda total, x: (total + x, None)
BODIES = {
    "reversed": lambda total, x: x + total,
    "subtracted": lambda total, x: total - (-x),
    "chosen": lambda total, x: jnp.where(x > 0, total + x, 0),
    "in a branch": lambda total, x: lax.cond(x > 0, lambda t: t + x, lambda t: t - x, total),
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


def test_nested_loops_under_jit_and_grad():
    def total(scale, start):
        epoch = lambda total, losses: ss.scan(add, total, scale * losses)
        return ss.scan(epoch, start, LOSSES.reshape(-1, 4))[0]

    assert_close(jax.jit(jax.value_and_grad(total))(bf16(1), 0.0)[0], TOTAL, 0.005)


def test_no_other_value_changes_its_type_or_an_averages_bits():
    def body(carry, x):
        total, average, _, own = carry
        return (total + x, 0.5 * average + x, total / 7, own + x), {"so far": total, "x": x}

    start = 0.0, 0.0, bf16(0), bf16(0)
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


def test_what_cannot_be_summed_wide_or_returned_is_refused():
    strict = lambda c, x: ({"loss": lax.add(jnp.asarray(c["loss"] + x), x)}, None)
    with pytest.raises(ss.DriftError, match=r"carry\['loss'\].*jnp.float32\(0\)"):
        ss.scan(strict, {"loss": 0.0}, LOSSES)
    with pytest.raises((eqx.EquinoxRuntimeError, jax.errors.JaxRuntimeError), match="float16"):
        ss.scan(add, 0.0, jnp.full(2000, 100, f16))


def test_settle_and_stabilize_step_keep_a_total_wide():
    step = lambda total, x: total + x
    assert_same_bits(ss.settle(step, 0.0, LOSSES[0]), f32(0))
    stable = ss.stabilize_step(step)
    assert_close(lax.scan(lambda c, x: (stable(c, x), None), 0.0, LOSSES)[0], TOTAL, 1e-5)


def test_explain_names_a_total_and_never_advises_settle():
    step = lambda c, x: {"loss": c["loss"] + x, "average": c["average"] / 2 + x}
    for start in 0.0, bf16(0):
        report = ss.explain(step, {"loss": start, "average": bf16(0)}, LOSSES[0])
        for text in str(report), report._repr_html_():
            assert "loss" in text and "jnp.float32(0)" in text
            assert "settle" not in text
    assert not report
    assert report.totals == ("carry['loss']",)
