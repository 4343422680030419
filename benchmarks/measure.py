"""One measurement in a process of its own, so that no system inherits another's threads, heap or caches."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

from .durability import SqliteWatch
from .systems import is_postgres
from .trial import Outcome, Trial
from .workloads import WORKLOADS

# For starting, warming up, finishing what is in flight and stopping.
SPARE_SECONDS = 60


class MeasurementFailed(Exception):
    pass


def measure(trial: Trial) -> Outcome:
    limit = trial.seconds + SPARE_SECONDS + (trial.load_seconds if trial.workload == "backlog" else 0)
    with subprocess.Popen(
        [sys.executable, "-m", "benchmarks.measure", json.dumps(asdict(trial))],
        cwd=Path(__file__).parent.parent,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            raise MeasurementFailed(f"did not end within {limit:g} s") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        raise MeasurementFailed(f"exited with {process.returncode}; its error is on standard error")
    return Outcome(**json.loads(output.splitlines()[-1]))


def run_here(trial: Trial) -> Outcome:
    watch = None if is_postgres(trial.database) else SqliteWatch()
    outcome = asyncio.run(WORKLOADS[trial.workload].run(trial))
    return replace(outcome, durability=watch.verify()) if watch else outcome


if __name__ == "__main__":
    print(json.dumps(asdict(run_here(Trial(**json.loads(sys.argv[1]))))))
