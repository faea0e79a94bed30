"""A jaxpr as a list of equations that can be rearranged, and then run."""

import collections
import dataclasses
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jaxtyping import Array

from .. import compat
from ..pytrees.types import aval_of, dtype_of, from_aval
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

    def with_constants_as_inputs(self) -> tuple["Program", list[Array]]:
        """Returns a program that takes its constant arrays first, and those arrays.

        A constant may be a tracer, which has to be differentiated. A Ref cannot be an argument.
        """
        arrays = {var: x for var, x in self.constants.items() if aval_of(x) is not None}
        return dataclasses.replace(self, inputs=[*arrays, *self.inputs]), list(arrays.values())

    def without_dead_code(self) -> "Program":
        return dataclasses.replace(self, eqns=needed_for(variables(self.outputs), self.eqns))

    def opened(self, body_for: Callable[[JaxprEqn], "Program | None"]) -> "Program":
        """Replaces each equation by the program that `body_for` gives for it, if it gives one.

        `body_for` sees the equations in order, those of the replacements included.
        """
        constants = dict(self.constants)
        aliases: dict[Var, Atom] = {}
        eqns = []
        # An entry is an equation, or a result that a body passes on from elsewhere.
        pending: list[JaxprEqn | tuple[Var, Atom]] = list(reversed(self.eqns))
        while pending:
            entry = pending.pop()
            if not isinstance(entry, JaxprEqn):
                aliases[entry[0]] = with_names([entry[1]], aliases)[0]
                continue
            if any(var in aliases for var in variables(entry.invars)):
                entry = entry.replace(invars=with_names(entry.invars, aliases))
            body = body_for(entry)
            if body is None:
                eqns.append(entry)
            else:
                inlined, results = body.inlined(entry.invars, constants, entry.outvars)
                pairs = zip(entry.outvars, results, strict=True)
                pending.extend((var, atom) for var, atom in pairs if var is not atom)
                pending.extend(compat.called_from(eqn, entry) for eqn in reversed(inlined))
        return Program(self.inputs, constants, eqns, with_names(self.outputs, aliases))

    def inlined(
        self, operands: Sequence[Atom], constants: Values, results: Sequence[Var] = ()
    ) -> tuple[list[JaxprEqn], list[Atom]]:
        """Returns a copy of the equations that reads `operands`, and the copy's outputs.

        JAX shares one body between calls, so each copy gets variables of its own. Its outputs are
        written to `results` where that is possible, and its constants are added to `constants`.
        """
        names: dict[Var, Atom] = dict(zip(self.inputs, operands, strict=True))
        for var, value in self.constants.items():
            names[var] = Var(var.aval)
            constants[names[var]] = value
        for inner, outer in zip(self.outputs, results, strict=False):
            if isinstance(inner, Var):
                names.setdefault(inner, outer)
        return [renamed(eqn, names) for eqn in self.eqns], with_names(self.outputs, names)


class Writer:
    """Copies the equations of a program into a new one, in any order and as often as needed.

    Attributes:
        names: The latest copy of each variable of the old program.
    """

    def __init__(self, program: Program) -> None:
        self.names: dict[Var, Atom] = {}
        self._old = program
        self._eqns: list[JaxprEqn] = []
        self._constants = dict(program.constants)

    def copy(self, eqn: JaxprEqn) -> None:
        for var in eqn.outvars:
            self.names.pop(var, None)
        self._eqns.append(renamed(eqn, self.names))

    def call(self, function: Callable[..., list[Array]], operands: Sequence[Var]) -> list[Atom]:
        """Adds the equations of `function` on the latest copies, and returns its results."""
        body = traced_like(function, operands)
        eqns, results = body.inlined(with_names(operands, self.names), self._constants)
        self._eqns += eqns
        return results

    def replace(self, function: Callable[..., list[Array]], operands: Sequence[Var]) -> None:
        """Like `call`, but later equations read the results in place of the operands."""
        self.names.update(zip(operands, self.call(function, operands), strict=True))

    def finished(self) -> Program:
        outputs = with_names(self._old.outputs, self.names)
        return Program(self._old.inputs, self._constants, self._eqns, outputs)


def body_of(closed: Any) -> Program:
    """Returns a jaxpr from an equation's parameters as a program, with any constants it has."""
    return Program.of(getattr(closed, "jaxpr", closed), getattr(closed, "consts", ()))


def traced_like(function: Callable[..., list[Array]], operands: Sequence[Atom]) -> Program:
    """Traces a function on the types of these operands."""
    traced = trace(function, *[from_aval(atom.aval).struct() for atom in operands])
    program = Program.of(traced.jaxpr, traced.constants)
    # Older JAX drops the inputs' varying axes, so the trace starts by restoring them.
    pairs = zip(program.inputs, operands, strict=True)
    count = sum(compat.varying_axes(x.aval) != compat.varying_axes(y.aval) for x, y in pairs)
    restored = {eqn.invars[0]: eqn.outvars[0] for eqn in program.eqns[:count]}
    inputs = [restored.get(var, var) for var in program.inputs]
    return dataclasses.replace(program, inputs=inputs, eqns=program.eqns[count:])


def renamed(eqn: JaxprEqn, names: dict[Var, Atom]) -> JaxprEqn:
    """Copies an equation. A result that is not yet in `names` gets a new variable there."""
    operands = with_names(eqn.invars, names)
    results = [names.setdefault(var, Var(var.aval)) for var in eqn.outvars]
    return eqn.replace(invars=operands, outvars=results)


def with_names(atoms: Iterable[Atom], names: dict[Var, Atom]) -> list[Atom]:
    return [names.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]


def run(eqn: JaxprEqn, values: Values) -> None:
    """Adds the equation's results to `values`."""
    with compat.as_equation(eqn):
        results = compat.bind(eqn, [value_of(atom, values) for atom in eqn.invars])
    values.update(zip(eqn.outvars, results, strict=True))


def needed_for(
    targets: Iterable[Var],
    eqns: Sequence[JaxprEqn],
    *,
    known: Container[Var] = (),
    finished: Container[JaxprEqn] = (),
    all_effects: bool = True,
) -> list[JaxprEqn]:
    """Returns the equations that compute the targets from the `known` variables.

    Side effects that are not `finished` count too: all of them, or else those before a needed one.
    """
    needed = set(targets)
    kept = []
    effect_follows = all_effects
    for eqn in reversed(eqns):
        has_effect = compat.has_side_effects(eqn) and eqn not in finished
        is_missing = any(var in needed and var not in known for var in eqn.outvars)
        if is_missing or (has_effect and effect_follows):
            kept.append(eqn)
            needed.update(variables(eqn.invars))
            effect_follows = effect_follows or has_effect
    return kept[::-1]


def in_stages(eqns: Iterable[JaxprEqn], earliest: Mapping[Any, int]) -> dict[int, list[JaxprEqn]]:
    """Puts each equation in the first stage that has its operands. Side effects keep their order.

    `earliest` gives the stage in which a variable arrives, or before which an equation may not
    run. It is 0 for all others. Asking the result for a stage that is empty gives an empty list.
    """
    stage_of = dict(earliest)
    stages = collections.defaultdict(list)
    last_effect = 0
    for eqn in eqns:
        number = max(stage_of.get(each, 0) for each in (eqn, *variables(eqn.invars)))
        if compat.has_side_effects(eqn):
            number = last_effect = max(number, last_effect)
        stages[number].append(eqn)
        stage_of.update(dict.fromkeys(eqn.outvars, number))
    return stages


def all_equations(eqns: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """Yields these equations, and those inside them at any depth."""
    for eqn in eqns:
        yield eqn
        yield from within(eqn)


def within(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """Yields the equations inside `eqn`, at any depth."""
    for body in bodies_of(eqn):
        yield from all_equations(body.eqns)


def bodies_of(eqn: JaxprEqn) -> Iterator[Any]:
    """Yields the jaxprs among an equation's parameters."""
    for value in eqn.params.values():
        parts = value if isinstance(value, tuple) else (value,)
        yield from (part for part in parts if hasattr(part, "eqns"))


def variables(atoms: Iterable[Atom]) -> list[Var]:
    """Returns the atoms that are not literals."""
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
