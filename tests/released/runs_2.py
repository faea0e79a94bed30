"""The runs behind the files in `format_2/`. Changing one means recording it again."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from catalogue import OPTIMIZERS, keywords_of

import stable_state as ss

FOLDER = Path(__file__).parent / "format_2"
int8, bf16 = jnp.int8, jnp.bfloat16
SETTINGS = {
    "int8": {"state_dtype": int8, "weights": "stochastic"},
    "bf16": {"state_dtype": bf16, "weights": "stochastic"},
    "int8_compensated": {"state_dtype": int8, "weights": "compensated"},
    "bf16_compensated": {"state_dtype": bf16, "weights": "compensated"},
}
# Each run, and the `store` that gives it the formats that it was saved in.
_STORES = {
    "adamw-int8": None,
    "adamw-int8_compensated": None,
    "adamw-bf16_compensated": None,
    "acprop-int8": {"mu": int8, "nu": int8},
    "adabelief-int8": {"mu": int8, "nu": int8},
    "adadelta-int8": {"e_g": int8, "e_x": int8},
    "momo-int8": {"exp_avg": int8},
    "momo-bf16": {"exp_avg": bf16},
    "momo_adam-int8": {"exp_avg": int8},
    "muon-int8": {"mu": int8},
}
STORES = {run: store for run, store in _STORES.items() if run.split("-")[0] in OPTIMIZERS}


def optimizer(run, **options):
    name, setting = run.split("-")
    return ss.stabilize(OPTIMIZERS[name](0.01), **SETTINGS[setting], key=7, **options)


def start(tx):
    """The bias is long enough that any other block size would give another number of scales."""
    params = {"kernel": jnp.arange(384.0).reshape(8, 48) / 256, "bias": jnp.arange(1024.0) / 512}
    params = optax.tree_utils.tree_cast(params, bf16)
    return params, tx.init(params)


def advance(run, tx, carry, seed):
    """Takes five steps, on gradients that do not depend on the weights."""
    rng = np.random.RandomState(seed)
    grads = jax.tree.map(lambda x: rng.normal(size=(5, *x.shape)).astype(np.float32), carry[0])
    extra = dict.fromkeys(keywords_of(run), jnp.float32(100))

    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0], **extra)
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, carry, grads)[0]


def flat_weights(params, state):
    return np.concatenate([x.ravel() for x in jax.tree.leaves(ss.master_weights(params, state))])
