"""Writes `format_3/`. Run it with the package installed from commit d7576a0, and no other:

PYTHONPATH=tests python tests/released/record_3.py
"""

import pickle

import equinox as eqx
import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp
from released.runs_3 import FOLDER, RUNS, advance, flattened, parameters

import stable_state as ss

if __name__ == "__main__":
    FOLDER.mkdir()
    saved = {}
    values = {}
    for name, run in RUNS.items():
        tx = ss.stabilize(run.bare, **run.options)
        params = parameters(run.dtype)
        saved[name] = advance(tx, (params, tx.init(params)), seed=0)
        values[f"{name} state"] = flattened(ss.plain_state(saved[name][1]))
        values[f"{name} weights"] = flattened(ss.master_weights(*saved[name]))
        values[f"{name} resumed"] = flattened(ss.master_weights(*advance(tx, saved[name], seed=1)))
        (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(jax.device_get(saved[name])))
        eqx.tree_serialise_leaves(FOLDER / f"{name}.eqx", saved[name])
    (FOLDER / "runs.msgpack").write_bytes(flax.serialization.to_bytes(saved))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(FOLDER.resolve() / "orbax", saved)
    np.savez_compressed(FOLDER / "values.npz", **values)
