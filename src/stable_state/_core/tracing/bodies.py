"""Programs that compute what a call, a branch or a loop does, and can take its place."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn
from jaxtyping import Array

from .. import compat
from .program import Program, body_of, size, traced_like, within

_MOST_UNROLLED_STEPS = 32
# A branch with one of these must run only if it is taken: it may never end, raise, or be very slow.
_NEVER_SPECULATED = {
    "while",
    "pure_callback",
    "ffi_call",
    "cholesky",
    "eig",
    "eigh",
    "lu",
    "qr",
    "schur",
    "svd",
}


def traced_body(function: Callable[..., list[Array]], eqn: JaxprEqn) -> Program:
    """Returns a function of the equation's operands as a program."""
    with eqn.ctx.manager:
        return traced_like(function, eqn.invars)


def call_body(eqn: JaxprEqn) -> Program | None:
    """Returns the body of a call, with the shardings of a `jit` as constraints."""
    closed = compat.closed_callee_of(eqn)
    shardings = compat.shardings_of_call(eqn)
    if closed is None or shardings is None:
        return None
    body = body_of(closed)
    # On an explicit mesh, the shardings that a `jit` is given can change the types.
    pairs = zip([*eqn.invars, *eqn.outvars], [*body.inputs, *body.outputs], strict=True)
    placed = compat.placement_in_type
    if any(placed(outer.aval) != placed(inner.aval) for outer, inner in pairs):
        return None
    if not any(shardings[0] + shardings[1]):
        return body

    def constrained(arrays: Any, to: list[Any]) -> list[Array]:
        pairs = zip(arrays, to, strict=True)
        return [x if s is None else lax.with_sharding_constraint(x, s) for x, s in pairs]

    return traced_body(
        lambda *xs: constrained(body(*constrained(xs, shardings[0])), shardings[1]), eqn
    )


def may_run_untaken(eqn: JaxprEqn) -> bool:
    """Whether running all the branches of a `cond` is harmless, and about as quick as an update."""
    if compat.has_side_effects(eqn) or eqn.params.get("branches_platforms") is not None:
        return False
    return not any(
        inner.primitive.name in _NEVER_SPECULATED
        or compat.is_backward(inner)
        or (inner.primitive.name == "scan" and not is_short_loop(inner))
        for inner in within(eqn)
    )


def selected(eqn: JaxprEqn, index: Array, *operands: Array) -> list[Array]:
    """Runs all the branches of a `cond`, and selects the results of one."""
    branches = [body_of(branch)(*operands) for branch in eqn.params["branches"]]
    results = [
        cases[0] if all(x is cases[0] for x in cases) else lax.select_n(index, *cases)
        for cases in zip(*branches, strict=True)
    ]
    pairs = zip(results, eqn.outvars, strict=True)
    return [_as_weak_as(x, getattr(var.aval, "weak_type", False)) for x, var in pairs]


def _as_weak_as(x: Array, weak_type: bool) -> Array:
    """If only some branches return a weak type, `cond` and `select_n` differ in what they give."""
    if getattr(jax.typeof(x), "weak_type", False) == weak_type:
        return x
    return lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=weak_type, sharding=None)


def is_short_loop(eqn: JaxprEqn) -> bool:
    """Whether this `scan` repeats a few steps on whole arrays, and is no loop over layers."""
    loop = compat.loop_of(eqn)
    assert loop is not None
    operands: list[Any] = eqn.invars
    _, carry, rows = loop.split(operands)
    largest = max((size(atom) for atom in carry), default=0)
    has_large_rows = any(size(atom) >= largest or len(atom.aval.shape) > 2 for atom in rows)
    is_short = eqn.params["length"] <= _MOST_UNROLLED_STEPS
    return is_short and not has_large_rows and len(eqn.outvars) == loop.carried


def unrolled(eqn: JaxprEqn, *operands: Array) -> list[Array]:
    loop = compat.loop_of(eqn)
    assert loop is not None
    constants, carry, rows = loop.split(operands)
    steps = range(eqn.params["length"])
    for step in reversed(steps) if eqn.params["reverse"] else steps:
        row = [lax.index_in_dim(x, step, keepdims=False) for x in rows]
        carry = body_of(eqn.params["jaxpr"])(*constants, *carry, *row)
    return carry
