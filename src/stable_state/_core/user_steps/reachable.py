"""Finding the objects that a step can reach through its arguments, closures and named globals."""

import gc
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from ..messages.sites import Owner, owner

_LONGEST_CONTAINER = 10_000  # A longer one holds data, and is not searched.
# These hold no model, or lead on to the whole process.
_DEAD_ENDS = str | int | float | jax.Array | np.ndarray | types.ModuleType | types.FrameType


def reachable_from(roots: object) -> Iterator[object]:
    pending = [roots]
    seen = {}  # It keeps each object alive, so that its id is not reused.
    while pending:
        value = pending.pop()
        # `isinstance` would run the code of a lazy proxy.
        if id(value) not in seen and not issubclass(type(value), _DEAD_ENDS):
            seen[id(value)] = value
            yield value
            pending.extend(_held_by(value))


def _held_by(value: Any) -> Iterable[object]:
    if type(value) is types.FunctionType:
        held = value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
        return [*held, *_named_globals(value)]
    if issubclass(type(value), type):
        return [*vars(value).values(), *value.__bases__] if _is_users(value.__module__) else ()
    is_running = type(value) in (types.GeneratorType, types.CoroutineType)
    is_data = type(value) in (list, tuple, dict, set) and len(value) > _LONGEST_CONTAINER
    return () if is_running or is_data else gc.get_referents(value)


def _named_globals(function: Callable[..., object]) -> list[Any]:
    """Returns the globals that the code names, and the attributes that it names in a module."""
    if owner(function.__code__.co_filename) is Owner.MACHINERY:
        return []
    codes = [function.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if type(inner) is types.CodeType]
    names = {name for code in codes for name in code.co_names}
    values = [function.__globals__.get(name) for name in names]
    for value in values:
        is_module = type(value) is types.ModuleType and _is_users(value.__name__)
        found = [vars(value).get(name) for name in names] if is_module else []
        values += [x for x in found if all(x is not known for known in values)]
    return values


def _is_users(module: object) -> bool:
    file = getattr(sys.modules.get(str(module)), "__dict__", {}).get("__file__")
    return owner(file) is Owner.USER if file else module not in sys.builtin_module_names
