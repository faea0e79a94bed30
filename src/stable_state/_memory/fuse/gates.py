"""Finding the gates: the small values from many gradients, like a norm, that updates wait for."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from ..._core.tracing.program import size, variables
from ..._optimizer.low_precision.scheduling import read_p
from .gradients import Flow

_MOST_KEPT_ELEMENTS = 4096


class _Dependence(NamedTuple):
    """The first pass that can compute a value, and a bit for each gradient that it takes there."""

    first_pass: int
    gradients: int


@dataclasses.dataclass(frozen=True)
class Gates:
    """What a program's updates wait for.

    Attributes:
        by_pass: The gates that each pass but the last has to compute.
        most_kept: A value with more elements than this is not kept from one pass to the next.
        joins: The equations that take large values from many gradients, with those gradients.
    """

    by_pass: list[dict[Var, None]]
    most_kept: int
    joins: dict[JaxprEqn, list[Var]]


def gates_of(flow: Flow) -> Gates:
    gradients = list(flow.gradients | flow.stacked_gradients)
    largest = max((size(var) for var in gradients), default=0)
    most_kept = max(1, min(_MOST_KEPT_ELEMENTS, largest // 16))
    known = {var: _Dependence(0, 1 << bit) for bit, var in enumerate(gradients)}
    by_pass: list[dict[Var, None]] = []
    joins = {}
    for eqn in flow.program.eqns:
        operands = [var for var in variables(eqn.invars) if var in known]
        if not operands or eqn in flow.backward or eqn.primitive is read_p:
            continue
        if eqn.primitive.name == "optimization_barrier":  # It only orders its operands.
            pairs = zip(eqn.invars, eqn.outvars, strict=True)
            known.update(
                (new, known[old]) for old, new in pairs if isinstance(old, Var) and old in known
            )
            continue
        number = max(known[var].first_pass for var in operands)
        small = [var for var in operands if size(var) <= most_kept]
        own = _union(known[var].gradients for var in operands if size(var) > most_kept)
        is_large = bool(own) or any(size(var) > most_kept for var in eqn.outvars)
        result = _Dependence(number, own)
        for var in small:
            first_pass, taken = known[var]
            if first_pass == number and not (is_large and (taken & ~own).bit_count() > 1):
                result = result._replace(gradients=result.gradients | taken)
            elif taken.bit_count() > 1:
                by_pass.extend({} for _ in range(first_pass + 1 - len(by_pass)))
                by_pass[first_pass][var] = None
                result = result._replace(first_pass=max(result.first_pass, first_pass + 1))
        known.update(dict.fromkeys(eqn.outvars, result))
        is_joined = any(known[x].gradients == own for x in operands if size(x) > most_kept)
        if 2 * own.bit_count() > len(gradients) > 2 and not is_joined:
            joins[eqn] = [var for bit, var in enumerate(gradients) if own >> bit & 1]
    return Gates(by_pass, most_kept, joins)


def _union(masks: Iterable[int]) -> int:
    union = 0
    for mask in masks:
        union |= mask
    return union
