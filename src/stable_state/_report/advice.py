"""The words for each kind of drift: what is at stake, and what to do."""

from .._core.diff import Drift
from .._core.rules import Refusal, holds, is_coarse, refusal_of
from .._core.types import Kind, LeafType, is_half

_SETTLE = "stable_state.settle(...)"
_LOST = {
    Kind.COMPLEX: "the imaginary part",
    Kind.FLOAT: "the fraction",
    Kind.INT: "all but true or false",
}
_KINDS = {Kind.COMPLEX: "complex", Kind.FLOAT: "a float", Kind.INT: "an integer"}
_WIDEN = f'a loop\'s on_drift="widen" or {_SETTLE}'
_SETTLE_STATE = "state = stable_state.settle(lambda s: tx.update(grads, s, params)[1], state)"
WATCH = (
    "this expects step(carry, *args) -> carry. For a function of any other shape, "
    "use stable_state.watch"
)
REGISTER = (
    "Register its class as a pytree (jax.tree_util.register_dataclass, a NamedTuple or an "
    "equinox.Module)"
)
_OPTIMIZER_ROOTS = ("state", "updates", "params", "grads")


def refusal_reason(drift: Drift) -> str:
    """Why a drift is refused; empty if it can be repaired."""
    match refusal_of(drift), drift.after:
        case Refusal.STRUCTURE, _:
            return "the structure changed"
        case Refusal.STATIC, _:
            return "a non-array leaf changed"
        case Refusal.OPAQUE, _:
            return "keys and float0 cannot be cast"
        case Refusal.HIGHER_KIND, LeafType(kind=kind):
            return f"casting back would drop {_LOST[kind]}"
        case Refusal.SHAPE, _:
            return "no reshape or broadcast restores the shape"
        case Refusal.VARYING, _:
            return "it now differs between devices"
        case Refusal.REDUCTION, _:
            return "a cast cannot tell which values are still to be summed"
        case Refusal.LAYOUT, _:
            return "its explicit layout changed"
    return ""


def remedy(drift: Drift) -> str:
    if "placement" in drift.changes:
        return (
            "start it where it ends up (stable_state.stabilize does, for counters), or pin it\n"
            "with jit's out_shardings or jax.lax.with_sharding_constraint"
        )
    match refusal_of(drift), drift.after:
        case None, _:
            return _repair(drift)
        case ((Refusal.STRUCTURE | Refusal.HIGHER_KIND), _) if _optimizer_outgrew(drift):
            return f"if the optimizer means to, widen its state once, after init:\n{_SETTLE_STATE}"
        case Refusal.STRUCTURE, _ if drift.before in ("None", "absent"):
            return f"start it as zeros of that type, or call {_SETTLE}"
        case Refusal.STRUCTURE, _:
            return "return the same containers, keys, lengths and static fields that came in"
        case Refusal.STATIC, _:
            return f"return it unchanged, or make it an array. If it holds data:\n{REGISTER}"
        case Refusal.OPAQUE, _:
            return "keep one dtype throughout (for keys, see jax.random.key_data and wrap_key_data)"
        case Refusal.HIGHER_KIND, LeafType(kind=kind) if drift.root in _OPTIMIZER_ROOTS:
            return f"make it {_KINDS[kind]} from the start, or keep its gradient of its own kind"
        case Refusal.HIGHER_KIND, LeafType(kind=kind):
            return f"start it as {_KINDS[kind]}, with {_WIDEN}"
        case Refusal.VARYING, _:
            return f"reduce it (jax.lax.pmean), or start it varying with {_SETTLE}"
        case Refusal.REDUCTION, _:
            return "return it as it came in, with jax.lax.psum, jax.lax.pcast or jax.reshard"
        case Refusal.LAYOUT, _:
            return "return it in the layout that it came in with"
    return "start it at its final shape, or write into a buffer of fixed size"


def _optimizer_outgrew(drift: Drift) -> bool:
    """Whether state gained a slot, or a kind that no complex gradient explains."""
    if drift.root != "state":
        return False
    if isinstance(drift.after, LeafType) and isinstance(drift.before, LeafType):
        return drift.after.kind != Kind.COMPLEX
    return drift.before in ("None", "absent")


def _repair(drift: Drift) -> str:
    before, after = drift.before, drift.after
    if not (isinstance(before, LeafType) and isinstance(after, LeafType)):
        return ""
    if drift.root in _OPTIMIZER_ROOTS:
        if is_coarse(before, after):
            return "use stable_state.stabilize(tx, state_dtype=jnp.float32)"
        return 'use stable_state.stabilize(tx), with on_drift="cast"'
    if before.weak_type:
        return (
            f"start it as an array with an explicit dtype, or call {_SETTLE};\n"
            "for optimizer state, use stable_state.stabilize(tx)"
        )
    if not holds(before.dtype, after.dtype):
        options = ", state_dtype=jnp.float32" if is_half(before.dtype) else ""
        return (
            f"start it wide with {_WIDEN}, or cast it back;\n"
            f"for optimizer state, use stable_state.stabilize(tx{options})"
        )
    return "return it in its old type, or let stable_state.stabilize_step(step) cast it back"
