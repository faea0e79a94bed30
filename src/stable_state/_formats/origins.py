"""The parameters that a state was made for, as static data on the state's class.

`update` needs them where its arguments do not show them: it may get no parameters, or only a shard
of each. A further field would change the layout of every checkpoint. So `init` returns an instance
of a subclass that has them as its `origin`. Whatever rebuilds a named tuple from a template keeps
the class, as JAX, Flax, Orbax and Equinox all do.
"""

import functools
from typing import Any, NamedTuple, TypeVar, cast

import jax

from .._pytrees.paths import Names
from .._pytrees.types import is_half

Model = dict[Names, jax.ShapeDtypeStruct]  # the float arrays among the parameters
State = TypeVar("State", bound=tuple)


class Origin(NamedTuple):
    """The shapes of the float parameters, and the dtypes of those in half precision.

    There are no shapes if `init` ran in a `shard_map` that checks types, and may have seen shards.
    """

    shapes: frozenset[tuple[Names, tuple[int, ...]]]
    half_dtypes: frozenset[tuple[Names, str]]

    @classmethod
    def of(cls, model: Model) -> "Origin":
        return cls(
            frozenset((names, x.shape) for names, x in model.items()),
            frozenset((names, x.dtype.name) for names, x in model.items() if is_half(x.dtype)),
        )


class _HasOrigin(type):
    """JAX compares the classes of named tuples to match two trees, and to reuse a trace.

    Two of these classes differ only if `update` could treat their states differently. So a resized
    state, or one that is built by hand or has no origin, still matches a fresh one.
    """

    origin: Origin

    def __eq__(cls, other: object) -> bool:
        if not isinstance(other, _HasOrigin):
            return other is cls.__base__
        if other.__base__ is not cls.__base__:
            return False
        is_in_map = jax.sharding.get_abstract_mesh().manual_axes
        if is_in_map and cls.origin.shapes and other.origin.shapes:
            return cls.origin == other.origin
        return cls.origin.half_dtypes == other.origin.half_dtypes

    def __hash__(cls) -> int:
        return hash(cls.__base__)


def origin_of(state: object) -> Origin | None:
    kind = type(state)
    return kind.origin if isinstance(kind, _HasOrigin) else None


def with_origin(state: State, origin: Origin | None) -> State:
    """Returns a state with the same fields."""
    kind: Any = type(state).__base__ if origin_of(state) else type(state)
    if origin is not None:
        kind = _subclass(kind, Origin(*origin))
    return kind(*state)


with_origin.__module__ = "stable_state._storage"  # Pickles refer to it by this name.


@functools.cache
def _subclass(base: Any, origin: Origin) -> type:
    def reduce(state: tuple[object, ...]) -> tuple[object, ...]:
        return with_origin, (base(*state), tuple(origin))

    attributes = {"__slots__": (), "__module__": base.__module__, "__reduce__": reduce}
    return cast(type, _HasOrigin(base.__name__, (base,), attributes | {"origin": origin}))
