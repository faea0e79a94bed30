"""What XLA plans for H100s. Plans are deterministic, so they can be asserted."""

import runpy
from types import SimpleNamespace

import pytest
from pages import ROOT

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
        ("8bit-accumulating", 8, 9.7),
    ],
)
def test_peak_of_a_7b_step(name, gpus, most):
    peak = h100.peak_bytes(h100.training_step(h100.SETTINGS[name], MODEL, gpus))
    assert 6 < peak * gpus / MODEL.size <= most


def test_8bit_state_adds_no_collective_on_an_array_on_64_gpus():
    bf16, eight_bit = (
        h100.array_collectives(h100.training_step(h100.SETTINGS[name], MODEL, 64))
        for name in ("bf16", "8bit")
    )
    assert bf16["all-gather"] > 0
    assert eight_bit == bf16
