import subprocess
import sys

from pages import ROOT, check_page


def run(example, *arguments):
    """Each example checks its own result, and exits with an error if it is wrong."""
    command = [sys.executable, ROOT / "examples" / example, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_integrations_page():
    check_page("docs/integrations.md")


def test_the_physics_informed_solver():
    output = run("pinn.py")
    assert "Adam step" in output
    assert "L-BFGS step" in output
    assert float(output.split()[-1]) < 1e-3


def test_training_on_digits(tmp_path):
    assert "stochastic bf16" in run("precision.py", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
