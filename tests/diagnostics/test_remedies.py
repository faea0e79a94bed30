"""Each remedy that a message gives is tried on the program that drew it."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import bf16, f32, i8, i32

import stable_state as ss
from stable_state.testing import assert_carry_invariant, assert_compiles_once

X = jnp.ones(3)
# The start, the step, and whether `settle` can cure it.
PROGRAMS = {
    "wider": (bf16(0), lambda c: c * f32(2), True),
    "higher kind": (i32(0), lambda c: c + f32(0.5), True),
    "weak": (0.0, lambda c: c * f32(2), True),
    "narrower": (i32(0), lambda c: c.astype(i8), False),
    "reset": (f32(0), lambda c: 0.0, False),
    "flag": (False, lambda c: c + i32(1), False),
    "forgotten mean": (f32(0), lambda c: 0.9 * c + X, True),
    "narrower and larger": (f32(0), lambda c: X.astype(i32), True),
    "stray mean": (X, lambda c: c.mean(), False),
    "growing": (X[:1], lambda c: jnp.concatenate([c, c]), False),
    "other shape": (X, lambda c: c[:2], False),
    "new key": ({"w": X}, lambda c: c | {"norm": c["w"].sum()}, True),
    "filled slot": ({"last": None}, lambda c: {"last": X}, True),
    "ever more keys": ({}, lambda c: c | {str(len(c)): X}, False),
    "lost key": ({"w": X, "n": X}, lambda c: {"w": c["w"]}, False),
}


def loop(module, step, start, **options):
    return module.fori_loop(0, 2, lambda _, carry: step(carry), start, **options)


CALLS = {
    "assert_carry_invariant": assert_carry_invariant,
    "assert_compiles_once": assert_compiles_once,
    "loop": lambda step, start: loop(ss, step, start),
    "strict loop": lambda step, start: loop(ss, step, start, on_drift="raise"),
    "stabilize_step": lambda step, start: ss.stabilize_step(step)(start),
    "settle": ss.settle,
}


def messages(step, start):
    found = {"explain": str(ss.explain(step, start))}
    for name, call in CALLS.items():
        try:
            call(step, start)
        except (AssertionError, ss.DriftError) as error:
            found[name] = str(error)
    return found


@pytest.mark.parametrize("name", PROGRAMS)
def test_what_a_message_advises_works(name):
    start, step, is_settled = PROGRAMS[name]
    found = messages(step, start)
    assert ("settle(" in found["explain"]) == is_settled
    text = "\n".join(found.values())
    if "settle(" in text:
        settled = ss.settle(step, start)
        assert not ss.diff(settled, loop(ss, step, settled))
    if "stabilize_step(" in text:
        assert_carry_invariant(ss.stabilize_step(step), start)
    assert "settle(" not in found.get("settle", "")


@pytest.mark.parametrize("name", ["forgotten mean", "new key", "lost key", "growing", "stray mean"])
def test_a_new_shape_or_structure_has_its_line_and_its_likely_slip_first(name):
    start, step, _ = PROGRAMS[name]
    for text in messages(step, start).values():
        before_settle = text.partition("settle(")[0]
        # No line makes a lost key, so a loop names the line at which its own body returns.
        line = "" if name == "lost key" else f"{step.__code__.co_firstlineno} "
        assert f"test_remedies.py:{line}" in before_settle
        assert "reduction" in before_settle or "same containers" in before_settle


@pytest.mark.parametrize("name", PROGRAMS)
def test_stabilize_loops_is_advised_only_where_it_works(name):
    start, step, _ = PROGRAMS[name]
    inside = lambda x: x + 0 * sum(jnp.sum(y) for y in jax.tree.leaves(loop(lax, step, start)))
    report = ss.explain(inside, f32(0))
    if report:
        assert "settle(" not in str(report) and report.drifts
        try:
            ss.stabilize_loops()(inside)(f32(0))
        except ss.DriftError:
            assert "stabilize_loops" not in str(report)
        else:
            assert "stabilize_loops" in str(report)
    else:
        assert name in ("weak", "reset")  # `lax` accepts these.


@pytest.mark.parametrize("check", [assert_carry_invariant, assert_compiles_once])
def test_an_assertion_names_the_line_inside_a_loop(check):
    def body(_, h):
        promoted = h * f32(2)
        return promoted

    step = lambda h: lax.fori_loop(0, 2, body, h)
    with pytest.raises(AssertionError, match=r"promoted = h \* f32"):
        check(step, bf16(1))
    with pytest.raises(TypeError, match=r"stable_state\.explain"):
        ss.settle(step, bf16(1))
