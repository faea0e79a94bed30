"""Codes that are parted from their exponents fail loudly."""

import collections

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.flatten_util import ravel_pytree
from support import EIGHT_BIT, assert_close, assert_same_bits, fixed_step, iterate

import stable_state as ss
from stable_state._optimizer.formats import eight_bit

Old = collections.namedtuple("Old", "a b")
New = collections.namedtuple("New", "b a")
GRADS = Old(a=jnp.linspace(1, 2, 64), b=jnp.linspace(1e-4, 2e-4, 64))
REMEDY = "plain_state.*convert_state"


def warmed(tx):
    return iterate(fixed_step(tx, GRADS), (GRADS, tx.init(GRADS)), 20)[1]


def inner_alone(tx):
    return GRADS, tx.init(GRADS)._replace(inner=warmed(tx).inner)


def through_float32(tx):
    flat, unravel = ravel_pytree((GRADS, warmed(tx)))
    return unravel(flat)


def mean_of_replicas(tx):
    return GRADS, jax.tree.map(lambda x: jnp.stack([x, x]).mean(0).astype(x.dtype), warmed(tx))


def fields_swapped(tx):
    is_model = lambda node: isinstance(node, Old)
    swap = lambda node: New(**node._asdict()) if is_model(node) else node
    return jax.tree.map(swap, (GRADS, warmed(tx)), is_leaf=is_model)


@pytest.mark.slow
@pytest.mark.parametrize(
    "mistake", [inner_alone, through_float32, mean_of_replicas, fields_swapped]
)
@pytest.mark.parametrize(
    "bare", [optax.adam(0.1), optax.adagrad(0.1, 1e-9)], ids=["adam", "adagrad"]
)
def test_it_raises_on_concrete_values_and_gives_nan_under_jit(bare, mistake):
    tx = ss.stabilize(bare, **EIGHT_BIT)
    w, state = mistake(tx)
    with pytest.raises(ss.DriftError, match=REMEDY):
        tx.update(w, state, w)
    with pytest.raises(ss.DriftError, match=REMEDY):
        ss.plain_state(state)
    assert jnp.isnan(jax.jit(ss.plain_state)(state)[0][-1].a).any()


def test_exponents_that_became_floats_are_refused():
    tx = ss.stabilize(optax.adam(0.1), **EIGHT_BIT)
    state = tx.init(GRADS)
    with pytest.raises(ss.DriftError, match=f"exponents was cast.*{REMEDY}"):
        jax.jit(tx.update)(GRADS, state._replace(exponents=state.exponents / 1), GRADS)


def test_the_remedy_works_and_the_check_needs_no_callback():
    tx = ss.stabilize(optax.scale_by_adam(), **EIGHT_BIT)
    want = ss.plain_state(warmed(tx))
    state = ss.convert_state(want, tx.init(GRADS))
    assert_close(ss.plain_state(state).nu, want.nu, rtol=0.13)
    assert "callback" not in jax.jit(tx.update).lower(GRADS, state, GRADS).as_text()


def test_renamed_fields_in_the_same_order_keep_their_values():
    tx = ss.stabilize(optax.trace(0.9), **EIGHT_BIT)
    state = warmed(tx)
    renamed = state._replace(
        inner=optax.TraceState({"first": state.trace.a, "second": state.trace.b})
    )
    assert_same_bits(ss.plain_state(renamed).trace["second"], ss.plain_state(state).trace.b)


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("exponent", [0, 127])
def test_a_code_just_above_the_recorded_largest_is_still_a_number(signed, exponent):
    """XLA may compute the codes twice, and find the maximum of the copy that it does not store."""
    codes = jnp.arange(eight_bit.FIRST_CODE, 128 if signed else 256)
    recorded = eight_bit.largest_value(codes - 1, jnp.full_like(codes, exponent), signed)
    headers = eight_bit.HeaderFields(exponent, exponent, 0, recorded).packed()
    values = eight_bit.decode(
        eight_bit.Coded(
            codes.astype("int8" if signed else "uint8"),
            headers,
            eight_bit.scales_of(headers, signed),
        )
    )
    assert jnp.isfinite(values).all()
