"""Reading streams and artifacts."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import ConfigDict

from queuety_async.api.base import Reading, also_on_class
from queuety_async.api.dispatching import Dispatching
from queuety_async.api.inspecting import Inspecting
from queuety_async.api.steering import Steering
from queuety_async.api.stream_reader import Stream
from queuety_async.definition.arguments import TEXT, check, run_id
from queuety_async.values import decode

_DESCRIPTION = "key, kind, format, length(content), metadata, created_at"
_ARTIFACTS = f"SELECT {_DESCRIPTION} FROM queuety_artifacts WHERE run = $1 ORDER BY key"
_ARTIFACT = f"SELECT {_DESCRIPTION}, content FROM queuety_artifacts WHERE run = $1 AND key = $2"


class ArtifactInfo(Reading):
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


class Streams(Dispatching, Inspecting, Steering):
    @also_on_class
    def stream(
        self, workflow_id: int, after: str | None = None, *, descendants: bool = False, events: bool = False
    ) -> Stream:
        """Iterate over what the run's handlers emit, live and from any process, until the run has finished.

        Only committed chunks are yielded. `after` is a chunk's `cursor`: the stream goes on from there with no
        gap or repeat. `descendants` adds the runs it started, to any depth, as far as they have got when it
        finishes. `events` adds steps, gates and endings. Storage faults are waited out. Raises
        `WorkflowNotFound`, or `ValueError` for a cursor that is not from this stream.
        """
        return Stream(self._engine, run_id(workflow_id), after, bool(descendants), events)

    @also_on_class
    async def workflow_artifacts(self, workflow_id: int) -> list[ArtifactInfo]:
        """The run's artifacts, by key, without their content. Raises `WorkflowNotFound`."""
        rows = await self._engine.reader.fetch(_ARTIFACTS, run_id(workflow_id))
        if not rows:
            await self._find(workflow_id, data=False)
        return [ArtifactInfo(**_described(row)) for row in rows]

    @also_on_class
    async def workflow_artifact(self, workflow_id: int, key: str) -> Artifact | None:
        """One artifact with its content, or `None` if there is no such run or key."""
        for row in await self._engine.reader.fetch(_ARTIFACT, run_id(workflow_id), check(TEXT, key, "artifact key")):
            return Artifact(**_described(row), content=bytes(row[6]) if row[2] == "bytes" else decode(row[6]))
        return None
