"""Running a loop's equation with a float32 sum beside each half-precision total.

The body keeps every type that it has under `lax`, and sees the total as that sum, rounded:

    lax                      here
    total = total + x        exact = exact + float32(x)
                             total = round(exact)

So no body can object to the float32 sum, and a copy of the total, such as its last value, stays
equal to it.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxtyping import Array, Float32

from .._core import compat
from .._core.pytrees.types import FLOAT32, DType, Kind, dtype_of, is_half, kind_of
from .._core.tracing.program import Program, body_of, size, value_of
from .._core.tracing.totals import KEEPING, SUMS

Scope = tuple[JaxprEqn, ...]  # an equation, followed by each one that encloses it

_REBUILT = {"closed_call", "cond", "scan", "while"} | compat.JITS


class Summed(NamedTuple):
    """A value, and the float32 sum that it is rounded from, if it has one."""

    value: Array
    exact: Float32[Array, "..."] | None = None

    def widened(self) -> Float32[Array, "..."]:
        return lax.convert_element_type(self.value, FLOAT32) if self.exact is None else self.exact


def can_pass_through(eqn: JaxprEqn) -> bool:
    """Whether this call, branch or loop can be rebuilt with further operands.

    A custom derivative cannot. Neither can a `while` that `vmap` has given several predicates.
    """
    name = eqn.primitive.name
    if name == "while" and eqn.params["cond_jaxpr"].out_avals[0].shape:
        return False
    is_rebuilt = name in _REBUILT or compat.checkpoint_params(eqn) is not None
    return is_rebuilt and eqn.params.get("branches_platforms") is None


@dataclasses.dataclass(frozen=True)
class ExactSums:
    """Applies equations to `Summed` values.

    Attributes:
        additions: The additions that read the float32 sum. All others read the rounded value.
        sizes: Those of the totals. No array of another size is given a sum in a branch or loop.
    """

    additions: frozenset[Scope]
    sizes: frozenset[int]

    def loop(
        self, eqn: JaxprEqn, operands: list[Summed], scope: Scope, totals: Sequence[int]
    ) -> list[Summed]:
        """Runs a `scan` or a `while`, with a sum for the leaves of its carry at these positions."""
        parts = compat.loop_of(eqn)
        assert parts is not None
        constants, start, rows = parts.split(operands[parts.skipped :])
        body = body_of(eqn.params["body_jaxpr" if eqn.primitive.name == "while" else "jaxpr"])

        def step(
            carry: list[Summed], row: Sequence[Array] = ()
        ) -> tuple[list[Summed], list[Array]]:
            results = self._program(body, [*constants, *carry, *map(Summed, row)], scope)
            return _with_sums(results[: len(carry)], totals), _values(results[len(carry) :])

        start = _with_sums(start, totals)
        if eqn.primitive.name == "while":
            predicate = body_of(eqn.params["cond_jaxpr"])
            goes_on = functools.partial(predicate, *_values(operands[: parts.skipped]))
            return compat.lax_while_loop(
                lambda c: goes_on(*_values(c))[0], lambda c: step(c)[0], start
            )
        options = {
            "length": None if rows else eqn.params["length"],
            "reverse": eqn.params["reverse"],
        }
        end, ys = compat.lax_scan(
            step, start, _values(rows), unroll=eqn.params["unroll"] or True, **options
        )
        return [*end, *map(Summed, ys)]

    def _program(self, program: Program, inputs: Sequence[Summed], scope: Scope) -> list[Summed]:
        values = program.values(_values(inputs))
        sums = {var: x.exact for var, x in zip(program.inputs, inputs, strict=True)}

        def read(atom: Any) -> Summed:
            return Summed(value_of(atom, values), sums.get(atom) if isinstance(atom, Var) else None)

        for eqn in program.eqns:
            with compat.as_equation(eqn):
                results = self._equation(eqn, [read(atom) for atom in eqn.invars], (eqn, *scope))
            for var, result in zip(eqn.outvars, results, strict=True):
                values[var], sums[var] = result
        return [read(atom) for atom in program.outputs]

    def _equation(self, eqn: JaxprEqn, operands: list[Summed], scope: Scope) -> list[Summed]:
        name = eqn.primitive.name
        if any(x.exact is not None for x in operands):
            if can_pass_through(eqn):
                return self._rebuilt(eqn, operands, scope)
            if name in compat.PASSING_ON:
                pairs = zip(compat.bind(eqn, _values(operands)), operands, strict=True)
                return [Summed(value, x.exact) for value, x in pairs]
            keeps = name in KEEPING and kind_of(dtype_of(eqn.outvars[0])) == Kind.FLOAT
            if keeps or scope in self.additions:
                return [_on_both(eqn, operands)]
        return [Summed(x) for x in compat.bind(eqn, _values(operands))]

    def _rebuilt(self, eqn: JaxprEqn, operands: list[Summed], scope: Scope) -> list[Summed]:
        may_be_totals = [
            position
            for position, var in enumerate(eqn.outvars)
            if kind_of(dtype_of(var)) == Kind.FLOAT and size(var) in self.sizes
        ]

        def call(closed: Any, inputs: list[Summed]) -> list[Summed]:
            return self._program(body_of(closed), inputs, scope)

        if compat.loop_of(eqn):
            return self.loop(eqn, operands, scope, may_be_totals)
        if eqn.primitive.name == "cond":
            branches = [
                lambda inputs, branch=branch: _with_sums(call(branch, inputs), may_be_totals)
                for branch in eqn.params["branches"]
            ]
            return compat.lax_switch(operands[0].value, branches, operands[1:])
        function = functools.partial(call, compat.closed_callee_of(eqn))
        if params := compat.checkpoint_params(eqn):
            function = jax.checkpoint(function, policy=params["policy"])
        return function(operands)


def _on_both(eqn: JaxprEqn, operands: list[Summed]) -> Summed:
    """Applies an addition, a cast, a copy or a choice to the values and to their sums."""
    name = eqn.primitive.name
    dtype = dtype_of(eqn.outvars[0])
    assert dtype is not None
    if name in ("convert_element_type", "reduce_precision"):
        exact = operands[0].widened()
    else:
        wide = [
            x.widened() if kind_of(dtype_of(x.value)) == Kind.FLOAT else x.value for x in operands
        ]
        (exact,) = compat.bind(eqn, wide)
    if name in SUMS or (name == "convert_element_type" and is_half(dtype)):
        return Summed(rounded(exact, dtype), exact)
    return Summed(compat.bind(eqn, _values(operands))[0], exact)


def rounded(exact: Float32[Array, "*shape"], dtype: DType) -> Array:
    """Casts a sum to `dtype`. XLA would drop a plain cast where the result is widened again."""
    if is_half(dtype):
        exact = lax.reduce_precision(exact, exponent_bits=8, mantissa_bits=jnp.finfo(dtype).nmant)
    return lax.convert_element_type(exact, dtype)


def _with_sums(values: list[Summed], positions: Sequence[int]) -> list[Summed]:
    """Gives a sum to the values at these positions and no others, as a carry or a branch must."""
    return [Summed(x.value, x.widened() if i in positions else None) for i, x in enumerate(values)]


def _values(summed: Sequence[Summed]) -> list[Array]:
    return [x.value for x in summed]
