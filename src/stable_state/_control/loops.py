"""Drop-in `scan`, `while_loop` and `fori_loop`."""

import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

import jax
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
from .settle import holding, widened, wider_dtypes

Carry = TypeVar("Carry")
Y = TypeVar("Y")
LoopOnDrift = Literal["cast", "warn", "widen", "raise"]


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


def _policy(on_drift: LoopOnDrift, check_values: bool) -> "Policy":
    check_choice("on_drift", on_drift, "cast", "raise", "warn", "widen")
    check_flag("check_values", check_values)
    return Policy(on_drift, bool(check_values))


def _scan_body(get: GetFunction, policy: "Policy") -> Function:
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


def _while_body(get: GetFunction, policy: "Policy") -> Function:
    body = Body(lambda carry: (get()(carry), None), get, "while_loop", (), policy)
    return lambda carry: body(carry)[0]


def _while_cond(get: GetFunction) -> Function:
    return lambda carry: get()(unpack(carry))


def _fori_body(get: GetFunction, policy: "Policy") -> Function:
    body = Body(lambda carry, i: (get()(i, carry), None), get, "fori_loop", ("i",), policy)
    return lambda i, carry: body(carry, i)[0]


T = TypeVar("T")

_ADVICE = 'To lose nothing, pass on_drift="widen", or start from stable_state.settle(...).'

_requests: contextvars.ContextVar[list["_Unsettled"]] = contextvars.ContextVar("requests")


class Policy(NamedTuple):
    on_drift: LoopOnDrift
    check_values: bool


@dataclasses.dataclass(frozen=True)
class _Unsettled:
    """Returned in place of the carry, so that `lax` refuses the loop.

    An exception would be simpler, but JAX caches no trace that raised, and never frees the
    arrays that it closed over. This node reports to `run` whenever it is built, which `lax`
    does again from a cached trace, to describe the mismatch.
    """

    targets: tuple[tuple[int, LeafType], ...]  # the types the initial carry needs, by position

    def __post_init__(self) -> None:
        _requests.get([]).append(self)


jax.tree_util.register_dataclass(_Unsettled, data_fields=[], meta_fields=["targets"])


def run(loop: Callable[[PyTree], T], init: PyTree, policy: Policy) -> T:
    """Calls `loop` on the packed initial carry, widened until the body accepts it."""
    packed, settings = pack(init, as_carry=True), frozenset()
    refuse_untyped_arrays(packed, "carry")
    while True:
        requests: list[_Unsettled] = []
        token = _requests.set(requests)
        try:
            return loop(packed)
        except DriftError:
            raise
        except Exception as error:
            if not (requests and isinstance(error, TypeError)):
                # `lax` gets the settings first, so that a loop that it accepts gives its result.
                # A layer can object in any way; any other error is raised again by the retry.
                if settings or not (settings := setting_positions(init)):
                    raise
                packed = pack(init, as_carry=True, settings=settings)
                continue
        finally:
            _requests.reset(token)
        targets, lossless = dict(requests[-1].targets), policy.on_drift == "widen"
        if lossless:
            leaves = jax.tree.leaves(init)
            targets = {i: holding(target, leaves[i]) for i, target in targets.items()}
        # From the original values, so that 0.1 does not reach float32 by way of bf16.
        checked = lossless or policy.check_values
        packed = repack(widened(init, targets, checked=checked), packed)


class Body:
    """Advances a packed carry by `step(carry, *args) -> (carry, y, ...)`."""

    def __init__(
        self, step: Step, get: GetFunction, loop: str, names: tuple[str, ...], policy: Policy
    ) -> None:
        """`step` calls the user's function, which `get` returns."""
        self._step = step
        self._names = ("carry", *names)
        self._on_drift = policy.on_drift
        # After widening, a cast is left only where no dtype holds both, and so is checked.
        casting, checked = (
            ("cast", True) if policy.on_drift == "widen" else (policy.on_drift, policy.check_values)
        )
        self._guard = CarryGuard(f"the carry of {loop}", casting, checked, _ADVICE, get)

    def __call__(self, packed: PyTree, *args: PyTree) -> tuple[PyTree, ...]:
        """The step's output, with the carry and `y` packed."""
        given = Untouched(**dict(zip(self._names, (packed, *args), strict=True)))
        with inside_loop():
            new, y, *rest = self._step(snapshot(unpack(packed)), *map(unpack, args))
            given.check()
            riding = any(map(static_leaves, (packed, *args)))  # then `lax` has no result to match
            y = pack(y, settings=setting_positions(y) if riding else ())
            refuse_escaping_tracers(y, "y", given)
            new = self._hold(packed, args, new)
        if type(new) is _Unsettled and jit_is_disabled():
            raise TypeError("the carry has to start wider")  # a Python loop would go on
        return new if type(new) is _Unsettled else repack(new, packed), y, *rest

    def _hold(self, packed: PyTree, args: tuple[PyTree, ...], new: PyTree) -> PyTree:
        carry, free = unpack(packed), weak_positions(packed)
        comparison = compare(carry, new, "carry")
        if not comparison.changes and not comparison.mismatches:
            return new
        leaves = jax.tree.leaves(carry)
        if comparison.mismatches and any(map(_is_ref, leaves + comparison.leaves)):
            return new  # `lax` has the better words for a misused ref
        replay = functools.partial(self._replay, packed, args)
        if self._on_drift == "widen":
            wider = _lossless_targets(comparison, replay)
        elif jit_is_disabled():  # a Python loop, in which nothing promotes the carry
            if self._on_drift != "raise":
                comparison = comparison.retarget(lambda c: join_varying(c.before, c.after))
            return self._guard.hold_loosely(comparison, replay, free)
        elif _lax_will_promote(comparison, leaves, free):
            return new
        else:
            wider = {} if self._on_drift == "raise" else _promoted_targets(comparison, free)
        if not wider:
            return self._guard.hold(comparison, replay)
        if self._on_drift == "warn":
            drifts = comparison.drifts([c for c in comparison.changes if c.position in wider])
            hint = ", and is started wider"
            warn(DriftWarning(drift_message(self._guard.subject, drifts, replay(), hint), drifts))
        static = static_leaves(packed)
        types = {i: type_of(x) for i, x in enumerate(leaves) if i not in static and aval_of(x)}
        return _Unsettled(tuple((types | wider).items()))

    def _replay(self, packed: PyTree, args: tuple[PyTree, ...]) -> Replay:
        """Settings are put back as they were, since a trace would make arrays of them."""
        given = (packed, *args)

        def step(*trees: PyTree) -> PyTree:
            return self._step(*map(unpack, map(repack, trees, given)))[0]

        return Replay(step, tuple(map(unpack, given)), self._names)


def _is_ref(leaf: Leaf) -> bool:
    return aval_of(leaf) is None and is_traceable(leaf)


def _lax_will_promote(comparison: Comparison, leaves: list[Leaf], free: frozenset[int]) -> bool:
    """Whether this is `lax`'s first pass, and it is going to make a second."""
    promoted = [
        c
        for c in comparison.changes
        if c.before.weak_type and not only_strengthened(c.before, c.after)
    ]
    return (
        bool(promoted)
        and all(c.after.kind != Kind.OPAQUE for c in promoted)
        and all(type_of(leaves[position]).weak_type for position in free)
    )


def _promoted_targets(comparison: Comparison, free: frozenset[int]) -> dict[int, LeafType]:
    """The leaves that should have started varying or, if they began weak, promoted."""
    wider = {}
    for position, before, after in comparison.changes:
        target = join_varying(before, after)
        if position in free and before.dtype != after.dtype:
            target = promote_types(target, after)
        if dataclasses.replace(target, weak_type=before.weak_type) != before:
            wider[position] = target
    return wider


def _lossless_targets(comparison: Comparison, replay: GetReplay) -> dict[int, LeafType]:
    """The leaves that should have started wider, for `on_drift="widen"`."""
    wider = wider_dtypes(comparison, lambda: t.literals() if (t := replay().retrace()) else {})
    for position, before, after in comparison.changes:
        target = join_varying(wider.get(position, before), after)
        if refusal(dataclasses.replace(target, dtype=after.dtype), after) is Refusal.SHAPE:
            target = join_shapes(target, after)
        if target != before:
            wider[position] = target
    return wider
