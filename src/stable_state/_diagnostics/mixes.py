"""The common mixes of dtypes, and the arguments that an optimizer is given in each."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from .._core.casting.enforce import floats_like
from .._core.pytrees.diff import Drift, compare
from .._core.pytrees.types import (
    DType,
    Kind,
    Leaf,
    Optimizer,
    aval_of,
    default_float,
    dtype_of,
    float_bits,
    is_inexact,
    type_of,
)
from .._core.tracing.trace import Failure, try_trace
from .._optimizer.checkpoints.reading import plain_state
from .._optimizer.inspection.parameters import default_grads

Loss = Callable[[PyTree], ArrayLike]
Keywords = tuple[str, ...]

_TYPICAL_WEIGHT = 0.05  # Parameters that are given without values get this one.


class Mix(NamedTuple):
    """The dtypes of the parameters, the gradients and the loss. `None` is a weak float32.

    With `as_given`, each parameter and its gradient keep the user's own dtype instead.
    """

    name: str
    params: DType | None
    grads: DType | None
    loss: DType
    x64: bool = False
    as_given: bool = False

    def retyped_params(self, params: PyTree) -> PyTree:
        return _retyped(params, self.params, self.as_given)

    def retyped_grads(self, params: PyTree) -> PyTree:
        return _retyped(default_grads(params), self.grads, self.as_given)


_f16 = jnp.dtype(jnp.float16)
_bf16 = jnp.dtype(jnp.bfloat16)
_f32 = jnp.dtype(jnp.float32)
_f64 = jnp.dtype(jnp.float64)

MIXES = (
    Mix("f32", _f32, _f32, _f32),
    Mix("weak f32", None, _f32, _f32),
    Mix("f32, bf16 grads", _f32, _bf16, _bf16),
    Mix("f32, f16 grads", _f32, _f16, _f32),
    Mix("bf16", _bf16, _bf16, _bf16),
    Mix("bf16, f32 loss", _bf16, _bf16, _f32),
    Mix("bf16, f32 grads", _bf16, _f32, _f32),
    Mix("f16, f32 grads", _f16, _f32, _f32),
    Mix("x64: f64", _f64, _f64, _f64, x64=True),
    Mix("x64: f32", _f32, _f32, _f32, x64=True),
    Mix("x64: f32, f64 loss", _f32, _f32, _f64, x64=True),
    Mix("x64: f32, f64 grads", _f32, _f64, _f64, x64=True),
)

# The extra arguments that optax's optimizers need, from the fewest to the most.
KEYWORD_SETS = (
    (),
    ("value",),
    ("value", "grad", "value_fn"),
    ("obj_fn",),
    ("grad_fn",),
    ("value", "grad", "value_fn", "obj_fn", "grad_fn"),
)


def as_given(params: PyTree) -> Mix:
    """Returns the mix of the user's own setup. The loss is taken to be at least float32."""
    dtypes = {dtype_of(leaf) for leaf in jax.tree.leaves(default_grads(params))}
    loss = _f64 if max(float_bits(dtype) for dtype in dtypes) == 64 else _f32
    return Mix("as given", None, None, loss, default_float() == _f64, as_given=True)


def _retyped(tree: PyTree, dtype: DType | None, keep: bool) -> PyTree:
    """Returns `ShapeDtypeStruct`s for `tree`, with its floats in `dtype` unless `keep` is set."""

    def retype(leaf: Leaf) -> Leaf:
        if aval_of(leaf) is None:
            return leaf
        own = type_of(leaf)
        if own.kind < Kind.FLOAT or keep:
            return jax.ShapeDtypeStruct(own.shape, own.dtype, weak_type=keep and own.weak_type)
        target = _f32 if dtype is None else dtype
        if own.kind == Kind.COMPLEX:
            target = jnp.complex128 if target == _f64 else jnp.complex64
        return jax.ShapeDtypeStruct(own.shape, target, weak_type=dtype is None)

    return jax.tree.map(retype, tree)


def extra_arguments(
    keywords: Keywords, loss: Loss, params: PyTree, grads: PyTree, mix: Mix
) -> dict[str, PyTree]:
    def value_fn(p: PyTree) -> Array:
        return jnp.asarray(loss(p)).astype(mix.loss)

    offers: dict[str, Callable[[], PyTree]] = {
        "value": lambda: value_fn(params),
        "grad": lambda: grads,
        "value_fn": lambda: value_fn,
        "obj_fn": lambda: value_fn,
        "grad_fn": lambda: lambda p, _: jax.grad(value_fn)(p),
    }
    return {name: offers[name]() for name in keywords}


def state_drifts(
    tx: Optimizer,
    params: PyTree,
    loss: Loss | None,
    mix: Mix,
    keywords: Keywords,
) -> list[Drift] | Failure:
    """Returns how one update changes the state's types, or what the optimizer raised."""

    def objective(p: PyTree) -> ArrayLike:
        if loss is None:
            return sum(jnp.sum(jnp.abs(x) ** 2) for x in jax.tree.leaves(default_grads(p)))
        return loss(floats_like(p, params))  # It may accept only the model's own dtypes.

    def step(state: PyTree, grads: PyTree, p: PyTree) -> PyTree:
        return tx.update(grads, state, p, **extra_arguments(keywords, objective, p, grads, mix))[1]

    typed = mix.retyped_params(params)
    before = try_trace(tx.init, typed)
    if isinstance(before, Failure):
        return before
    after = try_trace(step, before.result, mix.retyped_grads(params), typed)
    if isinstance(after, Failure):
        return after
    return compare(before.result, after.result, "state").drifts()


def small_copy(tx: Optimizer, params: PyTree, mix: Mix) -> PyTree:
    """Returns a corner of each parameter, large enough that the state keeps its layout."""
    typed = mix.retyped_params(params)

    def shrunk(most: int) -> PyTree:
        def shrink(x: Leaf) -> Leaf:
            if aval_of(x) is None:
                return x
            limits = [4 if most <= 16 and i < x.ndim - 2 else most for i in range(x.ndim)]
            return jax.ShapeDtypeStruct(
                [min(pair) for pair in zip(x.shape, limits, strict=False)], x.dtype
            )

        return jax.tree.map(shrink, typed)

    def layout(tree: PyTree) -> list[bool] | None:
        state = try_trace(lambda p: plain_state(tx.init(p)), tree)
        if isinstance(state, Failure):
            return None
        return [getattr(leaf, "size", 1) == 1 for leaf in state.leaves.values()]

    def filled(struct: Leaf, given: Leaf) -> Leaf:
        if not is_inexact(struct):
            return struct if aval_of(struct) is None else jnp.zeros(struct.shape, struct.dtype)
        if not mix.as_given:
            return jnp.ones(struct.shape, struct.dtype)
        readable = getattr(given, "is_fully_addressable", True)
        if isinstance(given, jax.ShapeDtypeStruct) or not readable:
            return jnp.full(struct.shape, _TYPICAL_WEIGHT, struct.dtype)
        return jnp.asarray(
            np.asarray(given)[tuple(slice(size) for size in struct.shape)], struct.dtype
        )

    structs = shrunk(16) if layout(shrunk(16)) == layout(typed) else shrunk(128)
    if layout(structs) is None:  # The optimizer was built for these shapes alone.
        structs = typed
    return jax.tree.map(filled, structs, params)
