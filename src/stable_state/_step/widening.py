"""Telling a stabilized optimizer that its caller can start the state wider, and trace again."""

import contextlib

import jax

from .._compat import TracingFlag

_caller = TracingFlag()


def inside_loop() -> contextlib.AbstractContextManager[None]:
    """A loop can start state varying. Outside `shard_map`, saying so would only cost a trace."""
    in_shard_map = jax.sharding.get_abstract_mesh().manual_axes
    return _caller.set("loop") if in_shard_map and not _caller.get() else contextlib.nullcontext()


def inside_settle() -> contextlib.AbstractContextManager[None]:
    """`settle` can also add slots, and raise a leaf's kind."""
    return _caller.set("settle")


def caller_can_vary() -> bool:
    return bool(_caller.get())


def caller_is_settle() -> bool:
    return _caller.get() == "settle"
