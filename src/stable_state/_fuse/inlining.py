"""Turning a jaxpr into one list of equations, in which a gradient's path can be followed.

Calls are inlined. A `cond` that takes a gradient computes all its branches and selects one, as in
`apply_if_finite`. A short loop over a gradient is unrolled, as in Muon.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jaxtyping import Array

from .. import _compat
from .._formats.small_arrays import map_p
from .._low_precision.scheduling import read_p
from .._messages.sites import Owner, owner

# These only arrange work for a CPU, and would tie together leaves that belong in different loops.
_OUR_PRIMITIVES = {read_p, map_p}
_MOST_UNROLLED_STEPS = 32
# A branch with one of these must run only if it is taken: it may never end, raise, or be very slow.
_NEVER_SPECULATED = {
    "while",
    "pure_callback",
    "cholesky",
    "eig",
    "eigh",
    "lu",
    "qr",
    "schur",
    "svd",
}


class _Value(NamedTuple):
    array: Any
    uses_gradient: bool = False


def inlined(jaxpr: Jaxpr, constants: Sequence[Array], arrays: Sequence[Array]) -> ClosedJaxpr:
    """Returns the flat jaxpr. Its inputs are the constants of `jaxpr`, followed by its inputs."""

    def flat(*inputs: Array) -> list[Array]:
        values = _evaluate(jaxpr, [_Value(x) for x in inputs], traceback=None)
        return [value.array for value in values]

    return jax.make_jaxpr(flat)(*constants, *arrays)


def _evaluate(jaxpr: Jaxpr, inputs: Sequence[_Value], traceback: Any) -> list[_Value]:
    """If `traceback` is given, it is the source of every equation."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atom: Any) -> _Value:
        return _Value(atom.val) if isinstance(atom, Literal) else values[atom]

    for eqn in jaxpr.eqns:
        source = traceback or eqn.source_info.traceback
        with _compat.as_equation(eqn, source):
            results = _apply(eqn, [read(atom) for atom in eqn.invars], source)
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _call(body: Any, operands: Sequence[_Value], traceback: Any) -> list[_Value]:
    jaxpr = getattr(body, "jaxpr", body)
    constants = [_Value(x) for x in getattr(body, "consts", ())]
    # A warning should point at the line that calls `jnp.sort`, and not into JAX.
    file = str(jaxpr.debug_info.func_src_info).partition(" at ")[2].rpartition(":")[0]
    is_ours_or_jaxs = owner(file) is Owner.MACHINERY
    return _evaluate(jaxpr, [*constants, *operands], traceback if is_ours_or_jaxs else None)


def _apply(eqn: JaxprEqn, operands: list[_Value], traceback: Any) -> list[_Value]:
    name = eqn.primitive.name
    arrays = [value.array for value in operands]
    takes_gradient = any(value.uses_gradient and jnp.ndim(value.array) for value in operands)

    if (body := _body_to_inline(eqn)) is not None:
        return _call(body, operands, traceback)
    if name == "cond" and takes_gradient and _may_run_untaken(eqn):
        return _selected(eqn, operands, traceback)
    if name == "scan" and takes_gradient and _is_short_loop(eqn, operands):
        return _unrolled(eqn, operands, traceback)
    if name == "optimization_barrier" and takes_gradient:  # Each operand has its own layer axis.
        return [x._replace(array=lax.optimization_barrier(x.array)) for x in operands]
    if eqn.primitive in _OUR_PRIMITIVES:
        plain = functools.partial(eqn.primitive.impl, **eqn.params)
        return _call(jax.make_jaxpr(plain)(*arrays), operands, traceback)

    results = _compat.bind(eqn, arrays)
    loop = _compat.loop_of(eqn)
    if loop and name == "scan" and _compat.is_transposed(source_info_util.current_name_stack()):
        return [_Value(x, position >= loop.carried) for position, x in enumerate(results)]
    return [_Value(x, any(value.uses_gradient for value in operands)) for x in results]


def _body_to_inline(eqn: JaxprEqn) -> Any:
    name = eqn.primitive.name
    # A checkpoint around the whole model holds the backward loop.
    holds_loop = name in _compat.CHECKPOINTS and any(
        e.primitive.name == "scan" for e in within(eqn)
    )
    body = _compat.callee_of(eqn) if name in _compat.CALLS or holds_loop else None
    if body is None:
        return None
    # On an explicit mesh, the shardings that a `jit` is given can change the types.
    pairs = zip([*eqn.invars, *eqn.outvars], [*body.invars, *body.outvars], strict=True)
    if any(
        _compat.placement_in_type(a.aval) != _compat.placement_in_type(b.aval) for a, b in pairs
    ):
        return None
    return _compat.closed_callee_of(eqn)


def within(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """Yields the equations inside `eqn`, at any depth."""
    for value in eqn.params.values():
        for part in value if isinstance(value, tuple) else (value,):
            for inner in getattr(part, "eqns", ()):
                yield inner
                yield from within(inner)


def _may_run_untaken(eqn: JaxprEqn) -> bool:
    names = {inner.primitive.name for inner in within(eqn)}
    for_one_platform = eqn.params.get("branches_platforms") is not None
    return not (_compat.has_side_effects(eqn) or for_one_platform or names & _NEVER_SPECULATED)


def _selected(eqn: JaxprEqn, operands: list[_Value], traceback: Any) -> list[_Value]:
    index, *arguments = operands
    branches = [_call(branch, arguments, traceback) for branch in eqn.params["branches"]]
    results = []
    for cases in zip(*branches, strict=True):
        first = cases[0].array
        if all(case.array is first for case in cases):
            results.append(cases[0])
            continue
        chosen = lax.select_n(index.array, *[case.array for case in cases])
        results.append(_Value(chosen, any(case.uses_gradient for case in cases)))
    return results


def _is_short_loop(eqn: JaxprEqn, operands: list[_Value]) -> bool:
    """Whether this `scan` repeats a few steps on a whole gradient, and is no loop over layers."""
    loop = _compat.loop_of(eqn)
    assert loop is not None
    _, _, rows = loop.split(operands)
    has_large_rows = any(x.uses_gradient or jnp.ndim(x.array) > 2 for x in rows)
    is_backward = _compat.is_transposed(source_info_util.current_name_stack())
    stacks_results = len(eqn.outvars) > loop.carried
    is_short = eqn.params["length"] <= _MOST_UNROLLED_STEPS
    return is_short and not (has_large_rows or is_backward or stacks_results)


def _unrolled(eqn: JaxprEqn, operands: list[_Value], traceback: Any) -> list[_Value]:
    loop = _compat.loop_of(eqn)
    assert loop is not None
    constants, carry, rows = loop.split(operands)
    steps = range(eqn.params["length"])
    for step in reversed(steps) if eqn.params["reverse"] else steps:
        row = [_Value(lax.index_in_dim(x.array, step, keepdims=False)) for x in rows]
        carry = _call(eqn.params["jaxpr"], [*constants, *carry, *row], traceback)
    return carry
