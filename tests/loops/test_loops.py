import collections
import dataclasses
import gc
import operator
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from loop_cases import as_fori, as_scan, as_while, every_loop, with_and_without_jit
from support import (
    assert_close,
    assert_same_bits,
    bf16,
    compilations,
    f16,
    f32,
    i8,
    i32,
    operations,
    types,
)

import stable_state as ss


def chain(carry):
    a, b, c, d = carry
    return a + b, b + c, c + d, d + f16(0.5)


@pytest.mark.filterwarnings("ignore::stable_state.DriftWarning")
@every_loop
@with_and_without_jit
@pytest.mark.parametrize(
    ("init", "step", "want"),
    [
        (lambda: 0, lambda c: c + f32(0.5), lambda: f32(1.5)),
        (lambda: i8(1), lambda c: c + i32(2), lambda: i8(7)),
        (lambda: f32(1), lambda c: 2, lambda: f32(2)),
        (lambda: f32(1), lambda c: c.reshape(1) + 1, lambda: f32(4)),
        (lambda: jnp.ones(2), lambda c: c.sum(), lambda: jnp.full(2, 8, f32)),
    ],
)
def test_casting_back(loop, mode, init, step, want):
    with mode():
        assert_same_bits(loop(ss, step, on_drift="cast")(init()), want())


@every_loop
@with_and_without_jit
def test_a_chain_of_weak_leaves_reaches_its_fixed_point(loop, mode):
    with mode():
        end = loop(ss, chain)((1, 0, 0, 0))
    assert [float(x) for x in end] == [1, 0.5, 1.5, 1.5]


@every_loop
def test_a_weak_leaf_is_widened_from_its_original_value(loop):
    step = lambda c: (c[0] + bf16(0) + c[1], c[1] + f32(0))
    assert_same_bits(loop(ss, step)((0.1, 0))[0], f32(0.1))


@every_loop
@with_and_without_jit
@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda c: {"n": c["n"] + 0.5}, "fraction"),
        (lambda c: {"n": jnp.stack([c["n"]] * 2)}, "shape"),
        (lambda c: {"n": None}, "structure"),
        (lambda c: c.update(n=c["n"] + 0.5) or c, "fraction"),
    ],
)
def test_refusals(loop, mode, step, message):
    with mode(), pytest.raises(ss.DriftError, match=rf"\['n'\].*{message}"):
        loop(ss, step, on_drift="cast")({"n": i32(0)})


@every_loop
def test_a_python_zero_is_not_blamed_beside_a_real_fault(loop):
    with pytest.raises(ss.DriftError) as caught:
        loop(ss, lambda c: (c[0] + f32(1), 1.0))((0, None))
    assert [drift.before for drift in caught.value.drifts] == ["None"]


@every_loop
@with_and_without_jit
def test_raise(loop, mode):
    with mode():
        for step in (lambda c: c.astype(f16)), (lambda c: 1.0):
            with pytest.raises(ss.DriftError):
                loop(ss, step, on_drift="raise")(f32(0))
        # What `lax` promotes by itself is no repair, nor is a copy of such a leaf.
        step = lambda c: (c[0] + f32(0.5), c[0])
        assert_close(loop(ss, step, on_drift="raise")((0, f32(0))), [1.5, 1])


@every_loop
def test_raise_reports_a_chain(loop):
    with pytest.raises(ss.DriftError, match="explicit dtype"):
        loop(ss, chain, on_drift="raise")((0, 0, 0, 0))


@every_loop
@with_and_without_jit
def test_a_model_rides_along(loop, mode):
    model = eqx.nn.MLP(2, 2, 3, 1, activation=jnp.tanh, key=jax.random.key(0))
    with mode():
        same, x, tag = loop(ss, lambda c: (c[0], c[0](c[1]), c[2]))((model, jnp.ones(2), "tag"))
    assert (same.activation, tag) == (jnp.tanh, "tag")
    assert_close(x, model(model(model(jnp.ones(2)))), atol=1e-6)


def test_non_arrays_in_xs_and_ys():
    body = lambda c, x: (x["f"](c + x["w"]), (c, "label"))
    end, (ys, label) = ss.scan(body, f32(0), {"f": jnp.negative, "w": jnp.ones(2)})
    assert (float(end), ys.tolist(), label) == (0, [0, -1], "label")


@every_loop
def test_the_cache_tells_non_array_leaves_apart(loop):
    @dataclasses.dataclass
    class Unhashable:
        scale: int

    run = loop(ss, lambda c: (c[0], c[0](c[1])))
    assert [float(run((f, f32(2)))[1]) for f in (jnp.negative, jnp.square)] == [-2, 256]
    run, config = loop(ss, lambda c: (c[0], c[1] * c[0].scale)), Unhashable(2)
    assert run((config, f32(1)))[1] == 8
    config.scale = 3
    assert run((config, f32(1)))[1] == 27


@pytest.mark.parametrize(
    ("loop", "transform"),
    [
        (loop, transform)
        for loop in (as_scan, as_while, as_fori)
        for transform in ("jit", "vmap", "jvp", "grad", "checkpoint", "nested")
        if loop is not as_while or transform not in ("grad", "checkpoint")  # no reverse mode in lax
    ],
)
def test_transformations(loop, transform):
    def cube(x):
        step = lambda c: (c[0] * x, c[1] + i32(1), c[2])
        return loop(ss, step)((1, i8(0), jnp.tanh))[0]

    x = f32(2)
    got, want = {
        "jit": lambda: (jax.jit(cube)(x), 8),
        "vmap": lambda: (jax.vmap(cube)(jnp.array([1.0, 2.0])), [1, 8]),
        "jvp": lambda: (jax.jvp(cube, (x,), (x / x,))[1], 12),
        "grad": lambda: (jax.grad(cube)(x), 12),
        "checkpoint": lambda: (jax.grad(jax.checkpoint(cube))(x), 12),
        "nested": lambda: (loop(ss, lambda c: c + cube(x))(0), 24),
    }[transform]()
    assert_close(got, want)


def test_arguments_reach_lax():
    body = lambda c, x: (2 * c + x, c)
    arguments = (0, jnp.arange(4.0), 4, True, 2, True)
    assert_same_bits(ss.scan(body, *arguments), jax.lax.scan(body, *arguments))
    assert_same_bits(ss.scan(body, 0, jnp.zeros(0)), jax.lax.scan(body, 0, jnp.zeros(0)))
    dynamic = jax.jit(lambda n: ss.fori_loop(i32(1), n, lambda i, c: c + i, i8(0)))
    assert_same_bits(dynamic(i32(4)), i32(6))
    assert ss.scan(lambda c, x: [c + x, None], 0, jnp.ones(2)) == [2, None]


@every_loop
@pytest.mark.parametrize(
    ("step", "init"), [(jnp.sin, 1.0), (lambda c: c + f32(1), 0), (chain, (0, 0, 0, 0))]
)
def test_repeated_calls_neither_trace_nor_compile(loop, step, init):
    traces = []
    run = loop(ss, lambda c: traces.append(1) or step(c))
    run(init)
    traces.clear()
    with compilations() as compiled:
        run(init)
    assert (traces, compiled) == ([], [])


@pytest.mark.parametrize(
    "run",
    [
        lambda f: ss.scan(f, 0, jnp.ones(2)),
        lambda f: ss.fori_loop(0, 2, f, (0, 0)),
        lambda f: ss.while_loop(lambda c: c[0] < 0, f, (0, 0)),
    ],
)
def test_the_body_is_not_kept_alive(run):
    def body(*args):
        return args[-1] if isinstance(args[-1], tuple) else (args[0] + 1.5, None)

    reference = weakref.ref(body)
    run(body)
    del body
    gc.collect()
    assert reference() is None


@every_loop
def test_widening_a_chain_leaks_nothing(loop):
    def run(w):
        loop(ss, lambda c: (c[0] + c[1], c[1] + c[2], c[2] + w.sum()))((0, 0, 0))
        return w

    with jax.checking_leaks():
        jax.jit(run)(jnp.ones(2))
    reference = weakref.ref(run(jnp.ones(2)))
    gc.collect()
    assert reference() is None


def test_bodies_that_cannot_be_cached():
    class Add(eqx.Module):
        amount: jax.Array

        def __call__(self, carry, _):
            return carry + self.amount, None

    for body in Add(f32(2)), Add(f32(2)).__call__:
        assert ss.scan(body, 0, length=2)[0] == 4


@every_loop
def test_no_warning_about_a_pass_that_lax_discards(loop):
    step = lambda c: (c[0] + bf16(1), c[0].astype(c[0].dtype))
    assert_same_bits(loop(ss, step)((0.0, bf16(0))), (bf16(3), bf16(2)))


def test_stabilize_step():
    step = ss.stabilize_step(lambda c, x, *, k: (c + k * x, "aux"), has_aux=True)
    carry, aux = step(i8(1), i32(2), k=3)
    assert_same_bits(carry, i8(7))
    assert aux == "aux"
    add = ss.stabilize_step(lambda c, x: (c + x, None), has_aux=True)
    assert jax.lax.scan(add, 0, jnp.full(4, 0.5))[0] == 2
    with pytest.raises(ss.DriftError):
        ss.stabilize_step(lambda c: c + i32(1), on_drift="raise")(i8(0))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ss.scan(lambda c, x: c, f32(0), length=1), TypeError, "pair.*an array"),
        (lambda: ss.scan(lambda c, x: (c, x, x), 0, length=1), TypeError, "pair.*tuple of 3"),
        (lambda: ss.scan(lambda c, x: c, (0, 1), length=1), TypeError, "pair"),
        (lambda: ss.scan(lambda c, x: c, ((0, 1), 1), length=1), TypeError, "pair"),
        (lambda: ss.scan(None, 0, length=1), TypeError, "f must be callable"),
        (lambda: ss.while_loop(True, abs, 0), TypeError, "cond_fun must be callable"),
        (lambda: ss.fori_loop(0, 1, max, 0, on_drift="no"), ValueError, "on_drift"),
        (lambda: ss.stabilize_step(lambda c: (c, 1))({"w": 0}), TypeError, "pass has_aux=True"),
        (lambda: ss.stabilize_step(lambda c: (c, 1))((0, 1)), TypeError, "pass has_aux=True"),
        (lambda: ss.scan(max, 0, length=1, check_values="no"), ValueError, "check_values"),
        (lambda: ss.stabilize_step(abs, on_drift="widen"), ValueError, "settle"),
        (lambda: ss.stabilize_step(abs, has_aux=True)(f32(0)), TypeError, "has_aux=True.*pair"),
        (lambda: ss.stabilize_step(tuple, has_aux=True)((0, 1)), TypeError, "only its carry"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


VALUES = [0, 1.5, True, i8(1), i32(2), f16(0.5), bf16(1.5), f32(0.25)]
TERMS = st.tuples(
    st.sampled_from(["add", "max", "copy"]), st.integers(0, 2), st.integers(0, 2 + len(VALUES))
)
RANDOM_LOOPS = given(
    st.sampled_from([as_scan, as_while, as_fori]),
    st.tuples(*[st.sampled_from([0, 0.0, 1, 0.5, f32(1), i32(1), f16(1)])] * 3),
    st.tuples(TERMS, TERMS, TERMS),
)


def random_step(terms, values=VALUES, add=jnp.add, maximum=jnp.maximum):
    def step(carry):
        pool, functions = [*carry, *values], {"add": add, "max": maximum, "copy": lambda a, b: b}
        # Most leaves build on themselves, as in real loops.
        return tuple(
            functions[f](pool[i if a else 0], pool[b]) for i, (f, a, b) in enumerate(terms)
        )

    return step


def in_python(init, terms):
    """In float64. Every value here is a small multiple of 1/4, which any float holds."""
    step = random_step(terms, [float(x) for x in VALUES], operator.add, max)
    return step(step(step([float(x) for x in init])))


def drops_a_fraction(init, step):
    """Whether the body ever gives a float to a leaf that began as a strong integer."""
    carry = init
    for _ in range(4):
        carry = [jnp.add(old, new) for old, new in zip(carry, step(carry), strict=True)]
    pairs = zip(init, carry, strict=True)
    return any(
        getattr(a, "dtype", None) == i32 and jnp.issubdtype(b.dtype, jnp.floating) for a, b in pairs
    )


@pytest.mark.slow
@settings(max_examples=100)
@RANDOM_LOOPS
def test_random_bodies_against_lax(loop, init, terms):
    traces, step = collections.Counter(), random_step(terms)

    def runner(module):
        options = {"on_drift": "cast"} if module is ss else {}
        return loop(module, lambda c: traces.update([module]) or step(c), **options)

    try:
        want = runner(jax.lax)(init)
    except TypeError:
        if drops_a_fraction(init, step):
            with pytest.raises(ss.DriftError, match="fraction"):
                runner(ss)(init)
            return
        got = runner(ss)(init)
        assert [float(x) for x in got] == list(in_python(init, terms))
        for before, after in zip(init, got, strict=True):
            assert not isinstance(before, jax.Array) or before.dtype == after.dtype
        return
    got = runner(ss)(init)
    assert_same_bits(got, want)
    assert traces[ss] <= traces[jax.lax]
    if types(got) == types(want) and not any(t.weak_type for t in map(jax.typeof, want)):
        ours, theirs = operations(runner(ss), init), operations(runner(jax.lax), init)
        if "reduce_precision" in ours:  # It rounds a float32 sum, which only a total may have.
            pairs = zip(init, want, terms, strict=True)
            assert any(np.isscalar(a) and b.dtype != f32 and t[0] == "add" for a, b, t in pairs)
        else:
            assert ours == theirs


@pytest.mark.slow
@settings(max_examples=80)
@RANDOM_LOOPS
def test_random_bodies_widened_against_python(loop, init, terms):
    got = loop(ss, random_step(terms))(init)
    assert [float(x) for x in got] == list(in_python(init, terms))
    try:
        want = loop(jax.lax, random_step(terms))(init)
    except TypeError:
        return
    assert [float(x) for x in got] == [float(x) for x in want]
    strong = [isinstance(x, jax.Array) for x in init]
    assert not all(strong) or types(got) == types(want)
    if all(strong):
        run = [loop(module, random_step(terms)) for module in (ss, jax.lax)]
        assert operations(run[0], init) == operations(run[1], init)


def test_nested_loops_each_widen():
    def nest(depth):
        if not depth:
            return jnp.int32(100)
        return ss.fori_loop(0, 2, lambda _, n: n + nest(depth - 1), jnp.int8(0))

    assert nest(3) == 800


def test_inner_loops_do_not_take_each_others_types():
    seen = []

    def total(xs):
        return ss.scan(lambda n, x: (n + x, None), jnp.int8(0), xs)[0]

    def body(_, n):
        seen[:] = [total(jnp.ones(2, dtype)) for dtype in (f32, jnp.int16)]
        return n + seen[0]

    assert ss.fori_loop(0, 2, body, jnp.int8(0)) == 4
    assert [x.dtype for x in seen] == [f32, jnp.int16]


@pytest.mark.parametrize("options", [{"check_values": True, "on_drift": "cast"}, {}])
def test_a_restart_checks_the_initial_value(options):
    """`lax` promotes a weak carry only once, so the first leaf makes the loop start again."""
    shift = lambda c, _: ((c[1], c[1] + f32(0.5)), None)
    run = jax.jit(lambda n: ss.scan(shift, (n, 0), length=1, **options))
    assert run(2**24)[0][1] == 0.5
    with pytest.raises(Exception, match="rounded an integer"):
        jax.block_until_ready(run(2**24 + 1))


def test_a_constant_that_does_not_fit_the_carry():
    run = lambda **options: ss.fori_loop(
        0, 1, lambda *_: {"n": -1}, {"n": jnp.uint32(3)}, **options
    )
    with pytest.raises(ss.DriftError, match=r"carry\['n'\] is -1, which does not fit in uint32"):
        run(on_drift="cast")
    assert run()["n"].item() == -1


ENTRY_POINTS = {
    "scan": lambda f, c, **o: ss.scan(lambda c, _: (f(c), None), c, length=1, **o),
    "while_loop": lambda f, c, **o: ss.while_loop(lambda _: False, f, c, **o),
    "fori_loop": lambda f, c, **o: ss.fori_loop(0, 1, lambda _, c: f(c), c, **o),
    "stabilize_step": lambda f, c, **o: ss.stabilize_step(f, **o)(c),
    "cond": lambda f, c, **o: ss.cond(True, f, lambda c: c, c, **o),
    "switch": lambda f, c, **o: ss.switch(0, [lambda c: c, f], c, **o),
    "update": lambda f, c, **o: ss.stabilize(
        optax.GradientTransformation(lambda _: c, lambda g, s, p=None: (g, f(s))), **o
    ).update((), c),
}
POLICIES = {"cond": ["widen", "raise"], "switch": ["widen", "raise"]}
POLICIES |= dict.fromkeys(["stabilize_step", "update"], ("cast", "warn", "raise"))
RESTRUCTURINGS = [
    lambda node: {"Total": node["total"], "n": node["n"]},
    lambda node: {"n": node["n"]},
    lambda node: node | {"extra": node["n"]},
    lambda node: node | {"total": None},
    lambda node: node | {"total": [node["total"]]},
    lambda node: node | {"total": "text"},
    lambda node: tuple(node.values()),
]


@pytest.mark.slow
@settings(max_examples=20)
@given(st.sampled_from(RESTRUCTURINGS), st.sampled_from([0, 0.5, np.int8(1)]), st.booleans())
def test_any_change_of_structure_raises_with_its_path(restructure, start, also_drifts):
    carry = {"a": start, "stats": {"total": jnp.ones(1), "n": start}}

    def step(c):
        return {"a": c["a"] + f32(1) if also_drifts else c["a"], "stats": restructure(c["stats"])}

    for name, run in ENTRY_POINTS.items():
        for on_drift in POLICIES.get(name, ("cast", "warn", "widen", "raise")):
            with pytest.raises(ss.DriftError, match=r"\['stats'\]"):
                run(step, carry, on_drift=on_drift)


def test_an_inner_loop_follows_an_outer_carry_that_is_promoted_to_bf16():
    def body(_, n):
        return ss.fori_loop(0, 2, lambda _, m: m + 0.5, n) + bf16(1)

    total = ss.fori_loop(0, 2, body, 0)
    assert (total, total.dtype) == (4, bf16)
