"""What `ctx.put_artifact` kept."""

from __future__ import annotations

from collections.abc import Sequence

from queuety_async.store.interface import Fetch, Row

_DESCRIPTION = "key, kind, format, length(content), metadata, created_at"
_ARTIFACTS = f"SELECT {_DESCRIPTION} FROM queuety_artifacts WHERE run = $1 ORDER BY key"
_ARTIFACT = f"SELECT {_DESCRIPTION}, content FROM queuety_artifacts WHERE run = $1 AND key = $2"


async def of_run(fetch: Fetch, run_id: int) -> Sequence[Row]:
    """`(key, kind, format, size, metadata, created_at)` of each of the run's artifacts."""
    return await fetch(_ARTIFACTS, run_id)


async def with_content(fetch: Fetch, run_id: int, key: str) -> Sequence[Row]:
    """As `of_run`, for one key, with the content last."""
    return await fetch(_ARTIFACT, run_id, key)
