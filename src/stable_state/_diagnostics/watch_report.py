"""Explaining a recompile by how the call's arguments differ from those of an earlier compile."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.core import Tracer
from jax.tree_util import KeyPath, keystr
from jaxtyping import PyTree

from .._core.casting.placement import placements
from .._core.compat import PyTreeDef, recompiles_with_profiles
from .._core.messages.errors import Replay, changed_in, with_causes
from .._core.messages.formatting import MOST_LISTED, Record, cause_lines, shorten, spell_change
from .._core.pytrees.diff import Drift
from .._core.pytrees.paths import by_path, key_name
from .._core.pytrees.types import is_concrete
from .._core.tracing.trace import Failure, attempt
from .._core.user_steps.calling import StepCall, positional_names
from .._core.user_steps.carried import CarriedArguments, NameKey
from .._core.user_steps.nnx_objects import leaving_objects_unharmed
from .compilations import Signature, changed_numbers, changes, static_numbers, type_or_number
from .cures import Form, cures_for_a_recompile, spell_cures

Positions = dict[KeyPath, int]  # for each leaf of an argument that is an output, which one it is
Function = Callable[..., PyTree]
References = Sequence[weakref.ref[jax.Array] | None]


@dataclasses.dataclass(frozen=True)
class Arguments:
    """The types of one call's arguments, by name. Python scalars keep their values."""

    signature: Signature
    identities: dict[KeyPath, weakref.ref[jax.Array]]
    positional: list[str]
    is_traced: bool

    @classmethod
    def of(
        cls, function: Function, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
    ) -> "Arguments":
        names = positional_names(function, len(args))
        named = dict(zip(names, args, strict=True)) | kwargs
        leaves = by_path(named)
        arrays = {keys: x for keys, x in leaves.items() if is_concrete(x)}
        types = {name: _types(argument) for name, argument in named.items()}
        return cls(
            Signature(types, placements(named)),
            {keys: weakref.ref(x) for keys, x in arrays.items()},
            names,
            any(isinstance(leaf, Tracer) for leaf in leaves.values()),
        )

    def call(self, function: Function, named: dict[str, PyTree]) -> list[PyTree]:
        """Returns the leaves of the output, and then those of the arguments after the call."""
        args = tuple(named[name] for name in self.positional)
        kwargs = {name: x for name, x in named.items() if name not in self.positional}
        with leaving_objects_unharmed(function, ""):
            return jax.tree.leaves((function(*args, **kwargs), args, kwargs))


class Returned(NamedTuple):
    """A call that compiled.

    Attributes:
        arguments: What it was given.
        leaves: The leaves of its output, followed by those of its arguments after the call. It is
            `None` for a program that was compiled ahead of time.
        structure: That of its output.
    """

    arguments: Arguments
    leaves: References | None
    structure: PyTreeDef | None = None


def is_news(new: Arguments, earlier: Sequence[Returned]) -> bool:
    """Whether a compile for these arguments is worth reporting."""
    if not earlier or new.is_traced:  # `grad` and `vmap` compile programs of their own.
        return False
    # In these two cases JAX compiles again by design, though the arguments are the same.
    expected = (old for old in earlier if old.leaves is None or recompiles_with_profiles())
    return all(
        changes(old.arguments.signature, new.signature, "", compiled=True) for old in expected
    )


def explain_recompile(
    function: Function, new: Arguments, earlier: Sequence[Returned], latest: References
) -> tuple[str, list[Drift]]:
    """Returns the message, and the drifts from the most similar earlier compile."""
    candidates = [(_drifts(function, old.arguments, new), old) for old in reversed(earlier)]
    drifts, old = min(candidates, key=lambda candidate: (not candidate[0], len(candidate[0])))
    name = getattr(function, "__name__", "the function")
    if not candidates[0][0]:
        return (
            f"{name} compiled again, though its arguments kept their types and placement. Look "
            "for a jit that is made anew on each call, a changed JAX setting or mesh, or an "
            "argument that moved between position and keyword.",
            [],
        )
    records = [Record(_named(drift)) for drift in drifts[:MOST_LISTED]]
    cures = []
    fed_back = _fed_back(old, new, latest)
    if any(record.drift.root in fed_back for record in records):
        step = _as_a_step(function, old.arguments, new, fed_back)
        records = _with_causes(records, step, fed_back)
        cures = _cures(step, old, new, fed_back, drifts)
    blocks = [f"{name} compiled again, as {changed_in('its arguments', len(drifts))}"]
    blocks += [_block(record) for record in records]
    if len(drifts) > len(records):
        blocks.append(f"  ... and {len(drifts) - len(records):,} more")
    return "\n\n".join([*blocks, *spell_cures(cures)]), [_named(drift) for drift in drifts]


def _drifts(function: Function, old: Arguments, new: Arguments) -> list[Drift]:
    """Lists what changed. The value of a Python number counts only if it is static."""
    drifts = changes(old.signature, new.signature, "", compiled=False)
    before, after = old.signature.types, new.signature.types
    typed = {drift.keys for drift in drifts}
    numbers = [x for x in changed_numbers(before, after, "") if x.keys not in typed]
    static = static_numbers(lambda named: new.call(function, named), before, after, numbers)
    drifts += static or []
    drifts = drifts or changes(old.signature, new.signature, "", compiled=True)
    return numbers if not drifts and static is None else drifts


def _fed_back(old: Returned, new: Arguments, latest: References) -> dict[str, Positions]:
    """Returns the arguments that hold earlier outputs, in the order of those outputs."""
    given = {id(ref()) for ref in old.arguments.identities.values()}
    outputs = {}  # The position of each output that is still alive, by its id.
    for references in latest, old.leaves or ():
        for position, reference in reversed(list(enumerate(references))):
            array = None if reference is None else reference()
            if array is not None and id(array) not in given:
                outputs[id(array)] = position
    found: dict[str, Positions] = {}
    for (name, *keys), reference in new.identities.items():
        if id(reference()) in outputs and name.key in old.arguments.signature.types:
            found.setdefault(name.key, {})[tuple(keys)] = outputs[id(reference())]
    return dict(sorted(found.items(), key=lambda item: min(item[1].values())))


def _as_a_step(
    function: Function, old: Arguments, new: Arguments, fed_back: dict[str, Positions]
) -> Replay:
    """Describes the earlier call as a step, whose carry is the arguments that are fed back."""
    names, values = list(old.signature.types), list(old.signature.types.values())

    def step(*arguments: PyTree) -> tuple[PyTree, ...]:
        named = dict(zip(names, arguments, strict=True))
        kept = {name: by_path(named[name]) for name in fed_back}
        outputs = old.call(function, named)

        def next_value(name: str) -> PyTree:
            leaves = kept[name] | {keys: outputs[i] for keys, i in fed_back[name].items()}
            return jax.tree.map_with_path(leaves.get, new.signature.types[name])

        return tuple(map(next_value, fed_back)), None

    carried = CarriedArguments([names.index(name) for name in fed_back], names, values)
    carry, others = carried.split(values)
    return StepCall(step, others, {}, True, carried).on(carry)


def _with_causes(
    records: list[Record], step: Replay, fed_back: dict[str, Positions]
) -> list[Record]:
    """Adds a cause to each record whose new value is an earlier output."""
    blamed = {
        position: Record(
            dataclasses.replace(drift, root="", keys=(NameKey(drift.root), *drift.keys))
        )
        for position, (drift, *_) in enumerate(records)
        if any(keys[: len(drift.keys)] == drift.keys for keys in fed_back.get(drift.root, ()))
    }
    causes = dict(zip(blamed, with_causes([*blamed.values()], step, step.retrace()), strict=True))
    return [x._replace(cause=causes[i].cause) if i in causes else x for i, x in enumerate(records)]


def _cures(
    step: Replay, old: Returned, new: Arguments, fed_back: dict[str, Positions], drifts: list[Drift]
) -> list[str]:
    places = old.arguments.signature.places
    before = {keys: x for keys, x in places.items() if keys[0].key in fed_back}
    form = _form(old, new, fed_back)
    return cures_for_a_recompile(step, form, drifts, before, new.signature.places, places.values())


def _form(old: Returned, new: Arguments, fed_back: dict[str, Positions]) -> Form:
    """Returns the keywords with which our functions take the watched function as their step."""
    output: Any = old.structure
    returned = [
        name for name, x in fed_back.items() if output and min(x.values()) < output.num_leaves
    ]
    trees = [new.signature.types[name] for name in returned]
    paths = [
        (name, keys) for name, tree in zip(returned, trees, strict=True) for keys in by_path(tree)
    ]
    in_order = all(fed_back[name].get(keys, i) == i for i, (name, keys) in enumerate(paths))
    structures = [jax.tree.structure(tree) for tree in trees]
    is_tuple = output and issubclass((output.node_data() or (object,))[0], tuple | list)
    is_whole = structures == [output]
    comes_first = is_whole or (output.children() if is_tuple else [])[: len(trees)] == structures
    if not (output and in_order and comes_first and fed_back.keys() <= set(new.positional)):
        names = ", ".join(fed_back)
        return Form(meaning=f"carry holds {names}, and step returns only the next such carry")
    numbers = tuple(new.positional.index(name) for name in fed_back)
    if numbers == (0,) and returned and (is_whole or len(output.children()) == 2):
        return Form("" if is_whole else ", has_aux=True")
    return Form(f", carry_argnums={numbers}")


def _block(record: Record) -> str:
    drift = record.drift
    if record.cause is not None:
        notes = [
            "it is this function's own earlier output",
            *cause_lines(record),
            *record.remedy.splitlines(),
        ]
    elif "static" in drift.changes:
        notes = ["each new static value compiles again, so reuse one value or pass an array"]
    elif "structure" in drift.changes:
        notes = ["pass the same containers, keys and static fields on each call"]
    elif "shape" in drift.changes:
        notes = ["pad it to one shape, or drop the batch that has another"]
    else:
        notes = ["pass it with the same type and placement each time"]
    line = f"{shorten(drift.path, 2000)}   {drift.before} -> {drift.after}"
    aspects = ", ".join(spell_change(change) for change in drift.changes)
    return "\n".join([f"  {line}   ({aspects})", *(f"      {note}" for note in notes)])


def _types(argument: PyTree) -> PyTree:
    """Returns the argument's types. A container that accepts only arrays becomes a dict."""
    items, treedef = jax.tree.flatten_with_path(argument)
    leaves = {keys: type_or_number(x) for keys, x in items}
    types = attempt(lambda: treedef.unflatten(leaves.values()))
    return {keystr(k): x for k, x in leaves.items()} if isinstance(types, Failure) else types


def _named(drift: Drift) -> Drift:
    """Moves the argument's name from the drift's path to its root."""
    if not drift.keys:
        return drift
    return dataclasses.replace(drift, root=str(key_name(drift.keys[0])), keys=drift.keys[1:])
