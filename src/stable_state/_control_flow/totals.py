"""Summing in float32 a Python scalar that `lax` would promote to half precision.

The loop carries such a total in float32, and returns it in `lax`'s dtype. Every other value keeps
the type that it has when the total is in half precision.
"""

from collections.abc import Collection, Mapping

import jax
from jaxtyping import PyTree

from .._casting.checks import check_casts
from .._casting.enforce import floats_like, recast
from .._messages.errors import DriftError, Replay
from .._messages.formatting import spell_paths
from .._pytrees.paths import by_path
from .._pytrees.types import FLOAT16, FLOAT32, DType, dtype_of, is_half
from .._tracing.totals import totals_among
from .._tracing.trace import Failure, try_trace

Totals = Mapping[int, DType]  # the dtype that `lax` gives each total, by its position in the carry


def half_precision_totals(step: Replay, began_weak: Collection[int]) -> Totals:
    """Returns the totals among the weakly typed leaves that the step makes half-precision."""
    traced = try_trace(step.step, *step.arguments)
    if isinstance(traced, Failure):
        return {}
    half = {
        keys: (position, dtype)
        for position, (keys, leaf) in enumerate(traced.leaves.items())
        if position in began_weak and (dtype := dtype_of(leaf)) is not None and is_half(dtype)
    }
    return dict(half[keys] for keys in totals_among(traced, half))


def in_lax_dtypes(carry: PyTree, totals: Totals) -> PyTree:
    return recast(carry, lambda position, _: totals.get(position)) if totals else carry


def in_float32(carry: PyTree, totals: Totals) -> PyTree:
    return in_lax_dtypes(carry, dict.fromkeys(totals, FLOAT32))


def returned(carry: PyTree, totals: Totals, check_values: bool | None) -> PyTree:
    """Returns the loop's final carry. A total can outgrow float16, but hardly bfloat16."""
    narrow = in_lax_dtypes(carry, totals)
    return (
        check_casts(carry, narrow, "carry", check_values) if FLOAT16 in totals.values() else narrow
    )


def with_other_types_kept(
    new: PyTree, y: PyTree, usual: tuple[PyTree, PyTree], totals: Totals
) -> tuple[PyTree, PyTree]:
    """Casts what the body has computed from its float32 totals to the `usual` dtypes."""
    dtypes = [dtype_of(leaf) for leaf in jax.tree.leaves(usual[0])]

    def choose(position: int, _: DType) -> DType | None:
        return dtypes[position] if position not in totals and is_half(dtypes[position]) else None

    return recast(new, choose), floats_like(y, usual[1])


def cannot_widen(carry: PyTree, totals: Totals) -> DriftError:
    paths = [keys for position, keys in enumerate(by_path(carry)) if position in totals]
    return DriftError(
        f"{spell_paths('carry', paths)} starts as a Python scalar and is only added to, so it "
        "would stall in half precision, but the body raises when it is summed in float32. Start it "
        "as jnp.float32(0), and let the body accept that. To accept the rounding, start it as a "
        "half-precision array."
    )
