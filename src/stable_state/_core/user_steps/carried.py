"""`carry_argnums`, which makes one carry of several arguments, as in `step(model, state, x)`."""

import dataclasses
from collections.abc import Sequence

import jax
from jaxtyping import PyTree

from .nnx_objects import is_nnx_object, with_sharing_of

ArgumentNumbers = int | Sequence[int] | None


@dataclasses.dataclass(frozen=True)
class _Name:
    """An entry of a path that is spelled as the bare name of an argument."""

    name: str

    def __str__(self) -> str:
        return self.name


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class _Carry:
    """The carried arguments, by name."""

    arguments: dict[str, PyTree]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[_Name, PyTree]], tuple[str, ...]]:
        return [(_Name(name), x) for name, x in self.arguments.items()], tuple(self.arguments)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Sequence[PyTree]) -> "_Carry":
        return cls(dict(zip(names, values, strict=True)))


class CarriedArguments:
    """Converts between a step's own arguments and results, and one carry."""

    def __init__(self, numbers: ArgumentNumbers, names: list[str], args: Sequence[PyTree]) -> None:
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
        carry = _Carry({name: named[name] for name in self._carried})
        return carry, [named[name] for name in self.others]

    def join(self, carry: _Carry, others: Sequence[PyTree]) -> list[PyTree]:
        """Undoes `split`."""
        named = dict(zip(self._carried, self._with_sharing(carry), strict=True))
        named.update(zip(self.others, others, strict=True))
        return [named[name] for name in self._names]

    def as_arguments(self, carry: _Carry) -> PyTree:
        values = self._with_sharing(carry)
        return values[0] if self._is_single else tuple(values)

    def after(self, args: Sequence[PyTree], output: PyTree) -> _Carry:
        """Returns the next carry, given the arguments as the step has left them and its output."""
        old = self.split(args)[0].arguments
        is_several = type(output) in (tuple, list) and not _is_only_one_of(output, old)
        results = list(output) if is_several else [output]
        new = {}
        for name, argument in old.items():
            is_returned = bool(results) and type(results[0]) is type(argument)
            if _is_changed_in_place(argument) and not is_returned:
                new[name] = argument
            elif results:
                new[name] = results.pop(0)
            else:
                raise TypeError(
                    f"carry_argnums says that the step carries {', '.join(old)}, but it does not "
                    f"return {name}. The carried arguments must come first in its result, in order."
                )
        return _Carry(new)

    def _with_sharing(self, carry: _Carry) -> list[PyTree]:
        return with_sharing_of(self._originals, list(carry.arguments.values()))


def _is_only_one_of(output: PyTree, arguments: dict[str, PyTree]) -> bool:
    """Whether this tuple is the one carried argument, and not that argument and more."""
    structures = [jax.tree.structure(x) for x in arguments.values() if not _is_changed_in_place(x)]
    return structures == [jax.tree.structure(output)]


def _is_changed_in_place(argument: PyTree) -> bool:
    leaves = jax.tree.leaves(argument, is_nnx_object)
    return bool(leaves) and all(is_nnx_object(leaf) for leaf in leaves)
