"""Trying each of our cures on a step that drifts, so that a message names only those that work."""

import textwrap
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jaxtyping import PyTree

from .._core.messages.errors import Replay, is_only_trying
from .._core.pytrees.diff import compare, diff
from .._core.pytrees.paths import by_path
from .._core.tracing.trace import Failure, Trace, attempt, try_trace
from .._core.user_steps.packing import pack, repack, unpack
from .._loops.library_loops import stabilize_loops
from .._loops.settle import settled_types
from .._loops.step import stabilize_step

Test = Callable[[Replay], bool]

IN_A_BLOCK = "run the step, with any loop around it, in `with stable_state.stabilize_loops():`"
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
    cures = _cures_of_the_step(call, form, is_cured, only_the_start=False)
    return [*cures, IN_A_BLOCK] if _needs_the_block(call) else cures


def cures_for_a_recompile(call: Replay, form: Form, *, only_the_start: bool) -> list[str]:
    """Returns the cures for a step that is called from Python. No cast cures `only_the_start`."""
    cures = _cures_of_the_step(call, form, is_invariant, only_the_start)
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
    return ["\n".join([f"{lead} was tried on the step, and works:", *lines])] if cures else []


def _cures_of_the_step(call: Replay, form: Form, is_cured: Test, only_the_start: bool) -> list[str]:
    carry, *args = call.arguments
    settling = f"start from stable_state.settle(step, carry, ...{form.options})"
    wrapping = f"replace the step by stable_state.stabilize_step(step{form.options})"
    can_wrap = not (only_the_start or form.meaning or "carry_argnums" in form.options)
    wrapped = call._replace(step=stabilize_step(call.step))
    with is_only_trying.set(True):
        types = attempt(lambda: settled_types(call, by_path(carry))[0])
        settled = None if isinstance(types, Failure) else (types, *args)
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
