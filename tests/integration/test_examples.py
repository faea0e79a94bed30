import re
import subprocess
import sys

import numpy as np
import pytest
from pages import NEED_FLAX, ROOT, run_page


def run(example, *arguments):
    """The example's output. One that checks its own result exits with an error if it is wrong."""
    command = [sys.executable, ROOT / "examples" / example, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.parametrize("page", NEED_FLAX)
def test_page(page):
    run_page(page)


def test_the_physics_informed_solver():
    output = run("pinn.py")
    assert "Adam step" in output
    assert "L-BFGS step" in output
    assert float(output.split()[-1]) < 1e-3


def test_training_on_digits(tmp_path):
    assert "stochastic bf16" in run("precision.py", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_few_steps_of_fine_tuning(tmp_path):
    only = "--only", "float32", "8bit", "8bit-fused"
    output = run("finetune.py", "--steps", "4", "--plot", tmp_path / "plot.png", *only)
    wide, narrow, fused = np.array(re.findall(r"loss (\S+) -> (\S+) .* peak +(\d+)", output), float)
    assert wide[1] < wide[0] == narrow[0]
    assert narrow[1] < narrow[0]
    assert narrow[2] < wide[2]
    assert fused[1] == pytest.approx(narrow[1], abs=0.02 * (narrow[0] - narrow[1]))
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_fsdp_training_resumes_on_another_mesh():
    output = run("fsdp.py", "--steps", "8")
    unbroken, resumed = map(float, re.findall(r"(\S+) (?:unbroken|resumed)", output))
    assert "mesh (2, 4)   step   8" in output
    assert resumed == pytest.approx(unbroken, rel=0.005)
    assert unbroken < 3
