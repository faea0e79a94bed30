"""`stabilize`: any optax optimizer, with state that keeps its type."""

import copy
from typing import Any, TypeVar

import optax
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray, PyTree

from .._cast.enforce import OnDrift
from .._core.types import Optimizer
from .options import Rounding, UpdatesLike, parse_options
from .update import init_state, update_state

Tx = TypeVar("Tx", bound=Optimizer)


def stabilize(
    tx: Tx,
    *,
    on_drift: OnDrift = "cast",
    updates_like: UpdatesLike = "params",
    state_dtype: DTypeLike | None = None,
    rounding: Rounding = "nearest",
    key: PRNGKeyArray | int | None = None,
    check_values: bool = False,
) -> Tx:
    """Wraps an optimizer so that `update` returns state of the type it was given.

    Args:
        tx: A `GradientTransformation`, with or without extra arguments, or a `MultiSteps`.
            Wrap the outermost one.
        on_drift: `"cast"` repairs what the cast rules allow; `"raise"` repairs nothing.
        updates_like: Whose dtypes the updates take: `"params"` (the gradients' when no
            parameters are passed), `"grads"`, or `None` to leave them alone.
        state_dtype: `float32` or `float64` to keep and compute state in at least that
            dtype; `bfloat16` to store its large leaves narrow and compute in float32.
        rounding: `"stochastic"` makes the bfloat16 store unbiased. It is the one option
            that wraps the state, as `(inner, noise)`.
        key: The random key or integer seed of stochastic rounding.
        check_values: Raise at run time if a cast overflows or wraps an integer.

    >>> tx = ss.stabilize(optax.adam(0.125), state_dtype=jnp.float32)
    >>> w = jnp.ones(2, jnp.bfloat16)
    >>> state = tx.init(w)
    >>> updates, new_state = tx.update(jnp.ones(2), state, w)
    >>> updates, ss.diff(state, new_state)
    (Array([-0.125, -0.125], dtype=bfloat16), ())
    """
    check_optimizer(tx)
    options = parse_options(on_drift, updates_like, state_dtype, rounding, key, check_values)
    if key is None and getattr(tx.update, "stabilized_with", None) == options:
        return tx

    # Plain closures over `tx`: optimistix turns their cells into a pytree, which is how
    # a new learning rate avoids a new compile.
    def init(params: PyTree) -> optax.OptState:
        return init_state(tx, options, key, params)

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, *args: Any, **extra_args: Any
    ) -> tuple[PyTree, optax.OptState]:
        return update_state(tx, options, updates, state, params, args, extra_args)

    vars(update)["stabilized_with"] = options
    if isinstance(tx, optax.MultiSteps):
        stable = copy.copy(tx)  # its other methods go through these two
        vars(stable).update(init=init, update=update)
        return stable
    # The class decides whether `chain` forwards extra arguments, so it is kept.
    takes_extras = isinstance(tx, optax.GradientTransformationExtraArgs)
    kind: Any = (
        optax.GradientTransformationExtraArgs if takes_extras else optax.GradientTransformation
    )
    return kind(init, update)


def check_optimizer(tx: Any) -> None:
    methods = (getattr(tx, name, None) for name in ("init", "update"))
    if isinstance(tx, type) or not all(map(callable, methods)):
        name = getattr(tx, "__name__", None)
        advice = f": call it first, as in {name}(...)" if callable(tx) and name else ""
        raise TypeError(
            "tx must be an optax optimizer (a GradientTransformation or MultiSteps), "
            f"not {name or type(tx).__name__}{advice}"
        )
