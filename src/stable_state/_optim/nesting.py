"""What one `stabilize` tells another that is nested inside its optimizer.

An outer wrapper may promote the weights to float32. An inner one would then see no half-precision
weights, and protect none. It would also repeat the outer one's warnings.

The information travels in a context variable. Arguments cannot carry it, since `init` takes only
the parameters, and not every optax wrapper passes on the extra arguments of `update`. Nor can the
outer wrapper look for the inner one, which any user code may hide.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

from jax.tree_util import KeyPath
from jaxtyping import PyTree

from .._cast.leaves import astype
from .._core.trees import by_path, with_leaves
from .._core.types import dtype_of, is_half
from .options import Weights


class Enclosure(NamedTuple):
    """What the `stabilize` wrappers around the current call are doing.

    Attributes:
        model: The parameters in the user's own dtypes, if a wrapper has promoted them.
        protects_weights: Whether a wrapper is going to round the updates onto the weights.
        protected_inside: The inner wrappers record here which weights they were asked to protect.
    """

    model: PyTree
    protects_weights: bool
    protected_inside: dict[KeyPath, Weights]

    def in_model_dtypes(self, params: PyTree) -> PyTree:
        """Casts promoted weights back to half precision, which loses nothing."""
        half = {keys: x.dtype for keys, x in by_path(self.model).items() if is_half(dtype_of(x))}
        promoted = {keys: x for keys, x in by_path(params).items() if keys in half}
        return with_leaves(params, {keys: astype(x, half[keys]) for keys, x in promoted.items()})


_enclosure: contextvars.ContextVar[Enclosure | None] = contextvars.ContextVar(
    "enclosure", default=None
)


def enclosure() -> Enclosure:
    return _enclosure.get() or Enclosure(None, False, {})


def is_enclosed() -> bool:
    """Whether an outer `stabilize` has taken over the storage, and with it the warnings."""
    return enclosure().model is not None


@contextlib.contextmanager
def enclosing(
    promoted_model: PyTree, protects_weights: bool, protected_inside: dict[KeyPath, Weights]
) -> Iterator[None]:
    """Runs an inner optimizer. `promoted_model` is `None` if it gets the user's own dtypes."""
    outer = enclosure()
    model = promoted_model if outer.model is None else outer.model
    token = _enclosure.set(
        Enclosure(model, protects_weights or outer.protects_weights, protected_inside)
    )
    try:
        yield
    finally:
        _enclosure.reset(token)
        outer.protected_inside.update(protected_inside)
