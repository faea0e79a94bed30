"""Repeating the backward pass of layers that are in a Python loop.

XLA updates such a layer as soon as its gradient exists, unless the update waits for a *gate*: a
small value from many gradients, such as their norm. All gradients would be held until then. So a
first pass computes only the gates, and a second computes the gradients again for the update:

    cotangent --> backward pass --> norm --+
        |                                  v
        +------------------------------> barrier --> backward pass --> update

The barrier keeps XLA from merging the two passes, or starting the second early. A gate that
depends on another takes one more pass.
"""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxtyping import Array

from .. import _compat
from .._low_precision.scheduling import read_p
from .._pytrees.types import type_of
from .._tracing.program import Atom, Program, renamed, size, traced_like, variables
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
        small = [x for x in operands if size(x) <= most_kept and known[x].first_pass == number]
        own = _union(known[x].gradients for x in operands if size(x) > most_kept)
        is_large = bool(own) or any(size(var) > most_kept for var in eqn.outvars)
        gates = [x for x in small if is_large and (known[x].gradients & ~own).bit_count() > 1]
        if gates:
            by_pass.extend({} for _ in range(number + 1 - len(by_pass)))
            by_pass[number].update(dict.fromkeys(gates))
            result = _Dependence(number + 1, own)
        else:
            result = _Dependence(number, own | _union(known[x].gradients for x in small))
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


def with_passes(flow: Flow, repeated: Collection[JaxprEqn], gates: Gates) -> Program:
    """Returns the program with these equations run once more after each set of gates."""
    program = flow.program
    repeated = set(repeated)
    operands = (var for eqn in program.eqns if eqn in repeated for var in variables(eqn.invars))
    cotangents = [var for var in dict.fromkeys(operands) if _is_cotangent(var, flow, repeated)]
    effects = [eqn for eqn in program.eqns if _compat.has_side_effects(eqn)]
    kept: dict[Var, Atom] = {}  # These are computed once, under the name that they have here.
    eqns: list[JaxprEqn] = []

    def add_pass(targets: list[Var], names: dict[Var, Atom], is_last: bool) -> None:
        """`names` gives the variables of this pass, and gains those that it computes."""
        needed = set(targets)
        wanted = []
        effect_follows = is_last  # Side effects keep their order.
        for eqn in reversed(program.eqns):
            has_effect = eqn in unfinished_effects
            is_missing = any(var in needed and var not in names for var in eqn.outvars)
            if is_missing or (has_effect and effect_follows):
                wanted.append(eqn)
                needed.update(variables(eqn.invars))
                effect_follows = effect_follows or has_effect
        transient: set[Var] = set()
        for eqn in reversed(wanted):
            for var in eqn.outvars:  # It may run again for only some of its results.
                names.pop(var, None)
            eqns.append(renamed(eqn, names))
            is_again = eqn in repeated or not transient.isdisjoint(variables(eqn.invars))
            for var in eqn.outvars:
                if is_again and size(var) > gates.most_kept and eqn not in unfinished_effects:
                    transient.add(var)
                elif eqn not in repeated or var in flow.gradients:
                    kept.setdefault(var, names[var])
                else:
                    transient.add(var)
            unfinished_effects.discard(eqn)

    unfinished_effects = set(effects)
    names: dict[Var, Atom] = {}
    for waited_for in gates.by_pass:
        add_pass([*waited_for, *cotangents], names, is_last=False)
        tied = [*waited_for, *(var for var in cotangents if var not in waited_for)]
        count = len(waited_for)
        barrier = traced_like(lambda *xs, n=count: _barrier(xs[:n], xs[n:]), tied)
        inside = dict(zip(barrier.inputs, [names.get(var, var) for var in tied], strict=True))
        eqns.extend(renamed(eqn, inside) for eqn in barrier.eqns)
        kept.update(zip(tied, [inside[var] for var in barrier.outputs], strict=True))
        names = dict(kept)
    add_pass(variables(program.outputs), names, is_last=True)
    outputs = [names.get(x, x) if isinstance(x, Var) else x for x in program.outputs]
    return dataclasses.replace(program, eqns=eqns, outputs=outputs)


def _is_cotangent(var: Var, flow: Flow, repeated: set[JaxprEqn]) -> bool:
    """Saved activations are left out. Behind a barrier, XLA could no longer fuse them away."""
    eqn = flow.producers.get(var)
    if eqn is None or eqn not in flow.backward or eqn in repeated:
        return False
    return var not in flow.stacked_gradients and (size(var) == 1 or bool(variables(eqn.invars)))


def _barrier(gates: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
    """Returns the same values, but the cotangents only once the gates exist."""
    values = [*gates, *cotangents]
    # In `shard_map`, one barrier can take only values that vary over the same axes.
    groups = collections.defaultdict(list)
    for position, x in enumerate(values):
        groups[type_of(x).varying].append(position)
    for axes, positions in groups.items():
        held = lax.optimization_barrier([values[i] for i in positions])
        if positions[0] >= len(gates):
            always = lax.optimization_barrier(jnp.ones((), bool))
            for gate in gates:
                always |= type_of(gate).varying <= axes and jnp.any(gate)
            held = [jnp.where(always, x, jnp.zeros_like(x)) for x in held]
        for position, x in zip(positions, held, strict=True):
            values[position] = x
    return values
