"""Random loops that `lax` accepts, with totals that are read, copied, branched on and nested."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax
from support import assert_close, bf16, f16, f32, types

import stable_state as ss

STEPS = 600

# Each adds `x` to the total `t` once. `m` is `lax` or `stable_state`.
ADDITIONS = {
    "plain": lambda m, t, x: t + x,
    "where": lambda m, t, x: jnp.where(x > 0, x + t, 0),
    "reset": lambda m, t, x: m.cond(x < 0, lambda: 0 * x, lambda: t + x),
    "switch": lambda m, t, x: m.switch(jnp.int32(x > 0), [lambda t: t - x, lambda t: t + x], t),
    "nested scan": lambda m, t, x: m.scan(lambda t, y: (t + y, t), t, jnp.stack([x, x]) / 2)[0],
    "nested while": lambda m, t, x: m.while_loop(
        lambda c: c[1] < 2, lambda c: (c[0] + x / 2, c[1] + 1), (t, 0)
    )[0],
    "jitted": lambda m, t, x: jax.jit(jax.checkpoint(jnp.add))(t, x),
    "widened": lambda m, t, x: (t + x).astype(f32),
}
# Each computes another leaf from its old value, and from the total before and after the step.
READERS = {
    "previous": lambda m, own, old, new, x: (old + 0 * x).astype(own.dtype),
    "peak": lambda m, own, old, new, x: lax.max(own, new.astype(own.dtype)),
    "branch": lambda m, own, old, new, x: m.cond(new > 9, lambda: own, lambda: own + x),
    "log": lambda m, own, old, new, x: lax.dynamic_update_slice(own[None], (old + x)[None], [0])[0],
    "time": lambda m, own, old, new, x: m.fori_loop(0, 2, lambda _, h: jnp.tanh(h + old), own),
    "change": lambda m, own, old, new, x: (new - old).astype(own.dtype),
}


def run(module, kind, addition, readers, start, term, decay):
    """Returns the total and the number of steps. A `while_loop` stops if the total stops."""

    def step(carry):
        total, _, x, others, count = carry
        new = ADDITIONS[addition](module, total, x)
        others = [
            READERS[r](module, own, total, new, x) for r, own in zip(readers, others, strict=True)
        ]
        return new, (total + 0 * x).astype(x.dtype), x * decay, others, count + 1

    init = start, 0 * term - 1, term, [0 * term] * len(readers), 0
    if kind == "scan":
        return module.scan(lambda c, _: (step(c), None), init, length=STEPS)[0]
    if kind == "fori_loop":
        return module.fori_loop(0, STEPS, lambda _, c: step(c), init)
    return module.while_loop(lambda c: (c[0] != c[1]) & (c[4] < 10 * STEPS), step, init)


@pytest.mark.slow
@settings(max_examples=80)
@given(
    st.sampled_from(["scan", "fori_loop", "while_loop"]),
    st.sampled_from(sorted(ADDITIONS)),
    st.lists(st.sampled_from(sorted(READERS)), max_size=2),
    st.sampled_from([0, 0.0, 0.1]),
    st.sampled_from([bf16(1.5), f16(1.5), bf16(0.3)]),
    st.sampled_from([1.0, 0.75]),
)
def test_ours_accepts_each_ends_when_it_does_and_returns_its_dtypes(
    kind, addition, readers, start, term, decay
):
    loop = kind, addition, readers, start, term, decay
    try:
        want = run(lax, *loop)
    except TypeError:
        assume(False)
    got = run(ss, *loop)
    assert types(got, weak=False) == types(want, weak=False)

    steps = int(got[4])
    assert steps <= 1.5 * want[4] + 2
    terms = lax.scan(lambda x, _: (x * decay, x), term, length=steps)[1]
    assert_close(got[0], start + np.asarray(terms, np.float64).sum(), 0.005)
