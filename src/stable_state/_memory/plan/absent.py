"""Compiling for GPUs that are not here. XLA's GPU compiler needs only their description."""

import importlib.metadata
import math
import os
from collections.abc import Sequence
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from ..._core.compat import set_mesh
from .cards import CARDS, Card
from .flat_step import FlatStep
from .stand_ins import export_with_stand_ins

_GPUS_PER_HOST = 8
# The plan is made before the machine code, which nothing will run.
QUICKLY: dict[str, Any] = {"xla_backend_optimization_level": 0}


def lowered_for(card: Card, step: FlatStep) -> jax.stages.Lowered:
    """The step's shardings may name this machine's devices. An export makes them positions."""
    arrays, options = step.arrays, step.options
    if step.unexportable:  # JAX lowers these only if the mesh has devices.
        arrays = [_on_described_devices(card, x) for x in arrays]
    try:
        exported = export_with_stand_ins(step.jitted, step.unexportable)(*arrays)
    except NotImplementedError as error:
        raise ValueError(
            f"memory cannot plan this step for a GPU that is not here: {error}. Take that "
            "operation out of the step, or call memory without `on`, on a machine that has the GPU."
        ) from error
    mesh = _mesh_like(arrays, _described(card, exported.nr_devices))
    replicated = NamedSharding(mesh, PartitionSpec())
    given = [x.sharding for x in arrays], options.out_shardings
    if mesh.size == 1 and any(s and not isinstance(s, NamedSharding) for s in chain(*given)):
        # An export cannot put a single device's sharding on a mesh. Only its memory matters.
        host = replicated.with_memory_kind("pinned_host")
        shardings, out_shardings = (
            [host if s and s.memory_kind == "pinned_host" else None for s in each] for each in given
        )
    else:
        shardings, out_shardings = exported.in_shardings_jax(mesh), exported.out_shardings_jax(mesh)
    placed = [x.update(sharding=s or replicated) for x, s in zip(arrays, shardings, strict=True)]

    def planned_step(*values: jax.Array) -> list[jax.Array]:
        # A call of the export would count as a use of every argument.
        used = set(exported.module_kept_var_idx)
        return exported.call(*[x if i in used else jnp.zeros_like(x) for i, x in enumerate(values)])

    with set_mesh(mesh):
        return jax.jit(
            planned_step,
            donate_argnums=options.donated,
            out_shardings=list(out_shardings),
            keep_unused=options.keep_unused,
        ).lower(*placed)


def load_plugin() -> None:
    jax.devices()  # JAX loads its plugins on first use.
    try:
        _described(CARDS["H100"], 1)
    except NotImplementedError:
        plugins = importlib.metadata.entry_points(group="jax_plugins")
        cuda = [plugin for plugin in plugins if "cuda" in plugin.name]
        if not cuda:
            raise ImportError(
                "memory(..., on=...) needs XLA's GPU compiler, which runs on Linux without a "
                'GPU. In your clone of stable_state, install it with: pip install ".[h100]"'
            ) from None
        # The plugin declined to load, as it found no CUDA runtime. The compiler needs none.
        os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
        try:
            cuda[0].load().initialize()
        finally:  # Had the user set it, the plugin would have loaded.
            del os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"]


def _on_described_devices(card: Card, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    sharding = x.sharding
    if not isinstance(sharding, NamedSharding) or not isinstance(sharding.mesh, AbstractMesh):
        return x
    mesh = _mesh_like([x], _described(card, sharding.mesh.size))
    return x.update(sharding=sharding.update(mesh=mesh))


def _mesh_like(arrays: Sequence[jax.ShapeDtypeStruct], gpus: list[Any]) -> Mesh:
    count = len(gpus)
    meshes = [x.sharding.mesh for x in arrays if isinstance(x.sharding, NamedSharding)]
    meshes += [jax.sharding.get_abstract_mesh(), AbstractMesh((count,), ("gpus",))]
    mesh = next(mesh for mesh in meshes if not mesh.empty and mesh.size == count)
    devices = np.array(gpus).reshape(mesh.axis_sizes)
    return Mesh(devices, mesh.axis_names, axis_types=mesh.axis_types)


def _described(card: Card, count: int) -> list[Any]:
    shape = f"1x{math.ceil(count / _GPUS_PER_HOST)}x{min(count, _GPUS_PER_HOST)}"
    described = topologies.get_topology_desc(
        "gpu", "cuda", target_config=card.target_config, topology=shape
    )
    return described.devices[:count]
