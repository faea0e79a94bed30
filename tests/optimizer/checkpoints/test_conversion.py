import collections
import itertools

import jax
import jax.numpy as jnp
import optax
import pytest
from optax import tree_utils as otu
from support import (
    EIGHT_BIT,
    LINE_SEARCH,
    PROTECTED,
    STOCHASTIC,
    assert_close,
    assert_same_bits,
    bf16,
    distance_to_two,
    f32,
    fixed_step,
    iterate,
    mean,
    protected,
    training_step,
)

import stable_state as ss

BARE = optax.chain(optax.clip(9.0), optax.adam(1e-3))
UNPROTECTED = {
    "f32": {"state_dtype": f32},
    "bf16": {"state_dtype": bf16, "rounding": "nearest"},
    "noisy": STOCHASTIC,
    "8bit": EIGHT_BIT,
}
SETTINGS = {name: ss.stabilize(BARE, weights="nearest", **o) for name, o in UNPROTECTED.items()}
SETTINGS |= {
    name: ss.stabilize(BARE, **PROTECTED[name])
    for name in ("float32-stochastic", "float32-compensated", "8bit-compensated")
}
W = {"w": jnp.linspace(1, 2, 1024).astype(bf16)}
GRADS = {"w": jnp.linspace(1, 2, 1024)}


@pytest.fixture(scope="module")
def after_one_step():
    return {name: fixed_step(tx, GRADS)((W, tx.init(W))) for name, tx in SETTINGS.items()}


@pytest.mark.slow
@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(SETTINGS, 2)))
def test_every_setting_is_told_to_convert_and_converts(old, new, after_one_step):
    (w, state), tx = after_one_step[old], SETTINGS[new]
    with pytest.raises((ss.DriftError, ss.PrecisionWarning), match="convert_state"):
        tx.update(GRADS, state, w)
    want = otu.tree_get(ss.plain_state(state), "nu")["w"]
    state = ss.convert_state(state, tx.init(W))
    assert not ss.diff(tx.init(W), tx.update(GRADS, state, w)[1])
    assert otu.tree_get(state, "count") == 1
    nu = otu.tree_get(ss.plain_state(state), "nu")["w"]
    assert_close(nu, want, rtol=0.13)
    assert_close(mean(nu / want), 1, rtol=0.005)


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
def test_converting_to_the_same_setting_keeps_every_value(name, after_one_step):
    w, state = after_one_step[name]
    for like in SETTINGS[name].init(W), jax.eval_shape(SETTINGS[name].init, W):
        same = ss.convert_state(state, like)
        assert_same_bits(ss.plain_state(same), ss.plain_state(state))
        assert_same_bits(
            fixed_step(SETTINGS[name], GRADS)((w, same))[0],
            fixed_step(SETTINGS[name], GRADS)((w, state))[0],
        )


def test_residuals_change_width(after_one_step):
    w, state = after_one_step["float32-compensated"]
    narrow = ss.convert_state(state, SETTINGS["8bit-compensated"].init(W))
    assert_close(ss.master_weights(w, narrow)["w"], W["w"].astype(f32) - 1e-3, atol=4e-5)


def test_a_bare_state_with_slots_for_integers():
    params, bare = {"w": jnp.ones(2), "n": jnp.arange(2)}, optax.scale_by_adam()
    like = ss.stabilize(bare, **EIGHT_BIT).init(params)
    state = ss.convert_state(bare.update(params, bare.init(params))[1], like)
    assert not ss.diff(like, state)
    assert_close(ss.plain_state(state).mu["w"], 0.1, rtol=0.07)


def test_a_wrapper_inside_another_optimizer():
    bare, nested = (
        optax.chain(optax.clip(9.0), tx)
        for tx in (optax.trace(0.5), ss.stabilize(optax.trace(0.5), **EIGHT_BIT))
    )
    w = jnp.full(4, 1.5)
    want = bare.update(w, bare.init(w))[1]
    assert_same_bits(ss.plain_state(ss.convert_state(want, nested.init(w))), want)
    assert ss.plain_state(want) is want


@pytest.mark.parametrize(
    "other", [optax.trace(0.9).init(jnp.ones(2)), optax.scale_by_rms().init(jnp.ones(1))]
)
def test_another_optimizers_state_is_refused(other):
    with pytest.raises(ss.DriftError, match="same optimizer, on the same parameters"):
        ss.convert_state(other, ss.stabilize(optax.scale_by_rms(), **EIGHT_BIT).init(jnp.ones(2)))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"state_dtype": bf16}, EIGHT_BIT])
def test_schedule_free_evaluation(options):
    def evaluated(tx, w):
        w, state = iterate(training_step(tx, distance_to_two), (w, tx.init(w)), 50)
        return optax.contrib.schedule_free_eval_params(
            ss.plain_state(state), ss.master_weights(w, state)
        )

    bare, w = optax.contrib.schedule_free_adamw(0.01), jnp.ones(512)
    assert_close(
        mean(evaluated(ss.stabilize(bare, **options), w.astype(bf16))),
        mean(evaluated(bare, w)),
        rtol=0.005,
    )


@pytest.mark.slow
@protected
def test_value_and_grad_from_state(options):
    tx, w = ss.stabilize(optax.lbfgs(), **options), jnp.zeros(4, bf16)
    reuse = optax.value_and_grad_from_state(distance_to_two)

    def step(carry):
        w, state = carry
        value, grad = reuse(ss.master_weights(w, state), state=ss.plain_state(state))
        extra = dict(zip(LINE_SEARCH, (value, grad, distance_to_two), strict=True))
        updates, state = tx.update(grad, state, w, **extra)
        return optax.apply_updates(w, updates), state

    assert_close(iterate(step, (w, tx.init(w)), 4)[0], 2, atol=0.02)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"count": 1, "mu": {"w": jnp.ones(2)}}, r"state\.nu\['w'\] is missing"),
        ({"count": 1, "mu": {"w": jnp.ones(2), "v": 1.0}}, r"state\['mu'\]\['v'\] is left over"),
        (
            {"count": 1, "mu": {"w": jnp.ones(3)}},
            r"mu\['w'\] is float32\[3\], and not float32\[2\]",
        ),
    ],
)
def test_a_checkpoint_that_does_not_match_is_told_where(saved, message):
    with pytest.raises(ss.DriftError, match=message):
        ss.convert_state(saved, ss.stabilize(optax.scale_by_adam()).init({"w": jnp.ones(2, bf16)}))


def as_dicts(node):
    """What a checkpointer returns with no template: no classes, and the keys in its own order."""
    if hasattr(node, "_asdict"):
        node = node._asdict()
    if isinstance(node, dict):
        return {key: as_dicts(node[key]) for key in sorted(node)}
    return [as_dicts(x) for x in node] if isinstance(node, tuple) else jax.device_get(node)


def test_codes_find_their_exponents_when_the_fields_are_not_in_alphabetical_order():
    Model = collections.namedtuple("Model", ["weight", "value", "bias"])
    w = Model(*(jnp.full(4, scale, bf16) for scale in (1, 1e-3, 1e-6)))
    tx = ss.stabilize(optax.adam(0.1), state_dtype="8bit", weights="compensated")
    state = iterate(fixed_step(tx, w), (w, tx.init(w)), 3)[1]
    assert_same_bits(ss.convert_state(as_dicts(state), tx.init(w)), state)


def test_more_than_ten_exponents_that_were_saved_under_numbered_keys():
    """Flax saves a tuple as a dict, whose key "10" sorts before "2"."""
    own_bytes = optax.GradientTransformation(lambda _: jnp.zeros(2, jnp.int8), lambda *x: x[:2])
    tx = ss.stabilize(optax.chain(optax.trace(0.5), own_bytes), state_dtype="8bit")
    w = [jnp.full(4, 4.0**i, bf16) for i in range(11)]
    state = iterate(fixed_step(tx, w), (w, tx.init(w)), 2)[1]
    saved = as_dicts(state)
    saved["exponents"] = {str(i): header for i, header in enumerate(saved["exponents"])}
    assert_same_bits(ss.convert_state(saved, tx.init(w)), state)


def test_converting_rounds_with_other_noise_than_the_next_update():
    """A state that keeps its gradient is given one value by conversion and by an update."""
    tx = ss.stabilize(optax.trace(0.0), state_dtype=bf16)
    halfway = jnp.full(4096, 1 + 2**-8, f32)
    converted = ss.convert_state(optax.TraceState(halfway), tx.init(halfway))
    updated = tx.update(halfway, converted, halfway)[1]
    assert_close(mean(converted.inner.trace == updated.inner.trace), 0.5, atol=0.05)


def test_a_random_key_in_the_state_may_come_back_as_its_data():
    keyed = optax.GradientTransformation(
        lambda _: {"key": jax.random.key(0)}, lambda *args: args[:2]
    )
    saved = {"key": jax.random.key_data(jax.random.key(5))}
    assert ss.convert_state(saved, ss.stabilize(keyed).init(W)).inner["key"] == jax.random.key(5)


def test_residuals_move_out_of_a_nested_wrapper():
    nested = optax.chain(ss.stabilize(optax.sgd(1e-3), weights="compensated"))
    w, state = fixed_step(nested, GRADS)((W, nested.init(W)))
    converted = ss.convert_state(state, ss.stabilize(nested).init(W))
    assert_same_bits(ss.master_weights(w, converted), ss.master_weights(w, state))
