"""Planning a step that has its model bound to it, as a trainer's step does."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

from jaxtyping import PyTree

from ..._core.compat import flax_nnx
from ..._core.user_steps.nnx_objects import nnx_classes

_OUT_OF_REACH = (
    "this step changes Flax NNX objects that are not among its arguments, so memory cannot plan "
    "for them. They are unharmed. Pass them as arguments, as in memory(jitted_step, model, "
    "optimizer, batch), or bind them with functools.partial. In Tunix, take the step from "
    "jit_train_and_eval_step(cache_nnx_graph=False), after clear_jit_cache()."
)


def with_bound_arguments(
    step: Callable[..., Any], args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
) -> tuple[Callable[..., Any], tuple[PyTree, ...], dict[str, PyTree]]:
    """Returns the function inside any `partial`s, and all the arguments that it is called with."""
    while isinstance(step, functools.partial) and type(step).__call__ is functools.partial.__call__:
        step, args, kwargs = step.func, (*step.args, *args), step.keywords | kwargs
    return step, args, kwargs


@contextlib.contextmanager
def leaving_objects_unharmed() -> Iterator[None]:
    """Restores the NNX objects that a failed trace has emptied, and explains the failure.

    When `nnx.jit` returns, it clears each object that it was given and then fills it again. If the
    object is from outside our trace, Flax raises between the two. A step can reach such an object
    through any closure or global, so all live ones are recorded.
    """
    if flax_nnx() is None:
        yield
        return
    from flax.errors import TraceContextError

    classes = nnx_classes()
    objects = [x for x in gc.get_objects() if issubclass(type(x), classes)]
    recorded = [(x, dict(vars(x))) for x in objects if hasattr(x, "__dict__")]
    try:
        yield
    except TraceContextError as error:
        raise ValueError(_OUT_OF_REACH) from error
    finally:
        for each, attributes in recorded:
            if not attributes.keys() <= vars(each).keys():
                vars(each).update(attributes)
