"""Writes `format_1/`. Run it with the package installed from commit 6a2d03b, and no other:

PYTHONPATH=tests python tests/released/record_1.py
"""

import json
import pickle

import equinox as eqx
import flax.serialization
import jax
import orbax.checkpoint as ocp
from catalogue import OPTIMIZERS, RATE
from released.runs_1 import FOLDER, RUNS, advance, rounding_bits, start, stored_dtypes

if __name__ == "__main__":
    FOLDER.mkdir()
    saved = {name: advance(tx, start(tx), seed=0) for name, tx in RUNS.items()}
    (FOLDER / "runs.pickle").write_bytes(pickle.dumps(jax.device_get(saved)))
    (FOLDER / "runs.msgpack").write_bytes(flax.serialization.to_bytes(saved))
    eqx.tree_serialise_leaves(FOLDER / "runs.eqx", saved)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(FOLDER.resolve() / "orbax", saved)
    resumed = {name: advance(tx, saved[name], seed=1)[0] for name, tx in RUNS.items()}
    facts = {
        "resumed": jax.tree.map(lambda x: x.ravel().tolist(), resumed),
        "rounding": rounding_bits(),
        "dtypes": {name: stored_dtypes(make(RATE)) for name, make in OPTIMIZERS.items()},
    }
    (FOLDER / "facts.json").write_text(json.dumps(facts, indent=1) + "\n")
