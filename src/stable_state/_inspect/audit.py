"""`audit`, which checks an optimizer on the user's parameters and in each common mix of dtypes."""

import functools
import sys
import time
import warnings
from collections.abc import Hashable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath, keystr
from jaxtyping import PyTree

from .._codecs.fields import field_name, measures_distance
from .._compat import enable_x64
from .._core.diff import Drift
from .._core.tracing import Failure, trace, try_trace
from .._core.types import Optimizer, aval_of, dtype_of, float_bits, is_half, is_inexact
from .._optim.stabilize import check_optimizer, stabilize, stabilized
from .._report.errors import DriftWarning, PrecisionWarning, check_callable
from .audit_report import Audit, Row, StabilizeKeywords, spell
from .mixes import KEYWORD_SETS, MIXES, Keywords, Loss, Mix, as_given, state_drifts
from .trial import Findings, Trial, storage_options

_QUIET_SECONDS = 3.0  # Progress is printed once an audit has taken this long.

_MOST_FIELDS_TRIED = 3  # Each field that is tried in float32 costs one more compile.

_BFLOAT16: StabilizeKeywords = {"state_dtype": jnp.bfloat16, "rounding": "stochastic"}
_STATE_SETTINGS: list[StabilizeKeywords] = [
    {"state_dtype": jnp.float32},
    _BFLOAT16,
    {"state_dtype": "8bit"},
    {"state_dtype": jnp.int8},
]


def audit(tx: Optimizer, params: PyTree, *, loss: Loss | None = None) -> Audit:
    """Reports whether an optimizer trains these parameters as it would in float32.

    The first row is for the parameters as given, and the others are for common mixes of dtypes.
    Each says whether the state keeps its type. Wherever a leaf is narrow, a small copy of the
    parameters is also trained beside a float32 run. If that takes long, progress is printed to
    stderr.

    Args:
        tx: The optimizer, bare or stabilized.
        params: The parameters, as arrays or `ShapeDtypeStruct`s.
        loss: A function from the parameters to a scalar, for optimizers that take `value` or
            `value_fn`. It is only traced. The default is a quadratic.

    Returns:
        An `Audit`, which prints as a table and is false if nothing was found. Its `options` are the
        keywords for `stabilize` that we recommend.

    Raises:
        TypeError: If `tx` is not an optimizer, or `loss` does not return a scalar.
        ValueError: If `params` has no float leaves.

    Examples:
        >>> tx = ss.stabilize(optax.sgd(1e-5), state_dtype=jnp.float32)
        >>> ss.audit(tx, {"w": jnp.ones(3, jnp.bfloat16)}).rows[0].stuck_weights
        ("params['w']",)
    """
    check_optimizer(tx)
    if not any(map(is_inexact, jax.tree.leaves(params))):
        raise ValueError("params has no float leaves, so there is nothing to audit")
    if loss is not None:
        check_callable("loss", loss)
        # An error in the user's loss is raised here, so that it does not fill the table with
        # crashes.
        if getattr(aval_of(trace(loss, params).result), "shape", None) != ():
            raise TypeError("loss(params) must return a scalar")
    rows = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PrecisionWarning)
        warnings.simplefilter("ignore", DriftWarning)
        warnings.filterwarnings("ignore", "Explicitly requested dtype")
        # Use the fewest extra arguments with which the optimizer runs.
        auditors = (_Auditor(tx, params, loss, keywords) for keywords in KEYWORD_SETS)
        runnable = (each for each in auditors if each.is_stable(stabilize(tx), MIXES[0]))
        auditor = next(runnable, _Auditor(tx, params, loss, ()))
        for mix in _with_progress([as_given(params), *MIXES]):
            with enable_x64(mix.x64):
                rows.append(auditor.examine(mix))
        sizes = _bytes_by_setting(tx, params)
    widths = {float_bits(dtype_of(x)) for x in jax.tree.leaves(params) if is_inexact(x)}
    return Audit(tuple(rows), sizes, mixed_by_hand=len(widths) > 1)


class _Auditor:
    """Examines one optimizer in one mix after another, and shares trials between equal mixes."""

    def __init__(self, tx: Optimizer, params: PyTree, loss: Loss | None, keywords: Keywords):
        self._tx, self._params, self._loss, self._keywords = tx, params, loss, keywords
        self._made = stabilized(tx)
        self._inner = self._made.inner if self._made else tx
        self._trials: dict[Hashable, Findings] = {}

    def drifts(self, tx: Optimizer, mix: Mix) -> list[Drift] | Failure:
        with enable_x64(mix.x64):
            return state_drifts(tx, self._params, self._loss, mix, self._keywords)

    def is_stable(self, tx: Optimizer, mix: Mix) -> bool:
        return self.drifts(tx, mix) == []

    def examine(self, mix: Mix) -> Row:
        tx, drifts = self._tx, self.drifts(self._tx, mix)
        if isinstance(drifts, Failure):
            summary = str(drifts.error).strip().partition("\n")[0]
            row = Row(mix.name, "crashes", error=f"{type(drifts.error).__name__}: {summary}")
        else:
            row = Row(mix.name, "drifts" if drifts else "stable", tuple(drifts))
        castable = row.verdict == "stable" or self.is_stable(stabilize(tx), mix)
        wide = stabilize(tx, state_dtype=jnp.float32)
        if not castable and not self.is_stable(wide, mix):
            return row
        found = self._trial(tx if castable else wide, mix)
        row = row._replace(
            stalls=_names("state", found.stalls),
            wrong_updates=_names("params", found.wrong_updates),
            stuck_weights=_names("params", found.stuck_weights),
        )
        return row if row.sound else row._replace(options=self._recommend(mix, found, castable))

    def _trial(self, tx: Optimizer, mix: Mix) -> Findings:
        made = stabilized(tx)
        options = made.options if made else None
        # The trial's gradients are equal in every dtype, so after promotion all mixes are alike.
        promotes = options is not None and options.compute_dtype is not None
        dtypes = () if promotes else (mix.params, mix.grads, mix.loss if self._keywords else None)
        key = options, made and made.inner is self._tx, mix.as_given, tuple(map(str, dtypes))
        if key not in self._trials:
            with enable_x64(mix.x64):
                self._trials[key] = Trial(tx, self._params, mix, self._keywords).run()
        return self._trials[key]

    def _recommend(self, mix: Mix, found: Findings, castable: bool) -> StabilizeKeywords:
        """Returns the keywords for `stabilize` that make the bare optimizer sound in this mix."""
        options = self._made.options if self._made else None
        weights: StabilizeKeywords = {}
        if found.stuck_weights:
            weights = {"weights": "stochastic"}
        elif mix.as_given and options and options.weights:
            weights = {"weights": options.weights}
        protects = weights.get("weights") in ("stochastic", "compensated")
        if protects and self._measures_distance():
            return {"state_dtype": jnp.float32, "weights": "compensated"}

        # Someone who has half-precision weights or narrow state wants to save memory.
        if _has_half_precision(self._params) or (options and options.narrows):
            storage = self._narrowest_sound_storage
            if storage is not None and protects and not (options and options.narrows):
                # Protecting the weights already implies stochastic rounding.
                return {k: v for k, v in storage.items() if k != "rounding"} | weights
            if storage is not None:
                return storage | weights
        # With half-precision parameters, a plain cast would leave the state narrow, and warn.
        half = _has_half_precision(mix.retyped_params(self._params))
        needs_float32 = half or not castable or found.stalls or found.wrong_updates
        return ({"state_dtype": jnp.float32} if needs_float32 else {}) | weights

    @functools.cached_property
    def _narrowest_sound_storage(self) -> StabilizeKeywords | None:
        """The user's own narrow storage or else bfloat16, with at most some fields kept wide."""
        candidates: list[StabilizeKeywords] = [_BFLOAT16]
        if self._made is not None and self._made.options.narrows:
            own = storage_options(self._made.options)
            dtype = own["state_dtype"]
            own["state_dtype"] = dtype if dtype == "8bit" else getattr(jnp, str(dtype))
            candidates.insert(0, {k: v for k, v in own.items() if v} | {"rounding": "stochastic"})

        if not self.is_stable(stabilize(self._inner, **_BFLOAT16), MIXES[0]):
            return None

        def trial(storage: StabilizeKeywords) -> Findings:
            return self._trial(stabilize(self._inner, **storage), MIXES[0])

        for storage in candidates:
            found, store = trial(storage), storage.get("store", {})
            if not found.stalls and not found.wrong_updates:
                return storage
            if callable(store):
                continue
            stalled = {field_name(keys) for keys in found.stalls}
            each_alone = [{name} for name in dict.fromkeys(map(field_name, found.narrow))]
            for names in [stalled] if stalled else each_alone[:_MOST_FIELDS_TRIED]:
                if None in names or len(names) == len(each_alone):  # Nothing would stay narrow.
                    continue
                wider = storage | {
                    "store": store | dict.fromkeys(sorted(names, key=str), jnp.float32)
                }
                retried = trial(wider)
                if not retried.stalls and not retried.wrong_updates:
                    return wider
        return None

    def _measures_distance(self) -> bool:
        traced = try_trace(stabilize(self._tx).init, self._params)
        return not isinstance(traced, Failure) and measures_distance(traced.result)


def _has_half_precision(params: PyTree) -> bool:
    return any(is_half(dtype_of(leaf)) for leaf in jax.tree.leaves(params))


def _names(root: str, paths: Sequence[KeyPath]) -> tuple[str, ...]:
    return tuple(root + keystr(keys) for keys in paths)


def _bytes_by_setting(tx: Optimizer, params: PyTree) -> dict[str, int]:
    """Returns the size of the parameters and the state together, under each setting."""
    made = stabilized(tx)
    inner = made.inner if made else tx
    settings = _STATE_SETTINGS
    if _has_half_precision(params):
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
