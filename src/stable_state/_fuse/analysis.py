"""Finding the loops over layers, and the equations that can move into each."""

import collections
import dataclasses
import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array

from .. import _compat
from .inlining import within
from .rules import Split, split_of

_NO_LAYERS = (
    "fuse_backward found no gradient of scanned layers in this step. It needs a model that stacks "
    "its layers' weights and runs them with scan (lax.scan, stable_state.scan, or Flax's), and a "
    "step that takes the gradient of those weights. If the layers are in a Python loop and nothing "
    "is clipped, XLA frees each gradient early by itself."
)
# A `scan` may take a part of a stack, or layers that the step has stacked.
_REGROUPING = {"concatenate", "dynamic_slice", "slice", "split", "stack"}


@dataclasses.dataclass(eq=False)
class LayerLoop:
    """A `scan` over the layers.

    Attributes:
        needed: What the rest of the program takes from it: its carry, reductions over its layers,
            and values that have to be stacked.
    """

    eqn: JaxprEqn
    parts: _compat.Loop
    needed: dict[Var, None] = dataclasses.field(default_factory=dict)

    @property
    def layers(self) -> int:
        return self.eqn.params["length"]

    @property
    def carry(self) -> list[Var]:
        return self.eqn.outvars[: self.parts.carried]

    @property
    def stacks(self) -> list[Var]:
        return self.eqn.outvars[self.parts.carried :]


class Layered(NamedTuple):
    """A value that a loop computes one layer at a time, along `axis`, from its output `source`."""

    loop: LayerLoop
    axis: int
    source: Var


@dataclasses.dataclass
class Analysis:
    """A flat jaxpr, divided between its loops over layers and the rest.

    Attributes:
        producers: The equation that computes each variable.
        scanned_inputs: For the size of each stack that a `scan` takes, the inputs that such stacks
            come from. A stack of activations comes from none.
        loops: The loops, by their equations.
        layered: The values that exist inside a loop.
        moved: The loop that each equation has moved into, and how it is split there.
        held: The gradients that an equation needs whole, with that equation.
        enclosed: The weights whose backward loop is out of reach, by the equation that it is in.
    """

    jaxpr: Jaxpr
    producers: dict[Var, JaxprEqn]
    scanned_inputs: dict[int, list[Var]] = dataclasses.field(default_factory=dict)
    loops: dict[JaxprEqn, LayerLoop] = dataclasses.field(default_factory=dict)
    layered: dict[Var, Layered] = dataclasses.field(default_factory=dict)
    moved: dict[JaxprEqn, tuple[LayerLoop, Split]] = dataclasses.field(default_factory=dict)
    held: dict[Var, JaxprEqn] = dataclasses.field(default_factory=dict)
    enclosed: dict[JaxprEqn, list[Var]] = dataclasses.field(default_factory=dict)

    def inputs_behind(self, atom: Any, through: Collection[str] = ()) -> list[Var]:
        """Returns the inputs that a value is computed from through values of its own size.

        The nearest come first. The operations that `through` names may change the size.
        """
        found = []
        pending = collections.deque(variables([atom]))
        visited = set(pending)
        while pending:
            var = pending.popleft()
            eqn = self.producers.get(var)
            if eqn is None:
                found.append(var)
            elif eqn.primitive.name != "scan":
                may_resize = eqn.primitive.name in through
                unvisited = [x for x in variables(eqn.invars) if x not in visited]
                new = [x for x in unvisited if size(x) == size(var) or (may_resize and size(x) > 1)]
                visited.update(new)
                pending.extend(new)
        return found

    def weights_for(self, stack: Any) -> list[Var]:
        """Returns the scanned inputs of which a backward `scan`'s output may be the gradient."""
        shape = stack.aval.shape
        if size(stack) in self.scanned_inputs or len(shape) < 3:
            return self.scanned_inputs.get(size(stack), [])
        # `vmap` puts the examples of a per-example gradient on axis 1.
        return self.scanned_inputs.get(shape[0] * math.prod(shape[2:]), [])

    def loop_of(self, var: Var) -> LayerLoop | None:
        """Returns the loop that computes `var` one layer at a time, if there is one."""
        return self.layered[var].loop if var in self.layered else None


def analyse(jaxpr: Jaxpr) -> Analysis:
    jaxpr, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    analysis = Analysis(jaxpr, {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars})
    scans = {eqn: _compat.loop_of(eqn) for eqn in jaxpr.eqns if eqn.primitive.name == "scan"}
    rows = {eqn: parts.split(eqn.invars)[2] for eqn, parts in scans.items() if parts}
    analysis.scanned_inputs = _scanned_inputs(analysis, rows)
    outputs = set(variables(jaxpr.outvars))

    has_gradients = False
    for eqn in jaxpr.eqns:
        gradients = [var for var in _stacks(eqn) if _is_backward(eqn) and analysis.weights_for(var)]
        has_gradients = has_gradients or bool(gradients)
        if not gradients and (weights := _enclosed_weights(analysis, eqn)):
            analysis.enclosed[eqn] = weights
        parts = scans.get(eqn)
        if parts is None:
            _place(analysis, eqn, outputs)
            continue
        _need_whole(analysis, eqn, eqn.invars, outputs)
        loop = LayerLoop(eqn, parts)
        # A forward loop is rewritten too if its weights are cast or transposed before it, or a
        # converted copy of the stack would exist.
        converts = any(
            x in analysis.producers and analysis.inputs_behind(x) for x in variables(rows[eqn])
        )
        if _compat.has_side_effects(eqn):
            analysis.held.update(dict.fromkeys(gradients, eqn))
        elif loop.layers > 1 and (gradients or converts):
            analysis.loops[eqn] = loop
            analysis.layered.update({var: Layered(loop, 0, var) for var in gradients})
            loop.needed.update(dict.fromkeys(var for var in eqn.outvars if var not in gradients))
    if not has_gradients and not analysis.enclosed:
        raise ValueError(_NO_LAYERS)
    for var in variables(jaxpr.outvars):
        if loop := analysis.loop_of(var):
            loop.needed[var] = None
    return analysis


def _scanned_inputs(analysis: Analysis, rows: dict[JaxprEqn, list[Any]]) -> dict[int, list[Var]]:
    found: dict[int, list[Var]] = {}
    for eqn, stacks in rows.items():
        for stack in stacks:
            inputs = analysis.inputs_behind(stack, through=_REGROUPING)
            # A backward loop's other stacks are residuals, which have no gradient.
            if inputs or not _is_backward(eqn):
                known = found.setdefault(size(stack), [])
                known.extend(var for var in inputs if var not in known)
    return found


def _is_backward(eqn: JaxprEqn) -> bool:
    return _compat.is_transposed(eqn.source_info.name_stack)


def _stacks(eqn: JaxprEqn) -> list[Var]:
    """Returns the stacked outputs of a `scan`, and nothing for any other equation."""
    parts = _compat.loop_of(eqn)
    return [] if parts is None else eqn.outvars[parts.carried :]


def _enclosed_weights(analysis: Analysis, eqn: JaxprEqn) -> list[Var]:
    """Returns the inputs whose gradients a `scan` stacks somewhere inside `eqn`."""
    backward = [inner for inner in within(eqn) if _is_backward(eqn) or _is_backward(inner)]
    sizes = {size(var) for inner in backward for var in _stacks(inner)}
    shards = eqn.params["jaxpr"].invars if eqn.primitive.name == "shard_map" else eqn.invars
    pairs = zip(eqn.invars, shards, strict=True)
    operands = [whole for whole, shard in pairs if size(whole) in sizes or size(shard) in sizes]
    return list(dict.fromkeys(var for x in operands for var in analysis.inputs_behind(x)))


def _place(analysis: Analysis, eqn: JaxprEqn, outputs: set[Var]) -> None:
    """Moves an equation into the loop that its operands come from, if it can go there."""
    operands = {
        position: analysis.layered[atom]
        for position, atom in enumerate(eqn.invars)
        if isinstance(atom, Var) and atom in analysis.layered
    }
    if not operands:
        return
    # A stack that two loops share can be finished only in the later one.
    order = list(analysis.loops.values())
    position, chosen = max(operands.items(), key=lambda item: order.index(item[1].loop))
    own = {i: value for i, value in operands.items() if value.loop is chosen.loop}
    split = split_of(eqn, position, chosen.axis, chosen.loop.layers)
    fits = split is not None and all(split.operands[i] == value.axis for i, value in own.items())
    # A result of the step is stacked anyway, so one reduction after the loop is enough for it.
    only_measures = split is not None and (
        split.result is None or eqn.primitive.name == "optimization_barrier"
    )
    if split is None or not fits or (only_measures and all(eqn.invars[i] in outputs for i in own)):
        _need_whole(analysis, eqn, eqn.invars, outputs)
        return

    _need_whole(analysis, eqn, [eqn.invars[i] for i in operands if i not in own], outputs)
    analysis.moved[eqn] = chosen.loop, split
    if split.result is None:
        chosen.loop.needed[eqn.outvars[0]] = None
    else:
        analysis.layered[eqn.outvars[0]] = chosen._replace(axis=split.result)


def _need_whole(analysis: Analysis, eqn: JaxprEqn, atoms: Iterable[Any], outputs: set[Var]) -> None:
    for var in variables(atoms):
        value = analysis.layered.get(var)
        if value is not None:
            value.loop.needed[var] = None
            if var not in outputs and size(var) >= size(value.source):
                analysis.held.setdefault(value.source, eqn)


def variables(atoms: Iterable[Any]) -> list[Var]:
    """Leaves out the literals."""
    return [atom for atom in atoms if isinstance(atom, Var)]


def value_of(atom: Any, values: dict[Var, Array]) -> Array:
    return atom.val if isinstance(atom, Literal) else values[atom]


def size(atom: Any) -> int:
    return math.prod(getattr(atom.aval, "shape", ()))
