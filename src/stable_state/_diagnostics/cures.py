"""Trying each of our cures on a step that drifts, so that a message names only those that work."""

import textwrap
from collections.abc import Callable, Collection, Sequence, Set
from typing import NamedTuple

import jax
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from .._core.casting.placement import Placement, is_placed_beside, moved
from .._core.messages.errors import Replay, is_only_trying
from .._core.pytrees.diff import Drift, compare, diff
from .._core.pytrees.paths import Names, by_path, names_of
from .._core.pytrees.types import is_python_scalar
from .._core.tracing.trace import Failure, Trace, attempt, try_trace
from .._core.user_steps.packing import pack, repack, unpack
from .._loops.library_loops import stabilize_loops
from .._loops.settle import changed_paths, settled_types
from .._loops.step import stabilize_step

Test = Callable[[Replay], bool]

IN_A_BLOCK = "run the step in `with stable_state.stabilize_loops():`"
LOOP_IN_A_BLOCK = (
    "if the step is the body of a jax.lax loop, run that in `with stable_state.stabilize_loops():`"
)
_AS_A_LOOP = (
    "make the step the body of jax.lax.scan, and run that in `with stable_state.stabilize_loops():`"
)


class Form(NamedTuple):
    """How the user's own call differs from `step(carry, ...)`.

    Attributes:
        options: The keywords that describe the step, such as `", has_aux=True"`.
        meaning: What `step` and `carry` stand for, if the user has yet to write that function.
    """

    options: str = ""
    meaning: str = ""


def is_invariant(call: Replay) -> bool:
    traced = try_trace(call.step, *call.arguments)
    return isinstance(traced, Trace) and not diff(call.arguments[0], traced.result)


def loop_accepts(call: Replay) -> bool:
    """Whether `jax.lax.scan` can run this step, with what is no array passed around it."""

    def loop(carry: PyTree, *args: PyTree) -> None:
        def body(packed: PyTree, _: None) -> tuple[PyTree, None]:
            new = call.step(unpack(packed), *args)
            if compare(unpack(packed), new).mismatches:
                raise ValueError("no loop accepts a change of structure")
            return repack(new, packed), None

        jax.lax.scan(body, pack(carry), length=2)

    return isinstance(try_trace(loop, *call.arguments), Trace)


def cures_for_a_loop(call: Replay, form: Form, is_cured: Test = is_invariant) -> list[str]:
    """Returns the cures for a step that may be the body of a loop."""
    cures = _cures_of_the_step(call, form, is_cured)
    return [*cures, LOOP_IN_A_BLOCK] if _needs_the_block(call) else cures


def cures_for_a_recompile(
    call: Replay,
    form: Form,
    drifts: Sequence[Drift],
    before: dict[KeyPath, Placement],
    after: dict[KeyPath, Placement],
    others: Collection[Placement],
) -> list[str]:
    """Returns the cures for a step that is called from Python.

    The carry is placed as in `before` and then as in `after`, and the arguments as in `others`.
    """
    if not is_placed_beside(before, after, others):
        return []
    is_static = any("static" in drift.changes for drift in drifts)
    moves = {names_of(drift.keys) for drift in moved(before, after, "", or_committed=True)}
    cures = _cures_of_the_step(call, form, is_invariant, bool(moves) or is_static, moves)
    return cures or ([_AS_A_LOOP] if _needs_the_block(call) else [])


def spell_cures(cures: Sequence[str]) -> list[str]:
    """Returns the paragraph that lists the cures, if there are any."""
    lines = [
        textwrap.fill(
            x, 100, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False
        )
        for x in cures
    ]
    lead = "Each of these" if len(cures) > 1 else "This"
    return (
        ["\n".join([f"{lead} was tried on the step, and stops the drift:", *lines])]
        if cures
        else []
    )


def _cures_of_the_step(
    call: Replay,
    form: Form,
    is_cured: Test,
    only_the_start: bool = False,
    moves: Set[Names] = frozenset(),
) -> list[str]:
    """No cast cures what needs `only_the_start` to change. `settle` must place what `moves`."""
    carry, *args = call.arguments
    arguments = "*args" if "carry_argnums" in form.options else "carry, ..."
    settling = f"start from stable_state.settle(step, {arguments}{form.options})"
    settling += ", which returns a tuple" * ("carry_argnums=(" in form.options)
    wrapping = f"replace the step by stable_state.stabilize_step(step{form.options})"
    can_wrap = not (only_the_start or form.meaning or "carry_argnums" in form.options)
    wrapped = call._replace(step=stabilize_step(call.step))
    with is_only_trying.set(True):
        found = attempt(lambda: settled_types(call, by_path(carry)))
        settled = None if isinstance(found, Failure) else (found[0], *args)
        if moves and not isinstance(found, Failure):  # A number that is only passed on stays one.
            numbers = [keys for keys, x in by_path(found[0]).items() if is_python_scalar(x)]
            kept = set(numbers).difference(changed_paths(found[1]))
            settled = settled if moves.isdisjoint(map(names_of, kept)) else None
        cures = [settling] if settled and is_cured(call._replace(arguments=settled)) else []
        cures += [wrapping] if can_wrap and is_cured(wrapped) else []
        # One leaf may turn strong while another turns weak.
        needs_both = not cures and settled and can_wrap and loop_accepts(call)
        if settled and needs_both and is_cured(wrapped._replace(arguments=settled)):
            cures = [f"{settling}, and {wrapping}"]
    return [f"{cure}, where {form.meaning}" if form.meaning else cure for cure in cures]


def _needs_the_block(call: Replay) -> bool:
    with is_only_trying.set(True):
        return not loop_accepts(call) and stabilize_loops()(loop_accepts)(call)
