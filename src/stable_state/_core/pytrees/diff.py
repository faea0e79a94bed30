"""Comparing the types and structures of two trees."""

import dataclasses
import functools
import reprlib
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import jax
import jax.tree_util as jtu
import numpy as np
from jax.core import ShapedArray
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from ..compat import PyTreeDef
from .paths import key_name, one_level, paths_at
from .types import DType, Leaf, LeafType, aval_of, is_traceable, type_of

# The parts of a type that can change, with the most important first.
ASPECTS: dict[str, Callable[[LeafType], object]] = {
    "dtype": lambda t: t.dtype,
    "shape": lambda t: t.shape,
    "varying": lambda t: t.varying,
    "reduced": lambda t: t.reduced,
    "unreduced": lambda t: (t.unreduced, t.unreduced_kind),
    "sharding": lambda t: t.spec,
    "memory_space": lambda t: t.memory_space,
    "layout": lambda t: t.layout,
    "weak_type": lambda t: t.weak_type,
}
_LISTED = dict.fromkeys(["dtype", "weak_type", "shape", "sharding", "varying", *ASPECTS])
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80


@dataclasses.dataclass(frozen=True, slots=True, repr=False)
class Drift:
    """One place where two trees differ.

    Attributes:
        keys: The path, as `jax.tree_util` key entries. `path` gives it as text.
        before: The `LeafType` of the first tree's leaf, or a short description if it is not an
            array.
        after: The same for the second tree.
        changes: What differs. For arrays these are some of `"dtype"`, `"weak_type"`, `"shape"`,
            `"sharding"`, `"varying"`, `"reduced"`, `"unreduced"`, `"memory_space"` and `"layout"`.
            Otherwise it is `"structure"`, `"placement"`, or `"static"` for a static field or a
            leaf that is not an array.
        root: The name of the tree in messages, such as `"carry"`.
    """

    keys: KeyPath
    before: LeafType | str
    after: LeafType | str
    changes: tuple[str, ...]
    root: str = ""

    @property
    def path(self) -> str:
        """The path as text, such as `carry['count']`."""
        return self.root + jtu.keystr(self.keys)

    @property
    def is_structural(self) -> bool:
        """Whether a container or a non-array leaf changed, rather than an array's type."""
        return "structure" in self.changes or "static" in self.changes

    def __repr__(self) -> str:
        return f"Drift({self.path or '<root>'}: {self.before} -> {self.after})"


class Change(NamedTuple):
    """An array whose type differs, and its position among the flattened leaves."""

    position: int
    before: LeafType
    after: LeafType


@dataclasses.dataclass(frozen=True)
class Comparison:
    """A flattened tree, and how it differs from the tree that it should match.

    Paths are slow to compute for large trees, so only `drifts` computes them.

    Attributes:
        changes: The arrays whose type differs, if the two trees have the same structure.
        mismatches: Every difference, if the structure or a leaf that is not an array differs.
    """

    leaves: list[Leaf]
    treedef: PyTreeDef
    changes: list[Change]
    mismatches: list[Drift]
    tree: PyTree
    root: str

    def drifts(self, changes: list[Change] | None = None) -> list[Drift]:
        if self.mismatches:
            return self.mismatches
        changes = self.changes if changes is None else changes
        if not changes:
            return []
        paths = paths_at(self.tree, self.leaves, {change.position for change in changes})
        return [_type_drift(paths[i], old, new, self.root) for i, old, new in changes]

    def retarget(self, target: Callable[[Change], LeafType]) -> "Comparison":
        """Returns a comparison in which each changed leaf should have `target(change)`."""
        changes = (Change(c.position, target(c), c.after) for c in self.changes)
        return dataclasses.replace(self, changes=[c for c in changes if differ(c.before, c.after)])


def compare(before: PyTree, after: PyTree, root: str = "") -> Comparison:
    old_leaves, old_treedef = jtu.tree_flatten(before)
    leaves, treedef = jtu.tree_flatten(after)
    changes = _changes(old_leaves, leaves) if old_treedef == treedef else None
    if changes is None:
        return Comparison(leaves, treedef, [], list(_walk(before, after, root)), after, root)
    return Comparison(leaves, treedef, changes, [], after, root)


ChooseDtype = Callable[[int, DType], DType | None]


def compare_dtypes(tree: PyTree, choose: ChooseDtype, root: str = "") -> Comparison:
    """Compares `tree` with a copy that has the dtypes from `choose(position, dtype)`."""
    leaves, treedef = jax.tree.flatten(tree)
    changes = []
    for position, leaf in enumerate(leaves):
        aval = aval_of(leaf)
        dtype = None if aval is None else choose(position, aval.dtype)
        if aval is not None and dtype is not None and dtype != aval.dtype:
            own = type_of(leaf)
            target = dataclasses.replace(own, dtype=dtype, weak_type=False)
            changes.append(Change(position, target, own))
    return Comparison(leaves, treedef, changes, [], tree, root)


def diff(before: PyTree, after: PyTree) -> tuple[Drift, ...]:
    """Lists every place where two trees differ in type or structure.

    The values of arrays are never compared.

    Args:
        before: A tree whose leaves are arrays, tracers, scalars, `ShapeDtypeStruct`s or other
            objects.
        after: The tree to compare it with.

    Returns:
        A `Drift` for each difference. It is empty if `jit` and `lax` see the same types in both.

    Examples:
        >>> ss.diff({"n": jnp.int32(0), "w": 1.0}, {"n": jnp.float32(0.5), "w": 2.0})
        (Drift(['n']: int32[] -> float32[]),)
    """
    return tuple(compare(before, after).drifts())


def differ(before: LeafType, after: LeafType) -> bool:
    return before != after or on_other_meshes(before, after)


def on_other_meshes(a: LeafType, b: LeafType) -> bool:
    """Whether both types have a mesh, and JAX tells them apart. That takes explicit axes."""
    if a.mesh is None or b.mesh is None:
        return False
    meshes = a.mesh.abstract_mesh, b.mesh.abstract_mesh
    return meshes[0] != meshes[1] and any(mesh.explicit_axes for mesh in meshes)


def same_static(a: Leaf, b: Leaf) -> bool:
    if is_traceable(a) and is_traceable(b):  # Tokens and refs have types, but no values.
        return a is b or jax.typeof(a) == jax.typeof(b)
    try:
        return a is b or (type(a) is type(b) and bool(a == b))
    except (TypeError, ValueError):
        return False


def _changes(old_leaves: list[Leaf], new_leaves: list[Leaf]) -> list[Change] | None:
    """Returns the arrays whose type changed, or `None` if any other leaf changed."""
    changes = []
    # Large trees repeat a few types, so results are cached by the ids of the avals. Each entry
    # keeps its avals alive, so that their ids are not reused.
    seen: dict[tuple[int, int], tuple[LeafType, LeafType, bool, ShapedArray, ShapedArray]] = {}
    for position, (old, new) in enumerate(zip(old_leaves, new_leaves, strict=True)):
        if old is new:
            continue
        old_aval = aval_of(old)
        new_aval = aval_of(new)
        if old_aval is None or new_aval is None:
            if not same_static(old, new):
                return None
        elif old_aval is not new_aval and old_aval != new_aval:
            pair = id(old_aval), id(new_aval)
            if pair not in seen or not old_aval.sharding.mesh.empty:
                before = type_of(old)
                after = type_of(new)
                seen[pair] = before, after, differ(before, after), old_aval, new_aval
            before, after, differs, _, _ = seen[pair]
            if differs:
                changes.append(Change(position, before, after))
    return changes


def _type_drift(keys: KeyPath, before: LeafType, after: LeafType, root: str) -> Drift:
    return Drift(keys, before, after, _aspects(before, after, on_other_meshes(before, after)), root)


@functools.lru_cache(maxsize=64)  # Large trees repeat a few changes.
def _aspects(before: LeafType, after: LeafType, other_mesh: bool) -> tuple[str, ...]:
    return tuple(
        name
        for name in _LISTED
        if ASPECTS[name](before) != ASPECTS[name](after) or (other_mesh and name == "sharding")
    )


_ABSENT = object()
_ARRAYS = jax.Array | np.ndarray | jax.ShapeDtypeStruct


def _walk(before: PyTree, after: PyTree, root: str) -> Iterator[Drift]:
    """Yields the smallest subtrees that differ. It does not recurse, since trees can be deep."""
    stack: list[tuple[KeyPath, PyTree, PyTree]] = [((), before, after)]
    while stack:
        keys, old, new = stack.pop()
        if old is new:
            continue
        if old is _ABSENT or new is _ABSENT:
            yield Drift(keys, describe(old), describe(new), ("structure",), root)
        elif not jtu.all_leaves((old, new)):
            children = yield from _compare_nodes(keys, old, new, root)
            stack.extend(reversed(children))
        else:
            changes = _changes([old], [new])
            if changes is None:
                yield Drift(keys, *_told_apart(old, new), ("static",), root)
            elif changes:
                yield _type_drift(keys, changes[0].before, changes[0].after, root)


def _told_apart(old: PyTree, new: PyTree) -> tuple[LeafType | str, LeafType | str]:
    """Describes two nodes, and adds what it takes to keep them from reading the same."""
    before = describe(old)
    after = describe(new)
    if before != after:
        return before, after
    if type(old) is type(new):
        return f"{before} at {id(old):#x}", f"{after} at {id(new):#x}"
    homes = [f"{type(x).__module__}.{type(x).__qualname__}" for x in (old, new)]
    if homes[0] == homes[1]:  # The class was defined again, as when a notebook's cell is rerun.
        homes = [f"{homes[0]} at {id(type(x)):#x}" for x in (old, new)]
    return f"{before} (class {homes[0]})", f"{after} (class {homes[1]})"


def _compare_nodes(
    keys: KeyPath, old: PyTree, new: PyTree, root: str
) -> Generator[Drift, None, list[tuple[KeyPath, PyTree, PyTree]]]:
    """Yields the drift of one level, if any, and returns the children to compare next."""
    old_items, old_def = one_level(old)
    new_items, new_def = one_level(new)
    if old_def == new_def:
        return [(keys + k, a, b) for (k, a), (_, b) in zip(old_items, new_items, strict=True)]
    if type(old) is not type(new) or isinstance(old, list | tuple):
        yield Drift(keys, *_told_apart(old, new), ("structure",), root)
        return []
    olds = dict(old_items)
    news = dict(new_items)
    if list(olds) == list(news):
        fields = _changed_fields(old, new, {key_name(key) for (key,) in olds})
        for name, texts in fields.items():
            yield Drift((*keys, jtu.GetAttrKey(name)), *texts, ("static",), root)
        if not fields:
            texts = [
                f"{type(old).__name__}({_brief.repr(x.node_data()[1])})" for x in (old_def, new_def)
            ]
            yield Drift(keys, texts[0], texts[1], ("structure",), root)
    elif olds.keys() == news.keys():
        orders = (f"keys ordered {_brief.repr([jtu.keystr(k) for k in d])}" for d in (olds, news))
        yield Drift(keys, next(orders), next(orders), ("structure",), root)
    return [(keys + k, olds.get(k, _ABSENT), news.get(k, _ABSENT)) for k in olds | news]


def _changed_fields(old: PyTree, new: PyTree, children: set[object]) -> dict[str, tuple[str, str]]:
    """Describes both values of each public attribute that differs, and is no child of the node."""
    changed = {}
    for name in (*getattr(old, "__dict__", ()), *getattr(old, "__dataclass_fields__", ())):
        a, b = getattr(old, name, None), getattr(new, name, None)
        if not (name in children or name.startswith("_")) and _is_other_static(a, b):
            texts = _brief.repr(a), _brief.repr(b)
            changed[name] = texts if texts[0] != texts[1] else _told_apart(a, b)
    return changed


def _is_other_static(a: object, b: object) -> bool:
    try:
        has_arrays = any(isinstance(x, _ARRAYS) for x in jax.tree.leaves((a, b)))
        return not (has_arrays or a is b or a == b)
    except (TypeError, ValueError):  # JAX could not compare it either, or cannot flatten it.
        return False


def describe(node: PyTree) -> LeafType | str:
    if node is _ABSENT:
        return "absent"
    if node is None:
        return "None"
    if not jtu.all_leaves([node]):
        return f"{type(node).__name__} of {len(one_level(node)[0])}"
    if aval_of(node) is not None:
        return type_of(node)
    if callable(node) and hasattr(node, "__name__"):
        return f"<function {node.__name__}>"
    return _brief.repr(node)
