"""How a loop's body asks for the loop to be started again, from a wider carry.

The user's code and `lax` both lie between a loop and its body, and between nested loops. So the
messages travel in context variables, which also keep threads apart.
"""

import collections
import contextlib
import contextvars
import dataclasses
import itertools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import jax
from jaxtyping import PyTree

from .._compat import current_trace
from .._core.rules import join_shapes, join_varying, promote_types
from .._core.types import LeafType, type_of


@dataclasses.dataclass(frozen=True)
class Unsettled:
    """What a body returns in place of the carry, so that `lax` refuses the loop with a `TypeError`.

    Raising our own exception from the body would be simpler. But JAX does not cache a trace that
    raised, so the body would be traced on every call, and it never frees the arrays that such a
    trace closed over.

    When the trace is cached, the body does not run. `lax` still rebuilds this node to describe the
    mismatch, so the node reports itself to the loop whenever it is constructed.

    Attributes:
        targets: The types that the initial carry needs, by position.
    """

    targets: tuple[tuple[int, LeafType], ...]

    def __post_init__(self) -> None:
        attempt = _attempt.get()
        if attempt is not None:
            attempt.requests.append(self)


jax.tree_util.register_dataclass(Unsettled, data_fields=[], meta_fields=["targets"])


class History:
    """The types that a loop was widened to, and the histories of the loops in its body.

    Each restart of an outer loop runs its inner loops again. They then start from the types that
    they found before, or nested loops would be traced 2**depth times. Loops are matched by their
    order in the body. That order is reliable only if no `jit` or `cond` lies between, because JAX
    may skip those by using its cache.
    """

    def __init__(self) -> None:
        self.types: dict[int, LeafType] = {}
        self._inner: dict[Hashable, History] = collections.defaultdict(History)

    @staticmethod
    def of_next_loop(init: PyTree) -> "History":
        body = _body.get()
        if body is None or body.trace != current_trace():
            return History()
        return body.history._inner[next(body.loops), jax.tree.structure(init)]

    def targets_for(self, init: PyTree) -> dict[int, LeafType]:
        """Joins the remembered types with those of `init`, which may have become wider too."""
        leaves = jax.tree.leaves(init) if self.types else []
        return {
            i: join_shapes(join_varying(promote_types(type_of(leaves[i]), old), old), old)
            for i, old in self.types.items()
        }

    @contextlib.contextmanager
    def attempt(self) -> Iterator[list[Unsettled]]:
        """Surrounds one call to `lax`, and yields the list of the body's requests."""
        attempt = _Attempt(self, [])
        token = _attempt.set(attempt)
        try:
            yield attempt.requests
        finally:
            _attempt.reset(token)

    @staticmethod
    @contextlib.contextmanager
    def inside_body() -> Iterator[None]:
        """Surrounds one call to the user's function."""
        attempt = _attempt.get()
        history = History() if attempt is None else attempt.history
        token = _body.set(_BodyCall(history, current_trace(), itertools.count()))
        try:
            yield
        finally:
            _body.reset(token)


class _Attempt(NamedTuple):
    history: History
    requests: list[Unsettled]


class _BodyCall(NamedTuple):
    history: History
    trace: object
    loops: Iterator[int]


_attempt = contextvars.ContextVar[_Attempt | None]("attempt", default=None)
_body = contextvars.ContextVar[_BodyCall | None]("body", default=None)
