"""Optimizer state and loop carries that keep their types."""

from . import testing
from ._audit import audit
from ._cast import cast_like
from ._diff import Drift, diff
from ._errors import DriftError, PrecisionWarning
from ._explain import explain
from ._grad import grad, value_and_grad
from ._loops import fori_loop, scan, stabilize_step, while_loop
from ._optimizer import stabilize
from ._settle import settle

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
