"""`watch`, which says which argument made a jitted function compile again."""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import jax
from jaxtyping import PyTree

from .._core.arguments import check_callable, check_choice
from .._core.messages.errors import DriftError, DriftWarning, warn
from .._core.pytrees.diff import Drift
from .._core.pytrees.types import is_concrete
from .compilations import listening
from .watch_report import Arguments, Returned, explain_recompile, is_news

Function = TypeVar("Function", bound=Callable[..., Any])

_REMEMBERED = 16  # A call is compared with at most this many earlier compiles.


def watch(function: Function, *, on_drift: Literal["warn", "raise"] = "warn") -> Function:
    """Wraps a jitted function, and reports each time that it compiles again.

    The report names each argument that changed. If the new value is an earlier output of the
    function itself, the report also names the line that changed it, and the cures that work. The
    function is called as it is, and no array is kept alive.

    - The arguments are compared with the most similar of the last 16 compiles. One made with
      `.lower().compile()` on the watched function counts too.
    - If the function runs several programs, and one has already taken a donated argument, `"raise"`
      only warns.
    - It ignores what a callback or `debug_nans` compiles, JAX's profile-guided recompile, and calls
      under `grad` or `vmap`. It cannot report a program that is already in JAX's cache.

    Args:
        function: A function of any signature, from `jax.jit`, `equinox.filter_jit` or `nnx.jit`.
        on_drift: `"warn"` gives a `DriftWarning`. `"raise"` raises `DriftError` before the new
            program runs, so that no donated argument is lost.

    Returns:
        A function with the same signature and attributes as `function`.

    Raises:
        TypeError: If `function` is not callable.

    Examples:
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
    """Stops a call after it has compiled, and before it runs."""


class _Watched:
    """A watched function. It reads the arguments only when a call compiles, to stay cheap."""

    def __init__(self, function: Callable[..., PyTree], on_drift: str) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._on_drift = on_drift
        self._compiled: list[Returned] = []
        self._latest: list[weakref.ref[jax.Array] | None] = []

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        # Arguments are read before the program runs, since it may donate them or update them in
        # place.
        arguments = None if self._compiled else Arguments.of(self._function, args, kwargs)
        held = []  # The report recognizes earlier outputs by identity, so they must stay alive.

        def on_compile() -> None:
            nonlocal arguments
            if arguments is not None:
                return
            arguments = Arguments.of(self._function, args, kwargs)
            held.extend(jax.tree.leaves((args, kwargs)))
            # If the function runs several programs, an earlier one may have taken a donated array.
            donated = any(is_concrete(x) and x.is_deleted() for x in held)
            if self._on_drift == "raise" and not donated and is_news(arguments, self._compiled):
                raise _Interrupt

        try:
            output = listening(on_compile, lambda: self._function(*args, **kwargs))
        except _Interrupt:
            output = _Interrupt
        if arguments is not None and output is _Interrupt:
            raise DriftError(*self._explain(arguments))
        if arguments is not None and not arguments.is_traced:
            report = self._explain(arguments) if is_news(arguments, self._compiled) else None
            self._remember(
                Returned(arguments, _references((output, args, kwargs)), jax.tree.structure(output))
            )
            if report:
                warn(DriftWarning(*report))
        self._latest = _references(output)
        return output

    def _remember(self, call: Returned) -> None:
        self._compiled = [*self._compiled, call][-_REMEMBERED:]

    def _explain(self, arguments: Arguments) -> tuple[str, list[Drift]]:
        return explain_recompile(self._function, arguments, self._compiled, self._latest)

    def __getattr__(self, name: str) -> PyTree:
        """Forwards to the function, and notes the arguments of an ahead-of-time compile."""
        attribute = getattr(vars(self).get("_function"), name)
        if name not in ("lower", "trace"):
            return attribute

        def stage(*args: PyTree, **kwargs: PyTree) -> _Stage:
            call = Returned(Arguments.of(self._function, args, kwargs), None)
            return _Stage(attribute(*args, **kwargs), lambda: self._remember(call))

        return stage

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """A copy starts with no history, because shardings and weak references cannot be copied."""
        return _Watched, (self._function, self._on_drift)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., PyTree]:
        binds = instance is not None and hasattr(type(self._function), "__get__")
        return types.MethodType(self, instance) if binds else self


class _Stage:
    """Stands in for the result of `trace` or `lower`, to learn whether it is really compiled."""

    def __init__(self, stage: Any, on_compile: Callable[[], None]) -> None:
        self._stage = stage
        self._on_compile = on_compile

    def lower(self, *args: object, **kwargs: object) -> "_Stage":
        return _Stage(self._stage.lower(*args, **kwargs), self._on_compile)

    def compile(self, *args: object, **kwargs: object) -> object:
        compiled = self._stage.compile(*args, **kwargs)
        self._on_compile()
        return compiled

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self).get("_stage"), name)


def _references(tree: PyTree) -> list[weakref.ref[jax.Array] | None]:
    return [weakref.ref(x) if type(x).__weakrefoffset__ else None for x in jax.tree.leaves(tree)]
