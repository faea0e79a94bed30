"""Running a step on its own output, to see whether it compiles twice."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
from jaxtyping import PyTree

from .._core.casting.placement import copy_of, placements
from .._core.messages.errors import with_causes
from .._core.messages.formatting import MOST_LISTED, Record, listing, spell_change
from .._core.pytrees.diff import Drift, compare
from .._core.pytrees.types import Leaf, is_concrete, is_python_scalar, is_ref
from .._core.user_steps.calling import StepCall
from .._core.user_steps.nnx_objects import map_arrays
from .._core.user_steps.packing import layer_numbers, pack, unpack
from .compilations import (
    Signature,
    changed_numbers,
    changes,
    listening,
    static_numbers,
    trace_with_numbers,
    type_or_number,
)
from .cures import Form, cures_for_a_recompile, spell_cures
from .explain import hint_on_form

# A function from the carry and the other arguments to the next carry, and the first of each.
Run = tuple[Callable[[PyTree, PyTree], PyTree], PyTree, PyTree]


class _Recompile(NamedTuple):
    """A step that compiled again.

    Attributes:
        step: Its number, counted from 1.
        drifts: What the previous step changed.
        old: What the previous step was given.
        new: What it returned.
    """

    step: int
    drifts: list[Drift]
    old: Signature
    new: Signature


def describe_recompile(call: StepCall, carry: PyTree, steps: int) -> str:
    """Runs the step on its own output. Returns a report if it compiles again, or else nothing."""
    start = Signature.of(carry)
    found = _first_recompile(call, carry, steps)
    if not (found and found.drifts):
        found = _static_counter(call, start) or found
    if found is None:
        return ""
    outcome = "would need another program" if _is_compiled(call.step) else "compiled again"
    headline = f"step {found.step} {outcome}"
    if not found.drifts:
        return (
            f"{headline}, though the carry kept its types and placement: look for a new "
            "function or static value that is made on each call"
        )
    causes = dict.fromkeys(spell_change(c) for drift in found.drifts for c in drift.changes)
    headline += f", because step {found.step - 1} changed the carry's {' and '.join(causes)}"
    replay = call.on(found.old.types)
    records = [Record(drift) for drift in found.drifts[:MOST_LISTED]]
    records = with_causes(records, replay, replay.retrace())
    others = placements((call.args, dict(call.kwargs))).values()
    places = found.old.places, found.new.places, others
    cures = cures_for_a_recompile(replay, Form(call.options), found.drifts, *places)
    report = listing(headline, records, len(found.drifts))
    return "\n\n".join([report, *hint_on_form(records), *spell_cures(cures)])


def _first_recompile(call: StepCall, carry: PyTree, steps: int) -> _Recompile | None:
    # A step that is already jitted runs as it is, with its own shardings and donation.
    ahead_of_time = _is_compiled(call.step)
    is_jitted = ahead_of_time or hasattr(call.step, "lower")
    advance, carry, others = _as_it_is(call, carry) if is_jitted else _under_jit(call, carry)
    carry = map_arrays(_copy, carry)
    old = new = Signature.of(carry)
    for number in range(1, steps + 1):
        # A step that was compiled ahead of time would raise on other types, and not recompile.
        drifts = changes(old, new, call.root, compiled=False) if ahead_of_time else []
        if drifts:
            return _Recompile(number, drifts, old, new)
        run = functools.partial(advance, carry, map_arrays(_copy, others))
        compilations = []
        with jax.disable_jit(False):
            carry = listening(functools.partial(compilations.append, 1), run)
        if number == 1 and jax.tree.structure(new.types) != jax.tree.structure(carry):
            return _Recompile(2, compare(new.types, carry, call.root).drifts(), new, new)
        if number > 1 and (compilations or is_jitted):
            # An earlier call may have left the second program in a jitted step's cache.
            drifts = changes(old, new, call.root, compiled=bool(compilations))
            if compilations or drifts:
                return _Recompile(number, drifts, old, new)
        old, new = new, Signature.of(carry)
    return None


def _static_counter(call: StepCall, start: Signature) -> _Recompile | None:
    """Finds a Python number that changes, and is static in a `jit` that the step is or calls.

    A `jit` of ours around the step would hide that, and so would a cache that has both programs.
    """
    if not any(is_python_scalar(leaf) for leaf in jax.tree.leaves(start.types)):
        return None
    others = jax.tree.map(type_or_number, (call.args, dict(call.kwargs)))
    results = []

    def advance(types: PyTree) -> None:
        carry, (args, kwargs) = types
        new = dataclasses.replace(call, args=args, kwargs=kwargs).in_a_trace(carry)
        results.append((jax.tree.map(type_or_number, new), others))

    old = start.types, others
    trace_with_numbers(advance, old)
    if not results:
        return None
    static = static_numbers(advance, old, results[0], changed_numbers(old, results[0], call.root))
    drifts = [dataclasses.replace(drift, keys=drift.keys[1:]) for drift in static or ()]
    return _Recompile(2, drifts, start, start) if drifts else None


def _is_compiled(step: object) -> bool:
    """Whether `step` was compiled ahead of time, by JAX or by Equinox."""
    return isinstance(getattr(step, "compiled", step), jax.stages.Compiled)


def _as_it_is(call: StepCall, carry: PyTree) -> Run:
    def advance(carry: PyTree, others: PyTree) -> PyTree:
        return dataclasses.replace(call, args=others[0], kwargs=others[1])(carry)[0]

    return advance, carry, (call.args, dict(call.kwargs))


def _under_jit(call: StepCall, carry: PyTree) -> Run:
    """Puts a new `jit` around the step, which accepts any leaves."""
    step, (start, *args), _ = call.on(carry)

    def packed(tree: PyTree) -> PyTree:
        return pack(tree, kept_static=layer_numbers(tree))

    @jax.jit
    def jitted(carry: PyTree, args: PyTree) -> PyTree:
        new = step(unpack(carry), *unpack(args))
        return packed(jax.tree.map(lambda x: ... if is_ref(x) else x, new))  # `jit` returns no ref.

    def advance(carry: PyTree, args: PyTree) -> PyTree:
        refs = filter(is_ref, jax.tree.leaves(carry))
        new = unpack(jitted(packed(carry), packed(args)))
        return jax.tree.map(lambda x: next(refs, x) if x is ... else x, new)

    return advance, start, args


def _copy(leaf: Leaf) -> Leaf:
    if is_ref(leaf):
        return jax.new_ref(leaf[...])
    return copy_of(leaf) if is_concrete(leaf) else leaf
