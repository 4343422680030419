"""Every workload, with the ratio to the faster peer that queuety-async aims for on each store."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from . import job_workloads, workflow_workloads
from .trial import Outcome, Trial
from .workflow_workloads import chains

STORES = {"sqlite": "SQLite", "postgres": "PostgreSQL"}


@dataclass(frozen=True)
class Workload:
    kind: str
    title: str
    unit: str
    run: Callable[[Trial], Awaitable[Outcome]]
    targets: dict[str, float]

    @property
    def lower_is_better(self) -> bool:
        return self.unit == "median ms"


WORKLOADS = {
    "concurrent": Workload(
        "workflows",
        "Runs of 10 steps, 100 in flight",
        "steps/s",
        partial(chains, steps=10, in_flight=100),
        {"sqlite": 25, "postgres": 24},
    ),
    "serial": Workload(
        "workflows",
        "Runs of 10 steps, one at a time",
        "steps/s",
        partial(chains, steps=10, in_flight=1),
        {"sqlite": 4, "postgres": 3.5},
    ),
    "fan-out": Workload(
        "workflows",
        "One 1,000-item fan-out at a time",
        "items/s",
        partial(workflow_workloads.fan_out, items=1_000),
        {"sqlite": 16, "postgres": 16},
    ),
    "large-state": Workload(
        "workflows",
        "Runs of 20 steps carrying 200 kB, 10 in flight",
        "steps/s",
        partial(chains, steps=20, in_flight=10, text_bytes=200_000),
        {"sqlite": 14, "postgres": 8},
    ),
    "signal": Workload(
        "workflows",
        "Signal to result after one more step",
        "median ms",
        workflow_workloads.signal,
        {"sqlite": 4, "postgres": 4},
    ),
    "jobs": Workload(
        "jobs",
        "Enqueue to done, empty queue",
        "jobs/s",
        job_workloads.throughput,
        {"sqlite": 2, "postgres": 2},
    ),
    "backlog": Workload(
        "jobs", "Working off a backlog", "jobs/s", job_workloads.backlog, {"sqlite": 4, "postgres": 1.2}
    ),
    "job-delay": Workload(
        "jobs", "Enqueue to start in another process", "median ms", job_workloads.delay, {"sqlite": 3, "postgres": 1.1}
    ),
}
