import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.DOTALL | re.MULTILINE)
BLOCKS = [
    pytest.param(textwrap.dedent(code), id=f"{page.relative_to(ROOT)}:{number}")
    for page in PAGES
    for number, (_, code) in enumerate(BLOCK.findall(page.read_text()), 1)
]


def test_the_manual_has_code_to_run():
    assert len(BLOCKS) > 20


@pytest.mark.parametrize("code", BLOCKS)
def test_code_block_runs_as_a_program(code, tmp_path):
    (tmp_path / "example.py").write_text(code)
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
