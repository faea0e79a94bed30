"""Finding out what an optimizer is made of. optax keeps its parts in closures, and nowhere else."""

import dataclasses
import functools
import types
import weakref
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import jax
from jaxtyping import PyTree

from ..._core.pytrees.types import Optimizer, aval_of, is_inexact, is_python_scalar
from .cache import PerOptimizer

# A longer container holds data and not optimizers, so it is not searched.
_LONGEST_CONTAINER = 1_000
# optax's closures hold schedules under these names. A schedule may close over a whole dataset.
_SCHEDULES = {"step_size_fn", "learning_rate", "schedule"}
# optax calls the functions that it holds under these names on the parameters or the gradients.
_MASKS = {"mask", "param_labels", "weight_decay_mask", "weight_dimension_numbers"}


class Variable(NamedTuple):
    """A closure variable of optax's. The reference is weak, so the optimizer can be freed."""

    function: weakref.ref[types.FunctionType]
    position: int
    is_factory: bool  # `inject_hyperparams` builds its optimizer anew on each call.


@dataclasses.dataclass
class Parts:
    """What was found in an optimizer.

    Attributes:
        masks: The variables that hold a mask function, or a function that builds an optimizer.
        stages: The names of optax's functions that built it, such as `"scale_by_adam"`.
        nested_options: The options of each `stabilize` inside it.
        has_foreign_code: Whether any of it is neither optax's nor ours. Such code may hide more
            masks, or look at dtypes itself.
    """

    masks: list[Variable] = dataclasses.field(default_factory=list)
    stages: set[str] = dataclasses.field(default_factory=set)
    nested_options: list[Any] = dataclasses.field(default_factory=list)
    has_foreign_code: bool = False

    @classmethod
    def search(cls, tx: Optimizer) -> "Parts":
        parts = cls()
        pending = [tx.init, tx.update]
        visited = {}  # It keeps each object alive, so that its id is not reused.
        while pending:
            value = pending.pop()
            if id(value) not in visited:
                visited[id(value)] = value
                pending.extend(parts._visit(value))
        return parts

    def visible_structure(self, params: PyTree) -> Hashable:
        """Returns what the optimizer may learn from `params`, beyond the floats' paths and types.

        A cache about the optimizer needs this in its key. optax's own code looks at nothing more.
        """
        if not self.masks and not self.has_foreign_code:
            return None
        leaves, treedef = jax.tree.flatten(params)
        others = [x for x in leaves if not is_inexact(x) or is_python_scalar(x)]
        return treedef, tuple(x if isinstance(x, str | int | float) else aval_of(x) for x in others)

    def _visit(self, value: Any) -> Iterable[Any]:
        """Notes what `value` is, and returns the objects in it that may lead to further parts."""
        if isinstance(value, types.FunctionType):
            return self._visit_function(value)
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
        return attributes.values() if _is_optimizer(value) else ()

    def _visit_function(self, function: types.FunctionType) -> list[object]:
        package = str(function.__globals__.get("__name__")).partition(".")[0]
        if package == "stable_state":
            stabilized = getattr(function, "stabilized", None)
            if stabilized is None:
                return []
            self.nested_options.append(stabilized.options)
            return [stabilized.inner]
        found: list[object] = [function.__defaults__, function.__kwdefaults__]
        if package == "optax":
            self.stages.add(function.__qualname__.partition(".")[0])
        else:
            self.has_foreign_code = True
            found += _globals_used_by(function)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for position, (name, cell) in enumerate(cells):
            try:
                value = cell.cell_contents
            except ValueError:  # The variable was never assigned.
                continue
            if package != "optax" or not callable(value):
                found.append(value)
            elif name in _MASKS and _is_mask_function(value):
                self.masks.append(Variable(weakref.ref(function), position, is_factory=False))
            elif name == "inner_factory":
                self.masks.append(Variable(weakref.ref(function), position, is_factory=True))
                found.append(value)
            elif name not in _SCHEDULES:
                found.append(value)
        return found


parts_of = PerOptimizer(Parts.search).of


def _globals_used_by(function: types.FunctionType) -> list[object]:
    """Returns the optimizers, and the functions of its own module, that `function` names."""
    namespace = function.__globals__
    values = [namespace.get(name) for name in function.__code__.co_names]
    return [
        value
        for value in values
        if _is_optimizer(value)
        or (isinstance(value, types.FunctionType) and value.__globals__ is namespace)
    ]


def _is_optimizer(value: object) -> bool:
    attributes = getattr(value, "__dict__", {})
    return all(name in attributes or hasattr(type(value), name) for name in ("init", "update"))


def _is_mask_function(mask: PyTree) -> bool:
    """optax takes a callable module whose leaves are booleans for a mask, not for a function."""
    leaves = jax.tree.leaves(mask)
    return bool(leaves) and all(callable(leaf) for leaf in leaves)
