"""Repairing Equinox's loops, which check the types of their carry before `lax` can."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import PyTree

from .._core.messages.errors import DriftWarning, drift_message, warn
from .._core.pytrees.diff import compare
from .._core.pytrees.paths import by_path
from .._core.pytrees.types import LeafType
from .._core.tracing.trace import Failure, abstract, attempt, try_trace
from .._core.user_steps.calling import Step, StepCall
from .policy import Policy, refuse_complex
from .settle import settled_types
from .step import stabilize_step
from .widening import widened

Loop = Callable[..., PyTree]

_SUBJECT = "the carry of the loop"


def repair_while_loop(
    loop: Loop,
    /,
    cond_fun: Step,
    body_fun: Step,
    init_val: PyTree,
    on_drift: Policy,
    **options: Any,
) -> PyTree:
    run = functools.partial(loop, cond_fun, **options)
    return _repaired(run, body_fun, init_val, on_drift, has_aux=False)


def repair_scan(
    loop: Loop, /, f: Step, init: PyTree, *args: Any, on_drift: Policy, **options: Any
) -> PyTree:
    def run(body: Step, start: PyTree) -> PyTree:
        return loop(body, start, *args, **options)

    return _repaired(run, f, init, on_drift, has_aux=True)


def _repaired(run: Loop, body: Step, init: PyTree, policy: Policy, has_aux: bool) -> PyTree:
    """Returns `run(body, init)`, with a body and an initial carry that the loop accepts."""

    @functools.wraps(body, updated=())
    def keeping_real(carry: PyTree, *args: PyTree) -> PyTree:
        call = StepCall(body, args, {}, has_aux)
        new, aux = call(carry)
        refuse_complex(compare(carry, new, "carry"), _SUBJECT, lambda: call.on(carry))
        return (new, aux) if has_aux else new

    if policy.widens:
        init = _widened(run, keeping_real, init, has_aux, warns=policy.on_drift == "warn")
    mode = None if policy.on_drift == "widen" else policy.on_drift
    return run(stabilize_step(keeping_real, has_aux=has_aux, on_drift=mode), init)


def _widened(run: Loop, body: Step, init: PyTree, has_aux: bool, warns: bool) -> PyTree:
    """Returns `init` with wider dtypes, if the body can take them.

    optimistix fixes the types that its function takes. Then the carry is only cast back.
    """
    calls = []

    def record(*arguments: PyTree) -> PyTree:
        calls.append(jax.tree.map(abstract, arguments))
        return (arguments[0], None) if has_aux else arguments[0]

    # The body needs the carry as Equinox passes it, with some arrays wrapped as buffers.
    try_trace(lambda: run(record, init))
    if not calls:
        return init
    carry, *args = calls[-1]
    replay = StepCall(body, args, {}, has_aux).on(carry)
    wider = attempt(lambda: settled_types(replay, by_path(init))[0])
    drifts = [] if isinstance(wider, Failure) else compare(carry, wider, "carry").drifts()
    if any(drift.is_structural or "shape" in drift.changes for drift in drifts):
        return init  # That is more often a mistake, which `stabilize_step` explains.
    drifts = [drift for drift in drifts if "dtype" in drift.changes]
    if warns and drifts:
        message = drift_message(_SUBJECT, drifts, replay, ", and is started wider")
        warn(DriftWarning(message, drifts))
    types = {d.keys: d.after for d in drifts if isinstance(d.after, LeafType)}
    targets = {i: types[keys] for i, keys in enumerate(by_path(init)) if keys in types}
    return widened(init, targets, check_values=True)
