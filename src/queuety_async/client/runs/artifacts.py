"""Reading artifacts."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import ConfigDict

from queuety_async.client.model import Model
from queuety_async.client.runs.inspecting import find
from queuety_async.definition.arguments import TEXT, check, run_id
from queuety_async.runtime.engine import Engine
from queuety_async.store.encryption import rows as decrypted
from queuety_async.store.queries import runs as queries
from queuety_async.values import decode


class ArtifactInfo(Model):
    """What `ctx.put_artifact` kept, without the content."""

    model_config = ConfigDict(ser_json_bytes="base64")

    key: str
    kind: str
    format: Literal["json", "text", "bytes"]
    size: int
    """Bytes stored. Text is stored as a JSON string."""
    metadata: dict[str, Any]
    created_at: datetime


class Artifact(ArtifactInfo):
    """An artifact with its content: a JSON value, a `str` or `bytes`. In JSON output, bytes are URL-safe base64."""

    content: Any


def _described(row: Sequence[Any]) -> dict[str, Any]:
    key, kind, form, size, metadata, created_at = tuple(row)[:6]
    at = datetime.fromtimestamp(created_at, UTC)
    return {"key": key, "kind": kind, "format": form, "size": size, "metadata": decode(metadata), "created_at": at}


async def workflow_artifacts(engine: Engine, workflow_id: int) -> list[ArtifactInfo]:
    """The run's artifacts, by key, without their content. Raises `WorkflowNotFound`."""
    rows = await queries.artifacts(engine.reader.fetch, run_id(workflow_id))
    if not rows:
        await find(engine, workflow_id, data=False)
    return [ArtifactInfo(**_described(decrypted.artifact(engine.store.keys, run_id(workflow_id), row))) for row in rows]


async def workflow_artifact(engine: Engine, workflow_id: int, key: str) -> Artifact | None:
    """One artifact with its content, or `None` if there is no such run or key."""
    for stored in await queries.artifact(engine.reader.fetch, run_id(workflow_id), check(TEXT, key, "artifact key")):
        row = decrypted.artifact(engine.store.keys, run_id(workflow_id), stored)
        return Artifact(**_described(row), content=bytes(row[6]) if row[2] == "bytes" else decode(row[6]))
    return None
