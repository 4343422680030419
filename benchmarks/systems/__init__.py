"""One module for each system measured. It offers `workflows`, `jobs` or both, as async context managers:

    workflows(database, **tuning) -> Workflows
    jobs(database, on_job, **tuning) -> Jobs      with on_job=None, a client that runs no job

`database` is the path of a SQLite file that does not exist yet, or the URL of an empty PostgreSQL database.
`tuning` is one of the system's entries in `tunings`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

OnJob = Callable[[int], None]

OURS = "queuety"
# Ours again, written as tasks and workflow functions instead of handlers and builders. It is no peer.
FUNCTIONS = "functions"
# Every worker may run this many jobs at once: queuety-async's default.
CONCURRENCY = 100
# Peers that poll for jobs do so this often (seconds), or their defaults would be all that is measured.
POLL = 0.01


class Workflows(Protocol):
    async def chain(self, steps: int, text: str) -> tuple[int, int]:
        """Run steps that each add 1 to a counter, beside `text`. Return the counter and the text's length."""

    async def fan_out(self, items: list[int]) -> int:
        """Add 1 to each item in a durable branch of its own, and return the sum."""

    async def park(self) -> Any:
        """Start a run that waits for a number."""

    async def signal(self, run: Any, number: int) -> int:
        """Send the number, and return it after one more step has added 1."""


class Jobs(Protocol):
    async def enqueue(self, number: int) -> None:
        """Durably enqueue a job that calls `on_job(number)` and returns the number plus 1."""

    async def enqueue_many(self, numbers: range) -> None:
        """The same, in the quickest way the system has for many."""

    async def idle(self) -> bool:
        """Whether the database holds no unfinished job."""


@dataclass(frozen=True)
class System:
    title: str
    packages: tuple[str, ...]
    kinds: tuple[str, ...]
    stores: tuple[str, ...]
    settings: str


SYSTEMS = {
    OURS: System("queuety-async", ("queuety-async",), ("workflows", "jobs"), ("sqlite", "postgres"), "Defaults."),
    FUNCTIONS: System("… as functions", ("queuety-async",), ("workflows", "jobs"), ("sqlite", "postgres"), "Defaults."),
    "dbos": System(
        "DBOS",
        ("dbos",),
        ("workflows", "jobs"),
        ("sqlite", "postgres"),
        "A job is a workflow with no step, and a fan-out uses coroutines. "
        "Two defaults are changed in its favour: its SQLite file is put in WAL mode, "
        "and it polls every 10 ms instead of every second.",
    ),
    "langgraph": System(
        "LangGraph",
        ("langgraph", "langgraph-checkpoint-sqlite", "langgraph-checkpoint-postgres"),
        ("workflows",),
        ("sqlite", "postgres"),
        'A StateGraph with `durability="sync"`.',
    ),
    "huey": System(
        "Huey",
        ("huey",),
        ("jobs",),
        ("sqlite",),
        "`fsync=True`, polling every 10 ms instead of backing off to 10 s. "
        "It deletes a job before running it, so a crash loses that job.",
    ),
    "pgqueuer": System(
        "PgQueuer",
        ("pgqueuer",),
        ("jobs",),
        ("postgres",),
        "asyncpg, logged tables. It stores a job's status but no result.",
    ),
}


def tunings(system: str, store: str, workload: str) -> list[dict[str, Any]]:
    """The settings worth trying for one row. Which is best depends on the disk and the cores, so each is measured.

    `threads=0` means coroutines, and no bound on threads.
    PostgreSQL allows 100 connections, of which a pool takes at most 80.
    """
    postgres = store == "postgres"
    alone = workload in ("serial", "signal", "job-delay")
    match system:
        case "dbos":
            pools = (20, 80) if postgres else (5, 20)
            if workload in ("serial", "signal"):
                return [{"threads": 6}, {"threads": 0}]
            if workload == "job-delay":
                return [{}]
            threaded = [{"threads": n} for n in (2, 6, 20)] + [{"threads": CONCURRENCY, "pool": n} for n in pools]
            # With coroutines, its calls to the database still run in threads, of which it then makes any number.
            return [*threaded, *({"threads": 0, "pool": n} for n in pools)]
        case "langgraph":
            threads = (0, 6) if alone else (0, 2, 6, CONCURRENCY)
            shared = [{"threads": n} for n in threads]
            # Its synchronous saver holds one lock even over a pool, so only the asynchronous one gains from a pool.
            return shared + [{"threads": 0, "pool": n} for n in ((4,) if alone else (6, 20, 80)) if postgres]
        case "huey":
            return [{"workers": n} for n in (1, 4, 16)]
        case "pgqueuer":
            batches = (10,) if alone else (10, 100, 1000)
            return [{"batch": n, "pool": pool} for n in batches for pool in (10, 80)[: 1 + (workload == "jobs")]]
    return [{}]


def is_postgres(database: str) -> bool:
    return database.startswith("postgresql://")
