"""What a loop or a branch does about drift."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from .._core.arguments import check_choice, optional_flag
from .._core.messages.errors import Replay, drift_error
from .._core.pytrees.diff import Comparison
from .._core.pytrees.rules import mixes_real_and_complex

LoopOnDrift = Literal["cast", "warn", "widen", "raise"]

KEEP_REAL = (
    "stabilize_loops does not join a real array with a complex one, because code for real numbers "
    "may rely on this refusal. If the code is right for complex numbers, make both complex."
)


class Policy(NamedTuple):
    """With `keeps_real`, which is for other people's code, a real array never becomes complex."""

    on_drift: LoopOnDrift
    check_values: bool | None
    keeps_real: bool = False

    @classmethod
    def of(cls, on_drift: "LoopOnDrift | Policy", check_values: bool | None) -> "Policy":
        """Checks the user's options. `stabilize_loops` passes a whole policy as `on_drift`."""
        if isinstance(on_drift, Policy):
            return on_drift
        check_choice("on_drift", on_drift, "cast", "raise", "warn", "widen")
        policy = cls(on_drift, optional_flag("check_values", check_values))
        if policy.widens and check_values is None:  # A cast remains only where no dtype holds both.
            return policy._replace(check_values=True)
        return policy

    @property
    def widens(self) -> bool:
        return self.on_drift in ("widen", "warn")


def refuse_complex(comparison: Comparison, subject: str, replay: Callable[[], Replay]) -> None:
    mixed = [change for change in comparison.changes if mixes_real_and_complex(change[1:])]
    if mixed:
        raise drift_error(subject, comparison.drifts(mixed), replay(), advise=lambda _: KEEP_REAL)
