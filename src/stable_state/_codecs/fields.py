"""What optax's states can bear. A field that is not listed as narrow stays wide.

Classes go by name, as older optax exports few of them. `tests/slow/test_tracking.py` holds each
entry to a float32 run, and lists the classes that were found unsafe, with the reason.
"""

import jax
from jaxtyping import PyTree

from .._core.trees import containers
from .._core.types import BFLOAT16, INT8, DType

_ANY_WIDTH = {
    "DAdaptAdamWState": "exp_avg exp_avg_sq grad_sum",
    "EmaState": "ema",
    "FactoredState": "v",
    "MomoAdamState": "exp_avg exp_avg_sq",
    "MomoState": "exp_avg",
    "MuonState": "mu",
    "PerElementMeanAndVarianceEMAState": "mean_grads_ema variance_grads_ema",
    "ProdigyState": "exp_avg exp_avg_sq grad_sum",
    "ScaleByAdaDeltaState": "e_g e_x",
    "ScaleByAdamState": "mu nu",
    "ScaleByAdanState": "m v n g",
    "ScaleByAdemamixState": "m1 nu",
    "ScaleByAmsgradState": "mu nu_max",
    "ScaleByBeliefState": "mu nu",
    "ScaleByDistanceOverGradientsState": "grad_sum_of_squares",
    "ScaleByLionState": "mu",
    "ScaleByNovogradState": "mu",
    "ScaleByOptimisticGradientState": "previous_gradient",
    "ScaleByRmsState": "nu",
    "ScaleByRmsWithCountState": "nu",
    "ScaleByRssState": "sum_of_squares",
    "ScaleBySM3State": "nu",
    "ScaleBySimplifiedAdEMAMixState": "n",
    "SophiaState": "mu nu",
    "TraceState": "trace",
}
_BFLOAT16_AT_LEAST = {
    "ScaleByAdemamixState": "m2",
    "ScaleByLBFGSState": "diff_params_memory diff_updates_memory",
    "ScaleByRpropState": "step_sizes prev_updates",
    "ScaleBySimplifiedAdEMAMixState": "m",
}

NARROWEST: dict[tuple[str, object], DType] = {
    (state, field): dtype
    for table, dtype in ((_ANY_WIDTH, INT8), (_BFLOAT16_AT_LEAST, BFLOAT16))
    for state, fields in table.items()
    for field in fields.split()
}

# These hold another optimizer's state, which is judged on its own.
NESTING = {
    "adv_state",
    "base_optimizer_state",
    "fast_state",
    "inner_opt_state",
    "inner_state",
    "inner_states",
    "opt_state",
}

# Elementwise under these, though not shaped like a parameter: a history, or a projection.
RESHAPING = {"ScaleByLBFGSState", "GaLoreState"}

# These take their rate from how far the weights have moved, where rounding noise counts too.
_MEASURING = {"DoGState", "DoWGState", "MechanicState", "ScaleByDistanceOverGradientsState"}


def measures_distance(state: PyTree) -> bool:
    classes = {c for outer in containers(jax.tree.structure(state)) for c in outer}
    return any(is_optax_state(c) and c.__name__ in _MEASURING for c in classes)


def is_optax_state(container: type) -> bool:
    named = container.__name__.endswith("State") or container.__name__ == "ApplyEvery"
    return named and container.__module__.startswith("optax.")
