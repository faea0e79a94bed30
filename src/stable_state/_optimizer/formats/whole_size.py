"""How many codes an `"8bit"` state had when it was made, as static data on its class.

Under `pmap` and `check_vma=False`, nothing in an array's type says that it is a shard, but a state
with fewer codes than it was made with has been split. A further field would change the layout of
every checkpoint, so `init` returns an instance of a subclass of `EightBitState` that has the count.
Whatever rebuilds a named tuple from a template keeps the class, as JAX, Flax, Orbax and Equinox do.

JAX compares the classes of named tuples to match two trees. All these classes are equal to
`EightBitState`, so a state that was resized, unpickled or built by hand matches a fresh one.
"""

import copyreg
import functools
from typing import Any

import jax
from jax.core import Tracer
from jaxtyping import PyTree

from .eight_bit import is_byte_array
from .states import EightBitState


class _Sized(type):
    whole_size: int

    def __eq__(cls, other: object) -> bool:
        return other is EightBitState or isinstance(other, _Sized)

    def __hash__(cls) -> int:
        return hash(EightBitState)

    def __call__(cls, *fields: PyTree, **named: PyTree) -> Any:
        state = super().__call__(*fields, **named)
        if isinstance(state.noise, Tracer) and jax.sharding.get_abstract_mesh().manual_axes:
            _forget_unlike_traces(state)
        return state


@functools.cache
def sized_class(whole_size: int) -> Any:
    attributes = {"__slots__": (), "__module__": "stable_state", "whole_size": whole_size}
    return _Sized("EightBitState", (EightBitState,), attributes)


sized_class.__module__ = "stable_state._storage"  # Pickles refer to it by this name.
copyreg.pickle(_Sized, lambda cls: (sized_class, (cls.whole_size,)))


def with_whole_size(state: PyTree) -> PyTree:
    """Records the size of an `"8bit"` state that is whole. Any other state needs none."""
    return sized_class(_size(state))(*state) if isinstance(state, EightBitState) else state


def is_split(state: EightBitState) -> bool | None:
    """Whether this state has only shards of its arrays, or `None` if it does not say."""
    kind = type(state)
    return _size(state) < kind.whole_size if isinstance(kind, _Sized) else None


def _size(state: EightBitState) -> int:
    """Counts the codes of one run. An ensemble has three words of noise for each of its runs."""
    codes = sum(leaf.size for leaf in jax.tree.leaves(state.inner) if is_byte_array(leaf))
    return 3 * codes // jax.tree.leaves(state.noise)[0].size


_was_split: dict[int, bool | None] = {}  # for the size of each state that has entered a map


def _forget_unlike_traces(state: EightBitState) -> None:
    """Clears JAX's caches if a state of this size was last whole and is now split, or the reverse.

    The two have equal classes and types, so a jitted function would reuse the other's trace.
    """
    size = _size(state)
    if _was_split.get(size, is_split(state)) != is_split(state):
        jax.clear_caches()
    _was_split[size] = is_split(state)
