"""Calls an optimizer, casts its results back, and explains what cannot be cast."""

import contextlib
import dataclasses
from typing import Literal

import jax
import optax
from jaxtyping import PyTree

from ..._core.casting.enforce import OnDrift, enforce, is_refused, made_strong, report
from ..._core.casting.placement import (
    in_memory_spaces,
    on_device,
    shard_like_parameters,
    vary_beside,
)
from ..._core.messages.errors import DriftError, OutgrownStateError, drift_error
from ..._core.pytrees.diff import Change, ChooseDtype, Comparison, compare, compare_dtypes
from ..._core.pytrees.paths import by_names, counterparts
from ..._core.pytrees.rules import is_coarse, join_varying
from ..._core.pytrees.types import (
    FLOAT16,
    DType,
    Kind,
    Leaf,
    LeafType,
    Optimizer,
    default_float,
    dtype_of,
    is_half,
    is_narrower,
    kind_of,
    offloaded,
)
from ..._core.tracing.modes import carry_may_vary
from ..._core.tracing.trace import abstract
from ..inspection.parameters import trainable
from .advice import advice_on
from .call import Call, Result
from .non_floats import NonFloats, gradients_without_state, showing_model
from .pinned import remember, traced_dtypes
from .retry import run_update

UpdatesLike = Literal["params", "grads"] | None

_SUBJECT = "the optimizer's output"
_WOULD_STALL = (
    "This leaf is narrower than the weights, and a running average would stall if it were cast "
    "back on every step. Pass state_dtype=jnp.float32 or jnp.bfloat16 to stabilize. If the state "
    "was made for other weights, use state = stable_state.convert_state(state, tx.init(params))."
)
_COMPLEX_RATES = (
    "optax.inject_hyperparams has made the hyperparameters complex, as some of the weights are. "
    "Pass it hyperparam_dtype=jnp.float32."
)


@dataclasses.dataclass(frozen=True)
class KeepTypes:
    """An optimizer whose `update` returns state of the types that it was given.

    The attributes are the arguments of `stabilize` that have the same names. With `is_promoted`,
    the caller has widened the state, even where the optimizer pins a narrow dtype.
    """

    tx: Optimizer
    on_drift: OnDrift = "cast"
    updates_like: UpdatesLike = "params"
    check_values: bool | None = None
    is_promoted: bool = False

    def init(self, params: PyTree) -> optax.OptState:
        floats = trainable(params)
        is_narrow = any(is_narrower(dtype_of(x), default_float()) for x in jax.tree.leaves(floats))
        # The real call comes last, since an optimizer may keep what it is given.
        pinned = traced_dtypes(self.tx, params) if is_narrow else None
        with contextlib.nullcontext() if floats is params else showing_model(self.tx, params):
            state = made_strong(self.tx.init(floats))
        remember(self.tx, params, state, pinned)
        return shard_like_parameters(vary_beside(state, floats), floats)

    def update(
        self, grads: PyTree, state: PyTree, params: PyTree = None, /, *args: object, **extra: PyTree
    ) -> Result:
        memory_spaces = offloaded(state)
        state = on_device(state) if memory_spaces else state
        non_floats = NonFloats(grads, params, state)
        call = Call(self.tx, non_floats.grads, state, non_floats.params, args, extra, non_floats)
        (updates, new_state), accepted = self._run(call)
        updates = _real_for_real_gradients(updates, call)

        of_state = compare(state, new_state, "state")
        wanted = self.dtypes_of_updates(updates, call.grads, call.params)
        of_updates = compare_dtypes(updates, wanted, "updates")
        if of_state.changes or of_state.mismatches or of_updates.changes:
            of_state = _allowing_moves(of_state, memory_spaces)
            new_state, updates = self._cast_back(of_state, of_updates, call, accepted)
        if memory_spaces:
            new_state = in_memory_spaces(new_state, memory_spaces)
        return non_floats.complete(updates), new_state

    def dtypes_of_updates(self, updates: PyTree, grads: PyTree, params: PyTree) -> ChooseDtype:
        """Returns a function that gives each update the dtype that `updates_like` asks for."""
        if self.updates_like is None:
            return lambda *_: None
        lacks_params = self.updates_like == "params" and params is None
        uses_grads = self.updates_like == "grads" or lacks_params
        others = counterparts(updates, grads if uses_grads else params)

        def choose(position: int, _: DType) -> DType | None:
            dtype = dtype_of(others[position])
            # The weights may be wider than their gradients, and float16 would flush small steps.
            return None if lacks_params and dtype == FLOAT16 else dtype

        return choose

    def _run(self, call: Call) -> tuple[Result, Call]:
        try:
            return run_update(call, self.on_drift, self.is_promoted)
        except (TypeError, ValueError) as error:
            if "smallest normal float16" in str(error):
                error.add_note("stable_state: stabilize(tx, state_dtype=jnp.float32) fixes this.")
            # Arithmetic on `None`, and trees that do not match, raise these classes themselves.
            if type(error) in (TypeError, ValueError):
                cause = gradients_without_state(call.grads, call.state, call.params)
                if cause is not None:
                    raise cause from error
            raise

    def _cast_back(
        self, state: Comparison, updates: Comparison, call: Call, accepted: Call
    ) -> list[PyTree]:
        """`accepted` is the call that the optimizer took. It is `call`, or a promoted one."""
        replay = accepted.replay()
        try:  # A promotion has been reported already, and undoing it is no further drift.
            on_drift = self.on_drift if accepted is call else "cast"
            report([state, updates], _SUBJECT, on_drift, replay, advice_on)
        except DriftError as error:
            if not is_refused(state):
                raise
            if _has_complex_hyperparameters(call.state):
                raise DriftError(f"{error}\n\n{_COMPLEX_RATES}", error.drifts) from None
            before, after = jax.tree.map(abstract, (call.state, state.tree))
            raise OutgrownStateError(error, before, after) from None

        if not any(is_half(dtype_of(x)) for x in jax.tree.leaves(call.non_floats.model)):
            rounded = [change for change in state.changes if is_coarse(change.before, change.after)]
            if rounded and accepted is call:
                raise drift_error(
                    _SUBJECT, state.drifts(rounded), replay, advise=lambda _: _WOULD_STALL
                )
        return enforce([state, updates], _SUBJECT, check_values=self.check_values)


def _real_for_real_gradients(updates: PyTree, call: Call) -> PyTree:
    """Makes an update real again if it is complex only because another leaf is.

    `optax.flatten` joins real and complex leaves in one array. `apply_updates` does the same cast.
    """
    if not any(_is_complex(grad) for grad in jax.tree.leaves(call.grads)):
        return updates
    leaves, treedef = jax.tree.flatten(updates)
    rows = zip(leaves, *(counterparts(updates, x) for x in (call.grads, call.params)), strict=True)
    return treedef.unflatten(
        update.real if _is_complex(update) and not any(map(_is_complex, own)) else update
        for update, *own in rows
    )


def _is_complex(leaf: Leaf) -> bool:
    return kind_of(dtype_of(leaf)) == Kind.COMPLEX


def _has_complex_hyperparameters(state: PyTree) -> bool:
    return any("hyperparams" in names and _is_complex(x) for names, x in by_names(state).items())


def _allowing_moves(state: Comparison, memory_spaces: dict[int, str]) -> Comparison:
    """Accepts leaves that went back to the host, or that began to vary inside one of our loops."""
    may_vary = carry_may_vary.get()

    def target(change: Change) -> LeafType:
        position, before, after = change
        if position in memory_spaces:
            before = dataclasses.replace(before, memory_space=after.memory_space)
        return join_varying(before, after) if may_vary else before

    return state.retarget(target)
