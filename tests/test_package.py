import ast

from pages import ROOT

import stable_state as ss

SOURCES = [ast.parse(path.read_text()) for path in ROOT.glob("src/stable_state/**/*.py")]


def dependencies(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_export_is_on_the_api_page():
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in ss.__all__ if f"::: stable_state.{name}" not in page] == []


def test_nothing_private_is_imported_from_a_dependency():
    names = [name for tree in SOURCES for name in dependencies(tree)]
    assert "jax" in names
    assert [name for name in names if "._" in name] == []
