"""Functions for child processes. A child imports this file, so it is kept light."""

import ctypes
import os
import re
import subprocess
import sys
import time
from datetime import date
from pathlib import Path

from queuety_async import Context, NonRetryable, handler, task

KEPT = []
time.sleep(float(os.environ.get("SECONDS_TO_IMPORT", 0)))


class Refused(Exception):
    def __init__(self, *, code):
        super().__init__(f"refused with {code}")
        self.code = code


@task(process=True)
def pid() -> int:
    return os.getpid()


@task(process=True)
def later(day: date, *, days: int = 1) -> date:
    return date.fromordinal(day.toordinal() + days)


@handler(name="crunching.square", process=True)
def square(state, item):
    return item * item * state["factor"]


@task(process=True, max_attempts=1)
def spin(note: str) -> None:
    """It starts a process of its own, and then never lets go of the GIL."""
    helper = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(100)"])
    Path(note).write_text(f"{os.getpid()} {helper.pid}")
    re.match(r"(a+)+$", "a" * 40 + "b")


@task(process=True, backoff=0)
def segfault_once(note: str) -> str:
    if not Path(note).exists():
        import resource

        Path(note).touch()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    return "survived"


@task(process=True, max_attempts=1)
def leak(megabytes: int = 0, files: int = 0) -> int:
    KEPT.append((b"x" * (megabytes << 20), [os.open(os.devnull, os.O_RDONLY) for _ in range(files)]))
    return os.getpid()


@task(process=True, retry_on=OSError)
def misbehave(how: str):
    if how == "raise":
        raise Refused(code=7)
    if how == "final":
        raise NonRetryable("no")
    if how == "exit":
        sys.exit(3)
    return Context.current() if how == "context" else lambda: None
