"""Memory attached to a function, which does not keep that function alive."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from .._compat import jit_is_disabled

Function = Callable[..., Any]
GetFunction = Callable[[], Any]
Wrapper = TypeVar("Wrapper")

_memos: weakref.WeakKeyDictionary[object, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def memo_of(owner: object) -> dict[Hashable, Any]:
    """A dict that lives as long as `owner`; a new one if it is unhashable or has no weakref."""
    try:
        memo = _memos.get(owner)
        return _memos.setdefault(owner, {}) if memo is None else memo
    except TypeError:
        return {}


def wrapper_of(
    function: Function, wrap: Callable[..., Wrapper], *options: Hashable
) -> tuple[Wrapper, Function]:
    """`wrap(get_function, *options)`, and the function it calls, for the caller to keep alive.

    JAX caches traces by function, so each function keeps one wrapper, which holds it weakly.
    """
    memo, key = memo_of(function), (wrap, options)
    entry = None if jit_is_disabled() else memo.get(key)
    if entry is not None and (alive := entry[1]()) is not None:
        return entry[0], alive
    if jit_is_disabled() or memo is not memo_of(function):
        return wrap(lambda: function, *options), function
    reference = weakref.ref(function)
    memo[key] = wrap(reference, *options), reference
    return memo[key][0], function
