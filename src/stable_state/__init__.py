"""Optimizer state and loop carries that keep their types, and half-precision training for optax."""

from . import testing
from ._cast.like import cast_like
from ._codecs.int8 import Quantized
from ._codecs.recoding import convert_state, master_weights, plain_state
from ._codecs.storage import EightBitState, PrecisionState, StochasticState
from ._control.branches import cond, switch
from ._control.loops import fori_loop, scan, while_loop
from ._control.settle import settle
from ._core.diff import Drift, diff
from ._core.types import LeafType
from ._grad import grad, value_and_grad
from ._inspect.audit import audit
from ._inspect.audit_report import Audit
from ._inspect.explain import Explanation, explain
from ._inspect.watch import watch
from ._optim.stabilize import stabilize
from ._report.errors import DriftError, DriftWarning, PrecisionWarning
from ._step.guard import stabilize_step

__version__ = "0.3.0"

__all__ = [
    "Audit",
    "Drift",
    "DriftError",
    "DriftWarning",
    "EightBitState",
    "Explanation",
    "LeafType",
    "PrecisionState",
    "PrecisionWarning",
    "Quantized",
    "StochasticState",
    "audit",
    "cast_like",
    "cond",
    "convert_state",
    "diff",
    "explain",
    "fori_loop",
    "grad",
    "master_weights",
    "plain_state",
    "scan",
    "settle",
    "stabilize",
    "stabilize_step",
    "switch",
    "testing",
    "value_and_grad",
    "watch",
    "while_loop",
]
