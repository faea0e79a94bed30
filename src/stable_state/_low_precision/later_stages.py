"""Refusing to protect weights whose updates something else goes on to change.

A protected update is the exact distance to a neighbouring value of the weight. Scaled, it rounds
away again, and normalized, its rare large entries become the whole step.

optax does not tell a transformation what surrounds it, so this reads the call stack. In a chain,
the stages that follow are traced, because some leave our updates as they are: another `masked`
optimizer does, and so does a moving average of the weights.
"""

import inspect
import traceback
from collections.abc import Callable, Collection
from types import FrameType

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from .._messages.errors import DriftError
from .._messages.formatting import spell_leaves
from .._pytrees.paths import Names, counterparts, names_of
from .._pytrees.types import dtype_of, is_half
from .._tracing.graph import Graph, Node
from .._tracing.trace import Failure, try_trace

Stage = tuple[Callable[..., PyTree], PyTree]  # an `update` function, and its state

# These wrappers compute their own update from that of the optimizer inside them.
_RECOMBINING = {"lookahead", "mechanize", "sam", "schedule_free"}


def refuse_later_stages(params: PyTree, protected: Collection[Names]) -> None:
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is _changes_updates.__code__:
            return  # We are one of the later stages that another `stabilize` is tracing.
        if not str(frame.f_globals.get("__name__")).startswith("optax."):
            continue
        wrapper = frame.f_code.co_qualname.partition(".")[0]
        if wrapper in _RECOMBINING or _changes_updates(frame, wrapper, protected):
            names = spell_leaves("params", params, protected)
            raise DriftError(
                f"stabilize rounds the updates of {names} onto those half-precision weights, but "
                f"the optax.{wrapper} around it changes them afterwards, so the weights would not "
                f"learn. Wrap the outermost optimizer, as in stabilize({wrapper}(...)). For a "
                "stage that only keeps its state's types, pass updates_like=None."
            )


def _changes_updates(frame: FrameType, wrapper: str, protected: Collection[Names]) -> bool:
    """Whether this is a chain, and its remaining stages change an update of a protected weight."""
    variables = frame.f_locals
    stages = _remaining_stages(wrapper, variables)
    if not stages:
        return False

    def run(updates: PyTree) -> PyTree:
        for update, state in stages:
            updates, _ = update(updates, state, variables["params"], **variables["extra_args"])
        return updates

    def as_protected(updates: PyTree) -> PyTree:
        leaves, treedef = jax.tree.flatten(updates)
        dtypes = [dtype_of(weight) for weight in counterparts(updates, variables["params"])]
        pairs = zip(leaves, dtypes, strict=True)
        return treedef.unflatten([jnp.asarray(x, d) if is_half(d) else x for x, d in pairs])

    given = try_trace(as_protected, variables["updates"])
    traced = given if isinstance(given, Failure) else try_trace(run, given.result)
    if isinstance(traced, Failure):
        return True
    graph = Graph(traced.jaxpr)
    inputs = {names_of(k[1:]): x for k, x in zip(traced.input_paths, graph.inputs, strict=True)}
    outputs = {names_of(k): x for k, x in zip(traced.output_paths, graph.outputs, strict=True)}
    # Under `optax.flatten` our weights have other names, so then every update counts.
    ours = inputs.keys() & set(protected) or inputs.keys()
    return not all(names in outputs and _keeps(outputs[names], inputs[names]) for names in ours)


def _remaining_stages(wrapper: str, variables: dict[str, PyTree]) -> list[Stage]:
    if wrapper == "chain" and "new_state" in variables:
        stages = zip(variables["update_fns"], variables["state"], strict=True)
        return list(stages)[len(variables["new_state"]) + 1 :]
    if wrapper == "named_chain" and "new_state" in variables:
        stages = [(tx.update, variables["state"][name]) for name, tx in variables["transforms"]]
        return stages[len(variables["new_state"]) + 1 :]
    return []


def _keeps(output: Node, update: Node) -> bool:
    """Whether each element of `output` is that of `update`, or zero."""
    pending = [output]
    visited = {update}
    while pending:
        node = pending.pop()
        if node in visited or node.is_zero:
            continue
        visited.add(node)
        only_chooses = not node.equations or node.equations[0].primitive.name == "select_n"
        if not only_chooses or not node.inputs:
            return False
        pending += node.inputs
    return True
