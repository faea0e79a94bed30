"""Letting mask and label functions see the user's own leaves.

The inner optimizer runs on promoted floats, with `None` for frozen leaves, and optax passes that
tree to the user's mask. A rule such as "freeze what is bfloat16" would then see the wrong model.

optax has no hook for this: it keeps the mask in a closure. So we search the optimizer's closures
once, and while the inner optimizer runs, we replace each mask by a wrapper that restores the user's
leaves. Copying the closures instead was tried. It loses whatever the optimizer writes to a copied
dict or object, and it cannot reach through a `jit`. Masks that the search does not find are
reported by `probes`.
"""

import contextlib
import dataclasses
import functools
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from .._cast.enforce import is_narrower
from .._cast.leaves import astype
from .._compat import TracingFlag
from .._core.tracing import Failure, attempt
from .._core.trees import by_path, none_paths, with_leaves
from .._core.types import Leaf, Optimizer, dtype_of, is_python_scalar

Mask = Callable[[PyTree], PyTree]

# A longer container holds data and not optimizers, so it is not searched.
_LONGEST_CONTAINER = 1_000
# optax's closures hold schedules under these names. A schedule may close over a whole dataset.
_SCHEDULES = {"step_size_fn", "learning_rate", "schedule"}

_swapping = threading.RLock()
_shown_dtypes = TracingFlag()


class OwnLeaves(NamedTuple):
    """The user's arrays and scalars, by path."""

    leaves: dict[KeyPath, Leaf]

    def call(self, mask: Mask, tree: PyTree) -> PyTree:
        """Calls `mask` on `tree`, with the user's dtypes and with the frozen leaves put back."""
        arrays = jax.tree.map_with_path(self._in_own_dtype, tree)
        frozen = {keys: self.leaves[keys] for keys in none_paths(tree) if keys in self.leaves}
        own = {keys: self.leaves.get(keys) for keys in by_path(tree)}
        floats = with_leaves(arrays, {k: x for k, x in own.items() if is_python_scalar(x)})
        if not frozen and floats is arrays:
            return mask(arrays)
        with_frozen = attempt(lambda: mask(with_leaves(floats, frozen)))
        without_frozen = attempt(lambda: mask(floats)) if frozen else with_frozen
        if isinstance(with_frozen, Failure):  # The mask may be written for float arrays alone.
            return mask(arrays) if isinstance(without_frozen, Failure) else without_frozen
        # The result for a frozen leaf only affects the state's structure. Saved states have what
        # the mask says of `None` in that place, so that is what is used.
        of_none = {} if isinstance(without_frozen, Failure) else by_path(without_frozen)
        return with_leaves(with_frozen, {keys: of_none.get(keys) for keys in frozen})

    def _in_own_dtype(self, keys: KeyPath, leaf: Leaf) -> Leaf:
        own, promoted = dtype_of(self.leaves.get(keys)), dtype_of(leaf)
        if own is None or promoted is None or not is_narrower(own, promoted):
            return leaf
        return astype(leaf, own)


class _Variable(NamedTuple):
    """A closure variable of optax's. The reference is weak, so the optimizer can be freed."""

    function: weakref.ref[types.FunctionType]
    position: int
    is_factory: bool  # `inject_hyperparams` builds its optimizer anew on each call.


@dataclasses.dataclass
class Masks:
    """Where an optimizer keeps its mask functions.

    Attributes:
        variables: The closure variables that hold a mask, or a function that builds an optimizer.
        has_foreign_code: Whether any of the optimizer is neither optax's nor ours. Such code may
            hide more masks, or look at dtypes itself.
    """

    variables: list[_Variable] = dataclasses.field(default_factory=list)
    has_foreign_code: bool = False

    @classmethod
    def of(cls, tx: Optimizer) -> "Masks":
        masks, pending, seen = cls(), [tx.init, tx.update], {}
        while pending:
            value = pending.pop()
            if id(value) not in seen:
                seen[id(value)] = value
                pending.extend(masks._search(value))
        return masks

    @contextlib.contextmanager
    def shown(self, get_own: Callable[[], OwnLeaves]) -> Iterator[None]:
        """Makes these masks see the user's own leaves, in this thread and within this block."""
        if not self.variables:
            yield
            return
        own = get_own()
        with _swapping, contextlib.ExitStack() as stack:
            if self.has_foreign_code:
                # It may hold a `jit`, which must not reuse this trace for other dtypes.
                dtypes = tuple(map(dtype_of, own.leaves.values()))
                stack.enter_context(_shown_dtypes.set(str(hash(dtypes))))
            self._swap(own, stack, set())
            yield

    def _swap(self, own: OwnLeaves, stack: contextlib.ExitStack, swapped: set[int]) -> None:
        thread = threading.get_ident()

        def call_mask(mask: Mask, tree: PyTree) -> PyTree:
            return own.call(mask, tree) if threading.get_ident() == thread else mask(tree)

        def call_factory(
            factory: Callable[..., Optimizer], /, *args: object, **kwargs: object
        ) -> Optimizer:
            tx = factory(*args, **kwargs)
            if threading.get_ident() == thread:
                Masks.of(tx)._swap(own, stack, swapped)
            return tx

        for reference, position, is_factory in self.variables:
            closure = getattr(reference(), "__closure__", None)
            if closure is None or id(closure[position]) in swapped:
                continue
            cell = closure[position]
            swapped.add(id(cell))
            stack.callback(setattr, cell, "cell_contents", cell.cell_contents)
            call = call_factory if is_factory else call_mask
            cell.cell_contents = functools.partial(call, cell.cell_contents)

    def _search(self, value: Any) -> Iterable[object]:
        """Notes what `value` is, and returns the objects in it that may lead to a mask."""
        if isinstance(value, types.FunctionType):
            return self._search_function(value)
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, tuple | list | dict):
            if len(value) > _LONGEST_CONTAINER:
                self.has_foreign_code = True
                return ()
            return value.values() if isinstance(value, dict) else value
        if isinstance(value, type | types.ModuleType):
            return ()
        attributes = getattr(value, "__dict__", {})
        if callable(value):
            self.has_foreign_code = True
            return attributes.values()  # A `jit` has the function that it wraps among them.
        is_optimizer = all(n in attributes or hasattr(type(value), n) for n in ("init", "update"))
        return attributes.values() if is_optimizer else ()

    def _search_function(self, function: types.FunctionType) -> list[object]:
        package = str(function.__globals__.get("__name__")).partition(".")[0]
        if package == "stable_state":
            return [getattr(function, "stabilized", ())[:1]]
        if package != "optax":
            self.has_foreign_code = True
        found: list[object] = [function.__defaults__, function.__kwdefaults__]
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for position, (name, cell) in enumerate(cells):
            try:
                value = cell.cell_contents
            except ValueError:  # The variable was never assigned.
                continue
            # `partition`, `masked` and `inject_hyperparams` hold their arguments under these names.
            if package != "optax" or not callable(value):
                found.append(value)
            elif name == "param_labels" or (name == "mask" and _is_mask_function(value)):
                self.variables.append(_Variable(weakref.ref(function), position, False))
            elif name == "inner_factory":
                self.variables.append(_Variable(weakref.ref(function), position, True))
                found.append(value)
            elif name not in _SCHEDULES:
                found.append(value)
        return found


def _is_mask_function(mask: PyTree) -> bool:
    """optax takes a callable module whose leaves are booleans for a mask, not for a function."""
    leaves = jax.tree.leaves(mask)
    return bool(leaves) and all(map(callable, leaves))
