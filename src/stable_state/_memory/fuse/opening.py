"""Opening the equations that hide a gradient's path to its update. All others stay as they are.

equation                 is opened if                              and becomes
a call                   it holds a scan or part of that path      its body
a checkpoint             it holds a backward pass over layers      a barrier, and its body
a `cond`                 it updates something from a gradient      all branches, and a select
a short `scan`           it iterates on a stacked gradient (Muon)  its steps, unrolled
a barrier                it takes a stacked gradient               one barrier for each operand
"""

import functools
from collections.abc import Collection
from typing import NamedTuple

from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxtyping import Array

from ..._core import compat
from ..._core.compat import is_backward
from ..._core.tracing.bodies import (
    call_body,
    is_short_loop,
    may_run_untaken,
    selected,
    traced_body,
    unrolled,
)
from ..._core.tracing.program import Atom, Program, body_of, nbytes, size, variables, within
from ..._optimizer.formats.small_arrays import map_p
from ..._optimizer.low_precision.scheduling import is_for_many_parameters, read_each_alone, read_p
from .gradients import Flow, stacks_of

# These only arrange work for a CPU, and would tie together leaves that belong in different loops.
_OUR_PRIMITIVES = {read_p, map_p}


def with_passes_exposed(program: Program) -> Program:
    """Brings the scans and the backward pass to the top level."""

    def body_for(eqn: JaxprEqn) -> Program | None:
        if eqn.primitive.name not in compat.CALLS:
            return None
        holds_a_pass = any(x.primitive.name == "scan" or is_backward(x) for x in within(eqn))
        return call_body(eqn) if holds_a_pass or is_backward(eqn) else None

    while True:
        program = _with_stacks_forwarded(program.opened(body_for))
        flow = Flow.of(program)
        total = sum(nbytes(var) for var in flow.gradients)
        holding = {eqn for eqn in program.eqns if _holds_the_layers(eqn, flow, total)}
        if not holding:
            return program
        results = {var for eqn in holding for var in eqn.outvars}
        program = program.opened(functools.partial(_checkpoint, results=results, flow=flow))


class _Origin(NamedTuple):
    """What an array owes to the gradients.

    Attributes:
        gradient: The first gradient that it is computed from.
        is_stacked: Whether any gradient that it is computed from is one that a scan stacks.
        is_unstored: Whether it comes from a gradient other than through a result of the step.
    """

    gradient: Var
    is_stacked: bool
    is_unstored: bool


def with_updates_exposed(program: Program, stacks: Collection[Var]) -> Program:
    """Opens what lies between the gradients and the results. Scans compute those in `stacks`."""
    outputs = set(variables(program.outputs))
    sizes = {size(var) for var in stacks}
    origins: dict[Var, _Origin] = {}

    def body_for(eqn: JaxprEqn) -> Program | None:
        taken = {var: origins[var] for var in variables(eqn.invars) if var in origins}
        body = _body_on_path(eqn, taken, sizes)
        if body is not None:
            return body
        is_stacked = any(origin.is_stacked for origin in taken.values())
        is_unstored = any(origin.is_unstored for origin in taken.values())
        for var in eqn.outvars:
            if size(var) > 1 and is_backward(eqn):
                origins[var] = _Origin(var, is_stacked or var in stacks, is_unstored=True)
            elif size(var) > 1 and taken:
                first = next(iter(taken.values())).gradient
                origins[var] = _Origin(first, is_stacked, is_unstored and var not in outputs)
        return None

    return program.opened(body_for).without_dead_code()


def _body_on_path(eqn: JaxprEqn, taken: dict[Var, _Origin], sizes: set[int]) -> Program | None:
    """Returns what to open an equation into, given its operands that come from gradients."""
    name = eqn.primitive.name
    gradients = [var for var, origin in taken.items() if origin.is_unstored]
    takes_stack = any(origin.is_stacked for origin in taken.values())
    is_on_path = takes_stack or any(size(var) in sizes for var in eqn.outvars)
    if name in compat.CALLS:
        holds_branch = gradients and any(x.primitive.name == "cond" for x in within(eqn))
        joins = len({origin.gradient for origin in taken.values()}) > 1 and len(eqn.outvars) > 1
        return call_body(eqn) if is_on_path or holds_branch or joins else None
    if eqn.primitive in _OUR_PRIMITIVES and is_on_path:
        return traced_body(functools.partial(eqn.primitive.impl, **eqn.params), eqn)
    if eqn.primitive is read_p and gradients and is_for_many_parameters(eqn):
        return traced_body(functools.partial(read_each_alone, **eqn.params), eqn)
    if name == "cond" and not is_backward(eqn) and _updates_from(eqn, gradients):
        return traced_body(functools.partial(selected, eqn), eqn) if may_run_untaken(eqn) else None
    if name == "scan" and takes_stack and is_short_loop(eqn) and not is_backward(eqn):
        return traced_body(functools.partial(unrolled, eqn), eqn)
    if name == "optimization_barrier" and takes_stack and len(eqn.invars) > 1:
        return traced_body(lambda *xs: [lax.optimization_barrier(x) for x in xs], eqn)
    return None


def _holds_the_layers(eqn: JaxprEqn, flow: Flow, total: int) -> bool:
    """Whether this is the backward pass of a checkpoint around the model, or around a stack."""
    if eqn.primitive.name not in compat.CHECKPOINTS or not is_backward(eqn):
        return False
    results = [var for var in eqn.outvars if var in flow.gradients]
    stacked = {size(var) for x in within(eqn) if is_backward(x) for var in stacks_of(x)}
    weights = {size(x) for x in eqn.invars if size(x) in stacked and flow.inputs_behind(x)}
    if any(size(var) in weights for var in eqn.outvars):
        return True
    return len(results) > 2 and 2 * sum(nbytes(var) for var in results) > total


def _checkpoint(eqn: JaxprEqn, results: set[Var], flow: Flow) -> Program | None:
    """A checkpoint's barrier keeps XLA from reusing the forward pass. The weights need none."""
    if eqn.primitive.name not in compat.CHECKPOINTS or results.isdisjoint(eqn.outvars):
        return None
    results.difference_update(eqn.outvars)  # A checkpoint inside it may have the same results.
    sizes = {size(var) for var in eqn.outvars}
    is_weight = [size(x) in sizes and bool(flow.inputs_behind(x)) for x in eqn.invars]

    def body(*operands: Array) -> list[Array]:
        others = [x for x, weight in zip(operands, is_weight, strict=True) if not weight]
        held = iter(lax.optimization_barrier(others) if eqn.params["prevent_cse"] else others)
        pairs = zip(operands, is_weight, strict=True)
        return body_of(eqn.params["jaxpr"])(*[x if weight else next(held) for x, weight in pairs])

    return traced_body(body, eqn)


def _with_stacks_forwarded(program: Program) -> Program:
    """Under `nnx.scan`, a scan returns a copy of the stack that it scans. Use the stack itself."""
    done: set[Var] = set()

    def body_for(eqn: JaxprEqn) -> Program | None:
        loop = compat.loop_of(eqn)
        if loop is None or eqn.primitive.name != "scan" or not done.isdisjoint(eqn.outvars):
            return None
        sources = _passed_through(body_of(eqn.params["jaxpr"]))
        first_row = loop.constants + loop.carried
        copies = {i: j for i, j in sources.items() if i >= loop.carried and j >= first_row}
        if not copies:
            return None
        done.update(eqn.outvars)
        inputs: list[Atom] = [Var(atom.aval) for atom in eqn.invars]
        results = [Var(var.aval) for var in eqn.outvars]
        outputs = [inputs[copies[i]] if i in copies else var for i, var in enumerate(results)]
        scan = compat.without_names(eqn.replace(invars=inputs, outvars=results))
        return Program(inputs, {}, [scan], outputs)

    return program.opened(body_for)


def _passed_through(body: Program) -> dict[int, int]:
    """Returns, for each output that is an input unchanged, the position of that input."""
    sources = {var: position for position, var in enumerate(body.inputs)}
    for eqn in body.eqns:
        if eqn.primitive.name in compat.CALLS | compat.CHECKPOINTS and (inner := call_body(eqn)):
            for result, operand in _passed_through(inner).items():
                source = eqn.invars[operand]
                if isinstance(source, Var) and source in sources:
                    sources[eqn.outvars[result]] = sources[source]
    outputs = enumerate(body.outputs)
    return {i: sources[x] for i, x in outputs if isinstance(x, Var) and x in sources}


def _updates_from(eqn: JaxprEqn, gradients: list[Var]) -> bool:
    """Whether a `cond` computes arrays like its gradients, or reduces them in every branch.

    NovoGrad does the second. If only one branch does, it may be a rare one, such as logging.
    """
    results = {size(var) for var in eqn.outvars}
    if results != {1}:
        return any(size(var) in results for var in gradients)

    def reads_a_gradient(branch: Program) -> bool:
        used = {var for inner in branch.eqns for var in variables(inner.invars)}
        pairs = zip(eqn.invars[1:], branch.inputs, strict=True)
        return any(x in gradients and var in used for x, var in pairs)

    return all(reads_a_gradient(body_of(branch)) for branch in eqn.params["branches"])
