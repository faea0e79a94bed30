"""Writes `format_2/`. Run it with the package installed from commit 09bc320, and no other:

PYTHONPATH=tests python tests/released/record_2.py
"""

import pickle

import equinox as eqx
import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp
from released.runs_2 import FOLDER, STORES, advance, flat_weights, optimizer, start

if __name__ == "__main__":
    FOLDER.mkdir()
    saved, resumed = {}, {}
    for run in STORES:
        tx = optimizer(run)
        saved[run] = advance(run, tx, start(tx), seed=0)
        resumed[run] = flat_weights(*advance(run, tx, saved[run], seed=1))
        (FOLDER / f"{run}.pickle").write_bytes(pickle.dumps(jax.device_get(saved[run])))
        eqx.tree_serialise_leaves(FOLDER / f"{run}.eqx", saved[run])
    (FOLDER / "runs.msgpack").write_bytes(flax.serialization.to_bytes(saved))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(FOLDER.resolve() / "orbax", saved)
    np.savez_compressed(FOLDER / "resumed.npz", **resumed)
