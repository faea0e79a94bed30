"""The runs behind the saved files. Changing one means recording them again: see `record_1.py`."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import stable_state as ss

FOLDER = Path(__file__).parent / "format_1"
SETTINGS = {
    "float32": {"state_dtype": jnp.float32},
    "nearest": {"state_dtype": jnp.bfloat16},
    "stochastic": {"state_dtype": jnp.bfloat16, "rounding": "stochastic", "key": 7},
}
OPTIMIZERS = {
    "adamw": optax.adamw(0.01),
    "lion": optax.lion(0.01),
    "centered_rmsprop": optax.rmsprop(0.01, centered=True),
    "apply_every": optax.chain(optax.adam(0.01), optax.apply_every(3)),
}
RUNS = {
    f"{name}-{setting}": ss.stabilize(tx, **options)
    for name, tx in OPTIMIZERS.items()
    for setting, options in SETTINGS.items()
}


def start(tx):
    params = {"kernel": jnp.arange(12.0).reshape(4, 3) / 8, "bias": jnp.array([0.5, -0.25, 1.0])}
    return params, tx.init(params)


def advance(tx, carry, seed):
    """Five steps on gradients that do not depend on the weights."""
    rng = np.random.RandomState(seed)
    grads = jax.tree.map(lambda x: rng.normal(size=(5, *x.shape)).astype(np.float32), carry[0])

    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, carry, grads)[0]


def rounding_bits():
    """Two leaves after three stochastic stores, as the bits of their bfloat16 values."""
    remember = optax.GradientTransformation(
        lambda params: jax.tree.map(jnp.zeros_like, params), lambda g, s, p=None: (g, g)
    )
    tx = ss.stabilize(remember, **SETTINGS["stochastic"])
    values = [1 + jnp.arange(96.0).reshape(8, 12) / 1024, -2 - jnp.arange(64.0) / 512]
    state = tx.init(values)
    for _ in range(3):
        state = tx.update(values, state)[1]
    leaves = [np.asarray(x).view(np.uint16) for x in state.inner]
    return [x.tobytes().hex() for x in (*leaves, np.asarray(state.noise))]


def stored_dtypes(tx):
    params = {"kernel": jnp.ones((160, 130)), "bias": jnp.ones(130)}
    state = jax.eval_shape(ss.stabilize(tx, state_dtype=jnp.bfloat16).init, params)
    return {jax.tree_util.keystr(k): str(x.dtype) for k, x in jax.tree.leaves_with_path(state)}
