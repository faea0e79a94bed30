"""Running a step on its own output, to see whether it compiles twice."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.extend.core import JaxprEqn
from jaxtyping import PyTree

from .._core.casting.placement import copy_of
from .._core.compat import JITS, source_file_of
from .._core.messages.sites import Owner, owner
from .._core.pytrees.diff import Drift, compare
from .._core.pytrees.partition import partition
from .._core.pytrees.types import is_concrete
from .._core.tracing.trace import Failure, try_trace
from .._core.user_steps.calling import StepCall
from .._core.user_steps.packing import layer_numbers, pack, unpack
from .compilations import Signature, changed_numbers, changes, listening

# It copies the arguments and returns the call, so that compiling the copy is not counted.
Prepare = Callable[[PyTree], Callable[[], PyTree]]

# Outside `jit`, these compile again whenever they are given a new function.
_COMPILED_BY_FUNCTION = ("scan", "while", "cond", "shard_map", "callback", "print")


class Recompile(NamedTuple):
    """A step that compiled again.

    Attributes:
        step: Its number, counted from 1.
        drifts: What the previous step changed.
        carry: The types that the previous step was given.
    """

    step: int
    drifts: list[Drift]
    carry: PyTree


def find_recompile(call: StepCall, carry: PyTree, steps: int) -> Recompile | None:
    """Runs the step on its own output, and returns the first step that compiles again."""
    # A step that is already jitted runs as it is, with its own shardings and donation.
    if is_compiled(call.step) or hasattr(call.step, "lower"):
        return _first_recompile(call, carry, steps, jitted=True)
    # One that calls a `jit` may be an adapter around a jitted step, or a step that is yet to be
    # jitted and has a jitted helper. So it is tried both ways.
    is_adapter = _calls_a_jitted_step(call, carry)
    found = _first_recompile(call, carry, steps, jitted=True) if is_adapter else None
    return found or _first_recompile(call, carry, steps, jitted=False)


def _first_recompile(call: StepCall, carry: PyTree, steps: int, jitted: bool) -> Recompile | None:
    ahead_of_time = is_compiled(call.step)
    run, carry = (_on_copies(call), _copy(carry)) if jitted else _jit(call, carry)
    old = new = Signature.of(carry)
    for number in range(1, steps + 1):
        # A step that was compiled ahead of time would raise on other types, and not recompile.
        drifts = changes(old, new, call.root, compiled=False) if ahead_of_time else []
        if drifts:
            return Recompile(number, drifts, old.types)
        compilations = []
        with jax.disable_jit(False):
            carry = listening(lambda: compilations.append(1), run(carry))  # noqa: B023
        if number == 1 and jax.tree.structure(new.types) != jax.tree.structure(carry):
            return Recompile(2, compare(new.types, carry, call.root).drifts(), new.types)
        if number > 1 and (compilations or jitted):
            drifts = changes(old, new, call.root, compiled=bool(compilations))
            # An earlier call may have left the second program in a jitted step's cache.
            drifts = drifts or _changed_statics(call, old, new)
            if compilations or drifts:
                return Recompile(number, drifts, old.types)
        old = new
        new = Signature.of(carry)
    return None


def is_compiled(step: object) -> bool:
    """Whether `step` was compiled ahead of time, by JAX or by Equinox."""
    return isinstance(getattr(step, "compiled", step), jax.stages.Compiled)


def _calls_a_jitted_step(call: StepCall, carry: PyTree) -> bool:
    """Whether the step is an adapter, whose recompiles a `jit` of our own around it would hide."""
    eqns = _equations(call, Signature.of(carry))
    compiles = any(eqn.primitive.name.endswith(_COMPILED_BY_FUNCTION) for eqn in eqns)
    return bool(_jitted_programs(eqns)) and not compiles


def _changed_statics(call: StepCall, old: Signature, new: Signature) -> list[Drift]:
    """Lists the Python numbers that changed, if that gives a `jit` in the step another program."""
    numbers = changed_numbers(old, new, call.root)
    if not numbers:
        return []
    before, after = (_jitted_programs(_equations(call, each)) for each in (old, new))
    return [] if [*map(id, before)] == [*map(id, after)] else numbers


def _equations(call: StepCall, carry: Signature) -> list[JaxprEqn]:
    """Traces the step as its caller runs it, with Python numbers left as they are."""

    def is_array(leaf: object) -> bool:
        return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)

    arrays, combine = partition((carry.types, call.args, dict(call.kwargs)), is_array)

    def advance(*values: jax.Array) -> PyTree:
        start, args, kwargs = combine(values)
        return dataclasses.replace(call, args=args, kwargs=kwargs).in_a_trace(start)

    traced = try_trace(advance, *arrays)
    return [] if isinstance(traced, Failure) else traced.jaxpr.eqns


def _jitted_programs(eqns: list[JaxprEqn]) -> list[object]:
    """Returns the jaxpr of each `jit`, except for JAX's own functions, such as `jnp.where`."""
    programs = [eqn.params["jaxpr"] for eqn in eqns if eqn.primitive.name in JITS]
    return [x for x in programs if owner(source_file_of(x)) is not Owner.MACHINERY]


def _on_copies(call: StepCall) -> Prepare:
    def prepare(carry: PyTree) -> Callable[[], PyTree]:
        args, kwargs = _copy((call.args, dict(call.kwargs)))
        return lambda: dataclasses.replace(call, args=args, kwargs=kwargs)(carry)[0]

    return prepare


def _jit(call: StepCall, carry: PyTree) -> tuple[Prepare, PyTree]:
    """Returns a new `jit` of the step, which accepts any leaves, and the carry to start it from."""
    advance, (start, *args), _ = call.on(carry)

    def packed(tree: PyTree) -> PyTree:
        return pack(tree, kept_static=layer_numbers(tree))

    compiled = jax.jit(lambda carry, args: packed(advance(unpack(carry), *unpack(args))))
    return lambda carry: lambda: unpack(compiled(packed(carry), packed(args))), start


def _copy(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: copy_of(x) if is_concrete(x) else x, tree)
