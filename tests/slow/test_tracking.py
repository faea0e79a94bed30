"""Every optimizer, under every narrow setting, against its float32 run by value."""

import functools
import importlib
import pkgutil
import sys

import jax.numpy as jnp
import optax
import pytest
from catalogue import OPTIMIZERS
from regression import FIRST_LOSS, losses
from support import INT8, PROTECTED, STOCHASTIC, bf16

import stable_state as ss
from stable_state._codecs import fields, selection

# Arrays the size of the model that stay wide, and why.
UNSAFE = {
    "a difference of the two turns negative": "ScaleByRStdDevState ScaleByRStdDevWithCountState",
    "a sum that resets, or a sum of squared differences": "MultiStepsState ApplyEvery "
    "AccumulateAvgUpdatesState PerElementMeanAndSumSqDiffGradsState",
    "the weights are computed from them, so their noise is the weights'": "MadgradState COCOBState",
    "a copy of weights or gradients, subtracted from nearly equal ones": "SAMState DoGState "
    "DoWGState MechanicState ScheduleFreeState ScaleByZoomLinesearchState ZoomLinesearchState "
    "ScaleByBacktrackingLinesearchState BacktrackingLineSearchState",
    "an orthogonal matrix, or whatever the user measures or injects": "GaLoreState MonitorState "
    "SnapshotState InjectHyperparamsState InjectStatefulHyperparamsState",
    "nothing but scalars, keys, flags and other optimizers' states": "EmptyState AddNoiseState "
    "ApplyIfFiniteState ConditionallyMaskState ConditionallyTransformState HutchinsonState "
    "DifferentiallyPrivateAggregateState LookaheadState MaskedState MaybeUpdateState "
    "MultiTransformState PartitionState ReduceLROnPlateauState ScaleByScheduleState "
    "SplitRealAndImaginaryState WrappedScheduleState ZeroNansState",
}
# How far the final loss may be from float32's, as a factor. It is thousands of times below the
# first. Some floors follow the scatter of single second moments, and a line search is chaotic.
FACTOR = 1.25
FACTORS = dict.fromkeys(["acprop", "adamax", "adamaxw", "conditionally_transform", "radam"], 1.75)
FACTORS |= {"multi_steps": 1.75, "lbfgs_backtracking": 3}

MEASURING = ["distance_over_gradients", "dog", "dowg", "mechanize"]
# Slowed down, their first steps would round away in float32 too.
SELF_TUNING = [*MEASURING, "dadapt_adamw", "prodigy"]


@functools.cache
def float32_run(name, **how):
    return losses(name, ss.stabilize, **how)


def factor(name, options):
    """How far the mean loss over the last third of the run is from float32's, either way."""
    got = losses(name, functools.partial(ss.stabilize, **options))
    ratio = got[-2:].sum() / float32_run(name)[-2:].sum()
    return max(ratio, 1 / ratio)


def gain(name, options):
    """The share of float32's fall in loss that bfloat16 weights reach at a fine-tuning rate."""
    how = {"slowed": 1.0 if name in SELF_TUNING else 0.05, "steps": 1800}
    got = losses(name, functools.partial(ss.stabilize, **options), bf16, **how)
    return (FIRST_LOSS - got[-3:].mean()) / (FIRST_LOSS - float32_run(name, **how)[-3:].mean())


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_narrow_state_reaches_float32s_loss(name):
    assert float32_run(name)[-1] < FIRST_LOSS / 5
    for options in STOCHASTIC, INT8:
        assert factor(name, options) < FACTORS.get(name, FACTOR), options


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_protected_weights_learn_as_float32s_do(name):
    # Most of the loss lies in 32 biases, too few to average out stochastic weights' noise.
    noisy = {"bfloat16-stochastic": 0.15, "int8-compensated": 0.03}
    tolerances = {"bfloat16-compensated": 0.03} if name in MEASURING else noisy
    for setting, tolerance in tolerances.items():
        assert gain(name, PROTECTED[setting]) == pytest.approx(1, abs=tolerance), setting


def test_noise_in_the_weights_misleads_mechanic_as_the_warning_says():
    with pytest.warns(ss.PrecisionWarning, match="how far the weights have moved"):
        got = losses("mechanize", functools.partial(ss.stabilize, weights="stochastic"), bf16)
    assert got[1] > 10 * float32_run("mechanize")[1]


def test_the_comparisons_fail_without_the_cures(monkeypatch):
    assert factor("adam", {"state_dtype": bf16}) > 2
    assert gain("adam", {"state_dtype": jnp.float32, "weights": "nearest"}) < 0.1
    monkeypatch.setattr(selection, "_weight_copies", lambda _: set())
    for field in ("SAMState", "cache"), ("MadgradState", "s"), ("COCOBState", "reward"):
        monkeypatch.setitem(fields.NARROWEST, field, jnp.dtype(jnp.int8))
    for name in "sam", "madgrad", "cocob":
        assert factor(name, INT8) > 5, name


def test_every_state_class_of_optax_has_been_judged():
    for module in pkgutil.iter_modules(optax.__path__, "optax."):
        if module.ispkg and "._" not in module.name:
            importlib.import_module(module.name)
    loaded = [module for name, module in sys.modules.items() if name.startswith("optax.")]
    members = (x for module in loaded for x in vars(module).values())
    classes = {x.__name__ for x in members if isinstance(x, type) and fields.is_optax_state(x)}
    judged = {state for state, _ in fields.NARROWEST} | set(" ".join(UNSAFE.values()).split())
    assert "ScaleByAdamState" in classes
    assert classes - judged == set()
