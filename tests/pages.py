"""Runs the code in a Markdown page, and checks the output that it shows."""

import contextlib
import doctest
import io
import linecache
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
# See `integration/`.
NEED_FLAX = ["docs/integrations.md", "docs/recipes.md", "docs/scale.md", "docs/tutorial.md"]
NEED_CUDA_PLUGIN = ["docs/memory.md"]  # See `h100/`.
TRAINERS = ["Tunix", "Keras"]  # These sections run in `trainers/`.
LOOSELY = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
BLOCK = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)


def run_page(page, section=None, **imported):
    """Returns the names that the page defines, or one section of it."""
    sections = (ROOT / page).read_text().split("\n## ")
    title = lambda text: text.partition("\n")[0]
    chosen = [s for s in sections if (title(s) == section if section else title(s) not in TRAINERS)]
    blocks, namespace = BLOCK.findall("\n".join(chosen)), imported
    assert blocks
    for code, want in blocks:
        linecache.cache["train.py"] = len(code), None, code.splitlines(keepends=True), "train.py"
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile(code, "train.py", "exec"), namespace)
        got = output.getvalue()
        assert doctest.OutputChecker().check_output(want, got, LOOSELY), got
    return namespace
