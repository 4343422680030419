"""One module for each system measured. It offers `workflows`, `jobs` or both, as async context managers:

    workflows(database) -> Workflows
    jobs(database, on_job) -> Jobs      with on_job=None, a client that runs no job

`database` is the path of a SQLite file that does not exist yet, or the URL of an empty PostgreSQL database.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

OnJob = Callable[[int], None]

OURS = "queuety"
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
    "dbos": System(
        "DBOS",
        ("dbos",),
        ("workflows", "jobs"),
        ("sqlite", "postgres"),
        "Plain functions in threads (coroutines for the fan-out), and a job is a workflow with no step. "
        "Two defaults are changed in its favour: its SQLite file is put in WAL mode, "
        "and it polls every 10 ms instead of every second.",
    ),
    "langgraph": System(
        "LangGraph",
        ("langgraph", "langgraph-checkpoint-sqlite", "langgraph-checkpoint-postgres"),
        ("workflows",),
        ("sqlite", "postgres"),
        'A StateGraph with `durability="sync"`: `invoke` in threads on SQLite, `ainvoke` on PostgreSQL.',
    ),
    "huey": System(
        "Huey",
        ("huey",),
        ("jobs",),
        ("sqlite",),
        "`fsync=True`, one worker thread, polling every 10 ms instead of backing off to 10 s. "
        "It deletes a job before running it, so a crash loses that job.",
    ),
    "pgqueuer": System(
        "PgQueuer",
        ("pgqueuer",),
        ("jobs",),
        ("postgres",),
        "asyncpg, logged tables, batches of 100 (default 10). It stores a job's status but no result.",
    ),
}


def is_postgres(database: str) -> bool:
    return database.startswith("postgresql://")
