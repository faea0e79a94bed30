"""Writes `format_3/`, `4`, `5` or `6`. Run it with the package of that commit, and no other:

PYTHONPATH=tests python tests/released/record_3_to_6.py 3  # at d7576a0
PYTHONPATH=tests python tests/released/record_3_to_6.py 4  # at adf8cab
PYTHONPATH=tests python tests/released/record_3_to_6.py 5  # at f691d5a
PYTHONPATH=tests python tests/released/record_3_to_6.py 6  # at 53d82a0
"""

import pickle
import sys

import cloudpickle
import equinox as eqx
import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp
from released import runs_3, runs_4, runs_5, runs_6
from released.runs_3 import advance, flattened, parameters

import stable_state as ss

if __name__ == "__main__":
    runs = {"3": runs_3, "4": runs_4, "5": runs_5, "6": runs_6}[sys.argv[1]]
    runs.FOLDER.mkdir()
    saved = {}
    values = {}
    for name, run in runs.RUNS.items():
        tx = ss.stabilize(run.bare, **run.options)
        params = parameters(run.dtype)
        saved[name] = advance(tx, (params, tx.init(params)), seed=0)
        values[f"{name} state"] = flattened(ss.plain_state(saved[name][1]))
        values[f"{name} weights"] = flattened(ss.master_weights(*saved[name]))
        values[f"{name} resumed"] = flattened(ss.master_weights(*advance(tx, saved[name], seed=1)))
        (runs.FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(jax.device_get(saved[name])))
        eqx.tree_serialise_leaves(runs.FOLDER / f"{name}.eqx", saved[name])
    (runs.FOLDER / "runs.msgpack").write_bytes(flax.serialization.to_bytes(saved))
    if runs is runs_6:  # cloudpickle saved that release's class of "8bit" state by value.
        (runs.FOLDER / "runs.cloudpickle").write_bytes(
            cloudpickle.dumps(jax.device_get(saved["8bit-alone"]))
        )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(runs.FOLDER.resolve() / "orbax", saved)
    np.savez_compressed(runs.FOLDER / "values.npz", **values)
