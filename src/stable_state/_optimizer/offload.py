"""Fetching offloaded state one parameter at a time.

An optimizer updates whole trees, so XLA would fetch all the state before it returned any. Here the
update is traced, and its equations are run again in stages. A barrier between one parameter's
results and the next parameter's state keeps XLA from running ahead.
"""

import collections
import functools
from collections.abc import Callable

import jax
from jax.extend.core import JaxprEqn, Var
from jaxtyping import Array, PyTree

from .._core import compat
from .._core.pytrees.partition import partition
from .._core.pytrees.paths import by_ending, by_names
from .._core.pytrees.types import Leaf, offloaded
from .._core.tracing.bodies import call_body, may_run_untaken, selected, traced_body
from .._core.tracing.derivatives import differentiated_as
from .._core.tracing.program import Program, Writer, in_stages, size, variables
from .._core.tracing.trace import trace
from .low_precision.scheduling import read_p

_MOST_FETCHED_EARLY = 4096  # Arrays with no more elements than this are all fetched at the start.


def with_staged_fetches(update: Callable[[PyTree], PyTree], state: PyTree, grads: PyTree) -> PyTree:
    """Returns `update(state)`."""
    arrays, combine = partition(state, _waits_its_turn)
    # In `shard_map` a barrier would make all its operands vary alike.
    if len(arrays) < 2 or jax.sharding.get_abstract_mesh().manual_axes:
        return update(state)

    traced = trace(lambda *arrays: update(combine(arrays)), *arrays)
    whole = Program.of(traced.jaxpr, traced.constants)
    program, constants = whole.with_constants_as_inputs()
    parameters = {names: names for names in by_names(grads)}
    paths = [names for names, leaf in by_names(state).items() if _waits_its_turn(leaf)]
    stages = collections.defaultdict(list)
    # The backward pass tends to reach the parameters in reverse order.
    for var, names in reversed(list(zip(whole.inputs, paths, strict=True))):
        stages[by_ending(names, parameters) or names].append(var)
    staged = _with_barriers(_separated(program, whole.inputs), list(stages.values()))
    return traced.with_arrays(differentiated_as(program, staged)(*constants, *arrays))


def _waits_its_turn(leaf: Leaf) -> bool:
    return bool(offloaded(leaf)) and leaf.size > _MOST_FETCHED_EARLY and compat.any_staged([leaf])


def _separated(program: Program, state: list[Var]) -> Program:
    """Opens the equations that take the state of many parameters at once."""
    fetched = set(state)

    def body_for(eqn: JaxprEqn) -> Program | None:
        count = sum(var in fetched for var in variables(eqn.invars))
        body = None
        if count and eqn.primitive is read_p:
            body = traced_body(functools.partial(read_p.impl, **eqn.params), eqn)
        elif count > 1 and eqn.primitive.name == "cond" and may_run_untaken(eqn):
            body = traced_body(functools.partial(selected, eqn), eqn)
        elif count > 3 and eqn.primitive.name in compat.JITS:
            body = call_body(eqn)
        if count and body is None:
            fetched.update(var for var in eqn.outvars if size(var) > _MOST_FETCHED_EARLY)
        return body

    return program.opened(body_for).without_dead_code()


def _with_barriers(program: Program, fetches: list[list[Var]]) -> Program:
    """Makes each group of inputs wait for the results of the group before it."""
    # Stage 0 has the equations that need none of the inputs.
    stage_of = {var: number for number, inputs in enumerate(fetches, 1) for var in inputs}
    stages = in_stages(program.eqns, stage_of)
    for number, eqns in stages.items():
        stage_of.update((var, number) for eqn in eqns for var in eqn.outvars)

    # A stage is over once its state is back, and later stages have the small values they need.
    # Behind the barrier, an update could no longer be fused with its addition to the weight.
    results = collections.defaultdict(dict)
    for var in variables(program.outputs):
        if compat.memory_space(var.aval) != "device":
            results[stage_of.get(var)][var] = None
    for number, eqns in sorted(stages.items()):
        for var in (var for eqn in eqns for var in variables(eqn.invars)):
            if stage_of.get(var, number) < number and size(var) <= _MOST_FETCHED_EARLY:
                results[stage_of[var]][var] = None

    writer = Writer(program)
    for number, inputs in enumerate([[], *fetches]):
        if number > 1:
            writer.replace(_barrier, [*results[number - 1], *inputs])
        for eqn in stages[number]:
            writer.copy(eqn)
    return writer.finished()


def _barrier(*values: Array) -> list[Array]:
    return list(jax.lax.optimization_barrier(values))
