import ast
import re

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


def mentioned(node):
    """The name of an attribute or a keyword, or a string that may be used as one."""
    return getattr(node, "attr", None) or getattr(node, "arg", None) or getattr(node, "value", None)


def defined(node):
    if isinstance(getattr(node, "ctx", None), ast.Store):
        return getattr(node, "attr", None) or getattr(node, "id", None)
    return node.name if isinstance(node, ast.FunctionDef | ast.ClassDef) else None


def test_every_private_name_of_a_dependency_is_listed_for_contributors():
    nodes = [node for tree in SOURCES for node in ast.walk(tree)]
    uses = [
        mentioned(x) for x in nodes if isinstance(x, ast.Attribute | ast.keyword | ast.Constant)
    ]
    private = {name for name in uses if isinstance(name, str) and re.fullmatch(r"_[a-z]\w*", name)}
    ours = {defined(node) for node in nodes} | {x.name for x in ROOT.glob("src/stable_state/*")}
    ours = ours - {"_params"} | {"_adapter"}  # JAX has the first too. We set the second by `vars`.
    of_named_tuples = {"_asdict", "_fields", "_make", "_replace"}
    section = (ROOT / "docs/contributing.md").read_text().split("### Private names")[1]
    listed = re.findall(r"[`.](_\w+)`", section.split("\n## ")[0])
    assert private - ours - of_named_tuples == set(listed)
