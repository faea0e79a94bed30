"""Curing mixed dtypes that make an optimizer raise inside its own `update`.

Such an optimizer has a `cond` or a loop that no cast afterwards can reach, so it is run
again in wider floats. An attempt that fails must leave no side effect behind: in a trace it
is traced apart and inlined on success, and outside one it is first rehearsed abstractly.
"""

import dataclasses
from collections.abc import Callable, Iterator

import jax
from jaxtyping import PyTree

from .. import _compat
from .._cast.dtypes import floats_like, is_narrower
from .._core.diff import Drift, compare
from .._core.tracing import Failure, attempt, try_trace
from .._core.types import aval_of, default_float
from .._report.errors import DriftError, drift_error
from .._step.memo import memo_of
from .calls import Call, enclosing
from .masks import showing

Result = tuple[PyTree, PyTree]
Run = Callable[[], Result]

PROMOTED = "the optimizer raises on this mix of dtypes, and would run with its inputs"


def run_update(call: Call, *, allow_promotion: bool) -> tuple[Result, Call]:
    """The updates and the new state, and the form of the call that gave them."""
    if call.dtype is None and not any(is_narrower(d, default_float()) for d in call.float_dtypes):
        return call(), call
    staged = _compat.any_staged(call.leaves)
    # A rehearsal costs as much as the update, so types that needed no cure skip the next one.
    # That is only a shortcut: if it fails, the search below gives what it always would.
    uncured = memo_of(getattr(call.tx.update, "__self__", call.tx.update))
    types = () if staged else (default_float(), *map(aval_of, call.leaves))
    if types in uncured and not _may_be_dtypes(result := attempt(call)):
        return _unless_failed(result), call

    for used in _attempts(call):
        run = _trace_apart(used) if staged else _rehearse(used)
        if _may_be_dtypes(run):
            continue
        if used is not call and not allow_promotion and not isinstance(run, Failure):
            raise drift_error(PROMOTED, promotions(call))
        # Any other failure is the user's to see, or came of tracing a call that needs values.
        result = used() if isinstance(run, Failure) else run()
        if used is call and not staged:
            uncured[types] = True
        return result, used
    if not staged and not isinstance(result := attempt(call), Failure):
        return result, call  # tracing itself was what it objected to
    used = _promoted_as_init_would(call)
    return used(), used  # raises whatever is still wrong once the dtypes agree


def promotions(call: Call) -> list[Drift]:
    """What a cure changes in the optimizer's inputs."""
    wide = call.promoted(default_float())
    return [
        drift
        for name in ("state", "grads", "params")
        for drift in compare(getattr(call, name), getattr(wide, name), name).drifts()
    ]


def _attempts(call: Call) -> Iterator[Call]:
    yield call
    yield _promoted_as_init_would(call)
    yield call.promoted(default_float())


def _promoted_as_init_would(call: Call) -> Call:
    """Leaves alone the state whose dtype the optimizer pins, such as a `mu_dtype`."""
    wide = call.promoted(default_float())
    init = showing(call.frozen.own_leaves(), call.tx.init)
    with enclosing(wide.dtype):
        template = try_trace(init, wide.grads if wide.params is None else wide.params)
    if isinstance(template, Failure):  # `init` may need the parameters, which were not passed
        return wide
    leaves, treedef = jax.tree.flatten(call.state)
    if treedef != template.treedef:
        return dataclasses.replace(wide, state=call.state)
    state = treedef.unflatten(floats_like(leaves, list(template.leaves.values())))
    return dataclasses.replace(wide, state=state)


def _trace_apart(call: Call) -> Run | Failure:
    """A failure leaves nothing in the enclosing jaxpr. A success is spliced in when it is run."""
    outcomes = []

    @_compat.inlined_jit
    def arrays() -> dict[int, jax.Array]:
        result = attempt(call)
        if isinstance(result, Failure):
            # The error's frames hold tracers, so only its kind is kept.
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


def _rehearse(call: Call) -> Run | Failure:
    traced = try_trace(call)
    return traced if isinstance(traced, Failure) else call


def _may_be_dtypes(outcome: object) -> bool:
    error = outcome.error if isinstance(outcome, Failure) else None
    return isinstance(error, TypeError) and not isinstance(
        error, DriftError | jax.errors.JAXTypeError
    )


def _unless_failed(result: Result | Failure) -> Result:
    if isinstance(result, Failure):
        raise result.error
    return result
