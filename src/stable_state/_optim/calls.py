"""One call to the inner optimizer's `update`, and the same call in wider floats."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator

import jax
from jaxtyping import PyTree

from .._cast.dtypes import floats_like, promote, same_form
from .._core.types import DType, Optimizer, aval_of, dtype_of, float_bits, is_python_scalar
from .._step.calling import split_pair
from .._step.mutables import copy_containers
from .frozen import Frozen
from .masks import showing

_enclosed = contextvars.ContextVar("enclosed", default=False)


@contextlib.contextmanager
def enclosing(dtype: DType | None) -> Iterator[None]:
    """Runs an inner optimizer on floats promoted to `dtype`, if there is one."""
    token = _enclosed.set(_enclosed.get() or dtype is not None)
    try:
        yield
    finally:
        _enclosed.reset(token)


def is_enclosed() -> bool:
    """Whether an outer `stabilize` has taken over storage, and with it the warnings about that."""
    return _enclosed.get()


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    tx: Optimizer
    grads: PyTree
    state: PyTree
    params: PyTree
    args: tuple[object, ...]
    extra: dict[str, PyTree]
    frozen: Frozen  # with the gradients and parameters in the model's own dtypes
    dtype: DType | None = None  # what the floats have been promoted to

    def __call__(self) -> tuple[PyTree, PyTree]:
        update = self.tx.update
        if self._is_altered:
            update = showing(self.frozen.own_leaves(), update)
        extra = {name: self._prepare(name, value) for name, value in self.extra.items()}
        with enclosing(self.dtype):
            output = update(
                self.grads, copy_containers(self.state), self.params, *self.args, **extra
            )
        return split_pair(output, "the optimizer's update must return a pair (updates, state)")[:2]

    @functools.cached_property
    def leaves(self) -> list[object]:
        return jax.tree.leaves((self.grads, self.state, self.params, self.args, self.extra))

    @functools.cached_property
    def float_dtypes(self) -> set[DType]:
        arrays = (leaf for leaf in self.leaves if not is_python_scalar(leaf))
        return {
            dtype for dtype in set(map(dtype_of, arrays)) if dtype is not None and float_bits(dtype)
        }

    def promoted(self, dtype: DType | None) -> "Call":
        if dtype is None:
            return self
        grads, state, params = (promote(t, dtype) for t in (self.grads, self.state, self.params))
        return dataclasses.replace(self, grads=grads, state=state, params=params, dtype=dtype)

    @property
    def _is_altered(self) -> bool:
        """Whether the optimizer sees other leaves than the user passed."""
        frozen = self.frozen
        return (
            frozen.hides_leaves
            or self.grads is not frozen.grads
            or self.params is not frozen.params
        )

    def _prepare(self, name: str, value: PyTree) -> PyTree:
        if _is_function(name, value):
            widths = set(map(float_bits, self.float_dtypes))
            return (
                Adapted(value, self._in_model_dtypes)
                if self._is_altered or len(widths) > 1
                else value
            )
        value = self.frozen.as_gradients(value)
        # A loss or a gradient follows the rest. Anything else may be the user's data.
        scalar = getattr(aval_of(value), "shape", None) == () and not is_python_scalar(value)
        if self.dtype is not None and (scalar or same_form(value, self.grads)):
            return promote(value, self.dtype)
        return value

    def _in_model_dtypes(
        self, function: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree
    ) -> PyTree:
        """Calls a `value_fn`, which a line search may hand wider parameters."""
        if args and self.frozen.params is not None and same_form(args[0], self.frozen.params):
            args = self.frozen.whole(floats_like(args[0], self.frozen.params)), *args[1:]
        if self.dtype is None:
            return function(*args, **kwargs)
        kwargs = {k: floats_like(v, self.extra.get(k)) for k, v in kwargs.items()}
        return promote(function(*args, **kwargs), self.dtype)


class Adapted:
    """A callable that is called through `adapter`, and is itself in every other way."""

    def __init__(self, wrapped: Callable[..., PyTree], adapter: Callable[..., PyTree]) -> None:
        # `inspect.signature` follows `__wrapped__`; optax reads it to pick keyword arguments.
        vars(self).update(__wrapped__=wrapped, _adapter=adapter)

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return self._adapter(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> PyTree:
        return getattr(vars(self).get("__wrapped__"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    @property
    def __class__(self) -> type:  # pyright: ignore[reportIncompatibleMethodOverride]
        return type(self.__wrapped__)


jax.tree_util.register_pytree_node(
    Adapted,
    lambda f: ((f.__wrapped__,), f._adapter),
    lambda adapter, children: Adapted(next(iter(children)), adapter),
)


def _is_function(name: str, value: object) -> bool:
    """A model that is a pytree is passed for its leaves, and is never adapted."""
    if not callable(value) or inspect.isclass(value):
        return False
    return (
        name.endswith(("fn", "fun"))
        or isinstance(value, functools.partial)
        or jax.tree_util.all_leaves([value])
    )
