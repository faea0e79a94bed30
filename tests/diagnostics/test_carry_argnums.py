"""Steps as people write them. `integration/test_flax.py` has those of Flax."""

import collections

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from support import bf16, eager_and_jit, f32, i32, mesh_of, put

import stable_state as ss
from stable_state.testing import assert_carry_invariant, assert_compiles_once

KEY = jax.random.key(0)
every_check = pytest.mark.parametrize("check", [assert_carry_invariant, assert_compiles_once])


def equinox_step(tx):
    def make_step(model, opt_state, x, key):
        value, grads = eqx.filter_value_and_grad(lambda m: m(x, key=key).sum())(model)
        updates, opt_state = tx.update(jax.tree.map(f32, grads), opt_state, model)
        return eqx.apply_updates(model, updates), opt_state, value

    model = eqx.nn.Sequential([eqx.nn.MLP(3, 2, 4, 1, dtype=bf16, key=KEY), eqx.nn.Dropout(0.1)])
    return make_step, (model, tx.init(eqx.filter(model, eqx.is_array)), jnp.ones(3, bf16), KEY)


@every_check
@pytest.mark.parametrize("wrap", [lambda f: f, eqx.filter_jit])
def test_the_usual_step_of_equinox(check, wrap):
    step, arguments = equinox_step(ss.stabilize(optax.adam(0.1)))
    check(wrap(step), *arguments, carry_argnums=(0, 1))
    step, arguments = equinox_step(optax.adam(0.1))
    with pytest.raises(AssertionError, match=r"\n  opt_state\[0\]\.mu\.layers") as caught:
        check(wrap(step), *arguments, carry_argnums=(0, 1))
    assert "settle(" in str(caught.value)
    settled = ss.settle(wrap(step), *arguments, carry_argnums=(0, 1))
    check(wrap(step), *settled, *arguments[2:], carry_argnums=(0, 1))


@pytest.mark.parametrize(
    ("step", "numbers", "paths"),
    [
        (lambda x, w, n: (w + x, n), (1, 2), ["w"]),
        (lambda x, w, n: [n + x, w, "aux"], (-1, 1), ["n"]),
        (lambda x, w, n: w + x, 1, ["w"]),
        (lambda x, w, n: (w + x, {"loss": x}), [1], ["w"]),
    ],
)
def test_which_arguments_are_carried(step, numbers, paths):
    report = ss.explain(step, f32(1), bf16(0), i32(0), carry_argnums=numbers)
    assert [drift.path for drift in report.drifts] == paths
    assert report.records[0].cause.operand.path == "x"


def test_one_carried_tuple_with_or_without_aux():
    for step in lambda pair: pair, lambda pair: (pair, 0.0):
        assert_carry_invariant(step, (f32(0), i32(0)), carry_argnums=0)


def test_bad_input():
    for numbers in 2, (), (0, 0), ("w",):
        with pytest.raises(ValueError, match="carry_argnums must be"):
            ss.explain(lambda w, n: (w, n), 0.0, 0, carry_argnums=numbers)
    with pytest.raises(TypeError, match="does not return n"):
        ss.explain(lambda w, n: w, 0.0, 0, carry_argnums=(0, 1))


def test_a_python_counter_under_filter_jit_compiles_on_every_call():
    make_step = eqx.filter_jit(lambda w, n, x: (w - x / (n + 1), n + 1, w.sum()))
    adapter, w = lambda carry, x: make_step(*carry, x)[:2], jnp.ones(3)
    for _ in range(2):  # The second time, every program is in the cache.
        with pytest.raises(AssertionError, match=r"carry\[1\]   0 -> 1"):
            assert_compiles_once(adapter, (w, 0), w)
        with pytest.raises(AssertionError, match=r"\n  n   0 -> 1"):
            assert_compiles_once(make_step, w, 0, w, carry_argnums=(0, 1))
    assert_compiles_once(adapter, ss.settle(adapter, (w, 0), w), w)


def test_a_jit_that_is_made_inside_the_step_is_part_of_its_one_program():
    assert_compiles_once(lambda c: (jax.jit(lambda w: w / 2)(c[0]), c[1] + 1), (jnp.ones(3), 0))


def test_steps_that_only_call_a_jitted_helper_compile_once():
    halve = jax.jit(lambda w, n: w / (n + 2))
    assert_compiles_once(lambda c: (halve(*c), c[1] + 1), (jnp.ones(3), 0))
    looping = lambda w: jax.lax.fori_loop(0, 2, lambda n, w: halve(w, n), halve(w, 0))
    assert_compiles_once(looping, jnp.ones(3))
    solving = lambda w: jax.scipy.sparse.linalg.cg(lambda v: 2 * v, halve(w, 0))[0]
    assert_compiles_once(solving, jnp.ones(3))
    assert_compiles_once(lambda w: jax.checkpoint(looping)(halve(w, 0)), jnp.ones(3))


Result = collections.namedtuple("Result", "w n loss")


@every_check
@pytest.mark.parametrize(
    ("pack", "has_aux"),
    [
        (Result, False),
        (lambda w, n, loss: ((w, n), loss), True),
        (lambda w, n, loss: (Result(w, n, loss), {}), True),
        (lambda *results: results, True),
    ],
)
def test_the_forms_in_which_arguments_come_back(check, pack, has_aux):
    step = lambda w, n: pack(w * f32(2), n + 1, w.sum())
    check(step, jnp.ones(3), i32(0), carry_argnums=(0, 1), has_aux=has_aux)
    with pytest.raises(AssertionError, match=r"\n  w   bfloat16\[3\] -> float32"):
        check(step, jnp.ones(3, bf16), i32(0), carry_argnums=(0, 1), has_aux=has_aux)


def test_a_named_tuple_that_is_the_carried_argument():
    report = ss.explain(lambda r: r._replace(loss=r.w), Result(f32(0), 0, None), carry_argnums=0)
    assert [drift.path for drift in report.drifts] == ["r.loss"]


@pytest.mark.skipif(not hasattr(jax, "new_ref"), reason="older JAX has no refs")
@eager_and_jit
def test_a_ref_is_copied_whether_or_not_it_is_carried(wrap):
    def step(carried, other):
        carried[...] += 1
        other[...] += 1

    refs = jax.new_ref(f32(0)), jax.new_ref(f32(0))
    assert_compiles_once(wrap(step), *refs, carry_argnums=0)
    assert [ref[...] for ref in refs] == [0, 0]


@pytest.mark.parametrize("jit", [jax.jit, eqx.filter_jit])
def test_watch_names_a_python_number_that_came_back_as_an_array_on_the_mesh(jit):
    step = lambda state: {"w": state["w"] / 2, "step": jnp.asarray(state["step"]) + 1}
    state = {"w": put(jnp.ones(4), mesh_of(), "d"), "step": 0}
    watched = ss.watch(jit(step), on_drift="raise")
    with pytest.raises(ss.DriftError, match=r"(?s)state\['step'\].*settle"):
        watched(watched(state))
    watched = ss.watch(jit(lambda state: step(state)), on_drift="raise")
    assert watched(watched(ss.settle(step, state)))["step"] == 2


@every_check
def test_a_step_that_returns_its_loss_first_is_told_what_to_do(check):
    def step(params, state, x):
        return x.sum(), params, state

    arguments = {"w": jnp.ones(3)}, (jnp.ones(2),), jnp.ones(3)
    with pytest.raises(AssertionError, match=r"pass lambda \*args: step\(\*args\)\[1:\]"):
        check(step, *arguments, carry_argnums=(0, 1))
    check(lambda *args: step(*args)[1:], *arguments, carry_argnums=(0, 1))
