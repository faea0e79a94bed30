"""One call to the inner optimizer's `update`, and the same call in wider floats."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator

import jax
from jaxtyping import PyTree

from .. import _compat
from .._cast.enforce import floats_like, is_narrower, promote, same_form
from .._core.diff import Drift, compare
from .._core.tracing import Failure, attempt, try_trace
from .._core.types import (
    DType,
    Optimizer,
    aval_of,
    default_float,
    dtype_of,
    float_bits,
    is_python_scalar,
)
from .._report.errors import DriftError, drift_error
from .._step.calling import copy_containers, split_pair
from .._step.memo import memo_of
from .frozen import Frozen
from .masks import showing

_enclosed = contextvars.ContextVar("enclosed", default=False)


@contextlib.contextmanager
def enclosing(dtype: DType | None) -> Iterator[None]:
    """Runs an inner optimizer on floats promoted to `dtype`, if there is one."""
    token = _enclosed.set(_enclosed.get() or dtype is not None)
    try:
        yield
    finally:
        _enclosed.reset(token)


def is_enclosed() -> bool:
    """Whether an outer `stabilize` has taken over storage, and with it the warnings about that."""
    return _enclosed.get()


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    tx: Optimizer
    grads: PyTree
    state: PyTree
    params: PyTree
    args: tuple[object, ...]
    extra: dict[str, PyTree]
    frozen: Frozen  # with the gradients and parameters in the model's own dtypes
    dtype: DType | None = None  # what the floats have been promoted to

    def __call__(self) -> tuple[PyTree, PyTree]:
        update = self.tx.update
        if self._is_altered:
            update = showing(self.frozen.own_leaves(), update)
        extra = {name: self._prepare(name, value) for name, value in self.extra.items()}
        with enclosing(self.dtype):
            output = update(
                self.grads, copy_containers(self.state), self.params, *self.args, **extra
            )
        return split_pair(output, "the optimizer's update must return a pair (updates, state)")[:2]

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
        if _is_function(name, value):
            widths = set(map(float_bits, self.float_dtypes))
            return (
                Adapted(value, self._in_model_dtypes)
                if self._is_altered or len(widths) > 1
                else value
            )
        value = self.frozen.as_gradients(value)
        # A loss or a gradient follows the rest. Anything else may be the user's data.
        scalar = getattr(aval_of(value), "shape", None) == () and not is_python_scalar(value)
        if self.dtype is not None and (scalar or same_form(value, self.grads)):
            return promote(value, self.dtype)
        return value

    def _in_model_dtypes(
        self, function: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree
    ) -> PyTree:
        """Calls a `value_fn`, which a line search may hand wider parameters."""
        if args and self.frozen.params is not None and same_form(args[0], self.frozen.params):
            args = self.frozen.whole(floats_like(args[0], self.frozen.params)), *args[1:]
        if self.dtype is None:
            return function(*args, **kwargs)
        kwargs = {k: floats_like(v, self.extra.get(k)) for k, v in kwargs.items()}
        return promote(function(*args, **kwargs), self.dtype)


class Adapted:
    """A callable that is called through `adapter`, and is itself in every other way."""

    def __init__(self, wrapped: Callable[..., PyTree], adapter: Callable[..., PyTree]) -> None:
        # `inspect.signature` follows `__wrapped__`; optax reads it to pick keyword arguments.
        vars(self).update(__wrapped__=wrapped, _adapter=adapter)

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return self._adapter(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> PyTree:
        return getattr(vars(self).get("__wrapped__"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    @property
    def __class__(self) -> type:  # pyright: ignore[reportIncompatibleMethodOverride]
        return type(self.__wrapped__)


jax.tree_util.register_pytree_node(
    Adapted,
    lambda f: ((f.__wrapped__,), f._adapter),
    lambda adapter, children: Adapted(next(iter(children)), adapter),
)


def _is_function(name: str, value: object) -> bool:
    """A model that is a pytree is passed for its leaves, and is never adapted."""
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
