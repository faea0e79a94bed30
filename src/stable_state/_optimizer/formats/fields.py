"""How narrowly each field of optax's states can be stored without harming training.

A field of optax's that is not listed here stays in float32, and the state of other optimizers is
narrowed to bfloat16 at most. Classes are identified by name, because older optax exports few of
them. `test_tracking.py` compares each entry with a float32 run on four kinds of problem, and
gives the reason for each class that is left out.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
from jax.tree_util import GetAttrKey, KeyPath
from jaxtyping import PyTree

from ..._core.compat import is_optax_state
from ..._core.pytrees.paths import containers, key_name
from ..._core.pytrees.types import Leaf

# A "wide" leaf stays in the dtype that it is computed in, which is float32 or float64.
Format = Literal["8bit", "bfloat16", "float32", "wide"]
FORMATS: tuple[Format, ...] = ("8bit", "bfloat16", "float32", "wide")  # narrowest first
NARROW_FORMATS = FORMATS[:2]

Field = tuple[str, object]  # the name of a state class, and of one of its fields

_ANY_FORMAT = {
    "DAdaptAdamWState": "exp_avg exp_avg_sq grad_sum",
    "FactoredState": "v",
    "PerElementMeanAndVarianceEMAState": "mean_grads_ema variance_grads_ema",
    "ProdigyState": "exp_avg exp_avg_sq grad_sum",
    "ScaleByAdamState": "mu nu",
    "ScaleByAdanState": "m v n g",
    "ScaleByAdemamixState": "m1",
    "ScaleByAmsgradState": "mu nu_max",
    "ScaleByDistanceOverGradientsState": "grad_sum_of_squares",
    "ScaleByLionState": "mu",
    "ScaleByNovogradState": "mu",
    "ScaleByOptimisticGradientState": "previous_gradient",
    "ScaleByRmsState": "nu",
    "ScaleByRmsWithCountState": "nu",
    "ScaleByRssState": "sum_of_squares",
    "ScaleBySM3State": "nu",
    "SophiaState": "mu nu",
    "TraceState": "trace",
}
_BFLOAT16_AT_LEAST = {
    "MuonState": "mu",  # Orthogonalizing it magnifies the noise in its weakest directions.
    "ScaleByAdaDeltaState": "e_g e_x",  # The step is their ratio, and feeds back into them.
    "ScaleByBeliefState": "mu nu",  # `nu` measures the noise in `mu` as if it were the gradient's.
    "ScaleByLBFGSState": "diff_params_memory diff_updates_memory",
    "ScaleByRpropState": "step_sizes prev_updates",
    # Each of these divides a wider field. After a sudden rise, 8 bits would clip only the divisor.
    "MomoAdamState": "exp_avg_sq",
    "ScaleByAdemamixState": "m2 nu",
    "ScaleBySimplifiedAdEMAMixState": "m n",
}
# These hold squares or magnitudes, so "8bit" can spend the sign bit on precision. The fields that
# Sophia and SM3 call `nu` can be negative.
_NEVER_NEGATIVE = {
    "DAdaptAdamWState": "exp_avg_sq",
    "FactoredState": "v v_row v_col",
    "MomoAdamState": "exp_avg_sq",
    "ProdigyState": "exp_avg_sq",
    "ScaleByAdaDeltaState": "e_g e_x",
    "ScaleByAdamState": "nu",
    "ScaleByAdanState": "n",
    "ScaleByAdemamixState": "nu",
    "ScaleByAmsgradState": "nu nu_max",
    "ScaleByBeliefState": "nu",
    "ScaleByDistanceOverGradientsState": "grad_sum_of_squares",
    "ScaleByRmsState": "nu",
    "ScaleByRmsWithCountState": "nu",
    "ScaleByRssState": "sum_of_squares",
    "ScaleBySimplifiedAdEMAMixState": "n",
}


def _fields_in(table: dict[str, str]) -> list[Field]:
    return [(state, field) for state, names in table.items() for field in names.split()]


NARROWEST: dict[Field, Format] = dict.fromkeys(_fields_in(_ANY_FORMAT), "8bit")
NARROWEST.update(dict.fromkeys(_fields_in(_BFLOAT16_AT_LEAST), "bfloat16"))
_UNSIGNED = set(_fields_in(_NEVER_NEGATIVE))

# Each of these fields holds another optimizer's state, which is judged by its own fields.
NESTING = {
    "adv_state",
    "base_optimizer_state",
    "fast_state",
    "inner_opt_state",
    "inner_state",
    "inner_states",
    "opt_state",
}
# Under these classes a leaf is elementwise though it lacks a parameter's shape: it is a history
# of such arrays, or a projection of one.
_RESHAPING = {"ScaleByLBFGSState", "GaLoreState"}
_ACCUMULATORS = {("MultiStepsState", "acc_grads"), ("ApplyEvery", "grad_acc")}
_SIGNED_DIVISORS = {("SophiaState", "nu")}
# These compare the weights with earlier ones, and would take rounding noise for progress.
_MISLED_BY_NOISE = {
    "DoGState",
    "DoWGState",
    "MechanicState",
    "ProdigyState",
    "ScaleByDistanceOverGradientsState",
    "ScheduleFreeState",
}


class Place(NamedTuple):
    """Where a leaf is in a state: its path, and the class of each container along that path."""

    keys: KeyPath
    containers: tuple[type, ...]

    @property
    def optax_fields(self) -> list[Field]:
        """The fields of optax's states that the leaf belongs to. It is empty for other states."""
        return [
            (container.__name__, key_name(key))
            for container, key in zip(self.containers, self.keys, strict=True)
            if is_optax_state(container) and key_name(key) not in NESTING
        ]

    @property
    def narrowest(self) -> Format:
        limits: list[Format] = [NARROWEST.get(field, "wide") for field in self.optax_fields]
        return widest(*limits) if limits else "bfloat16"

    @property
    def can_be_negative(self) -> bool:
        return _UNSIGNED.isdisjoint(self.optax_fields)

    @property
    def is_numerator(self) -> bool:
        """Whether the optimizer is known never to divide by this leaf."""
        is_listed = self.narrowest == "8bit"
        return is_listed and self.can_be_negative and _SIGNED_DIVISORS.isdisjoint(self.optax_fields)

    @property
    def without_field(self) -> KeyPath:
        """A path that is the same for one parameter's leaves in all fields of an optax state."""
        pairs = zip(self.containers, self.keys, strict=True)
        return tuple(k for c, k in pairs if not is_optax_state(c) or key_name(k) in NESTING)

    @property
    def is_accumulator(self) -> bool:
        return not _ACCUMULATORS.isdisjoint(self.optax_fields)

    @property
    def may_be_reshaped(self) -> bool:
        return any(is_optax_state(c) and c.__name__ in _RESHAPING for c in self.containers)


def with_places(
    state: PyTree, is_leaf: Callable[[object], bool] | None = None
) -> list[tuple[Place, Leaf]]:
    items, treedef = jax.tree.flatten_with_path(state, is_leaf=is_leaf)
    pairs = zip(items, containers(treedef), strict=True)
    return [(Place(keys, outer), leaf) for (keys, leaf), outer in pairs]


def widest(*formats: Format) -> Format:
    return max(formats, key=FORMATS.index)


def is_misled_by_noise(place: Place) -> bool:
    return any(is_optax_state(c) and c.__name__ in _MISLED_BY_NOISE for c in place.containers)


def field_name(keys: KeyPath) -> object:
    """Returns the name by which `store` can refer to the field that holds a leaf, or `None`."""
    names = [key_name(key) for key in keys if key_name(key) is not None]
    fields = [key.name for key in keys if isinstance(key, GetAttrKey) and key.name not in NESTING]
    return next(iter(fields or names), None)
