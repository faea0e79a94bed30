"""What the user can change by hand about a drift.

None of this names a function of ours, as types alone cannot tell whether that would work.
"""

from ..pytrees.diff import Drift
from ..pytrees.rules import (
    Refusal,
    broadcasts,
    holds,
    mixes_flag_and_integer,
    refusal_of,
    reshapes,
)
from ..pytrees.types import Kind, LeafType, is_half

REGISTER = (
    "Register its class as a pytree (jax.tree_util.register_dataclass, a NamedTuple or an "
    "equinox.Module)"
)
SUM_IN_FLOAT32 = (
    "the step only adds to it, and a sum in half precision stalls after a few hundred terms:\n"
    "start it in float32, as with jnp.float32(0)"
)
WRAP_OPTIMIZER = "wrap the optimizer in stable_state.stabilize(tx)"
ASK_EXPLAIN = "To try each cure, call stable_state.explain("
_AS_A_STEP = {
    "the carry of scan": "body, carry, x, has_aux=True",
    "the carry of fori_loop": "lambda carry: body(0, carry), carry",
}
KINDS = {Kind.COMPLEX: "complex", Kind.FLOAT: "a float", Kind.INT: "an integer"}


def ask_explain(subject: str) -> str:
    return f"{ASK_EXPLAIN}{_AS_A_STEP.get(subject, 'step, carry, ...')})."


def remedy(drift: Drift) -> str:
    if "placement" in drift.changes:
        attribute = "format" if str(drift.after).startswith("layout") else "sharding"
        return f"start it where the step leaves it, as in jax.device_put(start, result.{attribute})"
    before, after = drift.before, drift.after
    if drift.is_structural or isinstance(before, str) or isinstance(after, str):
        return _for_structure(drift)
    match refusal_of(drift):
        case Refusal.OPAQUE:
            return "keep one dtype throughout (for keys, see jax.random.key_data and wrap_key_data)"
        case Refusal.VARYING:
            return "reduce it (jax.lax.pmean), or start it varying with jax.lax.pcast"
        case Refusal.REDUCTION:
            return "return it as it came in, with jax.lax.psum, jax.lax.pcast or jax.reshard"
        case Refusal.LAYOUT:
            return "return it in the layout that it came in with"
    if not reshapes(before.shape, after.shape):
        return _for_shape(before, after)
    if is_flag_and_integer(drift):
        return (
            "if it is a flag, start it and return it as a boolean, since ~ on an integer is -1 or\n"
            "-2. If it is a count, start it and return it as an integer"
        )
    return _for_dtype(before, after)


def is_flag_and_integer(drift: Drift) -> bool:
    types = [each for each in (drift.before, drift.after) if isinstance(each, LeafType)]
    return mixes_flag_and_integer(types)


def _for_structure(drift: Drift) -> str:
    if "static" in drift.changes:
        return f"return the object that came in, or make it an array. If it holds data:\n{REGISTER}"
    slip = "return the same containers, keys, lengths and static fields that came in"
    if drift.before not in ("None", "absent"):
        return slip
    return (
        f"{slip}. A value that is\nonly logged belongs beside the carry. To carry it, start with "
        "it, as with jnp.inf for a minimum"
    )


def _for_shape(before: LeafType, after: LeafType) -> str:
    if broadcasts(after.shape, before.shape):
        return (
            "look for a stray reduction or index on that line. If it is meant, write\n"
            "jnp.broadcast_to there, or start the leaf at the smaller shape"
        )
    return (
        "look on that line for a forgotten reduction, such as .mean(), or a stray broadcast.\n"
        "If the new shape is meant, start the leaf at its final shape, and fill it with .at[].set"
    )


def _for_dtype(before: LeafType, after: LeafType) -> str:
    if before.weak_type and is_half(after.dtype):
        return (
            "start it as an array with an explicit dtype. A sum or an average needs\n"
            f"jnp.asarray(x, jnp.float32), as it would stall in jnp.{after.dtype}"
        )
    if before.weak_type and after.kind >= before.kind:
        return (
            f"start it as an array with an explicit dtype, as in jnp.asarray(x, jnp.{after.dtype})"
        )
    if after.kind > before.kind:
        return f"start it as {KINDS[after.kind]}, with the dtype {after.dtype}"
    if not holds(before.dtype, after.dtype):
        caution = " if it is no sum or average" * is_half(before.dtype)
        return f"start it as {after.dtype}, or cast it back on that line{caution}"
    if before.dtype == after.dtype and before.weak_type == after.weak_type:
        return "return it in its old type, or start it in the new one"
    return f"return it in its old type, as in jnp.asarray(x, jnp.{before.dtype})"
