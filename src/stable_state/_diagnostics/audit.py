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

from .._core.arguments import check_callable, check_optimizer
from .._core.compat import enable_x64
from .._core.messages.errors import DriftWarning, PrecisionWarning
from .._core.pytrees.diff import Drift
from .._core.pytrees.types import Optimizer, aval_of, dtype_of, float_bits, is_half, is_inexact
from .._core.tracing.trace import Failure, trace, try_trace
from .._optimizer.formats.fields import field_name
from .._optimizer.low_precision.settings import Settings
from .._optimizer.stabilize import stabilize, stabilized
from .audit_report import Audit, Row, StabilizeKeywords, spell
from .mixes import KEYWORD_SETS, MIXES, Keywords, Loss, Mix, as_given, state_drifts
from .trial import Findings, Trial, spoiled_by_float16

_QUIET_SECONDS = 3.0  # Progress is printed once an audit has taken this long.

_MOST_FIELDS_TRIED = 3  # Each field that is tried in float32 costs one more compile.

_STATE_SETTINGS: list[StabilizeKeywords] = [
    {},
    {"state_dtype": jnp.bfloat16},
    {"state_dtype": "8bit"},
]


def audit(tx: Optimizer, params: PyTree, *, loss: Loss | None = None) -> Audit:
    """Reports whether an optimizer trains these parameters as it would in float32.

    The first row is for the parameters as given, and the others are for common mixes of dtypes.
    Each says whether the state keeps its type. Wherever a leaf is narrow, a small copy of the
    parameters is also trained beside a float32 run. If that takes long, progress is printed to
    stderr.

    There are three findings. A small leaf is allowed more error, as it averages out less noise.

    - *Stalls:* the mean magnitude of a narrow leaf of the state is more than 20% from float32's.
    - *Wrong updates:* a parameter's updates are not finite, or their size or direction is more than
      20% off over 750 steps, unless they still reach float32's loss on a regression, as SOAP's do.
      So are noisy weights under an optimizer that noise misleads, rows that do not come to rest,
      and updates that change when very small or very large gradients come in float16.
    - *Stuck weights:* a weight loses more than 20% of its updates to rounding. This is judged only
      for the parameters as given.

    The trial uses a corner of each parameter and made-up gradients: 1,500 steps of about 1, then
    1,500 of about 1/8, 750 that are correlated between rows, and 1,500 in which half of the rows
    get none. So an optimizer whose steps scale with the gradient, such as SGD, is judged at that
    scale and not at yours. A `ShapeDtypeStruct` is taken to hold weights of 0.05. Complex
    parameters stay complex in every mix, and the learning rate keeps its dtype. The 8-bit state of
    a `stabilize` inside another optimizer is not judged, so audit that one by itself.

    Args:
        tx: The optimizer, bare or stabilized.
        params: The parameters, as arrays or `ShapeDtypeStruct`s.
        loss: A function from the parameters to a scalar, for optimizers that take `value` or
            `value_fn`. It is only traced. The default is a quadratic.

    Returns:
        An `Audit`, which prints as a table and is false if nothing needs fixing. If `tx` is already
        stabilized, or the parameters have floats of several widths, only a finding for the
        parameters as given makes it true, and the other mixes are shown for information. Its
        `options` are the keywords for `stabilize` that we recommend.

    Raises:
        TypeError: If `tx` is not an optimizer, or `loss` does not return a scalar.
        ValueError: If `params` has no float leaves.

    Examples:
        >>> report = ss.audit(optax.sgd(1e-5), {"w": jnp.ones(3, jnp.bfloat16)})
        >>> report.rows[0].stuck_weights, report.rows[0].cure
        (("params['w']",), 'stabilize(tx)')
    """
    check_optimizer(tx)
    if not any(is_inexact(leaf) for leaf in jax.tree.leaves(params)):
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
    return Audit(tuple(rows), sizes, mixed_by_hand=len(widths) > 1, is_wrapped=bool(stabilized(tx)))


class _Auditor:
    """Examines one optimizer in one mix after another, and shares trials between equal mixes."""

    def __init__(self, tx: Optimizer, params: PyTree, loss: Loss | None, keywords: Keywords):
        self._tx = tx
        self._params = params
        self._loss = loss
        self._keywords = keywords
        made = stabilized(tx)
        self._inner = made.inner if made else tx
        self._settings = made.options.settings if made else Settings()
        self._trials: dict[Hashable, Findings] = {}

    def drifts(self, tx: Optimizer, mix: Mix) -> list[Drift] | Failure:
        with enable_x64(mix.x64):
            return state_drifts(tx, self._params, self._loss, mix, self._keywords)

    def is_stable(self, tx: Optimizer, mix: Mix) -> bool:
        return self.drifts(tx, mix) == []

    def examine(self, mix: Mix) -> Row:
        drifts = self.drifts(self._tx, mix)
        if isinstance(drifts, Failure):
            summary = str(drifts.error).strip().partition("\n")[0]
            row = Row(mix.name, "crashes", error=f"{type(drifts.error).__name__}: {summary}")
        else:
            row = Row(mix.name, "drifts" if drifts else "stable", tuple(drifts))
        tx = self._tx if row.verdict == "stable" else self._closest_that_runs(mix)
        if tx is None:
            return row
        found = self._trial(tx, mix)
        if mix.grads == jnp.float16 and row.verdict != "crashes":
            spoiled = spoiled_by_float16(self._tx, self._params, mix, self._keywords)
            found = found._replace(
                wrong_updates=list(dict.fromkeys([*found.wrong_updates, *spoiled]))
            )
        row = row._replace(
            stalls=_names("state", found.stalls),
            wrong_updates=_names("params", found.wrong_updates),
            stuck_weights=_names("params", found.stuck_weights),
        )
        return row if row.sound else row._replace(options=self._recommend(mix, found))

    def _closest_that_runs(self, mix: Mix) -> Optimizer | None:
        """Returns the optimizer with its types kept, but with no help for its precision."""
        for state_dtype in None, jnp.float32:
            tx = stabilize(self._tx, weights="nearest", state_dtype=state_dtype)
            if self.is_stable(tx, mix):
                return tx
        return None

    def _trial(self, tx: Optimizer, mix: Mix) -> Findings:
        made = stabilized(tx)
        settings = made.options.settings if made else Settings(weights="nearest")
        # The trial's gradients are equal in every dtype, so after promotion all mixes are alike.
        promotes = settings.state_dtype or settings.store or settings.weights != "nearest"
        dtypes = () if promotes else (mix.params, mix.grads, mix.loss if self._keywords else None)
        is_around_tx = made is not None and made.inner is self._tx
        key = settings, is_around_tx, mix.as_given, tuple(str(dtype) for dtype in dtypes)
        if key not in self._trials:
            with enable_x64(mix.x64):
                self._trials[key] = Trial(tx, self._params, mix, self._keywords).run()
        return self._trials[key]

    def _recommend(self, mix: Mix, found: Findings) -> StabilizeKeywords | None:
        """Returns the keywords for `stabilize` that make the bare optimizer sound in this mix.

        They keep as much of the user's narrow storage as trains well. They never say how to round,
        because the library's own choice protects the weights.
        """
        options: StabilizeKeywords = self._sound_storage if self._settings.narrows else {}
        if self._settings.weights == "compensated" and not found.wrong_updates:
            options = options | {"weights": "compensated"}
        candidates: list[StabilizeKeywords] = [options, {"state_dtype": jnp.float32}]
        for candidate in candidates:
            if self.is_stable(stabilize(self._inner, **candidate), mix):
                return candidate
        return None

    @functools.cached_property
    def _sound_storage(self) -> StabilizeKeywords:
        """The user's own storage, or else bfloat16, with at most some fields kept in float32."""
        state_dtype = self._settings.state_dtype
        store = self._settings.store
        own: StabilizeKeywords = {}
        if state_dtype:
            own["state_dtype"] = _as_written(state_dtype)
        if store:
            own["store"] = store if callable(store) else {k: _as_written(v) for k, v in store}

        def trial(storage: StabilizeKeywords) -> Findings:
            return self._trial(stabilize(self._inner, **storage), MIXES[0])

        candidates: list[StabilizeKeywords] = [own, {"state_dtype": jnp.bfloat16}]
        for storage in candidates:
            if not trial(storage).harms_training:
                return storage
        for storage in candidates:
            found = trial(storage)
            if callable(storage.get("store")):
                continue
            stalled = {field_name(keys) for keys in found.stalls}
            fields = dict.fromkeys(field_name(keys) for keys in found.narrow)
            each_alone = [{name} for name in fields]
            for names in [stalled] if stalled else each_alone[:_MOST_FIELDS_TRIED]:
                if None in names or len(names) == len(fields):  # Nothing would stay narrow.
                    continue
                wide = dict.fromkeys(sorted(names, key=str), jnp.float32)
                wider = storage | {"store": storage.get("store", {}) | wide}
                if not trial(wider).harms_training:
                    return wider
        return {}


def _as_written(format: str) -> object:
    return format if format == "8bit" else getattr(jnp, format)


def _names(root: str, paths: Sequence[KeyPath]) -> tuple[str, ...]:
    return tuple(root + keystr(keys) for keys in paths)


def _bytes_by_setting(tx: Optimizer, params: PyTree) -> dict[str, int]:
    """Returns the size of the parameters and the state together, under each setting."""
    made = stabilized(tx)
    inner = made.inner if made else tx
    settings = list(_STATE_SETTINGS)
    if any(is_half(dtype_of(leaf)) for leaf in jax.tree.leaves(params)):
        settings += [state | {"weights": "compensated"} for state in _STATE_SETTINGS]
    optimizers = {"as given": tx} | {spell(each): stabilize(inner, **each) for each in settings}
    sizes = {}
    for name, each in optimizers.items():
        traced = try_trace(lambda p, each=each: (p, each.init(p)), params)
        if not isinstance(traced, Failure):
            arrays = [leaf for leaf in traced.leaves.values() if aval_of(leaf)]
            sizes[name] = sum(leaf.size * leaf.dtype.itemsize for leaf in arrays)
    return sizes


def _with_progress(mixes: Sequence[Mix]) -> Iterator[Mix]:
    start = time.monotonic()
    for number, mix in enumerate(mixes, 1):
        if time.monotonic() - start >= _QUIET_SECONDS:
            print(f"audit: {number}/{len(mixes)} {mix.name}", file=sys.stderr, flush=True)
        yield mix
