"""The runs behind the files in `format_3/`. Changing one means recording it again."""

from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

FOLDER = Path(__file__).parent / "format_3"
bf16, f32 = jnp.bfloat16, jnp.float32


class OwnState(NamedTuple):
    count: jax.Array
    first: optax.Updates
    second: optax.Updates


def own_adam():
    adam = optax.scale_by_adam()

    def update(grads, state, params=None):
        updates, state = adam.update(grads, optax.ScaleByAdamState(*state))
        return updates, OwnState(*state)

    own = optax.GradientTransformation(lambda params: OwnState(*adam.init(params)), update)
    return optax.chain(own, optax.scale(-0.01))


def counting_in_a_byte():
    count = optax.GradientTransformation(
        lambda _: jnp.zeros(2, jnp.int8), lambda grads, n, params=None: (grads, n + 1)
    )
    return optax.chain(count, optax.adam(0.01))


def frozen_kernel():
    parts = {"train": optax.adam(0.01), "freeze": optax.set_to_zero()}
    return optax.MultiSteps(optax.multi_transform(parts, {"kernel": "freeze", "bias": "train"}), 2)


class Run(NamedTuple):
    bare: optax.GradientTransformation
    options: dict
    dtype: type = bf16


ADAMW = optax.adamw(0.01)
EIGHT_BIT = {"state_dtype": "8bit", "weights": "stochastic", "key": 7}
RUNS = {
    "8bit-stochastic": Run(ADAMW, EIGHT_BIT),
    "8bit-compensated": Run(ADAMW, EIGHT_BIT | {"weights": "compensated"}),
    "8bit-alone": Run(ADAMW, {"state_dtype": "8bit", "key": 7}),
    "8bit-own-bytes": Run(counting_in_a_byte(), EIGHT_BIT),
    "8bit-own-class": Run(own_adam(), EIGHT_BIT),
    "8bit-ema": Run(optax.chain(ADAMW, optax.ema(0.5)), EIGHT_BIT),
    "8bit-lars": Run(optax.lars(1.0), EIGHT_BIT),
    "8bit-frozen": Run(frozen_kernel(), EIGHT_BIT | {"weights": "compensated"}),
    "default": Run(ADAMW, {}),
    "nearest": Run(ADAMW, {"weights": "nearest"}),
    "float32-state": Run(ADAMW, {"state_dtype": f32}),
    "bf16-state": Run(ADAMW, {"state_dtype": bf16}),
    "bf16-state-float32-weights": Run(ADAMW, {"state_dtype": bf16}, f32),
}


def parameters(dtype):
    params = {"kernel": jnp.arange(96.0).reshape(8, 12) / 64, "bias": jnp.arange(64.0) / 32}
    return jax.tree.map(lambda x: (1 + x).astype(dtype), params)


def advance(tx, carry, seed):
    """Takes five steps. The two leaves' gradients differ in scale, and so do their exponents."""
    rng = np.random.RandomState(seed)
    grads = {
        name: (scale * rng.normal(size=(5, *carry[0][name].shape))).astype(carry[0][name].dtype)
        for name, scale in (("kernel", 1.0), ("bias", 1e-3))
    }

    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, carry, grads)[0]


def flattened(tree):
    return np.concatenate([np.asarray(x, np.float32).ravel() for x in jax.tree.leaves(tree)])
