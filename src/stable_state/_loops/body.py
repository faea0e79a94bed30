"""The body that a loop gives to `lax`: the user's function, and then the repair of its carry."""

import dataclasses
import functools

import jax
import numpy as np
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from .._core.compat import jit_is_disabled
from .._core.messages.errors import DriftWarning, Replay, drift_message, warn
from .._core.pytrees.diff import Comparison, compare
from .._core.pytrees.rules import (
    Refusal,
    join_shapes,
    join_varying,
    only_strengthened,
    promote_types,
    refusal,
)
from .._core.pytrees.types import Kind, Leaf, LeafType, aval_of, is_half, is_ref, type_of
from .._core.tracing.modes import letting_carry_vary
from .._core.user_steps.calling import Step, snapshot
from .._core.user_steps.packing import (
    layer_numbers,
    pack,
    repack,
    static_leaves,
    unpack,
    weak_positions,
    weak_scalar_positions,
)
from .._core.user_steps.statics import Untouched, refuse_escaping_tracers
from .guard import CarryGuard, GetReplay
from .policy import Policy, refuse_complex
from .restarts import Unsettled
from .widening import wider_dtypes
from .wrappers import GetFunction, named_after


class Body:
    """Calls the user's function on a packed carry, and restores the carry's types."""

    def __init__(
        self, step: Step, get: GetFunction, loop: str, names: tuple[str, ...], policy: Policy
    ) -> None:
        """`step(carry, *args)` returns `(carry, y, ...)`. `get` returns the user's own function."""
        self._step = step
        self._get = get
        self._names = ("carry", *names)
        self._policy = policy
        mode = "safe" if policy.on_drift == "widen" else policy.on_drift
        self._guard = CarryGuard(f"the carry of {loop}", mode, policy.check_values)

    def __call__(self, packed: PyTree, *args: PyTree) -> tuple[PyTree, ...]:
        """Returns the step's output, with the carry and `y` packed."""
        given = Untouched(**dict(zip(self._names, (packed, *args), strict=True)))
        with letting_carry_vary():
            new, y, *rest = self._step(snapshot(unpack(packed)), *[unpack(x) for x in args])
            given.check()
            # If `lax` could run this loop by itself, `y` must come out as it would there.
            has_statics = any(static_leaves(tree) for tree in (packed, *args))
            y = pack(y, kept_static=layer_numbers(y) if has_statics else ())
            refuse_escaping_tracers(y, "y", given)
            new = self._restore_types(packed, args, new)
        if type(new) is Unsettled and jit_is_disabled():
            raise TypeError("the carry has to start wider")  # A Python loop would not stop.
        return new if type(new) is Unsettled else repack(new, packed), y, *rest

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
        if self._policy.keeps_real:
            refuse_complex(comparison, self._guard.subject, replay)
        is_strict = self._policy.on_drift == "raise"
        if self._policy.widens:
            wider = _lossless_targets(comparison, replay, weak_scalar_positions(packed))
        elif jit_is_disabled():  # `lax` runs a Python loop, which promotes nothing.
            wider = _promoted_targets(comparison, began_weak)
            if not any(is_half(wider[i].dtype) for i in wider.keys() & began_weak):  # no total
                if not is_strict:
                    comparison = comparison.retarget(lambda c: join_varying(c.before, c.after))
                return self._guard.cast_back_or_promote(comparison, replay, began_weak)
        elif _lax_will_promote(comparison, leaves, began_weak):
            return new
        else:
            wider = {} if is_strict else _promoted_targets(comparison, began_weak)
        if not wider:
            return self._guard.cast_back(comparison, replay)
        if self._policy.on_drift == "warn":
            self._warn_of_widening(comparison, wider, replay)
        return Unsettled(tuple((_types_in(packed) | wider).items()))

    def _warn_of_widening(
        self, comparison: Comparison, wider: dict[int, LeafType], replay: GetReplay
    ) -> None:
        """Warns of all but the promotion of a Python scalar, which `lax` does too."""
        changes = [
            change
            for change in comparison.changes
            if change.position in wider
            if not change.before.weak_type or change.before.shape != change.after.shape
        ]
        if drifts := comparison.drifts(changes):
            hint = ", and is started wider"
            warn(DriftWarning(drift_message(self._guard.subject, drifts, replay(), hint), drifts))

    def _replay(self, packed: PyTree, args: tuple[PyTree, ...]) -> Replay:
        """Describes this call so that it can be traced again, to find the line that drifts.

        The arguments are packed again, because tracing would turn Python numbers into arrays.
        """
        given = (packed, *args)

        def step(*trees: PyTree) -> PyTree:
            pairs = zip(trees, given, strict=True)
            return self._step(*[_with_statics_of(like, tree) for tree, like in pairs])[0]

        arguments = tuple(unpack(tree) for tree in given)
        return Replay(named_after(self._get(), step), arguments, self._names)


def _with_statics_of(packed: PyTree, tree: PyTree) -> PyTree:
    has_same_form = jax.tree.structure(tree) == jax.tree.structure(unpack(packed))
    return unpack(repack(tree, packed)) if has_same_form else tree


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
