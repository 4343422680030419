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


def has_sql(path):
    nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    return any(SQL.search(str(node.value)) for node in nodes if isinstance(node, ast.Constant))


def test_only_the_store_has_sql():
    files = [path.relative_to(ROOT) for path in ROOT.rglob("*.py") if has_sql(path)]
    assert files
    assert [path for path in files if path.parts[0] != "store"] == []
