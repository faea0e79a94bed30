"""One call to the inner optimizer's `update`, and the same call in wider floats."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import PyTree

from .._cast.dtypes import floats_like, promote, same_form
from .._core.types import Optimizer, aval_of, is_python_scalar
from .._step.calling import copy_containers, split_pair
from .frozen import Frozen, without_float0


@dataclasses.dataclass(frozen=True)
class Call:
    tx: Optimizer
    grads: PyTree
    state: PyTree
    params: PyTree
    args: tuple[Any, ...]
    extra: dict[str, Any]
    frozen: Frozen  # with the parameters in the model's own dtypes
    dtype: Any = None  # what the floats have been promoted to

    def __call__(self) -> tuple[PyTree, PyTree]:
        extra = {name: self._prepare(name, value) for name, value in self.extra.items()}
        state = copy_containers(self.state)
        output = self.tx.update(self.grads, state, self.params, *self.args, **extra)
        return split_pair(output, "the optimizer's update must return a pair (updates, state)")[:2]

    def promoted(self, dtype: Any) -> "Call":
        grads, state, params = (promote(t, dtype) for t in (self.grads, self.state, self.params))
        return dataclasses.replace(self, grads=grads, state=state, params=params, dtype=dtype)

    def _prepare(self, name: str, value: Any) -> Any:
        if _is_function(name, value):
            return self._in_model_dtypes(value)
        value = without_float0(value)
        # A loss or a gradient follows the rest. Anything else may be the user's data.
        scalar = getattr(aval_of(value), "shape", None) == () and not is_python_scalar(value)
        if self.dtype is not None and (scalar or same_form(value, self.grads)):
            return promote(value, self.dtype)
        return value

    def _in_model_dtypes(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a `value_fn`, which a line search may call with wider parameters."""

        @functools.wraps(function)  # optax reads the signature to pick keyword arguments
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if args and self.frozen.params is not None and same_form(args[0], self.frozen.params):
                args = self.frozen.whole(floats_like(args[0], self.frozen.params)), *args[1:]
            if self.dtype is None:
                return function(*args, **kwargs)
            kwargs = {k: floats_like(v, self.extra.get(k)) for k, v in kwargs.items()}
            return promote(function(*args, **kwargs), self.dtype)

        return wrapper


def _is_function(name: str, value: Any) -> bool:
    """Other callables, such as a model, may be passed for their attributes."""
    if not callable(value) or inspect.isclass(value):
        return False
    return (
        name.endswith(("fn", "fun"))
        or isinstance(value, functools.partial)
        or jax.tree_util.all_leaves([value])
    )
