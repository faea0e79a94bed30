import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from support import STOCHASTIC

import stable_state as ss


def test_lbfgs_has_weak_leaves_and_the_cure_works():
    model = eqx.nn.MLP(2, "scalar", 5, 1, key=jax.random.key(0))
    params, static = eqx.partition(model, eqx.is_array)
    loss = lambda p: eqx.combine(p, static)(jnp.ones(2)) ** 2
    report = ss.audit(optax.lbfgs(), params, loss=loss)
    assert report.rows[0].mix == "f32"
    assert ("weak_type",) in {drift.changes for drift in report.rows[0].drifts}
    assert not ss.audit(ss.stabilize(optax.lbfgs(), **report.options), params, loss=loss)


def test_stochastic_rounding_does_not_stall():
    assert not ss.audit(ss.stabilize(optax.adam(1e-3), **STOCHASTIC), {"w": jnp.ones((9, 9))})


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
