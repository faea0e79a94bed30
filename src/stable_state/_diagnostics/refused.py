"""Explaining a loop or a branch inside a step that refuses its types, in anyone's code."""

from typing import NamedTuple

from .._core.messages.errors import DriftError, Replay, drift_message, is_only_trying
from .._core.messages.formatting import site_lines
from .._core.messages.remedies import ASK_EXPLAIN, WRAP_OPTIMIZER
from .._core.messages.sites import Site, is_in_bare_optimizer, refused_call
from .._core.pytrees.diff import Drift, compare
from .._core.tracing.trace import Failure, try_trace
from .._loops.library_loops import note_if_from_optax, stabilize_loops
from .cures import IN_A_BLOCK, LOOP_IN_A_BLOCK, loop_accepts, spell_cures


class RefusedCall(NamedTuple):
    """A loop or a branch inside the step that raised.

    Attributes:
        reason: The leaves that it refuses, and the lines that change them.
    """

    function: str
    site: Site
    reason: str
    drifts: tuple[Drift, ...]
    remedy: str

    @property
    def headline(self) -> str:
        name = self.function if "." in self.function else f"jax.lax.{self.function}"
        return f"{name} refuses the types that it is given inside the step"

    def __str__(self) -> str:
        text = "\n\n".join(["\n".join(site_lines("raised", self.site)), self.reason])
        lines = [f"  {line}".rstrip() for line in text.splitlines()]
        return "\n".join([self.headline, "", *lines, "", self.remedy])


def explain_refusal(error: Exception, call: Replay) -> RefusedCall:
    """Traces the call again to find the line that drifts. Any other error is raised again."""
    found = None if isinstance(error, DriftError) else refused_call(error)
    if found is None:
        note_if_from_optax(error)
        raise error
    with is_only_trying.set(True):
        with stabilize_loops(on_drift="raise"):
            strict = try_trace(call.step, *call.arguments)
        if isinstance(strict, Failure) and isinstance(strict.error, DriftError):
            reason, drifts = str(strict.error).partition(ASK_EXPLAIN)[0], strict.error.drifts
        else:
            reason, drifts = str(error), ()
        with stabilize_loops():
            advice = _once_repaired(call)
    if is_in_bare_optimizer(error):
        advice.insert(0, f"As this is inside optax, {WRAP_OPTIMIZER}.")
    return RefusedCall(*found, reason.rstrip(), drifts, "\n\n".join(advice))


def _once_repaired(call: Replay) -> list[str]:
    """Says what the step does in a block. The refusal may hide a drift of its own carry."""
    traced = try_trace(call.step, *call.arguments)
    if isinstance(traced, Failure):
        return ["Mend that line, as none of our functions repairs this step."]
    drifts = compare(call.arguments[0], traced.result, call.names[0]).drifts()
    subject = "With that call repaired, as stabilize_loops does, the carry"
    advice = [drift_message(subject, drifts, call, "")] if drifts else []
    cure = LOOP_IN_A_BLOCK if drifts else IN_A_BLOCK
    return advice + spell_cures([cure] if loop_accepts(call) else [])
