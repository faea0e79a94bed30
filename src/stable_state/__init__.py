"""Optimizer state and loop carries that keep their types, and half-precision training for optax."""

from . import _storage, testing  # noqa: F401 (pickles need `_storage`)
from ._core.messages.errors import DriftError, DriftWarning, PrecisionWarning
from ._core.pytrees.diff import Drift, diff
from ._core.pytrees.types import LeafType
from ._diagnostics.audit import audit
from ._diagnostics.audit_report import Audit
from ._diagnostics.explain import Explanation, explain
from ._diagnostics.watch import watch
from ._loops.branches import cond, switch
from ._loops.library_loops import stabilize_loops
from ._loops.loops import fori_loop, scan, while_loop
from ._loops.settle import settle
from ._loops.step import stabilize_step
from ._memory.fuse.transform import fuse_backward
from ._memory.plan.measure import memory
from ._memory.plan.report import Memory
from ._optimizer.averages import incremental_update
from ._optimizer.cast_like import cast_like
from ._optimizer.checkpoints.convert import convert_state
from ._optimizer.checkpoints.reading import master_weights, plain_state
from ._optimizer.formats.states import EightBitState, PrecisionState, StochasticState
from ._optimizer.grad import grad, value_and_grad
from ._optimizer.grad_from_state import value_and_grad_from_state
from ._optimizer.stabilize import stabilize

__version__ = "0.7.0"

__all__ = [
    "Audit",
    "Drift",
    "DriftError",
    "DriftWarning",
    "EightBitState",
    "Explanation",
    "LeafType",
    "Memory",
    "PrecisionState",
    "PrecisionWarning",
    "StochasticState",
    "audit",
    "cast_like",
    "cond",
    "convert_state",
    "diff",
    "explain",
    "fori_loop",
    "fuse_backward",
    "grad",
    "incremental_update",
    "master_weights",
    "memory",
    "plain_state",
    "scan",
    "settle",
    "stabilize",
    "stabilize_loops",
    "stabilize_step",
    "switch",
    "testing",
    "value_and_grad",
    "value_and_grad_from_state",
    "watch",
    "while_loop",
]
