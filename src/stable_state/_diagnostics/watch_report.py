"""Explaining a recompile by how the call's arguments differ from those of an earlier compile."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax.core import Tracer
from jax.tree_util import DictKey, KeyPath, keystr
from jaxtyping import PyTree

from .._core.casting.placement import placements
from .._core.compat import recompiles_with_profiles
from .._core.messages.causes import Cause, Operand, find_causes
from .._core.messages.errors import changed_in
from .._core.messages.formatting import MOST_LISTED, Record, cause_lines, shorten, spell_change
from .._core.pytrees.diff import Drift
from .._core.pytrees.paths import by_path, key_name, with_leaves
from .._core.pytrees.types import Leaf, is_concrete
from .._core.tracing.trace import Failure, Trace, attempt, try_trace
from .._core.user_steps.calling import positional_names, snapshot
from .._core.user_steps.nnx_objects import leaving_objects_unharmed
from .compilations import Signature, changed_numbers, changes, type_or_number

Function = Callable[..., PyTree]
References = Sequence[weakref.ref[jax.Array] | None]


@dataclasses.dataclass(frozen=True)
class Arguments:
    """The types of one call's arguments, by name. Python scalars keep their values."""

    signature: Signature
    identities: dict[KeyPath, weakref.ref[jax.Array]]
    rebuild: Callable[[PyTree], tuple[tuple[PyTree, ...], dict[str, PyTree]]]
    is_traced: bool

    @classmethod
    def of(
        cls, function: Function, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
    ) -> "Arguments":
        names = positional_names(function, len(args))
        keywords = tuple(kwargs)
        named = dict(zip(names, args, strict=True)) | kwargs
        leaves = by_path(named)
        arrays = {keys: x for keys, x in leaves.items() if is_concrete(x)}
        types = {name: _types(argument) for name, argument in named.items()}
        return cls(
            Signature(types, placements(named)),
            {keys: weakref.ref(x) for keys, x in arrays.items()},
            lambda tree: (tuple(tree[n] for n in names), {k: tree[k] for k in keywords}),
            any(isinstance(leaf, Tracer) for leaf in leaves.values()),
        )

    def trace(
        self, function: Function, scalars: Sequence[KeyPath], pick: Function
    ) -> Trace | Failure:
        """Traces the call, treating the Python scalars at the given paths as arrays.

        The trace takes a dict from leaf numbers to arrays. `pick` chooses its result from the
        leaves of the output and the arguments.
        """
        leaves = by_path(self.signature.types)
        paths = list(leaves)
        traced = {
            i: x
            for i, (k, x) in enumerate(leaves.items())
            if isinstance(x, jax.ShapeDtypeStruct) or k in scalars
        }

        def call(arrays: dict[int, Leaf]) -> PyTree:
            args, kwargs = self.rebuild(
                with_leaves(
                    snapshot(self.signature.types), {paths[i]: x for i, x in arrays.items()}
                )
            )
            with leaving_objects_unharmed():
                return pick(jax.tree.leaves((function(*args, **kwargs), args, kwargs)))

        return try_trace(call, traced)


class Returned(NamedTuple):
    """A call that compiled.

    Attributes:
        arguments: What it was given.
        leaves: The leaves of its output, followed by those of its arguments after the call. It is
            `None` for a program that was compiled ahead of time.
    """

    arguments: Arguments
    leaves: References | None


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
    shown = drifts[:MOST_LISTED]
    causes = _own_outputs(function, shown, old, new, latest)
    blocks = [f"{name} compiled again, as {changed_in('its arguments', len(drifts))}"]
    blocks += [_block(Record(_named(drift), causes.get(drift.keys))) for drift in shown]
    if len(drifts) > len(shown):
        blocks.append(f"  ... and {len(drifts) - len(shown):,} more")
    return "\n\n".join(blocks), [_named(drift) for drift in drifts]


def _drifts(function: Function, old: Arguments, new: Arguments) -> list[Drift]:
    """Lists what changed. A scalar's value counts if it is static, or if nothing else changed."""
    drifts = changes(old.signature, new.signature, "", compiled=False)
    typed = {drift.keys for drift in drifts}
    values = [d for d in changed_numbers(old.signature, new.signature, "") if d.keys not in typed]
    static = [d for d in values if isinstance(new.trace(function, [d.keys], lambda _: ()), Failure)]
    if drifts or static:
        return drifts + static
    moves = changes(old.signature, new.signature, "", compiled=True)
    return [d for d in values if d.keys not in {move.keys for move in moves}] or moves


def _own_outputs(
    function: Function, drifts: Sequence[Drift], old: Returned, new: Arguments, latest: References
) -> dict[KeyPath, Cause]:
    """Returns the cause of each drift whose new value is an earlier output of the function."""
    given = {id(ref()) for ref in old.arguments.identities.values()}
    outputs = {}  # The position of each output that is still alive, by its id.
    for references in latest, old.leaves or ():
        for position, reference in reversed(list(enumerate(references))):
            array = None if reference is None else reference()
            if array is not None and id(array) not in given:
                outputs[id(array)] = position
    ids = {keys: id(reference()) for keys, reference in new.identities.items()}
    numbers = {keys: i for i, keys in enumerate(by_path(old.arguments.signature.types))}
    fed_back = {
        drift: outputs[ids[drift.keys]]
        for drift in drifts
        if drift.keys in numbers and ids.get(drift.keys) in outputs
    }
    if not fed_back:
        return {}
    traced = old.arguments.trace(
        function,
        [drift.keys for drift in fed_back],
        lambda leaves: {numbers[d.keys]: leaves[position] for d, position in fed_back.items()},
    )
    if isinstance(traced, Failure):
        return dict.fromkeys((drift.keys for drift in fed_back), Cause())
    paths = list(numbers)
    numbered = [dataclasses.replace(d, keys=(DictKey(numbers[d.keys]),)) for d in fed_back]

    def renamed(cause: Cause) -> Cause:
        if cause.operand is None or not cause.operand.keys:
            return cause
        root, *keys = paths[cause.operand.keys[0].key]
        return cause._replace(
            operand=Operand("argument", cause.operand.type, root.key, tuple(keys))
        )

    causes = [renamed(cause) for cause in find_causes(traced, numbered, [""])]
    return {drift.keys: cause for drift, cause in zip(fed_back, causes, strict=True)}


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
        notes = [
            "pass it with the same type and placement each time, as stable_state.cast_like gives"
        ]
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
