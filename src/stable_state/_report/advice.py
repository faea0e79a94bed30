"""The words for each kind of drift: what is at stake, and what to do."""

from .._core.diff import Drift
from .._core.rules import Refusal, loses_precision, refusal_of
from .._core.types import Kind, LeafType

_SETTLE = "stable_state.settle(...)"
_LOST = {
    Kind.COMPLEX: "the imaginary part",
    Kind.FLOAT: "the fraction",
    Kind.INT: "all but true or false",
}
_KINDS = {Kind.COMPLEX: "complex", Kind.FLOAT: "a float", Kind.INT: "an integer"}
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
        case Refusal.STRUCTURE, _ if drift.before == "None":
            return f"start it as zeros of that type, or call {_SETTLE}"
        case Refusal.STRUCTURE, _:
            return "return the same containers, keys, lengths and static fields that came in"
        case Refusal.STATIC, _:
            return "return it unchanged, or make it an array from the start"
        case Refusal.OPAQUE, _:
            return "keep one dtype throughout (for keys, see jax.random.key_data and wrap_key_data)"
        case Refusal.HIGHER_KIND, LeafType(kind=kind) if drift.root in _OPTIMIZER_ROOTS:
            return f"make it {_KINDS[kind]} from the start, or keep its gradient of its own kind"
        case Refusal.HIGHER_KIND, LeafType(kind=kind):
            return f"start it as {_KINDS[kind]}, or call {_SETTLE}"
        case Refusal.VARYING, _:
            return f"reduce it (jax.lax.pmean), or start it per-device with {_SETTLE}"
    return "start it at its final shape, or write into a buffer of fixed size"


def _repair(drift: Drift) -> str:
    before, after = drift.before, drift.after
    coarse = (
        isinstance(before, LeafType)
        and isinstance(after, LeafType)
        and loses_precision(before, after)
    )
    if drift.root in _OPTIMIZER_ROOTS:
        if coarse:
            return "use stable_state.stabilize(tx, state_dtype=jnp.float32)"
        return 'use stable_state.stabilize(tx), with on_drift="cast"'
    if isinstance(before, LeafType) and before.weak_type:
        return (
            f"start it as an array with an explicit dtype, or call {_SETTLE};\n"
            "for optimizer state, use stable_state.stabilize(tx)"
        )
    if coarse:
        return (
            f"start it wide with {_SETTLE}, or cast it back with .astype;\n"
            "for optimizer state, use stable_state.stabilize(tx, state_dtype=jnp.float32)"
        )
    return "return it in its old type, or let stable_state.stabilize_step(step) cast it back"
