"""`Run`: a run's id, with the calls that are about it."""

from __future__ import annotations

import asyncio
from typing import Any, Generic, cast, get_args

from pydantic_core import core_schema
from typing_extensions import TypeVar

from queuety_async.client.binding import current_runtime, in_any_handler
from queuety_async.client.functions.commands import body_here, in_body, refuse_connection
from queuety_async.client.options import checked_key
from queuety_async.client.runs import steering
from queuety_async.client.runs.info import WorkflowInfo
from queuety_async.client.streams.reader import Stream
from queuety_async.core.commands import control, signals, timers
from queuety_async.definition.arguments import Duration, check_key, optional_seconds, run_id
from queuety_async.definition.parameters import Typed
from queuety_async.definition.tags import Key
from queuety_async.errors import WorkflowNotFound
from queuety_async.runtime.engine import Engine
from queuety_async.values import decode

T = TypeVar("T", default=Any, covariant=True)


class Run(int, Generic[T]):
    """A run whose result is a `T`. It is an `int`, so it goes wherever an id does, also as an argument or a result.

    In a workflow function, `result`, `signal` and `cancel` are recorded, so each happens once.
    """

    _runtime: Any
    _result: Typed | None

    def __new__(cls, workflow_id: int, runtime: Any = None, result: Typed | None = None) -> Run[T]:
        run = super().__new__(cls, workflow_id)
        run._runtime, run._result = runtime, result
        return run

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        result = next((Typed(each, "the run's result") for each in get_args(source)), None)
        return core_schema.no_info_after_validator_function(
            lambda number: cls(number, None, result),
            core_schema.int_schema(),
            serialization=core_schema.plain_serializer_function_ser_schema(int),
        )

    def __repr__(self) -> str:
        return f"Run({int(self)})"

    __str__ = int.__repr__

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (int(self),)

    @property
    def id(self) -> int:
        return int(self)

    @property
    def _q(self) -> Any:
        return self._runtime or current_runtime()

    @in_any_handler
    async def result(self, timeout: Duration | None = None) -> T:
        """Wait for the value that the task or function returned, or for a builder's public state.

        Raises `WorkflowFailed`, `WorkflowCancelled` or `TimeoutError`. Giving up leaves the run alone.
        """
        if body := body_here():
            async with asyncio.timeout(optional_seconds(timeout, "timeout")):
                read = self._result.decode if self._result else decode
                return cast(T, await body.perform(*body.written("await", str(self.id), {}), None, read))
        return cast(T, await self._q._returned(self.id, self._result, timeout))

    @in_any_handler
    async def value(self, key: str, timeout: Duration | None = None) -> Any:
        """Wait until the run's function has published this key, and return its latest value.

        Raises `KeyError` if the run completes without it, and otherwise what `result` does.
        """
        return await self._q._published(self.id, key, timeout)

    @in_any_handler
    async def status(self) -> WorkflowInfo:
        """The run as last committed. Raises `WorkflowNotFound`."""
        if info := await self._q.workflow_status(self.id):
            return cast(WorkflowInfo, info)
        raise WorkflowNotFound(self.id)

    @in_any_handler
    async def signal(
        self, name: str, data: Any = None, *, idempotency_key: Key | None = None, connection: Any = None
    ) -> None:
        """Send a signal, as `Queuety.signal` does."""
        if not (body := body_here()):
            await self._q.signal(self.id, name, data, idempotency_key=idempotency_key, connection=connection)
            return
        refuse_connection(connection)
        capacity = body.settings.capacity
        sent = (
            check_key(name, "signal name", capacity),
            steering.encoded(data, f"signal {name!r}", capacity),
            checked_key(idempotency_key, body.settings),
            False,
        )
        await in_body(
            body,
            f"the signal {name!r} to workflow {self.id}",
            {"data": sent[1]},
            lambda tx, _: timers.in_time(tx, signals.send, self.id, *sent),
        )

    @in_any_handler
    async def cancel(self, *, cascade: bool = False) -> None:
        """Cancel the run, as `Queuety.cancel_workflow` does."""
        if body := body_here():
            await in_body(
                body, f"a cancel of workflow {self.id}", {}, lambda tx, _: control.cancel(tx, self.id, cascade)
            )
        else:
            await self._q.cancel_workflow(self.id, cascade=cascade)

    def stream(self, after: str | None = None, *, descendants: bool = False, events: bool = False) -> Stream:
        """What the run emits, as `Queuety.stream` gives it."""
        return cast(Stream, self._q.stream(self.id, after, descendants=descendants, events=events))


def get_run(engine: Engine, workflow_id: int) -> Run[Any]:
    """The `Run` of an id. It reads nothing, so a wrong id shows at the first call."""
    return Run(run_id(workflow_id), engine.owner)
