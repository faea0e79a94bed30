"""Drop-in replacements for `lax.scan`, `lax.while_loop` and `lax.fori_loop`.

Each loop gives `lax` a `_Body` that calls the user's function and then compares the carry's types.
The body either asks `_run` to start the loop again from a wider carry, or casts the carry back.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

import jax
import numpy as np
from jax.tree_util import KeyPath
from jaxtyping import ArrayLike, Bool, Int, PyTree

from .._arguments import check_callable, check_choice, optional_flag
from .._compat import PyTreeDef, jit_is_disabled
from .._messages.errors import DriftError, DriftWarning, Replay, drift_message, warn
from .._pytrees.diff import Comparison, compare
from .._pytrees.paths import one_level
from .._pytrees.rules import (
    Refusal,
    join_shapes,
    join_varying,
    only_strengthened,
    promote_types,
    refusal,
)
from .._pytrees.types import FLOAT32, Kind, Leaf, LeafType, aval_of, is_half, is_ref, type_of
from .._steps.calling import (
    Function,
    GetFunction,
    Step,
    check_half_of_pair,
    snapshot,
    split_pair,
    wrapper_of,
)
from .._steps.guard import CarryGuard, GetReplay
from .._steps.packing import (
    Packed,
    pack,
    repack,
    setting_positions,
    static_leaves,
    totals_in,
    unpack,
    weak_positions,
    weak_scalar_positions,
    with_totals,
)
from .._steps.statics import (
    Untouched,
    refuse_escaping_tracers,
    refuse_unsliced_data,
    refuse_untyped_arrays,
)
from .._tracing.trace import Failure, attempt, trace
from .._tracing.varying import letting_carry_vary
from .restarts import Unsettled, collecting_restarts
from .settle import holding, widened, wider_dtypes
from .totals import (
    cannot_widen,
    half_precision_totals,
    in_lax_dtypes,
    returned,
    with_other_types_kept,
)

Carry = TypeVar("Carry")
Y = TypeVar("Y")
T = TypeVar("T")
LoopOnDrift = Literal["cast", "warn", "widen", "raise"]


class _Policy(NamedTuple):
    on_drift: LoopOnDrift
    check_values: bool | None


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

    A Python scalar that the body only adds half-precision values to is summed in float32, and
    returned in the dtype that `lax` would give it.

    A leaf that is no array must not hold data, because the body sees it only while it is traced.
    These raise `DriftError`: a NumPy array whose dtype JAX does not support, a sequence in `xs` or
    an object there that holds arrays of the scan's length, and an object that the body changes in
    place or that would carry a tracer out. The Python numbers in Equinox's own layers, such as a
    dropout rate, are passed through too if the body cannot trace them.

    Each widening traces the body again, with any loops inside it. Outside 64-bit mode no float
    holds every int32, and no integer holds both int32 and uint32. Then the loop takes a 32-bit
    dtype, and checks the values at run time. Under `jax.disable_jit()`, the carry is checked on
    every step, and widening starts the loop again.

    Args:
        f: The body, a function from `(carry, x)` to `(carry, y)`.
        init: The initial carry.
        xs: The arrays to scan over, along their leading axis.
        length: The number of steps. It is needed only if `xs` has no arrays.
        reverse: Whether to scan from the last element to the first.
        unroll: How many steps to unroll, as in `lax.scan`.
        _split_transpose: Passed on to `lax.scan`.
        on_drift: What to do when the body changes the carry's type. `"widen"` starts the carry in
            the narrowest type that loses nothing. `"cast"` casts it back on every step, `"warn"`
            also warns of each such cast, and `"raise"` raises `DriftError` for anything but the
            one round of promotion that `lax` itself does.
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
    policy = _policy(on_drift, check_values)
    body, _alive = wrapper_of(f, _scan_body, policy)
    rows = pack(xs, settings=setting_positions(xs))
    if type(rows) is Packed:
        refuse_unsliced_data(rows, length)
    options = length, reverse, unroll, _split_transpose
    output = _run(lambda carry: jax.lax.scan(body, carry, rows, *options), init, policy)
    if type(output) is tuple:
        return _final(output[0], policy), unpack(output[1])
    ((_, carry), (_, ys)), pair = one_level(output)  # Keep the body's kind of pair, as `lax` does.
    return pair.unflatten([_final(carry, policy), unpack(ys)])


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
    policy = _policy(on_drift, check_values)
    body, _alive = wrapper_of(body_fun, _while_body, policy)
    cond, _also_alive = wrapper_of(cond_fun, _while_cond)
    return _final(_run(lambda c: jax.lax.while_loop(cond, body, c), init_val, policy), policy)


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
    policy = _policy(on_drift, check_values)
    body, _alive = wrapper_of(body_fun, _fori_body, policy)

    def loop(carry: PyTree) -> PyTree:
        return jax.lax.fori_loop(lower, upper, body, carry, unroll=unroll)

    return _final(_run(loop, init_val, policy), policy)


def _policy(on_drift: LoopOnDrift, check_values: bool | None) -> _Policy:
    check_choice("on_drift", on_drift, "cast", "raise", "warn", "widen")
    check_values = optional_flag("check_values", check_values)
    if on_drift == "widen" and check_values is None:
        check_values = True  # A cast remains only where no dtype holds both types.
    return _Policy(on_drift, check_values)


def _scan_body(get: GetFunction, policy: _Policy) -> Function:
    def step(carry: PyTree, x: PyTree) -> tuple[PyTree, PyTree, PyTreeDef]:
        output = get()(carry, x)
        new, y, pair = split_pair(output, "the body of scan must return a pair (carry, y)")
        check_half_of_pair(carry, new, output, "the body must return a pair (carry, y)")
        return new, y, pair

    body = _Body(step, get, "scan", ("x",), policy)

    def scan_body(carry: PyTree, x: PyTree) -> PyTree:
        new, y, pair = body(carry, x)
        return pair.unflatten([new, y])

    return scan_body


def _while_body(get: GetFunction, policy: _Policy) -> Function:
    body = _Body(lambda carry: (get()(carry), None), get, "while_loop", (), policy)
    return lambda carry: body(carry)[0]


def _while_cond(get: GetFunction) -> Function:
    return lambda carry: get()(unpack(carry))


def _fori_body(get: GetFunction, policy: _Policy) -> Function:
    body = _Body(lambda carry, i: (get()(i, carry), None), get, "fori_loop", ("i",), policy)
    return lambda i, carry: body(carry, i)[0]


def _run(loop: Callable[[PyTree], T], init: PyTree, policy: _Policy) -> T:
    """Calls `loop` on the packed initial carry, and widens that until the body accepts it."""
    packed = pack(init, as_carry=True)
    refuse_untyped_arrays(packed, "carry")
    settings: frozenset[int] = frozenset()
    while True:
        with collecting_restarts() as requests:
            try:
                return loop(packed)
            except DriftError:
                raise
            except Exception as error:
                if requests and isinstance(error, TypeError):
                    packed = repack(_restarted(init, requests[-1], policy), packed)
                    packed = with_totals(packed, requests[-1].totals)
                    continue
                # `lax` traces the Python numbers in Equinox layers, and a layer can object to that
                # with any error. So we try once more, and keep them as Python numbers.
                if settings or not setting_positions(init):
                    raise
                settings = setting_positions(init)
                packed = pack(init, as_carry=True, settings=settings)


def _final(packed: PyTree, policy: _Policy) -> PyTree:
    return returned(unpack(packed), totals_in(packed), policy.check_values)


def _restarted(init: PyTree, request: Unsettled, policy: _Policy) -> PyTree:
    """Widens the user's own initial values, so that 0.1 is not rounded twice nor 1000 wrapped."""
    leaves = jax.tree.leaves(init)
    targets = {i: holding(target, leaves[i]) for i, target in request.targets}
    return widened(init, targets, policy.check_values)


class _Body:
    """Calls the user's function on a packed carry, and restores the carry's types."""

    def __init__(
        self, step: Step, get: GetFunction, loop: str, names: tuple[str, ...], policy: _Policy
    ) -> None:
        """`step(carry, *args)` returns `(carry, y, ...)`. `get` returns the user's own function."""
        self._step = step
        self._names = ("carry", *names)
        self._on_drift = policy.on_drift
        mode = "safe" if policy.on_drift == "widen" else policy.on_drift
        self._guard = CarryGuard(f"the carry of {loop}", mode, policy.check_values, get)

    def __call__(self, packed: PyTree, *args: PyTree) -> tuple[PyTree, ...]:
        """Returns the step's output, with the carry and `y` packed."""
        given = Untouched(**dict(zip(self._names, (packed, *args), strict=True)))
        with letting_carry_vary():
            new, y, *rest = self._call_step(packed, args)
            given.check()
            # If `lax` could run this loop by itself, `y` must come out as it would there.
            has_statics = any(static_leaves(tree) for tree in (packed, *args))
            y = pack(y, settings=setting_positions(y) if has_statics else ())
            refuse_escaping_tracers(y, "y", given)
            new = self._restore_types(packed, args, new)
            if type(new) is not Unsettled and weak_positions(packed) and not totals_in(packed):
                new = self._unless_it_has_totals(packed, args, new)
        if type(new) is Unsettled and jit_is_disabled():
            raise TypeError("the carry has to start wider")  # A Python loop would not stop.
        return new if type(new) is Unsettled else repack(new, packed), y, *rest

    def _call_step(self, packed: PyTree, args: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
        def call(carry: PyTree) -> tuple[PyTree, ...]:
            return self._step(snapshot(carry), *[unpack(x) for x in args])

        def in_half_precision(carry: PyTree) -> tuple[PyTree, ...]:
            # Repacking puts back the static leaves, which the trace may have made arrays.
            return call(unpack(repack(in_lax_dtypes(carry, totals), packed)))[:2]

        carry, totals = unpack(packed), totals_in(packed)
        if not totals:
            return call(carry)
        usual = trace(in_half_precision, carry).result
        output = attempt(lambda: call(carry))
        if isinstance(output, Failure):
            raise cannot_widen(carry, totals) from output.error
        new, y, *rest = output
        return *with_other_types_kept(new, y, usual, totals), *rest

    def _unless_it_has_totals(
        self, packed: PyTree, args: tuple[PyTree, ...], new: PyTree
    ) -> PyTree:
        """Returns `new`, or a request to start again with the carry's totals in float32."""
        types = _types_in(packed)
        half = [i for i in weak_positions(packed) if is_half(types[i].dtype)]
        totals = half_precision_totals(self._replay(packed, args), half) if half else {}
        if not totals:
            return new
        wide = {i: dataclasses.replace(types[i], dtype=FLOAT32, weak_type=False) for i in totals}
        return Unsettled(tuple((types | wide).items()), tuple(totals.items()))

    def _restore_types(self, packed: PyTree, args: tuple[PyTree, ...], new: PyTree) -> PyTree:
        carry = unpack(packed)
        began_weak = weak_positions(packed)
        comparison = compare(carry, new, "carry")
        if not comparison.changes and not comparison.mismatches:
            return new
        leaves = jax.tree.leaves(carry)
        if comparison.mismatches and any(is_ref(x) for x in leaves + comparison.leaves):
            return new  # `lax` explains a misused ref better than we can.
        replay = functools.partial(self._replay, packed, args)
        if self._on_drift == "widen":
            wider = _lossless_targets(comparison, replay, weak_scalar_positions(packed))
        elif jit_is_disabled():  # `lax` runs a Python loop, which promotes nothing.
            if self._on_drift != "raise":
                comparison = comparison.retarget(lambda c: join_varying(c.before, c.after))
            return self._guard.cast_back_or_promote(comparison, replay, began_weak)
        elif _lax_will_promote(comparison, leaves, began_weak):
            return new
        else:
            wider = {} if self._on_drift == "raise" else _promoted_targets(comparison, began_weak)
        if not wider:
            return self._guard.cast_back(comparison, replay)
        if self._on_drift == "warn":
            drifts = comparison.drifts([c for c in comparison.changes if c.position in wider])
            hint = ", and is started wider"
            warn(DriftWarning(drift_message(self._guard.subject, drifts, replay(), hint), drifts))
        return Unsettled(tuple((_types_in(packed) | wider).items()))

    def _replay(self, packed: PyTree, args: tuple[PyTree, ...]) -> Replay:
        """Describes this call so that it can be traced again, to find the line that drifts.

        The arguments are packed again, because tracing would turn Python numbers into arrays.
        """
        given = (packed, *args)

        def step(*trees: PyTree) -> PyTree:
            pairs = zip(trees, given, strict=True)
            return self._step(*[unpack(repack(tree, like)) for tree, like in pairs])[0]

        return Replay(step, tuple(unpack(tree) for tree in given), self._names)


def _types_in(packed: PyTree) -> dict[int, LeafType]:
    static = static_leaves(packed)
    leaves = enumerate(jax.tree.leaves(unpack(packed)))
    return {i: type_of(x) for i, x in leaves if i not in static and aval_of(x)}


def _lax_will_promote(
    comparison: Comparison, leaves: list[Leaf], began_weak: frozenset[int]
) -> bool:
    """Whether `lax` is about to promote a weak carry by itself, and trace the body again."""
    promoted = [
        c
        for c in comparison.changes
        if c.before.weak_type and not only_strengthened(c.before, c.after)
    ]
    return (
        bool(promoted)
        and all(c.after.kind != Kind.OPAQUE for c in promoted)
        and all(type_of(leaves[position]).weak_type for position in began_weak)
    )


def _promoted_targets(comparison: Comparison, began_weak: frozenset[int]) -> dict[int, LeafType]:
    """Returns new types for leaves that have begun to vary, or were weak and are promoted."""
    wider = {}
    for position, before, after in comparison.changes:
        target = join_varying(before, after)
        if position in began_weak and before.dtype != after.dtype:
            target = promote_types(target, after)
        if dataclasses.replace(target, weak_type=before.weak_type) != before:
            wider[position] = target
    return wider


def _lossless_targets(
    comparison: Comparison, replay: GetReplay, weak_scalars: frozenset[int]
) -> dict[int, LeafType]:
    """Returns new types for the leaves that `on_drift="widen"` has to start wider.

    Only a leaf that began as a Python scalar may take a shape. An array that changes its shape is
    more often a mistake, such as a forgotten mean.
    """

    if comparison.mismatches:
        return {}

    def literals() -> dict[KeyPath, np.ndarray]:
        traced = replay().retrace()
        return traced.literals() if traced else {}

    wider = wider_dtypes(comparison, literals)
    for position, before, after in comparison.changes:
        target = join_varying(wider.get(position, before), after)
        grows = refusal(dataclasses.replace(target, dtype=after.dtype), after) is Refusal.SHAPE
        if grows and position in weak_scalars:
            target = join_shapes(target, after)
        if target != before:
            wider[position] = target
    return wider
