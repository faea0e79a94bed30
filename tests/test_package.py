import ast

from pages import ROOT

SOURCES = [ast.parse(path.read_text()) for path in ROOT.glob("src/stable_state/**/*.py")]


def dependencies(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_nothing_private_is_imported_from_a_dependency():
    names = [name for tree in SOURCES for name in dependencies(tree)]
    assert "jax" in names
    assert [name for name in names if "._" in name] == []
