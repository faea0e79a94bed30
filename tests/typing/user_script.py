"""A script that follows the docs. The type checker reads it; `assert_type` is checked there."""

from typing import NamedTuple, assert_type

import jax
import jax.numpy as jnp
import optax

import stable_state as ss


class Model(NamedTuple):
    w: jax.Array


def loss(model: Model, x: jax.Array) -> jax.Array:
    return jnp.sum(model.w * x)


bare = optax.adamw(1e-3)
tx = ss.stabilize(bare, state_dtype="8bit", weights="compensated", store={"nu": jnp.float32}, key=0)
assert_type(tx, optax.GradientTransformationExtraArgs)

model, x = Model(jnp.ones(4, jnp.bfloat16)), jnp.ones(4)
state = ss.convert_state(bare.init(model), tx.init(model))
grads = assert_type(ss.grad(loss)(model, x), Model)
assert_type(ss.value_and_grad(loss)(model, x), tuple[jax.Array, Model])
updates, state = tx.update(grads, state, model)
nu = optax.tree_utils.tree_get(ss.plain_state(state), "nu")
assert_type(ss.master_weights(model, state), Model)
key = jax.random.key(0)
assert_type(ss.master_weights(model, state, jnp.bfloat16, key=key), Model)
assert_type(ss.cast_like(model, model, key=key), Model)
assert_type(ss.incremental_update(model, model, 0.01, key=key), Model)
value, grads = ss.value_and_grad_from_state(loss)(model, x, state=state)
if isinstance(state, ss.PrecisionState | ss.StochasticState):
    assert_type(state.noise, jax.Array)


def decay(model: Model, rate: float) -> Model:
    return Model(model.w * rate)


assert_type(ss.stabilize_step(decay)(model, 0.5), Model)
assert_type(ss.fuse_backward(decay)(model, 0.5), Model)
assert_type(ss.memory(decay, model, 0.5, on="H100").peak, int)
assert_type(ss.settle(decay, model, 0.5), Model)
assert_type(ss.watch(decay, on_drift="raise")(model, rate=0.5), Model)
assert_type(ss.fori_loop(0, 2, lambda _, m: decay(m, 0.5), model, on_drift="widen"), Model)
assert_type(ss.cond(True, decay, decay, model, 0.5), Model)

explanation: ss.Explanation = ss.explain(decay, model, rate=0.5)
report: ss.Audit = ss.audit(tx, model)
cured = ss.stabilize(bare, **report.options or {})
for drift in ss.diff(model, grads):
    if isinstance(drift.before, ss.LeafType):
        assert_type(drift.before.shape, tuple[int, ...])
