"""Drop-in `scan`, `while_loop` and `fori_loop`."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jaxtyping import ArrayLike, Bool, Int, PyTree

from .._compat import PyTreeDef
from .._core.settings import setting_positions
from .._core.trees import one_level
from .._report.errors import check_callable, check_choice, check_flag
from .._step.calling import check_half_of_pair, split_pair
from .._step.memo import Function, GetFunction, wrapper_of
from .._step.packing import Packed, pack, unpack
from .._step.statics import refuse_unsliced_data
from .bodies import Body, LoopOnDrift, Policy, run

Carry = TypeVar("Carry")
Y = TypeVar("Y")

_DEFAULT = Policy("cast", False)


def scan(
    f: Callable[[Carry, PyTree], tuple[Carry, Y]],
    init: Carry,
    xs: PyTree = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
    *,
    on_drift: LoopOnDrift = "cast",
    check_values: bool = False,
) -> tuple[Carry, Y]:
    """`jax.lax.scan`, with the carry held to its types by the cast rules.

    Functions, strings and other settings may ride along in `init`, `xs` and the outputs.

    Args:
        on_drift: `"widen"` starts the carry in the least type that loses nothing. `"cast"`
            casts it back, with a warning if that can change a value. `"warn"` casts it back
            and reports every repair. `"raise"` repairs nothing.
        check_values: Raise at run time if a cast overflows, or changes an integer.

    >>> add = lambda total, x: (total + x, None)
    >>> ss.scan(add, jnp.int8(0), jnp.full(10, 100, jnp.int32), on_drift="widen")[0]
    Array(1000, dtype=int32)
    """
    check_callable("f", f)
    policy = _policy(on_drift, check_values)
    body, _alive = wrapper_of(f, _scan_body, policy)
    rows = pack(xs, settings=setting_positions(xs))
    if type(rows) is Packed:
        refuse_unsliced_data(rows, length)
    options = length, reverse, unroll, _split_transpose
    output = run(lambda carry: jax.lax.scan(body, carry, rows, *options), init, policy)
    if type(output) is tuple:
        return unpack(output[0]), unpack(output[1])
    items, pair = one_level(output)  # like `lax`, keep the body's own kind of pair
    return pair.unflatten([unpack(half) for _, half in items])


def while_loop(
    cond_fun: Callable[[Carry], Bool[ArrayLike, ""]],
    body_fun: Callable[[Carry], Carry],
    init_val: Carry,
    *,
    on_drift: LoopOnDrift = "cast",
    check_values: bool = False,
) -> Carry:
    """`jax.lax.while_loop`, with the carry held to its types. The keywords are those of `scan`.

    >>> ss.while_loop(lambda n: n < 2, lambda n: n + 0.75, jnp.int32(0), on_drift="widen").item()
    2.25
    """
    check_callable("body_fun", body_fun)
    check_callable("cond_fun", cond_fun)
    policy = _policy(on_drift, check_values)
    body, _alive = wrapper_of(body_fun, _while_body, policy)
    cond, _also_alive = wrapper_of(cond_fun, _while_cond)
    return unpack(run(lambda carry: jax.lax.while_loop(cond, body, carry), init_val, policy))


def fori_loop(
    lower: Int[ArrayLike, ""],
    upper: Int[ArrayLike, ""],
    body_fun: Callable[[PyTree, Carry], Carry],
    init_val: Carry,
    *,
    unroll: int | bool | None = None,
    on_drift: LoopOnDrift = "cast",
    check_values: bool = False,
) -> Carry:
    """`jax.lax.fori_loop`, with the carry held to its types. The keywords are those of `scan`.

    >>> ss.fori_loop(0, 4, lambda i, n: n + jnp.int32(i), jnp.int8(0), check_values=True)
    Array(6, dtype=int8)
    """
    check_callable("body_fun", body_fun)
    policy = _policy(on_drift, check_values)
    body, _alive = wrapper_of(body_fun, _fori_body, policy)

    def loop(carry: PyTree) -> PyTree:
        return jax.lax.fori_loop(lower, upper, body, carry, unroll=unroll)

    return unpack(run(loop, init_val, policy))


def _policy(on_drift: LoopOnDrift, check_values: bool) -> Policy:
    if on_drift == "cast" and check_values is False:
        return _DEFAULT
    check_choice("on_drift", on_drift, "cast", "raise", "warn", "widen")
    check_flag("check_values", check_values)
    return Policy(on_drift, bool(check_values))


def _scan_body(get: GetFunction, policy: Policy) -> Function:
    def step(carry: PyTree, x: PyTree) -> tuple[PyTree, PyTree, PyTreeDef]:
        output = get()(carry, x)
        new, y, pair = split_pair(output, "the body of scan must return a pair (carry, y)")
        check_half_of_pair(carry, new, output, "the body must return a pair (carry, y)")
        return new, y, pair

    body = Body(step, get, "scan", ("x",), policy)

    def scan_body(carry: PyTree, x: PyTree) -> PyTree:
        new, y, pair = body(carry, x)
        return pair.unflatten([new, y])

    return scan_body


def _while_body(get: GetFunction, policy: Policy) -> Function:
    body = Body(lambda carry: (get()(carry), None), get, "while_loop", (), policy)
    return lambda carry: body(carry)[0]


def _while_cond(get: GetFunction) -> Function:
    return lambda carry: get()(unpack(carry))


def _fori_body(get: GetFunction, policy: Policy) -> Function:
    body = Body(lambda carry, i: (get()(i, carry), None), get, "fori_loop", ("i",), policy)
    return lambda i, carry: body(carry, i)[0]
