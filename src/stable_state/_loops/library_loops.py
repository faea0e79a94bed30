"""`stabilize_loops`, which repairs the loops and branches in code that the user cannot edit."""

import contextlib
import contextvars
import dataclasses
import functools
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import equinox.internal

from .._core import compat
from .._core.arguments import check_choice
from .._core.messages.errors import DriftError, is_in_library_loop
from .._core.messages.remedies import is_flag_and_integer
from .._core.messages.sites import Owner, is_in_optax, owner
from .._core.pytrees.diff import Drift
from .._core.pytrees.rules import Refusal, refusal_of
from .._core.tracing.trace import discard
from .body import LoopOnDrift
from .branches import cond, switch
from .equinox_loops import repair_scan, repair_while_loop
from .loops import fori_loop, scan, while_loop
from .rebinding import Function, namespaces_holding, rebind

# It takes the function that refused, `on_drift`, and that function's arguments.
Repair = Callable[..., Any]

WRAP_OPTIMIZER = "wrap the optimizer in stable_state.stabilize(tx)"
_REPAIRS_BY_DEFAULT = (
    'Without on_drift="raise", stable_state.stabilize_loops() repairs a change of dtype like this.'
)


@dataclasses.dataclass
class _Block:
    on_drift: LoopOnDrift
    has_repaired_optax: bool = False


_block = contextvars.ContextVar[_Block | None]("stabilize_loops", default=None)
# A context variable is no part of `jit`'s cache key, so a repaired trace would be reused outside.
_in_cache_key = compat.cache_key_setting("stabilize_loops")


def stabilize_loops(
    *, on_drift: LoopOnDrift = "widen"
) -> "contextlib._GeneratorContextManager[None]":
    """Repairs every loop and branch that is traced in this block, whoever calls it.

    It covers `lax`'s `scan`, `while_loop`, `fori_loop`, `cond` and `switch`, and the loops of
    `equinox.internal`. Each is called first, and ours takes over only if it refuses the types. So a
    program that already works stays the same, bit for bit. Other threads are not affected.

    It is a decorator too. Entering it takes milliseconds, so put it inside `jit`, where it runs
    once. It has these limits:

    - It does not reach the rule of a `custom_vjp` or `custom_jvp` that is traced after the block,
      or a loop function that a library keeps anywhere but in a module's globals.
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
    block = _Block(on_drift)
    token = _block.set(block)
    try:
        with _rebinding, _in_cache_key(on_drift):
            yield
    except (TypeError, ValueError) as error:
        note_if_from_optax(error, block.has_repaired_optax)
        raise
    finally:
        _block.reset(token)


def note_if_from_optax(error: Exception, has_repaired_optax: bool = False) -> None:
    """An optimizer's own code, such as a line search, may fail on mixed dtypes in any way."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    if has_repaired_optax or (not isinstance(error, DriftError) and any(map(is_in_optax, files))):
        error.add_note(f"If optax refused these dtypes, {WRAP_OPTIMIZER}.")


def _repairing(
    original: Function, repair: Repair, is_refusal: Callable[[Exception], bool]
) -> Function:
    """Returns a function that calls `original`, and in a block calls `repair` if that refuses."""

    @functools.wraps(original)
    def repairing(*args: Any, **kwargs: Any) -> Any:
        block = _block.get()
        if block is None:
            return original(*args, **kwargs)
        try:
            return original(*args, **kwargs)
        except (TypeError, ValueError) as error:
            if not is_refusal(error):
                raise
            discard(error)
        caller, _ = traceback.extract_stack(limit=2)
        block.has_repaired_optax |= is_in_optax(caller.filename)
        token = is_in_library_loop.set(True)
        try:
            return repair(original, block.on_drift, *args, **kwargs)
        except DriftError as error:
            if block.on_drift == "raise" and all(map(_is_repaired_by_default, error.drifts)):
                error.add_note(_REPAIRS_BY_DEFAULT)
            raise
        finally:
            is_in_library_loop.reset(token)

    return repairing


def _is_repaired_by_default(drift: Drift) -> bool:
    is_dtype = set(drift.changes) <= {"dtype", "weak_type"} and not is_flag_and_integer(drift)
    return is_dtype and refusal_of(drift) is not Refusal.OPAQUE


def _is_refusal_by_lax(error: Exception) -> bool:
    """Whether `lax` raised this itself, and did not just pass it on from the user's function."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    return type(error) is TypeError and all(owner(file) is Owner.MACHINERY for file in files)


def _calling(ours: Function) -> Repair:
    def repair(_: Function, on_drift: LoopOnDrift, /, *args: Any, **kwargs: Any) -> Any:
        is_branch = ours in (cond, switch)
        return ours(
            *args, on_drift="widen" if is_branch and on_drift == "cast" else on_drift, **kwargs
        )

    return repair


_OF_LAX = {
    original: _repairing(original, _calling(ours), _is_refusal_by_lax)
    for original, ours in [
        (compat.lax_scan, scan),
        (compat.lax_while_loop, while_loop),
        (compat.lax_fori_loop, fori_loop),
        (compat.lax_cond, cond),
        (compat.lax_switch, switch),
    ]
}
_EQUINOX_REPAIRS = {
    equinox.internal.while_loop: repair_while_loop,
    equinox.internal.scan: repair_scan,
}


class _Rebinding:
    """Puts the repairing functions in place for as long as any thread is in a block."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks = 0
        self._replacements: dict[Function, Function] = dict(_OF_LAX)

    def __enter__(self) -> None:
        with self._lock:
            if not self._blocks:
                for namespace in namespaces_holding(
                    [*_OF_LAX, *_EQUINOX_REPAIRS, equinox.internal]
                ):
                    rebind(namespace, self._replacement_for)
            self._blocks += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._blocks -= 1
            if not self._blocks:  # A module that was imported meanwhile may hold one too.
                originals = {new: old for old, new in self._replacements.items()}
                for namespace in namespaces_holding(originals):
                    rebind(namespace, originals.get)

    def _replacement_for(self, function: Function) -> Function | None:
        # Diffrax keeps Equinox's loop inside a `jax.named_call`.
        wrapped = getattr(function, "__wrapped__", function)
        repair = _EQUINOX_REPAIRS.get(wrapped) if type(wrapped) is type(function) else None
        is_new = function not in self._replacements and function not in self._replacements.values()
        if repair and is_new:
            self._replacements[function] = _repairing(
                function, repair, compat.is_refusal_by_equinox
            )
        return self._replacements.get(function)


_rebinding = _Rebinding()
