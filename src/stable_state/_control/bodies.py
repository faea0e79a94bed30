"""The body that `lax` is handed in place of the user's, and the search for its carry's types.

`lax` traces a body, promotes the weak leaves of the carry, and traces once more. The body
stays out of the way on the first pass. If the initial carry needs more than that (a chain of
weak leaves, or a leaf that turns per-device), it says so, and `run` starts again.
"""

import contextvars
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jaxtyping import PyTree

from .._cast.convert import widen
from .._cast.enforce import OnDrift
from .._compat import jit_is_disabled
from .._core.diff import Comparison, compare
from .._core.rules import join_dtypes, join_varying, only_strengthened
from .._core.types import Kind, LeafType, aval_of, type_of
from .._report.errors import Suspect
from .._step.calling import CarryGuard, Step, copy_containers, widening_caller
from .._step.packing import pack, repack, unpack, weak_positions

T = TypeVar("T")


_requests: contextvars.ContextVar[list["_Unsettled"]] = contextvars.ContextVar("requests")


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


def run(loop: Callable[[PyTree], T], init: PyTree) -> T:
    """Calls `loop` on the packed initial carry, widened until the body accepts it."""
    packed = pack(init, note_weak=True)
    while True:
        requests: list[_Unsettled] = []
        token = _requests.set(requests)
        try:
            return loop(packed)
        except TypeError:
            if not requests:
                raise
        finally:
            _requests.reset(token)
        targets = dict(requests[-1].targets)
        # From the original values, so that 0.1 does not reach float32 by way of bf16.
        leaves, treedef = jax.tree.flatten(init)
        leaves = [widen(x, targets[i]) if i in targets else x for i, x in enumerate(leaves)]
        packed = repack(treedef.unflatten(leaves), packed)


class Body:
    """Advances a packed carry by `step(carry, *args) -> (carry, aux)`."""

    def __init__(self, step: Step, loop: str, names: tuple[str, ...], on_drift: OnDrift) -> None:
        self._step = step
        self._names = ("carry", *names)
        self._guard = CarryGuard(f"the carry of {loop}", on_drift)

    def __call__(self, packed: PyTree, *args: PyTree) -> tuple[PyTree, Any]:
        with widening_caller():
            new, aux = self._step(copy_containers(unpack(packed)), *map(unpack, args))
            new = self._hold(packed, args, new)
        return new if type(new) is _Unsettled else repack(new, packed), aux

    def _hold(self, packed: PyTree, args: Any, new: PyTree) -> PyTree:
        carry, free = unpack(packed), weak_positions(packed)
        comparison = compare(carry, new, "carry")
        if not comparison.changes and not comparison.mismatches:
            return new
        suspect = Suspect(lambda *a: self._step(*a)[0], (carry, *map(unpack, args)), self._names)
        if jit_is_disabled():  # a Python loop, in which nothing promotes the carry
            if self._guard.on_drift == "cast":
                comparison = comparison.retarget(lambda c: join_varying(c.before, c.after))
            return self._guard.hold_loosely(comparison, suspect, free)
        leaves = jax.tree.leaves(carry)
        if _lax_will_promote(comparison, leaves, free):
            return new
        if self._guard.on_drift == "cast" and (targets := _targets(comparison, leaves, free)):
            return _Unsettled(tuple(targets.items()))
        return self._guard.hold(comparison, suspect)


def _lax_will_promote(comparison: Comparison, leaves: list[Any], free: frozenset[int]) -> bool:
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


def _targets(
    comparison: Comparison, leaves: list[Any], free: frozenset[int]
) -> dict[int, LeafType]:
    """The types that the initial carry should have had; empty if it had them."""
    wider = {}
    for position, before, after in comparison.changes:
        target = join_varying(before, after)
        if position in free and before.dtype != after.dtype:
            target = join_dtypes(target, after)
        if dataclasses.replace(target, weak_type=before.weak_type) != before:
            wider[position] = target
    if not wider:
        return {}
    types = {i: type_of(x) for i, x in enumerate(leaves) if aval_of(x) is not None}
    return {i: t for i, t in types.items() if i in free or t.varying} | wider
