"""A noisy, ill-conditioned regression, on which precision shows in the loss.

The weights lie far from zero, where bfloat16 is coarse, and the gradients fall a hundredfold.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from catalogue import OPTIMIZERS, keywords_of
from support import f32, training_step

import stable_state as ss

STEPS, CHECKS = 3000, 6
_rng = np.random.default_rng(0)
_SCALES = np.logspace(0, -1, 32, dtype=np.float32)
START = {"kernel": np.full((32, 32), 2, np.float32), "bias": np.full(32, 2, np.float32)}
_TARGET = {name: x + _rng.normal(size=x.shape).astype(np.float32) / 2 for name, x in START.items()}


def _errors(params, inputs):
    kernel, bias = (params[name].astype(f32) - _TARGET[name] for name in ("kernel", "bias"))
    return (inputs * _SCALES) @ kernel + bias


# Those that need another learning rate than 0.003 to get anywhere.
RATES = dict.fromkeys(
    ["adadelta", "dadapt_adamw", "dog", "dowg", "prodigy", "momo", "momo_adam"], 1.0
)
RATES |= {"adagrad": 0.1, "lars": 0.1, "sm3": 0.1, "simplified_ademamix": 1e-4, "mechanize": 1.0}


def optimizer(name, slowed=1.0):
    rate = slowed * RATES.get(name, 0.003)
    tx = OPTIMIZERS[name](rate)
    if name == "masked":  # It passes the bias's gradient on as it is.
        return optax.chain(tx, optax.masked(optax.sgd(rate), {"kernel": False, "bias": True}))
    return tx


def losses(name, options, seeds, dtype=f32, slowed=1.0, steps=STEPS):
    """For each seed of the rounding noise, the mean noiseless loss over each sixth of the run."""
    bare = optimizer(name, slowed)
    tx = ss.stabilize(bare, **options)

    def step(carry, key):
        inputs, noise = jax.random.normal(key, (2, 16, 32))
        loss = lambda p: jnp.sum((_errors(p, inputs) - 0.05 * noise) ** 2) / 32
        carry = training_step(tx, loss, f32, keywords_of(name))(carry)
        return carry, jnp.sum(_errors(carry[0], jnp.eye(32)) ** 2)

    params = optax.tree_utils.tree_cast(jax.tree.map(jnp.asarray, START), dtype)
    keys = jax.random.split(jax.random.key(0), steps)

    def history(seed):
        state = ss.stabilize(bare, key=seed, **options).init(params)
        return jax.lax.scan(step, (params, state), keys)[1]

    histories = np.asarray(jax.lax.map(history, jnp.arange(seeds)), np.float64)
    return histories.reshape(seeds, CHECKS, -1).mean(-1)


FIRST_LOSS = float(jnp.sum(_errors(START, jnp.eye(32)) ** 2))
