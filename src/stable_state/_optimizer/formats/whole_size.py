"""How many codes an `"8bit"` state had when it was made, as static data on its class.

Under `pmap` and `check_vma=False`, nothing in an array's type says that it is a shard, but a state
with fewer codes than it was made with has been split. A further field would change the layout of
every checkpoint, so `init` returns an instance of a subclass of `EightBitState` that has the count.
Whatever rebuilds a named tuple from a template keeps the class, as JAX, Flax, Orbax and Equinox do.

JAX compares the classes of named tuples to match two trees. All these classes are equal to
`EightBitState`, so a state that was resized, unpickled or built by hand matches a fresh one.

The class also says whether all weights were wide, for an eager `update` that gets no `params`.
"""

import copyreg
import functools
from typing import Any

import jax
from jax.core import Tracer
from jaxtyping import PyTree

from ..._core.compat import any_staged
from .eight_bit import is_byte_array
from .states import EightBitState


class _Sized(type):
    whole_size: int
    has_wide_weights: bool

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
def sized_class(whole_size: int, has_wide_weights: bool) -> Any:
    facts = {"whole_size": whole_size, "has_wide_weights": has_wide_weights}
    attributes = {"__slots__": (), "__module__": "stable_state", **facts}
    return _Sized("EightBitState", (EightBitState,), attributes)


sized_class.__module__ = "stable_state._storage"  # Pickles refer to it by this name.
copyreg.pickle(_Sized, lambda cls: (sized_class, (cls.whole_size, cls.has_wide_weights)))


def with_whole_size(state: PyTree, has_wide_weights: bool = False) -> PyTree:
    """Records the size of an `"8bit"` state that is whole. Any other state needs none."""
    if not isinstance(state, EightBitState):
        return state
    return sized_class(_size(state), has_wide_weights)(*state)


def protects_nothing(state: PyTree) -> bool:
    """Under `jit` the class cannot say, as the trace would be reused for one that is equal."""
    kind = type(state)
    is_wide = isinstance(kind, _Sized) and kind.has_wide_weights
    return is_wide and not any_staged(jax.tree.leaves(state))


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
