"""Noticing when a call compiles, and which change in its arguments explains that."""

import contextvars
import functools
import inspect
import traceback
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from .._core.casting.placement import Placement, moved, placements
from .._core.compat import compiles_other_programs, is_compile_event
from .._core.pytrees.diff import Drift, compare, describe
from .._core.pytrees.paths import by_path
from .._core.pytrees.types import Leaf, is_python_scalar
from .._core.tracing.trace import abstract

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
    """The types and placement of a tree's arrays. Only Python numbers keep their values."""

    types: PyTree
    places: dict[KeyPath, Placement]

    @classmethod
    def of(cls, tree: PyTree) -> "Signature":
        return cls(jax.tree.map(type_or_number, tree), placements(tree))


def type_or_number(leaf: Leaf) -> Leaf:
    return leaf if is_python_scalar(leaf) else abstract(leaf)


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


def changed_numbers(old: Signature, new: Signature, root: str) -> list[Drift]:
    """Lists the Python numbers that changed, or became arrays. That matters if they are static."""
    after = by_path(new.types)
    return [
        Drift(keys, repr(x), repr(y) if is_python_scalar(y) else describe(y), ("static",), root)
        for keys, x in by_path(old.types).items()
        if is_python_scalar(x) and not (is_python_scalar(y := after.get(keys, x)) and x == y)
    ]
