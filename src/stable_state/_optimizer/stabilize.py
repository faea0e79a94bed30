"""`stabilize`, which puts two layers around an optax optimizer.

The inner one, `KeepTypes`, casts the optimizer's results back to the types that it was given. The
outer one, `LowPrecision`, gives it float32 values in place of narrow ones, and rounds the results.
"""

import copy
import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import jax
import optax
from jax.typing import DTypeLike
from jaxtyping import PyTree

from .._core.arguments import check_choice, check_optimizer, optional_flag
from .._core.casting.enforce import OnDrift
from .._core.casting.placement import place_beside, without_shared_arrays
from .._core.pytrees.types import Optimizer, offloaded
from .._core.repairs import repaired_if_refused
from .formats.rounding import Key, check_key
from .keep_types.layer import KeepTypes, UpdatesLike
from .low_precision.layer import LowPrecision
from .low_precision.settings import (
    Rounding,
    Settings,
    ShardAxesLike,
    StoreLike,
    Weights,
    parse_settings,
)
from .offload import with_staged_fetches

Tx = TypeVar("Tx", bound=Optimizer)

_DEFAULTS = Settings()


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of one `stabilize`. Equal options let a rebuilt optimizer reuse its program."""

    on_drift: OnDrift
    updates_like: UpdatesLike
    check_values: bool | None
    settings: Settings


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
    rounding: Rounding = None,
    key: Key | None = None,
    check_values: bool | None = None,
    weights: Weights = None,
    store: StoreLike = None,
    shard_axes: ShardAxesLike = None,
) -> Tx:
    """Wraps an optimizer so that its state keeps its type, and half-precision weights learn.

    With float32 weights, if no cast is needed, you get the same program as with plain optax. With
    bfloat16 or float16 weights, the optimizer runs in float32, and its steps are rounded onto the
    weights so that small ones are not lost. To save memory, pass a `state_dtype`.

    A protected weight is not changed by a zero update or a skipped step. A step that takes away
    more than half of it is itself rounded. You may edit or reload the weights: a residual is a
    fraction of the weight's last bit, so it is never more than half of that bit of the new value.

    With default options and float32 parameters, `tx.init` is called exactly once. Otherwise `tx` is
    also traced on abstract values, once for each type of parameters:

    - With half-precision weights, `init` and `update` are traced, to find which weights are frozen,
      whether the updates use a copy of the weights, and whether promotion changes anything.
    - With narrow state, `init` is traced on slightly different shapes too, to find the leaves that
      have one number per weight. If that fails, your own leaves stay in float32, with a warning.

    The real call to `init` comes last, so an optimizer that keeps its parameters is left with the
    real ones. If `update` has to run again on wider floats, JAX's side effects still happen once,
    but plain Python code may run more often. A function among the extra arguments, such as
    `value_fn`, gets its first argument in the model's own dtypes. For that it is wrapped in a
    pytree that forwards its attributes.

    Args:
        tx: Any `optax.GradientTransformation`, or an `optax.MultiSteps`. Wrap the outermost one.
        on_drift: What to do when a type changes. `"cast"` casts it back if the cast rules allow
            that, `"warn"` also warns of each cast, and `"raise"` raises `DriftError`. That covers
            the updates too, but not the conversions for half precision and narrow state.
        updates_like: Whose dtypes the updates get. `"params"` uses the parameters, or the gradients
            if `update` is given no parameters. `"grads"` uses the gradients, and `None` casts
            nothing. Those two are for a stage inside a chain, and protect no weights.
        state_dtype: `jnp.bfloat16` or `"8bit"` stores the leaves that train well in that format
            in it. `jnp.float32` or `jnp.float64` keeps and computes the state in at least that.
        rounding: How values are rounded into narrow state. The default is `"stochastic"`. With
            `"nearest"`, slow averages stall.
        key: The random key or integer seed for stochastic rounding. By default the seed is computed
            from the values of the parameters that `init` is given.
        check_values: Which casts are checked at run time. By default it is those that could wrap
            an integer. `True` checks every cast for overflow, and `False` checks nothing.
        weights: How steps reach half-precision weights. `"stochastic"` rounds them stochastically,
            and takes no memory. `"compensated"` keeps the rounding error in a residual. By default
            it is the first, unless noise in the weights would mislead the optimizer. `"nearest"`
            accepts plain rounding, and without a `state_dtype` gives optax's half-precision state.
        store: The format of particular leaves, in place of the library's choice. Give a dict from
            field names or dict keys on their paths to `"8bit"`, `jnp.bfloat16` or `jnp.float32`,
            or a function of `(path, leaf)` that returns one of those or `None`. If several names
            match, the widest format wins.
        shard_axes: The name of the axis over which `"8bit"` state is split, or a tuple of names.
            Pass `()` for replicas and independent runs. It is needed only under `pmap` and
            `shard_map(check_vma=False)`, where no type shows that.

    Returns:
        An optimizer of the same class as `tx`. Its `update` raises `DriftError` if the state
        changes in a way that no cast can undo, or if a later stage would undo the protection of
        the weights.

    Raises:
        TypeError: If `tx` is not an optimizer.
        ValueError: If an option is invalid or conflicts with another. `init` raises it if a name in
            `store` matches no leaf.

    Examples:
        >>> tx = ss.stabilize(optax.adam(0.125))
        >>> w = jnp.ones(2, jnp.bfloat16)
        >>> state = tx.init(w)
        >>> updates, new_state = tx.update(jnp.ones(2), state, w)
        >>> updates, ss.diff(state, new_state)
        (Array([-0.125, -0.125], dtype=bfloat16), ())
    """
    check_optimizer(tx)
    check_choice("on_drift", on_drift, "cast", "raise", "warn")
    check_choice("updates_like", updates_like, "params", "grads", None)
    is_stage = updates_like != "params"
    settings = parse_settings(state_dtype, rounding, weights, store, is_stage, shard_axes)
    options = Options(on_drift, updates_like, optional_flag("check_values", check_values), settings)
    if key is not None:
        check_key(key)
    made = stabilized(tx)
    if key is None and made and made.options == options:
        return tx

    # These must be plain closures over `tx`. optimistix turns closure variables into a pytree,
    # which is how it takes a new learning rate without compiling again.
    def init(params: PyTree) -> optax.OptState:
        state = _as_outside_a_block(lambda: _layers(tx, options, key).init(params))
        return place_beside(without_shared_arrays(state, params), params)

    def update(
        updates: PyTree,
        state: optax.OptState,
        params: PyTree = None,
        *args: object,
        **extra_args: object,
    ) -> tuple[PyTree, optax.OptState]:
        def of_state(state: optax.OptState) -> tuple[PyTree, optax.OptState]:
            layers = _layers(tx, options, key)
            return _as_outside_a_block(
                lambda: layers.update(updates, state, params, *args, **extra_args)
            )

        return (
            with_staged_fetches(of_state, state, updates) if offloaded(state) else of_state(state)
        )

    vars(update)["stabilized"] = Stabilized(tx, options)
    return cast(Tx, _with_methods(tx, init=init, update=update))


def stabilized(tx: Optimizer) -> Stabilized | None:
    return getattr(tx.update, "stabilized", None)


def _as_outside_a_block(call: Callable[[], PyTree]) -> PyTree:
    """In `stabilize_loops`, a repair would forestall our own retry, and give other bits.

    The block is needed only if that fails, as when `value_fn` has a loop that `lax` refuses.
    """
    return repaired_if_refused(call, call)


def _layers(tx: Optimizer, options: Options, key: Key | None) -> KeepTypes | LowPrecision:
    inner = KeepTypes(tx, options.on_drift, options.updates_like, options.check_values)
    made = stabilized(tx)
    if made and options.settings == _DEFAULTS and not made.options.settings.is_stage:
        return inner  # The wrapper that `tx` already has chooses the precision.
    promoted = dataclasses.replace(inner, is_promoted=True)
    probed = KeepTypes(tx, is_promoted=True)
    return LowPrecision(inner, promoted, tx, probed, options.settings, key, inner.dtypes_of_updates)


def _with_methods(tx: Optimizer, **methods: Callable[..., PyTree]) -> object:
    """Returns a copy of `tx` with these methods.

    The copy has the same class, because optax decides by class how to call an optimizer.
    """
    own = getattr(tx, "__dict__", None)
    if isinstance(tx, tuple) and methods.keys() <= set(getattr(tx, "_fields", ())):
        stable = cast(NamedTuple, tx)._replace(**methods)
    elif own is not None and (jax.tree_util.all_leaves([tx]) or methods.keys() <= own.keys()):
        stable = copy.copy(tx)
    else:  # Its methods cannot be replaced, or would come back when it is unflattened.
        return optax.GradientTransformation(**methods)
    if own is not None:
        vars(stable).update(own)
        vars(stable).update({k: f for k, f in methods.items() if getattr(stable, k) is not f})
    return stable
