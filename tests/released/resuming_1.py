import json

import jax
from released.runs_1 import FOLDER, RUNS, advance, start
from support import assert_close, assert_same_bits, f32

import stable_state as ss

FACTS = json.loads((FOLDER / "facts.json").read_text())
TEMPLATE = {name: start(tx) for name, tx in RUNS.items()}


def check_resumes(saved):
    for name, tx in RUNS.items():
        params, state = saved[name]
        widened = name.startswith(("centered", "apply_every")) and "float32" not in name
        if widened:
            wide = lambda tree: [x.astype(f32) for x in jax.tree.leaves(tree)]
            converted = ss.convert_state(state, TEMPLATE[name][1])
            assert_same_bits(wide(converted), wide(state))
            state = converted
        assert not ss.diff(TEMPLATE[name], (params, state))
        # Where the plan widened, the rest of the run is no longer rounded as it was then.
        for leaf, got in advance(tx, (params, state), seed=1)[0].items():
            assert_close(got.ravel(), FACTS["resumed"][name][leaf], atol=2e-3 if widened else 1e-6)
