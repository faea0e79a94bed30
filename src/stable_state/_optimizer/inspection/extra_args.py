"""Making the extra arguments of `update` match the parameters that the optimizer is given."""

import functools
import inspect
from collections.abc import Callable

import jax
from jaxtyping import PyTree

from ..._core.casting.enforce import floats_like, same_form
from ..._core.pytrees.types import aval_of, is_python_scalar

Convert = Callable[[PyTree], PyTree]


def adapt_extra_args(
    extra: dict[str, PyTree], grads: PyTree, promote: Convert | None, restore: Convert | None
) -> dict[str, PyTree]:
    """Returns the extra arguments for an optimizer that runs on other leaves than the user's.

    Args:
        extra: The user's extra arguments.
        grads: The gradients. Arguments of the same form are gradients too.
        promote: Widens a loss or a gradient as the other inputs were widened, if they were.
        restore: Turns the optimizer's parameters back into the user's, if they can differ. A line
            search passes them to the user's `value_fn`.
    """

    def call(function: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        if args and restore is not None:
            args = restore(args[0]), *args[1:]
        if promote is None:
            return function(*args, **kwargs)
        kwargs = {name: floats_like(value, extra.get(name)) for name, value in kwargs.items()}
        return promote(function(*args, **kwargs))

    def promoted(value: PyTree) -> PyTree:
        # Anything but a loss or a gradient may be the user's data, and is left alone.
        is_loss = getattr(aval_of(value), "shape", None) == () and not is_python_scalar(value)
        return promote(value) if promote and (is_loss or same_form(value, grads)) else value

    data = {name: promoted(x) for name, x in extra.items() if not is_function(name, x)}
    # A line search compares the loss that it is given with those that it computes.
    is_altered = restore is not None or any(data[name] is not extra[name] for name in data)
    functions = {name: Adapted(x, call) for name, x in extra.items() if name not in data}
    return extra | data | (functions if is_altered else {})


def is_function(name: str, value: object) -> bool:
    """Whether an extra argument is a function to call, and not a model that is callable."""
    if not callable(value) or inspect.isclass(value):
        return False
    if name.endswith(("fn", "fun")) or isinstance(value, functools.partial | Adapted):
        return True
    return jax.tree_util.all_leaves([value])


class Adapted:
    """Calls a function through `adapter`, and forwards its attributes and its signature."""

    def __init__(self, wrapped: Callable[..., PyTree], adapter: Callable[..., PyTree]) -> None:
        # optax chooses keyword arguments by `inspect.signature`, which follows `__wrapped__`.
        vars(self).update(__wrapped__=wrapped, _adapter=adapter)

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return self._adapter(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> PyTree:
        return getattr(vars(self).get("__wrapped__"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)


jax.tree_util.register_pytree_node(
    Adapted,
    lambda f: ((f.__wrapped__,), f._adapter),
    lambda adapter, children: Adapted(next(iter(children)), adapter),
)
