"""Every optimizer, under every narrow setting, against its float32 run by value."""

import functools
import importlib
import pkgutil
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from catalogue import OPTIMIZERS, parameters
from problems import runs, shortfalls
from regression import FIRST_LOSS, STEPS, losses
from support import EIGHT_BIT, PROTECTED, bf16

import stable_state as ss
from stable_state._optimizer.formats import fields
from stable_state._optimizer.low_precision import selection

pytestmark = pytest.mark.slow

# Arrays the size of the model that stay wide, and why.
UNSAFE = {
    "a difference of the two turns negative": "ScaleByRStdDevState ScaleByRStdDevWithCountState",
    "a sum that resets, or a sum of squared differences": "MultiStepsState ApplyEvery "
    "AccumulateAvgUpdatesState PerElementMeanAndSumSqDiffGradsState",
    "the weights are computed from them, so their noise is the weights'": "MadgradState COCOBState",
    "a copy of weights or gradients, subtracted from nearly equal ones": "SAMState DoGState "
    "DoWGState MechanicState ScheduleFreeState ScaleByZoomLinesearchState ZoomLinesearchState "
    "ScaleByBacktrackingLinesearchState BacktrackingLineSearchState",
    "its product with the weights is subtracted from a nearly equal number": "MomoState",
    "it may average the weights, whose differences are far smaller than they are": "EmaState",
    "an orthogonal matrix, or whatever the user measures or injects": "GaLoreState MonitorState "
    "SnapshotState InjectHyperparamsState InjectStatefulHyperparamsState",
    "nothing but scalars, keys, flags and other optimizers' states": "EmptyState AddNoiseState "
    "ApplyIfFiniteState ConditionallyMaskState ConditionallyTransformState HutchinsonState "
    "DifferentiallyPrivateAggregateState LookaheadState MaskedState MaybeUpdateState "
    "MultiTransformState PartitionState ReduceLROnPlateauState ScaleByScheduleState "
    "SplitRealAndImaginaryState WrappedScheduleState ZeroNansState",
}
# These need a longer run to reach their final loss. Until then the loss falls so steeply that a
# lead or a lag of a few percent of the steps changes it by a factor of two, depending on the seed.
SLOW_TO_SETTLE = """acprop adamax adamaxw conditionally_transform multi_steps radam sam
    schedule_free_adamw""".split()  # noqa: SIM905

# Between them, these have every field that is narrowed.
JUDGED = """adabelief adadelta adafactor adagrad adam adan ademamix amsgrad dadapt_adamw
    debiased_rmsprop distance_over_gradients lars lbfgs lion momentum momo_adam muon novograd
    optimistic_gradient_descent prodigy rmsprop rprop simplified_ademamix sm3 sophia""".split()  # noqa: SIM905
JUDGED = [name for name in JUDGED if name in OPTIMIZERS]  # Older optax has fewer.
MEASURING = ["distance_over_gradients", "dog", "dowg", "mechanize"]
MISLED = [*MEASURING, "cocob", "madgrad", "prodigy", "sam", "schedule_free_adamw"]
# Slowed down, their first steps would round away in float32 too.
SELF_TUNING = [*MEASURING, "dadapt_adamw", "prodigy"]
# Protection does not depend on the optimizer, so these stand for the ways of using the weights.
READING_WEIGHTS = ["adamw", "adafactor", "apply_every", "cocob", "lamb", "lbfgs", "lion", "madgrad"]
READING_WEIGHTS += ["momentum", "momo", "multi_steps", "muon", "sam", "schedule_free_adamw"]


SEEDS = 3  # of the rounding noise. Each bound has to hold on all of them.


@functools.cache
def float32_run(name, **how):
    return losses(name, {}, 1, **how)[0]


def factors(name, options):
    """How far the mean loss is from float32's, either way, in the first or last third of a run."""
    steps = 4 * STEPS if name in SLOW_TO_SETTLE else STEPS
    got, want = losses(name, options, SEEDS, steps=steps), float32_run(name, steps=steps)
    assert want[-1] < FIRST_LOSS / 5
    ratios = np.stack([got[:, :2].sum(1) / want[:2].sum(), got[:, -2:].sum(1) / want[-2:].sum()])
    return np.maximum(ratios, 1 / ratios).max(0)


def gains(name, options):
    """How much the loss improves with bfloat16 weights at a small rate, relative to float32."""
    how = {"slowed": 1.0 if name in SELF_TUNING else 0.05, "steps": 1800}
    got, want = losses(name, options, SEEDS, bf16, **how), float32_run(name, **how)
    return (FIRST_LOSS - got[:, -3:].mean(1)) / (FIRST_LOSS - want[-3:].mean())


@functools.cache
def float32_runs(name):
    return runs(name, {}, 1)[0]


def worst(name, options, seeds=SEEDS):
    """For each seed, the largest factor by which it is worse than float32, and on which problem."""
    found = [shortfalls(got, float32_runs(name)) for got in runs(name, options, seeds)]
    return [max((factor, kind) for kind, factor in each.items()) for each in found]


def narrow_fields(name):
    state = jax.eval_shape(OPTIMIZERS[name](0.1).init, parameters(jnp.float32))
    places = (place for place, _ in fields.with_places(state))
    return {field for place in places for field in place.optax_fields if field in fields.NARROWEST}


def test_every_entry_of_the_table_is_judged_on_four_problems():
    unjudged = set(fields.NARROWEST).difference(*map(narrow_fields, JUDGED))
    # This one only reports statistics of the gradients, and does not affect training.
    exempt = {"PerElementMeanAndVarianceEMAState"}
    assert {state for state, _ in unjudged} & state_classes() <= exempt


@pytest.mark.parametrize("name", JUDGED)
def test_narrow_state_trains_on_four_kinds_of_problem(name):
    is_coded = any(fields.NARROWEST[field] == "8bit" for field in narrow_fields(name))
    options = EIGHT_BIT if is_coded else {"state_dtype": bf16}
    factor, kind = max(worst(name, options))
    assert factor < 1.4, kind


@pytest.mark.parametrize(
    ("name", "store"),
    [
        ("adabelief", {"mu": "8bit", "nu": "8bit"}),
        ("adadelta", {"e_g": "8bit", "e_x": "8bit"}),
        ("momo_adam", {"exp_avg": "8bit"}),
        ("lars", {"trace": "8bit"}),
        ("muon", {"mu": "8bit"}),
    ],
)
def test_fields_that_are_kept_wider_fail_without_that(name, store):
    assert max(worst(name, {"store": store}))[0] > 1.4


@pytest.mark.parametrize("name", sorted(set(OPTIMIZERS) - {*JUDGED, "lbfgs_backtracking"}))
def test_narrow_state_reaches_float32s_loss(name):
    assert factors(name, EIGHT_BIT).max() < 1.25


def test_a_backtracking_line_search_keeps_float32s_loss_to_the_end():
    for got in runs("lbfgs_backtracking", EIGHT_BIT, SEEDS):
        found = shortfalls(got, float32_runs("lbfgs_backtracking"))
        assert found["full-batch"] < 1.4
        assert found["far from the origin"] < 1.4
        # On noisy batches this search is chaotic in float32 too, so only divergence counts there.
        assert got["noisy"].losses[-1] < 0.01
        assert got["ill-conditioned"].losses[-1] < 0.01


@pytest.mark.parametrize("name", [*SELF_TUNING, *READING_WEIGHTS])
def test_protected_weights_learn_as_float32s_do(name):
    # Most of the loss lies in 32 biases, too few to average out stochastic weights' noise.
    has_residuals = name in MISLED
    assert gains(name, {"state_dtype": bf16}) == pytest.approx(
        1, abs=0.03 if has_residuals else 0.15
    )
    if not has_residuals:
        assert gains(name, PROTECTED["8bit-compensated"]) == pytest.approx(1, abs=0.03)


def test_noise_in_the_weights_misleads_mechanic_as_the_warning_says():
    with pytest.warns(ss.PrecisionWarning, match="how far the weights have moved"):
        got = losses("mechanize", {"weights": "stochastic"}, SEEDS, bf16)
    assert got[:, 1].min() > 10 * float32_run("mechanize")[1]


def test_the_comparisons_fail_without_the_precautions(monkeypatch):
    assert factors("adam", {"state_dtype": bf16, "rounding": "nearest"}).min() > 2
    assert gains("adam", {"state_dtype": jnp.float32, "weights": "nearest"}).max() < 0.1
    monkeypatch.setattr(selection, "weight_copies", lambda _: set())
    for field in ("SAMState", "cache"), ("MadgradState", "s"), ("COCOBState", "reward"):
        monkeypatch.setitem(fields.NARROWEST, field, "8bit")
    for name in "sam", "madgrad", "cocob":
        assert factors(name, EIGHT_BIT).min() > 5, name


def state_classes():
    for module in pkgutil.iter_modules(optax.__path__, "optax."):
        if module.ispkg and "._" not in module.name:
            importlib.import_module(module.name)
    loaded = [module for name, module in sys.modules.items() if name.startswith("optax.")]
    members = (x for module in loaded for x in vars(module).values())
    return {x.__name__ for x in members if isinstance(x, type) and fields.is_optax_state(x)}


def test_every_state_class_of_optax_has_been_judged():
    classes = state_classes()
    judged = {state for state, _ in fields.NARROWEST} | set(" ".join(UNSAFE.values()).split())
    assert "ScaleByAdamState" in classes
    assert classes - judged == set()
