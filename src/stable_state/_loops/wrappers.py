"""Wrapping a user's function so that JAX caches and names it as if it were not wrapped."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from .._core.compat import jit_is_disabled

Function = Callable[..., Any]
GetFunction = Callable[[], Any]
Wrapped = TypeVar("Wrapped")

_wrappers: weakref.WeakKeyDictionary[Function, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def wrapper_of(
    function: Function, wrap: Callable[..., Wrapped], *options: Hashable
) -> tuple[Wrapped, Function]:
    """Returns `wrap(get_function, *options)`, and the function that the caller must keep alive.

    JAX caches traces by function, so a new wrapper on each call would compile each time. Each
    function therefore keeps one wrapper, which refers to it weakly so that it can still be freed.
    """
    if jit_is_disabled():
        return wrap(lambda: function, *options), function
    try:
        wrappers = _wrappers.setdefault(function, {})
    except TypeError:  # The function is unhashable, or can have no weak reference.
        return wrap(lambda: function, *options), function
    wrapper, reference = wrappers.get((wrap, options), (None, lambda: None))
    alive = reference()  # This may be another object that is equal to `function`.
    if wrapper is None or alive is None:
        alive = function
        reference = weakref.ref(function)
        wrapper = wrap(reference, *options)
        wrappers[wrap, options] = wrapper, reference
    return wrapper, alive


def named_after(function: Any, wrapper: Function) -> Function:
    """Makes errors name `function` and its arguments, as `functools.wraps` would, but weakly."""
    is_weak = type(function).__weakrefoffset__
    vars(wrapper)["__wrapped__"] = weakref.proxy(function) if is_weak else function
    wrapper.__name__ = getattr(function, "__name__", wrapper.__name__)
    return wrapper
