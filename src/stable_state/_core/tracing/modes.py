"""Settings that change what is traced, and that reach their reader through the user's code."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Generic, TypeVar

import jax

from ..compat import cache_key_setting

T = TypeVar("T")


@contextlib.contextmanager
def holding(variable: contextvars.ContextVar[T], value: T) -> Iterator[T]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


class Mode(Generic[T]):
    """A context variable that is part of the key of JAX's trace caches.

    A plain one is not, so a function that was traced under one value would be reused under another.
    """

    def __init__(self, name: str, default: T) -> None:
        self._variable = contextvars.ContextVar(name, default=default)
        self._in_cache_key = cache_key_setting(name)
        self.get = self._variable.get

    @contextlib.contextmanager
    def set(self, value: T) -> Iterator[None]:
        with holding(self._variable, value), self._in_cache_key(str(value)):
            yield


# With this, a loop in `shard_map` tells `stabilize` that it can start the state as varying.
carry_may_vary = Mode("carry_may_vary", False)


def letting_carry_vary() -> contextlib.AbstractContextManager[None]:
    """It does nothing outside `shard_map`, because it makes jitted functions trace again."""
    is_manual = jax.sharding.get_abstract_mesh().manual_axes
    return carry_may_vary.set(True) if is_manual else contextlib.nullcontext()
