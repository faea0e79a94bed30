"""How a loop's body asks for the loop to be started again, from a wider carry.

`lax` lies between a loop and its body, so the request travels in a context variable, which also
keeps threads apart.
"""

import contextlib
import contextvars
import dataclasses

import jax

from .._core.pytrees.types import LeafType
from .._core.tracing.modes import holding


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
        _requests.get([]).append(self)


jax.tree_util.register_dataclass(Unsettled, data_fields=[], meta_fields=["targets"])

_requests = contextvars.ContextVar[list[Unsettled]]("restart requests")


def collecting_restarts() -> contextlib.AbstractContextManager[list[Unsettled]]:
    """Surrounds one call to `lax`, and yields the list of its body's requests."""
    return holding(_requests, [])


def is_restart_requested() -> bool:
    return bool(_requests.get([]))
