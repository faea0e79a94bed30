"""`stabilize_loops` on `lax`'s and Equinox's loops. `integration/` has other libraries'."""

import concurrent.futures
import inspect
import pickle
import pkgutil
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
from support import (
    LINE_SEARCH,
    assert_close,
    assert_same_bits,
    bf16,
    eager_and_jit,
    f32,
    f64,
    fixed_step,
    i8,
    i32,
    iterate,
    training_step,
)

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


TERMS = jnp.full(1000, 2, bf16)


def adding(total, x):
    return lax.cond(x > 0, lambda: total + x, lambda: total)


@pytest.mark.parametrize(
    "run",
    [
        lambda: lax.scan(lambda t, x: (adding(t, x), None), 0.0, TERMS)[0],
        lambda: lax.fori_loop(0, 1000, lambda i, t: jax.jit(adding)(t, TERMS[i]), 0.0),
        lambda: lax.scan(lambda t, x: (lax.select(x > 0, t + x, t), None), 0.0, TERMS)[0],
        lambda: eqxi.scan(lambda t, x: (adding(t, x), None), 0.0, TERMS, kind="checkpointed")[0],
        lambda: eqxi.while_loop(lambda t: t < 1999, lambda t: adding(t, TERMS[0]), 0.0, kind="lax"),
    ],
)
def test_a_loop_around_a_repaired_branch_keeps_its_total(run):
    assert ss.stabilize_loops()(run)() == 2000


def test_a_chain_of_branches_is_traced_twice():
    traces = []

    def chain(depth, x):
        if not depth:
            return traces.append(1) or x
        return lax.cond(x > depth, lambda: i32(depth), lambda: chain(depth - 1, x))

    assert jax.jit(ss.stabilize_loops()(lambda x: chain(12, x)))(f32(0.5)) == 0.5
    assert len(traces) == 2


def test_raising_does_not_blame_an_inner_loop_that_works():
    resetting = lambda c: lax.fori_loop(0, 2, lambda _, c: 0.0, c)
    body = lambda _, c: {"fine": resetting(c["fine"]), "n": c["n"] + 0.5}
    with pytest.raises(ss.DriftError, match=r"\['n'\]"), ss.stabilize_loops(on_drift="raise"):
        lax.fori_loop(0, 2, body, {"fine": f32(0), "n": i32(0)})


def test_an_error_from_a_repair_does_not_hide_the_refusal():
    def body(_, c):
        lax.cond(True, lambda: c, lambda: f32(0))
        raise KeyError("later")

    with pytest.raises(KeyError, match=r"(?s)later.*this refusal.*bfloat16"), ss.stabilize_loops():
        lax.fori_loop(0, 2, body, bf16(0))


Z = jnp.complex64(1j)


@pytest.mark.parametrize("on_drift", ["widen", "cast", "raise"])
@pytest.mark.parametrize(
    "run",
    [
        lambda: lax.fori_loop(0, 2, lambda _, c: c * Z, f32(1)),
        lambda: lax.fori_loop(0, 2, lambda _, c: abs(c), Z),
        lambda: lax.cond(True, lambda: f32(1), lambda: Z),
        lambda: lax.select(True, i32(1), Z),
        lambda: eqxi.while_loop(lambda c: c.real > 0, lambda c: c * Z, f32(1), kind="lax"),
    ],
)
def test_a_real_array_never_becomes_complex(run, on_drift):
    with pytest.raises(ss.DriftError, match="make both complex") as caught:
        ss.stabilize_loops(on_drift=on_drift)(run)()
    assert "repairs a change" not in str(getattr(caught.value, "__notes__", ""))


def test_a_python_number_may_become_complex_and_so_may_the_carry_of_our_own_loop():
    def body(_, c):
        return c[0] + Z, c[1] + ss.fori_loop(0, 2, lambda _, z: z * Z, f32(1)).real

    with ss.stabilize_loops():
        assert lax.fori_loop(0, 2, body, (0.0, i32(0))) == (2j, -2)


@pytest.mark.parametrize("on_drift", ["widen", "raise"])
@eager_and_jit
def test_a_wrapped_optimizer_gives_the_same_bits_in_a_block(on_drift, wrap):
    tx = ss.stabilize(optax.apply_if_finite(optax.adam(1e-2), 3), weights="nearest")
    w = jnp.linspace(0.1, 2, 64).astype(bf16)
    step = fixed_step(tx, jnp.sin(3 * w).astype(f32))
    run = lambda: wrap(lambda carry: step(step(carry)))((w, tx.init(w)))
    assert_same_bits(ss.stabilize_loops(on_drift=on_drift)(run)(), run())


def test_a_wrapped_optimizer_gives_the_same_bits_in_a_loop_that_is_repaired():
    tx = ss.stabilize(optax.apply_if_finite(optax.adam(1e-2), 3), weights="nearest")
    w = jnp.linspace(0.1, 2, 64).astype(bf16)
    body = lambda _, c: (fixed_step(tx, jnp.sin(3 * w).astype(f32))(c[0]), c[1] + 0.5)
    run = lambda count: lax.fori_loop(0, 20, body, ((w, tx.init(w)), count))
    assert_same_bits(ss.stabilize_loops()(run)(i32(0)), run(f32(0)))


def test_the_loss_of_a_wrapped_line_search_is_still_repaired():
    loss = lambda w: lax.scan(add, i32(0), (w - 2) ** 2)[0]
    tx, w = ss.stabilize(optax.lbfgs()), jnp.zeros(3)
    with ss.stabilize_loops():
        step = training_step(tx, loss, keywords=LINE_SEARCH)
        assert_close(iterate(step, (w, tx.init(w)), 3)[0], 2, 1e-5)


@pytest.mark.parametrize("name", ["jax.lax:scan", "jax.lax:select", "equinox.internal:while_loop"])
def test_a_function_is_pickled_as_the_original_wherever_it_was_taken(name):
    before = pkgutil.resolve_name(name)
    with ss.stabilize_loops():
        inside = pkgutil.resolve_name(name)
        saved = [pickle.dumps(before), pickle.dumps(inside)]
    assert inside is not before and inspect.signature(inside) == inspect.signature(before)
    assert [pickle.loads(each) for each in (*saved, pickle.dumps(inside))] == [before] * 3


@pytest.mark.parametrize("kind", ["lax", "checkpointed", "bounded"])
def test_a_buffer_of_equinoxs_that_is_set_with_pred(kind):
    body = lambda c: (c[0] + 1, c[1] + f32(1), c[2].at[c[0]].set(1, pred=c[0] > 0))
    options = {"max_steps": 3, "kind": kind, "buffers": lambda c: c[2]}
    with ss.stabilize_loops():
        end = eqxi.while_loop(lambda c: c[0] < 3, body, (0, bf16(256), jnp.zeros(3)), **options)
    assert_same_bits(end[1:], (f32(259), jnp.array([0.0, 1, 1])))


@eager_and_jit
@pytest.mark.parametrize(
    ("on_true", "on_false"),
    [
        (bf16(1), i32(1001)),
        (i8(-1), jnp.uint8(200)),
        (bf16(1), jnp.float16(0.1)),
        (jnp.ones(2, bf16), 0),
        (0.1, jnp.ones(2, bf16)),
    ],
)
def test_select_joins_its_operands_as_cond_does(wrap, on_true, on_false):
    for pred in True, False:
        with ss.stabilize_loops():
            got = wrap(lambda pred: lax.select(pred, on_true, on_false))(pred)
        assert_same_bits(got, ss.cond(pred, lambda: on_true, lambda: on_false))


def test_select_checks_only_the_elements_that_it_chooses():
    counts = jnp.array([3, 2**24 + 1])
    choose = ss.stabilize_loops()(lambda pred: lax.select(jnp.array(pred), counts, jnp.zeros(2)))
    assert_same_bits(choose([True, False]), jnp.array([3.0, 0]))
    with pytest.raises(Exception, match="rounded an integer"):
        choose([True, True])


@pytest.mark.parametrize(
    ("operands", "message"),
    [((jnp.array(True), i32(1)), "a boolean from each"), ((f32(1), jnp.ones(2)), "one shape")],
)
def test_select_refuses_what_cond_refuses(operands, message):
    with pytest.raises(ss.DriftError, match=message), ss.stabilize_loops():
        lax.select(True, *operands)


def test_a_select_that_works_is_the_same_program():
    run = lambda x: lax.select(x > 0, x, jnp.full(2, 0.0))
    programs = (jax.make_jaxpr(f)(jnp.ones(2)) for f in (run, ss.stabilize_loops()(run)))
    assert str(next(programs)) == str(next(programs))


def test_a_refusal_that_a_library_raises_as_its_own_error_is_repaired():
    def inner(total):
        try:
            return total + jax.lax.fori_loop(0, 3, lambda _, n: n + jnp.float32(0.5), jnp.int32(0))
        except TypeError as error:
            raise RuntimeError(f"the model failed: {error}")  # noqa: B904

    with ss.stabilize_loops():
        assert jax.lax.fori_loop(0, 2, lambda _, total: inner(total), jnp.float32(0)) == 3
