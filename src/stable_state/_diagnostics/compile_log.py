"""Finding the recompiles of a whole program in JAX's own log of compiles and cache misses."""

import contextlib
import contextvars
import logging
import re
import textwrap
import threading
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._core.messages.formatting import MOST_LISTED, shorten, site_lines
from .._core.messages.sites import Site, current_call, current_site, is_called_by_us, is_ours
from .._core.tracing.modes import holding

# These are the messages that the two settings add to JAX's log.
_OF_THE_SETTINGS = re.compile(
    r"Finished |Compiling |TRACING CACHE MISS|.*(persistent|compilation) (compilation )?cache",
    re.IGNORECASE,
)
_MISS = re.compile(
    r"TRACING CACHE MISS.*\n  (?:never seen function:\n    (?P<new>.*) id=\d+|for (?P<old>.*?))"
    r"(?: defined at (?P<place>.*))?(?:\n.*(?:\n(?P<account>(?s:.*)))?)?$"
)
_SHAPES = re.compile(r"now \S*?(\[[\d,]*\]).* and before \S*?(\[[\d,]*\])")
# Flax has JAX leave Linen's own functions out of the log of cache misses.
_OF_LINEN = {"apply", "init", "init_with_output"}
_MADE_ANEW = (
    "One call has now run two functions with this definition, so it seems to be made anew each "
    "time. Define it and jit it only once."
)
_HINT = (
    "If an argument changes, stable_state.watch(function) names the line that changes it. If a "
    "second program is meant, run it once before the block."
)
_UNREADABLE = (
    "assert_no_recompiles cannot read JAX's log, as it missed a recompile of its own there. Either "
    "logging is disabled, or this release of JAX logs in another form."
)


class _Miss(NamedTuple):
    """A function that JAX had to trace.

    Attributes:
        place: The file and the line that define it.
        account: What differs from its closest earlier trace. It is empty if there was none, and
            `None` if JAX does not say.
    """

    place: str
    account: str | None


class _Compile(NamedTuple):
    miss: _Miss | None
    caller: Hashable
    types: tuple[Any, ...]
    shardings: str


class _Log:
    """The compiles of one block, and a report on each function that compiled again."""

    def __init__(self, *, counts_our_functions: bool = False) -> None:
        self.reports: dict[tuple[str, str], str] = {}
        self._counts_our_functions = counts_our_functions
        self._misses: dict[tuple[str, Site | None], _Miss] = {}
        self._compiles: dict[object, list[_Compile]] = {}

    def read(self, record: logging.LogRecord) -> None:
        if found := _MISS.match(str(record.msg)):
            account = textwrap.dedent(found["account"] or "") if found["old"] else ""
            account = re.sub(r"(?<=\S)https://", "\nSee https://", account)
            miss = _Miss(found["place"] or "", account)
            self._misses[found["new"] or found["old"], current_site()] = miss
        elif str(record.msg).startswith("Compiling") and len(record.args or ()) == 3:
            name, types, shardings = record.args  # pyright: ignore
            name = re.sub(r"<unnamed.*>", "<unknown>", re.sub(r"^jit\((.*)\)$", r"\1", str(name)))
            self._on_compile(name, types, str(shardings))

    def _on_compile(self, name: str, types: Any, shardings: str) -> None:
        site = current_site()
        miss = self._misses.get((name, site))  # JAX logs none for an eager operation.
        self._misses.clear()
        if miss is None and name in _OF_LINEN:
            miss = _Miss("a line of Flax Linen", None)
        if miss and is_ours(miss.place) and is_called_by_us() and not self._counts_our_functions:
            return
        new = _Compile(miss, current_call(), tuple(types), shardings)
        shapes = tuple(getattr(each, "shape", None) for each in types)
        earlier = self._compiles.setdefault((name, shapes), [])
        for old in reversed(earlier):
            if old.miss and (reason := _reason(old, new)):
                lines = [
                    f"defined at {old.miss.place or 'an unknown line'}",
                    *(site_lines("called", site) if site else ()),
                ]
                text = textwrap.indent("\n".join([*lines, shorten(reason, 4000)]), "  ")
                headline = f"{name} compiled again, for arguments of the same shapes"
                self.reports.setdefault((name, old.miss.place), f"{headline}\n{text}")
                break
        earlier.append(new)


def _reason(old: _Compile, new: _Compile) -> str:
    """Says why a function compiled again. It is empty if these may be two different functions."""
    account = new.miss and new.miss.account
    if account is None and new.types == old.types and new.shardings != old.shardings:
        return (
            f"The placement of its arguments changed from {old.shardings} to {new.shardings}. "
            "Start them where they end up, with jax.device_put."
        )
    if old.miss is None or new.miss is None or old.miss.place != new.miss.place:
        return ""
    if account is None:
        pairs = enumerate(zip(old.types, new.types, strict=True))
        account = "\n".join(f"Array {i} is now {b}, and was {a}." for i, (a, b) in pairs if a != b)
    # The log of a compile leaves out the arguments that are not used, and so their shapes.
    if any(a != b for a, b in _SHAPES.findall(account)):
        return ""
    if account:
        return f"{account}\nPass the same types and static values on each call."
    # `f` and `jax.grad(f)` have one name and one place, but not one caller.
    # An eager `shard_map` makes a function with no place for each operation.
    return _MADE_ANEW if new.miss.place and old.caller == new.caller else ""


_logs = contextvars.ContextVar[tuple[_Log, ...]]("compile logs", default=())
_changing_loggers = threading.Lock()
_levels: dict[logging.Logger, tuple[int, int]] = {}  # Each one's own and effective level before.
_readers: set[_Log] = set()


@contextlib.contextmanager
def failing_on_recompiles() -> Iterator[None]:
    __tracebackhide__ = True
    log = _Log()
    with _reading(log, *_logs.get()):
        yield
    reports = list(log.reports.values())
    if reports:
        raise AssertionError("\n\n".join([*reports[:MOST_LISTED], _HINT]))
    if not _sees_a_recompile():
        raise AssertionError(_UNREADABLE)


def _sees_a_recompile() -> bool:
    probe = jax.jit(lambda x: x)
    log = _Log(counts_our_functions=True)
    with _reading(log), jax.disable_jit(False):
        for dtype in jnp.int8, jnp.int16:
            probe.lower(jax.ShapeDtypeStruct((), dtype))  # JAX logs before it compiles.
    return bool(log.reports)


@contextlib.contextmanager
def _reading(*logs: _Log) -> Iterator[None]:
    """Gives these logs the records of this thread. The first is the one that starts here."""
    with _changing_loggers:
        names = [] if _readers else list(logging.root.manager.loggerDict)
        loggers = [logging.getLogger(name) for name in names if name.startswith("jax._src.")]
        _levels.update({each: (each.level, each.getEffectiveLevel()) for each in loggers})
        for logger in loggers:
            logger.addFilter(_filter)
            if _levels[logger][1] > logging.WARNING:
                logger.setLevel(logging.WARNING)
        _readers.add(logs[0])
    try:
        with holding(_logs, logs), jax.log_compiles(True), jax.explain_cache_misses(True):
            yield
    finally:
        with _changing_loggers:
            _readers.remove(logs[0])
            while _levels and not _readers:
                logger, (level, effective) = _levels.popitem()
                logger.removeFilter(_filter)
                if effective > logging.WARNING:
                    logger.setLevel(level)


def _filter(record: logging.LogRecord) -> bool:
    for log in _logs.get():
        log.read(record)
    _, level = _levels.get(logging.getLogger(record.name), (0, 0))
    is_for_us = _logs.get() and _OF_THE_SETTINGS.match(str(record.msg))
    return record.levelno >= level and not is_for_us
