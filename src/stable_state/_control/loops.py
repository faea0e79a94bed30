"""Drop-in replacements for `lax.scan`, `lax.while_loop` and `lax.fori_loop`.

Each loop gives `lax` a `_Body` that calls the user's function and then compares the carry's types.
The body either casts the carry back, or asks `_run` to start the loop again from a wider carry.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

import jax
import numpy as np
from jax.tree_util import KeyPath
from jaxtyping import ArrayLike, Bool, Int, PyTree

from .._compat import PyTreeDef, jit_is_disabled
from .._core.diff import Comparison, compare
from .._core.rules import (
    Refusal,
    join_shapes,
    join_varying,
    only_strengthened,
    promote_types,
    refusal,
)
from .._core.tracing import inside_loop
from .._core.trees import one_level
from .._core.types import Kind, Leaf, LeafType, aval_of, is_traceable, type_of
from .._report.errors import (
    DriftError,
    DriftWarning,
    Replay,
    check_callable,
    check_choice,
    check_flag,
    drift_message,
    warn,
)
from .._step.calling import (
    Function,
    GetFunction,
    Step,
    check_half_of_pair,
    snapshot,
    split_pair,
    wrapper_of,
)
from .._step.guard import CarryGuard, GetReplay
from .._step.packing import (
    Packed,
    pack,
    repack,
    setting_positions,
    static_leaves,
    unpack,
    weak_positions,
)
from .._step.statics import (
    Untouched,
    refuse_escaping_tracers,
    refuse_unsliced_data,
    refuse_untyped_arrays,
)
from .restarts import History, Unsettled
from .settle import holding, widened, wider_dtypes

Carry = TypeVar("Carry")
Y = TypeVar("Y")
T = TypeVar("T")
LoopOnDrift = Literal["cast", "warn", "widen", "raise"]

_ADVICE = 'To lose nothing, pass on_drift="widen", or start from stable_state.settle(...).'


class _Policy(NamedTuple):
    on_drift: LoopOnDrift
    check_values: bool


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
    """Like `jax.lax.scan`, but it repairs or explains a carry whose type changes.

    `init`, `xs` and the outputs may also hold leaves that are not arrays, such as functions and
    strings. Those are passed through unchanged.

    Args:
        f: The body, a function from `(carry, x)` to `(carry, y)`.
        init: The initial carry.
        xs: The arrays to scan over, along their leading axis.
        length: The number of steps. It is needed only if `xs` has no arrays.
        reverse: Whether to scan from the last element to the first.
        unroll: How many steps to unroll, as in `lax.scan`.
        _split_transpose: Passed on to `lax.scan`.
        on_drift: What to do when the body changes the carry's type. `"cast"` casts it back, and
            warns if that can change a value. `"warn"` casts it back, and warns of every cast.
            `"widen"` starts the carry in the narrowest type that loses nothing. `"raise"` raises
            `DriftError`.
        check_values: Whether to raise at run time if a cast overflows or changes an integer.

    Returns:
        The final carry, and the stacked values of `y`.

    Raises:
        DriftError: If the carry changes in a way that cannot be repaired, such as in its structure.

    Examples:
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
    output = _run(lambda carry: jax.lax.scan(body, carry, rows, *options), init, policy)
    if type(output) is tuple:
        return unpack(output[0]), unpack(output[1])
    items, pair = one_level(output)  # Keep the body's own kind of pair, as `lax` does.
    return pair.unflatten([unpack(half) for _, half in items])


def while_loop(
    cond_fun: Callable[[Carry], Bool[ArrayLike, ""]],
    body_fun: Callable[[Carry], Carry],
    init_val: Carry,
    *,
    on_drift: LoopOnDrift = "cast",
    check_values: bool = False,
) -> Carry:
    """Like `jax.lax.while_loop`, but it repairs or explains a carry whose type changes.

    Args:
        cond_fun: A function of the carry that says whether to go on.
        body_fun: A function from the carry to the next carry.
        init_val: The initial carry.
        on_drift: What to do when the body changes the carry's type, as in `scan`.
        check_values: Whether to raise at run time if a cast overflows or changes an integer.

    Returns:
        The final carry.

    Raises:
        DriftError: If the carry changes in a way that cannot be repaired, such as in its structure.

    Examples:
        >>> ss.while_loop(lambda n: n < 2, lambda n: n + 0.75, 0, on_drift="widen").item()
        2.25
    """
    check_callable("body_fun", body_fun)
    check_callable("cond_fun", cond_fun)
    policy = _policy(on_drift, check_values)
    body, _alive = wrapper_of(body_fun, _while_body, policy)
    cond, _also_alive = wrapper_of(cond_fun, _while_cond)
    return unpack(_run(lambda carry: jax.lax.while_loop(cond, body, carry), init_val, policy))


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
    """Like `jax.lax.fori_loop`, but it repairs or explains a carry whose type changes.

    Args:
        lower: The first index.
        upper: The index at which to stop. It is not included.
        body_fun: A function from `(index, carry)` to the next carry.
        init_val: The initial carry.
        unroll: How many steps to unroll, as in `lax.fori_loop`.
        on_drift: What to do when the body changes the carry's type, as in `scan`.
        check_values: Whether to raise at run time if a cast overflows or changes an integer.

    Returns:
        The final carry.

    Raises:
        DriftError: If the carry changes in a way that cannot be repaired, such as in its structure.

    Examples:
        >>> ss.fori_loop(0, 4, lambda i, n: n + jnp.int32(i), jnp.int8(0), check_values=True)
        Array(6, dtype=int8)
    """
    check_callable("body_fun", body_fun)
    policy = _policy(on_drift, check_values)
    body, _alive = wrapper_of(body_fun, _fori_body, policy)

    def loop(carry: PyTree) -> PyTree:
        return jax.lax.fori_loop(lower, upper, body, carry, unroll=unroll)

    return unpack(_run(loop, init_val, policy))


def _policy(on_drift: LoopOnDrift, check_values: bool) -> _Policy:
    check_choice("on_drift", on_drift, "cast", "raise", "warn", "widen")
    check_flag("check_values", check_values)
    return _Policy(on_drift, bool(check_values))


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
    packed, settings = pack(init, as_carry=True), frozenset()
    refuse_untyped_arrays(packed, "carry")
    lossless, history = policy.on_drift == "widen", History.of_next_loop(init)
    targets = history.targets_for(init)
    while True:
        if targets:
            if lossless:
                leaves = jax.tree.leaves(init)
                targets = {i: holding(target, leaves[i]) for i, target in targets.items()}
                history.types = targets
            # Always start from the original values, so that 0.1 is not rounded twice.
            packed = repack(widened(init, targets, checked=lossless or policy.check_values), packed)
        with history.attempt() as requests:
            try:
                return loop(packed)
            except DriftError:
                raise
            except Exception as error:
                if requests and isinstance(error, TypeError):
                    targets = dict(requests[-1].targets)
                    continue
                # `lax` traces the Python numbers in Equinox layers, and a layer can object to that
                # with any error. So we try once more, and keep them as Python numbers.
                if settings or not setting_positions(init):
                    raise
                settings, targets = setting_positions(init), {}
                packed = pack(init, as_carry=True, settings=settings)


class _Body:
    """Calls the user's function on a packed carry, and restores the carry's types."""

    def __init__(
        self, step: Step, get: GetFunction, loop: str, names: tuple[str, ...], policy: _Policy
    ) -> None:
        """`step(carry, *args)` returns `(carry, y, ...)`. `get` returns the user's own function."""
        self._step = step
        self._names = ("carry", *names)
        self._on_drift = policy.on_drift
        # After widening, a cast remains only where no dtype holds both types, so it is checked.
        casting, checked = (
            ("cast", True) if policy.on_drift == "widen" else (policy.on_drift, policy.check_values)
        )
        self._guard = CarryGuard(f"the carry of {loop}", casting, checked, _ADVICE, get)

    def __call__(self, packed: PyTree, *args: PyTree) -> tuple[PyTree, ...]:
        """Returns the step's output, with the carry and `y` packed."""
        given = Untouched(**dict(zip(self._names, (packed, *args), strict=True)))
        with inside_loop():
            new, y, *rest = self._call_step(snapshot(unpack(packed)), *map(unpack, args))
            given.check()
            # If `lax` could run this loop by itself, `y` must come out as it would there.
            has_statics = any(map(static_leaves, (packed, *args)))
            y = pack(y, settings=setting_positions(y) if has_statics else ())
            refuse_escaping_tracers(y, "y", given)
            new = self._restore_types(packed, args, new)
        if type(new) is Unsettled and jit_is_disabled():
            raise TypeError("the carry has to start wider")  # A Python loop would not stop.
        return new if type(new) is Unsettled else repack(new, packed), y, *rest

    def _call_step(self, *args: PyTree) -> tuple[PyTree, ...]:
        with History.inside_body():
            return self._step(*args)

    def _restore_types(self, packed: PyTree, args: tuple[PyTree, ...], new: PyTree) -> PyTree:
        carry, began_weak = unpack(packed), weak_positions(packed)
        comparison = compare(carry, new, "carry")
        if not comparison.changes and not comparison.mismatches:
            return new
        leaves = jax.tree.leaves(carry)
        if comparison.mismatches and any(map(_is_ref, leaves + comparison.leaves)):
            return new  # `lax` explains a misused ref better than we can.
        replay = functools.partial(self._replay, packed, args)
        if self._on_drift == "widen":
            wider = {} if comparison.mismatches else _lossless_targets(comparison, replay)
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
        static = static_leaves(packed)
        types = {i: type_of(x) for i, x in enumerate(leaves) if i not in static and aval_of(x)}
        return Unsettled(tuple((types | wider).items()))

    def _replay(self, packed: PyTree, args: tuple[PyTree, ...]) -> Replay:
        """Describes this call so that it can be traced again, to find the line that drifts.

        The arguments are packed again, because tracing would turn Python numbers into arrays.
        """
        given = (packed, *args)

        def step(*trees: PyTree) -> PyTree:
            return self._call_step(*map(unpack, map(repack, trees, given)))[0]

        return Replay(step, tuple(map(unpack, given)), self._names)


def _is_ref(leaf: Leaf) -> bool:
    return aval_of(leaf) is None and is_traceable(leaf)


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


def _lossless_targets(comparison: Comparison, replay: GetReplay) -> dict[int, LeafType]:
    """Returns new types for the leaves that `on_drift="widen"` has to start wider."""

    def literals() -> dict[KeyPath, np.ndarray]:
        traced = replay().retrace()
        return traced.literals() if traced else {}

    wider = wider_dtypes(comparison, literals)
    for position, before, after in comparison.changes:
        target = join_varying(wider.get(position, before), after)
        if refusal(dataclasses.replace(target, dtype=after.dtype), after) is Refusal.SHAPE:
            target = join_shapes(target, after)
        if target != before:
            wider[position] = target
    return wider
