"""Drop-in replacements for `lax.scan`, `lax.while_loop` and `lax.fori_loop`.

Each loop gives `lax` a `Body` that calls the user's function and then compares the carry's types.
The body either asks `_run` to start the loop again from a wider carry, or casts the carry back.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import ArrayLike, Bool, Int, PyTree

from .._core.arguments import check_callable
from .._core.compat import PyTreeDef, lax_fori_loop, lax_scan, lax_while_loop
from .._core.messages.errors import DriftError
from .._core.pytrees.paths import one_level
from .._core.pytrees.types import is_half
from .._core.tracing.trace import Failure, attempt, discard
from .._core.user_steps.calling import check_half_of_pair, split_pair
from .._core.user_steps.packing import (
    Packed,
    layer_numbers,
    pack,
    repack,
    unpack,
)
from .._core.user_steps.statics import refuse_unsliced_data, refuse_untyped_arrays
from .body import Body
from .policy import LoopOnDrift, Policy
from .restarts import collecting_restarts
from .totals import Loop, run_with_totals
from .widening import note_widening, widened, widened_to_hold
from .wrappers import Function, GetFunction, named_after, wrapper_of

Carry = TypeVar("Carry")
Y = TypeVar("Y")


def scan(
    f: Callable[[Carry, PyTree], tuple[Carry, Y]],
    init: Carry,
    xs: PyTree = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
    *,
    on_drift: LoopOnDrift = "widen",
    check_values: bool | None = None,
) -> tuple[Carry, Y]:
    """Like `jax.lax.scan`, but it repairs or explains a carry whose type changes.

    `init`, `xs` and the outputs may also hold leaves that are not arrays, such as functions and
    strings. Those are passed through unchanged.

    A scalar that the body only adds half-precision values to is summed in float32. The body sees
    that sum rounded to the dtype that `lax` would give it, and so does the caller. If the sum
    passes through a custom derivative or a primitive that we do not know, the loop is `lax`'s own,
    with a `PrecisionWarning`. With `on_drift="cast"`, a scalar that starts in half precision gets
    `lax`'s arithmetic.

    A leaf that is no array must not hold data, because the body sees it only while it is traced.
    These raise `DriftError`: a NumPy array whose dtype JAX does not support, a sequence in `xs` or
    an object there that holds arrays of the scan's length, and an object that the body changes in
    place or that would carry a tracer out. The Python numbers in Equinox's own layers, such as a
    dropout rate, are passed through too if the body cannot trace them.

    Each widening traces the body again, with any loops inside it. Outside 64-bit mode no float
    holds every int32, and no integer holds both int32 and uint32. Then the loop takes a 32-bit
    dtype, and checks the values at run time. Under `jax.disable_jit()`, the carry is checked on
    every step, widening starts the loop again, and the body of a half-precision scalar is traced
    once, to see whether it is a total.

    Args:
        f: The body, a function from `(carry, x)` to `(carry, y)`.
        init: The initial carry.
        xs: The arrays to scan over, along their leading axis.
        length: The number of steps. It is needed only if `xs` has no arrays.
        reverse: Whether to scan from the last element to the first.
        unroll: How many steps to unroll, as in `lax.scan`.
        _split_transpose: Passed on to `lax.scan`.
        on_drift: What to do when the body changes the carry's type. `"widen"` starts the carry in
            the narrowest type that loses nothing, and `"warn"` also warns of each repair. `"cast"`
            casts it back on every step. `"raise"` raises `DriftError` for anything but the one
            round of promotion that `lax` itself does.
        check_values: Which casts are checked at run time. By default it is those that could wrap
            an integer, and all that remain after widening. `True` checks every cast for overflow
            and for a changed integer, and `False` checks nothing.

    Returns:
        The final carry, and the stacked values of `y`.

    Raises:
        DriftError: If the carry changes in a way that cannot be repaired, such as in its structure.

    Examples:
        >>> add = lambda total, x: (total + x, None)
        >>> ss.scan(add, jnp.int8(0), jnp.full(10, 100, jnp.int32))[0]
        Array(1000, dtype=int32)
    """
    check_callable("f", f)
    policy = Policy.of(on_drift, check_values)
    body, _alive = wrapper_of(f, _scan_body, policy)
    rows = pack(xs, kept_static=layer_numbers(xs))
    if type(rows) is Packed:
        refuse_unsliced_data(rows, length)
    options = length, reverse, unroll, _split_transpose

    def loop(carry: PyTree) -> tuple[PyTree, PyTree]:
        output = lax_scan(body, carry, rows, *options)
        if type(output) is tuple:
            return output[0], (output[1], None)
        # Keep the body's kind of pair, as `lax` does.
        ((_, end), (_, ys)), pair = one_level(output)
        return end, (ys, pair)

    end, (ys, pair) = _run(loop, init, policy)
    return (end, unpack(ys)) if pair is None else pair.unflatten([end, unpack(ys)])


def while_loop(
    cond_fun: Callable[[Carry], Bool[ArrayLike, ""]],
    body_fun: Callable[[Carry], Carry],
    init_val: Carry,
    *,
    on_drift: LoopOnDrift = "widen",
    check_values: bool | None = None,
) -> Carry:
    """Like `jax.lax.while_loop`, but it repairs or explains a carry whose type changes.

    Args:
        cond_fun: A function of the carry that says whether to go on.
        body_fun: A function from the carry to the next carry.
        init_val: The initial carry.
        on_drift: What to do when the body changes the carry's type, as in `scan`.
        check_values: Which casts are checked at run time, as in `scan`.

    Returns:
        The final carry.

    Raises:
        DriftError: If the carry changes in a way that cannot be repaired, such as in its structure.

    Examples:
        >>> ss.while_loop(lambda n: n < 2, lambda n: n + 0.75, 0).item()
        2.25
    """
    check_callable("body_fun", body_fun)
    check_callable("cond_fun", cond_fun)
    policy = Policy.of(on_drift, check_values)
    body, _alive = wrapper_of(body_fun, _while_body, policy)
    cond, _also_alive = wrapper_of(cond_fun, _while_cond)
    return _run(lambda carry: (lax_while_loop(cond, body, carry), None), init_val, policy)[0]


def fori_loop(
    lower: Int[ArrayLike, ""],
    upper: Int[ArrayLike, ""],
    body_fun: Callable[[PyTree, Carry], Carry],
    init_val: Carry,
    *,
    unroll: int | bool | None = None,
    on_drift: LoopOnDrift = "widen",
    check_values: bool | None = None,
) -> Carry:
    """Like `jax.lax.fori_loop`, but it repairs or explains a carry whose type changes.

    Args:
        lower: The first index.
        upper: The index at which to stop. It is not included.
        body_fun: A function from `(index, carry)` to the next carry.
        init_val: The initial carry.
        unroll: How many steps to unroll, as in `lax.fori_loop`.
        on_drift: What to do when the body changes the carry's type, as in `scan`.
        check_values: Which casts are checked at run time, as in `scan`.

    Returns:
        The final carry.

    Raises:
        DriftError: If the carry changes in a way that cannot be repaired, such as in its structure.

    Examples:
        >>> ss.fori_loop(0, 4, lambda i, n: n + jnp.int32(100), jnp.int8(0))
        Array(400, dtype=int32)
    """
    check_callable("body_fun", body_fun)
    policy = Policy.of(on_drift, check_values)
    body, _alive = wrapper_of(body_fun, _fori_body, policy)

    def loop(carry: PyTree) -> tuple[PyTree, None]:
        return lax_fori_loop(lower, upper, body, carry, unroll=unroll), None

    return _run(loop, init_val, policy)[0]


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

    return named_after(get(), scan_body)


def _while_body(get: GetFunction, policy: Policy) -> Function:
    body = Body(lambda carry: (get()(carry), None), get, "while_loop", (), policy)
    return named_after(get(), lambda carry: body(carry)[0])


def _while_cond(get: GetFunction) -> Function:
    return named_after(get(), lambda carry: get()(unpack(carry)))


def _fori_body(get: GetFunction, policy: Policy) -> Function:
    body = Body(lambda carry, i: (get()(i, carry), None), get, "fori_loop", ("i",), policy)
    return named_after(get(), lambda i, carry: body(carry, i)[0])


def _run(loop: Loop, init: PyTree, policy: Policy) -> tuple[PyTree, PyTree]:
    """Calls `loop` on the packed initial carry, and widens that until the body accepts it."""
    start = packed = pack(init, as_carry=True)
    refuse_untyped_arrays(packed, "carry")
    kept_static: frozenset[int] = frozenset()
    as_in_lax = None  # the start that `lax` would take, if ours is wider
    while True:
        with collecting_restarts() as requests:
            try:
                result = run_with_totals(loop, packed, init, policy)
                end, outputs = result or loop(packed)
                return unpack(end), outputs
            except DriftError:
                raise
            except Exception as error:
                if requests and isinstance(error, TypeError):
                    discard(error)
                    targets = dict(requests[-1].targets)
                elif as_in_lax is not None:  # The body takes only the dtypes that `lax` gives it.
                    packed, as_in_lax = as_in_lax, None
                    continue
                elif not kept_static and layer_numbers(init):
                    # `lax` traces the Python numbers in Equinox layers, and a layer can object to
                    # that with any error. So we try once more, and keep them as Python numbers.
                    kept_static = layer_numbers(init)
                    start = packed = pack(init, as_carry=True, kept_static=kept_static)
                    continue
                else:
                    note_widening(error, init, unpack(packed))
                    raise

            # The user's own values are widened, so that 0.1 is not rounded twice nor 1000 wrapped.
            leaves = jax.tree.leaves(init)
            held = {i: widened_to_hold(target, leaves[i]) for i, target in targets.items()}
            rounded = {i: x for i, x in targets.items() if x != held[i] and is_half(x.dtype)}
            if rounded and packed is start:
                with np.errstate(over="ignore"):
                    as_in_lax = repack(widened(init, held | rounded, check_values=False), packed)
                # A total loses nothing in `lax`'s dtype, as its float32 sum has the exact start.
                arguments = loop, as_in_lax, init, policy, rounded.keys()
                result = attempt(functools.partial(run_with_totals, *arguments))
                if result and not isinstance(result, Failure):
                    return unpack(result[0]), result[1]
            packed = repack(widened(init, held, policy.check_values), packed)
