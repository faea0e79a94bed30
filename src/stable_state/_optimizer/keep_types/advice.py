"""What to do about a drift inside an optimizer that is already wrapped."""

from ..._core.messages.remedies import KINDS, remedy
from ..._core.pytrees.diff import Drift
from ..._core.pytrees.rules import Refusal, refusal_of
from ..._core.pytrees.types import Kind, LeafType

_OUTGROWN = (
    "if the optimizer means to, widen its state once, after init:\n"
    "state = stable_state.settle(lambda s: tx.update(grads, s, params)[1], state)"
)


def advice_on(drift: Drift) -> str:
    match refusal_of(drift), drift.after:
        case None, _:
            return "leave out on_drift, and stabilize repairs this"
        # If a leaf of the state became complex, a complex gradient is the likely cause.
        case Refusal.HIGHER_KIND, LeafType(kind=kind):
            if drift.root == "state" and kind != Kind.COMPLEX:
                return _OUTGROWN
            return f"make it {KINDS[kind]} from the start, or keep its gradient of its own kind"
        case Refusal.STRUCTURE, _ if drift.root == "state" and drift.before in ("None", "absent"):
            return _OUTGROWN
    return remedy(drift)
