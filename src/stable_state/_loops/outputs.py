"""Reading what each branch of a `cond` returns, and finding the types that hold them all."""

import dataclasses
import functools
import textwrap
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import jax
from jax.tree_util import KeyPath, keystr
from jaxtyping import PyTree

from .._core.casting.checks import Checks, loss_message
from .._core.compat import Axes, PyTreeDef
from .._core.messages.causes import output_sites
from .._core.messages.errors import DriftError, DriftWarning, warn
from .._core.messages.formatting import MOST_LISTED, count, site_lines
from .._core.messages.remedies import is_flag_and_integer
from .._core.messages.sites import Site, site_of_return
from .._core.pytrees.diff import Drift, compare, differ, same_static
from .._core.pytrees.rules import (
    Value,
    broadcasts,
    holds_literal,
    join_dtypes,
    join_varying,
    mixes_flag_and_integer,
    mixes_real_and_complex,
    refusal,
    reshapes,
)
from .._core.pytrees.types import Leaf, LeafType, aval_of, type_of
from .._core.tracing.trace import abstract, trace
from .._core.user_steps.packing import layer_numbers, unpack
from .policy import KEEP_REAL, Policy


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Outputs:
    """What one branch returns. It is a static pytree node, so that `eval_shape` can cache it.

    Attributes:
        leaves: Each leaf by path, with a `ShapeDtypeStruct` in place of an array or scalar.
        values: The type of each array or scalar, and its value if that is a constant.
        numbers: The Python numbers in Equinox layers, which stay Python numbers if they can.
        checks: The message of each value check in the branch, and the axes its flag varies over.
        sites: The line that made each array.
        returned_at: The function's `return` line, for leaves that no line made.
    """

    treedef: PyTreeDef
    leaves: dict[KeyPath, Leaf]
    values: dict[KeyPath, Value]
    numbers: dict[KeyPath, complex]
    checks: dict[str, Axes]
    sites: dict[KeyPath, Site | None]
    returned_at: Site | None

    @classmethod
    def of_operand(cls, x: Leaf) -> "Outputs":
        """Describes an operand of `select` as the output of a branch."""
        leaves = {(): abstract(x)}
        return cls(jax.tree.structure(0), leaves, {(): Value.of(x)}, {}, {}, {}, None)

    @property
    def signature(self) -> Hashable:
        """A value that is equal for two branches only if `lax` accepts them together."""
        leaves = (self.values[k].type if k in self.values else id(self) for k in self.leaves)
        return self.treedef, tuple(leaves), *self.numbers.items(), *self.checks.items()


class Conversion(NamedTuple):
    """The part of an `Agreement` that one branch needs, in a hashable form."""

    targets: tuple[tuple[int, LeafType], ...]
    risks: tuple[tuple[int, str], ...]
    messages: tuple[tuple[str, Axes], ...]


@dataclasses.dataclass(frozen=True)
class Agreement:
    """How the outputs of all branches are given the same types.

    Attributes:
        targets: The type of each array, by position.
        statics: The leaves that are not arrays, by position.
        risks: For each branch, the positions at which the cast may lose a value, with the message.
        messages: The checks of all branches, and the axes that each one's flag varies over.
    """

    treedef: PyTreeDef
    targets: dict[int, LeafType] = dataclasses.field(default_factory=dict)
    statics: dict[int, Leaf] = dataclasses.field(default_factory=dict)
    risks: dict[str, dict[int, str]] = dataclasses.field(default_factory=dict)
    messages: dict[str, Axes] = dataclasses.field(default_factory=dict)

    def expect(self, message: str, varying: Axes) -> None:
        self.messages[message] = varying | self.messages.get(message, frozenset())

    def conversion(self, label: str) -> Conversion:
        parts = self.targets, self.risks.get(label, {}), self.messages
        return Conversion._make(tuple(part.items()) for part in parts)


def survey(run: Callable[[], tuple[PyTree, Checks]], function: Callable[..., object]) -> Outputs:
    """Traces `run`, which returns the packed output of the user's `function` and its checks."""
    numbers = {}
    checks = {}

    def unpacked_output() -> PyTree:
        packed, flags = run()
        output = unpack(packed)
        items = jax.tree.leaves_with_path(output)
        numbers.update(items[position] for position in sorted(layer_numbers(output)))
        checks.update({message: type_of(flag).varying for message, flag in flags.items()})
        return output

    traced = trace(unpacked_output)
    literals = traced.literals()
    values = {k: Value(type_of(traced.leaves[k]), literals.get(k)) for k in traced.output_paths}
    sites = output_sites(traced)
    returned_at = site_of_return(function)
    return Outputs(traced.treedef, traced.leaves, values, numbers, checks, sites, returned_at)


def agree(name: str, branches: Mapping[str, Outputs], policy: Policy) -> Agreement:
    """Joins the branches' types, or raises `DriftError` if that is not allowed."""
    strict = policy.on_drift == "raise"
    can_opt_out = strict and not policy.keeps_real  # Another library's branch has no `on_drift`.
    first, *others = outputs = list(branches.values())
    if any(other.treedef != first.treedef for other in others):
        raise _error(name, branches, lambda drift: drift.is_structural, can_opt_out)
    agreement = Agreement(first.treedef)
    failed = set()
    for position, (keys, leaf) in enumerate(first.leaves.items()):
        number = first.numbers.get(keys)
        if number is not None and all(other.numbers.get(keys) == number for other in others):
            agreement.statics[position] = number
            continue
        if not all(keys in output.values for output in outputs):
            agreement.statics[position] = leaf
            if aval_of(leaf) or not all(same_static(leaf, o.leaves[keys]) for o in others):
                failed.add(keys)
            continue
        values = [output.values[keys] for output in outputs]
        target = _join(values, strict)
        if target is None or (policy.keeps_real and mixes_real_and_complex(x.type for x in values)):
            failed.add(keys)
            continue
        agreement.targets[position] = target
        for label, output in branches.items():
            message = _risk("output" + keystr(keys), output.values[keys], target)
            if message:
                agreement.risks.setdefault(label, {})[position] = message
                agreement.expect(message, target.varying)
    if failed:
        raise _error(name, branches, lambda drift: drift.keys in failed, can_opt_out)
    for output in outputs:
        for message, varying in output.checks.items():
            agreement.expect(message, varying)
    if policy.on_drift == "warn":
        found = _error(name, branches, lambda drift: drift.changes != ("weak_type",), strict=True)
        if found.drifts:
            warn(DriftWarning(str(found), found.drifts))
    return agreement


def _join(values: list[Value], strict: bool) -> LeafType | None:
    # The shape and sharding come from a computed value if possible, and the highest rank wins.
    ordered = sorted(values, key=lambda v: (v.literal is not None, -len(v.type.shape)))
    shapes = [value.type.shape for value in ordered]
    shape = next((s for s in shapes if all(_reaches(value, s) for value in values)), None)
    if shape is None:
        return None
    ordered.insert(0, ordered.pop(shapes.index(shape)))
    target = functools.reduce(join_varying, (v.type for v in values), join_dtypes(ordered))
    types = [value.type for value in values]
    if mixes_flag_and_integer(types) or any(refusal(target, own) for own in types):
        return None
    plain = [dataclasses.replace(value.type, weak_type=target.weak_type) for value in values]
    return None if strict and any(differ(target, own) for own in plain) else target


def _reaches(value: Value, shape: tuple[int, ...]) -> bool:
    """Whether the value may be given this shape.

    Only a constant is broadcast. Broadcasting a computed value could hide a stray reduction.
    """
    own = value.type.shape
    return reshapes(own, shape) or (value.literal is not None and broadcasts(own, shape))


def _risk(path: str, value: Value, target: LeafType) -> str:
    """Returns the message for a cast that has to be checked at run time, or an empty string."""
    if value.literal is not None and holds_literal(target.dtype, value.literal):
        return ""
    return loss_message(path, value.type.dtype, target.dtype)


def _error(
    name: str, branches: Mapping[str, Outputs], at_fault: Callable[[Drift], bool], strict: bool
) -> DriftError:
    trees = {label: o.treedef.unflatten(o.leaves.values()) for label, o in branches.items()}
    first = next(iter(trees.values()))
    found = {label: compare(first, tree, "output").drifts() for label, tree in trees.items()}
    drifts = {d.keys: d for drifts in found.values() for d in drifts if at_fault(d)}
    blocks = [f"the branches of {name} disagree in {count(len(drifts), 'place', 'places')}"]
    for keys, drift in list(drifts.items())[:MOST_LISTED]:
        lines = [f"  {drift.path}"]
        for label, output in branches.items():
            own = next((d.after for d in found[label] if d.keys == keys), drift.before)
            site = output.sites.get(keys)
            verb, site = ("made", site) if site else ("returned", output.returned_at)
            lines += [f"      {label}   {own}"]
            lines += [f"          {line}" for line in (site_lines(verb, site) if site else ())]
        blocks.append("\n".join([*lines, f"      {_remedy(drift, strict)}"]))
    if len(drifts) > MOST_LISTED:
        blocks.append(f"  ... and {len(drifts) - MOST_LISTED:,} more")
    return DriftError("\n\n".join(blocks), drifts.values())


def _remedy(drift: Drift, strict: bool) -> str:
    if "structure" in drift.changes:
        return "return the same containers, keys and lengths from each branch, with zeros for None"
    if "static" in drift.changes:
        return "return the same object from each branch, or make it an array"
    if "shape" in drift.changes:
        return "pad or broadcast them to one shape. Only a literal is broadcast for you"
    if is_flag_and_integer(drift):
        return (
            "return a boolean from each branch, or an integer from each, as ~ differs for the two"
        )
    if mixes_real_and_complex([drift.before, drift.after]):
        return textwrap.fill(KEEP_REAL, 100, subsequent_indent=6 * " ")
    if strict:
        return 'give them one type on those lines. The default, on_drift="widen", joins them'
    return "give them one type (for keys, see jax.random.key_data and wrap_key_data)"
