"""The initial carry that a step returns unchanged in type."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jaxtyping import PyTree

from .._cast.convert import guard_values, widen
from .._core.diff import Drift, Keys, compare
from .._core.rules import join, only_strengthened, python_zero
from .._core.tracing import trace
from .._core.types import Kind, LeafType, aval_of, is_none, type_of
from .._report.errors import DriftError, Suspect, check_callable, drift_error
from .._step.calling import Step, argument_names, carry_only, widening_caller

# More changes than this to one leaf, or to one slot's depth, is growth without end.
_MOST_WIDENINGS = 12


def settle(step: Step, carry: PyTree, *args: Any, has_aux: bool = False) -> PyTree:
    """Widens `carry` as little as it can, until `step` needs no cast.

    Dtypes, weak types, shapes and varying axes are widened, and `None` slots that the step
    fills become zeros. The step is only traced. Nothing is narrowed, so a leaf that the
    step narrows, or that grows without end, raises `DriftError`.

    >>> step = lambda c: {"n": c["n"] + jnp.float32(0.5), "last": c["n"]}
    >>> ss.settle(step, {"n": jnp.int32(1), "last": None})
    {'last': Array(0., dtype=float32), 'n': Array(1., dtype=float32)}
    """
    check_callable("step", step)
    with widening_caller():
        template = _fixed_point(
            carry_only(step, has_aux), carry, args, argument_names(step, len(args))
        )
    abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(carry))

    def realise(keys: Keys, value: Any, target: Any) -> Any:
        if value is None:
            return target if abstract else jax.tree.map(_zeros, target)
        if value is target:
            return value
        widened = widen(value, type_of(target))
        if isinstance(widened, Tracer | jax.ShapeDtypeStruct):
            return widened
        # JAX calls float16 wider than int32, though it ends at 65504.
        return guard_values(value, widened, "carry" + jax.tree_util.keystr(keys))

    return jax.tree.map_with_path(realise, carry, template, is_leaf=is_none)


def _fixed_point(step: Step, carry: PyTree, args: Any, names: tuple[str, ...]) -> PyTree:
    """`carry`, with a `ShapeDtypeStruct` for each leaf that has to change."""
    widenings: collections.Counter[Any] = collections.Counter()
    slots = [keys for keys, x in jax.tree.leaves_with_path(carry, is_leaf=is_none) if x is None]
    while True:
        new = trace(step, carry, *args).result
        comparison = compare(carry, new, "carry")
        drifts, suspect = comparison.drifts(), Suspect(step, (carry, *args), names)
        if comparison.mismatches:
            broken = [d for d in drifts if {"structure", "static"}.intersection(d.changes)]
            if any(drift.before != "None" for drift in broken):
                raise _never_settles(drifts, suspect)
            grown = {next(s for s in slots if d.keys[: len(s)] == s) for d in broken}
            carry = jax.tree.map(lambda a, b: b if a is None else a, carry, new, is_leaf=is_none)
        else:
            leaves, grown = jax.tree.leaves(carry), set()
            for (position, before, after), drift in zip(comparison.changes, drifts, strict=True):
                if (target := join(before, after)) != before:
                    leaves[position] = target.struct()
                    grown.add(drift.keys)
            if not grown:
                # A leaf that is merely reset to a Python scalar is accepted by every loop.
                if left := [d for d in drifts if not only_strengthened(d.after, d.before)]:
                    raise _never_settles(left, suspect)
                return carry
            carry = comparison.treedef.unflatten(leaves)
        widenings.update(grown)
        if max(widenings.values()) > _MOST_WIDENINGS:
            raise _never_settles(drifts, suspect)


def _never_settles(drifts: list[Drift], suspect: Suspect) -> DriftError:
    return drift_error("the carry never settles: after every widening it still", drifts, suspect)


def _zeros(struct: Any) -> Any:
    if aval_of(struct) is None:
        return struct
    target: LeafType = type_of(struct)
    if target.kind == Kind.OPAQUE:
        return widen(jnp.zeros(target.shape, target.dtype), target)
    return widen(jnp.asarray(python_zero(target.kind)), target)
