"""Rules for the source that import-linter cannot state."""

import ast
import re
from pathlib import Path

import queuety_async

ROOT = Path(queuety_async.__file__).parent
SQL = re.compile(
    r"\b(SELECT|INSERT INTO|DELETE FROM|UPDATE \w+ SET|(CREATE|ALTER|DROP) (TABLE|INDEX)|PRAGMA|WHERE|ORDER BY)\b"
    r"|\b(?i:from|into|join|update) queuety_(?!async)"
)


def nodes(path):
    return ast.walk(ast.parse(path.read_text(encoding="utf-8")))


def has_sql(path):
    return any(SQL.search(str(node.value)) for node in nodes(path) if isinstance(node, ast.Constant))


def test_only_the_store_has_sql():
    files = [path.relative_to(ROOT) for path in ROOT.rglob("*.py") if has_sql(path)]
    assert files
    assert [path for path in files if path.parts[0] != "store"] == []


def test_outer_layers_touch_no_private_attribute_but_their_own():
    paths = [*ROOT.glob("cli/**/*.py"), *ROOT.glob("dashboard/**/*.py"), *ROOT.glob("integrations/*.py")]
    touched = {
        ast.unparse(node)
        for path in paths
        for node in nodes(path)
        if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr) and ast.unparse(node.value) != "self"
    }
    assert touched == {"os._exit"}
