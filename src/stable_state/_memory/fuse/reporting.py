"""The warning about gradients that `fuse_backward` has to hold whole."""

import collections
import dataclasses
import itertools
from collections.abc import Collection, Mapping
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from ..._core.compat import has_side_effects, is_backward
from ..._core.messages.errors import warn
from ..._core.messages.formatting import MOST_LISTED, join_truncated, site_lines
from ..._core.messages.sites import site_of
from ..._core.tracing.program import nbytes, size, variables, within
from .analysis import Analysis
from .cut import best_cut
from .gates import Gates, gates_of
from .gradients import Flow, stacks_of

_ADVICE_ON_OPERATIONS = (
    "To save the memory, treat each layer by itself there, with elementwise operations, "
    "reductions, reshapes and matrix products."
)
_ADVICE_ON_JOINS = (
    "To save the memory, treat each parameter by itself there, and move any side effect, loop or "
    "decomposition out of a branch that updates the weights."
)
_ADVICE_ON_EFFECTS = "To save the memory, move that side effect out of the backward pass."
_ADVICE_ON_PASSES = (
    "If each backward pass has its own update, as in a GAN, put each with its update in a function "
    "of its own, and apply fuse_backward to both functions."
)
_ADVICE_ON_ENCLOSED_PASSES = (
    "A backward pass can be fused only with an update in the same loop body, branch or shard_map, "
    "so apply fuse_backward to a function there that does both. To accumulate over microbatches, "
    "use optax.MultiSteps."
)


class Obstacle(NamedTuple):
    """An equation that makes the gradients of some weights exist whole."""

    eqn: JaxprEqn
    cause: str
    advice: str
    weights: Collection[Var]


def obstacles_outside_scans(flow: Flow, gates: Gates, is_repeated: bool) -> list[Obstacle]:
    found = [
        Obstacle(
            eqn,
            f"the backward pass is inside a `{eqn.primitive.name}`",
            _ADVICE_ON_ENCLOSED_PASSES,
            weights,
        )
        for eqn in flow.program.eqns
        if (weights := _enclosed_weights(flow, eqn))
    ]
    if flow.stacked_gradients:
        return found
    if is_repeated:
        for eqn, gradients in list(gates.joins.items())[:1]:
            cause = f"`{eqn.primitive.name}` takes them all at once"
            found.append(Obstacle(eqn, cause, _ADVICE_ON_JOINS, _weights_like(flow, gradients)))
    elif gates.by_pass and best_cut(flow, after_effects=False).saves_memory:
        eqn = [x for x in flow.program.eqns if x in flow.backward and has_side_effects(x)][-1]
        found.append(
            Obstacle(eqn, _effect(eqn), _ADVICE_ON_EFFECTS, _weights_like(flow, flow.gradients))
        )
    return found


def obstacles_in_other_passes(flow: Flow, largest: list[JaxprEqn]) -> list[Obstacle]:
    """Finds the other large backward passes whose gradients wait for each other."""
    found = []
    for eqns in flow.passes:
        if eqns is largest or 4 * flow.gradient_bytes(eqns) < flow.gradient_bytes(largest):
            continue
        alone = dataclasses.replace(flow, backward=set(eqns))
        gates = gates_of(alone)
        if (gates.by_pass or gates.joins) and best_cut(alone).saves_memory:
            cause = "the step has two large backward passes, and only one of them can be fused"
            found.append(
                Obstacle(eqns[-1], cause, _ADVICE_ON_PASSES, _weights_like(flow, alone.gradients))
            )
    return found


def obstacles_in_scans(analysis: Analysis) -> list[Obstacle]:
    consumers = collections.defaultdict(list)
    for eqn in analysis.flow.program.eqns if analysis.held else ():
        for var in variables(eqn.invars):
            consumers[var].append(eqn)
    found = []
    for gradient, eqn in analysis.held.items():
        name = eqn.primitive.name
        cause, advice = f"`{name}` cannot be done one layer at a time", _ADVICE_ON_OPERATIONS
        if eqn in analysis.moved:
            cause = f"`{name}` combines it with the gradient from another scan"
        elif analysis.flow.producers[gradient] is eqn:
            cause, advice = _effect(eqn), _ADVICE_ON_EFFECTS
        found.append(Obstacle(eqn, cause, advice, _weights_of(analysis.flow, gradient, consumers)))
    return found


def warn_of_whole_gradients(obstacles: list[Obstacle], names: Mapping[Var, str]) -> None:
    if not obstacles:
        return
    causes = collections.defaultdict(dict)
    for obstacle in obstacles:
        weights = [names[var] for var in itertools.islice(obstacle.weights, 50) if var in names]
        causes[obstacle.cause, site_of((obstacle.eqn,))].update(
            dict.fromkeys(weights or ["a stack"])
        )
    blocks = [
        "\n      ".join(
            [
                f"  {join_truncated(list(weights), 5)}",
                cause,
                *(site_lines("used", site) if site else ()),
            ]
        )
        for (cause, site), weights in list(causes.items())[:MOST_LISTED]
    ]
    headline = (
        "fuse_backward has to hold the whole gradient of these parameters, which takes memory"
    )
    advice = ["The results are not affected.", *dict.fromkeys(x.advice for x in obstacles)]
    warn(UserWarning("\n\n".join([headline, *blocks, " ".join(advice)])))


def _effect(eqn: JaxprEqn) -> str:
    return f"its `{eqn.primitive.name}` has a side effect, and must run exactly as it is written"


def _weights_like(flow: Flow, gradients: Collection[Var]) -> list[Var]:
    """Returns the inputs that have the type of one of these gradients, and that the pass reads."""
    types = {(size(var), nbytes(var)) for var in gradients}
    eqns = itertools.takewhile(lambda eqn: eqn not in flow.backward, flow.program.eqns)
    read = {var for eqn in eqns for var in variables(eqn.invars)}
    return [x for x in flow.program.inputs if x in read and (size(x), nbytes(x)) in types]


def _enclosed_weights(flow: Flow, eqn: JaxprEqn) -> list[Var]:
    """Returns the inputs whose gradients are computed somewhere inside a loop, branch or map."""
    if eqn.primitive.name not in ("scan", "while", "cond", "shard_map"):
        return []
    if any(var in flow.stacked_gradients for var in eqn.outvars):
        return []
    backward = [inner for inner in within(eqn) if eqn in flow.backward or is_backward(inner)]
    sizes = {size(var) for inner in backward for var in stacks_of(inner)}
    if not sizes and not flow.backward:  # The layers are in a Python loop.
        sizes = {size(var) for inner in backward for var in inner.outvars if size(var) > 1}
    shards = eqn.params["jaxpr"].invars if eqn.primitive.name == "shard_map" else eqn.invars
    pairs = zip(eqn.invars, shards, strict=True)
    operands = [whole for whole, shard in pairs if size(whole) in sizes or size(shard) in sizes]
    return list(dict.fromkeys(var for x in operands for var in flow.inputs_behind(x)))


def _weights_of(
    flow: Flow, gradient: Var, consumers: Mapping[Var, list[JaxprEqn]]
) -> Collection[Var]:
    """Returns the scanned input that a gradient is applied to, or else all of the right size."""
    candidates = flow.weights_for(gradient)
    derived = {gradient}
    pending = collections.deque([gradient])
    while pending:
        for eqn in consumers.get(pending.popleft(), ()):
            results = [x for x in eqn.outvars if size(x) == size(gradient) and x not in derived]
            if eqn.primitive.name == "scan" or not results:
                continue
            derived.update(results)
            pending.extend(results)
            others = [var for var in variables(eqn.invars) if var not in derived]
            for var in (x for other in others for x in flow.inputs_behind(other)):
                if var in candidates:
                    return [var]
    return candidates
