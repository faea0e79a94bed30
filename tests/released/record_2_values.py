"""Writes what the int8 files stand for. Run it with the package from commit d7576a0, and no other:

PYTHONPATH=tests python tests/released/record_2_values.py
"""

import pickle

import jax.numpy as jnp
import numpy as np
import optax
from released.runs_2 import FOLDER, STORES
from released.runs_3 import flattened

import stable_state as ss

# The blocks of these do not divide their axes, or extend into an earlier axis.
SHAPES = [(1,), (77,), (5, 3), (3, 100), (24, 7, 6), (2, 200)]

if __name__ == "__main__":
    values = {}
    for run in STORES:
        params, state = pickle.loads((FOLDER / f"{run}.pickle").read_bytes())
        values[f"{run} state"] = flattened(ss.plain_state(state))
        values[f"{run} weights"] = flattened(ss.master_weights(params, state))
    rng = np.random.RandomState(0)
    for number, shape in enumerate(SHAPES):
        x = jnp.asarray(rng.normal(size=shape) * 10 ** rng.uniform(-6, 0, shape), jnp.float32)
        x = abs(x) if number % 2 else x
        like = ss.stabilize(optax.trace(0.9), state_dtype=jnp.int8).init(x)
        state = ss.convert_state(optax.TraceState(x), like)
        values |= {f"shape {number} {name}": x for name, x in state.inner.trace.items()}
        values[f"shape {number} values"] = ss.plain_state(state).trace
    np.savez_compressed(FOLDER / "values.npz", **values)
