"""Compiling a step on abstract arguments, and dividing its memory between them."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Sharding
from jaxtyping import Array, PyTree

from .. import _compat
from .._arguments import check_callable, check_choice
from .._formats.fields import NESTING, Place, is_optax_state, with_places
from .._formats.states import Wrapper
from .._pytrees.paths import name_of
from .._pytrees.types import Leaf
from .._steps.calling import positional_names
from .h100 import CAPACITY, compile_for_h100s
from .report import Memory

# An argument is pointed out if donating it would save this share of the peak.
_LARGE_SHARE = 0.05


def memory(step: Callable[..., Any], *args: PyTree, on: Literal["H100"] | None = None) -> Memory:
    """Compiles a step, and reports the memory that it will take on one device. Nothing is run.

    Args:
        step: Any function. If it is jitted, by JAX, Equinox or Flax, it keeps its donation and its
            shardings.
        *args: Its arguments. They may be `ShapeDtypeStruct`s, with shardings.
        on: `"H100"` compiles for H100 GPUs with 80 GB, on a mesh of the same shape as the
            arguments', which may be an `AbstractMesh`. It needs the `h100` extra, and no GPU. By
            default it compiles for the devices that the arguments are on.

    Returns:
        A `Memory`, which prints as a table.

    Raises:
        ImportError: If `on="H100"`, and JAX's CUDA plugin is not installed.
        ValueError: If `on` is anything else.

    Examples:
        >>> import jax
        >>> step = jax.jit(lambda w: w / 2, donate_argnums=0)
        >>> ss.memory(step, jax.ShapeDtypeStruct((1000, 1000), jnp.float32)).peak
        4000000
    """
    check_callable("step", step)
    check_choice("on", on, "H100", None)
    places = {i: place for i, (place, x) in enumerate(with_places(args)) if _is_array(x)}
    leaves, treedef = jax.tree.flatten(args)
    arrays = [_abstract(leaves[position]) for position in places]

    def flat_step(*values: Array) -> list[Array]:
        traced = dict(zip(places, values, strict=True))
        arguments = treedef.unflatten([traced.get(i, leaf) for i, leaf in enumerate(leaves)])
        outputs = jax.tree.leaves(step(*arguments))
        # What a step writes into a Flax NNX object is an output too.
        known = {id(x) for x in (*values, *outputs)}
        outputs += [x for x in jax.tree.leaves(arguments) if id(x) not in known]
        return [x for x in outputs if isinstance(x, jax.Array)]

    options = _compat.options_of_jits(jax.jit(flat_step).trace(*arrays).jaxpr.jaxpr)
    pairs = zip(arrays, options.in_shardings, strict=True)
    arrays = [x if sharding is None else x.update(sharding=sharding) for x, sharding in pairs]
    jitted = jax.jit(flat_step, donate_argnums=options.donated, out_shardings=options.out_shardings)
    if on is None:
        compiled = jitted.lower(*arrays).compile()
    else:
        compiled = compile_for_h100s(jitted, arrays, options.donated)

    plan: Any = compiled.memory_analysis()
    new_outputs = plan.output_size_in_bytes - plan.alias_size_in_bytes
    peak = plan.argument_size_in_bytes + plan.temp_size_in_bytes + new_outputs
    shardings, _ = compiled.input_shardings
    sizes = [_bytes_on_a_device(x, s) for x, s in zip(arrays, shardings, strict=True)]
    names = positional_names(step, len(args))
    parts: collections.Counter[str] = collections.Counter()
    wasted: collections.Counter[str] = collections.Counter()
    replaceable = _replaceable(arrays, options.donated, jax.eval_shape(flat_step, *arrays))
    for position, (place, size) in enumerate(zip(places.values(), sizes, strict=True)):
        argument = names[place.keys[0].idx]
        parts[".".join([argument, *_fields(place)])] += size
        wasted[argument] += size * (position in replaceable)
    return Memory(
        peak=peak,
        arguments=plan.argument_size_in_bytes,
        temporary=plan.temp_size_in_bytes,
        parts=dict(+parts),
        not_donated=tuple(name for name, size in wasted.items() if size > _LARGE_SHARE * peak),
        capacity=CAPACITY if on else _capacity(shardings),
        compiled=compiled,
    )


def _is_array(leaf: Leaf) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def _abstract(x: Leaf) -> jax.ShapeDtypeStruct:
    if isinstance(x, jax.ShapeDtypeStruct):
        return x
    own = jax.typeof(x)
    sharding = x.sharding if getattr(x, "committed", False) else None
    return jax.ShapeDtypeStruct(own.shape, own.dtype, weak_type=own.weak_type, sharding=sharding)


def _bytes_on_a_device(x: jax.ShapeDtypeStruct, sharding: Sharding | None) -> int:
    """An argument that the step does not use has no sharding, and the plan leaves it out."""
    if sharding is None or sharding.memory_kind == "pinned_host":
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


def _capacity(shardings: Sequence[Sharding | None]) -> int | None:
    """Returns what JAX may allocate on the step's devices. A CPU reports no limit."""
    devices = [device for each in shardings if each for device in each.addressable_devices]
    statistics = (devices or jax.local_devices())[0].memory_stats()
    return (statistics or {}).get("bytes_limit")
