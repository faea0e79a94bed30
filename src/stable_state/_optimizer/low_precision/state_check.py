"""Refusing state that was made under other settings, or by a release that stored it differently."""

from collections.abc import Collection

import jax
from jax.tree_util import keystr
from jaxtyping import PyTree

from ..._core.messages.errors import DriftError, warn_precision
from ..._core.messages.formatting import join_truncated, spell_leaves
from ..._core.pytrees.paths import Names, by_names, by_path, names_of
from ..._core.pytrees.types import dtype_of, float_bits, is_half
from ..formats.fields import Place
from ..formats.states import PrecisionState, StochasticState, is_wrapper, residuals_of
from ..formats.storage import Stored, is_coded
from ..inspection.closures import Parts
from .plan import Plan
from .settings import Settings

CONVERT = "Convert it once: state = stable_state.convert_state(state, tx.init(params))"
_BITS = {"8bit": 8, "bfloat16": 16, "float32": 32}


def check_wrapper(
    plan: Plan, parts: Parts, settings: Settings, state: PyTree, params: PyTree
) -> None:
    """Raises if the state has another class or other residuals than the plan needs."""
    name = type(state).__name__
    half = [names for names, x in plan.model.items() if is_half(x.dtype)]
    if plan.wrapper is None and (parts.nested_options or parts.has_foreign_code):
        return  # A wrapper may be that of a `stabilize` inside.
    if not isinstance(state, plan.wrapper) if plan.wrapper else is_wrapper(state):
        if isinstance(state, PrecisionState) and settings.may_protect and not half:
            raise _other_dtypes("half-precision", params, plan.model)
        is_wide = not any(is_half(dtype_of(x)) for x in jax.tree.leaves(state))
        is_for_float32 = isinstance(state, StochasticState) if settings.narrows else is_wide
        if plan.wrapper is PrecisionState and is_for_float32 and not settings.names_a_protection:
            raise _other_dtypes("float32", params, plan.protected)
        wanted = plan.wrapper.__name__ if plan.wrapper else "the optimizer's own"
        raise _other_setting(f"it has the class {name}, and not {wanted}")
    if plan.wrapper is None:
        return

    assert plan.promotion is not None
    residuals = residuals_of(state)
    wanted = frozenset() if plan.residual_dtype is None else plan.protected
    held = by_names(residuals).keys() - plan.promotion.frozen
    if missing := wanted - held:
        if residuals is not None:
            raise _other_dtypes("float32", params, missing)
        raise _other_setting(f"it has no residual for {spell_leaves('params', params, missing)}")
    if wide := (held - wanted).intersection(plan.model).difference(half):
        raise _other_dtypes("half-precision", params, wide)
    if needless := held - wanted:
        names = spell_leaves("params", residuals, needless)
        raise _other_setting(f"it has a needless residual for {names}")


def check_formats(plan: Plan, leaves: list[tuple[Place, Stored]]) -> None:
    """Raises if a leaf is narrower than `init` makes it. A wider one only takes more memory."""
    assert plan.promotion is not None
    missing = plan.formats.keys() - {names_of(place.keys) for place, _ in leaves}
    if missing:
        names = join_truncated(sorted(".".join(("state", *names)) for names in missing), 5)
        raise _other_setting(f"it has no array at {names}")

    narrower = []
    wider = []
    for place, leaf in leaves:
        if is_wrapper(leaf) or plan.promotion.leaves_alone(place, leaf):
            continue
        held = "8bit" if is_coded(leaf) else str(dtype_of(leaf))
        bits = 8 if is_coded(leaf) else float_bits(dtype_of(leaf))
        format = plan.formats.get(names_of(place.keys))
        wanted = format or plan.promotion.dtype.name
        difference = f"state{keystr(place.keys)} is in {held}, not {wanted}"
        is_other_half = format == "bfloat16" != held and not is_coded(leaf) and is_half(leaf.dtype)
        if 0 < bits < _BITS.get(wanted, 64) or is_other_half:
            narrower.append(difference)
        elif format is not None and bits > _BITS[format]:
            wider.append(difference)
    if narrower:
        raise _other_setting(join_truncated(narrower, 5))
    if wider:
        warn_precision(
            f"this state is wider than was asked for: {join_truncated(wider, 5)}. {CONVERT}"
        )


def _other_dtypes(made_for: str, params: PyTree, names: Collection[Names]) -> DriftError:
    items = [(keys, x) for keys, x in by_path(params).items() if names_of(keys) in names]
    leaves = join_truncated([f"params{keystr(keys)} is {dtype_of(x)}" for keys, x in items], 5)
    return DriftError(
        f"this state is what init makes for {made_for} weights, but {leaves}. If you cast the "
        f"weights, do so before init. This state can be kept. {CONVERT}"
    )


def _other_setting(difference: str) -> DriftError:
    return DriftError(
        f"this state was made under another setting or release: {difference}. {CONVERT}"
    )
