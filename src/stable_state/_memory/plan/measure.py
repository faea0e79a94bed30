"""Compiling a step on abstract arguments, and dividing its memory between them."""

import collections
import contextlib
import functools
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Sharding
from jaxtyping import PyTree

from ..._core.arguments import check_callable, check_choice
from ..._core.compat import is_optax_state
from ..._core.pytrees.paths import name_of
from ..._core.pytrees.types import type_of
from ..._core.user_steps.nnx_objects import leaving_objects_unharmed
from ..._optimizer.formats.fields import NESTING, Place
from ..._optimizer.formats.states import Wrapper
from .absent import QUICKLY, load_plugin, lowered_for
from .buffers import live_at_peak
from .cards import CARDS
from .flat_step import FlatStep
from .limits import as_the_compiler_sees, capacity_of, host_limit, pool_fraction
from .report import Memory, worth_listing

# An argument is pointed out if donating it would save this share of the peak.
_LARGE_SHARE = 0.05
_PASS_OBJECTS = (
    "Pass them as arguments, as in memory(jitted_step, model, optimizer, batch), or bind them with "
    "functools.partial. In Tunix, take the step from "
    "jit_train_and_eval_step(cache_nnx_graph=False), after clear_jit_cache()."
)


def memory(
    step: Callable[..., Any],
    /,
    *args: PyTree,
    on: Literal["A100", "H100", "H200"] | None = None,
    **kwargs: PyTree,
) -> Memory:
    """Compiles a step, and reports the memory that it will take on one device. Nothing is run.

    The plan leaves out whatever else the program keeps on the device. As in
    `jit`, an argument that the step does not use counts only with `keep_unused=True`. A CPU's plan
    says little about a GPU's. With `on`, a Python callback or cuDNN's attention counts as its
    operands and its results, without any workspace of its own.

    Args:
        step: Any function. If it is jitted, by JAX, Equinox or Flax, it keeps its donation, its
            shardings and its other options. What a `functools.partial` binds counts as arguments.
        *args: Its arguments. They may be `ShapeDtypeStruct`s, with shardings.
        on: `"A100"` (80 GB), `"H100"` or `"H200"` compiles for those GPUs, on a mesh of the same
            shape as the arguments', which may be an `AbstractMesh`. It needs the `h100` extra, and
            no GPU. By default it compiles for the devices that the arguments are on.
        **kwargs: The step's keyword arguments.

    Returns:
        A `Memory`, which prints as a table.

    Raises:
        ImportError: If `on` is given, and JAX's CUDA plugin, or cuDNN for a step that uses it, is
            not installed.
        ValueError: If `on` is anything else, if the step closes over a Ref or over a Flax NNX
            object that it changes, or if it has an operation that needs the real GPU.

    Examples:
        >>> import jax
        >>> step = jax.jit(lambda w: w / 2, donate_argnums=0)
        >>> ss.memory(step, jax.ShapeDtypeStruct((1000, 1000), jnp.float32)).peak
        4000000
    """
    check_callable("step", step)
    check_choice("on", on, *CARDS, None)
    if on is not None:
        load_plugin()
    while isinstance(step, functools.partial) and type(step).__call__ is functools.partial.__call__:
        step, args, kwargs = step.func, (*step.args, *args), step.keywords | kwargs
    with _explaining_failed_traces(), leaving_objects_unharmed((step, args, kwargs), _PASS_OBJECTS):
        flat = FlatStep.of(step, args, kwargs)
    with tempfile.TemporaryDirectory() as folder, _without_persistent_cache():
        options = flat.options.compiler_options | {
            "xla_dump_to": folder,
            "xla_dump_hlo_as_text": True,
        }
        if on is None:
            compiled = flat.jitted.lower(*flat.arrays).compile(options)
        else:
            compiled = lowered_for(as_the_compiler_sees(CARDS[on]), flat).compile(QUICKLY | options)
        buffers = live_at_peak(Path(folder))

    plan: Any = compiled.memory_analysis()
    shardings, _ = compiled.input_shardings
    sizes = [_bytes_on_a_device(x, s) for x, s in zip(flat.arrays, shardings, strict=True)]
    on_host = [type_of(x).memory_space != "device" for x in flat.arrays]
    replaceable = _replaceable(flat.arrays, flat.options.donated, flat.outputs)
    parts: collections.Counter[str] = collections.Counter()
    wasted: collections.Counter[str] = collections.Counter()
    for position, (argument, place) in enumerate(flat.places):
        if not on_host[position]:
            parts[".".join([argument, *_fields(place)])] += sizes[position]
            wasted[argument] += sizes[position] * (position in replaceable)

    new_outputs = plan.output_size_in_bytes - plan.alias_size_in_bytes
    peak = plan.argument_size_in_bytes + flat.constants + plan.temp_size_in_bytes + new_outputs
    host_outputs = plan.host_output_size_in_bytes - plan.host_alias_size_in_bytes
    capacity, card = _limits(shardings, on)
    return Memory(
        peak=peak,
        arguments=plan.argument_size_in_bytes,
        constants=flat.constants,
        temporary=plan.temp_size_in_bytes,
        host=plan.host_argument_size_in_bytes + plan.host_temp_size_in_bytes + host_outputs,
        parts=dict(+parts),
        largest=worth_listing(buffers, peak),
        not_donated=tuple(name for name, size in wasted.items() if size > _LARGE_SHARE * peak),
        capacity=capacity,
        card=card,
        host_capacity=None if card is None else host_limit(),
        fusing=tuple(str(decision) for decision in flat.decisions),
        compiled=compiled,
    )


@contextlib.contextmanager
def _without_persistent_cache() -> Iterator[None]:
    """XLA dumps nothing for a program that is loaded from JAX's cache on disk."""

    def switch(is_enabled: bool) -> None:
        jax.config.update("jax_enable_compilation_cache", is_enabled)
        compilation_cache.reset_cache()  # It reads that setting only once.

    was_enabled = jax.config.values["jax_enable_compilation_cache"]
    switch(False)
    try:
        yield
    finally:
        switch(was_enabled)


@contextlib.contextmanager
def _explaining_failed_traces() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if str(error).startswith(("cuDNN is not detected", "cuDNN not found")):
            raise ImportError(
                "this step uses cuDNN, which JAX has not found. In your clone of stable_state, "
                'install it with: pip install ".[h100]". Without a GPU, also pass on="H100".'
            ) from error
        if "`compiler_options` can only be passed" in str(error):
            raise ValueError(
                "with this version of JAX, memory can read compiler_options only from a jax.jit "
                "that is the step itself. Pass such a step, or set the options in XLA_FLAGS."
            ) from error
        raise


def _bytes_on_a_device(x: jax.ShapeDtypeStruct, sharding: Sharding | None) -> int:
    """An argument that the step does not use has no sharding, and the plan leaves it out."""
    if sharding is None:
        return 0
    return math.prod(sharding.shard_shape(x.shape)) * x.dtype.itemsize


def _fields(place: Place) -> list[str]:
    """Returns the names of the optimizer's fields that a leaf is in."""
    return [
        name_of(key)
        for container, key in zip(place.containers, place.keys, strict=True)
        if is_optax_state(container) or issubclass(container, Wrapper)
        if name_of(key) not in {"inner", *NESTING}
    ]


def _replaceable(
    arrays: Sequence[jax.ShapeDtypeStruct],
    donated: Sequence[int],
    outputs: Sequence[jax.ShapeDtypeStruct],
) -> set[int]:
    """Returns the positions of the arguments that are not donated, though an output would fit."""
    free = collections.Counter((x.shape, x.dtype) for x in outputs)
    free.subtract((arrays[i].shape, arrays[i].dtype) for i in donated)
    found = set()
    for position, x in enumerate(arrays):
        if position not in donated and free[x.shape, x.dtype] > 0:
            free[x.shape, x.dtype] -= 1
            found.add(position)
    return found


def _limits(shardings: Sequence[Sharding | None], on: str | None) -> tuple[int | None, int | None]:
    """Returns what JAX may allocate on the step's devices, and a GPU's whole memory."""
    if on is not None:
        return capacity_of(CARDS[on].device_memory_size), CARDS[on].device_memory_size
    devices = [device for each in shardings if each for device in each.addressable_devices]
    device = (devices or jax.local_devices())[0]
    limit = (device.memory_stats() or {}).get("bytes_limit")  # A CPU reports none.
    if not limit or device.platform != "gpu":
        return limit, None
    card = round(limit / (pool_fraction() or 1))
    return capacity_of(card), card
