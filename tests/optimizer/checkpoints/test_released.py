"""What each release saved still opens, whole."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from catalogue import OPTIMIZERS, RATE, keywords_of
from pages import run_page
from released import runs_1, runs_2, runs_3
from released.cases import CASES, FOLDERS, IDS, assert_opens_whole, unpickle
from released.runs_3 import flattened
from support import assert_close, assert_same_bits

import stable_state as ss

FACTS = json.loads((runs_1.FOLDER / "facts.json").read_text())
# These open as they are. Every other run has to be converted.
UNCHANGED = """1-adamw-float32 1-adamw-stochastic 1-lion-float32 1-lion-stochastic
    1-centered_rmsprop-float32 1-apply_every-float32 2-adamw-bf16_compensated 3-8bit-stochastic
    3-8bit-compensated 3-8bit-alone 3-8bit-own-bytes 3-8bit-frozen 3-nearest""".split()  # noqa: SIM905
UNCHANGED += [name for name in IDS if name.startswith(("4-", "5-", "6-"))]
# The fields that format 1 narrowed, and that need float32.
WIDENED = {
    "adafactor": ["v_row", "v_col"],
    "apply_every": ["grad_acc"],
    "cocob": ["cumulative_gradients", "scale", "subgradients", "reward"],
    "ema": [".ema"],
    "galore": ["projector"],
    "madgrad": ["grad_sum_sq", ".s["],
    "momo": ["exp_avg"],
    "momo_adam": [".exp_avg["],
    "multi_steps": ["acc_grads"],
    "signum": [".ema"],
    "sm3": [".mu"],
}
every_case = pytest.mark.parametrize("case", CASES, ids=IDS)


@pytest.fixture(scope="module")
def recipe():
    return run_page("docs/upgrading.md")


@pytest.mark.slow
@every_case
def test_a_pickle_opens_whole(case):
    assert_opens_whole(case, case.unpickled()[1])


@pytest.mark.slow
@every_case
def test_the_manuals_recipe_opens_an_equinox_file_whole(case, recipe):
    params, state = case.unpickled()
    with open(
        FOLDERS[case.format] / f"{'runs' if case.format == 1 else case.name}.eqx", "rb"
    ) as file:
        arrays = recipe["read_arrays"](file)
    if case.format == 1:  # One file holds all its runs, in alphabetical order.
        earlier = [c.unpickled() for c in CASES if c.format == 1 and c.name < case.name]
        arrays = arrays[len(jax.tree.leaves(earlier)) :]
    arrays = arrays[len(params) : len(jax.tree.leaves((params, state)))]
    if case.name == "8bit-own-bytes":  # Its exponents are a tuple, whose layout has not changed.
        saved = jax.tree.structure(case.tx.init(params)).unflatten(arrays)
    else:
        saved = recipe["with_names"](arrays, case.bare.init(params), params)
    assert_opens_whole(case, saved)


@every_case
def test_unconverted_state_works_or_is_told_to_convert(case):
    params, state = case.unpickled()
    extra = dict.fromkeys(keywords_of(case.name), jnp.float32(100))
    step = lambda state: case.tx.update(params, state, params, **extra)[1]
    if f"{case.format}-{case.name}" in UNCHANGED:
        assert not ss.diff(state, jax.eval_shape(step, state))
    else:
        with pytest.raises(ss.DriftError, match=r"convert_state\(state, tx.init\(params\)\)"):
            jax.eval_shape(step, state)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in UNCHANGED if name != "3-8bit-alone"])
def test_an_unchanged_layout_resumes_to_the_released_weights(name):
    case = CASES[IDS.index(name)]
    if case.format == 1:
        for leaf, got in runs_1.advance(case.tx, case.unpickled(), seed=1)[0].items():
            assert_close(got.ravel(), FACTS["resumed"][case.name][leaf], atol=1e-6)
    elif case.format == 2:
        got = runs_2.flat_weights(*runs_2.advance(case.name, case.tx, case.unpickled(), seed=1))
        # Another version of XLA may differ in a last bit, and round a rare element the other way.
        want = np.load(runs_2.FOLDER / "resumed.npz")[case.name]
        assert np.isclose(got, want, rtol=1e-6, atol=0).mean() > 0.99
    elif (
        case.format == 5
    ):  # It drew other noise, so only the size and direction of the steps agree.
        start = case.recorded("weights")
        got = flattened(ss.master_weights(*runs_3.advance(case.tx, case.unpickled(), seed=1)))
        steps, want = got - start, case.recorded("resumed") - start
        assert steps @ want == pytest.approx(want @ want, rel=0.3)
        assert abs(steps - want).max() < 0.07
    else:
        got = flattened(ss.master_weights(*runs_3.advance(case.tx, case.unpickled(), seed=1)))
        assert np.isclose(got, case.recorded("resumed"), rtol=2e-4, atol=0).mean() > 0.97


@pytest.mark.parametrize("number", range(6))
def test_int8_blocks_of_awkward_shapes(number):
    recorded = np.load(runs_2.FOLDER / "values.npz")
    leaf = {name: recorded[f"shape {number} {name}"] for name in ("int8_codes", "block_scales")}
    want = recorded[f"shape {number} values"]
    assert_same_bits(ss.convert_state({"trace": leaf}, optax.TraceState(0 * want)).trace, want)


def test_the_oldest_pickles_name_a_module_that_is_still_there():
    assert b"stable_state._storage" in (runs_1.FOLDER / "runs.pickle").read_bytes()
    assert isinstance(CASES[2].unpickled()[1], ss.StochasticState)


def test_a_class_that_cloudpickle_saved_by_value():
    case = CASES[IDS.index("6-8bit-alone")]
    params, state = unpickle(FOLDERS[6] / "runs.cloudpickle")
    assert_opens_whole(case, state)
    assert_same_bits(*(case.tx.update(params, s, params)[0] for s in (state, case.unpickled()[1])))
    assert type(state) is ss.EightBitState and "whole_size" not in vars(ss.EightBitState)


def test_the_bits_of_the_noise():
    assert runs_1.rounding_bits() == FACTS["rounding"]


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name in FACTS["dtypes"]])
def test_stored_dtypes(name):
    released = FACTS["dtypes"][name]
    stored = runs_1.stored_dtypes(OPTIMIZERS[name](RATE))
    stored = {path.removeprefix(".inner"): dtype for path, dtype in stored.items()}
    floats = [path for path, dtype in released.items() if "float" in dtype]
    shared = [path for path in floats if path in stored]  # Older optax has other fields.
    assert shared or not floats
    for path in shared:
        widened = any(field in path for field in WIDENED.get(name, ()))
        assert stored[path] == ("float32" if widened else released[path]), path
