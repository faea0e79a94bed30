"""Optimizer state and loop carries that keep their types."""

from . import testing
from ._cast.enforce import cast_like
from ._control.loops import fori_loop, scan, stabilize_step, while_loop
from ._control.settle import settle
from ._core.diff import Drift, diff
from ._grad import grad, value_and_grad
from ._inspect.audit import audit
from ._inspect.explain import explain
from ._optim.stabilize import stabilize
from ._report.errors import DriftError, PrecisionWarning

__all__ = [
    "Drift",
    "DriftError",
    "PrecisionWarning",
    "audit",
    "cast_like",
    "diff",
    "explain",
    "fori_loop",
    "grad",
    "scan",
    "settle",
    "stabilize",
    "stabilize_step",
    "testing",
    "value_and_grad",
    "while_loop",
]
