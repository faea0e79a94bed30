"""When a `stabilize_loops` block repairs a loop or a branch, and when it leaves it to `lax`.

The outermost one decides for all that are inside it. If each decided for itself, a chain of n
branches would be traced 2**n times, and a loop around a repaired branch would not sum its totals.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

from .messages.errors import DriftError
from .tracing.modes import Mode
from .tracing.trace import discard

T = TypeVar("T")


class Block(NamedTuple):
    """`functions` says whose loops and branches are used. It is `None` outside all of them."""

    on_drift: Any
    functions: Literal["lax", "ours"] | None = None


current_block = Mode[Block | None]("stabilize_loops", None)


def mark_as_refusal(error: Exception) -> None:
    vars(error)["is_refusal_of_types"] = True


def repaired_if_refused(as_it_is: Callable[[], T], repaired: Callable[[], T]) -> T:
    """Calls the first with `lax`'s functions, and if any refuses, the second with ours."""
    block = current_block.get()
    if block is None or block.functions == "lax":
        return as_it_is()
    try:
        with current_block.set(block._replace(functions="lax")):
            return as_it_is()
    except Exception as error:
        refusal = _refusal_behind(error)
        if refusal is None:
            raise
        discard(error)
    try:
        with current_block.set(block._replace(functions="ours")):
            return repaired()
    except DriftError as error:
        error.__context__ = error.__context__ or refusal
        raise
    except Exception as error:
        error.add_note(f"This was raised while stabilize_loops repaired this refusal:\n{refusal}")
        raise


def _refusal_behind(error: BaseException | None) -> BaseException | None:
    """A library may raise an error of its own while it handles the refusal."""
    while error is not None and "is_refusal_of_types" not in vars(error):
        error = error.__cause__ or error.__context__
    return error
