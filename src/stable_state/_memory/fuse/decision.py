"""What `fuse_backward` decided, in a form that stays with the traced step.

`memory` may be given a step whose trace JAX has cached, and then none of our code runs. So the
decision is the name of a scope around the step's equations, which changes no program.
"""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from jax.extend.core import JaxprEqn

from ..._core.messages.formatting import spell_bytes

Outcome = Literal["fused", "small_saving", "short_stack", "no_wait", "held"]

_SENTENCES = {
    "fused": "rewrote this step, so that its {gradients} of gradients are used layer by layer",
    "small_saving": "left this step as it is. It would save about {size} of its {gradients} of "
    "gradients, as saved activations or the largest gradient take the memory anyway",
    "short_stack": "left this step as it is. It would hold {size} of weights and state for one "
    "layer, to save {gradients} of gradients",
    "no_wait": "left this step as it is. No update needs a value from all layers, so XLA can free "
    "its {gradients} of gradients one by one",
    "held": "left this step as it is, because its {gradients} of gradients have to be held whole. "
    "The warning from tracing it says why",
}


class Decision(NamedTuple):
    """Whether the step was rewritten, with the bytes of its gradients and those that decided it."""

    outcome: Outcome
    gradients: int
    size: int = 0

    @property
    def scope(self) -> str:
        return f"fuse_backward.{self.outcome}.{self.gradients}.{self.size}"

    def __str__(self) -> str:
        sizes = {"gradients": spell_bytes(self.gradients), "size": spell_bytes(self.size)}
        return f"fuse_backward {_SENTENCES[self.outcome].format(**sizes)}."


def decisions_in(eqns: Iterable[JaxprEqn]) -> list[Decision]:
    """Reads the decision of each `fuse_backward` that these equations were traced under."""
    found = {}
    for scopes in dict.fromkeys(str(eqn.source_info.name_stack) for eqn in eqns):
        for outcome, *sizes in re.findall(r"fuse_backward\.(\w+)\.(\d+)\.(\d+)", scopes):
            found[Decision(outcome, *map(int, sizes))] = None
    return list(found)
