"""Tracing a function to learn its types, without computing anything."""

import dataclasses
from collections.abc import Callable, Iterable

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import Jaxpr, Literal
from jax.tree_util import KeyPath
from jaxtyping import Array, PyTree

from .. import compat
from ..compat import PyTreeDef
from ..pytrees.partition import partition
from ..pytrees.types import Kind, Leaf, as_operand, aval_of, dtype_of, kind_of, type_of


@dataclasses.dataclass(frozen=True)
class Trace:
    """The result of tracing a call.

    The jaxpr's inputs are the arrays among the arguments, and its outputs are those in the result.

    Attributes:
        leaves: The result's leaves by path, with a `ShapeDtypeStruct` for each array. They are kept
            flat, because some containers accept only real arrays.
    """

    jaxpr: Jaxpr
    constants: list[Leaf]
    arguments: tuple[PyTree, ...]
    leaves: dict[KeyPath, Leaf]
    treedef: PyTreeDef

    @property
    def result(self) -> PyTree:
        return self.treedef.unflatten(self.leaves.values())

    def with_arrays(self, arrays: Iterable[Leaf]) -> PyTree:
        """Returns the result, with these values of the jaxpr's outputs in place of their types."""
        values = iter(arrays)
        return self.treedef.unflatten(
            next(values) if aval_of(x) else x for x in self.leaves.values()
        )

    @property
    def input_paths(self) -> list[KeyPath]:
        return [keys for keys, x in jax.tree.leaves_with_path(self.arguments) if aval_of(x)]

    @property
    def output_paths(self) -> list[KeyPath]:
        return [keys for keys, x in self.leaves.items() if aval_of(x)]

    def literals(self) -> dict[KeyPath, np.ndarray]:
        """Returns the outputs that are one constant in the code, such as `0` or `jnp.zeros(3)`."""
        known = {
            var: value
            for var, value in zip(self.jaxpr.constvars, self.constants, strict=True)
            if _is_number(value)
        }

        def read(atom: Leaf) -> Leaf:
            if isinstance(atom, Literal):
                return atom.val if _is_number(atom.val) else None
            return known.get(atom)

        for eqn in self.jaxpr.eqns:
            value = read(eqn.invars[0]) if eqn.primitive.name in compat.COPIES else None
            if value is not None:
                known[eqn.outvars[0]] = np.asarray(value).astype(dtype_of(eqn.outvars[0]))
        values = zip(self.output_paths, [read(var) for var in self.jaxpr.outvars], strict=True)
        return {keys: np.asarray(value) for keys, value in values if value is not None}


@dataclasses.dataclass(frozen=True)
class Failure:
    """The exception that a function raised while we were only trying it."""

    error: Exception


def attempt(function: Callable[[], PyTree]) -> PyTree | Failure:
    """Calls `function`, and returns any exception as a `Failure` for the caller to judge.

    Inside a trace, this also keeps the exception from aborting that trace. JAX never frees the
    arrays that an aborted trace closed over.
    """
    try:
        return function()
    except Exception as error:
        return Failure(error)


def discard(error: BaseException) -> None:
    """Frees the frames of an error that has been handled.

    They are in a reference cycle with it. Until that is collected they keep the user's function
    alive, and so the tracers in JAX's cache for it, which `jax.checking_leaks` would report.
    """
    for each in error, error.__cause__:
        if each is not None:
            each.__traceback__ = None


def try_trace(function: Callable[..., PyTree], *arguments: PyTree) -> Trace | Failure:
    """Like `jax.eval_shape`, but leaves that are not arrays pass through, and nothing is cached."""
    leaves, combine = partition(arguments, lambda leaf: aval_of(leaf) is not None)
    outcomes = []

    def flat_function(*arrays: Array) -> list[Leaf]:
        filled = [_as_varying_as(array, leaf) for array, leaf in zip(arrays, leaves, strict=True)]
        result = attempt(lambda: function(*combine(filled)))
        if isinstance(result, Failure):
            outcomes.append(result)
            return []
        items, structure = jax.tree.flatten_with_path(result)
        outcomes.append(({keys: abstract(leaf) for keys, leaf in items}, structure))
        return [as_operand(leaf) for _, leaf in items if aval_of(leaf) is not None]

    # A caught exception holds tracers in its traceback, which JAX would report as a leak.
    with jax.disable_jit(False), jax.check_tracer_leaks(False):
        closed = jax.make_jaxpr(flat_function)(*(as_operand(leaf) for leaf in leaves))
    outcome = outcomes.pop()
    if isinstance(outcome, Failure):
        return outcome
    return Trace(closed.jaxpr, list(closed.consts), arguments, *outcome)


def trace(function: Callable[..., PyTree], *arguments: PyTree) -> Trace:
    """Like `try_trace`, but raises what the function raised."""
    traced = try_trace(function, *arguments)
    if isinstance(traced, Failure):
        raise traced.error
    return traced


def abstract(leaf: Leaf) -> Leaf:
    return leaf if aval_of(leaf) is None else type_of(leaf).struct()


def _is_number(value: Leaf) -> bool:
    numeric = not isinstance(value, Tracer) and kind_of(dtype_of(value)) != Kind.OPAQUE
    return numeric and np.ndim(value) == 0


def _as_varying_as(tracer: Array, leaf: Leaf) -> Array:
    """Restores the varying axes, which older JAX drops when it traces a `ShapeDtypeStruct`."""
    missing = compat.varying_axes(aval_of(leaf)) - compat.varying_axes(aval_of(tracer))
    return compat.make_varying(tracer, missing) if missing else tracer
