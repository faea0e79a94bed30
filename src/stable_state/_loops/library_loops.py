"""`stabilize_loops`, which repairs the loops and branches in code that the user cannot edit."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import equinox.internal

from .._core import compat
from .._core.arguments import check_choice
from .._core.messages.errors import DriftError
from .._core.messages.remedies import WRAP_OPTIMIZER, is_flag_and_integer
from .._core.messages.sites import Owner, files_of_error, is_in_bare_optimizer, owner
from .._core.pytrees.diff import Drift
from .._core.pytrees.rules import Refusal, mixes_real_and_complex, refusal_of
from .._core.repairs import Block, current_block, mark_as_refusal, repaired_if_refused
from .._core.tracing.trace import discard
from .branches import cond, select, switch
from .equinox_loops import repair_scan, repair_while_loop
from .loops import fori_loop, scan, while_loop
from .policy import LoopOnDrift, Policy
from .rebinding import Rebinding
from .wrappers import Function

_REPAIRS_BY_DEFAULT = (
    'Without on_drift="raise", stable_state.stabilize_loops() repairs a change of dtype like this.'
)
_OF_LAX: dict[Function, Function] = {
    compat.lax_scan: scan,
    compat.lax_while_loop: while_loop,
    compat.lax_fori_loop: fori_loop,
    compat.lax_cond: cond,
    compat.lax_switch: switch,
    compat.lax_select: select,
}
_OF_EQUINOX: dict[Function, Function] = {
    equinox.internal.while_loop: repair_while_loop,
    equinox.internal.scan: repair_scan,
}


def stabilize_loops(
    *, on_drift: LoopOnDrift = "widen"
) -> "contextlib._GeneratorContextManager[None]":
    """Repairs every loop and branch that is traced in this block, whoever calls it.

    It covers `lax`'s `scan`, `while_loop`, `fori_loop`, `cond`, `switch` and `select`, and the
    loops of `equinox.internal`. The outermost of these first runs as it is, so a program that
    already works stays the same, bit for bit. If it or anything in it refuses its types, it runs
    again with our functions throughout. A real array is never joined with a complex one, because
    code for real numbers may rely on that refusal. Other threads are not affected.

    It is a decorator too. Entering it takes milliseconds, so put it inside `jit`, where it runs
    once. It has these limits:

    - It does not reach the rule of a `custom_vjp` or `custom_jvp` that is traced after the block,
      the loops in JAX's own functions, such as `cg`, or a loop function that a library keeps
      anywhere but in a module's globals.
    - A repaired body is traced again. Flax Linen counts its random draws in Python, so it then
      gives other random numbers than it would from a wide initial carry.
    - If the body of an Equinox loop refuses a wider carry, as in optimistix, the carry is cast
      back, as by `stabilize_step`.

    Args:
        on_drift: What to do with a loop that is refused, as in `scan`. `"raise"` repairs nothing,
            and raises a `DriftError` that names the leaf and the line. Under `"cast"`, the outputs
            of branches are still joined.

    Returns:
        A context manager.

    Raises:
        ValueError: If `on_drift` is invalid.

    Examples:
        >>> import jax
        >>> with ss.stabilize_loops():
        ...     jax.lax.fori_loop(0, 3, lambda i, n: n + jnp.float32(0.5), jnp.int32(0))
        Array(1.5, dtype=float32)
    """
    check_choice("on_drift", on_drift, "cast", "raise", "warn", "widen")
    return _stabilizing(on_drift)


@contextlib.contextmanager
def _stabilizing(on_drift: LoopOnDrift) -> Iterator[None]:
    outer = current_block.get()
    block = outer if outer and outer.on_drift == on_drift else Block(on_drift)
    try:
        with _rebinding, current_block.set(block):
            yield
    except (TypeError, ValueError) as error:
        note_if_from_optax(error)
        raise


def note_if_from_optax(error: Exception) -> None:
    """An optimizer's own code, such as a line search, may fail on mixed dtypes in any way."""
    note = f"If optax refused these dtypes, {WRAP_OPTIMIZER}."
    is_new = note not in getattr(error, "__notes__", ())
    if is_new and is_in_bare_optimizer(error):
        error.add_note(note)


def _call(repair: Function, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of `original` in all modules, and so in all threads."""
    block = current_block.get()
    if block is None:
        return original(*args, **kwargs)

    def as_it_is() -> Any:
        try:
            return original(*args, **kwargs)
        except (TypeError, ValueError) as error:
            if _is_refusal(error):
                mark_as_refusal(error)
            raise

    def repaired() -> Any:
        policy = Policy.of(block.on_drift, None)._replace(keeps_real=True)
        if block.on_drift != "raise":
            return repair(*args, on_drift=policy, **kwargs)
        try:  # Ours would also refuse a change of weak type, and so blame a loop that works.
            return original(*args, **kwargs)
        except (TypeError, ValueError) as error:
            if not _is_refusal(error):
                raise
            discard(error)
        try:
            return repair(*args, on_drift=policy, **kwargs)
        except DriftError as error:
            if all(map(_is_repaired_by_default, error.drifts)):
                error.add_note(_REPAIRS_BY_DEFAULT)
            raise

    return repaired() if block.functions == "ours" else repaired_if_refused(as_it_is, repaired)


def _is_repaired_by_default(drift: Drift) -> bool:
    is_dtype = set(drift.changes) <= {"dtype", "weak_type"} and not is_flag_and_integer(drift)
    is_numeric = is_dtype and refusal_of(drift) is not Refusal.OPAQUE
    return is_numeric and not mixes_real_and_complex([drift.before, drift.after])


def _is_refusal(error: Exception) -> bool:
    """Whether the loop raised this itself, and did not just pass it on from the user's function."""
    is_own = all(owner(file) is Owner.MACHINERY for file in files_of_error(error))
    return (type(error) is TypeError and is_own) or compat.is_refusal_by_equinox(error)


def _handler_for(function: Function) -> Function | None:
    if function in _OF_LAX:
        return functools.partial(_call, _OF_LAX[function])
    # Diffrax keeps Equinox's loop inside a `jax.named_call`.
    wrapped = getattr(function, "__wrapped__", function)
    repair = _OF_EQUINOX.get(wrapped) if type(wrapped) is type(function) else None
    return repair and functools.partial(_call, functools.partial(repair, function))


_rebinding = Rebinding([*_OF_LAX, *_OF_EQUINOX, equinox.internal], _handler_for)
