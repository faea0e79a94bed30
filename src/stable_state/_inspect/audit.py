"""`audit`: one optimizer on the user's own parameters, and under each common mix of dtypes."""

import dataclasses
import sys
import time
import warnings
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from .._codecs.fields import measures_distance
from .._compat import enable_x64
from .._core.diff import Drift
from .._core.tracing import Failure, trace, try_trace
from .._core.types import Optimizer, aval_of, dtype_of, float_bits, is_half, is_inexact
from .._optim.stabilize import check_optimizer, stabilize, stabilized
from .._report.errors import DriftWarning, PrecisionWarning, check_callable
from .audit_report import Audit, Row, StabilizeKeywords, spell
from .mixes import KEYWORD_SETS, MIXES, Keywords, Loss, Mix, as_given, state_drifts
from .trial import Findings, run_trial

_QUIET_SECONDS = 3.0

_STATE_SETTINGS: list[StabilizeKeywords] = [
    {"state_dtype": jnp.float32},
    {"state_dtype": jnp.bfloat16, "rounding": "stochastic"},
    {"state_dtype": jnp.int8},
]


def audit(tx: Optimizer, params: PyTree, *, loss: Loss | None = None) -> Audit:
    """Reports whether an optimizer trains these parameters as it would in float32.

    The first row is the parameters as given; the others are common mixes of dtypes. Each says
    whether the state is stable, drifts or crashes. Where anything is narrow, a small copy of
    the parameters runs beside a float32 run. Progress goes to stderr if that takes long.

    Args:
        tx: The optimizer, bare or stabilized.
        params: The parameters, as arrays or `ShapeDtypeStruct`s.
        loss: `loss(params) -> scalar`, for optimizers that take `value` or `value_fn`.
            A quadratic stands in by default.

    >>> tx = ss.stabilize(optax.adam(1e-5), state_dtype=jnp.float32)
    >>> ss.audit(tx, {"w": jnp.ones(3, jnp.bfloat16)}).rows[0].stuck_weights
    ("params['w']",)
    """
    check_optimizer(tx)
    if not any(map(is_inexact, jax.tree.leaves(params))):
        raise ValueError("params has no float leaves, so there is nothing to audit")
    if loss is not None:
        check_callable("loss", loss)
        # The user's own mistake should surface as itself, not as a table of crashes.
        if getattr(aval_of(trace(loss, params).result), "shape", None) != ():
            raise TypeError("loss(params) must return a scalar")
    rows = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PrecisionWarning)
        warnings.simplefilter("ignore", DriftWarning)
        warnings.filterwarnings("ignore", "Explicitly requested dtype")
        subjects = (_Subject(params, loss, keywords) for keywords in KEYWORD_SETS)
        # The fewest extra arguments with which the optimizer runs.
        runnable = (s for s in subjects if s.is_stable(stabilize(tx), MIXES[0]))
        subject = next(runnable, _Subject(params, loss, ()))
        for mix in _with_progress([as_given(params), *MIXES]):
            with enable_x64(mix.x64):
                rows.append(subject.examine(tx, mix))
        sizes = _bytes_by_setting(tx, params)
    widths = {float_bits(dtype_of(x)) for x in jax.tree.leaves(params) if is_inexact(x)}
    return Audit(tuple(rows), sizes, mixed_by_hand=len(widths) > 1)


@dataclasses.dataclass(frozen=True)
class _Subject:
    """All that an optimizer is called with."""

    params: PyTree
    loss: Loss | None
    keywords: Keywords

    def drifts(self, tx: Optimizer, mix: Mix) -> list[Drift] | Failure:
        with enable_x64(mix.x64):
            return state_drifts(tx, self.params, self.loss, mix, self.keywords)

    def is_stable(self, tx: Optimizer, mix: Mix) -> bool:
        return self.drifts(tx, mix) == []

    def examine(self, tx: Optimizer, mix: Mix) -> Row:
        drifts = self.drifts(tx, mix)
        if isinstance(drifts, Failure):
            summary = str(drifts.error).strip().partition("\n")[0]
            row = Row(mix.name, "crashes", error=f"{type(drifts.error).__name__}: {summary}")
        else:
            row = Row(mix.name, "drifts" if drifts else "stable", tuple(drifts))
        castable = self.is_stable(stabilize(tx), mix)
        wide = stabilize(tx, state_dtype=jnp.float32)
        if not castable and not self.is_stable(wide, mix):
            return row
        found = run_trial(tx if castable else wide, self.params, mix, self.keywords)
        row = row._replace(**found._asdict())
        return row if row.sound else row._replace(options=self._cure(tx, mix, found, castable))

    def _cure(self, tx: Optimizer, mix: Mix, found: Findings, castable: bool) -> StabilizeKeywords:
        leaves = jax.tree.leaves(mix.retyped_params(self.params))
        half = any(is_half(dtype_of(leaf)) for leaf in leaves)
        made = stabilized(tx)
        cure: StabilizeKeywords = {}
        if (
            made
            and made.options.narrow_dtype is not None
            and not (found.stalls or found.wrong_updates)
        ):
            cure["state_dtype"] = getattr(jnp, made.options.narrow_dtype.name)  # keep the saving
            cure |= {"rounding": "stochastic"} if made.options.rounding == "stochastic" else {}
        # With half-precision parameters, a plain cast would leave the state narrow, and warn.
        elif half or not castable or found.stalls or found.wrong_updates:
            cure["state_dtype"] = jnp.float32
        if found.stuck_weights:
            cure["weights"] = "stochastic"
        elif mix.as_given and made and made.options.weights:
            cure["weights"] = made.options.weights
        if cure.get("weights") in ("stochastic", "compensated") and self._measures_distance(tx):
            return {"state_dtype": jnp.float32, "weights": "compensated"}
        return cure

    def _measures_distance(self, tx: Optimizer) -> bool:
        traced = try_trace(stabilize(tx).init, self.params)
        return not isinstance(traced, Failure) and measures_distance(traced.result)


def _bytes_by_setting(tx: Optimizer, params: PyTree) -> dict[str, int]:
    """The bytes of the parameters and the state together."""
    inner = made.inner if (made := stabilized(tx)) else tx
    settings = _STATE_SETTINGS
    if any(is_half(dtype_of(leaf)) for leaf in jax.tree.leaves(params)):
        settings = [
            {"state_dtype": state["state_dtype"], "weights": weights}
            for state in settings
            for weights in ("compensated", "stochastic")
        ]
    sizes = {}
    for name, each in {
        "as given": tx,
        **{spell(s): stabilize(inner, **s) for s in settings},
    }.items():
        traced = try_trace(lambda p, each=each: (p, each.init(p)), params)
        if not isinstance(traced, Failure):
            arrays = filter(aval_of, traced.leaves.values())
            sizes[name] = sum(leaf.size * leaf.dtype.itemsize for leaf in arrays)
    return sizes


def _with_progress(mixes: Sequence[Mix]) -> Iterator[Mix]:
    start = time.monotonic()
    for number, mix in enumerate(mixes, 1):
        if time.monotonic() - start >= _QUIET_SECONDS:
            print(f"audit: {number}/{len(mixes)} {mix.name}", file=sys.stderr, flush=True)
        yield mix
