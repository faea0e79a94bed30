"""On random drifting steps, each cure that a message names works, and one is named if one does."""

import re

import jax
import jax.numpy as jnp
import pytest
from hypothesis import assume, given, reject, settings
from hypothesis import strategies as st
from jax import lax
from support import bf16, f32, i8, i32, run_counting

import stable_state as ss

pytestmark = pytest.mark.filterwarnings("ignore::stable_state.PrecisionWarning")

X = jnp.full(2, 0.5)
STARTS = [jnp.ones(2, dtype) for dtype in (bf16, f32, i8, i32)] + [jnp.full(2, 1.0)]
# Each computes a leaf's next value from the leaf, from another leaf, and from `x`.
OPERATIONS = {
    "keep": lambda a, b, x: a,
    "scale": lambda a, b, x: a * x,
    "add": lambda a, b, x: a + b,
    "narrow": lambda a, b, x: a.astype(i8),
    "reset": lambda a, b, x: jnp.full(2, 0.0),
    "grow": lambda a, b, x: jnp.concatenate([a, a]),
    "strict": lambda a, b, x: lax.add(a, a.astype(bf16)) * x,
    "cond": lambda a, b, x: lax.cond(x[0] > 0, lambda: a, lambda: b),
    "select": lambda a, b, x: lax.select(x > 0, a * x, a),
    "loop": lambda a, b, x: lax.fori_loop(0, 2, lambda _, c: c * b, a),
}
NAMES = ["carry", "state", "params", "grads", "updates", "opt_state", "env_state"]


def looped(step, carry):
    return lax.scan(lambda c, _: (step(c, X), None), carry, length=2)[0]


CURES = {
    "settle": lambda step, carry: looped(step, ss.settle(step, carry, X)),
    "stabilize_step": lambda step, carry: looped(ss.stabilize_step(step), carry),
    "stabilize_loops": lambda step, carry: ss.stabilize_loops()(looped)(step, carry),
}


def works(function):
    try:
        jax.eval_shape(function)
    except (TypeError, ValueError):
        return False
    return True


def messages(step, carry):
    yield "explain", str(ss.explain(step, carry, X))
    with pytest.raises(AssertionError) as caught:
        ss.testing.assert_carry_invariant(step, carry, X)
    yield "assertion", str(caught.value)
    if works(lambda: step(step(carry, X), X)):
        watched = ss.watch(jax.jit(step), on_drift="raise")
        with pytest.raises(ss.DriftError) as caught:
            watched(watched(carry, X), X)
        yield "watch", str(caught.value)


@settings(max_examples=60)
@given(
    st.sampled_from(NAMES),
    st.lists(st.sampled_from(STARTS), min_size=2, max_size=2),
    st.lists(st.sampled_from(sorted(OPERATIONS)), min_size=2, max_size=2),
)
def test_the_cures_that_a_message_names(name, starts, operations):
    first, second = (OPERATIONS[operation] for operation in operations)
    advance = lambda c, x: {"a": first(c["a"], c["b"], x), "b": second(c["b"], c["a"], x)}
    step = eval(f"lambda {name}, x: advance({name}, x)", {"advance": advance})
    carry = dict(zip("ab", starts, strict=True))
    try:
        assume(ss.explain(step, carry, X))
    except TypeError:  # `lax.add` refuses this start, and no loop or branch is at fault.
        reject()
    working = {cure for cure, run in CURES.items() if works(lambda run=run: run(step, carry))}
    for source, message in messages(step, carry):
        named = {cure for cure in CURES if re.search(rf"stable_state\.{cure}\b", message)}
        assert named <= working and bool(named) == bool(working), message
        assert "stabilize(" not in message
        if source == "watch" and named & {"settle", "stabilize_step"}:
            needs_both = len(re.findall(r"\n  - ", message)) < len(named)
            start = ss.settle(step, carry, X) if "settle" in named else carry
            cured = ss.stabilize_step(step) if needs_both or "settle" not in named else step
            assert run_counting(jax.jit(lambda c, f=cured: f(c, X)), start)[1] <= 1
