"""Differences between JAX versions, and the names that JAX uses internally.

JAX does not promise the names of its primitives, their parameters or its functions. Those
that differ between releases, or that several modules need, are gathered here.
"""

import contextlib
import importlib
import inspect
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np
from jax.core import AbstractValue, ShapedArray
from jax.experimental.layout import with_layout_constraint
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.interpreters.partial_eval import DynamicJaxprTracer
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jaxtyping import Array

T = TypeVar("T")
Axes = frozenset[Hashable]
PyTreeDef: TypeAlias = jax.tree_util.PyTreeDef  # pyright: ignore[reportInvalidTypeForm]


def _newest(*names: str) -> Any:
    """Returns the first of these dotted names that the installed JAX has, or `None`."""
    for name in names:
        module, _, attribute = name.rpartition(".")
        with contextlib.suppress(ImportError, AttributeError):
            return getattr(importlib.import_module(module), attribute)
    return None


enable_x64 = _newest("jax.enable_x64", "jax.experimental.enable_x64")
# Older JAX cannot compile the literals of a 64-bit block once the block has ended.
LOWERS_LOCAL_X64 = hasattr(jax, "enable_x64")
reshard = _newest("jax.sharding.reshard", "jax.experimental.shard.reshard")
single_device_sharding = _newest(
    "jax.sharding.make_single_device_sharding", "jax.sharding.SingleDeviceSharding"
)
set_mesh = _newest("jax.set_mesh", "jax.sharding.use_mesh")
_pcast = _newest("jax.lax.pcast")
_Inline = _newest("jax.Inline")
_Layout = _newest("jax.experimental.layout.DeviceLocalLayout", "jax.experimental.layout.Layout")
_ManualAxisType = _newest("jax.sharding.ManualAxisType")
_Space: Any = getattr(getattr(jax, "memory", None), "Space", None)
current_trace = _newest("jax.extend.core.get_opaque_trace_state", "jax.core.get_opaque_trace_state")
jit_p = _newest("jax.extend.core.primitives.jit_p", "jax.extend.core.primitives.pjit_p")
_make_user_context = _newest("jax.make_user_context")

# A program may put our functions in the place of these, so we keep `lax`'s own.
lax_scan = jax.lax.scan
lax_while_loop = jax.lax.while_loop
lax_fori_loop = jax.lax.fori_loop
lax_cond = jax.lax.cond
lax_switch = jax.lax.switch
lax_select = jax.lax.select

# Types


class AxisMarks(NamedTuple):
    """The mesh axes over which a value is varying, reduced or unreduced."""

    varying: Axes = frozenset()
    reduced: Axes = frozenset()
    unreduced: Axes = frozenset()
    unreduced_kind: Hashable = None


def varying_axes(aval: Any) -> Axes:
    return aval.manual_axis_type.varying if _ManualAxisType else aval.vma


def axis_marks(aval: ShapedArray) -> AxisMarks:
    """Returns the marks of explicit axes and of `shard_map`'s manual axes together."""
    holders = aval.sharding.spec, getattr(aval, "manual_axis_type", None)
    reduced, unreduced = (
        frozenset(axis for holder in holders for axis in getattr(holder, name, None) or ())
        for name in ("reduced", "unreduced")
    )
    kinds = (getattr(holder, "unreduced_kind", None) for holder in holders)
    return AxisMarks(varying_axes(aval), reduced, unreduced, next((k for k in kinds if k), None))


def partitions(spec: PartitionSpec) -> tuple[Hashable, ...]:
    return tuple(getattr(spec, "partitions", spec))


def reduction_keywords(marks: AxisMarks, among: Iterable[Hashable]) -> dict[str, Any]:
    """Returns the keywords that mark a `PartitionSpec` as reduced or unreduced on these axes."""
    keywords = {name: getattr(marks, name).intersection(among) for name in ("reduced", "unreduced")}
    if keywords["unreduced"]:
        keywords["unreduced_kind"] = marks.unreduced_kind
    return {name: value for name, value in keywords.items() if value}


def manual_keywords(marks: AxisMarks, manual: Iterable[Hashable]) -> dict[str, Any]:
    """Returns the keywords that give a `ShapeDtypeStruct` these marks in `shard_map`."""
    reductions = reduction_keywords(marks, manual)
    if not marks.varying and not reductions:
        return {}
    if not _ManualAxisType:
        return {"vma": marks.varying}
    return {"manual_axis_type": _ManualAxisType(varying=marks.varying, **reductions)}


def typeof(value: object) -> AbstractValue:
    """Like `jax.typeof`, but it keeps the varying axes of a `ShapeDtypeStruct` in older JAX too."""
    aval = jax.typeof(value)
    varying = None if _ManualAxisType else getattr(value, "vma", None)
    return aval.update(vma=frozenset(varying)) if varying else aval


def make_varying(x: Array, axes: Axes) -> Array:
    names = tuple(sorted(axes, key=str))
    return _pcast(x, names, to="varying") if _pcast else _newest("jax.lax.pvary")(x, names)


def memory_space(aval: object) -> str:
    """Returns `"device"` or `"host"`. Older JAX does not keep this in the type."""
    space = getattr(aval, "memory_space", None)
    return "device" if space is None or space is _Space.Device else space.name.lower()


def to_memory_space(x: Array, space: str) -> Array:
    # Without `src`, the gradient would not be moved back.
    return jax.device_put(x, _Space[space.capitalize()], src=jax.typeof(x).memory_space)


def explicit_layout(aval: ShapedArray) -> Hashable:
    """Returns the layout in the type, or `None` if the compiler is free to choose it."""
    layout = getattr(aval, "layout", None)
    return layout if hasattr(layout, "major_to_minor") else None


def in_default_layout(x: Array) -> Array:
    return with_layout_constraint(x, _Layout(tuple(range(x.ndim))))


def axis_order(x: Any) -> tuple[int, ...] | None:
    """Returns the order of the array's axes in memory, or `None` if that is not known."""
    if not isinstance(x.dtype, np.dtype):
        return None
    held = x.format
    layout = getattr(held, "layout", None) or getattr(held, "device_local_layout", None)
    return getattr(layout, "major_to_minor", None)


# Tracing and compiling


def jit_is_disabled() -> bool:
    return jax.config.jax_disable_jit  # pyright: ignore[reportAttributeAccessIssue]


def x64_is_enabled() -> bool:
    return jax.config.jax_enable_x64  # pyright: ignore[reportAttributeAccessIssue]


def any_staged(leaves: Iterable[object]) -> bool:
    """Whether operations on these leaves are being recorded in a jaxpr rather than run."""
    return any(type(leaf) is DynamicJaxprTracer for leaf in leaves)


def inlined_jit(function: Callable[..., object]) -> jax.stages.Wrapped:
    """Returns a `jit` whose equations are inserted into the enclosing jaxpr."""
    return jax.jit(function, inline=_Inline.JAX_EARLY if _Inline else True)


def cache_key_setting(name: str) -> Callable[[str], contextlib.AbstractContextManager[object]]:
    """Returns a context manager whose argument becomes part of the key of JAX's trace caches."""
    if _make_user_context:
        return _make_user_context("")
    # Older JAX has no user context, but XLA metadata is also part of its cache keys.
    return lambda value: set_xla_metadata(**{name: value})


def compiles_other_programs(function_name: str) -> bool:
    """Whether a compile under this frame of JAX is a side effect of calling a jitted function.

    That happens during tracing, in a host callback, while inputs are moved to their devices, and
    when `debug_nans` runs the function again one operation at a time.
    """
    others = "_wrapped_callback", "shard_args", "maybe_recursive_nan_check", "_nan_check_posthook"
    return begins_a_trace(function_name) or function_name in others


def recompiles_with_profiles() -> bool:
    """Whether JAX will compile each program a second time, guided by a profile of its runs."""
    return jax.config.jax_enable_pgle  # pyright: ignore[reportAttributeAccessIssue]


# Jaxprs

_MACHINERY = tuple(
    f"{path}{os.sep}" for path in (Path(jax.__file__).parent, Path(__file__).parents[1])
)
# These primitives return the value of their operand, in another type or shape.
COPIES = {"convert_element_type", "broadcast_in_dim", "reshape", "pvary", "reshard", "copy"}
# These return each of their operands as it is.
PASSING_ON = {"optimization_barrier", "name", "device_put"}
_LAX_PRIMITIVES = {x for x in vars(jax.lax).values() if isinstance(x, Primitive)}
# These give zero if all their values are zero.
KEEP_ZERO = COPIES | {"add", "sub", "neg", "select_n", "transpose", "device_put", "pcast"}
JITS = {"jit", "pjit"}
CALLS = JITS | {"closed_call", "custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr"}
CHECKPOINTS = {"checkpoint", "remat2", "remat"}
COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
# A user asks for a dtype through one of these functions.
CASTS = {"astype", "_astype", "asarray", "array", "convert_element_type"}
# Only these operands determine the result's type. The others are predicates or indices.
VALUE_OPERANDS = {
    "select_n": slice(1, None),
    "select_if_vmap": slice(1, None),
    "gather": slice(1),
    "dynamic_slice": slice(1),
    "dynamic_update_slice": slice(2),
    **{f"scatter{op}": slice(0, 3, 2) for op in ("", "-add", "-sub", "-mul", "-min", "-max")},
}


class Loop(NamedTuple):
    """The body of a loop equation, and how its operands are divided.

    The first `skipped` operands do not reach the body. The constants and then the carry follow
    them.
    """

    body: Jaxpr
    skipped: int
    constants: int
    carried: int

    def split(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Returns the constants, the carry and the scanned arrays among a `scan`'s operands."""
        end = self.constants + self.carried
        return (
            list(operands[: self.constants]),
            list(operands[self.constants : end]),
            list(operands[end:]),
        )


def branches_of(eqn: JaxprEqn) -> list[Jaxpr]:
    branches = eqn.params["branches"] if eqn.primitive.name == "cond" else ()
    return [_opened(branch) for branch in branches]


def loop_of(eqn: JaxprEqn) -> Loop | None:
    params = eqn.params
    if eqn.primitive.name == "while":
        counts = params["cond_nconsts"], params["body_nconsts"], len(eqn.outvars)
        return Loop(_opened(params["body_jaxpr"]), *counts)
    if eqn.primitive.name != "scan":
        return None
    if "num_carry" in params:
        return Loop(_opened(params["jaxpr"]), 0, params["num_consts"], params["num_carry"])
    constants, carry, _ = params["ft_in"].unpack()
    return Loop(_opened(params["jaxpr"]), 0, len(constants), len(carry))


def callee_of(eqn: JaxprEqn) -> Jaxpr | None:
    """Returns the body of a plain call: `jit`, `checkpoint`, `shard_map` or a custom derivative."""
    return _opened(closed_callee_of(eqn))


def closed_callee_of(eqn: JaxprEqn) -> Any:
    """Like `callee_of`, but a body that has constants keeps them."""
    if eqn.primitive.name.startswith(("scatter", "reduce", "pallas")):
        return None  # Their jaxpr works on single elements or blocks, not on the operands.
    params = checkpoint_params(eqn) or eqn.params
    for name in ("jaxpr", "call_jaxpr", "fun_jaxpr", "call"):
        body = _opened(params.get(name))
        if hasattr(body, "invars") and (
            (len(body.invars), len(body.outvars)) == (len(eqn.invars), len(eqn.outvars))
        ):
            return params[name]
    return None


def checkpoint_params(eqn: JaxprEqn) -> dict[str, Any] | None:
    """Returns the parameters of a `checkpoint`. Under `jax_remat3` they are held by an object."""
    held: Any = eqn.params.get("_prim")
    if type(held).__name__ == "RematTraced":
        return held.params
    return eqn.params if eqn.primitive.name in CHECKPOINTS else None


def is_known(eqn: JaxprEqn) -> bool:
    """Whether this is one of `lax`'s operations, so that its name says what it computes."""
    return eqn.primitive in _LAX_PRIMITIVES or eqn.primitive.name in CALLS | COPIES | PASSING_ON


def source_file_of(jaxpr: Any) -> str:
    """Returns the file of the function that was traced, or an empty string."""
    return _opened(jaxpr).debug_info.func_filename or ""


def _opened(jaxpr: Any) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def is_under_transpose(eqn: JaxprEqn) -> bool:
    """Whether this is in a backward pass, or in a forward pass that a checkpoint repeats there."""
    return "transpose(" in _spelled(eqn.source_info.name_stack)


def is_backward(eqn: JaxprEqn) -> bool:
    """Whether this is in the backward pass itself."""
    names = _spelled(eqn.source_info.name_stack)
    # JAX 0.6 names the backward pass of a nested checkpoint as if it were a recomputation.
    is_transposed = "rematted_computation" not in names or eqn.params.get("differentiated", False)
    return "transpose(" in names and is_transposed


def _spelled(name_stack: Any) -> str:
    """JAX 0.6 leaves out a transformation that has no scope inside it, so this adds one."""
    return str(name_stack.extend("scope"))


def has_side_effects(eqn: JaxprEqn) -> bool:
    """JAX also counts the use of a named axis as an effect."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def is_ref(aval: object) -> bool:
    return hasattr(aval, "inner_aval")


def placement_in_type(aval: Any) -> Hashable:
    spec = partitions(aval.sharding.spec) if isinstance(aval, ShapedArray) else ()
    return spec if any(spec) else (), memory_space(aval)


def shardings_of_call(eqn: JaxprEqn) -> tuple[list[Any], list[Any]] | None:
    """Returns the shardings that a call gives its operands and its results, beyond their types.

    It returns `None` if the call does more than a sharding constraint could.
    """
    params = eqn.params
    if eqn.primitive.name not in JITS:
        return [], []
    given: list[Any] = [
        s for s in params["in_shardings"] + params["out_shardings"] if isinstance(s, Sharding)
    ]
    is_plain = all(isinstance(s, NamedSharding) and s.memory_kind != "pinned_host" for s in given)
    if not is_plain or any(params["in_layouts"] + params["out_layouts"]):
        return None

    def constraints(shardings: Sequence[Any]) -> list[Any]:
        return [s if isinstance(s, NamedSharding) and s.mesh.auto_axes else None for s in shardings]

    if any(s.mesh.auto_axes and s.mesh.explicit_axes for s in given):
        return None
    return constraints(params["in_shardings"]), constraints(params["out_shardings"])


def called_from(eqn: JaxprEqn, call: JaxprEqn) -> JaxprEqn:
    """Gives an equation of a call's body the names that it has under that call.

    It gets the call's source line too, if its own is only JAX's, or that of an earlier caller.
    """
    own = eqn.source_info
    name_stack = call.source_info.name_stack + own.name_stack
    frames = own.traceback.frames if own.traceback else ()
    inside = itertools.takewhile(lambda frame: not begins_a_trace(frame.function_name), frames)
    has_line = any(not frame.file_name.startswith(_MACHINERY) for frame in inside)
    traceback = own.traceback if has_line else call.source_info.traceback
    return eqn.replace(source_info=own.replace(name_stack=name_stack, traceback=traceback))


def without_names(eqn: JaxprEqn) -> JaxprEqn:
    empty = source_info_util.NameStack()
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=empty))


@contextlib.contextmanager
def as_equation(eqn: JaxprEqn) -> Iterator[None]:
    """Gives the operations in this block the names, the mesh and the other context of `eqn`."""
    name_stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
    traceback = eqn.source_info.traceback
    with source_info_util.user_context(traceback, name_stack=name_stack), eqn.ctx.manager:
        yield


def bind(eqn: JaxprEqn, operands: Sequence[Any], **changes: Any) -> list[Any]:
    """Applies an equation's primitive to these operands, with some of its parameters changed."""
    params: Any = eqn.primitive.get_bind_params(eqn.params | changes)
    functions, params = params if isinstance(params, tuple) else ((), params)
    results = eqn.primitive.bind(*functions, *operands, **params)
    return list(results) if eqn.primitive.multiple_results else [results]


# Stack frames


def begins_a_trace(function_name: str) -> bool:
    return "trace_to_" in function_name


def forget_copied_locals() -> None:
    """Empties the copies of JAX's local variables that `equinox.error_if` leaves on the stack.

    It reads each frame's `f_locals`, which before Python 3.13 makes a copy that lasts as long as
    the frame. `jax.checking_leaks` would find the tracers in it.
    """
    if jax.config.jax_check_tracer_leaks:  # pyright: ignore[reportAttributeAccessIssue]
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(frame.f_locals) is dict:
                frame.f_locals.clear()


def refusing_control_flow(names: list[str]) -> str | None:
    """Names the `lax` function that raised over a type mismatch, given JAX's frames."""
    if {"_check_carry_type", "_check_branch_outputs", "_check_tree_and_avals"}.isdisjoint(names):
        return "select" if "select" in names[:2] else None
    public = {"scan", "while_loop", "fori_loop", "cond", "switch"}
    return next((name for name in names if name in public), None)


# Other libraries


def is_refusal_by_equinox(error: Exception) -> bool:
    """Whether one of Equinox's loops raised this because the types of its carry changed."""
    return type(error) is ValueError and str(error).startswith("`body_fun` must have the same")


def is_optax_state(container: type) -> bool:
    named = container.__name__.endswith("State") or container.__name__ == "ApplyEvery"
    return named and container.__module__.startswith("optax.")


def flax_nnx() -> ModuleType | None:
    """Returns `flax.nnx` if the user has imported it. Otherwise none of its objects can exist."""
    return sys.modules.get("flax.nnx")
