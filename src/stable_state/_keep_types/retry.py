"""Running the inner optimizer's `update` again, in wider floats, if it raises on mixed dtypes.

Optimizers that use `lax.cond` or `lax.while_loop` raise a `TypeError` before any cast could help.
Each attempt is traced before it is run, so that a failed one has no effect.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterator

import jax
from jaxtyping import PyTree

from .. import _compat
from .._casting.enforce import OnDrift, promote, recast
from .._messages.errors import DriftError, DriftWarning, drift_error, drift_message, warn
from .._pytrees.diff import compare
from .._pytrees.types import (
    DType,
    Kind,
    Leaf,
    Optimizer,
    aval_of,
    default_float,
    dtype_of,
    is_narrower,
    kind_of,
)
from .._tracing.trace import Failure, attempt, try_trace
from .._wrapping.cache import PerOptimizer
from .._wrapping.parameters import trainable
from .call import Call, Result
from .non_floats import showing_model

Run = Callable[[], Result]

_PROMOTED = "the optimizer raises on this mix of dtypes, and would run with its inputs"


@dataclasses.dataclass
class PinnedDtypes:
    """The dtypes of an optimizer's state on parameters of the default float type.

    A narrower one, such as a `mu_dtype`, is pinned by the optimizer, and must not be promoted.

    Attributes:
        by_size: The dtype of each leaf, by the default float type and the number of leaves.
        traced: The types of parameters for which `init` has been traced to find those.
    """

    by_size: dict[tuple[DType, int], list[DType | None]] = dataclasses.field(default_factory=dict)
    traced: set[object] = dataclasses.field(default_factory=set)

    def note(self, leaves: Collection[Leaf]) -> None:
        self.by_size[default_float(), len(leaves)] = [dtype_of(leaf) for leaf in leaves]

    def learn(self, tx: Optimizer, params: PyTree) -> None:
        """Traces `init` on promoted parameters, once for each type of parameters."""
        leaves, treedef = jax.tree.flatten(params)
        signature = treedef, tuple(aval_of(leaf) for leaf in leaves), default_float()
        if signature in self.traced:
            return
        self.traced.add(signature)
        with showing_model(tx, params):
            traced = try_trace(lambda p: tx.init(promote(p, default_float())), trainable(params))
        if not isinstance(traced, Failure):
            self.note(traced.leaves.values())

    def of(self, state: PyTree) -> list[DType | None] | None:
        return self.by_size.get((default_float(), len(jax.tree.leaves(state))))


pinned_dtypes = PerOptimizer(lambda _: PinnedDtypes()).of


def run_update(call: Call, on_drift: OnDrift) -> tuple[Result, Call]:
    """Returns the updates and the new state, and the call that gave them."""
    dtypes = {*call.float_dtypes, *(pinned_dtypes(call.tx).of(call.state) or ())}
    if not any(is_narrower(dtype, default_float()) for dtype in dtypes):
        return call(), call

    staged = _compat.any_staged(call.leaves)
    for candidate in _candidates(call):
        run = _trace_apart(candidate) if staged else _trace_first(candidate)
        if _may_be_dtypes(run):
            continue
        if isinstance(run, Failure):
            # Either the user should see this error, or the call needs values and not tracers.
            return candidate(), candidate
        if candidate is not call:
            _report_promotion(call, on_drift)
        return run(), candidate
    if not staged:
        result = attempt(call)
        if not isinstance(result, Failure):  # It was the tracing that the optimizer objected to.
            return result, call
    candidate = _promoted_as_init_would(call)
    return candidate(), candidate  # This raises whatever is still wrong once the dtypes agree.


def _report_promotion(call: Call, on_drift: OnDrift) -> None:
    if on_drift == "cast":
        return
    wide = _promoted_as_init_would(call)
    drifts = [
        drift
        for name in ("state", "grads", "params")
        for drift in compare(getattr(call, name), getattr(wide, name), name).drifts()
    ]
    if on_drift == "raise":
        raise drift_error(_PROMOTED, drifts)
    warn(DriftWarning(drift_message(_PROMOTED, drifts, None, ""), drifts))


def _candidates(call: Call) -> Iterator[Call]:
    yield call
    yield _promoted_as_init_would(call)
    yield call.promoted(default_float())


def _promoted_as_init_would(call: Call) -> Call:
    """Promotes the call, except for state whose dtype the optimizer pins."""
    wide = call.promoted(default_float())
    pinned = pinned_dtypes(call.tx)
    if not pinned.by_size:  # `init` has never been called, so tracing it is harmless.
        pinned.learn(call.tx, call.non_floats.model)
    dtypes = pinned.of(call.state)
    if dtypes is None:
        return wide

    def choose(position: int, own: DType) -> DType | None:
        return dtypes[position] if kind_of(dtypes[position]) == kind_of(own) >= Kind.FLOAT else None

    return dataclasses.replace(wide, state=recast(call.state, choose))


def _trace_apart(call: Call) -> Run | Failure:
    """Traces the call so that a failure leaves nothing in the enclosing jaxpr.

    The function that is returned adds the traced equations to that jaxpr, without tracing again.
    """
    outcomes = []

    @_compat.inlined_jit
    def arrays() -> dict[int, jax.Array]:
        result = attempt(call)
        if isinstance(result, Failure):
            # The error's traceback holds tracers, so only the kind of error is kept.
            outcomes.append(Failure(TypeError() if _may_be_dtypes(result) else Exception()))
            return {}
        leaves, treedef = jax.tree.flatten(result)
        traced = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array)}
        outcomes.append(([None if i in traced else x for i, x in enumerate(leaves)], treedef))
        return traced

    arrays.trace()
    if isinstance(outcomes[0], Failure):
        return outcomes[0]
    others, treedef = outcomes[0]

    def run() -> Result:
        traced = arrays()
        return treedef.unflatten([traced.get(i, other) for i, other in enumerate(others)])

    return run


def _trace_first(call: Call) -> Run | Failure:
    traced = try_trace(call)
    return traced if isinstance(traced, Failure) else call


def _may_be_dtypes(outcome: object) -> bool:
    error = outcome.error if isinstance(outcome, Failure) else None
    if isinstance(error, DriftError | jax.errors.JAXTypeError):
        return False
    return isinstance(error, TypeError)
