"""How a loop in `shard_map` tells `stabilize` that it can start the state as varying."""

import contextlib
import contextvars
from collections.abc import Iterator

import jax

from ..compat import cache_key_setting

_carry_may_vary = contextvars.ContextVar("carry may vary", default=False)
# A context variable is no part of `jit`'s cache key, so a trace would be reused outside the loop.
_in_cache_key = cache_key_setting("carry_may_vary")


@contextlib.contextmanager
def letting_carry_vary() -> Iterator[None]:
    """It does nothing outside `shard_map`, because it makes jitted functions trace again."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        yield
        return
    token = _carry_may_vary.set(True)
    try:
        with _in_cache_key("loop"):
            yield
    finally:
        _carry_may_vary.reset(token)


def carry_may_vary() -> bool:
    return _carry_may_vary.get()
