"""Noticing when a call compiles, and running a step to see whether it compiles twice."""

import contextvars
import functools
import inspect
import traceback
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from .._casting.placement import Placement, copy_of, moved, placements
from .._compat import compiles_other_programs, is_compile_event
from .._pytrees.diff import Drift, compare
from .._pytrees.types import is_concrete
from .._steps.calling import StepCall
from .._steps.packing import pack, setting_positions, unpack
from .._tracing.trace import abstract

T = TypeVar("T")

_listeners = contextvars.ContextVar[tuple[Callable[[], None], ...]]("listeners", default=())


def listening(on_compile: Callable[[], None], call: Callable[[], T]) -> T:
    """Runs `call`, and calls `on_compile` between compiling each of its programs and running it.

    JAX's listeners are global, so a context variable says which call is under way in this thread.
    """
    _subscribe()
    token = _listeners.set((on_compile, *_listeners.get()))
    try:
        return call()
    finally:
        _listeners.reset(token)


@functools.cache  # We subscribe once and stay subscribed, as older JAX cannot remove a listener.
def _subscribe() -> None:
    jax.monitoring.register_event_duration_secs_listener(_on_event)


def _on_event(event: str, duration_secs: float, **_: str | int) -> None:
    if not is_compile_event(event) or not _listeners.get():
        return
    listeners = iter(_listeners.get())  # Like the frames, these go from the innermost outwards.
    for frame, _line in traceback.walk_stack(inspect.currentframe()):
        if compiles_other_programs(frame.f_code.co_name):
            return
        if frame.f_code is listening.__code__:
            next(listeners, lambda: None)()


class Signature(NamedTuple):
    """The types and placement of a tree's arrays, without the arrays themselves."""

    types: PyTree
    places: dict[KeyPath, Placement]

    @classmethod
    def of(cls, tree: PyTree) -> "Signature":
        return cls(jax.tree.map(abstract, tree), placements(tree))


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


def changes(old: Signature, new: Signature, root: str, *, compiled: bool) -> list[Drift]:
    """Lists the differences that make `jit` compile again.

    An array that only became committed counts if the call `compiled` and nothing else explains why.
    """
    drifts = compare(old.types, new.types, root).drifts()
    moves = moved(old.places, new.places, root, or_committed=False)
    if compiled and not drifts and not moves:
        moves = moved(old.places, new.places, root, or_committed=True)
    typed = {drift.keys for drift in drifts}
    return drifts + [drift for drift in moves if drift.keys not in typed]


def find_recompile(call: StepCall, carry: PyTree, steps: int) -> Recompile | None:
    """Runs the step on its own output, and returns the first step that compiles again."""
    # A step that is already jitted runs as it is, with its own shardings and donation.
    ahead_of_time = is_compiled(call.step)
    jitted = ahead_of_time or hasattr(call.step, "lower")
    run = _on_copies(call) if jitted else _jit(call, carry)
    if jitted:
        carry = _copy(carry)
    old = new = Signature.of(carry)
    for number in range(1, steps + 1):
        # A step that was compiled ahead of time would raise on other types, and not recompile.
        drifts = changes(old, new, "carry", compiled=False) if ahead_of_time else []
        if drifts:
            return Recompile(number, drifts, old.types)
        compilations = []
        with jax.disable_jit(False):
            carry = listening(lambda: compilations.append(1), run(carry))  # noqa: B023
        if number == 1 and _unlike(new.types, carry):  # The result is no carry at all.
            return Recompile(2, compare(new.types, carry, "carry").drifts(), new.types)
        if number > 1 and (compilations or jitted):
            drifts = changes(old, new, "carry", compiled=bool(compilations))
            # An earlier call may have left the second program in a jitted step's cache.
            if compilations or drifts:
                return Recompile(number, drifts, old.types)
        old = new
        new = Signature.of(carry)
    return None


def _unlike(carry: PyTree, result: PyTree) -> bool:
    return jax.tree.structure(carry) != jax.tree.structure(result)


def is_compiled(step: object) -> bool:
    """Whether `step` was compiled ahead of time, by JAX or by Equinox."""
    return isinstance(getattr(step, "compiled", step), jax.stages.Compiled)


# It copies the arguments and returns the call, so that compiling the copy is not counted.
Prepare = Callable[[PyTree], Callable[[], PyTree]]


def _on_copies(call: StepCall) -> Prepare:
    def prepare(carry: PyTree) -> Callable[[], PyTree]:
        args, kwargs = _copy((call.args, dict(call.kwargs)))
        return lambda: StepCall(call.step, args, kwargs, call.has_aux)(carry)[0]

    return prepare


def _jit(call: StepCall, carry: PyTree) -> Prepare:
    """Makes a new `jit` of the step, with an empty cache. It accepts leaves that are not arrays."""
    advance, (_, *args), _ = call.on(carry)

    def packed(tree: PyTree) -> PyTree:
        return pack(tree, settings=setting_positions(tree))

    compiled = jax.jit(lambda carry, args: packed(advance(unpack(carry), *unpack(args))))
    return lambda carry: lambda: unpack(compiled(packed(carry), packed(args)))


def _copy(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: copy_of(x) if is_concrete(x) else x, tree)
