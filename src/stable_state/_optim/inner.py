"""Calling the inner optimizer's `update`, and retrying it in wider floats if it raises."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator

import jax
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from .. import _compat
from .._cast.enforce import floats_like, is_narrower, promote, recast, same_form
from .._core.diff import Drift, compare
from .._core.tracing import Failure, attempt, try_trace
from .._core.types import (
    DType,
    Kind,
    Optimizer,
    aval_of,
    default_float,
    dtype_of,
    float_bits,
    is_python_scalar,
    kind_of,
)
from .._report.errors import DriftError, drift_error
from .._step.calling import copy_containers, split_pair
from .frozen import Frozen
from .nesting import enclosing
from .options import Options, Weights
from .probes import InnerInit, Known


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """One call to the inner optimizer's `update`, with all its arguments."""

    tx: Optimizer
    known: Known
    options: Options
    grads: PyTree
    state: PyTree
    params: PyTree
    args: tuple[object, ...]
    extra: dict[str, PyTree]
    frozen: Frozen  # It has the gradients and parameters in the model's own dtypes.
    dtype: DType | None = None  # The floats have been promoted to at least this dtype.
    protected_inside: dict[KeyPath, Weights] = dataclasses.field(default_factory=dict)

    def __call__(self) -> tuple[PyTree, PyTree]:
        extra = {name: self._prepare(name, value) for name, value in self.extra.items()}
        promoted_model = None if self.dtype is None else self.frozen.model
        masks = self.known.masks.shown(self.frozen.own_leaves)
        with (
            enclosing(promoted_model, self.options.protects_weights, self.protected_inside),
            masks if self._is_altered else contextlib.nullcontext(),
        ):
            state = self.frozen.with_masked_slots(copy_containers(self.state))
            output = self.tx.update(self.grads, state, self.params, *self.args, **extra)
        requirement = "the optimizer's update must return a pair (updates, state)"
        updates, state, _ = split_pair(output, requirement)
        return updates, self.frozen.without_masked_slots(state)

    @functools.cached_property
    def leaves(self) -> list[object]:
        return jax.tree.leaves((self.grads, self.state, self.params, self.args, self.extra))

    @functools.cached_property
    def float_dtypes(self) -> set[DType]:
        arrays = (leaf for leaf in self.leaves if not is_python_scalar(leaf))
        return {
            dtype for dtype in set(map(dtype_of, arrays)) if dtype is not None and float_bits(dtype)
        }

    def promoted(self, dtype: DType | None) -> "Call":
        if dtype is None:
            return self
        grads, state, params = (promote(t, dtype) for t in (self.grads, self.state, self.params))
        return dataclasses.replace(self, grads=grads, state=state, params=params, dtype=dtype)

    @property
    def _is_altered(self) -> bool:
        """Whether the optimizer sees other leaves than the user passed."""
        frozen = self.frozen
        return (
            frozen.hides_leaves
            or self.grads is not frozen.grads
            or self.params is not frozen.params
        )

    def _prepare(self, name: str, value: PyTree) -> PyTree:
        """Returns an extra argument of `update` in the form that matches the other arguments."""
        if _is_function(name, value):
            widths = set(map(float_bits, self.float_dtypes))
            return (
                Adapted(value, self._in_model_dtypes)
                if self._is_altered or len(widths) > 1
                else value
            )
        value = self.frozen.as_gradients(value)
        # A loss or a gradient is promoted like the rest. Anything else may be the user's data.
        scalar = getattr(aval_of(value), "shape", None) == () and not is_python_scalar(value)
        if self.dtype is not None and (scalar or same_form(value, self.grads)):
            return promote(value, self.dtype)
        return value

    def _in_model_dtypes(
        self, function: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree
    ) -> PyTree:
        """Calls the user's `value_fn`, to which a line search may pass promoted parameters."""
        if args and self.frozen.params is not None and same_form(args[0], self.frozen.params):
            args = self.frozen.whole(floats_like(args[0], self.frozen.params)), *args[1:]
        if self.dtype is None:
            return function(*args, **kwargs)
        kwargs = {k: floats_like(v, self.extra.get(k)) for k, v in kwargs.items()}
        return promote(function(*args, **kwargs), self.dtype)


class Adapted:
    """Calls a function through `adapter`, and forwards its attributes and its signature."""

    def __init__(self, wrapped: Callable[..., PyTree], adapter: Callable[..., PyTree]) -> None:
        # optax chooses keyword arguments by `inspect.signature`, which follows `__wrapped__`.
        vars(self).update(__wrapped__=wrapped, _adapter=adapter)

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return self._adapter(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> PyTree:
        return getattr(vars(self).get("__wrapped__"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)


jax.tree_util.register_pytree_node(
    Adapted,
    lambda f: ((f.__wrapped__,), f._adapter),
    lambda adapter, children: Adapted(next(iter(children)), adapter),
)


def _is_function(name: str, value: object) -> bool:
    """Whether an extra argument is a function to call, and not a model that is callable."""
    if not callable(value) or inspect.isclass(value):
        return False
    return (
        name.endswith(("fn", "fun"))
        or isinstance(value, functools.partial)
        or jax.tree_util.all_leaves([value])
    )


Result = tuple[PyTree, PyTree]
Run = Callable[[], Result]

PROMOTED = "the optimizer raises on this mix of dtypes, and would run with its inputs"


def run_update(call: Call) -> tuple[Result, Call]:
    """Runs the inner `update`, on wider floats if it raises on the dtypes that it is given.

    Optimizers that use `lax.cond` or `lax.while_loop` raise a `TypeError` on many mixes of dtypes.
    Each candidate is traced before it is run, so that a failed one has no effect.

    Returns:
        The updates and the new state, and the call that gave them.
    """
    if call.dtype is None and not any(is_narrower(d, default_float()) for d in call.float_dtypes):
        return call(), call
    staged = _compat.any_staged(call.leaves)
    # Tracing first would double the cost of an eager update, so it is skipped for types that have
    # worked before. If the call fails after all, the search below still runs.
    signature = "worked", default_float(), *(() if staged else map(aval_of, call.leaves))
    if not staged and signature in call.known.results:
        result = attempt(call)
        if not _may_be_dtypes(result):
            return _unless_failed(result), call

    for candidate in _candidates(call):
        run = _trace_apart(candidate) if staged else _trace_first(candidate)
        if _may_be_dtypes(run):
            continue
        if isinstance(run, Failure):
            # Either the user should see this error, or the call needs values and not tracers.
            return candidate(), candidate
        if candidate is not call and call.options.on_drift == "raise":
            raise drift_error(PROMOTED, promotions(call))
        result = run()
        if candidate is call and not staged:
            call.known.results[signature] = True
        return result, candidate
    if not staged:
        result = attempt(call)
        if not isinstance(result, Failure):  # It was the tracing that the optimizer objected to.
            return result, call
    candidate = _promoted_as_init_would(call)
    return candidate(), candidate  # This raises whatever is still wrong once the dtypes agree.


def promotions(call: Call) -> list[Drift]:
    """Lists the changes that promotion makes to the optimizer's inputs."""
    wide = call.promoted(default_float())
    return [
        drift
        for name in ("state", "grads", "params")
        for drift in compare(getattr(call, name), getattr(wide, name), name).drifts()
    ]


def _candidates(call: Call) -> Iterator[Call]:
    yield call
    yield _promoted_as_init_would(call)
    yield call.promoted(default_float())


def _promoted_as_init_would(call: Call) -> Call:
    """Promotes the call, except for state whose dtype the optimizer pins, as with `mu_dtype`."""
    wide = call.promoted(default_float())
    if call.known.is_wrapped is None:  # `init` has never been called, so tracing it is harmless.
        InnerInit(call.tx, call.frozen.model).learn_wide_dtypes()
    dtypes = call.known.wide_dtypes_of(call.state)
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
    return isinstance(error, TypeError) and not isinstance(
        error, DriftError | jax.errors.JAXTypeError
    )


def _unless_failed(result: Result | Failure) -> Result:
    if isinstance(result, Failure):
        raise result.error
    return result
