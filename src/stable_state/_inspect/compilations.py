"""Hearing of backend compilations in the calling thread."""

import contextvars
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from .._cast.placement import Placement, copy_of, moved, placements
from .._compat import is_compile_event
from .._core.diff import Drift, compare
from .._core.tracing import abstract
from .._core.types import is_concrete
from .._step.calling import StepCall
from .._step.packing import pack, setting_positions, unpack

T = TypeVar("T")

_listeners: contextvars.ContextVar[tuple[Callable[[], None], ...]]
_listeners = contextvars.ContextVar("listeners", default=())


def listening(on_compile: Callable[[], None], call: Callable[[], T]) -> T:
    """Runs `call`. `on_compile` runs after each compilation, before the program does."""
    _subscribe()
    token = _listeners.set((on_compile, *_listeners.get()))
    try:
        return call()
    finally:
        _listeners.reset(token)


@functools.cache  # once, and for good: older JAX cannot remove a listener
def _subscribe() -> None:
    def hear(event: str, duration_secs: float, **_: str | int) -> None:
        if is_compile_event(event):
            for listener in _listeners.get():
                listener()

    jax.monitoring.register_event_duration_secs_listener(hear)


class Seen(NamedTuple):
    """The types and places of a tree's arrays, with none of the arrays."""

    types: PyTree
    places: dict[KeyPath, Placement]

    @classmethod
    def of(cls, tree: PyTree) -> "Seen":
        return cls(jax.tree.map(abstract, tree), placements(tree))


class Recompile(NamedTuple):
    step: int  # counted from 1
    drifts: list[Drift]  # what the step before it changed
    carry: PyTree  # the types that the step before it was given


def changes(old: Seen, new: Seen, root: str, *, compiled: bool) -> list[Drift]:
    """What `jit` tells apart. Being committed counts only if nothing else explains a compile."""
    drifts = compare(old.types, new.types, root).drifts()
    moves = moved(old.places, new.places, root, or_committed=False)
    if compiled and not drifts and not moves:
        moves = moved(old.places, new.places, root, or_committed=True)
    typed = {drift.keys for drift in drifts}
    return drifts + [drift for drift in moves if drift.keys not in typed]


def find_recompile(call: StepCall, carry: PyTree, steps: int) -> Recompile | None:
    # A step that is already jitted runs as it is, with its own shardings and donation.
    ahead_of_time = is_compiled(call.step)
    jitted = ahead_of_time or hasattr(call.step, "lower")
    run = _on_copies(call) if jitted else _jit(call, carry)
    if jitted:
        carry = _copy(carry)
    old = new = Seen.of(carry)
    for number in range(1, steps + 1):
        # Such a step cannot compile again: it raises on what it was not compiled for.
        if ahead_of_time and (drifts := changes(old, new, "carry", compiled=False)):
            return Recompile(number, drifts, old.types)
        compilations = []
        with jax.disable_jit(False):
            carry = listening(lambda: compilations.append(1), run(carry))  # noqa: B023
        if number == 1 and _unlike(new.types, carry):  # it could not take this as its carry
            return Recompile(2, compare(new.types, carry, "carry").drifts(), new.types)
        if number > 1 and (compilations or jitted):
            drifts = changes(old, new, "carry", compiled=bool(compilations))
            # An earlier call may have left the second program in a jitted step's cache.
            if compilations or drifts:
                return Recompile(number, drifts, old.types)
        old, new = new, Seen.of(carry)
    return None


def _unlike(carry: PyTree, result: PyTree) -> bool:
    return jax.tree.structure(carry) != jax.tree.structure(result)


def is_compiled(step: object) -> bool:
    """Whether it was compiled ahead of time, by JAX or by Equinox."""
    return isinstance(getattr(step, "compiled", step), jax.stages.Compiled)


Prepare = Callable[[PyTree], Callable[[], PyTree]]  # copies first, so that only the step is heard


def _on_copies(call: StepCall) -> Prepare:
    def prepare(carry: PyTree) -> Callable[[], PyTree]:
        args, kwargs = _copy((call.args, dict(call.kwargs)))
        return lambda: StepCall(call.step, args, kwargs, call.has_aux)(carry)[0]

    return prepare


def _jit(call: StepCall, carry: PyTree) -> Prepare:
    """A new `jit` of the step, with an empty cache, that lets non-array leaves through."""
    advance, (_, *args), _ = call.on(carry)

    def packed(tree: PyTree) -> PyTree:
        return pack(tree, settings=setting_positions(tree))

    compiled = jax.jit(lambda carry, args: packed(advance(unpack(carry), *unpack(args))))
    return lambda carry: lambda: unpack(compiled(packed(carry), packed(args)))


def _copy(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: copy_of(x) if is_concrete(x) else x, tree)
