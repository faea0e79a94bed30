"""Letting mask and label functions see the user's own leaves.

The inner optimizer runs on promoted floats, with `None` for leaves that are not floats, and optax
passes that tree to the user's mask. A rule such as "freeze what is bfloat16" would then see the
wrong model.

optax has no hook for this: it keeps the mask in a closure. So while the inner optimizer runs, each
mask is replaced by a wrapper that restores the user's leaves. This is done in place, because a copy
of the closures would lose whatever the optimizer writes to them, and could not reach into a `jit`.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping

import jax
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from ..._core.casting.leaves import astype
from ..._core.compat import cache_key_setting
from ..._core.pytrees.paths import Names, names_of
from ..._core.pytrees.types import DType, Leaf, Optimizer, dtype_of, is_narrower
from .closures import Parts

Mask = Callable[[PyTree], PyTree]
CallMask = Callable[[Mask, PyTree], PyTree]

_swapping = threading.RLock()
_in_cache_key = cache_key_setting("mask_dtypes")
_shown_keys: list[str] = []  # One for each enclosing block. The lock guards it.


@contextlib.contextmanager
def showing_masks(
    parts: Parts, dtypes: Mapping[Names, DType], call: CallMask = lambda mask, tree: mask(tree)
) -> Iterator[None]:
    """Within this block and this thread, each mask is run by `call`, on a tree in `dtypes`."""
    if not parts.masks:
        yield
        return

    def in_own_dtype(keys: KeyPath, leaf: Leaf) -> Leaf:
        own = dtypes.get(names_of(keys))
        given = dtype_of(leaf)
        if own is None or given is None or not is_narrower(own, given):
            return leaf
        return astype(leaf, own)

    def call_mask(mask: Mask, tree: PyTree) -> PyTree:
        return call(mask, jax.tree.map_with_path(in_own_dtype, tree))

    with _swapping, contextlib.ExitStack() as stack:
        if parts.has_foreign_code:  # It may hold a `jit`, whose trace is right only for `dtypes`.
            _shown_keys.append(str(hash(tuple(dtypes.values()))))
            stack.callback(_shown_keys.pop)
            stack.enter_context(_in_cache_key(" ".join(_shown_keys)))
        _swap(parts, call_mask, stack, set())
        yield


def _swap(parts: Parts, call: CallMask, stack: contextlib.ExitStack, swapped: set[int]) -> None:
    thread = threading.get_ident()

    def call_mask(mask: Mask, tree: PyTree) -> PyTree:
        return call(mask, tree) if threading.get_ident() == thread else mask(tree)

    def call_factory(
        factory: Callable[..., Optimizer], /, *args: object, **kwargs: object
    ) -> Optimizer:
        tx = factory(*args, **kwargs)
        if threading.get_ident() == thread:
            _swap(Parts.search(tx), call, stack, swapped)
        return tx

    for reference, position, is_factory in parts.masks:
        closure = getattr(reference(), "__closure__", None)
        if closure is None or id(closure[position]) in swapped:
            continue
        cell = closure[position]
        swapped.add(id(cell))
        stack.callback(setattr, cell, "cell_contents", cell.cell_contents)
        wrapper = call_factory if is_factory else call_mask
        cell.cell_contents = functools.partial(wrapper, cell.cell_contents)
