"""What each branch returns, and the one type that takes them all."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping

import jax
from jax.tree_util import KeyPath, keystr
from jaxtyping import PyTree

from .._cast.checks import loss_message
from .._compat import PyTreeDef
from .._core.diff import Drift, compare, differ, same_static
from .._core.rules import (
    Value,
    broadcasts,
    holds_literal,
    join_dtypes,
    join_varying,
    refusal,
    reshapes,
)
from .._core.tracing import trace
from .._core.types import Leaf, LeafType, aval_of, type_of
from .._report.causes import output_sites
from .._report.errors import DriftError
from .._report.formatting import MOST_LISTED, count, site_lines
from .._report.sites import Site, site_of_return
from .._step.packing import setting_positions


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Outputs:
    """One branch's result. It is a static node, so JAX caches the trace that finds it."""

    treedef: PyTreeDef
    leaves: dict[KeyPath, Leaf]  # with a `ShapeDtypeStruct` for each array or scalar
    values: dict[KeyPath, Value]
    settings: dict[KeyPath, complex]
    sites: dict[KeyPath, Site | None]
    returned_at: Site | None

    @property
    def signature(self) -> Hashable:
        """Equal between branches only if `lax` has nothing against them."""
        leaves = (self.values[k].type if k in self.values else id(self) for k in self.leaves)
        return self.treedef, tuple(leaves), tuple(self.settings.items())


@dataclasses.dataclass(frozen=True)
class Agreement:
    """By position: the types to convert to, the leaves that ride along, and risky casts."""

    treedef: PyTreeDef
    targets: dict[int, LeafType]
    statics: dict[int, Leaf]
    risks: dict[int, str]  # what to say if a value is lost, where no dtype holds them all
    at_risk: set[tuple[str, int]]  # in which branches

    def checked(self, label: str) -> tuple[tuple[int, bool], ...]:
        return tuple((position, (label, position) in self.at_risk) for position in self.risks)


def survey(run: Callable[[], PyTree], function: Callable[..., object]) -> Outputs:
    settings = {}

    def noting_settings() -> PyTree:
        output = run()
        items = jax.tree.leaves_with_path(output)
        settings.update(items[position] for position in sorted(setting_positions(output)))
        return output

    traced = trace(noting_settings)
    literals = traced.literals()
    values = {k: Value(type_of(traced.leaves[k]), literals.get(k)) for k in traced.output_paths}
    sites = output_sites(traced)
    return Outputs(traced.treedef, traced.leaves, values, settings, sites, site_of_return(function))


def agree(name: str, branches: Mapping[str, Outputs], *, strict: bool) -> Agreement:
    """Raises `DriftError` if the branches cannot be joined or, if `strict`, differ at all."""
    first, *others = outputs = list(branches.values())
    if any(other.treedef != first.treedef for other in others):
        raise _error(name, branches, lambda drift: drift.is_structural, strict)
    agreement, failed = Agreement(first.treedef, {}, {}, {}, set()), set()
    for position, (keys, leaf) in enumerate(first.leaves.items()):
        if keys in first.settings and all(
            keys in o.settings and o.settings[keys] == first.settings[keys] for o in others
        ):
            agreement.statics[position] = first.settings[keys]
        elif not all(keys in output.values for output in outputs):
            agreement.statics[position] = leaf
            if aval_of(leaf) or not all(same_static(leaf, o.leaves[keys]) for o in others):
                failed.add(keys)
        elif (target := _join([output.values[keys] for output in outputs], strict)) is None:
            failed.add(keys)
        else:
            agreement.targets[position] = target
            for label, output in branches.items():
                if message := _risk("output" + keystr(keys), output.values[keys], target):
                    agreement.risks[position] = message
                    agreement.at_risk.add((label, position))
    if failed:
        raise _error(name, branches, lambda drift: drift.keys in failed, strict)
    return agreement


def _join(values: list[Value], strict: bool) -> LeafType | None:
    # Computed values set the shape and the sharding. Among them, the first of highest rank.
    ordered = sorted(values, key=lambda v: (v.literal is not None, -len(v.type.shape)))
    shapes = [value.type.shape for value in ordered]
    shape = next((s for s in shapes if all(_reaches(value, s) for value in values)), None)
    if shape is None:
        return None
    ordered.insert(0, ordered.pop(shapes.index(shape)))
    target = functools.reduce(join_varying, (v.type for v in values), join_dtypes(ordered))
    if any(refusal(target, value.type) for value in values):
        return None
    plain = [dataclasses.replace(value.type, weak_type=target.weak_type) for value in values]
    return None if strict and any(differ(target, own) for own in plain) else target


def _reaches(value: Value, shape: tuple[int, ...]) -> bool:
    """Broadcasting a computed value would hide a stray reduction."""
    own = value.type.shape
    return reshapes(own, shape) or (value.literal is not None and broadcasts(own, shape))


def _risk(path: str, value: Value, target: LeafType) -> str:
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
    if strict:
        return 'give them one type, or let on_drift="widen" join them'
    return "give them one type (for keys, see jax.random.key_data and wrap_key_data)"
