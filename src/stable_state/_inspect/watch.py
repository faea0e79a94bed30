"""`watch`: which argument made a jitted function compile again."""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import jax
from jaxtyping import PyTree

from .._core.diff import Drift
from .._report.errors import DriftError, DriftWarning, check_callable, check_choice, warn
from .compilations import listening
from .watch_report import Arguments, Returned, explain_recompile

Function = TypeVar("Function", bound=Callable[..., Any])

_REMEMBERED = 16  # compilations


def watch(function: Function, *, on_drift: Literal["warn", "raise"] = "warn") -> Function:
    """Wraps a jitted function of any signature, to report each compile after the first call.

    The report names each argument that changed. If the function's own earlier output made
    the change, it names the line too. The function is called as it is, and no array is kept.

    Args:
        function: From `jax.jit`, `equinox.filter_jit` or `nnx.jit`.
        on_drift: `"warn"` gives a `DriftWarning`. `"raise"` raises `DriftError`, before the new
            program runs, so that no donated argument is lost.

    >>> import jax
    >>> double = ss.watch(jax.jit(lambda x: 2 * x), on_drift="raise")
    >>> double(jnp.ones(2))
    Array([2., 2.], dtype=float32)
    >>> try:
    ...     double(jnp.ones(3))
    ... except ss.DriftError as error:
    ...     print(error.drifts)
    (Drift(x: float32[2] -> float32[3]),)
    """
    check_callable("function", function)
    check_choice("on_drift", on_drift, "warn", "raise")
    return cast(Function, _Watched(function, on_drift))


class _Interrupt(Exception):
    """Stops a call between its compile and its run."""


class _Watched:
    """Arguments are only looked at when something compiles, so other calls stay cheap."""

    def __init__(self, function: Callable[..., PyTree], on_drift: str) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._on_drift = on_drift
        self._compiled: list[Returned] = []
        self._latest: list[weakref.ref[jax.Array] | None] = []

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        seen = [] if self._compiled else [Arguments.of(self._function, args, kwargs)]
        held = []  # until the report is made, which knows its own outputs by their identity

        def on_compile() -> None:
            if not seen:  # now, as NNX is about to update its arguments in place
                seen.append(Arguments.of(self._function, args, kwargs))
                held.extend(jax.tree.leaves((args, kwargs)))
                if self._on_drift == "raise":
                    raise _Interrupt

        try:
            output = listening(on_compile, lambda: self._function(*args, **kwargs))
        except _Interrupt:
            output = _Interrupt
        if output is _Interrupt:
            raise DriftError(*self._explain(seen[0]))
        if seen and not seen[0].is_traced:
            report = self._explain(seen[0]) if self._compiled else None
            self._compiled.append(Returned(seen[0], _references((output, args, kwargs))))
            del self._compiled[:-_REMEMBERED]
            if report:
                warn(DriftWarning(*report))
        self._latest = _references(output)
        return output

    def _explain(self, arguments: Arguments) -> tuple[str, list[Drift]]:
        return explain_recompile(self._function, arguments, self._compiled, self._latest)

    def __getattr__(self, name: str) -> PyTree:
        """`lower`, `clear_cache` and the rest are the function's own."""
        return getattr(vars(self).get("_function"), name)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., PyTree]:
        binds = instance is not None and hasattr(type(self._function), "__get__")
        return types.MethodType(self, instance) if binds else self


def _references(tree: PyTree) -> list[weakref.ref[jax.Array] | None]:
    return [weakref.ref(x) if type(x).__weakrefoffset__ else None for x in jax.tree.leaves(tree)]
