"""Gradients in the containers and dtypes of their arguments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jaxtyping import PyTree

from ._cast.dtypes import floats_like, recast
from ._core.tracing import trace
from ._core.types import Kind, aval_of, dtype_of, is_half, is_inexact, kind_of
from ._report.errors import check_callable, check_choice, warn_precision
from ._report.text import join_truncated
from ._step.calling import split_pair

Integers = Literal["skip", "lift"]


def value_and_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    integers: Integers = "skip",
) -> Callable[..., tuple[Any, PyTree]]:
    """Like `grad`, but returns `(value, gradient)`, or `((value, aux), gradient)`.

    >>> value, gradient = ss.value_and_grad(lambda w: w * w)(jnp.bfloat16(3))
    >>> value, gradient
    (Array(9, dtype=bfloat16), Array(6, dtype=bfloat16))
    """
    check_callable("fun", fun)
    check_choice("integers", integers, "skip", "lift")
    numbers = tuple(argnums) if isinstance(argnums, Sequence) else (argnums,)
    if not all(hasattr(number, "__index__") for number in numbers):
        raise TypeError(f"argnums must be an integer or a sequence of them, not {argnums!r}")

    @functools.wraps(fun, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        chosen = _resolve(numbers, len(args))
        items, treedef = jax.tree.flatten_with_path({n: args[n] for n in chosen})
        leaves = [leaf for _, leaf in items]
        auxes = []

        def loss(primals: dict[int, Any]) -> Any:
            filled = treedef.unflatten([primals.get(i, x) for i, x in enumerate(leaves)])
            output = fun(*(filled.get(n, arg) for n, arg in enumerate(args)), **kwargs)
            if not has_aux:
                if isinstance(output, tuple | list) and len(output) == 2:
                    raise TypeError("fun returned a pair: if it is (loss, aux), pass has_aux=True")
                return output, []
            value, aux, _ = split_pair(output, "with has_aux=True, fun must return (loss, aux)")
            auxes.append(jax.tree.flatten(aux))
            return value, [x if isinstance(x, jax.Array) else None for x in auxes[-1][0]]

        primals = {i: leaf for i, leaf in enumerate(leaves) if is_inexact(leaf)}
        whole = {i: leaf for i, leaf in enumerate(leaves) if _is_integer(leaf)}
        if integers == "lift" and whole:
            dtype = _float_dtype(trace(loss, primals | whole).result[0])
            _warn_if_rounded({_name(items[i][0]): x for i, x in whole.items()}, dtype)
            primals |= recast(whole, lambda *_: dtype)
        (value, arrays), grads = jax.value_and_grad(loss, has_aux=True)(primals)
        grads = floats_like(grads, primals)  # JAX does not check what a `custom_vjp` returns
        trees = treedef.unflatten([grads.get(i) for i in range(len(leaves))])
        if has_aux:  # non-array leaves go around JAX
            originals, aux_treedef = auxes[-1]
            merged = [x if a is None else a for a, x in zip(arrays, originals, strict=True)]
            value = value, aux_treedef.unflatten(merged)
        gradients = tuple(trees[n] for n in chosen)
        return value, gradients if isinstance(argnums, Sequence) else gradients[0]

    return wrapped


def grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    integers: Integers = "skip",
) -> Callable[..., PyTree]:
    """`jax.grad` for any pytree, with each float's gradient in that float's dtype.

    Leaves that cannot be differentiated (booleans, keys, functions, strings) get `None`.

    Args:
        fun: Returns a scalar loss, or `(loss, aux)` with `has_aux=True`.
        argnums: The argument, or arguments, to differentiate.
        has_aux: Whether to return `(gradient, aux)`.
        integers: `"skip"` gives integer leaves `None`. `"lift"` differentiates them in the
            float dtype of the loss.

    >>> loss = lambda p: jnp.sum(p["n"] * p["w"])
    >>> ss.grad(loss)({"n": jnp.array([2]), "w": jnp.array([0.5])})
    {'n': None, 'w': Array([2.], dtype=float32)}
    """
    both = value_and_grad(fun, argnums, has_aux, integers=integers)

    @functools.wraps(fun, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> PyTree:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return wrapped


def _resolve(numbers: tuple[int, ...], available: int) -> list[int]:
    if not all(-available <= number < available for number in numbers):
        raise TypeError(f"argnums={numbers} is out of range for {available} positional arguments")
    return [int(number) % available for number in numbers]


def _is_integer(leaf: Any) -> bool:
    return aval_of(leaf) is not None and kind_of(dtype_of(leaf)) == Kind.INT


def _float_dtype(loss: Any) -> Any:
    dtype = dtype_of(loss)
    if dtype is not None and kind_of(dtype) == Kind.FLOAT:
        return dtype
    return jax.dtypes.canonicalize_dtype(jnp.float64)


def _name(keys: tuple[Any, ...]) -> str:
    return "args" + jax.tree_util.keystr(keys)


def _warn_if_rounded(integers: dict[str, Any], dtype: Any) -> None:
    def rounded(x: Any) -> bool:
        if isinstance(x, Tracer):  # values unknown: half precision runs out at a few hundred
            return is_half(dtype) and x.dtype.itemsize > 1
        with jax.ensure_compile_time_eval():
            return bool(jnp.any(jnp.asarray(x).astype(dtype).astype(dtype_of(x)) != x))

    if names := [name for name, x in integers.items() if rounded(x)]:
        warn_precision(
            f'integers="lift" rounds {join_truncated(names, 5)} to {dtype}, the dtype of the loss, which '
            "does not hold every such integer. Return the loss in a wider float."
        )
