"""`grad` and `value_and_grad`, which take any pytree and keep the dtypes of its leaves."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, overload

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.tree_util import KeyPath, keystr
from jaxtyping import Array, PyTree

from .._core.arguments import check_callable, check_choice
from .._core.casting.enforce import floats_like, recast
from .._core.messages.errors import DriftWarning, warn, warn_precision
from .._core.messages.formatting import join_truncated
from .._core.pytrees.diff import Drift
from .._core.pytrees.partition import partition
from .._core.pytrees.types import DType, Kind, Leaf, default_float, dtype_of, is_half, kind_of
from .._core.tracing.trace import trace
from .._core.user_steps.calling import split_pair
from .._core.user_steps.packing import floats_in_own_modules, layer_numbers

Integers = Literal["skip", "lift"]
First = TypeVar("First")
Aux = TypeVar("Aux")
Rest = ParamSpec("Rest")


@overload
def value_and_grad(
    fun: Callable[Concatenate[First, Rest], object], *, integers: Integers = ...
) -> Callable[Concatenate[First, Rest], tuple[Array, First]]: ...
@overload
def value_and_grad(
    fun: Callable[Concatenate[First, Rest], tuple[object, Aux]],
    *,
    has_aux: Literal[True],
    integers: Integers = ...,
) -> Callable[Concatenate[First, Rest], tuple[tuple[Array, Aux], First]]: ...
@overload
def value_and_grad(
    fun: Callable[..., object], *options: object, **keywords: object
) -> Callable[..., tuple[PyTree, PyTree]]: ...
def value_and_grad(  # pyright: ignore[reportInconsistentOverload]
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Hashable] = (),
    *,
    integers: Integers = "skip",
    **jax_keywords: Any,
) -> Callable[..., tuple[PyTree, PyTree]]:
    """Like `grad`, but the function also returns the loss.

    Args:
        fun: A function that returns a scalar loss, or `(loss, aux)` with `has_aux=True`.
        argnums: The position of the argument to differentiate, or a sequence of positions.
        has_aux: Whether `fun` returns a second value. It may hold leaves that are not arrays.
        holomorphic: As in `jax.grad`.
        allow_int: As in `jax.grad`.
        reduce_axes: As in `jax.grad`.
        integers: `"skip"` gives integer leaves a gradient of `None`. `"lift"` differentiates them
            as floats, in the dtype of the loss.
        **jax_keywords: Any other keywords that your version of `jax.grad` takes.

    Returns:
        A function that returns `(loss, gradient)`, or `((loss, aux), gradient)` with
        `has_aux=True`.

    Raises:
        TypeError: If `argnums` is invalid, or the output of `fun` does not match `has_aux`.

    Examples:
        >>> ss.value_and_grad(lambda w: w * w)(jnp.bfloat16(3))
        (Array(9, dtype=bfloat16), Array(6, dtype=bfloat16))
    """
    check_callable("fun", fun)
    check_choice("integers", integers, "skip", "lift")
    numbers = tuple(argnums) if isinstance(argnums, Sequence) else (argnums,)
    if not all(hasattr(number, "__index__") for number in numbers):
        raise TypeError(f"argnums must be an integer or a sequence of them, not {argnums!r}")
    jax_keywords |= {"holomorphic": holomorphic, "allow_int": allow_int, "reduce_axes": reduce_axes}
    differentiate = functools.partial(jax.value_and_grad, has_aux=True, **jax_keywords)
    differentiate(fun)  # JAX checks its keywords here, as early as `jax.grad` would.
    warned: set[KeyPath] = set()

    @functools.wraps(fun, updated=())
    def wrapped(*args: PyTree, **kwargs: PyTree) -> tuple[PyTree, PyTree]:
        chosen = _resolve(numbers, len(args))
        arguments = {n: args[n] for n in chosen}
        items, treedef = jax.tree.flatten_with_path(arguments)
        leaves = [leaf for _, leaf in items]
        _warn_of_trained_floats(floats_in_own_modules(arguments), warned)

        def loss(primals: dict[int, Leaf]) -> tuple[Leaf, Callable[[], PyTree]]:
            filled = treedef.unflatten([primals.get(i, x) for i, x in enumerate(leaves)])
            output = fun(*(filled.get(n, arg) for n, arg in enumerate(args)), **kwargs)
            value, aux = _split(output, has_aux)
            arrays, combine = partition(aux, lambda leaf: isinstance(leaf, jax.Array))
            return value, jax.tree_util.Partial(combine, arrays)  # JAX can return only arrays.

        in_layers = layer_numbers(arguments, even_if_traced=True)
        kinds = {i: kind_of(dtype_of(x)) for i, x in enumerate(leaves) if i not in in_layers}
        numeric = {i: leaves[i] for i, kind in kinds.items() if kind != Kind.OPAQUE}
        primals = {i: x for i, x in numeric.items() if allow_int or kinds[i] >= Kind.FLOAT}
        lifted = {i: x for i, x in numeric.items() if kinds[i] == Kind.INT}
        if integers == "lift" and lifted:
            dtype = _float_dtype(trace(loss, primals | lifted).result[0])
            _warn_if_rounded({_name(items[i][0]): x for i, x in lifted.items()}, dtype)
            primals |= recast(lifted, lambda *_: dtype)
        (value, get_aux), result = differentiate(loss)(primals)
        grads, *logs = result if jax_keywords.get("with_logs") else (result,)
        grads = floats_like(grads, primals)  # A `custom_vjp` may return any dtype.
        trees = treedef.unflatten([grads.get(i) for i in range(len(leaves))])
        gradient = (
            tuple(trees[n] for n in chosen) if isinstance(argnums, Sequence) else trees[chosen[0]]
        )
        return (value, get_aux()) if has_aux else value, (gradient, *logs) if logs else gradient

    return wrapped


@overload
def grad(
    fun: Callable[Concatenate[First, Rest], object], *, integers: Integers = ...
) -> Callable[Concatenate[First, Rest], First]: ...
@overload
def grad(
    fun: Callable[Concatenate[First, Rest], tuple[object, Aux]],
    *,
    has_aux: Literal[True],
    integers: Integers = ...,
) -> Callable[Concatenate[First, Rest], tuple[First, Aux]]: ...
@overload
def grad(
    fun: Callable[..., object], *options: object, **keywords: object
) -> Callable[..., PyTree]: ...
def grad(  # pyright: ignore[reportInconsistentOverload]
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Hashable] = (),
    *,
    integers: Integers = "skip",
    **jax_keywords: Any,
) -> Callable[..., PyTree]:
    """Like `jax.grad`, but for any pytree. Each gradient has the dtype of its own leaf.

    Leaves that cannot be differentiated, such as booleans, keys, functions and strings, get `None`.
    So do the Python numbers in Equinox's layers, such as a dropout rate.

    A Python float in an Equinox module of your own does get a gradient, with one `DriftWarning`,
    because `equinox.filter_grad` would give it none. If a `custom_vjp` rule returns the wrong dtype
    for an argument, the gradient is cast, unless another operation uses it first and JAX raises.

    Args:
        fun: A function that returns a scalar loss, or `(loss, aux)` with `has_aux=True`.
        argnums: The position of the argument to differentiate, or a sequence of positions.
        has_aux: Whether `fun` returns a second value. It may hold leaves that are not arrays.
        holomorphic: As in `jax.grad`.
        allow_int: As in `jax.grad`.
        reduce_axes: As in `jax.grad`.
        integers: `"skip"` gives integer leaves a gradient of `None`. `"lift"` differentiates them
            as floats, in the dtype of the loss. It gives a `PrecisionWarning` if that rounds them,
            or under `jit` whenever the loss is in half precision.
        **jax_keywords: Any other keywords that your version of `jax.grad` takes.

    Returns:
        A function that returns the gradient, or `(gradient, aux)` with `has_aux=True`.

    Raises:
        TypeError: If `argnums` is invalid, or the output of `fun` does not match `has_aux`.

    Examples:
        >>> loss = lambda p: jnp.sum(p["n"] * p["w"])
        >>> ss.grad(loss)({"n": jnp.array([2]), "w": jnp.array([0.5])})
        {'n': None, 'w': Array([2.], dtype=float32)}
    """
    options = argnums, has_aux, holomorphic, allow_int, reduce_axes
    both = value_and_grad(fun, *options, integers=integers, **jax_keywords)

    @functools.wraps(fun, updated=())
    def wrapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return wrapped


def _split(output: PyTree, has_aux: bool) -> tuple[Leaf, PyTree]:
    if has_aux:
        return split_pair(output, "with has_aux=True, fun must return (loss, aux)")[:2]
    if isinstance(output, tuple | list) and len(output) == 2:
        raise TypeError("fun returned a pair: if it is (loss, aux), pass has_aux=True")
    return output, None


def _resolve(numbers: tuple[int, ...], available: int) -> list[int]:
    if not all(-available <= number < available for number in numbers):
        raise TypeError(f"argnums={numbers} is out of range for {available} positional arguments")
    return [int(number) % available for number in numbers]


def _float_dtype(loss: Leaf) -> DType:
    dtype = dtype_of(loss)
    return dtype if dtype is not None and kind_of(dtype) == Kind.FLOAT else default_float()


def _name(keys: KeyPath) -> str:
    return "args" + keystr(keys)


def _warn_of_trained_floats(paths: list[KeyPath], warned: set[KeyPath]) -> None:
    if not warned.issuperset(paths):
        warned.update(paths)
        drifts = [Drift(keys, "Python float", "array", ("static",), "args") for keys in paths]
        names = join_truncated([_name(keys) for keys in paths], 5)
        message = (
            f"a Python float in a module gets a gradient, and will be trained: {names}. "
            "equinox.filter_grad would give it none. If it is a setting, declare it with "
            "equinox.field(static=True). If it is a parameter, make it an array."
        )
        warn(DriftWarning(message, drifts))


def _warn_if_rounded(integers: dict[str, Leaf], dtype: DType) -> None:
    def rounded(x: Leaf) -> bool:
        if isinstance(x, Tracer):  # Half precision holds integers only up to a few hundred.
            return is_half(dtype) and x.dtype.itemsize > 1
        with jax.ensure_compile_time_eval():
            return bool(jnp.any(jnp.asarray(x).astype(dtype).astype(dtype_of(x)) != x))

    names = [name for name, x in integers.items() if rounded(x)]
    if names:
        warn_precision(
            f'integers="lift" rounds {join_truncated(names, 5)} to {dtype}, the dtype of the loss, '
            "which does not hold every such integer. Return the loss in a wider float."
        )
