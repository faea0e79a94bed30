"""Running a step for real, to see whether and why it compiles again."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from .._cast.placement import moved, placements
from .._compat import watch_compilations
from .._core.diff import Drift, compare
from .._core.tracing import abstract
from .._core.types import is_concrete
from .._step.calling import Step, call_step, carry_only
from .._step.packing import pack, unpack


class Recompile(NamedTuple):
    step: int  # counted from 1
    drifts: list[Drift]  # what the step before it changed
    carry: PyTree  # the types that the step before it was given


def find_recompile(
    step: Step, carry: PyTree, args: Sequence[Any], has_aux: bool, steps: int
) -> Recompile | None:
    # A step that is already jitted runs as it is, with its own shardings and donation.
    jitted = hasattr(step, "lower")
    run = step if jitted else _jit(step, has_aux)
    if jitted:
        carry = _copy(carry)
    history = [(jax.tree.map(abstract, carry), placements(carry))]
    for number in range(1, steps + 1):
        given = _copy(args) if jitted else args
        with jax.disable_jit(False), watch_compilations() as compilations:
            carry = call_step(run, carry, given, {}, has_aux and jitted)[0]
        if number > 1 and (compilations or jitted):
            (old, old_places), (new, new_places) = history[-2:]
            drifts = compare(old, new, "carry").drifts()
            typed = {drift.keys for drift in drifts}
            # Being committed matters only if nothing else explains the compile.
            moves = moved(old_places, new_places, or_committed=False)
            if compilations and not drifts and not moves:
                moves = moved(old_places, new_places, or_committed=True)
            drifts += [drift for drift in moves if drift.keys not in typed]
            # An earlier call may have left the second program in a jitted step's cache.
            if compilations or drifts:
                return Recompile(number, drifts, old)
        history.append((jax.tree.map(abstract, carry), placements(carry)))
    return None


def _jit(step: Step, has_aux: bool) -> Callable[..., PyTree]:
    """A new `jit` of `step`, with an empty cache, that lets non-array leaves through."""
    advance = carry_only(step, has_aux)
    compiled = jax.jit(lambda carry, args: pack(advance(unpack(carry), *unpack(args))))
    return lambda carry, *args: unpack(compiled(pack(carry), pack(args)))


def _copy(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.copy(x) if is_concrete(x) else x, tree)
