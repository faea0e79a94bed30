"""The common mixes of dtypes, and how to trace an optimizer under one."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree

from .._cast.enforce import floats_like
from .._core.diff import Drift, compare
from .._core.tracing import Failure, try_trace
from .._core.types import (
    DType,
    Kind,
    Leaf,
    Optimizer,
    aval_of,
    default_float,
    dtype_of,
    float_bits,
    type_of,
)
from .._optim.frozen import default_grads

Loss = Callable[[PyTree], ArrayLike]
Keywords = tuple[str, ...]


class Mix(NamedTuple):
    name: str
    params: DType | None  # `None` stands for weakly typed
    grads: DType | None
    loss: DType
    x64: bool = False
    as_given: bool = False  # each parameter and its gradient keep the user's own dtype

    def retyped_params(self, params: PyTree) -> PyTree:
        return _retyped(params, self.params, self.as_given)

    def retyped_grads(self, params: PyTree) -> PyTree:
        return _retyped(default_grads(params), self.grads, self.as_given)


_f16, _bf16, _f32, _f64 = map(jnp.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64))

MIXES = (
    Mix("f32", _f32, _f32, _f32),
    Mix("weak f32", None, _f32, _f32),
    Mix("f32, bf16 grads", _f32, _bf16, _bf16),
    Mix("bf16", _bf16, _bf16, _bf16),
    Mix("bf16, f32 loss", _bf16, _bf16, _f32),
    Mix("bf16, f32 grads", _bf16, _f32, _f32),
    Mix("f16, f32 grads", _f16, _f32, _f32),
    Mix("x64: f64", _f64, _f64, _f64, x64=True),
    Mix("x64: f32", _f32, _f32, _f32, x64=True),
    Mix("x64: f32, f64 loss", _f32, _f32, _f64, x64=True),
    Mix("x64: f32, f64 grads", _f32, _f64, _f64, x64=True),
)

# What optax's optimizers ask for beside the gradients, from least to most.
KEYWORD_SETS = (
    (),
    ("value",),
    ("value", "grad", "value_fn"),
    ("obj_fn",),
    ("grad_fn",),
    ("value", "grad", "value_fn", "obj_fn", "grad_fn"),
)


def as_given(params: PyTree) -> Mix:
    """The user's own setup. The loss is taken to be at least float32."""
    dtypes = {dtype_of(leaf) for leaf in jax.tree.leaves(default_grads(params))}
    loss = _f64 if max(map(float_bits, dtypes)) == 64 else _f32
    return Mix("as given", None, None, loss, default_float() == _f64, as_given=True)


def _retyped(tree: PyTree, dtype: DType | None, keep: bool) -> PyTree:
    """`ShapeDtypeStruct`s for `tree`, with its floats in `dtype` and complex leaves to match."""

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
    """How one update changes the types of the state. A failure is the optimizer's own."""

    def objective(p: PyTree) -> ArrayLike:
        if loss is None:
            return sum(jnp.sum(jnp.abs(x) ** 2) for x in jax.tree.leaves(default_grads(p)))
        return loss(floats_like(p, params))  # it may only accept the model's own dtypes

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
