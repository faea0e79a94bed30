"""Hearing of backend compilations in the calling thread."""

import contextvars
import functools
from collections.abc import Callable
from typing import TypeVar

import jax

from .._compat import is_compile_event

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
