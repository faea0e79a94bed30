"""Deciding how one set of parameters is trained: what is promoted, protected and narrowed.

A plan depends only on the optimizer, its settings and the types of the parameters. Making one takes
several traces, so it is cached.
"""

import dataclasses
from collections.abc import Hashable

from jaxtyping import PyTree

from ..._core.messages.errors import DriftError, warn_precision
from ..._core.messages.formatting import join_truncated, spell_leaves, spell_paths
from ..._core.pytrees.paths import Names, names_of
from ..._core.pytrees.types import (
    INT8,
    INT16,
    DType,
    Optimizer,
    default_float,
    is_half,
    is_narrower,
)
from ..formats.fields import Format
from ..formats.states import EightBitState, PrecisionState, StochasticState, Wrapper
from ..inspection.cache import PerOptimizer
from ..inspection.closures import Parts, parts_of
from .models import Model
from .probes import Probe
from .promotion import Promotion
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
    """

    model: Model
    promotion: Promotion | None = None
    protected: frozenset[Names] = frozenset()
    residual_dtype: DType | None = None
    formats: dict[Names, Format] = dataclasses.field(default_factory=dict)
    wrapper: type[Wrapper] | None = None


_plans = PerOptimizer[dict[Hashable, Plan]](lambda _: {})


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

    def plan(self, params: PyTree, model: Model) -> Plan:
        """`model` gives the types of the floats, and `params` everything else."""
        plans = _plans.of(self.bare)
        types = tuple((names, x.shape, x.dtype) for names, x in model.items())
        key = self.settings, default_float(), types, self.parts.visible_structure(params)
        if key not in plans:
            plans[key] = self._make(params, model)
        return plans[key]

    def _make(self, params: PyTree, model: Model) -> Plan:
        settings = self.settings
        half = frozenset(names for names, x in model.items() if is_half(x.dtype))
        if settings.accepts_rounding or not (half or settings.names_a_precision):
            return Plan(model)

        probe = Probe(self.probed, self.parts, params, model)
        promotion = Promotion(settings.compute_dtype, model)
        if half:
            promotion = promotion._replace(frozen=half & probe.frozen_weights(promotion))
        trained = half - promotion.frozen
        if not (trained or settings.names_a_precision):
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
