"""The only module that knows how JAX versions differ."""

import contextlib
import importlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
from jax.extend.core import JaxprEqn
from jax.interpreters.partial_eval import DynamicJaxprTracer
from jaxtyping import Array


def _newest(*names: str) -> Any:
    """The first of these dotted names that the installed JAX has."""
    for name in names:
        module, _, attribute = name.rpartition(".")
        with contextlib.suppress(ImportError, AttributeError):
            return getattr(importlib.import_module(module), attribute)
    return None


enable_x64 = _newest("jax.enable_x64", "jax.experimental.enable_x64")
reshard = _newest("jax.sharding.reshard", "jax.experimental.shard.reshard")
_pcast = _newest("jax.lax.pcast")
_Inline = _newest("jax.Inline")
_ManualAxisType = _newest("jax.sharding.ManualAxisType")
_stop_listening = _newest("jax.monitoring.unregister_event_duration_listener")


def varying_axes(aval: Any) -> frozenset[Any]:
    """The `shard_map` axes over which a value of this type differs between devices."""
    return aval.manual_axis_type.varying if _ManualAxisType else aval.vma


def varying_argument(axes: frozenset[Any]) -> dict[str, Any]:
    """The keyword that gives a `ShapeDtypeStruct` these varying axes."""
    if not axes:
        return {}
    return {"manual_axis_type": _ManualAxisType(varying=axes)} if _ManualAxisType else {"vma": axes}


def typeof(value: Any) -> Any:
    """`jax.typeof`, which in older JAX drops the varying axes of a `ShapeDtypeStruct`."""
    aval = jax.typeof(value)
    if not _ManualAxisType and getattr(value, "vma", None):
        return aval.update(vma=frozenset(value.vma))
    return aval


def jit_is_disabled() -> bool:
    return jax.config.jax_disable_jit  # pyright: ignore[reportAttributeAccessIssue]


def make_varying(x: Array, axes: frozenset[Any]) -> Array:
    names = tuple(sorted(axes, key=str))
    return _pcast(x, names, to="varying") if _pcast else _newest("jax.lax.pvary")(x, names)


def any_staged(leaves: Iterable[object]) -> bool:
    """Whether operations on these leaves are being recorded in a jaxpr rather than run."""
    return DynamicJaxprTracer in map(type, leaves)


def inlined_jit(function: Callable[..., Any]) -> Any:
    """A `jit` whose equations are spliced into the enclosing jaxpr."""
    return jax.jit(function, inline=_Inline.JAX_EARLY if _Inline else True)


def scan_operand_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are the carry."""
    if "num_carry" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


@contextlib.contextmanager
def watch_compilations() -> Iterator[list[float]]:
    """Yields a list that gains the duration of each backend compilation."""
    durations: list[float] = []
    watching = True

    def listener(event: str, duration_secs: float, **_: str | int) -> None:
        if watching and event.endswith("backend_compile_duration"):
            durations.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield durations
    finally:
        watching = False  # older JAX cannot remove one listener
        if _stop_listening:
            _stop_listening(listener)
