"""Putting other functions in the place of a library's, wherever a module has imported them."""

import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

Function = Callable[..., Any]

# JAX's own use of its loops is never the cause of a user's drift, and ours needs the originals.
_LEFT_ALONE = ("jax._src.", "stable_state.")


def namespaces_holding(objects: Collection[object]) -> Iterator[dict[str, Any]]:
    """Yields the globals of each loaded module that has one of these objects under any name."""
    ids = {id(each) for each in objects}
    for name, module in sys.modules.copy().items():
        # Reading an attribute in the usual way would make a lazy module load.
        if issubclass(type(module), types.ModuleType) and not name.startswith(_LEFT_ALONE):
            namespace = object.__getattribute__(module, "__dict__")
            if not ids.isdisjoint(map(id, namespace.values())):
                yield namespace


def rebind(
    namespace: dict[str, Any], replacement_for: Callable[[Function], Function | None]
) -> None:
    for name, value in list(namespace.items()):
        replacement = replacement_for(value) if type(value) is types.FunctionType else None
        if replacement is not None:
            namespace[name] = replacement
