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

from .. import _compat
from .._arguments import check_callable
from .._pytrees.types import aval_of
from .._steps.calling import positional_names
from .._tracing.derivatives import refusing_derivatives
from .._tracing.program import Program, variables, within
from .analysis import Analysis, analyse
from .arguments import call_on_arrays
from .cut import equations_to_repeat
from .gates import Gates, gates_of
from .gradients import Flow, is_backward
from .interpreter import run_fused
from .opening import with_passes_exposed, with_updates_exposed
from .repeating import with_passes
from .reporting import (
    Obstacle,
    obstacles_in_scans,
    obstacles_outside_scans,
    warn_of_whole_gradients,
)

Step = TypeVar("Step", bound=Callable[..., Any])

_WIDE = {"float64", "int64", "uint64", "complex128"}
_NO_DERIVATIVE = (
    "a fused step that uses a Ref cannot be differentiated, as its custom derivatives would be "
    "lost. Differentiate the step without fuse_backward."
)


def fuse_backward(step: Step) -> Step:
    """Rewrites a training step so that each layer is updated inside the backward pass.

    The gradients of all layers then never exist together. The results are those of `step`, up to
    the order of sums, and each side effect happens once. If the update needs a value from all
    layers, as clipping by the global norm does, the backward pass runs twice. Where that would not
    save memory, the step is left as it is.

    Put it inside `jit`, and donate the weights and the optimizer's state. Flax NNX objects, dicts
    and lists that the step changes are updated in place.

    A gradient is held whole, with a warning, in these cases:

    - An operation mixes the layers of a stack, as a sort does, or joins all gradients, as
      `optax.flatten` does.
    - The step scans over only a part of a stack, scans it twice, or stacks the layers itself.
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
        if _compat.jit_is_disabled():  # There is no program to rewrite.
            return step(*args, **kwargs)
        names = positional_names(step, len(args))

        def call(arguments: dict[str, PyTree]) -> PyTree:
            return step(*[arguments[name] for name in names], **{k: arguments[k] for k in kwargs})

        return call_on_arrays(call, dict(zip(names, args, strict=True)) | kwargs, _run)

    return cast(Step, fused_step)


def _run(closed: ClosedJaxpr, arrays: list[Array], names: Sequence[str]) -> list[Array]:
    jaxpr = closed.jaxpr
    if not any(is_backward(x) for eqn in jaxpr.eqns for x in (eqn, *within(eqn))):
        raise ValueError(
            "fuse_backward found no gradient in this step. Give it the whole step, from the call "
            "of jax.grad to the new weights."
        )
    jaxpr, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    whole = Program.of(jaxpr, closed.consts)
    # A constant may be a tracer, which has to be differentiated. A Ref cannot be an argument.
    constants = {var: x for var, x in whole.constants.items() if aval_of(x) is not None}
    program = Program([*constants, *whole.inputs], whole.constants, whole.eqns, whole.outputs)
    labels = ["a value that the step closes over"] * len(constants) + list(names)
    inputs = [*constants.values(), *arrays]

    # The step may have entered 64-bit mode for some of its equations, and left it again.
    with _compat.enable_x64(True) if _has_64_bits(program) else contextlib.nullcontext():
        analysis, obstacles = _rewritten(program)
        warn_of_whole_gradients(obstacles, dict(zip(program.inputs, labels, strict=True)))
        if analysis is None:
            return program(*inputs)
        if _has_refs(analysis.flow.program):  # JAX allows none under a custom derivative.
            guarded = [refusing_derivatives(x, TypeError, _NO_DERIVATIVE) for x in inputs]
            return run_fused(analysis, guarded)
        fused = jax.custom_jvp(lambda *inputs: run_fused(analysis, inputs))
        # Opening a call loses its custom derivative, so the original is differentiated.
        fused.defjvp(lambda primals, tangents: jax.jvp(program, primals, tangents))
        return fused(*inputs)


def _rewritten(program: Program) -> tuple[Analysis | None, list[Obstacle]]:
    """Returns the program to run, or `None` if rewriting it would save nothing."""
    exposed = Flow.of(with_passes_exposed(program))
    flow = Flow.of(with_updates_exposed(exposed.program, exposed.stacked_gradients))
    gates = gates_of(flow)
    repeated = equations_to_repeat(flow)
    obstacles = obstacles_outside_scans(flow, gates, is_repeated=bool(repeated))
    is_worthwhile = bool(repeated) and not gates.joins and _updates_wait(gates, exposed)
    if is_worthwhile:
        flow = Flow.of(with_passes(flow, repeated, gates))
    analysis = analyse(flow)
    obstacles += obstacles_in_scans(analysis)
    if is_worthwhile or (analysis.layered and analysis.saves_memory):
        return analysis, obstacles
    return None, obstacles


def _updates_wait(gates: Gates, unopened: Flow) -> bool:
    """If no update waits for the others, XLA frees each gradient early by itself."""
    return bool(gates.by_pass) or not all(map(_is_inlined, gates_of(unopened).joins))


def _is_inlined(eqn: JaxprEqn) -> bool:
    """Whether XLA dissolves this equation, so that its operands do not wait for each other."""
    is_call = eqn.primitive.name in _compat.CALLS
    return is_call and not any(inner.primitive.name == "cond" for inner in within(eqn))


def _has_refs(program: Program) -> bool:
    operands = (var for eqn in program.eqns for var in variables(eqn.invars))
    return any(_compat.is_ref(var.aval) for var in operands)


def _has_64_bits(program: Program) -> bool:
    eqns = (x for eqn in program.eqns for x in (eqn, *within(eqn)))
    dtypes = {getattr(var.aval, "dtype", None) for eqn in eqns for var in eqn.outvars}
    return any(isinstance(dtype, np.dtype) and dtype.name in _WIDE for dtype in dtypes)
