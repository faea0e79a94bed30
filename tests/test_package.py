import ast
import graphlib
import re

from pages import ROOT

SOURCES = {p.stem: ast.parse(p.read_text()) for p in ROOT.glob("src/stable_state/*.py")}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = "." * node.level + (f"{node.module}." if node.module else "")
            yield from (prefix + alias.name for alias in node.names)


def test_imports_follow_the_documented_layers():
    table = (ROOT / "docs/contributing.md").read_text().split("## Checks")[0]
    rows = [re.findall(r"`(\w+)`", row) for row in re.findall(r"^\|.*?\|(.*?)\|", table, re.M)]
    layer = {module: depth for depth, row in enumerate(rows) for module in row}
    assert set(layer) == set(SOURCES) - {"__init__"}
    uses = {m: {n.split(".")[1] for n in imports(SOURCES[m]) if n[0] == "."} for m in layer}
    assert [(m, used) for m in uses for used in uses[m] if layer[used] > layer[m]] == []
    graphlib.TopologicalSorter(uses).prepare()  # raises on a cycle


def test_nothing_private_is_imported_from_a_dependency():
    names = [name for tree in SOURCES.values() for name in imports(tree) if name[0] != "."]
    assert [name for name in names if "._" in name] == []
