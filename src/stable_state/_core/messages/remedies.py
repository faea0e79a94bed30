"""What the user can do about a drift. Each remedy has to work on the program that drew it."""

from typing import Literal

from ..pytrees.diff import Drift
from ..pytrees.rules import (
    Refusal,
    broadcasts,
    holds,
    mixes_flag_and_integer,
    refusal_of,
    reshapes,
)
from ..pytrees.types import Kind, LeafType

# With "start", `settle` can give the user another initial carry. With "line" it cannot, because the
# step never settles or the loop is inside a library.
Reach = Literal["start", "line"]

REGISTER = (
    "Register its class as a pytree (jax.tree_util.register_dataclass, a NamedTuple or an "
    "equinox.Module)"
)
SUM_IN_FLOAT32 = (
    "the step only adds to it, and a sum in half precision stalls after a few hundred terms:\n"
    "start it in float32, as with jnp.float32(0)"
)
_SETTLE = "stable_state.settle(...)"
_SETTLE_STATE = "state = stable_state.settle(lambda s: tx.update(grads, s, params)[1], state)"
_FOR_OPTIMIZERS = ";\nfor optimizer state, use stable_state.stabilize(tx)"
_KINDS = {Kind.COMPLEX: "complex", Kind.FLOAT: "a float", Kind.INT: "an integer"}
_OPTIMIZER_ROOTS = ("state", "updates", "params", "grads")


def remedy(drift: Drift, reach: Reach) -> str:
    if "placement" in drift.changes:
        return (
            f"start it where it ends up, as {_SETTLE} does for a counter, or pin it\n"
            "with jit's out_shardings or jax.lax.with_sharding_constraint"
        )
    if _optimizer_outgrew(drift):
        return f"if the optimizer means to, widen its state once, after init:\n{_SETTLE_STATE}"
    can_settle = reach == "start" and drift.root not in _OPTIMIZER_ROOTS
    before, after = drift.before, drift.after
    if drift.is_structural or isinstance(before, str) or isinstance(after, str):
        return _for_structure(drift, can_settle)
    match refusal_of(drift):
        case Refusal.OPAQUE:
            return "keep one dtype throughout (for keys, see jax.random.key_data and wrap_key_data)"
        case Refusal.VARYING:
            start = _SETTLE if reach == "start" else "jax.lax.pcast"
            return f"reduce it (jax.lax.pmean), or start it varying with {start}"
        case Refusal.REDUCTION:
            return "return it as it came in, with jax.lax.psum, jax.lax.pcast or jax.reshard"
        case Refusal.LAYOUT:
            return "return it in the layout that it came in with"
        case Refusal.HIGHER_KIND if drift.root in _OPTIMIZER_ROOTS:
            return (
                f"make it {_KINDS[after.kind]} from the start, or keep its gradient of its own kind"
            )
        case None if drift.root in _OPTIMIZER_ROOTS:
            return "use stable_state.stabilize(tx), with its default options"
    if not reshapes(before.shape, after.shape):
        return _for_shape(before, after, can_settle)
    if is_flag_and_integer(drift):
        return (
            "if it is a flag, start it and return it as a boolean, since ~ on an integer is -1 or\n"
            "-2. If it is a count, start it and return it as an integer"
        )
    return _for_dtype(drift, before, after, can_settle)


def is_flag_and_integer(drift: Drift) -> bool:
    types = [each for each in (drift.before, drift.after) if isinstance(each, LeafType)]
    return mixes_flag_and_integer(types)


def _for_structure(drift: Drift, can_settle: bool) -> str:
    if "static" in drift.changes:
        return f"return it unchanged, or make it an array. If it holds data:\n{REGISTER}"
    slip = "return the same containers, keys, lengths and static fields that came in"
    if drift.before not in ("None", "absent"):
        return slip
    start = f"start from {_SETTLE}, which fills it with zeros" if can_settle else "start with it"
    return f"{slip}. A value that is\nonly logged belongs beside the carry. To carry it, {start}"


def _for_shape(before: LeafType, after: LeafType, can_settle: bool) -> str:
    if broadcasts(after.shape, before.shape):
        return (
            "look for a stray reduction or index on that line. If it is meant, write\n"
            "jnp.broadcast_to there, or start the leaf at the smaller shape"
        )
    slip = "look on that line for a forgotten reduction, such as .mean(), or a stray broadcast.\n"
    if can_settle and broadcasts(before.shape, after.shape):
        return f"{slip}If the new shape is meant, start from {_SETTLE}"
    return f"{slip}If the new shape is meant, start the leaf at its final shape, and write into it"


def _for_dtype(drift: Drift, before: LeafType, after: LeafType, can_settle: bool) -> str:
    or_settle = f", as {_SETTLE} does" if can_settle else ""
    if before.weak_type:
        return f"start it as an array with an explicit dtype{or_settle}{_FOR_OPTIMIZERS}"
    if after.kind > before.kind:
        return f"start it as {_KINDS[after.kind]}{or_settle}"
    if not holds(before.dtype, after.dtype):
        return f"start it wide{or_settle}, or cast it back on that line{_FOR_OPTIMIZERS}"
    if can_settle and drift.root == "carry":
        return "return it in its old type, or let stable_state.stabilize_step(step) cast it back"
    return "return it in its old type"


def _optimizer_outgrew(drift: Drift) -> bool:
    """Whether an optimizer added a leaf to its state, or raised a leaf's kind by itself.

    A leaf that became complex does not count, as a complex gradient is the likely cause.
    """
    if drift.root != "state" or refusal_of(drift) not in (Refusal.STRUCTURE, Refusal.HIGHER_KIND):
        return False
    if isinstance(drift.after, LeafType) and isinstance(drift.before, LeafType):
        return drift.after.kind != Kind.COMPLEX
    return drift.before in ("None", "absent")
