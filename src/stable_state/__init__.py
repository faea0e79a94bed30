"""Optimizer state and loop carries that keep their types, and half-precision training for optax."""

from . import testing
from ._averages import incremental_update
from ._cast_like import cast_like
from ._checkpoints.convert import convert_state
from ._checkpoints.reading import master_weights, plain_state
from ._control_flow.branches import cond, switch
from ._control_flow.library_loops import stabilize_loops
from ._control_flow.loops import fori_loop, scan, while_loop
from ._control_flow.settle import settle
from ._control_flow.step import stabilize_step
from ._diagnostics.audit import audit
from ._diagnostics.audit_report import Audit
from ._diagnostics.explain import Explanation, explain
from ._diagnostics.watch import watch
from ._formats.states import EightBitState, PrecisionState, StochasticState
from ._from_state import value_and_grad_from_state
from ._fuse.transform import fuse_backward
from ._grad import grad, value_and_grad
from ._memory.measure import memory
from ._memory.report import Memory
from ._messages.errors import DriftError, DriftWarning, PrecisionWarning
from ._pytrees.diff import Drift, diff
from ._pytrees.types import LeafType
from ._stabilize import stabilize

__version__ = "0.6.0"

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
