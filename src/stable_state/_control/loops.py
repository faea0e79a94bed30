"""Drop-in `scan`, `while_loop` and `fori_loop`, and a body for anyone else's loop."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jaxtyping import ArrayLike, Bool, Int, PyTree

from .._cast.enforce import OnDrift
from .._compat import jit_is_disabled
from .._core.diff import compare, one_level
from .._report.errors import Suspect, check_callable, check_choice
from .._step.calling import (
    CarryGuard,
    Step,
    argument_names,
    call_step,
    check_half_of_pair,
    split_pair,
)
from .._step.memo import memo_of
from .._step.packing import pack, unpack
from .bodies import Body, run

Carry = TypeVar("Carry")
GetFunction = Callable[[], Any]


def scan(
    f: Callable[[Carry, Any], tuple[Carry, PyTree]],
    init: Carry,
    xs: PyTree = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    on_drift: OnDrift = "cast",
) -> tuple[Carry, PyTree]:
    """`jax.lax.scan`, with the carry held to its types by the cast rules.

    Non-array leaves may ride along in `init`, `xs` and the outputs. With
    `on_drift="raise"`, whatever would have been repaired raises `DriftError`.

    >>> total, _ = ss.scan(lambda total, x: (total + x, None), 0, jnp.full(4, 0.5))
    >>> float(total)
    2.0
    """
    body, _alive = _wrapped("f", f, _scan_body, on_drift)
    xs = pack(xs)
    output = run(lambda carry: jax.lax.scan(body, carry, xs, length, reverse, unroll), init)
    if type(output) is tuple:
        return unpack(output[0]), unpack(output[1])
    items, pair = one_level(output)  # like `lax`, keep the body's own kind of pair
    return pair.unflatten([unpack(half) for _, half in items])


def while_loop(
    cond_fun: Callable[[Carry], Bool[ArrayLike, ""]],
    body_fun: Callable[[Carry], Carry],
    init_val: Carry,
    *,
    on_drift: OnDrift = "cast",
) -> Carry:
    """`jax.lax.while_loop`, with the carry held to its types by the cast rules.

    >>> ss.while_loop(lambda n: n < 5, lambda n: n + jnp.int32(2), jnp.int8(0))
    Array(6, dtype=int8)
    """
    body, _alive = _wrapped("body_fun", body_fun, _while_body, on_drift)
    cond, _also_alive = _wrapped("cond_fun", cond_fun, _while_cond, on_drift)
    return unpack(run(lambda carry: jax.lax.while_loop(cond, body, carry), init_val))


def fori_loop(
    lower: Int[ArrayLike, ""],
    upper: Int[ArrayLike, ""],
    body_fun: Callable[[Any, Carry], Carry],
    init_val: Carry,
    *,
    unroll: int | bool | None = None,
    on_drift: OnDrift = "cast",
) -> Carry:
    """`jax.lax.fori_loop`, with the carry held to its types by the cast rules.

    >>> ss.fori_loop(0, 4, lambda i, n: n + jnp.int32(i), jnp.int8(0))
    Array(6, dtype=int8)
    """
    body, _alive = _wrapped("body_fun", body_fun, _fori_body, on_drift)
    return unpack(run(lambda c: jax.lax.fori_loop(lower, upper, body, c, unroll=unroll), init_val))


def stabilize_step(step: Step, *, has_aux: bool = False, on_drift: OnDrift = "cast") -> Step:
    """Wraps `step(carry, *args)` so that it returns a carry of the type it was given.

    This is for `jit` and for other libraries' loops. A leaf that comes in weakly typed
    may still be promoted, as those loops expect; `settle` prevents that.

    Args:
        step: Returns the new carry, or `(carry, aux)` with `has_aux=True`.
        has_aux: Whether `step` returns a second value, which passes through untouched.
        on_drift: `"cast"` repairs what the cast rules allow; `"raise"` repairs nothing.

    >>> step = ss.stabilize_step(lambda n, k: n + k)
    >>> step(jnp.int8(1), jnp.int32(2))
    Array(3, dtype=int8)
    """
    check_callable("step", step)
    check_choice("on_drift", on_drift, "cast", "raise")
    guard = CarryGuard("the carry of the step", on_drift)

    @functools.wraps(step, updated=())
    def stable_step(carry: PyTree, *args: Any, **kwargs: Any) -> Any:
        new, aux = call_step(step, carry, args, kwargs, has_aux)
        comparison = compare(carry, new, "carry")
        if comparison.changes or comparison.mismatches:
            suspect = Suspect(
                lambda c, *a: call_step(step, c, a, kwargs, has_aux)[0],
                (carry, *args),
                argument_names(step, len(args)),
            )
            free = {c.position for c in comparison.changes if c.before.weak_type}
            new = guard.hold_loosely(comparison, suspect, free)
        return (new, aux) if has_aux else new

    return stable_step


def _wrapped(
    name: str, function: Any, wrap: Callable[[GetFunction, OnDrift], Any], on_drift: OnDrift
) -> tuple[Any, Any]:
    """The wrapper of `function`, and the function it calls, for the caller to keep alive.

    JAX caches traces by function, so each function keeps one wrapper, which holds it weakly.
    """
    check_callable(name, function)
    if on_drift != "cast":
        check_choice("on_drift", on_drift, "cast", "raise")
    memo = None if jit_is_disabled() else memo_of(function)
    if memo is None:
        return wrap(lambda: function, on_drift), function
    entry = memo.get((wrap, on_drift))
    if entry is None or (alive := entry[1]()) is None:
        reference, alive = weakref.ref(function), function
        entry = memo[wrap, on_drift] = wrap(reference, on_drift), reference
    return entry[0], alive


def _scan_body(get: GetFunction, on_drift: OnDrift) -> Any:
    def step(carry: PyTree, x: PyTree) -> tuple[PyTree, Any]:
        output = get()(carry, x)
        new, y, pair = split_pair(output, "the body of scan must return a pair (carry, y)")
        check_half_of_pair(carry, new, output, "the body must return a pair (carry, y)")
        return new, (y, pair)

    body = Body(step, "scan", ("x",), on_drift)

    def scan_body(carry: PyTree, x: PyTree) -> Any:
        new, (y, pair) = body(carry, x)
        return pair.unflatten([new, pack(y)])

    return scan_body


def _while_body(get: GetFunction, on_drift: OnDrift) -> Any:
    body = Body(lambda carry: (get()(carry), None), "while_loop", (), on_drift)
    return lambda carry: body(carry)[0]


def _while_cond(get: GetFunction, _: OnDrift) -> Any:
    return lambda carry: get()(unpack(carry))


def _fori_body(get: GetFunction, on_drift: OnDrift) -> Any:
    body = Body(lambda carry, i: (get()(i, carry), None), "fori_loop", ("i",), on_drift)
    return lambda i, carry: body(carry, i)[0]
