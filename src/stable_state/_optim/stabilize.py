"""`stabilize`: any optax optimizer, with state that keeps its type."""

import copy
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import jax
import optax
from jax.typing import DTypeLike
from jaxtyping import PyTree

from .._cast.enforce import OnDrift
from .._cast.rounding import Key
from .._core.types import Optimizer
from .init import init_state
from .options import KeepWideLike, Options, Rounding, UpdatesLike, Weights, parse_options
from .update import update_state

Tx = TypeVar("Tx", bound=Optimizer)


class Stabilized(NamedTuple):
    """What an optimizer that `stabilize` returned was made from."""

    inner: Optimizer
    options: Options


def stabilize(
    tx: Tx,
    *,
    on_drift: OnDrift = "cast",
    updates_like: UpdatesLike = "params",
    state_dtype: DTypeLike | None = None,
    rounding: Rounding | None = None,
    key: Key | None = None,
    check_values: bool = False,
    weights: Weights = None,
    keep_wide: KeepWideLike = (),
) -> Tx:
    """Wraps an optimizer so that `update` returns state of the type it was given.

    Args:
        tx: A `GradientTransformation` of any class, or a `MultiSteps`. Wrap the outermost one.
        on_drift: `"cast"` repairs what the cast rules allow, `"warn"` also reports each
            repair, and `"raise"` repairs nothing.
        updates_like: Whose dtypes the updates take: `"params"` (the gradients' when no
            parameters are passed), `"grads"`, or `None` to leave them alone.
        state_dtype: `float32` or `float64` to keep and compute state in at least that dtype.
            `bfloat16` or `int8` to compute in float32, and store narrow the leaves that can
            bear it.
        rounding: How narrow state is stored. Unless given, it is `"stochastic"` with int8 or
            protected weights, and `"nearest"` otherwise.
        key: The random key or integer seed of stochastic rounding; 0 unless given.
        check_values: Raise at run time if a cast overflows, or changes an integer.
        weights: Keeps small steps from rounding away in bfloat16 or float16 weights.
            `"stochastic"` takes no memory, and `"compensated"` keeps a residual. Both compute
            in at least float32. `"nearest"` says that plain rounding is meant.
        keep_wide: Leaves to keep out of narrow storage: field names or dict keys on their
            path, or a function of `(path, leaf)`.

    >>> tx = ss.stabilize(optax.adam(0.125), weights="stochastic")
    >>> w = jnp.ones(2, jnp.bfloat16)
    >>> state = tx.init(w)
    >>> updates, new_state = tx.update(jnp.ones(2), state, w)
    >>> updates, ss.diff(state, new_state)
    (Array([-0.125, -0.125], dtype=bfloat16), ())
    """
    check_optimizer(tx)
    options = parse_options(
        on_drift, updates_like, state_dtype, rounding, key, check_values, weights, keep_wide
    )
    if key is None and (made := stabilized(tx)) and made.options == options:
        return tx

    # Plain closures over `tx`: optimistix turns their cells into a pytree, which is how
    # a new learning rate avoids a new compile.
    def init(params: PyTree) -> optax.OptState:
        return init_state(tx, options, key, params)

    def update(
        updates: PyTree,
        state: optax.OptState,
        params: PyTree = None,
        *args: object,
        **extra_args: object,
    ) -> tuple[PyTree, optax.OptState]:
        return update_state(tx, options, updates, state, params, args, extra_args)

    vars(update)["stabilized"] = Stabilized(tx, options)
    return cast(Tx, _with_methods(tx, init=init, update=update))


def stabilized(tx: Optimizer) -> Stabilized | None:
    return getattr(tx.update, "stabilized", None)


def check_optimizer(tx: object) -> None:
    methods = (getattr(tx, name, None) for name in ("init", "update"))
    if isinstance(tx, type) or not all(map(callable, methods)):
        name = getattr(tx, "__name__", None)
        advice = f": call it first, as in {name}(...)" if callable(tx) and name else ""
        raise TypeError(
            "tx must be an optax optimizer (a GradientTransformation or MultiSteps), "
            f"not {name or type(tx).__name__}{advice}"
        )


def _with_methods(tx: Optimizer, **methods: Callable[..., PyTree]) -> object:
    """A copy of the same class: optax tells by class how to call an optimizer."""
    own = getattr(tx, "__dict__", None)
    if isinstance(tx, tuple) and methods.keys() <= set(getattr(tx, "_fields", ())):
        stable = tx._replace(**methods)
    elif own is not None and (jax.tree_util.all_leaves([tx]) or methods.keys() <= own.keys()):
        stable = copy.copy(tx)
    else:  # its methods cannot be replaced, or would come back when it is unflattened
        return optax.GradientTransformation(**methods)
    if own is not None:
        vars(stable).update(own)
        vars(stable).update({k: f for k, f in methods.items() if getattr(stable, k) is not f})
    return stable
