"""What commit 6a2d03b saved still opens, and resumes to the weights that it reached."""

import pickle

import equinox as eqx
import jax.numpy as jnp
import pytest
from catalogue import OPTIMIZERS, RATE
from released.resuming_1 import FACTS, TEMPLATE, check_resumes
from released.runs_1 import FOLDER, RUNS, rounding_bits, stored_dtypes

import stable_state as ss

# The fields that format 1 narrowed, and that need float32.
WIDENED = {
    "adafactor": ["v_row", "v_col"],
    "apply_every": ["grad_acc"],
    "cocob": ["cumulative_gradients", "scale", "subgradients", "reward"],
    "galore": ["projector"],
    "madgrad": ["grad_sum_sq", ".s["],
    "momo": ["exp_avg"],
    "momo_adam": [".exp_avg["],
    "multi_steps": ["acc_grads"],
    "sm3": [".mu"],
}


def test_pickle():
    saved = (FOLDER / "runs.pickle").read_bytes()
    assert b"stable_state._storage" in saved
    check_resumes(pickle.loads(saved))


def test_equinox():
    """Equinox checks dtypes, so this is the step that the docs give for a plan that widened."""
    load = lambda file, like: jnp.load(file).astype(like.dtype)
    check_resumes(eqx.tree_deserialise_leaves(FOLDER / "runs.eqx", TEMPLATE, filter_spec=load))


def test_state_whose_plan_widened_is_told_to_convert():
    params, state = pickle.loads((FOLDER / "runs.pickle").read_bytes())[
        "centered_rmsprop-stochastic"
    ]
    with pytest.warns(ss.PrecisionWarning, match=r"nu\['bias'\] is in bfloat16.*convert_state"):
        RUNS["centered_rmsprop-stochastic"].update(params, state, params)


def test_the_bits_of_the_noise():
    assert rounding_bits() == FACTS["rounding"]


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name in FACTS["dtypes"]])
def test_stored_dtypes(name):
    released, stored = FACTS["dtypes"][name], stored_dtypes(OPTIMIZERS[name](RATE))
    floats = [path for path, dtype in released.items() if "float" in dtype]
    shared = [path for path in floats if path in stored]  # older optax has other fields
    assert shared or not floats
    for path in shared:
        widened = any(field in path for field in WIDENED.get(name, ()))
        assert stored[path] == ("float32" if widened else released[path]), path
