"""Every optimizer, under every narrow setting, against its float32 run by value."""

import functools
import importlib
import pkgutil

import jax.numpy as jnp
import optax
import pytest
from catalogue import OPTIMIZERS
from regression import FIRST_LOSS, losses
from support import INT8, PROTECTED, STOCHASTIC, bf16

import stable_state as ss
from stable_state._codecs import fields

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
# The most that the final loss may be, over float32's. It is thousands of times below the first.
LIMITS = {"bfloat16": 1.25, "int8": 1.5}


@functools.cache
def float32_run(name, **how):
    return losses(name, ss.stabilize, **how)


def excess(name, options):
    """The mean loss over the last third of the run, against float32's."""
    got = losses(name, functools.partial(ss.stabilize, **options))
    return got[-2:].sum() / float32_run(name)[-2:].sum()


def gain(name, options):
    """The share of float32's fall in loss that bfloat16 weights reach at a fine-tuning rate."""
    how = {"slowed": 0.05, "steps": 600}
    got = losses(name, functools.partial(ss.stabilize, **options), bf16, **how)
    return (FIRST_LOSS - got[-1]) / (FIRST_LOSS - float32_run(name, **how)[-1])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_narrow_state_reaches_float32s_loss(name):
    assert float32_run(name)[-1] < FIRST_LOSS / 1.05
    assert excess(name, STOCHASTIC) < LIMITS["bfloat16"]
    assert excess(name, INT8) < LIMITS["int8"]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_protected_weights_learn_as_float32s_do(name):
    for setting in "bfloat16-stochastic", "int8-compensated":
        assert gain(name, PROTECTED[setting]) == pytest.approx(1, abs=0.1), setting


def test_the_comparisons_fail_without_the_cures(monkeypatch):
    assert excess("adam", {"state_dtype": bf16}) > LIMITS["int8"]
    assert gain("adam", {"state_dtype": jnp.float32, "weights": "nearest"}) < 0.1
    for field in ("SAMState", "cache"), ("MadgradState", "s"), ("COCOBState", "reward"):
        monkeypatch.setitem(fields.NARROWEST, field, jnp.dtype(jnp.int8))
    for name in "sam", "madgrad", "cocob":
        assert excess(name, INT8) > LIMITS["int8"], name


def test_every_state_class_of_optax_has_been_judged():
    modules = [
        m.name for m in pkgutil.walk_packages(optax.__path__, "optax.") if "test" not in m.name
    ]
    members = (x for name in modules for x in vars(importlib.import_module(name)).values())
    classes = {x.__name__ for x in members if isinstance(x, type) and fields.is_optax_state(x)}
    judged = {state for state, _ in fields.NARROWEST} | set(" ".join(UNSAFE.values()).split())
    assert "ScaleByAdamState" in classes
    assert classes - judged == set()
