"""The public API's static types, as a user's `mypy --strict` and pyright see them."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
FUNCTIONS = ROOT / "tests" / "functions" / "typed_functions.py"


def test_user_program_and_examples_pass_strict_mypy_and_wrong_calls_do_not():
    examples = [ROOT / "examples" / f"{name}.py" for name in ("research", "fastapi_app", "aiohttp_app")]
    program = Path(__file__).with_name("typed_program.py")
    command = [sys.executable, "-m", "mypy", "--strict"]
    checked = subprocess.run([*command, program, FUNCTIONS, *examples], cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_tasks_and_workflow_functions_pass_pyright_and_wrong_calls_do_not():
    command = [sys.executable, "-m", "pyright", "--pythonpath", sys.executable, FUNCTIONS]
    offline = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}  # Or it asks whether there is a newer version.
    checked = subprocess.run(command, cwd=ROOT, env=offline, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
