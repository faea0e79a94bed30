"""Mixed dtypes that make an optimizer raise inside its own `update`."""

import gc
import weakref

import jax
import jax.numpy as jnp
import optax
import pytest
from support import (
    LINE_SEARCH,
    STOCHASTIC,
    assert_close,
    bf16,
    distance_to_two,
    eager_and_jit,
    f32,
    f64,
    training_step,
    types,
)

import stable_state as ss


def before(action):
    return optax.stateless(lambda grads, _: action(grads) or grads)


def guarded(inner=None):
    return optax.apply_if_finite(inner or optax.adam(0.25), 3)


def two_steps(tx, wrap):
    w = jnp.zeros(2, bf16)
    step, start = wrap(training_step(tx, distance_to_two, f32)), (w, tx.init(w))
    end = step(step(start))
    assert types(end) == types(start)
    return end


@eager_and_jit
def test_cured_with_side_effects_once_a_step(wrap):
    calls = []
    tx = optax.chain(before(lambda g: jax.debug.callback(calls.append, g)), guarded())
    with pytest.raises(TypeError, match="cond"):
        two_steps(tx, wrap)
    jax.effects_barrier()
    calls.clear()
    w, _ = two_steps(ss.stabilize(tx, weights="nearest"), wrap)
    jax.effects_barrier()
    assert len(calls) == 2
    assert_close(w, 0.5, atol=0.01)


def test_a_side_effect_in_a_callable_pytree_happens_once():
    calls = []

    def rate(count):
        jax.debug.callback(calls.append, count)
        return 1.0

    schedule = optax.scale_by_schedule(jax.tree_util.Partial(rate))
    two_steps(ss.stabilize(optax.chain(schedule, guarded()), weights="nearest"), jax.jit)
    jax.effects_barrier()
    assert len(calls) == 2


@eager_and_jit
@pytest.mark.parametrize("options", [{}, {"weights": "nearest"}, STOCHASTIC])
@pytest.mark.filterwarnings("ignore:the optimizer asks for half precision")
def test_cured_when_the_optimizer_pins_a_dtype(wrap, options):
    tx = ss.stabilize(guarded(optax.adam(0.25, mu_dtype=bf16)), **options)
    assert_close(two_steps(tx, wrap)[0], 0.5, atol=0.01)


@eager_and_jit
@pytest.mark.parametrize("kind", [TypeError, ValueError, KeyError])
def test_an_unrelated_error_surfaces_as_itself(wrap, kind):
    def fail(_):
        raise kind("my own mistake")

    for tx in before(fail), optax.chain(guarded(), before(fail)):
        with pytest.raises(kind, match="my own mistake") as caught:
            two_steps(ss.stabilize(tx), wrap)
        assert type(caught.value) is kind


@pytest.mark.slow
@eager_and_jit
def test_a_failed_attempt_leaks_nothing(wrap):
    tx = ss.stabilize(optax.chain(before(lambda _: None), guarded()), weights="nearest")
    w, grads = jnp.zeros(2, bf16), jnp.ones(2)
    with jax.checking_leaks():
        wrap(lambda g: tx.update(g, tx.init(w), w))(grads)
    reference = weakref.ref(grads)
    del grads
    gc.collect()
    assert reference() is None


def test_an_unrelated_error_about_none():
    tx = ss.stabilize(optax.GradientTransformation(lambda _: None, lambda g, s, p: (g * p, s)))
    with pytest.raises(TypeError, match="NoneType"):
        tx.update(jnp.ones(2), None)


def test_an_optimizer_that_needs_concrete_values():
    seen = []
    two_steps(ss.stabilize(before(lambda g: seen.append(float(g[0])))), lambda f: f)
    assert seen == [-4, -12]


def test_the_inner_update_is_traced_once_when_it_succeeds():
    traces = []
    tx = optax.chain(before(traces.append), optax.adam(0.25))
    two_steps(ss.stabilize(tx, weights="nearest"), jax.jit)
    assert len(traces) == 1


@eager_and_jit
def test_raise_reports_instead_of_curing(wrap):
    with pytest.raises(ss.DriftError, match=r"mix of dtypes(.|\n)*mu +bfloat16"):
        two_steps(ss.stabilize(guarded(), on_drift="raise", weights="nearest"), wrap)


@pytest.mark.slow
@pytest.mark.parametrize("search", ["zoom", "backtracking"])
@pytest.mark.parametrize(("model", "options"), [(f32, {}), (bf16, {"state_dtype": f32})])
def test_value_fn_sees_the_models_dtype(x64, search, model, options):
    seen = set()

    def loss(w):
        seen.add(w.dtype)
        return distance_to_two(w.astype(f64))

    tx = optax.lbfgs(linesearch=getattr(optax, f"scale_by_{search}_linesearch")(10))
    tx, w = ss.stabilize(tx, **options), jnp.zeros(2, model)
    step = jax.jit(training_step(tx, loss, keywords=LINE_SEARCH))
    w, _ = step(step(step((w, tx.init(w)))))
    assert seen == {jnp.dtype(model)}
    assert_close(w, 2, atol=0.05)


@pytest.mark.slow
def test_value_fn_keeps_its_own_keyword_arguments():
    def loss(w, target):
        assert w.dtype == target.dtype == bf16
        return jnp.sum((w - target) ** 2)

    tx = ss.stabilize(optax.lbfgs(), state_dtype=f32)
    w, target = jnp.zeros(2, bf16), jnp.ones(2, bf16)
    value, grad = jax.value_and_grad(loss)(w, target)
    updates, _ = tx.update(
        grad, tx.init(w), w, value=value, grad=grad, value_fn=loss, target=target
    )
    assert loss(w + updates, target) < value
