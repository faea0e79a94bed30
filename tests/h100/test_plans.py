"""What XLA plans for H100s. Plans are deterministic, so they can be asserted."""

import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest
from pages import NEED_CUDA_PLUGIN, ROOT, run_page

h100 = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks/h100.py")))
MODEL = h100.Model()


@pytest.mark.parametrize(
    ("name", "least", "most"), [("float32", 28, 28.1), ("bf16", 14, 14.1), ("8bit", 10, 12.1)]
)
def test_bytes_moved_by_an_update(name, least, most):
    assert least <= h100.traffic(h100.SETTINGS[name]) <= most


@pytest.mark.parametrize(
    ("name", "gpus", "most"),
    [
        ("bf16", 1, 8.15),
        ("8bit", 1, 6.15),
        ("8bit", 8, 7.35),
        ("8bit-accumulating", 1, 8.2),
        ("fused", 1, 4.4),
        ("fused", 8, 5.5),
        ("fused-skipping", 1, 4.5),
        ("fused-accumulating", 1, 6.6),
        ("fused-sgd", 1, 2.3),
        ("fused-adafactor", 1, 2.6),
        ("fused-muon", 1, 4.9),
    ],
)
def test_peak_of_a_7b_step(name, gpus, most):
    peak = h100.training_step(h100.SETTINGS[name], MODEL, gpus).peak
    assert most - 0.7 < peak * gpus / MODEL.size <= most


def test_8bit_state_adds_no_collective_on_an_array_on_64_gpus():
    bf16, eight_bit = (
        h100.array_collectives(h100.training_step(h100.SETTINGS[name], MODEL, 64).compiled)
        for name in ("bf16", "8bit")
    )
    assert bf16["all-gather"] > 0
    assert eight_bit == bf16


def test_fusing_adds_no_collective_on_an_array_without_clipping():
    fused = h100.SETTINGS["fused-sgd"]
    plans = [h100.training_step(s, MODEL, 8) for s in (fused, fused._replace(is_fused=False))]
    got, want = (h100.array_collectives(plan.compiled) for plan in plans)
    assert want["all-gather"] > 0
    assert all(got[kind] <= want[kind] for kind in got), (got, want)


SCRIPT = """
import jax, jax.numpy as jnp, stable_state as ss
from jax.sharding import AxisType, NamedSharding, PartitionSpec

jax.config.update("jax_num_cpu_devices", 4)
mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Auto, AxisType.Explicit))
rows = NamedSharding(mesh, PartitionSpec("b"))
w = jax.ShapeDtypeStruct((200_000, 200_000), jnp.float32, sharding=rows)
with jax.set_mesh(mesh):
    print(ss.memory(jax.jit(lambda w: w / 2, out_shardings=rows), w, on="H100"))
print(ss.memory(jax.jit(lambda w: w / 2, donate_argnums=0), jnp.ones(1000), on="H100"))
"""


def test_a_step_for_this_machines_devices_in_a_program_that_sets_no_platform():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True)
    for part in (
        "80.00 GB",
        "160.00 GB",
        "not fit in 63.71",
        "w is not donated",
        "4.00 kB",
        "It fits",
    ):
        assert part in output


@pytest.mark.parametrize("page", NEED_CUDA_PLUGIN)
def test_page(page):
    run_page(page)


def test_the_benchmark_of_a_stock_model():
    command = [sys.executable, ROOT / "benchmarks/qwen.py", "--layers", "1", "--only", "fused"]
    output = subprocess.check_output([*command, "--table"], text=True)
    assert "optimizer.mu" in output and "It fits" in output and "fuse_backward" in output
    assert "new outputs" not in output and "not donated" not in output
