"""Compiling for H100s that are not here. XLA's GPU compiler needs only their description."""

import importlib.metadata
import math
import os
from collections.abc import Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

CAPACITY = 80 * 10**9  # bytes

# The properties of an H100 SXM, in the text format of XLA's `GpuTargetConfigProto`.
_DEVICE = {
    "cuda_compute_capability": "{ major: 9 }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 << 20,
    "shared_memory_per_core": 228 << 10,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "registers_per_core_limit": 1 << 16,
    "registers_per_block_limit": 1 << 16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
_TARGET = (
    'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
    "dnn_version_info { major: 9 minor: 10 } gpu_device_info { "
    + " ".join(f"{name}: {value}" for name, value in _DEVICE.items())
    + " }"
)
_GPUS_PER_HOST = 8


def compile_for_h100s(
    step: jax.stages.Wrapped, arrays: Sequence[jax.ShapeDtypeStruct], donated: Sequence[int]
) -> jax.stages.Compiled:
    """Compiles a jitted function from arrays to a list of arrays.

    The step's shardings may name this machine's devices. An export replaces them by positions.
    """
    _load_plugin()
    # The export is never saved, so its custom calls need not be stable between versions.
    unchecked = [jax.export.DisabledSafetyCheck.custom_call("ALL")]
    exported = jax.export.export(step, platforms=["cuda"], disabled_checks=unchecked)(*arrays)
    mesh = _mesh_like(arrays, exported.nr_devices)
    replicated = NamedSharding(mesh, PartitionSpec())
    shardings = exported.in_shardings_jax(mesh)
    placed = [x.update(sharding=s or replicated) for x, s in zip(arrays, shardings, strict=True)]
    outputs = list(exported.out_shardings_jax(mesh))
    with jax.set_mesh(mesh):
        moved = jax.jit(exported.call, donate_argnums=donated, out_shardings=outputs)
        return moved.lower(*placed).compile()


def _load_plugin() -> None:
    jax.devices()  # JAX loads its plugins on first use.
    try:
        _h100s(1)
    except NotImplementedError:
        plugins = importlib.metadata.entry_points(group="jax_plugins")
        cuda = [plugin for plugin in plugins if "cuda" in plugin.name]
        if not cuda:
            raise ImportError(
                'memory(..., on="H100") needs XLA\'s GPU compiler, which runs on Linux without a '
                'GPU. In your clone of stable_state, install it with: pip install ".[h100]"'
            ) from None
        # The plugin declined to load, as it found no CUDA runtime. The compiler needs none.
        with mock.patch.dict(os.environ, JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1"):
            cuda[0].load().initialize()


def _mesh_like(arrays: Sequence[jax.ShapeDtypeStruct], count: int) -> Mesh:
    meshes = [x.sharding.mesh for x in arrays if isinstance(x.sharding, NamedSharding)]
    meshes += [jax.sharding.get_abstract_mesh(), AbstractMesh((count,), ("gpus",))]
    mesh = next(mesh for mesh in meshes if not mesh.empty and mesh.size == count)
    devices = np.array(_h100s(count)).reshape(mesh.axis_sizes)
    return Mesh(devices, mesh.axis_names, axis_types=mesh.axis_types)


def _h100s(count: int) -> list[Any]:
    shape = f"1x{math.ceil(count / _GPUS_PER_HOST)}x{min(count, _GPUS_PER_HOST)}"
    described = topologies.get_topology_desc("h100", "cuda", target_config=_TARGET, topology=shape)
    return described.devices[:count]
