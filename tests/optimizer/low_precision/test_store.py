"""`store`, which overrides the format of single leaves."""

import jax
import jax.numpy as jnp
import optax
import pytest
from support import EIGHT_BIT, assert_close, bf16, f32, i8, mean, recorded_warnings, through

import stable_state as ss

PARAMS = {"embed": jnp.ones((4, 32)), "w": jnp.ones((4, 32))}


def formats(**options):
    """The format of mu['embed'], mu['w'], nu['embed'] and nu['w']."""
    tx = ss.stabilize(optax.scale_by_adam(), **options)
    state = jax.eval_shape(lambda: tx.update(PARAMS, tx.init(PARAMS), PARAMS)[1])
    assert not ss.diff(jax.eval_shape(tx.init, PARAMS), state)
    name = lambda x: {1: "8bit", 2: "bf16", 4: "f32"}[x.dtype.itemsize]
    return " ".join(name(field[key]) for field in (state.mu, state.nu) for key in PARAMS)


@pytest.mark.parametrize(
    ("options", "want"),
    [
        (EIGHT_BIT | {"store": {"embed": bf16}}, "bf16 8bit bf16 8bit"),
        (EIGHT_BIT | {"store": {"nu": f32, "embed": bf16}}, "bf16 8bit f32 f32"),
        (EIGHT_BIT | {"store": {"mu": bf16, "w": f32}}, "bf16 f32 8bit f32"),
        ({"state_dtype": bf16, "store": {"mu": "8bit"}}, "8bit 8bit bf16 bf16"),
        ({"store": {"mu": bf16}}, "bf16 bf16 f32 f32"),
        (
            {"store": lambda path, _: "8bit" if path[-1] == jax.tree_util.DictKey("w") else None},
            "f32 8bit f32 8bit",
        ),
    ],
)
def test_the_widest_match_wins(options, want):
    assert formats(**options) == want


def test_it_can_narrow_what_the_library_keeps_wide():
    bare = optax.scale_by_belief()
    assert ss.stabilize(bare, **EIGHT_BIT).init(PARAMS).mu["w"].dtype == bf16
    assert ss.stabilize(bare, **EIGHT_BIT, store={"mu": "8bit"}).init(PARAMS).mu["w"].dtype == i8


def accumulated(**options):
    tx = ss.stabilize(optax.MultiSteps(optax.sgd(1.0), 1000), store={"acc_grads": bf16}, **options)
    grads = jnp.zeros((1000, 2048)).at[:500].set(1.0)
    state, updates = through(tx, grads[0], grads)
    return mean(updates[-1]), state.acc_grads


@pytest.mark.parametrize("options", [{}, {"state_dtype": bf16}, EIGHT_BIT])
def test_a_bf16_accumulator_gives_the_float32_mean_and_resets_to_zero(options):
    update, accumulator = accumulated(**options)
    assert_close(update, -0.5, rtol=0.01)
    assert (accumulator.dtype, accumulator.any()) == (bf16, False)


def test_an_accumulator_that_rounds_to_the_nearest_loses_the_later_gradients():
    assert accumulated(rounding="nearest")[0] < -0.9


def test_widening_the_optimizers_own_dtype_is_said_once():
    tx = ss.stabilize(optax.scale_by_adam(mu_dtype=bf16), state_dtype=f32)
    with recorded_warnings() as caught:
        tx.update(PARAMS, tx.init(PARAMS), PARAMS)
    (warning,) = caught
    assert "store={'mu': jnp.bfloat16}" in str(warning.message)


@pytest.mark.parametrize(
    ("store", "message"),
    [
        ({"embd": bf16}, "'embd'.*The names are.*'embed'"),
        ({"mu": jnp.float16}, r"store\['mu'\] must be"),
        (lambda *_: "4bit", "store's result for state"),
        (["mu"], "must be a dict"),
    ],
)
def test_bad_input(store, message):
    with pytest.raises((TypeError, ValueError), match=message):
        formats(store=store)
