"""The common mixes of dtypes, and how to trace an optimizer under one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from .._cast.dtypes import floats_like
from .._core.diff import Drift, compare
from .._core.tracing import trace
from .._core.types import Kind, Optimizer, aval_of, type_of
from .._optim.frozen import default_grads

Loss = Callable[[PyTree], Any]
Keywords = tuple[str, ...]


class Mix(NamedTuple):
    name: str
    params: Any  # `None` stands for weakly typed
    grads: Any
    loss: Any
    x64: bool = False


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


def retyped(tree: PyTree, dtype: Any) -> PyTree:
    """`ShapeDtypeStruct`s for `tree`, with its floats in `dtype` and complex leaves to match."""

    def retype(leaf: Any) -> Any:
        if aval_of(leaf) is None:
            return leaf
        own = type_of(leaf)
        if own.kind < Kind.FLOAT:
            return jax.ShapeDtypeStruct(own.shape, own.dtype)
        target = _f32 if dtype is None else dtype
        if own.kind == Kind.COMPLEX:
            target = jnp.complex128 if target == _f64 else jnp.complex64
        return jax.ShapeDtypeStruct(own.shape, target, weak_type=dtype is None)

    return jax.tree.map(retype, tree)


def extra_arguments(
    keywords: Keywords, loss: Loss, params: PyTree, grads: PyTree, mix: Mix
) -> dict[str, Any]:
    def value_fn(p: PyTree) -> Any:
        return jnp.asarray(loss(p)).astype(mix.loss)

    offers: dict[str, Callable[[], Any]] = {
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
) -> list[Drift]:
    """How one update changes the types of the state. Raises whatever the optimizer raises."""

    def objective(p: PyTree) -> Any:
        if loss is None:
            return sum(jnp.sum(jnp.abs(x) ** 2) for x in jax.tree.leaves(default_grads(p)))
        return loss(floats_like(p, params))  # it may only accept the model's own dtypes

    def step(state: PyTree, grads: PyTree, p: PyTree) -> PyTree:
        return tx.update(grads, state, p, **extra_arguments(keywords, objective, p, grads, mix))[1]

    typed = retyped(params, mix.params)
    before = trace(tx.init, typed).result
    after = trace(step, before, retyped(default_grads(params), mix.grads), typed).result
    return compare(before, after, "state").drifts()
