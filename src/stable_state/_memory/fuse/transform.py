"""`fuse_backward`, which updates each layer as soon as the backward pass reaches it.

The step is traced, and its equations go through these stages:

1. `opening` lays bare the path from each gradient to its update.
2. For layers in a Python loop, `repeating` places each update in the backward pass. If the updates
   wait for `gates`, it runs that pass again from the `cut`.
3. For scanned layers, `analysis` follows each stacked gradient through every operation that `rules`
   can do a layer at a time. `interpreter` runs the other equations as they are, and `loops` runs
   those inside the `scan`.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array, PyTree

from ..._core import compat
from ..._core.arguments import check_callable
from ..._core.compat import is_backward
from ..._core.messages.errors import warn
from ..._core.tracing.derivatives import differentiated_as, refusing_derivatives
from ..._core.tracing.program import Program, all_equations, nbytes, variables, within
from ..._core.user_steps.calling import positional_names
from .analysis import Analysis, analyse
from .arguments import call_on_arrays
from .cut import best_cut
from .decision import Decision
from .gates import Gates, gates_of
from .gradients import Flow
from .interpreter import run_fused
from .opening import with_passes_exposed, with_updates_exposed
from .repeating import with_passes
from .reporting import (
    Obstacle,
    obstacles_in_other_passes,
    obstacles_in_scans,
    obstacles_outside_scans,
    warn_of_whole_gradients,
)

Step = TypeVar("Step", bound=Callable[..., Any])

_WIDE = {"float64", "int64", "uint64", "complex128"}
_NO_LOCAL_X64 = (
    "fuse_backward left this step as it is, because it enters 64-bit mode for some operations. "
    "Enable that mode for the whole program, or upgrade to JAX 0.8."
)
_NO_DERIVATIVE = (
    "a fused step that uses a Ref cannot be differentiated, as its custom derivatives would be "
    "lost. Differentiate the step without fuse_backward."
)


def fuse_backward(step: Step) -> Step:
    """Rewrites a training step so that each layer is updated inside the backward pass.

    The gradients of all layers then never exist together. The results are those of `step`, up to
    the order of sums, and each side effect happens once. If the update needs a value from all
    layers, as clipping by the global norm does, the backward pass runs twice. Where that would not
    save memory, the step is left as it is. `memory` reports which it was, and why.

    Two backward passes can differ in a last bit on a GPU. If a gradient was finite in the first,
    any element of it that overflows in the second is taken as zero.

    Put it inside `jit`, and donate the weights and the optimizer's state. Flax NNX objects, dicts
    and lists that the step changes are updated in place.

    A gradient is held whole, with a warning, in these cases:

    - An operation mixes the layers of a stack, as a sort does, or joins all gradients, as
      `optax.flatten` does.
    - The step scans over only a part of a stack, scans it twice, or stacks the layers itself.
    - The step has two large backward passes in Python loops, as in a GAN or SAM.
    - The backward pass has a side effect, or the update is in a `cond` that has one.
    - The backward pass is inside another loop, a `cond` or `shard_map`. There, fuse the function
      that the loop or `shard_map` calls, and accumulate over microbatches with `optax.MultiSteps`.

    Args:
        step: A function of any signature that takes a gradient and applies any optimizer. The
            model may run its layers in a Python loop or in a `scan`.

    Returns:
        A function with the same signature and results as `step`. If some gradient has to be held
        whole, tracing it gives a `UserWarning` that names the parameter and the operation. If the
        step takes no gradient, it raises `ValueError`.

    Raises:
        TypeError: If `step` is not callable.

    Examples:
        >>> import jax
        >>> def loss(layers):
        ...     return jax.lax.scan(lambda x, w: (x * w, None), 1.0, layers)[0]
        >>> step = ss.fuse_backward(lambda layers: layers - jax.grad(loss)(layers) / 4)
        >>> jax.jit(step)(jnp.array([2.0, 4.0]))
        Array([1. , 3.5], dtype=float32)
    """
    check_callable("step", step)

    @functools.wraps(step, updated=())
    def fused_step(*args: PyTree, **kwargs: PyTree) -> PyTree:
        if compat.jit_is_disabled():  # There is no program to rewrite.
            return step(*args, **kwargs)
        names = positional_names(step, len(args))

        def call(arguments: dict[str, PyTree]) -> PyTree:
            return step(*[arguments[name] for name in names], **{k: arguments[k] for k in kwargs})

        return call_on_arrays(call, dict(zip(names, args, strict=True)) | kwargs, _run)

    return cast(Step, fused_step)


def _run(closed: ClosedJaxpr, arrays: list[Array], names: Sequence[str]) -> list[Array]:
    jaxpr = closed.jaxpr
    if not any(is_backward(eqn) for eqn in all_equations(jaxpr.eqns)):
        raise ValueError(
            "fuse_backward found no gradient in this step. Give it the whole step, from the call "
            "of jax.grad to the new weights."
        )
    jaxpr, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    program, constants = Program.of(jaxpr, closed.consts).with_constants_as_inputs()
    labels = ["a value that the step closes over"] * len(constants) + list(names)
    inputs = [*constants, *arrays]

    # The step may have entered 64-bit mode for some of its equations, and left it again.
    needs_x64 = _has_64_bits(program) and not compat.x64_is_enabled()
    with compat.enable_x64(True) if needs_x64 else contextlib.nullcontext():
        if needs_x64 and not compat.LOWERS_LOCAL_X64:
            warn(UserWarning(_NO_LOCAL_X64))
            return program(*inputs)
        analysis, decision, obstacles = _rewritten(program)
        warn_of_whole_gradients(obstacles, dict(zip(program.inputs, labels, strict=True)))
        with jax.named_scope(decision.scope):
            if decision.outcome != "fused":
                return program(*inputs)
            if _has_refs(analysis.flow.program):  # JAX allows none under a custom derivative.
                guarded = [refusing_derivatives(x, TypeError, _NO_DERIVATIVE) for x in inputs]
                return run_fused(analysis, guarded)
            return differentiated_as(program, lambda *xs: run_fused(analysis, xs))(*inputs)


def _rewritten(program: Program) -> tuple[Analysis, Decision, list[Obstacle]]:
    """Returns the rewritten program, whether to run it, and what keeps gradients whole."""
    exposed = Flow.of(with_passes_exposed(program))
    whole = Flow.of(with_updates_exposed(exposed.program, exposed.stacked_gradients))
    flow = whole
    obstacles = []
    if len(whole.passes) > 1:
        largest = max(reversed(whole.passes), key=whole.gradient_bytes)
        flow = whole.ending_with(largest)
        obstacles += obstacles_in_other_passes(whole, largest)
    gates = gates_of(flow)
    cut = best_cut(flow)
    obstacles += obstacles_outside_scans(flow, gates, is_repeated=cut.saves_memory)
    repeats = cut.saves_memory and not gates.joins and _updates_wait(gates, exposed)
    analysis = analyse(Flow.of(with_passes(flow, cut.repeated, gates)) if repeats else whole)
    obstacles += obstacles_in_scans(analysis)

    stacked = sum(nbytes(var) for var in analysis.flow.stacked_gradients)
    if repeats or (analysis.layered and analysis.bytes_of_one_layer <= stacked):
        decision = Decision("fused", cut.gradients)
    elif analysis.layered:
        decision = Decision("short_stack", stacked, analysis.bytes_of_one_layer)
    elif obstacles:
        weights = {var for obstacle in obstacles for var in obstacle.weights}
        decision = Decision("held", cut.gradients or sum(nbytes(var) for var in weights))
    elif cut.saves_memory:
        decision = Decision("no_wait", cut.gradients)
    else:
        decision = Decision("small_saving", cut.gradients, cut.saving * cut.frees_most)
    return analysis, decision, obstacles


def _updates_wait(gates: Gates, unopened: Flow) -> bool:
    """Whether an update needs other gradients than its own. If not, XLA frees each one early."""
    return bool(gates.by_pass) or not all(map(_is_inlined, gates_of(unopened).joins))


def _is_inlined(eqn: JaxprEqn) -> bool:
    """Whether XLA dissolves this equation, so that its operands do not wait for each other."""
    is_call = eqn.primitive.name in compat.CALLS
    return is_call and not any(inner.primitive.name == "cond" for inner in within(eqn))


def _has_refs(program: Program) -> bool:
    operands = (var for eqn in program.eqns for var in variables(eqn.invars))
    return any(compat.is_ref(var.aval) for var in operands)


def _has_64_bits(program: Program) -> bool:
    eqns = all_equations(program.eqns)
    dtypes = {getattr(var.aval, "dtype", None) for eqn in eqns for var in eqn.outvars}
    return any(isinstance(dtype, np.dtype) and dtype.name in _WIDE for dtype in dtypes)
