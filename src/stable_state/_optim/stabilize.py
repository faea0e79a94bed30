"""`stabilize`, which wraps any optax optimizer so that its state keeps its type."""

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
from .options import KeepWideLike, Options, Rounding, StoreLike, UpdatesLike, Weights, parse_options
from .update import update_state

Tx = TypeVar("Tx", bound=Optimizer)


class Stabilized(NamedTuple):
    """The arguments from which `stabilize` made an optimizer."""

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
    store: StoreLike = None,
) -> Tx:
    """Wraps an optimizer so that `update` returns state of the type that it was given.

    With the default options, if no cast is needed, you get the same program as with plain optax.
    The other options store the state in fewer bytes, and make half-precision weights train as
    float32 weights do.

    Args:
        tx: Any `optax.GradientTransformation`, or an `optax.MultiSteps`. Wrap the outermost one.
        on_drift: What to do when a type changes. `"cast"` casts it back if the cast rules allow
            that, `"warn"` also warns of each cast, and `"raise"` raises `DriftError`.
        updates_like: Whose dtypes the updates get. `"params"` uses the parameters, or the gradients
            if `update` is given no parameters. `"grads"` uses the gradients. `None` casts nothing.
        state_dtype: `jnp.float32` or `jnp.float64` keeps and computes the state in at least that
            dtype. `jnp.bfloat16`, `"8bit"` and `jnp.int8` compute in float32, and use that format
            for the leaves that train well in it.
        rounding: How values are rounded into narrow state: `"stochastic"` or `"nearest"`. The
            default is `"stochastic"`, except for `jnp.bfloat16` state with unprotected weights.
        key: The random key or integer seed for stochastic rounding. By default the seed is computed
            from the values of the parameters that `init` is given.
        check_values: Whether to raise at run time if a cast overflows or changes an integer.
        weights: How to keep small steps from rounding away in bfloat16 or float16 weights.
            `"stochastic"` rounds them stochastically, and takes no memory. `"compensated"` keeps
            the rounding error in a residual. `"nearest"` accepts plain rounding, without a warning.
        keep_wide: The leaves that must not be narrowed. Give field names or dict keys that are on
            their paths, or a function of `(path, leaf)` that returns a boolean.
        store: The format of particular leaves, in place of the library's choice. Give a dict from
            such names to `"8bit"`, `jnp.int8`, `jnp.bfloat16` or `jnp.float32`, or a function of
            `(path, leaf)` that returns one of those or `None`. If several match, the widest wins.

    Returns:
        An optimizer of the same class as `tx`. Its `update` raises `DriftError` if the state
        changes in a way that no cast can undo.

    Raises:
        TypeError: If `tx` is not an optimizer.
        ValueError: If an option is invalid or conflicts with another. `init` raises it if a name in
            `store` or `keep_wide` matches no leaf.

    Examples:
        >>> tx = ss.stabilize(optax.adam(0.125), weights="stochastic")
        >>> w = jnp.ones(2, jnp.bfloat16)
        >>> state = tx.init(w)
        >>> updates, new_state = tx.update(jnp.ones(2), state, w)
        >>> updates, ss.diff(state, new_state)
        (Array([-0.125, -0.125], dtype=bfloat16), ())
    """
    check_optimizer(tx)
    options = parse_options(
        on_drift, updates_like, state_dtype, rounding, key, check_values, weights, keep_wide, store
    )
    made = stabilized(tx)
    if key is None and made and made.options == options:
        return tx

    # These must be plain closures over `tx`. optimistix turns closure variables into a pytree,
    # which is how it takes a new learning rate without compiling again.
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
    """Returns a copy of `tx` with these methods.

    The copy has the same class, because optax decides by class how to call an optimizer.
    """
    own = getattr(tx, "__dict__", None)
    if isinstance(tx, tuple) and methods.keys() <= set(getattr(tx, "_fields", ())):
        stable = tx._replace(**methods)
    elif own is not None and (jax.tree_util.all_leaves([tx]) or methods.keys() <= own.keys()):
        stable = copy.copy(tx)
    else:  # Its methods cannot be replaced, or would come back when it is unflattened.
        return optax.GradientTransformation(**methods)
    if own is not None:
        vars(stable).update(own)
        vars(stable).update({k: f for k, f in methods.items() if getattr(stable, k) is not f})
    return stable
