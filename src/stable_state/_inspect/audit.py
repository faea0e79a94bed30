"""`audit`: one optimizer under each common mix of dtypes."""

import sys
import time
import warnings
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from .._compat import enable_x64
from .._core.tracing import trace
from .._core.types import Optimizer, aval_of, is_half, is_inexact
from .._optim.stabilize import check_optimizer, stabilize
from .._report.errors import PrecisionWarning, check_callable
from .audit_report import Audit, Row
from .mixes import KEYWORD_SETS, MIXES, Keywords, Loss, Mix, state_drifts
from .stalls import stalled_leaves

_QUIET_SECONDS = 3.0


def audit(tx: Optimizer, params: PyTree, *, loss: Loss | None = None) -> Audit:
    """Reports whether an optimizer's state is stable, drifts or crashes under each dtype mix.

    Where the state is in half precision, it also runs a small copy of the parameters beside
    a float32 run, to find the leaves that stall. Progress goes to stderr if that takes long.

    Args:
        tx: The optimizer.
        params: The parameters, as arrays or `ShapeDtypeStruct`s.
        loss: `loss(params) -> scalar`, for optimizers that take `value` or `value_fn`.
            A quadratic stands in by default.

    >>> report = ss.audit(optax.adam(1e-3), {"w": jnp.ones(3)})
    >>> {row.mix: row.stalls for row in report}["bf16"]
    ("state[0].nu['w']",)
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
        warnings.filterwarnings("ignore", "Explicitly requested dtype")
        keywords = _keywords(tx, params, loss)
        for mix in _with_progress(MIXES):
            with enable_x64(mix.x64):
                rows.append(_examine(tx, params, loss, mix, keywords))
    return Audit(tuple(rows))


def _keywords(tx: Optimizer, params: PyTree, loss: Loss | None) -> Keywords:
    """The fewest extra arguments with which the optimizer runs."""
    for keywords in KEYWORD_SETS:
        if _is_stable(stabilize(tx), params, loss, MIXES[0], keywords):
            return keywords
    return ()


def _examine(tx: Optimizer, params: PyTree, loss: Loss | None, mix: Mix, keywords: Keywords) -> Row:
    try:
        drifts = tuple(state_drifts(tx, params, loss, mix, keywords))
        row = Row(mix.name, "drifts" if drifts else "stable", drifts)
    except Exception as error:
        summary = str(error).strip().partition("\n")[0]
        row = Row(mix.name, "crashes", error=f"{type(error).__name__}: {summary}")
    castable = _is_stable(stabilize(tx), params, loss, mix, keywords)
    if castable:
        row = row._replace(stalls=stalled_leaves(tx, params, mix, keywords))
    if row.sound:
        return row
    # With half-precision parameters, a plain cast would leave the state narrow, and warn.
    if castable and not row.stalls and not is_half(mix.params):
        return row._replace(options={})
    if _is_stable(stabilize(tx, state_dtype=jnp.float32), params, loss, mix, keywords):
        return row._replace(options={"state_dtype": jnp.float32})
    return row


def _is_stable(
    tx: Optimizer, params: PyTree, loss: Loss | None, mix: Mix, keywords: Keywords
) -> bool:
    try:
        with enable_x64(mix.x64):
            return not state_drifts(tx, params, loss, mix, keywords)
    except Exception:
        return False


def _with_progress(mixes: tuple[Mix, ...]) -> Iterator[Mix]:
    start = time.monotonic()
    for number, mix in enumerate(mixes, 1):
        if time.monotonic() - start >= _QUIET_SECONDS:
            print(f"audit: {number}/{len(mixes)} {mix.name}", file=sys.stderr, flush=True)
        yield mix
