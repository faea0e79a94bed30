"""`carry_argnums`, which makes one carry of several arguments, as in `step(model, state, x)`."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import jax
from jaxtyping import PyTree

from ..compat import flax_nnx
from ..messages.errors import DriftError
from ..pytrees.paths import one_level
from ..pytrees.types import is_ref
from .nnx_objects import as_objects, as_pytree, is_nnx_object, with_sharing_of

ArgumentNumbers = int | Sequence[int] | None

CARRIED_FIRST = (
    "the carried arguments must come first in the step's result, in the order of carry_argnums. "
    "If the loss comes before them, pass lambda *args: step(*args)[1:]"
)


@dataclasses.dataclass(frozen=True)
class NameKey:
    """An entry of a path that is spelled as the bare name of an argument."""

    name: str

    def __str__(self) -> str:
        return self.name


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class _Carry:
    """The carried arguments, by name."""

    arguments: dict[str, PyTree]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[NameKey, PyTree]], tuple[str, ...]]:
        return [(NameKey(name), x) for name, x in self.arguments.items()], tuple(self.arguments)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Sequence[PyTree]) -> "_Carry":
        return cls(dict(zip(names, values, strict=True)))


class CarriedArguments:
    """Converts between a step's own arguments and results, and one carry."""

    def __init__(self, numbers: ArgumentNumbers, names: list[str], args: Sequence[PyTree]) -> None:
        self.numbers = numbers
        self._is_single = not isinstance(numbers, Sequence)
        given = numbers if isinstance(numbers, Sequence) else [numbers]
        valid = [n % len(args) for n in given if type(n) is int and -len(args) <= n < len(args)]
        if not given or len(set(valid)) != len(given):
            raise ValueError(
                f"carry_argnums must be different positions among the {len(args)} positional "
                f"arguments of the step, not {numbers!r}"
            )
        self._names = names
        self._carried = {names[number]: number for number in valid}
        self._originals = [args[number] for number in valid]
        self.others = [name for name in names if name not in self._carried]

    def split(self, args: Sequence[PyTree]) -> tuple[_Carry, list[PyTree]]:
        """Returns the carry, and the other arguments."""
        named = dict(zip(self._names, args, strict=True))
        carry = _Carry({name: as_pytree(named[name]) for name in self._carried})
        return carry, [named[name] for name in self.others]

    def join(self, carry: _Carry, others: Sequence[PyTree]) -> list[PyTree]:
        """Undoes `split`."""
        named = dict(zip(self._carried, self._with_sharing(carry), strict=True))
        named.update(zip(self.others, others, strict=True))
        return [named[name] for name in self._names]

    def as_arguments(self, carry: _Carry) -> PyTree:
        values = self._with_sharing(carry)
        return values[0] if self._is_single else tuple(values)

    def after(self, args: Sequence[PyTree], call: Callable[[], PyTree], has_aux: bool) -> _Carry:
        """Runs `call`, which gives `args` to the step, and returns the next carry."""
        old = {name: args[number] for name, number in self._carried.items()}
        leaves = {name: jax.tree.leaves(as_pytree(x)) for name, x in old.items() if _is_live(x)}
        output = call()
        result = output
        if has_aux and isinstance(output, tuple | list) and len(output) == 2:
            result = output[0]
        is_several = isinstance(result, tuple | list) and not _is_only_one_of(result, old)
        results = list(result) if is_several else [result]
        new = {}
        for name, argument in old.items():
            if name in leaves and not (results and _has_form_of(argument, results[0])):
                self._check_in_place(name, argument, leaves[name], output)
                new[name] = as_pytree(argument)
            elif results:
                new[name] = as_pytree(results.pop(0))
            else:
                raise self._error(f"does not return {name}")
        return _Carry(new)

    def _check_in_place(self, name: str, argument: PyTree, before: list, output: PyTree) -> None:
        """Raises unless the argument itself is what the step leaves for the next one."""
        own = [*map(id, jax.tree.leaves(argument, is_nnx_object))]
        copies = (x for x in _nodes(output) if _has_form_of(argument, x))
        if any([*map(id, jax.tree.leaves(x, is_nnx_object))] != own for x in copies):
            raise self._error(f"returns {name}, or a tree like it, in another place")
        is_unchanged = [*map(id, jax.tree.leaves(as_pytree(argument)))] == [*map(id, before)]
        nnx = flax_nnx()
        if nnx and is_unchanged and any(isinstance(x, nnx.State) for x in _nodes(argument)):
            raise self._error(f"does not return {name}")  # A `State` is data, and not the model.

    def _error(self, fault: str) -> DriftError:
        return DriftError(
            f"carry_argnums says that the step carries {', '.join(self._carried)}, but it "
            f"{fault}. Note that {CARRIED_FIRST}."
        )

    def _with_sharing(self, carry: _Carry) -> list[PyTree]:
        return with_sharing_of(self._originals, as_objects(list(carry.arguments.values())))


def _is_only_one_of(output: PyTree, arguments: dict[str, PyTree]) -> bool:
    """Whether this tuple is one carried argument, and not that argument and more."""
    if type(output) not in (tuple, list):
        return type(output) in map(type, arguments.values())
    returned = [x for x in arguments.values() if not _is_live(x)] or list(arguments.values())
    return len(returned) == 1 and _has_form_of(returned[0], output)


def _is_live(argument: PyTree) -> bool:
    """Whether it consists of NNX objects or refs, which a step can change in place."""
    leaves = jax.tree.leaves(argument, is_nnx_object)
    return bool(leaves) and all(is_nnx_object(leaf) or is_ref(leaf) for leaf in leaves)


def _has_form_of(argument: PyTree, tree: PyTree) -> bool:
    """Whether the two have the same containers, with the same classes of NNX objects in them."""

    def form(node: PyTree) -> object:
        leaves, treedef = jax.tree.flatten(node, is_nnx_object)
        return treedef, [type(x) if is_nnx_object(x) else is_ref(x) for x in leaves]

    return type(tree) is type(argument) and form(tree) == form(argument)


def _nodes(tree: PyTree) -> Iterator[PyTree]:
    yield tree
    if not is_nnx_object(tree) and not jax.tree_util.all_leaves([tree]):
        for _, child in one_level(tree)[0]:
            yield from _nodes(child)
