"""Each remedy that a message gives is tried on the program that drew it."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from support import bf16, f16, f32, i8, i32, mesh_of, put, recorded_warnings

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
    "narrower and larger": (f32(0), lambda c: X.astype(i32), False),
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
        assert_carry_invariant(step, settled)
    if "stabilize_step(" in text:
        assert_carry_invariant(ss.stabilize_step(step), start)
    for name in "settle", "loop", "strict loop", "stabilize_step":  # These try nothing.
        assert not re.search(r"settle\(|stabilize_", found.get(name, ""))
        assert name not in found or "stable_state.explain(" in found[name]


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


def watched(function, *calls):
    """Each of `calls` gets the last output, and returns the next arguments."""
    function, output = ss.watch(jax.jit(function), on_drift="raise"), None
    with pytest.raises(ss.DriftError) as caught:
        for call in calls:
            output = function(*call(output))
    return str(caught.value)


def adam_step(tx):
    return lambda memory, grads: tx.update(grads, memory, grads)[1]


def test_stabilize_is_advised_for_optaxs_state_and_for_nothing_else():
    tx = optax.adam(0.1)
    step = lambda c, x: {"state": c["state"] + x, "memory": adam_step(tx)(c["memory"], x)}
    report = ss.explain(step, {"state": X.astype(bf16), "memory": tx.init(X.astype(bf16))}, X)
    advised = {record.drift.path: "stabilize(" in record.remedy for record in report}
    assert not advised.pop("carry['state']")
    assert "carry['memory'][0].mu" in advised and all(advised.values())
    message = watched(lambda state: state * X, lambda _: [bf16(X)], lambda x: [x])
    assert "stabilize(" not in message


@pytest.mark.parametrize("dtype", [f32, bf16])
def test_an_optimizer_that_is_wrapped_is_not_told_to_be_wrapped(dtype):
    tx, w = ss.stabilize(optax.adam(0.1)), X.astype(dtype)
    halving = lambda state: jax.tree.map(lambda x: x.astype(f16) if x.dtype == f32 else x, state)
    report = ss.explain(lambda state: halving(adam_step(tx)(state, w)), tx.init(w))
    assert report and "stabilize(" not in str(report)

    strict = ss.stabilize(optax.adam(0.1), on_drift="raise", weights="nearest")
    with pytest.raises(ss.DriftError, match="leave out on_drift") as caught:
        strict.update(X, strict.init(X.astype(bf16)))
    assert "stabilize(" not in str(caught.value)


def test_a_select_over_optimizer_state():
    def step(old, grads):
        new = adam_step(tx)(old, grads)
        return jax.tree.map(lambda a, b: lax.select(jnp.isfinite(grads).all(), a, b), new, old)

    tx = optax.adam(0.1)
    report = ss.explain(step, tx.init(X.astype(bf16)), X)
    assert report.refused.function == "select" and "lax.select(jnp" in report.refused.site.line.text
    assert "stabilize(tx)" in str(report)


def test_a_step_that_cannot_take_its_own_result_is_not_told_to_start_wider():
    (record,) = ss.explain(lambda c: lax.add(c, bf16(1)) * f32(2), bf16(0))
    assert record.remedy.startswith("cast it back")


def test_both_cures_are_named_if_it_takes_both():
    step, start = lambda c: (c[0] * f32(2), 0.0), (1.0, f32(0))
    (cure,) = ss.explain(step, start).cures
    assert "settle(" in cure and "stabilize_step(" in cure
    assert_carry_invariant(ss.stabilize_step(step), ss.settle(step, start))


def test_trying_a_cure_warns_of_nothing_and_hides_no_later_warning():
    step = jax.jit(lambda total: lax.cond(True, lambda: bf16(0), lambda: total + bf16(1)))
    with recorded_warnings() as caught:
        assert ss.explain(step, 0.0).cures
    assert not caught
    with pytest.warns(ss.PrecisionWarning, match="may stall"):
        ss.settle(step, 0.0)


def test_a_step_that_passes_is_traced_twice_and_no_cure_is_tried():
    traces = []
    assert_carry_invariant(lambda c: traces.append(1) or c, X)
    assert len(traces) == 2


def test_an_uncommitted_start_is_told_only_what_places_it():
    step, start = lambda c, w: c * w, X.astype(bf16)
    w = jax.device_put(X, jax.devices()[0])
    for carry in start, X, jnp.full(3, 1.0):
        with pytest.raises(AssertionError, match="settle") as caught:
            assert_compiles_once(step, carry, w)
        for text in str(caught.value), watched(step, lambda _, c=carry: (c, w), lambda c: (c, w)):
            assert "settle(" in text and "stabilize_" not in text
        assert_compiles_once(step, ss.settle(step, carry, w), w)


def test_settle_is_not_named_for_a_leaf_that_ends_up_sharded():
    step, start, w = lambda c, w: c * w, jnp.ones(4), put(jnp.ones(4), mesh_of(), "d")
    with pytest.raises(AssertionError, match=r"device_put\(start, result.sharding\)") as caught:
        assert_compiles_once(step, start, w)
    assert "settle" not in str(caught.value)
    assert_compiles_once(step, jax.device_put(start, step(start, w).sharding), w)


@pytest.mark.parametrize(
    ("function", "again", "call"),
    [
        (lambda a, b: a * b, lambda a: (a, X), "settle(step, carry, ...)"),
        (lambda a, b: (a * b, 0), lambda out: (out[0], X), "..., has_aux=True)"),
        (lambda a, b: (b, a * b, 0), lambda out: out[1::-1], "*args, carry_argnums=(1, 0))"),
        (lambda a, b: (0, a * b), lambda out: (out[1], X), "...), where carry holds a,"),
    ],
)
def test_watch_spells_a_cure_for_the_form_of_its_function(function, again, call):
    assert call in watched(function, lambda _: (X.astype(bf16), X), again)


def test_settle_is_not_named_for_a_number_that_it_would_not_place():
    step = jax.jit(lambda c, x: {"w": c["w"] - c["rate"] * x, "rate": c["rate"]})
    x = jax.device_put(X, jax.devices()[0])
    with pytest.raises(AssertionError, match="device_put") as caught:
        assert_compiles_once(step, {"w": X, "rate": 0.1}, x)
    assert "settle" not in str(caught.value)


def test_a_python_float_that_turns_bfloat16_is_told_to_average_in_float32():
    step = lambda average: 0.99 * average + 0.01 * bf16(2)
    assert "jnp.asarray(x, jnp.float32)" in str(ss.explain(step, 0.0))
    assert lax.fori_loop(0, 3000, lambda _, c: step(c), jnp.asarray(0.0, jnp.float32)) > 1.99


def test_a_field_that_cannot_be_compared_does_not_hide_the_one_that_changed():
    class Ambiguous:
        __hash__ = None

        def __eq__(self, other):
            raise ValueError("the truth value is ambiguous")

    class Node:
        def __init__(self, mode):
            self.mode, self.table = mode, Ambiguous()

    jax.tree_util.register_pytree_node(Node, lambda x: ((), x.mode), lambda mode, _: Node(mode))
    assert [drift.path for drift in ss.diff(Node("a"), Node("b"))] == [".mode"]
