"""A sample of optax's own tests, from its wheel, with every optimizer that they build wrapped."""

import contextlib
import functools
import inspect
import re
import sys
import unittest

import optax
import pytest

import stable_state as ss

MODULES = """_src.alias_test _src.lookahead_test _src.transform_test experimental._aggregating_test
    schedules._inject_test transforms._accumulation_test transforms._combining_test
    transforms._conditionality_test transforms._freezing_test transforms._masking_test
    transforms._monitoring_test""".split()  # noqa: SIM905
MOST_CASES, MOST_NARROW_CASES = 12, 2  # of one parameterized test

# The tests that a wrapped optimizer is meant to fail with `DriftError`, and why.
REFUSALS = {
    "LookaheadTest.test_lookahead_state_reset": "resetting turns a boolean into an integer",
    "MonitoringTest.test_monitor": "the measurements are missing from the initial state",
    "ExtraArgsTest.test_extra_args": "it trains integer parameters, which are frozen",
}

# These tests cannot pass with narrow state, whatever its format.
NEED_PLAIN_STATE = {
    # They compare the stored state, or its dtypes, with that of the bare optimizer.
    "AliasTest.test_explicit_dtype",
    "AliasTest.test_optimizers_can_be_wrapped_in_inject_hyperparams",
    "MaskedTest.test_masked_state_structure",
    "MaskedTest.test_tree_map_params",
    "TransformTest.test_scale_by_yogi_zero_grads_give_zero_updates",
    *(
        f"FreezeTest.test_freeze_updates_{x}"
        for x in ("flat_partial", "freeze_all", "freeze_none", "nested_partial")
    ),
    # They pass a dict in place of the state that `init` makes.
    "TransformTest.test_scale",
    *(f"TransformTest.test_centralize_{rank}d" for rank in (1, 2, 3)),
    # It wants two optimizers to agree to six digits.
    "TransformTest.test_rms_match_adam",
}

pytestmark = pytest.mark.filterwarnings("ignore::stable_state.PrecisionWarning")


def sample(most=MOST_CASES):
    cases = {}
    for name in MODULES:
        for suite in unittest.defaultTestLoader.loadTestsFromName(f"optax.{name}"):
            for case in suite:
                cases.setdefault(family(case), []).append(case)
    return [case for group in cases.values() for case in group[:: -(-len(group) // most)]]


def family(case):
    """The test's name without its parameters."""
    return (
        f"{type(case).__name__}.{re.sub(r'[0-9]+$', '', case.id().split()[0].rpartition('.')[2])}"
    )


@contextlib.contextmanager
def wrapping_factories(**options):
    """Makes optax's factories wrap what they return to a test."""

    def wrapping(factory):
        @functools.wraps(factory)
        def make(*args, **kwargs):
            tx = factory(*args, **kwargs)
            by_a_test = sys._getframe(1).f_globals["__name__"].endswith("_test")
            wrap = by_a_test and isinstance(tx, optax.GradientTransformation)
            return ss.stabilize(tx, **options) if wrap else tx

        return make

    with pytest.MonkeyPatch.context() as patch:
        for name, module in list(sys.modules.items()):
            if name.startswith("optax") and not name.endswith("_test"):
                for attribute, value in list(vars(module).items()):
                    returns = str(getattr(value, "__annotations__", {}).get("return"))
                    if inspect.isfunction(value) and re.search(
                        "GradientTransf|Aggregator", returns
                    ):
                        patch.setattr(module, attribute, wrapping(value))
        yield


def run(cases, **options):
    with wrapping_factories(**options):
        unittest.TestSuite(cases).debug()


def name_of(case):
    return case.id().split()[0].removeprefix("optax.")


@pytest.mark.parametrize(
    "case",
    [
        case
        for case in sample(MOST_NARROW_CASES)
        if family(case) not in NEED_PLAIN_STATE | REFUSALS.keys()
    ],
    ids=name_of,
)
def test_optax_with_narrow_state(case):
    run([case], state_dtype="8bit", weights="nearest")  # Many of them pass no `params`.


@pytest.mark.parametrize("case", sample(), ids=name_of)
def test_optax(case):
    # This one asserts that half-precision weights get half-precision state, as in bare optax.
    options = {"weights": "nearest"} if family(case) == "AliasTest.test_explicit_dtype" else {}
    try:
        run([case], **options)
    except ss.DriftError:
        if family(case) not in REFUSALS:
            raise


def test_each_listed_refusal_happens():
    for name in REFUSALS:
        with pytest.raises(ss.DriftError):
            run(case for case in sample() if family(case) == name)
