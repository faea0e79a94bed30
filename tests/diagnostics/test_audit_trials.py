import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from support import PROTECTED, STOCHASTIC, bf16, f32

import stable_state as ss

pytestmark = pytest.mark.slow


def test_lbfgs_has_weak_leaves_and_the_remedy_works():
    model = eqx.nn.MLP(2, "scalar", 5, 1, key=jax.random.key(0))
    params, static = eqx.partition(model, eqx.is_array)
    loss = lambda p: eqx.combine(p, static)(jnp.ones(2)) ** 2
    report = ss.audit(optax.lbfgs(), params, loss=loss)
    assert report.rows[0].mix == "as given"
    assert ("weak_type",) in {drift.changes for drift in report.rows[0].drifts}
    assert not ss.audit(ss.stabilize(optax.lbfgs(), **report.options), params, loss=loss)


@pytest.mark.parametrize("setting", ["bfloat16-stochastic", "8bit-compensated"])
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
    "gram": (
        own(lambda w: 1e-6 * jnp.eye(len(w), dtype=w.dtype), whitened),
        bf16,
        {"weights": "nearest"},
    ),
    "accumulator": (
        own(lambda w: (jnp.int32(0), jnp.zeros_like(w)), accumulated),
        f32,
        {"state_dtype": bf16, "rounding": "nearest"},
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
@pytest.mark.parametrize("bare", [optax.contrib.dog(), optax.contrib.schedule_free_adamw(1e-4)])
def test_an_optimizer_that_noise_misleads_is_sent_to_the_defaults(bare, options):
    w = jnp.ones(8, bf16)
    report = ss.audit(ss.stabilize(bare, **options) if options else bare, w)
    assert report.options == {}
    assert ss.audit(ss.stabilize(bare, **report.options), w).rows[0].sound


def protected_adam():
    return ss.stabilize(optax.adam(2e-4), weights="stochastic")


@pytest.mark.parametrize(
    ("tx", "stuck"),
    [
        (optax.chain(protected_adam(), optax.scale(0.5)), ("params['a']", "params['b']")),
        (optax.chain(optax.scale(0.5), protected_adam()), ()),
        (
            optax.multi_transform(
                {0: protected_adam(), 1: optax.adam(2e-4)}, {"a": 0, "b": 1, "f": 1}
            ),
            ("params['b']",),
        ),
    ],
    ids=["scaled afterwards", "scaled before", "half protected"],
)
def test_each_weight_is_judged_by_what_happens_to_it(tx, stuck):
    params = {"a": jnp.ones(64, bf16), "b": jnp.ones(64, bf16), "f": jnp.ones(4)}
    assert ss.audit(tx, params).rows[0].stuck_weights == stuck


def test_steps_after_a_schedule_has_ended_are_not_judged():
    adam = optax.adam(optax.cosine_decay_schedule(2e-3, 1500))

    def update(grads, state, w):
        step, inner = adam.update(grads, state[0])
        return (w - 0.1 * state[1] + 0.1 * (state[1] + step)) - w, (inner, state[1] + step)

    bare = optax.GradientTransformation(lambda w: (adam.init(w), w + 0), update)
    w = jax.random.normal(jax.random.key(0), (16, 16), bf16) / 6
    assert not ss.audit(ss.stabilize(bare, **PROTECTED["8bit-stochastic"]), w)


def soap(decay=0.95):
    """Adam in the eigenbasis of the gradients' covariance, which is refreshed every ten steps."""

    def init(w):
        zeros, eye = jnp.zeros_like(w), jnp.eye(len(w))
        return {"count": jnp.int32(0), "mu": zeros, "nu": zeros, "gram": 0 * eye, "basis": eye}

    def update(g, state, _=None):
        count, basis = state["count"] + 1, state["basis"]
        mu, nu, gram = (
            decay * state[name] + (1 - decay) * x
            for name, x in (("mu", g), ("nu", (basis.T @ g) ** 2), ("gram", g @ g.T))
        )
        step = -1e-3 * basis @ (basis.T @ mu / (jnp.sqrt(nu) + 1e-8))
        basis = jnp.where(count % 10 == 1, jnp.linalg.qr(gram @ basis)[0], basis)
        return step, {"count": count, "mu": mu, "nu": nu, "gram": gram, "basis": basis}

    return optax.GradientTransformation(init, update)


def test_updates_that_differ_but_train_as_well_are_accepted(monkeypatch):
    tx, w = ss.stabilize(soap(), store={"mu": "8bit", "nu": "8bit"}), jnp.ones((16, 12), bf16)
    assert not ss.audit(tx, w)
    monkeypatch.setattr("stable_state._diagnostics.trial._trains_as_well", lambda *_: False)
    assert ss.audit(tx, w).rows[0].wrong_updates == ("params",)


@pytest.mark.parametrize("b2", [0.95, 0.999])
def test_rows_without_gradients_show_a_momentum_that_cannot_die_away(b2):
    adam = optax.scale_by_adam(b2=b2)

    def update(grads, state):
        updates, state = adam.update(grads, optax.ScaleByAdamState(**state))
        return -1e-3 * updates, state._asdict()

    bare = own(lambda w: adam.init(w)._asdict(), update)
    w = jnp.ones((8, 8))
    report = ss.audit(ss.stabilize(bare, store={"mu": "8bit", "nu": "8bit"}), w)
    assert report.rows[0].wrong_updates == ("params",)
    assert report.options == {"state_dtype": bf16}
    assert not ss.audit(ss.stabilize(optax.adam(1e-3, b2=b2), state_dtype="8bit"), w)


def test_one_field_that_needs_float32_is_named_in_store():
    def update(g, state):  # It takes the difference between a number near 1,000 and 1,000.
        fast, offset = 0.9 * state["fast"] + 0.1 * g, 1000 + g
        return fast + state["offset"] - 1000, {"fast": fast, "offset": offset}

    bare = own(lambda w: {"fast": jnp.zeros_like(w), "offset": jnp.full_like(w, 1000)}, update)
    report = ss.audit(ss.stabilize(bare, **STOCHASTIC), jnp.ones(16))
    assert 'store={"offset": jnp.float32}' in str(report)
    assert not ss.audit(ss.stabilize(bare, **report.options), jnp.ones(16))


@pytest.mark.skipif(not hasattr(optax.contrib, "muon"), reason="This optax has no Muon.")
def test_updates_that_differ_and_train_worse_are_rejected():
    tx = ss.stabilize(optax.contrib.muon(1e-3), store={"mu": "8bit"})
    assert ss.audit(tx, jnp.ones((16, 16))).rows[0].wrong_updates == ("params",)
