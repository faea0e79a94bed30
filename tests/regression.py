"""A noisy, ill-conditioned regression, on which precision shows in the loss.

The weights lie far from zero, where bfloat16 is coarse, and the gradients fall a hundredfold.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from catalogue import OPTIMIZERS, keywords_of
from support import f32, training_step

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


def losses(name, wrap, dtype=f32, slowed=1.0, steps=STEPS):
    """The mean noiseless loss over each sixth of the run."""
    tx = OPTIMIZERS[name](slowed * RATES.get(name, 0.003))
    if name == "masked":  # it hands the bias's gradient on as it is
        tx = optax.chain(
            tx, optax.masked(optax.sgd(slowed * 0.003), {"kernel": False, "bias": True})
        )
    tx = wrap(tx)

    def step(carry, key):
        inputs, noise = jax.random.normal(key, (2, 16, 32))
        loss = lambda p: jnp.sum((_errors(p, inputs) - 0.05 * noise) ** 2) / 32
        carry = training_step(tx, loss, f32, keywords_of(name))(carry)
        return carry, jnp.sum(_errors(carry[0], jnp.eye(32)) ** 2)

    params = optax.tree_utils.tree_cast(jax.tree.map(jnp.asarray, START), dtype)
    keys = jax.random.split(jax.random.key(0), steps)
    history = jax.lax.scan(step, (params, tx.init(params)), keys)[1]
    return np.asarray(history, np.float64).reshape(CHECKS, -1).mean(1)


FIRST_LOSS = float(jnp.sum(_errors(START, jnp.eye(32)) ** 2))
