"""Runs the code in a Markdown page, and checks the output that it shows."""

import contextlib
import doctest
import io
import linecache
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
NEED_FLAX = ["docs/integrations.md", "docs/recipes.md", "docs/scale.md"]  # See `integration/`.
NEED_CUDA_PLUGIN = ["docs/memory.md"]  # See `h100/`.
LOOSELY = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
BLOCK = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)


def run_page(page):
    """Returns the names that the page defines."""
    blocks, namespace = BLOCK.findall((ROOT / page).read_text()), {}
    assert blocks
    for code, want in blocks:
        linecache.cache["train.py"] = len(code), None, code.splitlines(keepends=True), "train.py"
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile(code, "train.py", "exec"), namespace)
        got = output.getvalue()
        assert doctest.OutputChecker().check_output(want, got, LOOSELY), got
    return namespace
