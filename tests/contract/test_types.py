"""The public API's static types, as a user's `mypy --strict` sees them."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_user_program_and_examples_pass_strict_mypy_and_wrong_calls_do_not():
    examples = [ROOT / "examples" / f"{name}.py" for name in ("research", "fastapi_app", "aiohttp_app")]
    program = Path(__file__).with_name("typed_program.py")
    # Errors inside the package are the business of its own type check.
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "--cache-dir=.mypy_cache/contract"]
    checked = subprocess.run([*command, program, *examples], cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
