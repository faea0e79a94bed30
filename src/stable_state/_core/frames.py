"""Whose code a stack frame belongs to."""

import enum
import functools
import inspect
import sysconfig
from pathlib import PurePath

import jax


class Owner(enum.Enum):
    MACHINERY = enum.auto()  # JAX, the standard library and this package
    LIBRARY = enum.auto()
    USER = enum.auto()


_JAX = PurePath(jax.__file__).parent
_PACKAGE = PurePath(__file__).parent.parent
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


def short_name(file: str) -> str:
    """A library's file from its package down; anything else as it is."""
    parts = PurePath(file).parts
    start = max((i + 1 for i, part in enumerate(parts) if part in _INSTALLED), default=0)
    return str(PurePath(*parts[start:]))


def user_stacklevel() -> int:
    """The `stacklevel` at which the caller's warning points at the user's nearest line."""
    owners = []
    frame = inspect.currentframe()
    while frame is not None:
        owners.append(owner(frame.f_code.co_filename))
        frame = frame.f_back
    return next((owners.index(o) for o in (Owner.USER, Owner.LIBRARY) if o in owners), 1)
