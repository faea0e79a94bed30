"""The GPUs that `memory` can plan for.

The figures are those of XLA's own descriptions, in `xla/backends/gpu/target_config/specs/`. The
H200's memory is the 139.8 GiB that real cards report.
"""

from typing import NamedTuple


class Card(NamedTuple):
    """The fields after the first two have the names that `GpuDeviceInfoProto` gives them."""

    description: str
    compute_capability: int
    device_memory_size: int
    memory_bandwidth: int
    l2_cache_size: int
    core_count: int
    fpus_per_core: int
    clock_rate_ghz: float
    shared_memory_per_core: int

    @property
    def target_config(self) -> str:
        """The card in the text format of XLA's `GpuTargetConfigProto`."""
        device = _COMMON | dict(zip(self._fields[2:], self[2:], strict=True))
        device["shared_memory_per_block_optin"] = self.shared_memory_per_core - 1024
        fields = " ".join(f"{name}: {value}" for name, value in device.items())
        return (
            f'platform_name: "CUDA" device_description_str: "{self.description}" '
            "dnn_version_info { major: 9 minor: 10 } gpu_device_info { "
            f"cuda_compute_capability {{ major: {self.compute_capability} }} {fields} }}"
        )


CARDS = {
    "A100": Card(
        "NVIDIA A100-SXM4-80GB",
        8,
        85_100_068_864,
        2_039_040_000_000,
        40 << 20,
        108,
        64,
        1.41,
        164 << 10,
    ),
    "H100": Card(
        "NVIDIA H100 80GB HBM3",
        9,
        84_942_979_072,
        3_352_320_000_000,
        50 << 20,
        132,
        128,
        1.98,
        228 << 10,
    ),
}
CARDS["H200"] = CARDS["H100"]._replace(
    description="NVIDIA H200 141GB HBM3e",
    device_memory_size=150_109_880_320,
    memory_bandwidth=4_800_000_000_000,
)
_COMMON = {
    "shared_memory_per_block": 48 << 10,
    "registers_per_core_limit": 1 << 16,
    "registers_per_block_limit": 1 << 16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
