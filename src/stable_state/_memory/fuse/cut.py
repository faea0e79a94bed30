"""Choosing where a repeated backward pass starts, by the bytes that have to be held.

Everything that is live at the cut is held until the last pass: saved activations, the cotangent,
and the gradients that are already complete. A cut before the loss would hold the logits, and a cut
after the layers would hold their gradients. The best one usually lies just below the head.
"""

import itertools
from collections.abc import Callable, Collection
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from ..._core import compat
from ..._core.tracing.program import nbytes, size, variables
from .gradients import Flow, products_in, stacks_of

# These figures leave out what XLA fuses, so a smaller saving than this may not be real.
_LEAST_SAVING = 0.1  # as a share of all gradients


class Cut(NamedTuple):
    """The equations to repeat, and the estimated bytes that decide whether that is worthwhile.

    Attributes:
        saving: How much lower the peak would be.
        gradients: The size of all gradients.
        frees_most: Whether the repeated equations compute most of those that are not stacked. If
            most are held anyway, the others may well be added to them, and take no memory.
    """

    repeated: list[JaxprEqn]
    saving: int
    gradients: int
    frees_most: bool

    @property
    def saves_memory(self) -> bool:
        return self.frees_most and self.saving > _LEAST_SAVING * self.gradients


def best_cut(flow: Flow, *, after_effects: bool = True) -> Cut:
    """Chooses the equation of the last backward pass from which that pass would be repeated."""
    eqns = flow.passes[-1] if flow.passes else []
    loose = {var for var in flow.gradients if var not in flow.stacked_gradients}
    held = _bytes_when_held(flow, eqns)
    total = sum(held(var) for var in loose.union(flow.stacked_gradients))
    unfused, working = _live_bytes(flow, eqns, loose, held)
    most_unfused, most_working = (_running_maximum_from_end(each) for each in (unfused, working))
    effects = [i for i, eqn in enumerate(eqns) if compat.has_side_effects(eqn)]
    first = effects[-1] + 1 if effects and after_effects else 0
    cuts = range(max(first, 1), len(eqns))
    if not cuts:
        return Cut([], 0, total, frees_most=False)

    cut = min(cuts, key=lambda i: unfused[i] + most_working[i])
    repeated = [eqn for eqn in eqns[cut:] if _is_repeatable(eqn, flow)]
    freed = sum(held(var) for eqn in repeated for var in eqn.outvars if var in loose)
    saving = max(most_unfused[cut] - unfused[cut] - most_working[cut], 0)
    in_this_pass = sum(held(var) for eqn in eqns for var in eqn.outvars if var in loose)
    return Cut(repeated, saving, total, frees_most=2 * freed > in_this_pass)


def _is_repeatable(eqn: JaxprEqn, flow: Flow) -> bool:
    """Whether the equation can run again here.

    `loops` repeats a scan over layers, and a seed of the cotangent has to pass the barrier.
    """
    is_seed = not any(flow.producers.get(var) in flow.backward for var in variables(eqn.invars))
    return not is_seed and not any(var in flow.stacked_gradients for var in stacks_of(eqn))


def _bytes_when_held(flow: Flow, eqns: list[JaxprEqn]) -> Callable[[Var], int]:
    """Returns a function that gives the bytes that a value takes while it waits.

    In mixed precision, XLA holds a gradient as its product gives it, and widens it later.
    """
    products = [var for eqn in eqns for var in products_in(eqn)]
    narrowest = {size(var): nbytes(var) for var in sorted(products, key=nbytes, reverse=True)}

    def held(var: Var) -> int:
        own = nbytes(var)
        return min(own, narrowest.get(size(var), own)) if var in flow.gradients else own

    return held


def _live_bytes(
    flow: Flow, eqns: list[JaxprEqn], gradients: Collection[Var], held: Callable[[Var], int]
) -> tuple[list[int], list[int]]:
    """Returns the bytes that are live before each equation, and those that it works on.

    The second leaves out the saved activations, and frees each gradient as soon as it is complete.
    """
    born = {var: i for i, eqn in enumerate(eqns) for var in eqn.outvars}
    last_use = {var: i for i, eqn in enumerate(eqns) for var in variables(eqn.invars)}
    unfused = [0] * (len(eqns) + 2)
    working = [0] * (len(eqns) + 2)
    for var in born.keys() | last_use.keys():
        producer = flow.producers.get(var)
        if producer is None or var in flow.stacked_gradients or _is_filled_in(producer):
            continue
        start = born.get(var, -1)
        end = max(last_use.get(var, start), start)
        unfused[start + 1] += held(var)
        unfused[len(eqns) + 1 if var in gradients else end + 1] -= held(var)
        if var in born:
            working[start] += nbytes(var)
            working[end + 1] -= nbytes(var)
    return list(itertools.accumulate(unfused))[:-1], list(itertools.accumulate(working))[:-1]


def _is_filled_in(eqn: JaxprEqn) -> bool:
    """Whether XLA computes this array inside the kernel that reads it."""
    return not variables(eqn.invars) and eqn.primitive.name in ("broadcast_in_dim", "iota")


def _running_maximum_from_end(values: list[int]) -> list[int]:
    return list(itertools.accumulate(reversed(values), max))[::-1]
