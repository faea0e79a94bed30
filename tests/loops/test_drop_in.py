"""Our five functions can stand in the place of `lax`'s."""

import gc
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from loop_cases import OURS, every_loop
from support import assert_same_bits, bf16, compilations, f32, i8, i32

import stable_state as ss


def test_cond_with_an_operand_for_each_branch():
    if_true, if_false = lambda x: x + i8(2), lambda pair: pair[0]
    assert_same_bits(ss.cond(True, i8(1), if_true, (f32(5), None), if_false), f32(3))
    assert_same_bits(ss.cond(False, i8(1), if_true, (f32(5), None), if_false), f32(5))
    with compilations() as compiled:
        ss.cond(False, i8(1), if_true, (f32(5), None), if_false)
    assert not compiled


def test_in_the_place_of_lax_nothing_recurses():
    def body(total, x):
        twice = lax.fori_loop(0, 2, lambda _, t: t + x, total)
        once = lax.while_loop(lambda t: t < 0, lambda t: t + x, twice)
        return lax.cond(x > 0, lambda: lax.switch(0, [lambda: once]), lambda: 0), None

    with mock.patch.multiple(lax, **OURS):
        assert_same_bits(lax.scan(body, 0.0, jnp.ones(500, bf16))[0], bf16(1000))


def branching(state, *_):
    return 1.0 if state > 0 else 0.0


@pytest.mark.parametrize(
    "call",
    [
        lambda: ss.scan(branching, 0.0, length=2),
        lambda: ss.fori_loop(0, 2, branching, f32(0)),
        lambda: ss.while_loop(branching, abs, 0.0),
        lambda: ss.while_loop(jnp.isnan, branching, 0.0),
        lambda: ss.cond(True, branching, branching, 0.0),
        lambda: ss.switch(0, [branching, branching], 0.0),
    ],
)
def test_a_tracer_error_names_the_users_function(call):
    with pytest.raises(jax.errors.TracerBoolConversionError, match="function branching at"):
        call()


@every_loop
@pytest.mark.parametrize("start", [lambda: i32(0), lambda: bf16(0), lambda: 0])
def test_a_widened_loop_leaks_no_tracer(loop, start):
    with jax.checking_leaks():
        assert jax.jit(lambda y: loop(ss, lambda c: c + y)(start()))(f32(2)) == 6


def test_a_joined_branch_leaks_no_tracer():
    with jax.checking_leaks():
        assert jax.jit(lambda n, y: ss.cond(n > 0, lambda: n, lambda: y))(i32(1), f32(2)) == 1


def test_a_widened_loop_frees_its_body_at_once():
    body = lambda _, c: c + f32(1)
    reference = weakref.ref(body)
    gc.disable()
    try:
        ss.fori_loop(0, 2, body, bf16(0))
        del body
        if jax.__version_info__ < (0, 7):  # Its own error is in a cycle with the body.
            gc.collect()
        assert reference() is None
    finally:
        gc.enable()


def test_an_error_after_widening_says_what_was_widened():
    step = lambda c: {"i": c["i"] + f32(1), "x": jnp.ones(3)[c["i"]]}
    start = {"i": i32(0), "x": f32(0)}
    for call in (
        lambda: ss.fori_loop(0, 2, lambda _, c: step(c), start),
        lambda: ss.settle(step, start),
    ):
        with pytest.raises(TypeError, match=r"widened carry\['i'\] from int32\[\] to float32"):
            call()
