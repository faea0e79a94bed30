"""Repairing Equinox's loops, which check the types of their carry before `lax` can."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import PyTree

from .._core.messages.errors import DriftWarning, drift_message, warn
from .._core.pytrees.diff import compare
from .._core.tracing.trace import Failure, attempt
from .._core.user_steps.calling import Step, StepCall
from .body import LoopOnDrift
from .settle import settle
from .step import stabilize_step

Loop = Callable[..., PyTree]


def repair_while_loop(
    loop: Loop,
    on_drift: LoopOnDrift,
    /,
    cond_fun: Step,
    body_fun: Step,
    init_val: PyTree,
    **options: Any,
) -> PyTree:
    call = StepCall(body_fun, (), {}, has_aux=False)
    return loop(cond_fun, *_repaired(call, init_val, on_drift), **options)


def repair_scan(
    loop: Loop,
    on_drift: LoopOnDrift,
    /,
    f: Step,
    init: PyTree,
    xs: PyTree,
    *args: Any,
    **options: Any,
) -> PyTree:
    call = StepCall(f, [jax.tree.map(lambda x: x[0], xs)], {}, has_aux=True)
    return loop(*_repaired(call, init, on_drift), xs, *args, **options)


def _repaired(call: StepCall, init: PyTree, on_drift: LoopOnDrift) -> tuple[Step, PyTree]:
    """Returns a body and an initial carry that the loop accepts."""
    if on_drift in ("widen", "warn"):
        init = _widened(call, init, warns=on_drift == "warn")
    mode = None if on_drift == "widen" else on_drift
    return stabilize_step(call.step, has_aux=call.has_aux, on_drift=mode), init


def _widened(call: StepCall, init: PyTree, warns: bool) -> PyTree:
    """Returns `init` with wider dtypes, if the body can take them.

    optimistix fixes the types that its function takes. Then the carry is only cast back.
    """
    wider = attempt(lambda: settle(call.step, init, *call.args, has_aux=call.has_aux))
    if isinstance(wider, Failure):
        return init
    drifts = compare(init, wider, "carry").drifts()
    if any(drift.is_structural or "shape" in drift.changes for drift in drifts):
        return init  # That is more often a mistake, which `stabilize_step` explains.
    if warns and drifts:
        hint = ", and is started wider"
        warn(
            DriftWarning(
                drift_message("the carry of the loop", drifts, call.on(init), hint), drifts
            )
        )
    return wider
