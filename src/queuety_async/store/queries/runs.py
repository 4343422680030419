"""Listing and counting runs, following their family ties, and reading their artifacts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from queuety_async.core.commands.restarts import FORK_KEY
from queuety_async.core.lifecycle import deliveries
from queuety_async.core.model.codec import RunRow
from queuety_async.definition.enums import WorkflowStatus
from queuety_async.store.encryption import rows as decrypted
from queuety_async.store.interface import Fetch, Row
from queuety_async.store.queries.loader import MOVED_RUNS, RUN_COLUMNS, Loader

# A range and an order, where an equality would do, keep PostgreSQL on the index whatever its statistics say.
_COUNTS = "SELECT " + ", ".join(
    f"""(SELECT count(*) FROM (SELECT 1 FROM queuety_runs WHERE status BETWEEN '{status}' AND '{status}'
        ORDER BY status LIMIT $1) few)"""
    for status in WorkflowStatus
)
_NAMES = """
    WITH RECURSIVE found(name) AS (
        SELECT min(name) FROM queuety_runs
        UNION ALL
        SELECT (SELECT min(name) FROM queuety_runs WHERE name > found.name) FROM found WHERE found.name IS NOT NULL
    )
    SELECT name FROM found WHERE name IS NOT NULL LIMIT $1"""
_WAITING = (
    "SELECT count(*) FROM queuety_runs "
    "WHERE status IN ('waiting_for_signal', 'waiting_for_workflows', 'waiting_for_timer', 'waiting_for_budget')"
)
# The last column spares the children of a live run without loading them, or contending for their parent.
_ENDED = f"""
    SELECT {RUN_COLUMNS}, EXISTS (SELECT 1 FROM queuety_runs p WHERE p.id = r.parent AND p.ended_at IS NULL)
    FROM queuety_runs r WHERE r.ended_at <= $1 AND (r.ended_at, r.id) > ($2, $3)
    ORDER BY r.ended_at, r.id LIMIT 250"""
_CHILDREN = f"""
    SELECT {RUN_COLUMNS} FROM queuety_runs r WHERE r.parent = $1 AND r.id > $2 ORDER BY r.parent, r.id LIMIT $3"""
_CHILDREN_OF_ANY = f"""
    SELECT {RUN_COLUMNS} FROM queuety_runs r WHERE r.parent IN_INTS($1) ORDER BY r.parent, r.id LIMIT $2"""
_HEADS_OF_CHILDREN = _CHILDREN_OF_ANY.replace(RUN_COLUMNS, "r.id, r.parent, r.head")
_PARENTS = "SELECT id, parent FROM queuety_runs WHERE id IN_INTS($1)"
_PARENTS_BETWEEN = "SELECT id, parent FROM queuety_runs WHERE id >= $1 AND id <= $2 ORDER BY id LIMIT 250"
_KEYED = """
    SELECT k.run FROM PAIRS($1) p CROSS JOIN queuety_workflow_dispatch_keys k
    WHERE k.dispatch_key > '{0}' || p.id || ':' AND k.dispatch_key < '{0}' || p.id || ';'"""
_MESSAGES, _FORKS = map(_KEYED.format, (deliveries.KEY, FORK_KEY))
_ARTIFACT = "key, kind, format, length(content), metadata, created_at"


async def count_by_status(fetch: Fetch, cap: int) -> dict[WorkflowStatus, int]:
    (counts,) = await fetch(_COUNTS, cap)
    return dict(zip(WorkflowStatus, counts, strict=True))


async def count_waiting(fetch: Fetch) -> int:
    return int((await fetch(_WAITING))[0][0])


async def names(fetch: Fetch, limit: int) -> list[str]:
    return [row[0] for row in await fetch(_NAMES, limit)]


async def moved(fetch: Fetch, versions: Mapping[int, int]) -> list[int]:
    """Those of the runs that are gone, or no longer at these versions."""
    return [row[0] for row in await fetch(MOVED_RUNS, versions)]


async def ended(fetch: Fetch, cutoff: float, after: tuple[float | None, int]) -> list[tuple[RunRow, bool]]:
    """A page of the runs that ended by `cutoff`, in order of `(ended_at, id)`, each with whether its parent is live."""
    return [(RunRow(*row), bool(live)) for *row, live in await fetch(_ENDED, cutoff, *after)]


async def children(fetch: Fetch, parent: int, after: int, limit: int) -> list[RunRow]:
    return [RunRow(*row) for row in await fetch(_CHILDREN, parent, after, limit)]


async def children_of_any(fetch: Fetch, ids: list[int], limit: int) -> list[RunRow]:
    return [RunRow(*row) for row in await fetch(_CHILDREN_OF_ANY, ids, limit)]


async def messages_about(fetch: Fetch, ids: Sequence[int]) -> list[int]:
    """The webhook deliveries that tell of these runs."""
    return [row[0] for row in await fetch(_MESSAGES, dict.fromkeys(ids, 0))]


async def forks(fetch: Fetch, run_id: int) -> list[int]:
    return sorted(row[0] for row in await fetch(_FORKS, {run_id: 0}))


async def heads_of_children(loader: Loader, ids: list[int], limit: int) -> list[tuple[int, int, str]]:
    """`(id, parent, head)`, in order of parent."""
    rows = await loader.fetch(_HEADS_OF_CHILDREN, ids, limit)
    return [(run_id, parent, decrypted.head(loader.keys, run_id, head)) for run_id, parent, head in rows]


async def parents(fetch: Fetch, ids: list[int]) -> dict[int, int | None]:
    return {row[0]: row[1] for row in await fetch(_PARENTS, ids)}


async def parents_between(fetch: Fetch, first: int, last: int) -> dict[int, int | None]:
    """The parents of the first page of runs with ids from `first` to `last`, in order of id."""
    return {row[0]: row[1] for row in await fetch(_PARENTS_BETWEEN, first, last)}


async def artifacts(fetch: Fetch, run_id: int) -> Sequence[Row]:
    """`(key, kind, format, size, metadata, created_at)` of each of the run's artifacts."""
    return await fetch(f"SELECT {_ARTIFACT} FROM queuety_artifacts WHERE run = $1 ORDER BY key", run_id)


async def artifact(fetch: Fetch, run_id: int, key: str) -> Sequence[Row]:
    """As `artifacts`, for one key, with the content last."""
    return await fetch(f"SELECT {_ARTIFACT}, content FROM queuety_artifacts WHERE run = $1 AND key = $2", run_id, key)


async def unfinished(fetch: Fetch, after: int) -> list[int]:
    """A page of ids, in order."""
    sql = "SELECT id FROM queuety_runs WHERE id > $1 AND ended_at IS NULL ORDER BY id LIMIT 250"
    return [row[0] for row in await fetch(sql, after)]
