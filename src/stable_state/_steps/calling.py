"""Calling a user's step, and checking the form of its output."""

import dataclasses
import inspect
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import jax
from jaxtyping import PyTree

from .._compat import PyTreeDef, flax_nnx, jit_is_disabled
from .._messages.errors import Replay, drift_error
from .._messages.formatting import WATCH
from .._pytrees.diff import compare, diff
from .._pytrees.paths import one_level
from .._pytrees.types import is_python_scalar
from .._tracing.trace import Failure, try_trace

Step = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class StepCall:
    """A step, together with all its arguments except the carry."""

    step: Step
    args: Sequence[PyTree]
    kwargs: Mapping[str, PyTree]
    has_aux: bool

    def __call__(self, carry: PyTree) -> tuple[PyTree, PyTree]:
        """Returns the new carry and the aux value. It raises if `has_aux` seems to be wrong."""
        output = self.step(copy_containers(carry), *self.args, **self.kwargs)
        if self.has_aux:
            requirement = "with has_aux=True, step must return a pair (carry, aux)"
            new, aux, _ = split_pair(output, requirement, f". Note that {WATCH}")
            mistake = "has_aux=True, but the step returns only its carry"
            check_half_of_pair(carry, new, output, mistake)
            return new, aux
        if isinstance(output, tuple | list) and len(output) == 2:
            structure = jax.tree.structure(carry)
            if jax.tree.structure(output) != structure and _resembles(output[0], carry):
                hint = (
                    ": the step seems to return (carry, aux), so pass has_aux=True. "
                    f"Note that {WATCH}"
                )
                raise drift_error("the carry", compare(carry, output, "carry").drifts(), hint=hint)
        return output, None

    def on(self, carry: PyTree) -> Replay:
        """Describes this call as a function of positional arguments, which can be traced.

        Python scalars are traced, as they would be by `jit`, unless the step needs their values.
        """
        values = [*self.args, *self.kwargs.values()]
        names = ("carry", *positional_names(self.step, 1 + len(self.args))[1:], *self.kwargs)

        def advance(carry: PyTree, *values: PyTree) -> PyTree:
            kwargs = dict(zip(self.kwargs, values[len(self.args) :], strict=True))
            return StepCall(self.step, values[: len(self.args)], kwargs, self.has_aux)(carry)[0]

        leaves, treedef = jax.tree.flatten(values)
        traced = Replay(advance, (carry, *values), names)
        if not any(is_python_scalar(leaf) for leaf in leaves):
            return traced
        if not isinstance(try_trace(advance, carry, *values), Failure):
            return traced
        hidden = treedef.unflatten([_Static(x) if is_python_scalar(x) else x for x in leaves])

        def advance_with_statics(carry: PyTree, *values: PyTree) -> PyTree:
            shown = jax.tree.map(lambda x: x.value if type(x) is _Static else x, values)
            return advance(carry, *shown)

        return Replay(advance_with_statics, (carry, *hidden), names)


@dataclasses.dataclass(frozen=True)
class _Static:
    """Hides a Python scalar from tracing."""

    value: complex


def split_pair(
    output: PyTree, requirement: str, note: str = ""
) -> tuple[PyTree, PyTree, PyTreeDef]:
    """Returns the two halves of a step's output, and the treedef of the pair."""
    items, treedef = one_level(output)
    if len(items) != 2:
        size = f" of {len(items)}" if isinstance(output, tuple | list | dict) else ""
        name = "an array" if isinstance(output, jax.Array) else type(output).__name__ + size
        raise TypeError(f"{requirement}, but it returned {name}{note}")
    return items[0][1], items[1][1], treedef


def check_half_of_pair(carry: PyTree, half: PyTree, output: PyTree, mistake: str) -> None:
    """Raises if a carry that is itself a pair was returned in place of `(carry, y)`."""
    if type(output) is type(carry):
        structure = jax.tree.structure(carry)
        if jax.tree.structure(output) == structure != jax.tree.structure(half):
            raise drift_error(
                "the carry", compare(carry, half, "carry").drifts(), hint=f": {mistake}"
            )


def positional_names(function: Step, number: int) -> list[str]:
    """Returns the names of the first `number` arguments of `function`."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][:number]
    rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "args")
    return names + [f"{rest}[{i}]" for i in range(number - len(names))]


def _resembles(tree: PyTree, carry: PyTree) -> bool:
    """Whether `tree` has the structure of the carry, apart from slots that start empty."""
    return all(
        d.before in ("None", "absent") for d in diff(carry, tree) if "structure" in d.changes
    )


def copy_containers(tree: PyTree) -> PyTree:
    """Rebuilds the tree's containers around the same leaves. NNX objects are not copied."""
    leaves, treedef = jax.tree.flatten(tree, is_leaf=is_nnx_object if flax_nnx() else None)
    return treedef.unflatten(leaves)


def snapshot(tree: PyTree) -> PyTree:
    """Rebuilds all containers, NNX objects too, so that later assignments cannot affect them."""
    leaves, treedef = jax.tree.flatten(tree)
    return treedef.unflatten(leaves)


def with_references_of(tree: PyTree, repaired: PyTree) -> PyTree:
    """Writes `repaired` into the NNX objects of `tree`, and returns it with those objects."""
    nnx = flax_nnx()
    if nnx is None or repaired is tree:
        return repaired

    def keep(original: PyTree, copy: PyTree) -> PyTree:
        if not is_nnx_object(original):
            return copy
        leaves = zip(jax.tree.leaves(original), jax.tree.leaves(copy), strict=True)
        if any(old is not new for old, new in leaves):
            nnx.update(original, copy if isinstance(copy, nnx.Variable) else nnx.state(copy))
        return original

    return jax.tree.map(keep, tree, repaired, is_leaf=is_nnx_object)


def nnx_classes() -> tuple[type, ...]:
    nnx = flax_nnx()
    # In newer Flax, modules derive from `Pytree` and not from `Object`.
    return () if nnx is None else (getattr(nnx, "Pytree", nnx.Object), nnx.Variable)


def is_nnx_object(node: object) -> bool:
    return isinstance(node, nnx_classes())


Function = Callable[..., Any]
GetFunction = Callable[[], Any]
Wrapped = TypeVar("Wrapped")

_wrappers: weakref.WeakKeyDictionary[Function, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def wrapper_of(
    function: Function, wrap: Callable[..., Wrapped], *options: Hashable
) -> tuple[Wrapped, Function]:
    """Returns `wrap(get_function, *options)`, and the function that the caller must keep alive.

    JAX caches traces by function, so a new wrapper on each call would compile each time. Each
    function therefore keeps one wrapper, which refers to it weakly so that it can still be freed.
    """
    if jit_is_disabled():
        return wrap(lambda: function, *options), function
    try:
        wrappers = _wrappers.setdefault(function, {})
    except TypeError:  # The function is unhashable, or can have no weak reference.
        return wrap(lambda: function, *options), function
    wrapper, reference = wrappers.get((wrap, options), (None, lambda: None))
    alive = reference()  # This may be another object that is equal to `function`.
    if wrapper is None or alive is None:
        alive = function
        reference = weakref.ref(function)
        wrapper = wrap(reference, *options)
        wrappers[wrap, options] = wrapper, reference
    return wrapper, alive
