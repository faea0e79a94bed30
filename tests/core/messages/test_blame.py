"""Drifting programs. Each marks its culprit line, and no other line may be blamed."""

import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from support import bf16, f32, i8, i32

import stable_state as ss

CORPUS = []


def drifts(start=None):
    """Registers `program(x, wide)`, where `wide` is a float32 argument."""
    return lambda program: CORPUS.append((program, start)) or program


@drifts()
def an_argument(x, wide):
    return x + wide  # culprit


@drifts()
def a_numpy_constant(x, wide):
    x = x * 2
    x = x * np.float32(0.5)  # culprit
    return x + 1


@drifts()
def an_explicit_cast(x, wide):
    x = x.astype(f32)  # culprit
    return x * wide


@drifts()
def after_a_round_trip(x, wide):
    up = x.astype(f32)
    x = jnp.exp(up).astype(bf16)
    return x - wide  # culprit


@drifts()
def beside_a_cast_of_something_else(x, wide):
    other = jnp.ones(3, bf16).astype(f32)
    return x * other  # culprit


@drifts()
def beside_an_unused_cast(x, wide):
    y = x / wide  # culprit
    x.astype(f32).sum()
    return y


@drifts()
def beside_a_mask(x, wide):
    mask = (x > 0).astype(f32)
    return x * mask  # culprit


@drifts()
def beside_a_predicate(x, wide):
    large = x.astype(f32) > wide
    y = x + wide  # culprit
    return jnp.where(large, y, 0)


@drifts()
def beside_an_index(x, wide):
    best = jnp.argmax(x.astype(f32))
    picked = wide[best]
    return x + picked  # culprit


@drifts()
def where(x, wide):
    return jnp.where(x > 0, x, wide)  # culprit


@drifts()
def where_already_cached(x, wide):
    jnp.where(x > 0, x, wide)
    return jnp.where(x > 1, x, wide)  # culprit


@drifts()
def clip(x, wide):
    return jnp.clip(x, -wide, wide)  # culprit


@drifts()
def matmul(x, wide):
    matrix = jnp.outer(wide, wide)
    return matrix @ x  # culprit


@drifts()
def einsum(x, wide):
    return jnp.einsum("i,j->i", x, wide)  # culprit


@drifts()
def preferred_element_type(x, wide):
    square = jnp.eye(3, dtype=bf16)
    return jnp.dot(square, x, preferred_element_type=f32)  # culprit


@drifts()
def concatenate(x, wide):
    joined = jnp.concatenate([x[1:], wide[:1]])  # culprit
    return joined * 2


@drifts()
def inside_jit(x, wide):
    @jax.jit
    def inner(x):
        return x * wide  # culprit

    return inner(x) + 1


@drifts()
def jit_called_twice(x, wide):
    @jax.jit
    def inner(x):
        return jnp.maximum(x, f32(0))  # culprit

    inner(x)
    return inner(x + 1)


@drifts()
def inside_cond(x, wide):
    def scale(x):
        return x * wide  # culprit

    flag = x.astype(f32).sum() > 0
    return lax.cond(flag, scale, lambda _: wide, x)


@drifts()
def inside_scan(x, wide):
    def body(pair, _):
        total = pair[1] + x  # culprit
        return (pair[1], total), None

    return lax.scan(body, (wide, wide), length=3)[0][0]


@drifts()
def in_scans_outputs(x, wide):
    def body(_, pair):
        return None, pair[0] * pair[1]  # culprit

    return lax.scan(body, None, (x, wide))[1]


@drifts()
def inside_while(x, wide):
    def keep_going(total):
        return total.sum() < x.astype(f32).sum()

    def body(total):
        return total + x  # culprit

    return lax.while_loop(keep_going, body, wide)


@drifts()
def before_a_loop(x, wide):
    x = x + wide  # culprit
    return lax.fori_loop(0, 3, lambda _, y: y * 2, x)


@drifts()
def inside_checkpoint(x, wide):
    @jax.checkpoint
    def inner(x):
        return jnp.sin(x) + wide  # culprit

    return inner(x)


@drifts()
def inside_custom_jvp(x, wide):
    @jax.custom_jvp
    def inner(x):
        return x * f32(2)  # culprit

    inner.defjvp(lambda primals, tangents: (inner(*primals), tangents[0] * f32(2)))
    return inner(x)


@drifts()
def inside_custom_vjp(x, wide):
    @jax.custom_vjp
    def inner(x):
        return x * f32(2)  # culprit

    inner.defvjp(lambda x: (inner(x), None), lambda _, g: (g,))
    return jax.nn.relu(inner(x))


@drifts()
def inside_vmap(x, wide):
    def one(a, b):
        return a - b  # culprit

    return jax.vmap(one)(x, wide)


@drifts()
def a_gradient(x, wide):
    gradient = jax.grad(lambda w: jnp.sum(w**2))(wide)
    return x - 0.1 * gradient  # culprit


@drifts()
def in_a_tree_map(x, wide):
    def add(a, b):
        return a + b  # culprit

    return jax.tree.map(add, [x], [wide])[0]


@drifts()
def two_lines(x, wide):
    a = x * wide  # culprit
    b = x.astype(f32)  # culprit
    return a + b


@drifts()
def replaced_by_a_new_array(x, wide):
    return jnp.zeros(3)  # culprit


@drifts(lambda: i32(0))
def a_fraction(n, wide):
    n = n + 1
    return n + 0.5  # culprit


@drifts(lambda: i32(4))
def true_division(n, wide):
    return n / 2  # culprit


@drifts(lambda: jnp.ones((1,), i8))
def a_sum_of_small_integers(n, wide):
    return jnp.sum(n, keepdims=True)  # culprit


@drifts(lambda: jnp.ones(3))
def narrowed(x, wide):
    x = x + wide
    return x.astype(bf16)  # culprit


@drifts(lambda: jnp.ones(3))
def turned_complex(x, wide):
    return jnp.fft.fft(x)  # culprit


@drifts(lambda: 0.0)
def turned_strong(x, wide):
    x = x * 2
    return x + wide[0]  # culprit


@drifts(lambda: f32(0))
def broadcast(x, wide):
    x = x + 1
    x = x * wide  # culprit
    return x - 1


@pytest.mark.parametrize(("program", "start"), CORPUS, ids=[p.__name__ for p, _ in CORPUS])
def test_the_right_line_and_no_other(program, start):
    lines, first = inspect.getsourcelines(program)
    want = {(__file__, first + i) for i, text in enumerate(lines) if "# culprit" in text}
    carry = start() if start else jnp.ones(3, bf16)
    (record,) = ss.explain(program, carry, jnp.ones(3))
    assert {(site.line.file, site.line.number) for site in record.cause.sites} == want
    assert all("# culprit" in site.line.text for site in record.cause.sites)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda c, g: c["x"] * np.float32(2), "by a constant (float32[])"),
        (lambda c, g: 0.9 * c["x"] + 0.1 * g["w"], "by the argument grads['w'] (float32[3])"),
        (lambda c, g: c["x"] * (c["rate"] / 2), "by the leaf carry['rate'] (float32[])"),
        (lambda c, g: c["x"] - jax.grad(lambda w: jnp.sum(w**2))(g["w"]), "by a gradient"),
        (lambda c, g: jnp.where(True, c["x"], g["w"]), "by the argument grads['w']"),
        (lambda c, g: c["x"].astype(f32) * 2, "by an explicit cast"),
        (lambda c, g: c["x"] * (g["w"] > 0).astype(f32), "float32"),
        (lambda c, g: g["w"], "not found\n      replaced by a value whose type comes from the arg"),
    ],
)
def test_the_operand(change, words):
    step = lambda carry, grads: carry | {"x": change(carry, grads)}
    assert words in str(
        ss.explain(step, {"x": jnp.ones(3, bf16), "rate": f32(1)}, {"w": jnp.ones(3)})
    )


def test_a_site_in_a_library_has_the_users_line_too():
    step = lambda w, updates: eqx.apply_updates(w, updates)
    report = ss.explain(step, jnp.ones(2, bf16), jnp.ones(2))
    ((line, user_line),) = report.records[0].cause.sites
    assert "equinox" in line.file
    assert (user_line.file, "apply_updates" in user_line.text) == (__file__, True)
    assert "promoted at equinox/" in str(report)


def test_500_moments_are_one_finding():
    params = [jax.ShapeDtypeStruct((2,), bf16)] * 500
    tx = optax.trace(0.9)
    grads = [jax.ShapeDtypeStruct((2,), f32)] * 500
    report = ss.explain(lambda s, g: tx.update(g, s)[1], jax.eval_shape(tx.init, params), grads)
    assert (len(report.records), len(report.findings)) == (500, 1)
    assert "497 more" in str(report)
    assert len(str(report).splitlines()) < 16  # Four of them are about the cures.


def test_nothing_drifts():
    report = ss.explain(lambda c: (c + 1, None), f32(0), has_aux=True)
    assert not report
    assert str(report) == "nothing drifts"


def test_html_keeps_user_text_as_text():
    key = "<script>alert(1)</script>"
    report = ss.explain(lambda c: {key: c[key] + 0.5 * len("<b>")}, {key: i32(0)})
    page = report._repr_html_()
    assert page.startswith("<table>")
    assert "&lt;script&gt;" in page
    assert "&lt;b&gt;" in page
    assert "<script>" not in page
    assert "<b>" not in page


@pytest.mark.parametrize(
    "fail",
    [
        lambda step: ss.scan(lambda c, _: (step(c), None), i32(0), length=1, on_drift="cast"),
        lambda step: ss.while_loop(lambda c: c < 1, step, i32(0), on_drift="cast"),
        lambda step: ss.fori_loop(0, 1, lambda _, c: step(c), i32(0), on_drift="cast"),
        lambda step: ss.stabilize_step(step)(i32(0)),
        lambda step: ss.stabilize(
            optax.GradientTransformation(lambda _: 0, lambda g, s, p: (g, step(s)))
        ).update(1.0, i32(0)),
        lambda step: ss.testing.assert_carry_invariant(step, i32(0)),
        lambda step: ss.testing.assert_compiles_once(step, i32(0)),
    ],
)
def test_errors_carry_the_line(fail):
    def step(n):
        return n + 0.5

    with pytest.raises((ss.DriftError, AssertionError), match=r"promoted at .*return n \+ 0\.5"):
        fail(step)


def test_a_failure_in_blame_hides_nothing():
    allowed = [0.5]  # a second trace finds it empty
    with pytest.raises(ss.DriftError, match="fraction"):
        ss.fori_loop(0, 1, lambda _, n: n + allowed.pop(), i32(0), on_drift="cast")
