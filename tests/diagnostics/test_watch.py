import copy
import gc
import inspect
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax.experimental import io_callback
from support import Strict, assert_close, bf16, compilations, f32, mesh_of, put, recorded_warnings

import stable_state as ss

jits = pytest.mark.parametrize("jit", [jax.jit, eqx.filter_jit])


def report(function, *args, **kwargs):
    with pytest.warns(ss.DriftWarning) as caught:
        function(*args, **kwargs)
    (warning,) = caught
    assert warning.filename == __file__
    return warning.message


@jits
@pytest.mark.parametrize(
    ("second", "change"),
    [
        (lambda: jnp.ones(4, bf16), "dtype"),
        (lambda: jnp.full(4, 1.0), "weak_type"),
        (lambda: jnp.ones(3), "shape"),
        (lambda: put(jnp.ones(4), mesh_of(), "d"), "placement"),
        (lambda: [jnp.ones(4)], "structure"),
    ],
)
def test_names_the_argument_and_the_change(jit, second, change):
    step = ss.watch(jit(lambda w, *rest, batch: w + jnp.asarray(batch["x"]).sum()))
    for _ in range(2):
        step(f32(0), f32(1), batch={"x": jnp.ones(4)})
    warning = report(step, f32(0), f32(1), batch={"x": second()})
    assert [(d.path, d.changes) for d in warning.drifts] == [("batch['x']", (change,))]
    assert "own earlier output" not in str(warning)
    step(f32(0), f32(1), batch={"x": second()})


def test_a_static_value_is_named_and_a_traced_one_is_not():
    step = ss.watch(jax.jit(lambda x, rate, size, mode: x[:size] * rate, static_argnums=(2, 3)))
    step(jnp.ones(4), 0.5, 2, "train")
    assert "size   2 -> 3" in str(warning := report(step, jnp.ones(4), 0.25, 3, "train"))
    assert [drift.path for drift in warning.drifts] == ["size"]
    assert "'train' -> 'test'" in str(report(step, jnp.ones(4), 0.125, 3, "test"))


def test_a_traced_number_is_not_blamed_for_a_change_of_placement():
    step = ss.watch(jax.jit(lambda w, rate: w * rate))
    step(jnp.ones(2), 1.0)
    warning = report(step, jax.device_put(jnp.ones(2), jax.devices()[0]), 2.0)
    assert [drift.path for drift in warning.drifts] == ["w"]


def test_a_traced_number_is_not_blamed_for_a_jit_that_is_made_on_each_call():
    step = ss.watch(lambda x, rate: jax.jit(lambda y, rate: y * rate)(x, rate))
    step(f32(1), 1.0)
    assert "made anew on each call" in str(report(step, f32(1), 2.0))


def test_a_static_number_is_named_beside_a_change_of_type():
    step = ss.watch(eqx.filter_jit(lambda x, rate: x * rate))
    step(jnp.ones(2), 0.5)
    assert [drift.path for drift in report(step, jnp.ones(3), 0.25).drifts] == ["x", "rate"]


def test_a_python_scalar_under_filter_jit():
    step = ss.watch(eqx.filter_jit(lambda x, rate: x * rate))
    step(jnp.ones(2), 0.5)
    assert "rate   0.5 -> 0.25" in str(report(step, jnp.ones(2), 0.25))


@jits
@pytest.mark.parametrize("calls_between", [0, 2])
def test_names_the_line_when_its_own_output_made_the_change(jit, calls_between):
    def step(params, stats, grads):
        average = 0.5 * stats["average"] + grads
        return 0.0, {"average": average}, params

    watched, start = ss.watch(jit(step)), {"average": jnp.zeros(2, bf16)}
    for _ in range(1 + calls_between):
        _, stats, params = watched(jnp.ones(2), start, jnp.ones(2))
    message = str(report(watched, params, stats, jnp.ones(2)))
    assert "own earlier output" in message
    assert f"test_watch.py:{step.__code__.co_firstlineno + 1} " in message
    assert "by the argument grads (float32[2])" in message


def test_a_python_zero_that_comes_back_as_an_array():
    step = ss.watch(jax.jit(lambda total, x: total + x))
    assert "total + x" in str(report(step, step(0.0, f32(1)), f32(1)))


def test_raising_spares_a_donated_argument_and_raises_again():
    step = ss.watch(jax.jit(lambda w: w + 1, donate_argnums=0), on_drift="raise")
    first, second = jnp.ones(2), jnp.ones(3)
    step(first)
    for _ in range(2):
        with pytest.raises(ss.DriftError, match=r"w   float32\[2\] -> float32\[3\]"):
            step(second)
    assert (first.is_deleted(), second.is_deleted()) == (True, False)


def test_a_jit_that_is_made_on_each_call():
    step = ss.watch(lambda x: jax.jit(lambda y: y + 1)(x))
    step(f32(1))
    assert "made anew on each call" in str(report(step, f32(1)))


def test_changes_nothing_about_the_function():
    def double(x, *, times=2):
        """Doubles."""
        return x * times

    class Holder:
        method = ss.watch(jax.jit(lambda self, x: x + 1, static_argnums=0))

    watched, x = ss.watch(jitted := jax.jit(double)), jnp.ones(2)
    jitted(x)
    with compilations() as compiled, recorded_warnings() as caught:
        doubled = watched(x)
    assert (compiled, caught) == ([], [])
    assert_close(doubled, 2)
    assert (watched.__name__, watched.__doc__) == ("double", "Doubles.")
    assert inspect.signature(watched) == inspect.signature(double)
    assert watched.lower(x).as_text() == jitted.lower(x).as_text()
    assert Holder().method(1) == 2
    assert_close(jax.jit(jax.grad(watched))(1.0), 2)


@jits
def test_keeps_no_array_alive(jit):
    step, x = ss.watch(jit(lambda x: x + 1)), jnp.ones(2)
    references = [weakref.ref(x), weakref.ref(step(x))]
    del x
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_container_that_takes_nothing_but_arrays():
    step = ss.watch(jax.jit(lambda box: box.value + 1))
    step(Strict(jnp.ones(2)))
    assert "float32[2] -> float32[3]" in str(report(step, Strict(jnp.ones(3))))


def test_bad_input():
    with pytest.raises(TypeError, match="must be callable"):
        ss.watch(3)
    with pytest.raises(ValueError, match="'warn' or 'raise'"):
        ss.watch(abs, on_drift="cast")


def test_compares_with_the_most_similar_earlier_compile():
    step = ss.watch(jax.jit(lambda x, y: x.sum() + y.sum()))
    step(jnp.ones(1), jnp.ones(1))
    report(step, jnp.ones(2), jnp.ones(2))
    assert [drift.path for drift in report(step, jnp.ones(1), jnp.ones(3)).drifts] == ["y"]


@pytest.mark.parametrize("callback", [jax.debug.callback, lambda f, w: io_callback(f, None, w)])
def test_ignores_what_a_callback_compiles(callback):
    def compile_something(_):
        jax.jit(lambda x: x + 1).lower(1).compile()

    def step(w, i):
        jax.lax.cond(i == 2, lambda: callback(compile_something, w), lambda: None)
        return w + 1

    step, w = ss.watch(jax.jit(step, donate_argnums=0), on_drift="raise"), jnp.ones(3)
    for i in range(4):
        w = step(w, i)
    assert w[0] == 5


def test_lets_debug_nans_raise_its_own_error():
    step = ss.watch(jax.jit(lambda x: jnp.log(jnp.tan(x))), on_drift="raise")
    good, bad = jnp.ones(13), -jnp.ones(13)
    with jax.debug_nans(True):
        step(good)
        with pytest.raises(FloatingPointError):
            step(bad)


def test_accepts_a_profile_guided_recompile():
    jitted, x = jax.jit(lambda x: x + 1), jnp.ones(2)
    step, wider = ss.watch(jitted, on_drift="raise"), jnp.ones(3)
    step(x)
    jax.config.update("jax_enable_pgle", True)
    try:
        with compilations() as compiled:
            step(x)
        with pytest.raises(ss.DriftError):
            step(wider)
    finally:
        jax.config.update("jax_enable_pgle", False)
    assert compiled


@pytest.mark.parametrize("transform", [jax.grad, jax.vmap])
def test_says_nothing_under_a_transformation(transform):
    step = ss.watch(jax.jit(lambda x: jnp.sum(2 * x)), on_drift="raise")
    step(jnp.ones(2))
    assert_close(transform(step)(jnp.ones(2)), 2)


def test_a_copy_watches_too():
    step = ss.watch(jax.jit(lambda x: x + 1))
    step(jnp.ones(2))
    copied = copy.deepcopy(step)
    copied(jnp.ones(2))
    assert "float32[2] -> float32[5]" in str(report(copied, jnp.ones(5)))


@pytest.mark.parametrize("lower", [lambda f, x: f.lower(x), lambda f, x: f.trace(x).lower()])
def test_a_program_compiled_ahead_of_time_counts_as_the_first(lower):
    compiled, only_lowered = (ss.watch(jax.jit(lambda batch: batch.sum())) for _ in range(2))
    lower(compiled, jax.ShapeDtypeStruct((4,), f32)).compile()
    lower(only_lowered, jax.ShapeDtypeStruct((4,), f32))
    sharded = put(jnp.ones(4), mesh_of(), "d")
    assert only_lowered(sharded) == 4
    assert [d.changes for d in report(compiled, sharded).drifts] == [("placement",)]


def test_raises_no_error_once_an_argument_has_been_donated():
    first, second = jax.jit(lambda w: w + 1, donate_argnums=0), jax.jit(lambda w, x: w + x.sum())
    step = ss.watch(lambda w, x: second(first(w), x), on_drift="raise")
    w = step(jnp.ones(2), jnp.ones(2))
    assert "x   float32[2] -> float32[3]" in str(report(step, w, jnp.ones(3)))


def test_a_first_call_with_the_types_that_were_compiled_ahead_of_time_is_not_reported():
    jitted, x = jax.jit(lambda x: x + 1), jnp.ones(2)
    step = ss.watch(jitted, on_drift="raise")
    step.lower(x).compile({"xla_embed_ir_in_executable": True})
    with compilations() as compiled:
        step(x)
    assert compiled
