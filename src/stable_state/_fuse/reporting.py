"""The warning about gradients that `fuse_backward` has to hold whole."""

import collections
from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Var

from .._compat import has_side_effects
from .._messages.errors import warn
from .._messages.formatting import MOST_LISTED, join_truncated, site_lines
from .._messages.sites import site_of
from .analysis import Analysis, size, variables

_ADVICE_ON_OPERATIONS = (
    "To save the memory, treat each layer by itself there, with elementwise operations, "
    "reductions, reshapes and matrix products."
)
_ADVICE_ON_ENCLOSED_PASSES = (
    "A backward pass can be fused only with an update in the same loop body, branch or shard_map, "
    "so apply fuse_backward to a function there that does both. To accumulate over microbatches, "
    "use optax.MultiSteps."
)


def warn_of_whole_gradients(analysis: Analysis, input_names: Sequence[str]) -> None:
    if not analysis.held and not analysis.enclosed:
        return
    names = dict(zip(analysis.jaxpr.invars, input_names, strict=True))
    causes = collections.defaultdict(list)
    for gradient, eqn in analysis.held.items():
        parameters = [names[var] for var in _parameters_of(analysis, gradient) if var in names]
        name = " or ".join(parameters[:5]) or "a stack"
        causes[_cause(analysis, eqn), site_of((eqn,))].append(name)
    for eqn, weights in analysis.enclosed.items():
        cause = f"the backward pass is inside a `{eqn.primitive.name}`"
        causes[cause, site_of((eqn,))] += [names.get(var, "a stack") for var in weights]

    blocks = []
    for (cause, site), parameters in list(causes.items())[:MOST_LISTED]:
        lines = [cause, *(site_lines("used", site) if site else ())]
        blocks.append(
            "\n      ".join([f"  {join_truncated(list(dict.fromkeys(parameters)), 5)}", *lines])
        )
    headline = (
        "fuse_backward has to hold the whole gradient of these parameters, which takes memory"
    )
    advice = ["The results are not affected."]
    if analysis.held:
        advice.append(_ADVICE_ON_OPERATIONS)
    if analysis.enclosed:
        advice.append(_ADVICE_ON_ENCLOSED_PASSES)
    warn(UserWarning("\n\n".join([headline, *blocks, " ".join(advice)])))


def _cause(analysis: Analysis, eqn: JaxprEqn) -> str:
    name = eqn.primitive.name
    if eqn in analysis.moved:
        return f"`{name}` combines it with the gradient from another scan"
    if has_side_effects(eqn) and any(var in analysis.held for var in eqn.outvars):
        return f"its `{name}` has a side effect, and must run exactly as it is written"
    return f"`{name}` cannot be done one layer at a time"


def _parameters_of(analysis: Analysis, gradient: Var) -> list[Var]:
    """Returns the scanned input that a gradient is applied to, or else all of the right size."""
    candidates = analysis.weights_for(gradient)
    derived = {gradient}
    for eqn in analysis.jaxpr.eqns:
        operands = variables(eqn.invars)
        if derived.isdisjoint(operands) or eqn.primitive.name == "scan":
            continue
        results = [var for var in eqn.outvars if size(var) == size(gradient)]
        derived.update(results)
        others = [var for var in operands if results and var not in derived]
        for var in (x for other in others for x in analysis.inputs_behind(other)):
            if var in candidates:
                return [var]
    return candidates
