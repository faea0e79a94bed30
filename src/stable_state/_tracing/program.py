"""A jaxpr as a list of equations that can be rearranged, and then run."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jaxtyping import Array

from .. import _compat
from .._pytrees.types import dtype_of, from_aval
from .trace import trace

Atom = Any  # a variable or a literal
Values = dict[Var, Array]


@dataclasses.dataclass(frozen=True)
class Program:
    """The parts of a jaxpr, with the values of its constants."""

    inputs: list[Var]
    constants: Values
    eqns: list[JaxprEqn]
    outputs: list[Atom]

    @classmethod
    def of(cls, jaxpr: Jaxpr, constants: Sequence[Array]) -> "Program":
        known = dict(zip(jaxpr.constvars, constants, strict=True))
        return cls(list(jaxpr.invars), known, list(jaxpr.eqns), list(jaxpr.outvars))

    def values(self, arguments: Sequence[Array]) -> Values:
        return self.constants | dict(zip(self.inputs, arguments, strict=True))

    def __call__(self, *arguments: Array) -> list[Array]:
        values = self.values(arguments)
        for eqn in self.eqns:
            run(eqn, values)
        return [value_of(atom, values) for atom in self.outputs]

    def without_dead_code(self) -> "Program":
        needed = set(variables(self.outputs))
        kept = []
        for eqn in reversed(self.eqns):
            if _compat.has_side_effects(eqn) or not needed.isdisjoint(eqn.outvars):
                kept.append(eqn)
                needed.update(variables(eqn.invars))
        return dataclasses.replace(self, eqns=kept[::-1])

    def opened(self, body_for: Callable[[JaxprEqn], "Program | None"]) -> "Program":
        """Replaces each equation by the program that `body_for` gives for it, if it gives one.

        `body_for` sees the equations in order, those of the replacements included.
        """
        constants = dict(self.constants)
        aliases: dict[Var, Atom] = {}
        eqns = []

        def resolved(atoms: Sequence[Atom]) -> list[Atom]:
            return [aliases.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]

        # An entry is an equation, or a result that a body passes on from elsewhere.
        pending: list[JaxprEqn | tuple[Var, Atom]] = list(reversed(self.eqns))
        while pending:
            entry = pending.pop()
            if not isinstance(entry, JaxprEqn):
                aliases[entry[0]] = resolved([entry[1]])[0]
                continue
            if any(var in aliases for var in variables(entry.invars)):
                entry = entry.replace(invars=resolved(entry.invars))
            body = body_for(entry)
            if body is None:
                eqns.append(entry)
            else:
                pending.extend(reversed(body._in_place_of(entry, constants)))
        return Program(self.inputs, constants, eqns, resolved(self.outputs))

    def _in_place_of(self, call: JaxprEqn, constants: Values) -> list[JaxprEqn | tuple[Var, Atom]]:
        """JAX shares one body between calls, so each copy gets variables of its own."""
        names: dict[Var, Atom] = dict(zip(self.inputs, call.invars, strict=True))
        for var, value in self.constants.items():
            names[var] = Var(var.aval)
            constants[names[var]] = value
        passed_on = []
        for inner, outer in zip(self.outputs, call.outvars, strict=True):
            if isinstance(inner, Literal) or inner in names:
                passed_on.append((outer, inner if isinstance(inner, Literal) else names[inner]))
            else:
                names[inner] = outer
        eqns = [_compat.called_from(renamed(eqn, names), call) for eqn in self.eqns]
        return [*eqns, *passed_on]


def body_of(closed: Any) -> Program:
    """Takes the jaxpr in an equation's parameters, which may have constants or not."""
    return Program.of(getattr(closed, "jaxpr", closed), getattr(closed, "consts", ()))


def traced_like(function: Callable[..., list[Array]], operands: Sequence[Atom]) -> Program:
    """Traces a function on the types of these operands."""
    traced = trace(function, *[from_aval(atom.aval).struct() for atom in operands])
    program = Program.of(traced.jaxpr, traced.constants)
    # Older JAX drops the inputs' varying axes, so the trace starts by restoring them.
    pairs = zip(program.inputs, operands, strict=True)
    count = sum(_compat.varying_axes(x.aval) != _compat.varying_axes(y.aval) for x, y in pairs)
    restored = {eqn.invars[0]: eqn.outvars[0] for eqn in program.eqns[:count]}
    inputs = [restored.get(var, var) for var in program.inputs]
    return dataclasses.replace(program, inputs=inputs, eqns=program.eqns[count:])


def renamed(eqn: JaxprEqn, names: dict[Var, Atom]) -> JaxprEqn:
    """Copies an equation. A result that is not yet in `names` gets a new variable there."""
    operands = [names.get(x, x) if isinstance(x, Var) else x for x in eqn.invars]
    results = [names.setdefault(var, Var(var.aval)) for var in eqn.outvars]
    return eqn.replace(invars=operands, outvars=results)


def run(eqn: JaxprEqn, values: Values) -> None:
    """Adds the equation's results to `values`."""
    with _compat.as_equation(eqn):
        results = _compat.bind(eqn, [value_of(atom, values) for atom in eqn.invars])
    values.update(zip(eqn.outvars, results, strict=True))


def run_ready(eqns: list[JaxprEqn], values: Values) -> list[JaxprEqn]:
    """Runs the equations whose operands exist, and returns the others."""
    waiting = []
    effect_waits = False  # Side effects keep their order.
    for eqn in eqns:
        has_effects = _compat.has_side_effects(eqn)
        if (has_effects and effect_waits) or any(x not in values for x in variables(eqn.invars)):
            waiting.append(eqn)
            effect_waits = effect_waits or has_effects
        else:
            run(eqn, values)
    return waiting


def within(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """Yields the equations inside `eqn`, at any depth."""
    for body in bodies_of(eqn):
        for inner in body.eqns:
            yield inner
            yield from within(inner)


def bodies_of(eqn: JaxprEqn) -> Iterator[Any]:
    """Yields the jaxprs among an equation's parameters."""
    for value in eqn.params.values():
        parts = value if isinstance(value, tuple) else (value,)
        yield from (part for part in parts if hasattr(part, "eqns"))


def variables(atoms: Iterable[Atom]) -> list[Var]:
    """Leaves out the literals."""
    return [atom for atom in atoms if isinstance(atom, Var)]


def value_of(atom: Atom, values: Values) -> Any:
    if not isinstance(atom, Literal):
        return values[atom]
    # Older JAX keeps a Python number, whose dtype would depend on whether 64-bit mode is on.
    if type(atom.val) in (int, float, complex) and dtype_of(atom.val) != dtype_of(atom):
        return np.asarray(atom.val, dtype_of(atom))
    return atom.val


def size(atom: Atom) -> int:
    return getattr(atom.aval, "size", 1)


def nbytes(atom: Atom) -> int:
    return size(atom) * getattr(getattr(atom.aval, "dtype", None), "itemsize", 0)
