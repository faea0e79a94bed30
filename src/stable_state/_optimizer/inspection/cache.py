"""Remembering something about an optimizer for as long as that optimizer lives."""

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ..._core.pytrees.types import Optimizer

T = TypeVar("T")


class PerOptimizer(Generic[T]):
    """Keeps one value for each optimizer. The value must not refer to the optimizer strongly.

    An optimizer is identified by its functions, since a tuple can have no weak reference. Their ids
    are used because an optimizer object need not be hashable.
    """

    def __init__(self, create: Callable[[Optimizer], T]) -> None:
        self._create = create
        self._entries: dict[tuple[int, ...], tuple[T, list[weakref.ref[Any]]]] = {}

    def of(self, tx: Optimizer) -> T:
        owners: list[Any] = [getattr(method, "__self__", method) for method in (tx.init, tx.update)]
        if not all(type(owner).__weakrefoffset__ for owner in owners):
            return self._create(tx)
        key = tuple(id(owner) for owner in owners)
        entries = self._entries
        if key not in entries:
            references = [weakref.ref(owner, lambda _: entries.pop(key, None)) for owner in owners]
            entries[key] = self._create(tx), references
        return entries[key][0]
