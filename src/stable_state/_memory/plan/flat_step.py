"""Any step as a jitted function from arrays to arrays, with the options of the step's own `jit`."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Primitive
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from ..._core.pytrees.partition import partition
from ..._core.pytrees.types import Leaf, is_ref
from ..._core.tracing.program import all_equations, bodies_of
from ..._core.user_steps.calling import positional_names
from ..._optimizer.formats.fields import Place, with_places
from ..fuse.decision import Decision, decisions_in
from .jit_options import JitOptions, options_of_jits, without_compiler_options
from .stand_ins import UNEXPORTABLE


@dataclasses.dataclass(frozen=True)
class FlatStep:
    """A step that has been traced.

    Attributes:
        arrays: The types of its inputs.
        places: For each input, the name of its argument and its place there.
        constants: The bytes of the arrays that it closes over.
        decisions: What each `fuse_backward` in it decided.
        unexportable: The primitives in it that call Python, or cannot be compiled without a GPU.
    """

    jitted: jax.stages.Wrapped
    options: JitOptions
    arrays: list[jax.ShapeDtypeStruct]
    places: list[tuple[str, Place]]
    outputs: list[jax.ShapeDtypeStruct]
    constants: int
    decisions: list[Decision]
    unexportable: set[Primitive]

    @classmethod
    def of(
        cls, step: Callable[..., Any], args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
    ) -> "FlatStep":
        names = [*positional_names(step, len(args)), *kwargs]
        given = [*args, *kwargs.values()]
        places = [place for place, leaf in with_places(given) if _is_input(leaf)]
        inputs, combine = partition(given, _is_input)
        refs = [position for position, leaf in enumerate(inputs) if is_ref(leaf)]
        arrays = [_abstract(leaf) for leaf in inputs]
        call, compiler_options = without_compiler_options(step, args, kwargs)

        def planned_step(*values: Array) -> list[Array]:
            arguments = combine(jax.new_ref(x) if i in refs else x for i, x in enumerate(values))
            keywords = dict(zip(kwargs, arguments[len(args) :], strict=True))
            outputs = jax.tree.leaves(call(*arguments[: len(args)], **keywords))
            # What a step writes into a Flax NNX object or a Ref is an output too.
            known = {id(x) for x in (*values, *outputs)}
            written = [x for x in jax.tree.leaves(arguments) if id(x) not in known]
            outputs += [x[...] if is_ref(x) else x for x in written]
            return [x for x in outputs if isinstance(x, jax.Array) and not is_ref(x)]

        traced = jax.jit(planned_step).trace(*arrays)
        closed: Any = traced.jaxpr
        options = options_of_jits(closed.jaxpr)
        options = options._replace(
            donated=tuple(sorted({*options.donated, *refs})),
            compiler_options=options.compiler_options | compiler_options,
        )
        pairs = zip(arrays, options.in_shardings, strict=True)
        jitted = jax.jit(
            planned_step,
            donate_argnums=options.donated,
            out_shardings=options.out_shardings,
            keep_unused=options.keep_unused,
        )
        eqns = list(all_equations(closed.eqns))
        return cls(
            jitted,
            options,
            [x if sharding is None else x.update(sharding=sharding) for x, sharding in pairs],
            [(names[place.keys[0].idx], place) for place in places],
            list(traced.out_info),
            _bytes_closed_over(closed),
            decisions_in(eqns),
            {eqn.primitive for eqn in eqns if eqn.primitive.name in UNEXPORTABLE},
        )


def _bytes_closed_over(closed: ClosedJaxpr) -> int:
    constants = {id(x): x for x in _constants(closed)}.values()
    for ref in (x for x in constants if is_ref(x)):
        raise ValueError(
            f"the step closes over a Ref of {ref.dtype}{list(ref.shape)}, and memory cannot plan "
            "for that. Pass the Ref as an argument."
        )
    # A scalar or a key becomes part of a kernel.
    return sum(x.size * x.dtype.itemsize for x in constants if np.ndim(x))


def _constants(closed: Any) -> Iterator[Leaf]:
    yield from getattr(closed, "consts", ())
    for eqn in closed.eqns:
        yield from (atom.val for atom in eqn.invars if hasattr(atom, "val"))
        for body in bodies_of(eqn):
            yield from _constants(body)


def _is_input(leaf: Leaf) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct) or is_ref(leaf)


def _abstract(x: Leaf) -> jax.ShapeDtypeStruct:
    if is_ref(x):
        mesh = getattr(x.sharding, "mesh", None)
        sharding = None if mesh is None or mesh.empty else x.sharding
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
    is_struct = isinstance(x, jax.ShapeDtypeStruct)
    sharding = x.sharding if getattr(x, "committed", is_struct) else None
    is_on_host = sharding is not None and sharding.memory_kind == "pinned_host"
    if is_struct and not is_on_host:
        return x
    # Only a new struct with a named sharding has the host's memory in its type.
    if sharding is not None and is_on_host and not isinstance(sharding, NamedSharding):
        mesh = Mesh(list(sharding.device_set), ("gpus",))
        sharding = NamedSharding(mesh, PartitionSpec(), memory_kind="pinned_host")
    own = jax.typeof(x)
    return jax.ShapeDtypeStruct(own.shape, own.dtype, weak_type=own.weak_type, sharding=sharding)
