"""Refusing objects that hold data, but would pass through a loop or branch as constants.

A leaf that is neither an array nor a pytree is given to the body as it is, once, while the body is
traced. That is right for a function or a config object. It is wrong for anything that should be
sliced, updated or filled with results, and the mistake would not raise by itself.
"""

import array
import collections
import functools
import inspect
import sys
import types
import zlib
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.core import Tracer
from jax.tree_util import keystr
from jaxtyping import PyTree

from ..messages.errors import DriftError
from ..messages.remedies import REGISTER
from ..messages.sites import Owner, owner
from ..pytrees.diff import Drift, describe
from ..pytrees.types import Leaf
from .packing import static_leaves, unpack

_CONTAINERS = list | tuple | set | frozenset | collections.deque


def refuse_untyped_arrays(packed: PyTree, root: str) -> None:
    for position, leaf in static_leaves(packed).items():
        if not callable(leaf) and hasattr(leaf, "__array__") and np.ndim(leaf) > 0:
            reason = (
                f"is an array that JAX cannot type (dtype {np.asarray(leaf).dtype}), so it would "
                "be passed whole and unchanged. Convert it to a native numeric dtype, as in "
                "np.asarray(x, np.float32), or close over it"
            )
            raise _refusal(packed, position, root, reason)


def refuse_unsliced_data(xs: PyTree, length: int | None) -> None:
    """Raises if an object in `xs` looks as if each step should get one row of it."""
    refuse_untyped_arrays(xs, "xs")
    lengths = {length, *(x.shape[0] for x in jax.tree.leaves(xs) if np.ndim(x))} - {None}
    for position, leaf in static_leaves(xs).items():
        if isinstance(leaf, Sequence | Iterator | array.array) and not isinstance(
            leaf, str | bytes
        ):
            reason = "cannot be sliced by scan, so each step would get all of it. Make it an array"
            raise _refusal(xs, position, "xs", reason)
        held = (x for x in _reachable(leaf) if isinstance(x, jax.Array | np.ndarray) and x.ndim)
        if any(x.shape[0] in lengths or not lengths for x in held):
            reason = (
                "holds an array as long as the scan, but is not a pytree, so each step would get "
                f"all of it. {REGISTER}, or close over it"
            )
            raise _refusal(xs, position, "xs", reason)


def refuse_escaping_tracers(packed: PyTree, root: str, given: "Untouched") -> None:
    for position, leaf in static_leaves(packed).items():
        if any(isinstance(x, Tracer) and not given.holds(x) for x in _reachable(leaf)):
            reason = f"is not a pytree, and would carry a traced value out. {REGISTER}"
            raise _refusal(packed, position, root, reason)


class Untouched:
    """Records the contents of the static leaves, to check afterwards that the body changed none."""

    def __init__(self, **packed: PyTree) -> None:
        self._packed = packed
        self._contents = {
            (root, position): [(x, contents_of(x)) for x in _reachable(leaf)]
            for root, tree in packed.items()
            for position, leaf in static_leaves(tree).items()
        }

    def holds(self, value: object) -> bool:
        return any(x is value for contents in self._contents.values() for x, _ in contents)

    def check(self) -> None:
        for (root, position), contents in self._contents.items():
            changed = [(x, items) for x, items in contents if not has_contents(x, items)]
            if changed:
                for holder, items in changed:  # No tracer may be left in the caller's objects.
                    set_contents(holder, items)
                reason = (
                    "is not a pytree, and was changed in place. That happens once, while JAX "
                    f"traces, and not when the program runs. {REGISTER}, and return the new value"
                )
                raise _refusal(self._packed[root], position, root, reason)


def _refusal(packed: PyTree, position: int, root: str, reason: str) -> DriftError:
    keys, leaf = jax.tree.leaves_with_path(unpack(packed))[position]
    drift = Drift(keys, describe(leaf), "data", ("static",), root)
    return DriftError(f"{root}{keystr(keys)} (a {type(leaf).__name__}) {reason}.", [drift])


def _reachable(leaf: object) -> Iterator[Leaf]:
    pending = [leaf]
    seen = {}
    while pending:
        value = pending.pop()
        if id(value) not in seen and not isinstance(value, str | int | float | None):
            seen[id(value)] = value
            yield value
            pending.extend(() if isinstance(value, np.ndarray) else contents_of(value).values())


def contents_of(value: Leaf) -> dict[object, object]:
    """Returns what `value` holds directly, unless it is a function or a standard library object."""
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, _CONTAINERS):
        return dict(enumerate(value))
    if isinstance(value, np.ndarray):
        return {"checksum": zlib.crc32(value.tobytes())}
    if not _is_record(value):
        return {}
    kind = type(value)
    slots = [name for name, _ in inspect.getmembers(kind, inspect.ismemberdescriptor)]
    names = [*getattr(value, "__dict__", ()), *slots]
    cached = functools.cached_property
    return {
        name: getattr(value, name)
        for name in names
        if hasattr(value, name) and not isinstance(getattr(kind, name, None), cached)
    }


def _is_record(value: object) -> bool:
    if isinstance(value, types.SimpleNamespace) or hasattr(type(value), "__dataclass_fields__"):
        return True
    if isinstance(value, type | jax.Array | np.generic | np.dtype):
        return False
    module = type(value).__module__
    file = getattr(inspect.getmodule(type(value)), "__file__", None)
    if file is None:  # The class is built in, or was defined in a notebook.
        return module not in sys.builtin_module_names
    return module == "argparse" or owner(file) is not Owner.MACHINERY


def has_contents(holder: Leaf, old: dict[object, object]) -> bool:
    new = contents_of(holder)

    def same(a: object, b: object) -> bool:
        return a is b or (type(a) is type(b) and isinstance(a, str | int | float) and a == b)

    return old.keys() == new.keys() and all(same(old[key], new[key]) for key in old)


def set_contents(holder: Leaf, items: dict[object, object]) -> None:
    if isinstance(holder, dict | set | list | collections.deque):
        holder.clear()
        fill = holder.update if isinstance(holder, dict | set) else holder.extend
        fill(items if isinstance(holder, dict) else items.values())  # pyright: ignore
    elif not isinstance(holder, np.ndarray):
        for name in contents_of(holder).keys() - items.keys():
            object.__delattr__(holder, str(name))
        for name, value in items.items():
            object.__setattr__(holder, str(name), value)
