"""Showing mask and label functions the user's own leaves.

The inner optimizer runs on promoted floats, with `None` for frozen leaves. optax hands that
tree to the user's mask, so a rule such as "freeze what is bfloat16" would see the wrong model.
optax has no hook there, so the closures that lead to a mask are copied, with the mask wrapped.
The user's optimizer is left as it is.
"""

import copy
import functools
import types
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from .._cast.enforce import is_narrower
from .._cast.leaves import astype
from .._core.tracing import Failure, attempt
from .._core.trees import by_path, none_paths, with_leaves
from .._core.types import Leaf, dtype_of, is_python_scalar

Mask = Callable[[PyTree], PyTree]
Part = TypeVar("Part")


class OwnLeaves(NamedTuple):
    """The user's arrays and scalars, by path."""

    leaves: dict[KeyPath, Leaf]

    def shown_to(self, mask: Mask) -> Mask:
        def narrowed(keys: KeyPath, leaf: Leaf) -> Leaf:
            dtype, seen = dtype_of(self.leaves.get(keys)), dtype_of(leaf)
            if dtype is None or seen is None or not is_narrower(dtype, seen):
                return leaf
            return astype(leaf, dtype)

        def shown(tree: PyTree) -> PyTree:
            arrays = jax.tree.map_with_path(narrowed, tree)
            hidden = {keys: self.leaves[keys] for keys in none_paths(tree) if keys in self.leaves}
            own = {keys: self.leaves.get(keys) for keys in by_path(tree)}
            floats = with_leaves(arrays, {k: x for k, x in own.items() if is_python_scalar(x)})
            if not hidden and floats is arrays:
                return mask(arrays)
            whole = attempt(lambda: mask(with_leaves(floats, hidden)))
            # A frozen leaf's own verdict only shapes the state's tree. It is what the mask
            # says of `None`, if anything, as in every saved state.
            partial = attempt(lambda: mask(floats)) if hidden else whole
            if isinstance(whole, Failure):  # it may be written for float arrays alone
                return mask(arrays) if isinstance(partial, Failure) else partial
            verdicts = {} if isinstance(partial, Failure) else by_path(partial)
            return with_leaves(whole, {keys: verdicts.get(keys) for keys in hidden})

        return shown


def showing(own: OwnLeaves, part: Part) -> Part:
    """`part` of an optimizer, with each mask in it shown `own`. Itself, if it has none."""
    copies: dict[int, tuple[Leaf, Leaf]] = {}

    def visit(value: Leaf) -> Leaf:
        if id(value) not in copies:
            copies[id(value)] = value, value  # a cycle ends here
            copies[id(value)] = value, rebuilt(value)
        return copies[id(value)][1]

    def rebuilt(value: Leaf) -> Leaf:
        if isinstance(value, types.FunctionType):
            return _with_cells(value, functools.partial(variable, value))
        if isinstance(value, types.MethodType):
            holder = visit(value.__self__)
            return value if holder is value.__self__ else types.MethodType(value.__func__, holder)
        if type(value) is functools.partial:
            parts = value.func, value.args, value.keywords
            function, args, keywords = new = visit(parts)
            return value if new is parts else functools.partial(function, *args, **keywords)
        if isinstance(value, tuple | list | dict):
            return _with_items(value, visit)
        if _is_optimizer(value) and hasattr(value, "__dict__"):
            attributes = {name: visit(x) for name, x in vars(value).items()}
            if any(attributes[name] is not x for name, x in vars(value).items()):
                value = copy.copy(value)
                vars(value).update(attributes)
        return value

    def variable(function: types.FunctionType, name: str, value: Leaf) -> Leaf:
        # By these names `masked`, `partition` and `inject_hyperparams` hold their arguments.
        if callable(value) and function.__globals__.get("__name__", "").startswith("optax."):
            if name == "param_labels" or (name == "mask" and _is_mask_function(value)):
                return own.shown_to(value)
            if name == "inner_factory":
                return lambda *args, **kwargs: showing(own, value(*args, **kwargs))
        return visit(value)

    return visit(part)


def _is_mask_function(mask: PyTree) -> bool:
    """As optax has it: a callable module of booleans is a mask, not a function."""
    leaves = jax.tree.leaves(mask)
    return bool(leaves) and all(map(callable, leaves))


def _is_optimizer(value: object) -> bool:
    kind = type(value)
    known = {*getattr(value, "__dict__", ()), *(n for n in ("init", "update") if hasattr(kind, n))}
    return not isinstance(value, type | types.ModuleType) and {"init", "update"} <= known


def _with_cells(function: types.FunctionType, change: Callable[[str, Leaf], Leaf]) -> Leaf:
    old = function.__closure__ or ()
    cells = list(old)
    for position, name in enumerate(function.__code__.co_freevars):
        try:
            value = old[position].cell_contents
        except ValueError:  # a variable that was never assigned
            continue
        if (new := change(name, value)) is not value:
            cells[position] = types.CellType(new)
    if all(a is b for a, b in zip(old, cells, strict=True)):
        return function
    rebuilt = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, tuple(cells)
    )
    rebuilt.__kwdefaults__ = function.__kwdefaults__
    vars(rebuilt).update(vars(function))
    return rebuilt


def _with_items(container: Leaf, change: Callable[[Leaf], Leaf]) -> Leaf:
    old = list(container.values() if isinstance(container, dict) else container)
    if len(old) > 10_000:  # data that a closure holds, not optimizers
        return container
    new = [change(item) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return container
    if isinstance(container, dict):
        return copy.copy(container) | dict(zip(container, new, strict=True))
    return getattr(container, "_make", type(container))(new)
