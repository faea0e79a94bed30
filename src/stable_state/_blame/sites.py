"""From a jaxpr equation to the source line that wrote it."""

import itertools
import linecache
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from .._core.frames import Owner, owner


class Line(NamedTuple):
    file: str
    number: int
    text: str


class Site(NamedTuple):
    """A source line and, if that lies in a library, the user's nearest one."""

    line: Line
    user_line: Line | None = None


_CASTS = {"astype", "_astype", "asarray", "array", "convert_element_type"}


def site_of(equations: tuple[JaxprEqn, ...]) -> Site | None:
    """Where an equation was written, given it and the equations that enclose it."""
    frames = (f for f in _frames(equations) if owner(f.file_name) is not Owner.MACHINERY)
    first = next(frames, None)
    if first is None:
        return None
    if owner(first.file_name) is Owner.USER:
        return Site(_line(first))
    return Site(
        _line(first), next((_line(f) for f in frames if owner(f.file_name) is Owner.USER), None)
    )


def is_explicit_cast(equations: tuple[JaxprEqn, ...]) -> bool:
    """Whether the code asked for this conversion, rather than an operator promoting."""
    inside = itertools.takewhile(
        lambda f: owner(f.file_name) is Owner.MACHINERY, _frames(equations)
    )
    outermost = [frame.function_name for frame in inside][-3:]
    return not _CASTS.isdisjoint(outermost)


def _frames(equations: tuple[JaxprEqn, ...]) -> Iterator[Any]:
    """The stack at an equation, innermost first.

    A jaxpr is cached with the stack of its first caller, so each equation is trusted
    only up to where its own trace began, and the enclosing equation supplies the rest.
    """
    for eqn in equations:
        traceback = eqn.source_info.traceback
        for frame in traceback.frames if traceback else ():
            if "trace_to_" in frame.function_name and owner(frame.file_name) is Owner.MACHINERY:
                break
            yield frame


def _line(frame: Any) -> Line:
    text = linecache.getline(frame.file_name, frame.line_num).strip()
    return Line(frame.file_name, frame.line_num, text)
