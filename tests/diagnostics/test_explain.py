"""Steps that are harder to trace. The lines that `explain` blames are tested under `blame/`."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from support import bf16, f32, i32

import stable_state as ss
from stable_state.testing import assert_carry_invariant, assert_compiles_once


@pytest.mark.parametrize(
    "wrap", [lambda f: f, lambda f: jax.jit(f, static_argnames=("size", "training"))]
)
def test_keyword_and_static_arguments(wrap):
    @wrap
    def step(w, size, *, grads, training):
        return w + grads[:size].sum() if training else w

    arguments = {"grads": jnp.ones(4), "training": True}
    assert ss.explain(step, bf16(0), 2, **arguments).records[0].cause.operand.path == "grads"
    for check in assert_carry_invariant, assert_compiles_once:
        check(step, f32(0), 2, **arguments)
        with pytest.raises(AssertionError, match="by the argument grads"):
            check(step, bf16(0), 2, **arguments)


@pytest.mark.parametrize("check", [assert_carry_invariant, assert_compiles_once])
@pytest.mark.parametrize(
    "step", [lambda w, s: (w, s, 0.0), lambda w, s: (w, s), lambda w, s: w["w"].sum()]
)
def test_a_function_that_is_no_step_is_pointed_to_watch(check, step):
    with pytest.raises(AssertionError, match=r"stable_state\.watch"):
        check(step, {"w": jnp.ones(2)}, f32(0))


def test_explain_points_to_watch_too():
    assert "stable_state.watch" in str(ss.explain(lambda w, s: (w, s, 0.0), f32(0), f32(0)))
    an_ordinary_drift = ss.explain(lambda n: n + 0.5, i32(0))
    assert "stable_state.watch" not in str(an_ordinary_drift)


INNER = {
    "scan": lambda n: lax.scan(lambda c, _: (c + 0.5, None), n, length=2)[0],
    "while_loop": lambda n: lax.while_loop(lambda c: c < 2, lambda c: c + 0.5, n),
    "fori_loop": lambda n: lax.fori_loop(0, 2, lambda _, c: c + 0.5, n),
    "cond": lambda n: lax.cond(n > 0, lambda: n, lambda: 0.5),
    "switch": lambda n: lax.switch(n.astype(i32), [lambda: n, lambda: 0.5]),
}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("name", INNER)
def test_an_inner_lax_call_that_raises(name, wrap):
    report = ss.explain(wrap(INNER[name]), i32(0))
    assert report
    assert report.refused.site.line.number == INNER[name].__code__.co_firstlineno
    for text in str(report), report._repr_html_():
        assert "stable_state.stabilize_loops()" in text
        assert "float32[]" in text
    with pytest.raises(AssertionError, match=f"jax.lax.{name} refuses"):
        assert_carry_invariant(INNER[name], i32(0))


def test_a_cond_inside_an_optimizer():
    tx, w = optax.apply_if_finite(optax.trace(0.9), 1), jnp.ones(2, bf16)
    report = ss.explain(lambda s: tx.update(jnp.ones(2), s)[1], tx.init(w))
    assert "stabilize(tx)" in report.refused.remedy


def test_any_other_error_surfaces_as_itself():
    with pytest.raises(TypeError, match="has no len"):
        ss.explain(lambda n: lax.fori_loop(0, 2, lambda _, c: len(5), n), i32(0))


def test_a_weak_boolean_gets_its_line():
    def step(done, x):
        scaled = x * 2
        return scaled > 0.5

    (record,) = ss.explain(step, jnp.array(True), 1.0).records
    assert [site.line.text for site in record.cause.sites] == ["return scaled > 0.5"]


def test_a_step_compiled_ahead_of_time():
    compiled = lambda step: jax.jit(step, donate_argnums=0).lower(carry).compile()
    carry = {"w": jnp.ones(2, bf16)}
    assert_compiles_once(compiled(lambda c: {"w": c["w"] * 2}), carry)
    with pytest.raises(AssertionError, match=r"another program.*dtype\n\n  carry\['w'\]"):
        assert_compiles_once(compiled(lambda c: {"w": c["w"] * f32(2)}), carry)
