import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from support import (
    assert_close,
    assert_same_bits,
    bf16,
    eager_and_jit,
    f16,
    f32,
    i8,
    i32,
    mesh_of,
    put,
    run_counting,
    types,
)

import stable_state as ss


@pytest.mark.parametrize(
    ("init", "step", "want"),
    [
        (0, lambda c: c * f16(1), f16(0)),
        (0, lambda c: c + f16(1), f32(0)),
        (0.5, lambda c: c * f32(1), f32(0.5)),
        (1, lambda c: c + 0.5, 1.0),
        (i8(3), lambda c: c + i32(1), i32(3)),
        (bf16(3), lambda c: c + f16(1), f32(3)),
        (2, lambda c: c + jnp.ones((2, 3)), jnp.full((2, 3), 2, f32)),
        (jnp.arange(3), lambda c: c.reshape(3, 1), jnp.arange(3).reshape(3, 1)),
        (None, lambda c: {"a": jnp.ones(2, i8)}, {"a": jnp.zeros(2, i8)}),
        ({"a": {}}, lambda c: {"a": {"b": f16(1)}}, {"a": {"b": f16(0)}}),
        (i8(3), lambda c: c.astype(jnp.uint8).astype(jnp.int16), jnp.int16(3)),
        ((None, 1), lambda c: (c[1], c[1] * f16(1)), (f16(0), f16(1))),
        ([0] * 30, lambda c: [*c[1:], c[-1] * f16(1)], [f16(0)] * 30),
    ],
)
def test_least_widening(init, step, want):
    for settled in ss.settle(step, init), jax.jit(lambda: ss.settle(step, init))():
        assert_same_bits(settled, want)
    settled = ss.settle(step, init)
    assert types(settled) == types(want) == types(step(settled))


def test_settled_leaves_are_untouched():
    carry = {"w": jnp.ones(2), "f": jnp.tanh, "n": 0, "none": None}
    settled = ss.settle(lambda c, x: (c, x), carry, "static", has_aux=True)
    assert all(settled[name] is carry[name] for name in carry)


def test_a_leaf_reset_to_a_python_scalar_stays_strong():
    assert types(ss.settle(lambda c: 0.0, f32(1))) == types(f32(1))


def test_a_slot_for_a_key():
    key = ss.settle(lambda _: jax.random.key(1), None)
    assert key.dtype == jax.random.key(1).dtype
    assert_close(jax.random.key_data(key), 0)


@eager_and_jit
@pytest.mark.parametrize(
    ("combine", "want"),
    [
        (lambda slot, x: x, 4),
        (lambda slot, x: slot + x, 9),
        (lambda slot, x: jnp.where(x > 0, x + slot, slot), 9),
        (jnp.minimum, None),
        (jnp.multiply, None),
        (lambda slot, x: 0.9 * slot + 0.1 * x, None),
        (lambda slot, x: jnp.where(x < slot, x, slot), None),
        (lambda slot, x: jnp.where(slot > 0, slot + x, slot), None),
        (lambda slot, x: slot, None),
    ],
)
def test_an_empty_slot_starts_from_zero_only_if_that_changes_no_result(wrap, combine, want):
    step = wrap(lambda c, x: {"best": x if c["best"] is None else combine(c["best"], x)})
    if want is None:
        with pytest.raises(ss.DriftError, match=r"start for carry\['best'\] \(float32\[\]\)"):
            ss.settle(step, {"best": None}, f32(1))
    else:
        start = ss.settle(step, {"best": None}, f32(1))
        assert functools.reduce(step, jnp.array([3.0, 2.0, 4.0]), start)["best"] == want


def test_a_slot_that_is_read_before_it_is_overwritten_needs_a_start():
    step = lambda last, x: (x, 0.0 if last is None else x - last)
    with pytest.raises(ss.DriftError, match="Give it a start"):
        ss.settle(step, None, f32(1), has_aux=True)


def test_keyword_arguments():
    assert_same_bits(ss.settle(lambda c, *, x: c * x, bf16(1), x=f32(2)), f32(1))


def test_abstract_carry():
    settled = ss.settle(lambda c: (c[0] * f32(1), c[0]), (jax.ShapeDtypeStruct((2,), bf16), None))
    assert settled == (jax.ShapeDtypeStruct((2,), f32),) * 2


@pytest.mark.parametrize(
    ("start", "grow"),
    [
        (jnp.ones(1), lambda x: jnp.concatenate([x, x])),
        (jnp.ones(1), lambda x: x[None]),
        (None, lambda x: [x]),
        ({}, lambda x: x | {str(len(x)): 0}),
        (jnp.ones(2), lambda x: x.sum()),
        (f32(1), lambda x: None),
        ("a", lambda x: x + "a"),
    ],
)
def test_a_carry_that_never_settles(start, grow):
    with pytest.raises(ss.DriftError, match=r"never settles(.|\n)*carry\['x'\]"):
        ss.settle(lambda c: {"x": grow(c["x"]), "ok": c["ok"]}, {"x": start, "ok": 1})


@pytest.mark.parametrize("start", [i32(1001), 1001, 0.1, jnp.int16(1001), i32(100_000)])
@pytest.mark.parametrize("operand", [bf16(1), f16(1)])
def test_widening_changes_no_value(start, operand):
    for settle in ss.settle, jax.jit(ss.settle, static_argnums=0):
        assert settle(lambda c: c * operand, start).astype(f32) == f32(start)


def test_a_python_float_that_the_step_replaces_with_a_narrow_one():
    assert_same_bits(ss.settle(lambda _: bf16(1), 0.5), bf16(0.5))
    with pytest.warns(ss.PrecisionWarning, match="which is rounded"):
        assert_same_bits(ss.settle(lambda _: bf16(1), 0.1), bf16(0.1))


def test_an_integer_that_no_float_holds(monkeypatch):
    settle = lambda n: ss.settle(lambda c: c * f32(1), n)
    with pytest.raises(Exception, match="rounded an integer"):
        jax.block_until_ready(jax.jit(settle)(i32(2**24 + 1)))
    monkeypatch.setattr("equinox.branched_error_if", None)  # as if EQX_ON_ERROR were off
    with pytest.raises(Exception, match="rounded an integer"):
        settle(i32(2**24 + 1))


def test_in_64_bit_mode_a_float_holds_it(x64):
    assert ss.settle(lambda c: c * f32(1), i32(2**24 + 1)).item() == 2**24 + 1


def test_forgotten_has_aux():
    with pytest.raises(TypeError, match="pass has_aux=True"):
        ss.settle(lambda c: ({"slot": 1.0}, 2.0), {"slot": None})


def test_a_narrower_result_is_accepted_as_the_loops_accept_it():
    assert_same_bits(ss.settle(lambda c: c.astype(bf16), f32(0.1)), f32(0.1))
    settled = ss.settle(lambda _, n: jnp.stack([n, n]), f32(0), i32(1))
    assert_same_bits(settled, jnp.zeros(2))


@pytest.mark.parametrize("jit", [jax.jit, eqx.filter_jit])
def test_a_python_number_that_changes_becomes_an_array_beside_the_others(jit):
    step = lambda c: c | {"w": c["w"] / 2, "step": c["step"] + 1}
    carry = ss.settle(step, {"w": put(jnp.ones(4), mesh_of(), "d"), "step": 0})
    end, compiled = run_counting(jit(step), carry)
    assert (end["step"], compiled) == (3, 1)


def test_a_python_number_that_the_step_needs_the_value_of_stays_as_it_is():
    step = lambda c: c | {"w": c["w"] + jnp.ones(c["width"])}
    settled = ss.settle(step, {"w": bf16(0), "width": 3})
    assert type(settled["width"]) is int
    assert_same_bits(settled["w"], jnp.zeros(3))


def test_a_slot_may_be_passed_on_before_it_is_overwritten_or_counted_into():
    def step(carry):
        counts = jnp.zeros(3) if carry["counts"] is None else carry["counts"]
        return jax.lax.stop_gradient(carry) | {"last": f32(1), "counts": counts.at[1].add(1)}

    settled = ss.settle(step, {"last": None, "counts": None})
    assert_same_bits(settled, {"last": f32(0), "counts": jnp.zeros(3)})


def test_a_start_is_not_committed_to_the_mesh_of_the_arguments():
    x = put(jnp.ones(4), mesh_of(), "d")
    step = jax.jit(jnp.add, in_shardings=(x.sharding, x.sharding))
    assert_close(step(ss.settle(step, jnp.zeros(4), x), x), 1)
