"""Calling a user's step, and checking the form of its output."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from ..compat import PyTreeDef, flax_nnx
from ..messages.errors import Replay, drift_error
from ..messages.formatting import WATCH
from ..messages.sites import refused_call
from ..pytrees.diff import compare, diff
from ..pytrees.paths import by_path, one_level, with_leaves
from ..pytrees.types import Leaf, is_python_scalar
from ..tracing.trace import Trace, try_trace
from .carried import ArgumentNumbers, CarriedArguments
from .nnx_objects import is_nnx_object, leaving_objects_unharmed
from .packing import layer_numbers

Step = Callable[..., Any]

_INNER_LOOP = (
    "A loop or a branch inside the step refuses its types. stable_state.explain(step, ...) names "
    "the line that changes them, and says whether stable_state.stabilize_loops() repairs it."
)
_PASS_OBJECTS = "Pass them as arguments, and name the positions of those in carry_argnums."


@dataclasses.dataclass(frozen=True)
class StepCall:
    """A step, together with all its arguments except the carry.

    Attributes:
        carried: Which arguments the carry stands for, if it is not simply the first.
    """

    step: Step
    args: Sequence[PyTree]
    kwargs: Mapping[str, PyTree]
    has_aux: bool
    carried: CarriedArguments | None = None

    @classmethod
    def of(
        cls,
        step: Step,
        args: Sequence[PyTree],
        kwargs: Mapping[str, PyTree],
        has_aux: bool,
        carry_argnums: ArgumentNumbers,
    ) -> tuple["StepCall", PyTree]:
        """Divides all the arguments of a step into the call and the carry."""
        if carry_argnums is None:
            return cls(step, args[1:], kwargs, has_aux), args[0]
        carried = CarriedArguments(carry_argnums, positional_names(step, len(args)), args)
        carry, others = carried.split(args)
        return cls(step, others, kwargs, has_aux, carried), carry

    @property
    def root(self) -> str:
        """The name of the carry in messages. Carried arguments have names of their own."""
        return "" if self.carried else "carry"

    @property
    def options(self) -> str:
        """The keywords that describe this step, as the user would add them to a call."""
        numbers = f", carry_argnums={self.carried.numbers}" if self.carried else ""
        return numbers + ", has_aux=True" * self.has_aux

    def as_arguments(self, carry: PyTree) -> PyTree:
        return self.carried.as_arguments(carry) if self.carried else carry

    def __call__(self, carry: PyTree) -> tuple[PyTree, PyTree]:
        """Returns the new carry and the aux value. It raises if `has_aux` seems to be wrong."""
        if self.carried:
            args = self.carried.join(copy_containers(carry), self.args)
            return self.carried.after(args, lambda: self._call_step(*args), self.has_aux), None
        output = self._call_step(copy_containers(carry), *self.args)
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

    def in_a_trace(self, carry: PyTree) -> PyTree:
        """Returns the new carry, inside a trace of ours that the step may not be written for."""
        with leaving_objects_unharmed((self.step, self.args, self.kwargs, carry), _PASS_OBJECTS):
            return self(carry)[0]

    def _call_step(self, *args: PyTree) -> PyTree:
        try:
            return self.step(*args, **self.kwargs)
        except (TypeError, ValueError) as error:
            if refused_call(error) and _INNER_LOOP not in getattr(error, "__notes__", ()):
                error.add_note(_INNER_LOOP)
            raise

    def on(self, carry: PyTree) -> Replay:
        """Describes this call as a function of positional arguments, which can be traced.

        Python scalars are traced, as they would be by `jit`, unless the step needs their values.
        """
        values = [*self.args, *self.kwargs.values()]
        own_names = positional_names(self.step, 1 + len(self.args))[1:]
        names = (self.root, *(self.carried.others if self.carried else own_names), *self.kwargs)

        def replay(hidden: Collection[KeyPath], hides_arguments: bool) -> Replay:
            def hide(carry: PyTree) -> PyTree:
                leaves = by_path(carry) if hidden else {}
                return with_leaves(carry, {k: _hidden(leaves[k]) for k in hidden if k in leaves})

            def advance(carry: PyTree, *values: PyTree) -> PyTree:
                if hidden or hides_arguments:
                    carry, values = jax.tree.map(_shown, (carry, values))
                kwargs = dict(zip(self.kwargs, values[len(self.args) :], strict=True))
                call = dataclasses.replace(self, args=values[: len(self.args)], kwargs=kwargs)
                return hide(call.in_a_trace(carry))

            vars(advance)["__wrapped__"] = self.step  # A message may name its `return` line.
            arguments = jax.tree.map(_hidden, values) if hides_arguments else values
            return Replay(advance, (hide(carry), *arguments), names)

        leaves = by_path(carry)
        numbers = [keys for keys, leaf in leaves.items() if is_python_scalar(leaf)]
        in_layers = [list(leaves)[position] for position in layer_numbers(carry)]
        has_numbers = any(is_python_scalar(leaf) for leaf in jax.tree.leaves(values))
        choices = [replay(in_layers, hides) for hides in sorted({False, has_numbers})]
        if len(numbers) > len(in_layers):
            choices.append(replay(numbers, has_numbers))
        if len(choices) == 1:
            return choices[0]
        traceable = (x for x in choices if isinstance(try_trace(x.step, *x.arguments), Trace))
        return next(traceable, choices[has_numbers])


@dataclasses.dataclass(frozen=True, repr=False)
class _Static:
    """Hides a Python scalar from tracing."""

    value: complex

    def __repr__(self) -> str:
        return repr(self.value)


def _hidden(leaf: Leaf) -> Leaf:
    return _Static(leaf) if is_python_scalar(leaf) else leaf


def _shown(leaf: Leaf) -> Leaf:
    return leaf.value if type(leaf) is _Static else leaf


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
