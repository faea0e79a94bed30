"""`stabilize_loops` on `lax`'s and Equinox's loops. `integration/` has other libraries'."""

import concurrent.futures
import sys
import threading
import types

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.lax import scan as imported_scan
from loop_cases import every_loop
from support import assert_same_bits, bf16, eager_and_jit, f32, f64, i8, i32

import stable_state as ss

add = lambda total, x: (total + x, None)
drifting = lambda: lax.scan(add, i32(0), jnp.full(3, 0.5, f32))[0]
named_while_loop = jax.named_call(eqxi.while_loop, name="as in Diffrax")


@every_loop
@eager_and_jit
def test_each_loop_is_repaired(loop, wrap):
    run = wrap(loop(lax, lambda c: c + f32(1)))
    with ss.stabilize_loops():
        assert_same_bits(run(bf16(256)), f32(259))
    with pytest.raises(TypeError):  # The repaired trace is not reused.
        run(bf16(256))
    with pytest.raises(ss.DriftError), ss.stabilize_loops(on_drift="raise"):
        run(bf16(256))


@pytest.mark.parametrize("on_drift", ["widen", "cast"])
def test_each_branch_is_repaired(on_drift):
    with ss.stabilize_loops(on_drift=on_drift):
        assert_same_bits(lax.cond(True, lambda: i8(1), lambda: f32(0)), f32(1))
        assert_same_bits(lax.switch(1, [lambda x: x, lambda x: 0], jnp.ones(2)), jnp.zeros(2))


def test_the_other_modes():
    run = lambda: lax.fori_loop(0, 3, lambda _, c: c + f32(1), bf16(256))
    assert_same_bits(ss.stabilize_loops(on_drift="cast")(run)(), bf16(256))
    with pytest.warns(ss.DriftWarning, match="started wider"):
        assert_same_bits(ss.stabilize_loops(on_drift="warn")(run)(), f32(259))
    with pytest.raises(ValueError, match="on_drift"):
        ss.stabilize_loops(on_drift="never")


def test_what_lax_accepts_is_the_same_program_and_is_traced_once():
    traces = []

    def run(xs):
        body = lambda t, x: traces.append(1) or (lax.cond(x > 0, jnp.add, jnp.subtract, t, x), x)
        return lax.scan(body, 0.0, xs)

    want = str(jax.make_jaxpr(run)(jnp.ones(3, bf16)))
    bare_traces = len(traces)
    assert str(jax.make_jaxpr(ss.stabilize_loops()(run))(jnp.ones(3, bf16))) == want
    assert len(traces) == 2 * bare_traces


def test_nested_loops_under_grad_and_vmap():
    @ss.stabilize_loops()
    def total(scale):
        epoch = lambda total, xs: lax.scan(add, total, scale * xs)
        return lax.scan(epoch, bf16(0), jnp.ones((30, 20)))[0]

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(total)))(jnp.array([1.0, 2.0]))
    assert (values.tolist(), slopes.tolist()) == ([600, 1200], [600, 600])


def test_an_error_in_the_body_is_raised_once_as_it_is():
    calls = []
    with pytest.raises(TypeError, match="has no len"), ss.stabilize_loops():
        lax.fori_loop(0, 2, lambda _, c: calls.append(1) or len(5), i32(0))
    assert len(calls) == 1


def test_raising_names_the_leaf_the_line_and_a_remedy_in_reach():
    def body(_, carry):
        scaled = carry["h"] * f32(2)
        return {"h": scaled}

    with pytest.raises(ss.DriftError) as caught, ss.stabilize_loops(on_drift="raise"):
        lax.fori_loop(0, 2, body, {"h": bf16(1)})
    text = "\n".join([str(caught.value), *caught.value.__notes__])
    assert "carry['h']" in text and "scaled = carry" in text and "stabilize_loops()" in text
    assert "settle" not in text


def test_a_change_that_no_cast_repairs_is_refused():
    with pytest.raises(ss.DriftError, match="forgotten reduction") as caught, ss.stabilize_loops():
        lax.fori_loop(0, 2, lambda _, c: c + jnp.ones(3), f32(0))
    assert "settle" not in str(caught.value)


def test_every_name_is_rebound_and_restored():
    before, late = lax.scan, types.ModuleType("imported_in_the_block")
    with pytest.raises(ZeroDivisionError), ss.stabilize_loops():
        with ss.stabilize_loops():
            late.scan = lax.scan
            sys.modules[late.__name__] = late
        assert drifting() == imported_scan(add, i32(0), jnp.full(3, 0.5))[0] == 1.5
        raise ZeroDivisionError
    del sys.modules[late.__name__]
    assert lax.scan is imported_scan is late.scan is before


def test_other_threads_are_left_alone_and_may_have_blocks_that_overlap():
    before, entered, left = lax.scan, threading.Event(), threading.Event()

    @ss.stabilize_loops()
    def outlasting():
        entered.set()
        assert left.wait(60)
        return drifting()

    with concurrent.futures.ThreadPoolExecutor() as pool:
        with ss.stabilize_loops():
            assert isinstance(pool.submit(drifting).exception(), TypeError)
            other = pool.submit(outlasting)
            assert entered.wait(60)
        left.set()
        assert other.result() == 1.5
    assert lax.scan is before


@pytest.mark.parametrize("kind", ["lax", "checkpointed", "bounded"])
@pytest.mark.parametrize("loop", [lambda: eqxi.while_loop, lambda: named_while_loop])
def test_equinoxs_while_loop(loop, kind):
    def run():
        body = lambda c: (c[0] + 1, c[1] + f32(1), c[2].at[c[0]].set(c[0]))
        start = i32(0), bf16(256), jnp.zeros(3, i32)
        options = {"max_steps": 4, "kind": kind, "buffers": lambda c: c[2]}
        return loop()(lambda c: c[0] < 3, body, init_val=start, **options)

    with pytest.raises(ValueError, match="same input and output"):
        run()
    assert_same_bits(ss.stabilize_loops()(run)(), (i32(3), f32(259), jnp.arange(3)))
    with pytest.raises(ss.DriftError, match=r"carry\[1\].*bfloat16"):
        ss.stabilize_loops(on_drift="raise")(run)()


def test_equinoxs_checkpointed_scan():
    def run(scale, xs):
        return eqxi.scan(lambda c, x: (c + scale * x, c), bf16(0), xs, kind="checkpointed")[0]

    with ss.stabilize_loops():
        assert jax.value_and_grad(run)(f32(1), jnp.ones(600)) == (600, 600)
        with pytest.raises(ss.DriftError, match="forgotten reduction"):
            run(f32(1), jnp.ones((600, 2)))


def test_an_equinox_body_that_refuses_a_wider_carry_is_cast_back(x64):
    body = lambda c: lax.add(c, f32(1)) * f64(2)
    with ss.stabilize_loops():
        assert_same_bits(eqxi.while_loop(lambda c: c < 10, body, f32(0), kind="lax"), f32(14))


def test_a_failure_after_a_repair_inside_optax_says_to_wrap_the_optimizer():
    tx, w = optax.apply_if_finite(optax.trace(0.9), 1), jnp.ones(2, bf16)
    with pytest.raises(TypeError, match=r"stabilize\(tx\)"), ss.stabilize_loops():
        lax.add(w, tx.update(jnp.ones(2), tx.init(w))[0])
