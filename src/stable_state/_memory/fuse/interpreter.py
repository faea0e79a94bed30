"""Running an analysed program, with as few passes over the layers as it allows.

Equations outside the loops run as soon as their operands exist. When none can, a loop runs. If the
loop cannot yet compute all its results, because some wait for a value from all layers, it computes
only what others wait for. Its stacks are written in its last pass, so until then each pass reads
the old weights and state.

Many equations that run here are also done a layer at a time in a loop, such as the decoding of the
state. Nothing uses their whole results, so JAX removes them.
"""

from collections.abc import Sequence

from jax.extend.core import Var
from jaxtyping import Array

from ..._core.tracing.program import in_stages, run, value_of, variables
from .analysis import Analysis, LayerLoop
from .loops import run_loop


def run_fused(analysis: Analysis, inputs: Sequence[Array]) -> list[Array]:
    program = analysis.flow.program
    values = program.values(inputs)
    pending = [e for e in program.eqns if e not in analysis.moved and e not in analysis.loops]
    from_loops = [var for eqn in (*analysis.moved, *analysis.loops) for var in eqn.outvars]
    awaited = _awaited_by_loops(analysis)
    was_finite: dict[Var, Array] = {}
    while True:
        stages = in_stages(pending, {var: 1 for var in from_loops if var not in values})
        for eqn in stages[0]:
            run(eqn, values)
        pending = stages[1]
        if not pending and all(var in values for var in variables(program.outputs)):
            return [value_of(atom, values) for atom in program.outputs]
        loop, results = _next_pass(analysis, values, awaited)
        values.update(run_loop(analysis, loop, results, values, was_finite))


def _next_pass(
    analysis: Analysis, values: dict[Var, Array], awaited: set[Var]
) -> tuple[LayerLoop, list[Var]]:
    """Chooses the loop to run next, and the results that it is to compute."""
    computable = _computable(analysis, values)
    partial_passes = []
    last_resorts = []
    for loop in analysis.loops.values():
        missing = [var for var in loop.needed if var not in values]
        ready = [var for var in missing if var in computable]
        if not ready:
            continue
        if len(ready) == len(missing):
            return loop, ready
        last_resorts.append((loop, ready))
        if any(var in awaited for var in ready):
            partial_passes.append(
                (loop, [x for x in ready if x in awaited or x not in analysis.layered])
            )
    # A loop that has not run yet goes first, as the others may be waiting for it too.
    partial_passes.sort(key=lambda each: any(var in values for var in each[0].needed))
    return (partial_passes + last_resorts)[0]


def _computable(analysis: Analysis, values: dict[Var, Array]) -> set[Var]:
    """Returns what the loops could compute in one pass from the values that exist."""
    found: set[Var] = set()
    for eqn in analysis.flow.program.eqns:
        if eqn in analysis.loops:
            if all(var in values for var in variables(eqn.invars)):
                found.update(eqn.outvars)
        elif eqn in analysis.moved:
            loop, _ = analysis.moved[eqn]
            operands = variables(eqn.invars)
            if all(x in values or (x in found and analysis.loop_of(x) is loop) for x in operands):
                found.update(eqn.outvars)
    return found


def _awaited_by_loops(analysis: Analysis) -> set[Var]:
    """Returns the values that have to exist whole before some pass over the layers can run."""
    awaited: set[Var] = set()
    for eqn in reversed(analysis.flow.program.eqns):
        if eqn in analysis.moved:
            loop, _ = analysis.moved[eqn]
            awaited.update(x for x in variables(eqn.invars) if analysis.loop_of(x) is not loop)
        elif eqn in analysis.loops or not awaited.isdisjoint(eqn.outvars):
            awaited.update(variables(eqn.invars))
    return awaited
