"""Two trees to `Drift` records."""

import contextlib
import dataclasses
import gc
import reprlib
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import jax
import jax.tree_util as jtu
from jaxtyping import PyTree

from .types import LeafType, aval_of, is_traceable, type_of

Keys = tuple[Any, ...]

_ASPECTS = {
    "dtype": "dtype",
    "weak_type": "weak_type",
    "shape": "shape",
    "sharding": "spec",
    "varying": "varying",
}
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80


@dataclasses.dataclass(frozen=True, slots=True, repr=False)
class Drift:
    """One place where two trees differ.

    Attributes:
        keys: The place, as `jax.tree_util` key entries. `path` spells it out.
        before: The type of an array leaf (`.shape`, `.dtype`, `.weak_type`), or a short
            description of anything else.
        after: Likewise.
        changes: Some of `"dtype"`, `"weak_type"`, `"shape"`, `"sharding"` and `"varying"`;
            or one of `"structure"`, `"static"` (a non-array leaf) and `"placement"`.
        root: What the tree is called in messages, such as `"carry"`.
    """

    keys: Keys
    before: LeafType | str
    after: LeafType | str
    changes: tuple[str, ...]
    root: str = ""

    @property
    def path(self) -> str:
        return self.root + jtu.keystr(self.keys)

    def __repr__(self) -> str:
        return f"Drift({self.path or '<root>'}: {self.before} -> {self.after})"


class Change(NamedTuple):
    """An array leaf whose type differs, by its position among the flattened leaves."""

    position: int
    before: LeafType
    after: LeafType


@dataclasses.dataclass(frozen=True)
class Comparison:
    """A flattened tree, and how it differs from the tree that it should match.

    Paths cost more than types, so they are worked out only when `drifts` is called.
    """

    leaves: list[Any]
    treedef: Any
    changes: list[Change]
    # Non-empty when the structure or a non-array leaf differs, and then holds every drift.
    mismatches: list[Drift]
    tree: PyTree
    root: str

    def drifts(self, changes: list[Change] | None = None) -> list[Drift]:
        if self.mismatches:
            return self.mismatches
        changes = self.changes if changes is None else changes
        if not changes:
            return []
        with _collector_paused():
            paths = jtu.tree_leaves_with_path(self.tree)
            drifts = [_type_drift(paths[i][0], old, new, self.root) for i, old, new in changes]
            del paths  # or the collector would wake to them
        return drifts

    def retarget(self, target: Callable[[Change], LeafType]) -> "Comparison":
        """The same comparison, with each changed leaf held to `target(change)` instead."""
        changes = (Change(c.position, target(c), c.after) for c in self.changes)
        return dataclasses.replace(self, changes=[c for c in changes if c.before != c.after])


def compare(before: PyTree, after: PyTree, root: str = "") -> Comparison:
    old_leaves, old_treedef = jtu.tree_flatten(before)
    leaves, treedef = jtu.tree_flatten(after)
    changes = _changes(old_leaves, leaves) if old_treedef == treedef else None
    if changes is None:
        return Comparison(leaves, treedef, [], list(_walk(before, after, root)), after, root)
    return Comparison(leaves, treedef, changes, [], after, root)


def diff(before: PyTree, after: PyTree) -> tuple[Drift, ...]:
    """Lists every place where the type or structure of two trees differs.

    Array values are never compared. Leaves may be arrays, tracers, scalars,
    `ShapeDtypeStruct`s or non-array objects.

    >>> ss.diff({"n": jnp.int32(0), "w": 1.0}, {"n": jnp.float32(0.5), "w": 2.0})
    (Drift(['n']: int32[] -> float32[]),)
    """
    with _collector_paused():
        return tuple(compare(before, after).drifts())


def one_level(node: PyTree) -> tuple[list[tuple[Keys, Any]], Any]:
    """The children of `node` with their keys, and the treedef of that level alone."""
    visits = iter([False])  # the first node asked about is `node` itself
    return jtu.tree_flatten_with_path(node, is_leaf=lambda _: next(visits, True))


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Paths are small objects with no cycles. Collecting among them would double the time."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _changes(old_leaves: list[Any], new_leaves: list[Any]) -> list[Change] | None:
    """The leaves whose type changed, or `None` if a non-array leaf did."""
    changes = []
    # Big trees repeat a few types. Each entry holds its avals, so their ids stay theirs.
    seen: dict[tuple[int, int], tuple[Any, ...]] = {}
    for position, (old, new) in enumerate(zip(old_leaves, new_leaves, strict=True)):
        if old is new:
            continue
        old_aval, new_aval = aval_of(old), aval_of(new)
        if old_aval is None or new_aval is None:
            if not _same_static(old, new):
                return None
        elif old_aval is not new_aval and old_aval != new_aval:
            pair = id(old_aval), id(new_aval)
            if pair not in seen or not old_aval.sharding.mesh.empty:
                seen[pair] = type_of(old), type_of(new), old_aval, new_aval
            before, after, _, _ = seen[pair]
            if before != after:
                changes.append(Change(position, before, after))
    return changes


def _type_drift(keys: Keys, before: LeafType, after: LeafType, root: str) -> Drift:
    changes = [k for k, name in _ASPECTS.items() if getattr(before, name) != getattr(after, name)]
    return Drift(keys, before, after, tuple(changes), root)


def _same_static(a: Any, b: Any) -> bool:
    if is_traceable(a) and is_traceable(b):  # tokens and refs have types, but no values
        return jax.typeof(a) == jax.typeof(b)
    try:
        return a is b or (type(a) is type(b) and bool(a == b))
    except (TypeError, ValueError):
        return False


_ABSENT = object()


def _walk(before: PyTree, after: PyTree, root: str) -> Iterator[Drift]:
    """Descends to the smallest differing subtrees. No recursion, since trees can be deep."""
    stack: list[tuple[Keys, Any, Any]] = [((), before, after)]
    while stack:
        keys, old, new = stack.pop()
        if old is new:
            continue
        if old is _ABSENT or new is _ABSENT:
            yield Drift(keys, _describe(old), _describe(new), ("structure",), root)
        elif not jtu.all_leaves((old, new)):
            children = yield from _compare_nodes(keys, old, new, root)
            stack.extend(reversed(children))
        elif (changes := _changes([old], [new])) is None:
            yield Drift(keys, _describe(old), _describe(new), ("static",), root)
        elif changes:
            yield _type_drift(keys, changes[0].before, changes[0].after, root)


def _compare_nodes(
    keys: Keys, old: Any, new: Any, root: str
) -> Generator[Drift, None, list[tuple[Keys, Any, Any]]]:
    """Yields the drift of one level, if any, and returns the children to compare next."""
    (old_items, old_def), (new_items, new_def) = one_level(old), one_level(new)
    if old_def == new_def:
        return [(keys + k, a, b) for (k, a), (_, b) in zip(old_items, new_items, strict=True)]
    if type(old) is not type(new) or isinstance(old, list | tuple):
        yield Drift(keys, _describe(old), _describe(new), ("structure",), root)
        return []
    olds, news = dict(old_items), dict(new_items)
    if list(olds) == list(news):
        yield Drift(keys, *_static_fields(old, new, old_def, new_def), ("structure",), root)
    elif olds.keys() == news.keys():
        orders = (f"keys ordered {_brief.repr([jtu.keystr(k) for k in d])}" for d in (olds, news))
        yield Drift(keys, next(orders), next(orders), ("structure",), root)
    return [(keys + k, olds.get(k, _ABSENT), news.get(k, _ABSENT)) for k in olds | news]


def _static_fields(old: Any, new: Any, old_def: Any, new_def: Any) -> tuple[str, str]:
    """Describes two nodes of one class by the static data in which they differ."""
    names = []
    if dataclasses.is_dataclass(old):
        children = {getattr(key, "name", None) for (key,), _ in one_level(old)[0]}
        names = [f.name for f in dataclasses.fields(old) if f.name not in children]
        names = [n for n in names if getattr(old, n, None) != getattr(new, n, None)]

    def describe(node: Any, treedef: Any) -> str:
        fields = ", ".join(f"{n}={_brief.repr(getattr(node, n, None))}" for n in names)
        return f"{type(node).__name__}({fields or _brief.repr(treedef.node_data()[1])})"

    return describe(old, old_def), describe(new, new_def)


def _describe(node: Any) -> LeafType | str:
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
