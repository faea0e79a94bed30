"""Deciding how one set of parameters is trained: what is promoted, protected and narrowed.

`init` makes the plan, and `update` looks it up. If the state was restored and `init` was never
called, `update` makes it.
"""

import dataclasses
import math
from collections.abc import Hashable

import jax
from jaxtyping import PyTree

from .._formats.fields import Format
from .._formats.states import EightBitState, PrecisionState, StochasticState, Wrapper
from .._messages.errors import DriftError, warn_precision
from .._messages.formatting import join_truncated, spell_leaves, spell_paths
from .._pytrees.paths import Names, by_names, names_of
from .._pytrees.types import (
    INT8,
    INT16,
    DType,
    Optimizer,
    default_float,
    is_half,
    is_inexact,
    is_narrower,
    is_python_scalar,
    type_of,
)
from .._wrapping.cache import PerOptimizer
from .._wrapping.closures import Parts, parts_of
from .probes import Probe
from .promotion import Model, Promotion
from .selection import Selection
from .settings import Settings


@dataclasses.dataclass(frozen=True)
class Plan:
    """The library's choices for one optimizer, its settings and one set of parameters.

    Attributes:
        model: The shapes and dtypes of the float parameters.
        promotion: How the optimizer's inputs are widened. If it is `None`, so is all the rest.
        protected: The half-precision weights onto which the updates are rounded.
        residual_dtype: The dtype of their residuals, if they have any.
        formats: The leaves of the state that are stored in another format than they are computed.
        wrapper: The class that holds the state, if it needs one.
        is_from_init: Whether `init` saw these shapes. `update` may see only a shard of each.
    """

    model: Model
    promotion: Promotion | None = None
    protected: frozenset[Names] = frozenset()
    residual_dtype: DType | None = None
    formats: dict[Names, Format] = dataclasses.field(default_factory=dict)
    wrapper: type[Wrapper] | None = None
    is_from_init: bool = False

    def was_made_for_more_than(self, model: Model) -> bool:
        return self.is_from_init and _size(self.model) > _size(model)


# Each optimizer's plans, by the settings and the parameters' types. The latest comes last.
_plans = PerOptimizer[dict[tuple[Hashable, ...], Plan]](lambda _: {})


@dataclasses.dataclass(frozen=True)
class Planner:
    """Makes and remembers plans.

    Attributes:
        bare: The user's optimizer, with which the plans are remembered.
        probed: The same optimizer in the form that is traced. It must not warn of anything.
    """

    bare: Optimizer
    probed: Optimizer
    settings: Settings

    @property
    def parts(self) -> Parts:
        return parts_of(self.bare)

    def for_init(self, params: PyTree) -> Plan:
        plans = _plans.of(self.bare)
        # `optax.tree_utils.tree_map_params` calls `init` on an empty placeholder, and must get the
        # same containers as the real state has.
        if type(params).__name__ == "_ParamsPlaceholder":
            latest = self._remembered()[:1] or [self._make(params, {})]
            return dataclasses.replace(latest[0], formats={})
        model = model_of(params)
        key = self._key(model)
        plan = plans.pop(key, None) or self._make(params, model)
        plans[key] = dataclasses.replace(plan, is_from_init=True)
        return plans[key]

    def for_update(self, params: PyTree, *, dtypes_are_known: bool) -> Plan:
        """If `update` got no parameters, the gradients stand in, and their dtypes may differ."""
        plans = _plans.of(self.bare)
        model = model_of(params)
        key = self._key(model)
        if dtypes_are_known and key in plans:
            return plans[key]
        may_be_shards = bool(jax.sharding.get_abstract_mesh().manual_axes)

        def fits(plan: Plan) -> bool:
            return plan.model.keys() == model.keys() and all(
                (may_be_shards or plan.model[names].shape == x.shape)
                and (not dtypes_are_known or plan.model[names].dtype == x.dtype)
                for names, x in model.items()
            )

        found = [plan for plan in self._remembered() if fits(plan)]
        if not found:
            plans[key] = self._make(params, model)
            return plans[key]
        return next((plan for plan in found if _size(plan.model) == _size(model)), found[0])

    def _remembered(self) -> list[Plan]:
        """Returns the plans for these settings, from the latest to the earliest."""
        plans = reversed(_plans.of(self.bare).items())
        return [plan for key, plan in plans if key[:2] == (self.settings, default_float())]

    def _key(self, model: Model) -> tuple[Hashable, ...]:
        types = tuple((names, x.shape, x.dtype) for names, x in model.items())
        return self.settings, default_float(), types

    def _make(self, params: PyTree, model: Model) -> Plan:
        settings = self.settings
        half = frozenset(names for names, x in model.items() if is_half(x.dtype))
        is_asked = bool(settings.state_dtype or settings.store or settings.names_a_protection)
        if not is_asked and (not half or settings.weights == "nearest"):
            return Plan(model)

        probe = Probe(self.probed, self.parts, params, model)
        promotion = Promotion(settings.compute_dtype, model)
        if half:
            promotion = promotion._replace(frozen=half & probe.frozen_weights(promotion))
        trained = half - promotion.frozen
        if not is_asked and not trained:
            return Plan(model)
        if any(
            is_narrower(model[k].dtype, promotion.dtype) for k in model.keys() - promotion.frozen
        ):
            _refuse_changes(probe.changed_by_promotion(promotion), promotion.dtype)

        protected = trained if settings.may_protect else frozenset()
        residual_dtype = self._residual_dtype(probe, promotion, bool(protected))
        if (
            protected
            and residual_dtype != INT16
            and probe.is_known_to_be_misled_by_noise(promotion)
        ):
            _warn_of_noisy_weights(params, protected)
        formats = self._formats(probe, promotion)
        wrapper = self._wrapper(bool(protected), formats)
        return Plan(model, promotion, protected, residual_dtype, formats, wrapper)

    def _residual_dtype(self, probe: Probe, promotion: Promotion, protects: bool) -> DType | None:
        if self.settings.weights == "compensated":
            return INT8 if self.settings.state_dtype == "8bit" else INT16
        if self.settings.weights is not None or not protects:
            return None
        # We take over from any nested `stabilize`, which is given float32 weights.
        inner = [options.settings.weights for options in self.parts.nested_options]
        if "compensated" in inner or probe.is_known_to_be_misled_by_noise(promotion):
            return INT16
        return INT16 if probe.uses_weight_copies(promotion) else None

    def _formats(self, probe: Probe, promotion: Promotion) -> dict[Names, Format]:
        if not self.settings.narrows and not self.settings.store:
            return {}
        selection = probe.selection(promotion, self.settings.preferences)
        self.settings.check_formats(selection.formats.values())
        _warn_of_wide_leaves(selection)
        return {names_of(keys): format for keys, format in selection.formats.items()}

    def _wrapper(self, protects: bool, formats: dict[Names, Format]) -> type[Wrapper] | None:
        settings = self.settings
        if "8bit" in settings.named_formats or "8bit" in formats.values():
            return EightBitState
        if protects or settings.names_a_protection:
            return PrecisionState
        return StochasticState if settings.narrows and settings.rounding != "nearest" else None


def model_of(params: PyTree) -> Model:
    floats = {
        k: x for k, x in by_names(params).items() if is_inexact(x) and not is_python_scalar(x)
    }
    types = {names: type_of(leaf) for names, leaf in floats.items()}
    return {names: jax.ShapeDtypeStruct(own.shape, own.dtype) for names, own in types.items()}


def _size(model: Model) -> int:
    return sum(math.prod(x.shape) for x in model.values())


def _refuse_changes(changed: list[str], dtype: DType) -> None:
    if changed:
        raise DriftError(
            f"this optimizer treats leaves by their dtype, but stabilize runs it in {dtype}, which "
            f"would change {join_truncated(changed, 5)}. Choose the leaves by path. A mask or "
            "label function sees the original dtypes if its optimizer is built before it is "
            'wrapped. To promote nothing, pass weights="nearest" and no state_dtype.'
        )


def _warn_of_noisy_weights(params: PyTree, protected: frozenset[Names]) -> None:
    names = spell_leaves("params", params, protected)
    warn_precision(
        "this optimizer measures how far the weights have moved, and will mistake the rounding "
        f"noise in {names} for progress. Leave the weights option out, and "
        "stabilize will keep 16-bit residuals."
    )


def _warn_of_wide_leaves(selection: Selection) -> None:
    if selection.undecided:
        warn_precision(
            f"{spell_paths('state', selection.undecided)} will stay in float32. Only elementwise "
            "state is narrowed. It is found by tracing init on parameters of other shapes, and "
            f"that {selection.obstacle}. Let init take any shapes, or name these leaves in store."
        )
    if selection.complex_leaves:
        warn_precision(
            f"{spell_paths('state', selection.complex_leaves)} will stay at full width, because "
            "there is no narrow format for complex numbers. To save the memory, wrap the optimizer "
            "in optax.contrib.split_real_and_imaginary. To accept it, give these leaves "
            "jnp.float32 in store."
        )
