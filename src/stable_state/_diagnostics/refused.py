"""Explaining a loop or a branch inside a step that refuses its types, in anyone's code."""

from typing import NamedTuple

from .._core.messages.errors import DriftError, Replay
from .._core.messages.formatting import site_lines
from .._core.messages.sites import Site, is_in_optax, refused_call
from .._core.pytrees.diff import Drift
from .._core.tracing.trace import Failure, try_trace
from .._loops.library_loops import WRAP_OPTIMIZER, note_if_from_optax, stabilize_loops

_IN_A_BLOCK = "run the step in `with stable_state.stabilize_loops():`, which repairs it"


class RefusedCall(NamedTuple):
    """A loop or a branch inside the step that raised.

    Attributes:
        reason: The leaves that it refuses, and the lines that change them.
        is_repairable: Whether the whole step traces under `stabilize_loops`.
    """

    function: str
    site: Site
    reason: str
    drifts: tuple[Drift, ...]
    is_repairable: bool

    @property
    def remedy(self) -> str:
        if is_in_optax(self.site.line.file):
            return WRAP_OPTIMIZER
        if not self.is_repairable:
            return "mend that line, as no cast can repair this"
        if self.site.user_line or not self._is_of_lax:
            return f"mend that line, or {_IN_A_BLOCK}"
        return (
            f"mend that line, use stable_state.{self.function}(...) in its place, or\n{_IN_A_BLOCK}"
        )

    @property
    def headline(self) -> str:
        name = f"jax.lax.{self.function}" if self._is_of_lax else self.function
        return f"{name} refuses the types that it is given inside the step"

    @property
    def _is_of_lax(self) -> bool:
        return "." not in self.function

    def __str__(self) -> str:
        text = "\n\n".join(["\n".join(site_lines("raised", self.site)), self.reason, self.remedy])
        return "\n".join([self.headline, "", *(f"  {line}".rstrip() for line in text.splitlines())])


def explain_refusal(error: Exception, call: Replay) -> RefusedCall:
    """Traces the call again to find the line that drifts. Any other error is raised again."""
    found = None if isinstance(error, DriftError) else refused_call(error)
    if found is None:
        note_if_from_optax(error)
        raise error
    with stabilize_loops(on_drift="raise"):
        strict = try_trace(call.step, *call.arguments)
    with stabilize_loops():
        is_repairable = not isinstance(try_trace(call.step, *call.arguments), Failure)
    if isinstance(strict, Failure) and isinstance(strict.error, DriftError):
        return RefusedCall(*found, str(strict.error), strict.error.drifts, is_repairable)
    return RefusedCall(*found, str(error), (), is_repairable)
