"""Noticing when a call compiles, and which change in its arguments explains that."""

import contextvars
import inspect
import os
import traceback
import weakref
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from .._core.casting.placement import Placement, moved, placements
from .._core.compat import JITS, compiles_other_programs, source_file_of
from .._core.pytrees.diff import Drift, compare, describe
from .._core.pytrees.partition import partition
from .._core.pytrees.paths import by_path, with_leaves
from .._core.pytrees.types import Leaf, is_python_scalar
from .._core.tracing.modes import holding
from .._core.tracing.trace import Failure, Trace, abstract, try_trace

T = TypeVar("T")

_listeners = contextvars.ContextVar[tuple[Callable[[], None], ...]]("listeners", default=())


def listening(on_compile: Callable[[], None], call: Callable[[], T]) -> T:
    """Runs `call`, and calls `on_compile` between compiling each of its programs and running it.

    JAX's listeners are global, so a context variable says which call is under way in this thread.
    """
    if _subscription() is None:
        _subscribe()
    with holding(_listeners, (on_compile, *_listeners.get())):
        return call()


_subscription: Callable[[], object] = lambda: None  # noqa: E731


def _subscribe() -> None:
    """Stays subscribed, as older JAX cannot remove a listener. An earlier one of ours falls silent.

    Only JAX holds ours, so the weak reference shows whether the user has cleared the listeners.
    """
    global _subscription
    listener = _Listener()
    jax.monitoring.register_event_duration_secs_listener(listener)
    _subscription = weakref.ref(listener)


class _Listener:
    def __call__(self, event: str, duration_secs: float, **_: str | int) -> None:
        if (
            event.endswith("backend_compile_duration")
            and _listeners.get()
            and _subscription() is self
        ):
            try:
                _report_compile()
            except Exception:
                _subscribe()  # The traceback holds this listener too, maybe after it is cleared.
                raise


def _report_compile() -> None:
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


def changed_numbers(old: PyTree, new: PyTree, root: str) -> list[Drift]:
    """Lists the Python numbers that changed, or became arrays. That matters if they are static."""
    after = by_path(new)
    return [
        Drift(keys, repr(x), repr(y) if is_python_scalar(y) else describe(y), ("static",), root)
        for keys, x in by_path(old).items()
        if is_python_scalar(x) and not (is_python_scalar(y := after.get(keys, x)) and x == y)
    ]


def static_numbers(
    function: Callable[[PyTree], object], old: PyTree, new: PyTree, numbers: list[Drift]
) -> list[Drift] | None:
    """Returns those `numbers` whose change gives a `jit` in `function` another program.

    It is `None` if that cannot be seen, as when the function needs the values of its arrays.
    """
    programs = [_jitted_programs(function, new) for _ in range(2)] if numbers else [[], []]
    if programs[0] is None or programs[1] is None:
        return None
    # A `jit` that is made anew on each call has another program whatever the numbers are.
    reused = [a for a, b in zip(programs[0], programs[1], strict=False) if a is b]

    def is_static(drift: Drift) -> bool:
        others = _jitted_programs(
            function, with_leaves(new, {drift.keys: by_path(old)[drift.keys]})
        )
        return others is not None and not {*map(id, reused)} <= {*map(id, others)}

    return [drift for drift in numbers if is_static(drift)]


def _jitted_programs(function: Callable[[PyTree], object], types: PyTree) -> list[object] | None:
    """Traces the call with its Python numbers left as they are, and returns each `jit`'s jaxpr."""
    traced = trace_with_numbers(function, types)
    if isinstance(traced, Failure):
        return None
    programs = [eqn.params["jaxpr"] for eqn in traced.jaxpr.eqns if eqn.primitive.name in JITS]
    return [x for x in programs if not source_file_of(x).startswith(jax.__path__[0] + os.sep)]


def trace_with_numbers(function: Callable[[PyTree], object], types: PyTree) -> Trace | Failure:
    structs, combine = partition(types, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))
    return try_trace(lambda *arrays: function(combine(arrays)), *structs)
