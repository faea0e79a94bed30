import doctest
import inspect
import re
import runpy
import subprocess
import sys

import jax.numpy as jnp
import optax
import pytest
from pages import NEED_CUDA_PLUGIN, NEED_FLAX, ROOT, run_page

import stable_state as ss

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
FUNCTIONS = {name: f for name in ss.__all__ if inspect.isfunction(f := getattr(ss, name))}
FUNCTIONS |= {f"testing.{name}": getattr(ss.testing, name) for name in ss.testing.__all__}


WITH_CODE = {page for page in PAGES if "```python" in (ROOT / page).read_text()}


@pytest.mark.parametrize("page", sorted(WITH_CODE - {*NEED_FLAX, *NEED_CUDA_PLUGIN}))
@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_page(page):
    run_page(page)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstring(name):
    names = {"ss": ss, "jnp": jnp, "optax": optax}
    test = doctest.DocTestParser().get_doctest(FUNCTIONS[name].__doc__, names, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted
    assert not failed


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_docstring_describes_every_argument(name):
    described = re.findall(r"^ {4}\**(\w+): ", inspect.getdoc(FUNCTIONS[name]), re.MULTILINE)
    assert set(inspect.signature(FUNCTIONS[name]).parameters) <= set(described)


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    def leads_somewhere(target):
        file, _, anchor = target.partition("#")
        path = (ROOT / page).parent / file if file else ROOT / page
        return path.exists() and (not anchor or anchor in anchors(path))

    targets = re.findall(r"\]\(([\w./#-]+)\)", (ROOT / page).read_text())
    assert [target for target in targets if not leads_somewhere(target)] == []


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.slow
def test_the_check_of_a_device(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    device = runpy.run_path(str(ROOT / "benchmarks/device.py"))
    settings = device["SETTINGS"]
    assert device["main"]()
    output = capsys.readouterr().out
    assert output.count(" right") == len(settings) - 1
    assert output.count("not reported") == len(settings)
    updates = output.partition("One AdamW update")[2]
    assert len(re.findall(r"\d ms +[\d.]+x", updates)) == len(device["update"].rivals()) >= 5

    for name in list(settings)[1:]:
        monkeypatch.delitem(settings, name)
    monkeypatch.setitem(settings, "unprotected", device["Setting"]({"weights": "nearest"}))
    assert not device["check_values"]()


@pytest.mark.slow
def test_quickstart():
    command = [sys.executable, ROOT / "examples/quickstart.py"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.count("stabilize(tx): reaches [ 1. -2.]") == 2
    assert "stabilize(tx): compiles once" in output
    moved = [float(x) for x in re.findall(r"moves the weights by (\S+)", output)]
    assert moved == pytest.approx([0, -0.1], abs=0.003)
    assert output.count("FAILS") == (3 if optax.__version__ == "0.2.4" else 2)
