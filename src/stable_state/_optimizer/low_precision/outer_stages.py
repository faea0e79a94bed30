"""Refusing the optax wrappers around `stabilize` under which training would go wrong.

    wrapper                what it does to half precision
    chain, lookahead...    A protected update is the exact distance to a neighbouring value of the
                           weight. Scaled, it rounds away again
    flatten                It joins mixed dtypes into float32, which hides the narrow weights
    inject_hyperparams     It casts Adam's `b2=0.999` to bfloat16, which gives 1, and NaN updates:
                           https://github.com/google-deepmind/optax/issues/1414

Only their frames on the call stack show these. A wrapper or a frame that this module does not
understand is refused too.
"""

from collections.abc import Callable, Collection, Mapping
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import PyTree

from ..._core.messages.errors import DriftError
from ..._core.messages.formatting import spell_leaves
from ..._core.pytrees.paths import Names, by_names, counterparts, names_of
from ..._core.pytrees.types import dtype_of, is_half
from ..._core.tracing.graph import Graph, Node
from ..._core.tracing.trace import Failure, attempt, try_trace
from ..inspection.callers import optax_callers
from .settings import Settings

Variables = Mapping[str, Any]  # the local variables of a frame
Stage = tuple[Callable[..., PyTree], PyTree]  # an `update` function, and its state

# These return the updates of the optimizer inside them as they are, or zeros.
_PASSING_ON = {
    "MultiSteps",
    "apply_if_finite",
    "conditionally_mask",
    "conditionally_transform",
    "flatten",
    "inject_hyperparams",
    "masked",
    "multi_transform",
    "partition",
    "split_real_and_imaginary",
    "with_extra_args_support",
}
# Rounding changes these by a fraction of a percent, and that is all the harm it can do to them.
_FACTORS = {"learning_rate", "step_size", "weight_decay"}
_SAMPLED_STEPS = np.unique(np.geomspace(1, 2**30, 2000).astype(np.int32) - 1)


def check_outer_stages(
    settings: Settings, params: PyTree, protected: Collection[Names] = ()
) -> None:
    """Raises if a wrapper around this call of `init` or `update` would spoil training."""
    # If another `stabilize` is tracing its later stages, it has the frames beyond that in hand.
    for wrapper, frame in optax_callers(inside=_keep_updates.__code__):
        if "linesearch" in wrapper:  # It calls a loss, which has this optimizer inside it.
            return
        if not _is_optimizer(frame):
            continue
        try:
            if wrapper == "flatten" and settings.may_protect:
                _check_flatten(frame.f_locals, params)
            if wrapper == "inject_hyperparams" and not settings.accepts_rounding:
                _check_hyperparameters(frame.f_locals)
            if protected and wrapper not in _PASSING_ON:
                _check_later_stages(wrapper, frame.f_locals, params, protected)
        except (KeyError, AttributeError) as error:
            leaves = spell_leaves("params", params, protected or by_names(params))
            raise DriftError(
                f"stabilize cannot tell what the optax.{wrapper} around it does to {leaves}, as it "
                f"does not know this version of optax. {_wrap_outermost(wrapper)}."
            ) from error


def _is_optimizer(frame: FrameType) -> bool:
    """Whether this frame runs an `init` or an `update`.

    optax's other functions, such as `microbatch`, get a loss from the user, and never our updates.
    """
    code = frame.f_code
    arguments = set(code.co_varnames[: code.co_argcount])
    takes_updates = {"updates", "state"} <= arguments
    return takes_updates or code.co_name in ("init", "init_fn", "update", "update_fn")


def _wrap_outermost(wrapper: str) -> str:
    return f"Wrap the outermost optimizer, as in stabilize({wrapper}(...))"


def _check_flatten(variables: Variables, flat: PyTree) -> None:
    """In `update`, optax has replaced the parameters by now, so the gradients stand in for them."""
    tree = variables["updates" if "state" in variables else "params"]
    dtypes = {names: dtype_of(x) for names, x in by_names(tree).items()}
    half = [names for names, dtype in dtypes.items() if is_half(dtype)]
    is_mixed = len(set(dtypes.values())) > 1
    if half and is_mixed and not any(is_half(dtype_of(x)) for x in jax.tree.leaves(flat)):
        raise DriftError(
            f"the optax.flatten around stabilize widens {spell_leaves('params', tree, half)} to "
            "join them with the other leaves, so stabilize cannot protect these half-precision "
            f"weights, and they would not learn. {_wrap_outermost('flatten')}."
        )


def _check_hyperparameters(variables: Variables) -> None:
    given = variables["hparams"]
    # `update` takes the numbers from the state, where the user may have changed them.
    numbers = variables["state"].hyperparams if "state" in variables else variables["numeric_hps"]
    for name, cast in given.items():
        dtype = dtype_of(cast)
        schedule = variables["sched_hps"].get(name)
        if not is_half(dtype) or (schedule is None and dtype_of(numbers[name]) == dtype):
            continue
        values = _known_values(numbers[name] if schedule is None else schedule)
        if values is None and name in _FACTORS:
            continue
        fault = "whose values stabilize cannot see"
        if values is not None:
            values = abs(values).max(keepdims=True) if name in _FACTORS else values
            with np.errstate(over="ignore"):
                rounded = values.astype(dtype).astype(np.float64)
            # Other rounding errors are small, but a rate of 0 or a decay of 1 is another optimizer.
            limits = (0, np.inf) if name in _FACTORS else (0, 1, np.inf)
            ruined = np.flatnonzero((rounded != values) & np.isin(rounded, limits))
            if not ruined.size:
                continue
            fault = f"which turns {values[ruined[0]]:.6g} into {rounded[ruined[0]]}"
        raise DriftError(
            f"the optax.inject_hyperparams around stabilize casts state.hyperparams[{name!r}] to "
            f"{dtype}, {fault}. Wrap the outermost optimizer, as in "
            "stabilize(inject_hyperparams(...)(...)), or pass hyperparam_dtype=jnp.float32 to "
            "inject_hyperparams."
        )


def _known_values(source: Any) -> np.ndarray | None:
    """Returns a hyperparameter's values, or a sample of its schedule's, unless they are traced."""

    def values() -> np.ndarray:
        if not isinstance(source, optax.schedules.WrappedSchedule):
            return np.asarray(source, np.float64).ravel()
        with jax.ensure_compile_time_eval():
            return np.asarray(jax.vmap(source.schedule_fn)(_SAMPLED_STEPS), np.float64).ravel()

    found = attempt(values)
    return None if isinstance(found, Failure) else found


def _check_later_stages(
    wrapper: str, variables: Variables, params: PyTree, protected: Collection[Names]
) -> None:
    """In a chain, the stages that follow are traced, because some leave our updates as they are.

    Another `masked` optimizer does, and so does a moving average of the weights.
    """
    if wrapper == "process" and "new_aggregate_state" in variables:  # We are its last stage.
        return
    if wrapper in ("chain", "named_chain"):
        stages = _remaining_stages(wrapper, variables)
        if not stages or _keep_updates(stages, variables, protected):
            return
    raise DriftError(
        f"stabilize rounds the updates of {spell_leaves('params', params, protected)} onto those "
        f"half-precision weights, but the optax.{wrapper} around it may change them afterwards, so "
        f"the weights would not learn. {_wrap_outermost(wrapper)}. For a stage that only keeps its "
        "state's types, pass updates_like=None."
    )


def _remaining_stages(wrapper: str, variables: Variables) -> list[Stage]:
    if wrapper == "chain":
        stages = list(zip(variables["update_fns"], variables["state"], strict=True))
        running = variables["fn"]
    else:
        stages = [(tx.update, variables["state"][name]) for name, tx in variables["transforms"]]
        running = variables["tx"].update
    position = len(variables["new_state"])
    if position >= len(stages) or stages[position][0] != running:
        raise KeyError("new_state")  # It no longer counts the stages that have run.
    return stages[position + 1 :]


def _keep_updates(stages: list[Stage], variables: Variables, protected: Collection[Names]) -> bool:
    params, extra = variables["params"], variables["extra_args"]

    def run(updates: PyTree) -> PyTree:
        for update, state in stages:
            updates, _ = update(updates, state, params, **extra)
        return updates

    def as_protected(updates: PyTree) -> PyTree:
        leaves, treedef = jax.tree.flatten(updates)
        dtypes = [dtype_of(weight) for weight in counterparts(updates, params)]
        pairs = zip(leaves, dtypes, strict=True)
        return treedef.unflatten([jnp.asarray(x, d) if is_half(d) else x for x, d in pairs])

    given = try_trace(as_protected, variables["updates"])
    traced = given if isinstance(given, Failure) else try_trace(run, given.result)
    if isinstance(traced, Failure):
        return False
    graph = Graph(traced.jaxpr)
    inputs = {names_of(k[1:]): x for k, x in zip(traced.input_paths, graph.inputs, strict=True)}
    outputs = {names_of(k): x for k, x in zip(traced.output_paths, graph.outputs, strict=True)}
    # Under `optax.flatten` our weights have other names, so then every update counts.
    ours = inputs.keys() & set(protected) or inputs.keys()
    return all(names in outputs and _keeps(outputs[names], inputs[names]) for names in ours)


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
