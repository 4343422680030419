"""All that a run has streamed so far, by the attempt that emitted it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from queuety_async.client.history import timeline
from queuety_async.client.history.folding import Fold, folded
from queuety_async.client.model import Model
from queuety_async.client.runs.inspecting import load
from queuety_async.core import damage
from queuety_async.core.model.events import Attempted, Emitted, Event
from queuety_async.errors import ErrorInfo
from queuety_async.runtime.engine import Engine
from queuety_async.values import decode

_PAGE = 4_000_000
"""Characters of JSON."""


class AttemptOutput(Model):
    """What one attempt, or a function's body, has emitted. The first four fields are those of a `Chunk`."""

    step: str | None
    visit: int
    branch: int | None
    attempt: int
    chunks: list[Any]
    handler: str | None
    outcome: str | None
    """`ok`, `failed`, `crashed`, `released` or `revoked`. Like `handler`, it is `None` until the attempt has ended."""
    error: ErrorInfo | None


class WorkflowOutput(Model):
    """A page of a run's output."""

    attempts: list[AttemptOutput]
    """In the order in which they began to emit."""
    after: str | None
    """Pass it as `after` for the next page; `None` on the last."""


@dataclass(slots=True)
class _Stream:
    texts: list[str] = field(default_factory=list)
    ending: Attempted | None = None


class _Output(Fold):
    def __init__(self, first: int) -> None:
        super().__init__(first)
        self.streams: dict[tuple[int, int, int | None, int], _Stream] = {}
        self.after: str | None = None
        self._open: dict[tuple[int, int | None], _Stream] = {}
        self._size = 0

    def take(self, seq: int, events: list[Event]) -> None:
        """Once the page is full it reads on, for how its attempts ended."""
        full = self._size >= _PAGE
        for event in events:
            if type(event) is Emitted and full:
                self.after = self.after or f"{seq - 1}-0"
            elif type(event) is Emitted:
                key = (event.step, event.visit, event.branch, event.attempt)
                stream = self._open[event.visit, event.branch] = self.streams.setdefault(key, _Stream())
                stream.texts += event.chunks
                self._size += sum(map(len, event.chunks))
            elif type(event) is Attempted and event.outcome != "parked" and event.role != "turn":
                event.ops = ()
                if ended := self._open.pop((event.visit, event.branch), None):
                    ended.ending = event


async def workflow_output(engine: Engine, workflow_id: int, *, after: str | None = None) -> WorkflowOutput:
    """The chunks committed so far, in pages of about 4 MB. Unlike `stream`, it does not wait for more.

    Raises `WorkflowNotFound` or `DamagedData`.
    """
    first = 1 if after is None else timeline.position_of(after)[0] + 1
    run = await load(engine, workflow_id, data=False)
    fold, attempts = await folded(engine, run, _Output, first), []
    for (index, visit, branch, attempt), stream in fold.streams.items():
        step, ending = run.definition.step_name(index), stream.ending
        error = ending.error if ending else None
        with damage.reading(run.id, "journal"):
            chunks = decode(f"[{','.join(stream.texts)}]")
        attempts.append(
            AttemptOutput(
                step=step,
                visit=visit,
                branch=branch,
                attempt=attempt,
                chunks=chunks,
                handler=ending.handler if ending else None,
                outcome=ending.outcome if ending else None,
                error=ErrorInfo(type=error.type, message=error.message, step=step) if error else None,
            )
        )
    return WorkflowOutput(attempts=attempts, after=fold.after)
