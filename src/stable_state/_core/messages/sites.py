"""Finding source lines, and telling the user's code from libraries and from JAX."""

import dis
import enum
import functools
import inspect
import itertools
import linecache
import sysconfig
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import PurePath
from typing import NamedTuple

import jax
from jax.extend.core import JaxprEqn

from .. import compat


class Owner(enum.Enum):
    MACHINERY = enum.auto()  # JAX, the standard library and this package
    LIBRARY = enum.auto()
    USER = enum.auto()


_JAX = PurePath(jax.__file__).parent
_PACKAGE = PurePath(__file__).parents[2]
_STANDARD = PurePath(sysconfig.get_path("stdlib"))
_INSTALLED = {"site-packages", "dist-packages"}


@functools.cache
def owner(file: str) -> Owner:
    path = PurePath(file)
    if path.is_relative_to(_JAX) or path.is_relative_to(_PACKAGE) or file.startswith("<frozen"):
        return Owner.MACHINERY
    if _INSTALLED.intersection(path.parts):
        return Owner.LIBRARY
    return Owner.MACHINERY if path.is_relative_to(_STANDARD) else Owner.USER


def is_in_stabilize(stack: Iterable[str]) -> bool:
    """Whether a stack, given by its files, passes through a wrapped optimizer."""
    return str(_PACKAGE / "_optimizer" / "stabilize.py") in stack


def is_in_an_optimizer(stack: Collection[str]) -> bool:
    libraries = (PurePath(short_name(x)).parts[0] for x in stack if owner(x) is Owner.LIBRARY)
    return is_in_stabilize(stack) or "optax" in libraries


def is_in_bare_optimizer(error: Exception) -> bool:
    stack = files_of_error(error)
    return is_in_an_optimizer(stack) and not is_in_stabilize(stack)


def files_of(equations: tuple[JaxprEqn, ...]) -> set[str]:
    return {frame.file for frame in _frames(equations)}


def files_of_error(error: Exception) -> set[str]:
    return {frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)}


def short_name(file: str) -> str:
    """Shortens a library's file name to start at its package. Other names are left alone."""
    parts = PurePath(file).parts
    start = max((i + 1 for i, part in enumerate(parts) if part in _INSTALLED), default=0)
    return str(PurePath(*parts[start:]))


def user_stacklevel() -> int:
    """Returns the `stacklevel` that makes a warning point at the user's nearest line."""
    owners = []
    frame = inspect.currentframe()
    while frame is not None:
        owners.append(owner(frame.f_code.co_filename))
        frame = frame.f_back
    return next((owners.index(o) for o in (Owner.USER, Owner.LIBRARY) if o in owners), 1)


class Line(NamedTuple):
    file: str
    number: int
    text: str


class Site(NamedTuple):
    """A source line. If it is in a library, `user_line` is the user's line that led to it."""

    line: Line
    user_line: Line | None = None


class _Frame(NamedTuple):
    file: str
    number: int
    function: str

    @property
    def is_machinery(self) -> bool:
        return owner(self.file) is Owner.MACHINERY


def site_of(equations: tuple[JaxprEqn, ...]) -> Site | None:
    """Returns where an equation was written, given it and the equations that enclose it."""
    return _site(_frames(equations))


def current_site() -> Site | None:
    return _site(_current_frames())


def current_call() -> tuple[object, int] | None:
    """Identifies the user's innermost call. Two calls on one line are told apart."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    found = (
        f for o in (Owner.USER, Owner.LIBRARY) for f in frames if owner(f.f_code.co_filename) is o
    )
    return next(((frame.f_code, frame.f_lasti) for frame in found), None)


def is_ours(file: str) -> bool:
    return PurePath(file).is_relative_to(_PACKAGE)


def is_called_by_us() -> bool:
    """Whether the JAX function that is running was called from this package."""
    files = (frame.file for frame in _current_frames())
    in_jax = itertools.dropwhile(lambda file: not PurePath(file).is_relative_to(_JAX), files)
    return is_ours(next((x for x in in_jax if is_ours(x) or owner(x) is not Owner.MACHINERY), ""))


def _current_frames() -> Iterator[_Frame]:
    for frame, number in traceback.walk_stack(inspect.currentframe()):
        yield _Frame(frame.f_code.co_filename, number, frame.f_code.co_name)


def site_of_return(function: Callable[..., object]) -> Site | None:
    """Returns the function's last `return` line, for a value that no equation computes."""
    function = inspect.unwrap(function)
    while isinstance(function, functools.partial):
        function = inspect.unwrap(function.func)
    code = getattr(function if inspect.isroutine(function) else function.__call__, "__code__", None)
    if code is None:
        return None
    returns = (i.positions for i in dis.get_instructions(code) if i.opname.startswith("RETURN"))
    number = max(code.co_firstlineno, 0, *(at.lineno for at in returns if at and at.lineno))
    return _site([_Frame(code.co_filename, number, code.co_name)])


def refused_call(error: Exception) -> tuple[str, Site] | None:
    """If a loop or a branch raised `error` over a type mismatch, returns its name and line."""
    steps = list(traceback.walk_tb(error.__traceback__))
    frames = [_Frame(f.f_code.co_filename, number, f.f_code.co_name) for f, number in steps]
    if compat.is_refusal_by_equinox(error):
        site = _site(f for f in reversed(frames) if "equinox" not in PurePath(f.file).parts)
        return site and ("equinox.internal.while_loop", site)
    inside = itertools.takewhile(lambda frame: frame.is_machinery, reversed(frames))
    name = compat.refusing_control_flow([frame.function for frame in inside][::-1])
    site = _site(reversed(frames))
    return (name, site) if name and site else None


def is_explicit_cast(equations: tuple[JaxprEqn, ...]) -> bool:
    """Whether the code asked for this conversion, as opposed to an operator promoting."""
    inside = itertools.takewhile(lambda frame: frame.is_machinery, _frames(equations))
    return not compat.CASTS.isdisjoint([frame.function for frame in inside][-3:])


def _site(stack: Iterable[_Frame]) -> Site | None:
    frames = (frame for frame in stack if not frame.is_machinery)
    first = next(frames, None)
    if first is None:
        return None
    if owner(first.file) is Owner.USER:
        return Site(_line(first))
    return Site(_line(first), next((_line(f) for f in frames if owner(f.file) is Owner.USER), None))


def _frames(equations: tuple[JaxprEqn, ...]) -> Iterator[_Frame]:
    """Yields the call stack of an equation, innermost first.

    JAX caches a jaxpr with the stack of its first caller. So each equation's stack is used only up
    to the start of its own trace, and the enclosing equation supplies the rest.
    """
    for eqn in equations:
        stack = eqn.source_info.traceback
        for held in stack.frames if stack else ():
            frame = _Frame(held.file_name, held.line_num, held.function_name)
            if compat.begins_a_trace(frame.function) and frame.is_machinery:
                break
            yield frame


def _line(frame: _Frame) -> Line:
    return Line(frame.file, frame.number, linecache.getline(frame.file, frame.number).strip())
