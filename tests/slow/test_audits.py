import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from support import PROTECTED, STOCHASTIC, bf16, f32

import stable_state as ss


def test_lbfgs_has_weak_leaves_and_the_cure_works():
    model = eqx.nn.MLP(2, "scalar", 5, 1, key=jax.random.key(0))
    params, static = eqx.partition(model, eqx.is_array)
    loss = lambda p: eqx.combine(p, static)(jnp.ones(2)) ** 2
    report = ss.audit(optax.lbfgs(), params, loss=loss)
    assert report.rows[0].mix == "as given"
    assert ("weak_type",) in {drift.changes for drift in report.rows[0].drifts}
    assert not ss.audit(ss.stabilize(optax.lbfgs(), **report.options), params, loss=loss)


@pytest.mark.parametrize("setting", ["bfloat16-stochastic", "int8-compensated"])
@pytest.mark.parametrize("make", [optax.adamw, optax.lion])
def test_the_protected_settings_are_clean(make, setting):
    params = {"w": jnp.ones((9, 9), bf16), "b": jnp.ones(3, bf16)}
    report = ss.audit(ss.stabilize(make(1e-5), **PROTECTED[setting]), params)
    assert not report, report


def own(init, update):
    """An optimizer that nothing but its values can tell anything about."""
    return optax.GradientTransformation(init, lambda g, s, p=None: update(g, s))


def centered(g, state):
    mu, nu = 0.9 * state[0] + 0.1 * g, 0.9 * state[1] + 0.1 * g * g
    return g * jax.lax.rsqrt(nu - mu * mu + 1e-8), (mu, nu)


def whitened(g, gram):
    new = 0.999 * gram + 0.001 * g @ g.T
    values, vectors = jnp.linalg.eigh(new.astype(f32))
    scales = jnp.maximum(values, 1e-12) ** -0.25
    return (vectors * scales) @ vectors.T @ g, new


def accumulated(g, state):
    count, mean = state[0] + 1, state[1] + (g - state[1]) / (state[0] + 1).astype(g.dtype)
    return jnp.where(count == 1024, mean, 0), (count % 1024, jnp.where(count == 1024, 0, mean))


UNSEEN = {
    "centered": (own(lambda w: (jnp.zeros_like(w),) * 2, centered), f32, STOCHASTIC),
    "gram": (own(lambda w: 1e-6 * jnp.eye(len(w), dtype=w.dtype), whitened), bf16, {}),
    "accumulator": (
        own(lambda w: (jnp.int32(0), jnp.zeros_like(w)), accumulated),
        f32,
        {"state_dtype": bf16},
    ),
}


@pytest.mark.parametrize("name", UNSEEN)
def test_faults_in_optimizers_that_it_has_never_seen(name):
    bare, dtype, options = UNSEEN[name]
    w = jnp.ones((32, 32), dtype)
    report = ss.audit(ss.stabilize(bare, **options), w)
    assert report.rows[0].wrong_updates == ("params",)
    assert not ss.audit(ss.stabilize(bare, **report.options), w)


@pytest.mark.parametrize(
    ("tx", "params"),
    [
        (optax.adafactor(1e-3), jnp.ones((256, 130))),
        (optax.MultiSteps(optax.adam(1e-3), 2), jnp.ones(3)),
        (optax.polyak_sgd(), [1.0, jnp.ones(2, jnp.complex64)]),
        (optax.lookahead(optax.adam(1e-3), 2, 0.5), optax.LookaheadParams.init_synced(jnp.ones(3))),
    ],
)
def test_the_recommended_setting_is_clean(tx, params):
    report = ss.audit(tx, params)
    assert report.rows[0].verdict != "crashes"
    assert not ss.audit(ss.stabilize(tx, **report.options or {}), params)


@pytest.mark.parametrize("options", [{}, {"weights": "stochastic"}], ids=["bare", "stochastic"])
def test_an_optimizer_that_measures_distance_is_sent_to_compensated_weights(options):
    bare, w = optax.contrib.dog(), jnp.ones(8, bf16)
    report = ss.audit(ss.stabilize(bare, **options) if options else bare, w)
    assert report.options == {"state_dtype": f32, "weights": "compensated"}
    assert ss.audit(ss.stabilize(bare, **report.options), w).rows[0].sound
