"""Putting other functions in the place of a library's, wherever a module has imported them."""

import functools
import operator
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

from .wrappers import Function

# JAX's and Equinox's own use of their loops is never the cause of a user's drift, and ours needs
# the originals. pickle, too, looks for a function in the module that defines it.
_LEFT_ALONE = ("jax._src.", "equinox.internal._loop", "stable_state.")


class Replacement:
    """Calls `handler(original, *args, **kwargs)`. It is pickled as the original."""

    def __init__(self, original: Function, handler: Function) -> None:
        functools.update_wrapper(self, original)
        self.original = original
        self._handler = handler

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._handler(self.original, *args, **kwargs)

    def __reduce__(self) -> tuple[Function, tuple[object, ...]]:
        return operator.getitem, ([self.original], 0)


class Rebinding:
    """Keeps the replacements in place for as long as any thread is inside this context."""

    def __init__(self, originals: Collection[object], handler_for: Callable[[Any], Any]) -> None:
        """It looks in the modules that hold one of `originals`, for functions with a handler."""
        self._originals = originals
        self._handler_for = handler_for
        self._lock = threading.Lock()
        self._entries = 0
        self._replacements: dict[Function, Replacement] = {}

    def __enter__(self) -> None:
        with self._lock:
            self._entries += 1
            for namespace in _namespaces_holding(self._originals) if self._entries == 1 else ():
                for name, value in list(namespace.items()):
                    if type(value) is types.FunctionType and (handler := self._handler_for(value)):
                        replacement = Replacement(value, handler)
                        namespace[name] = self._replacements.setdefault(value, replacement)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entries -= 1
            # A module that was imported meanwhile may hold one too.
            replacements = () if self._entries else self._replacements.values()
            for namespace in _namespaces_holding(replacements) if replacements else ():
                for name, value in list(namespace.items()):
                    if type(value) is Replacement:
                        namespace[name] = value.original


def _namespaces_holding(objects: Collection[object]) -> Iterator[dict[str, Any]]:
    """Yields the globals of each loaded module that has one of these objects under any name."""
    ids = {id(each) for each in objects}
    for name, module in sys.modules.copy().items():
        # Reading an attribute in the usual way would make a lazy module load.
        if issubclass(type(module), types.ModuleType) and not name.startswith(_LEFT_ALONE):
            namespace = object.__getattribute__(module, "__dict__")
            if not ids.isdisjoint(map(id, namespace.values())):
                yield namespace
