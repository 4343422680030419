"""What `@task` and `@workflow` return: calling one, and dispatching it."""

from __future__ import annotations

import copy
import functools
import hashlib
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, Self, TypeAlias, TypeVar, Unpack, cast

from queuety_async.client.binding import current_runtime, in_any_handler
from queuety_async.client.blocking import calls
from queuety_async.client.blocking.methods import Blocking
from queuety_async.client.functions.commands import body_here, refusable, refuse_connection
from queuety_async.client.functions.run import Run
from queuety_async.client.functions.sync_run import SyncRun, blocking_conflicts
from queuety_async.client.options import Prepared, prepare_run
from queuety_async.core.commands import dispatch
from queuety_async.core.model.functions import Command, Operation, OperationKind
from queuety_async.definition.arguments import Backoff, Duration, only
from queuety_async.definition.draft import DispatchOptions
from queuety_async.definition.handlers import (
    Handler,
    Registered,
    RetryOn,
)
from queuety_async.definition.registering import checked_retry_on
from queuety_async.definition.steps import Call
from queuety_async.definition.tags import Key, merged
from queuety_async.errors import KeyConflict, NotDurable
from queuety_async.runtime.functions.body import Body, running_body
from queuety_async.runtime.functions.matching import DISPATCH
from queuety_async.runtime.handlers.exceptions import class_name
from queuety_async.values import Capacity, Encoded, decode

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
T = TypeVar("T", covariant=True)
Pending: TypeAlias = Coroutine[None, None, T]
"""With `Any` in it, mypy would give up on a `gather` of different results."""


class Options(DispatchOptions, total=False):
    """Those of `Queuety.dispatch`, overrides of a task's own, and `queuety`, the runtime to dispatch to."""

    idempotency_key: Key | None
    connection: Any
    queuety: Any
    timeout: Duration | None
    backoff: Backoff | None
    cost_units: int | None
    retry_on: RetryOn | None


_OF_THE_CALL = ("timeout", "backoff", "cost_units")
_ALSO_IN_A_BODY = (*_OF_THE_CALL, "retry_on", "queue", "max_attempts")
_ROOMY = Capacity(value_bytes=2**62)
"""For a prepared call, whose size is checked by the runtime that it is given to."""


class _Dispatchable(Registered, Generic[P, T]):
    def __init__(self, handler: Handler) -> None:
        functools.update_wrapper(cast(Any, self), handler.function, updated=())
        self._handler, self._call, self._parameters = handler, handler.call, handler.parameters
        self._definition = handler.job
        self._options: dict[str, Any] = {}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._definition.name}>"

    def options(self, **options: Unpack[Options]) -> Self:
        """A copy with these options, for one call or to keep."""
        only(options, Options.__annotations__, "option")
        changed = copy.copy(self)
        changed._options = given = merged(self._options, options)
        changed.__dict__.pop("_stored_call", None)
        overrides: dict[str, Any] = {name: given.get(name) for name in _OF_THE_CALL}
        if (rule := checked_retry_on(given.get("retry_on"))) is not None:
            if not isinstance(rule, tuple):
                raise TypeError(
                    "A function cannot be stored with a run. Give classes here, or @task(retry_on=function)."
                )
            overrides["retry_on"] = [*map(class_name, rule)]
        if any(value is not None for value in overrides.values()):
            if self._handler.workflow:
                raise TypeError(f"{', '.join(overrides)} are options of a task. Bound a workflow with asyncio.timeout.")
            names = overrides.pop("retry_on", None)
            changed._call = self._handler.use(**overrides).model_copy(update={"retry_on": names and tuple(names)})
            changed._definition = self._handler.job_with(changed._call)
        return changed

    def _prepare(self, given: Mapping[str, object], capacity: Capacity) -> Prepared:
        arguments = self._parameters.encode(given, capacity)
        return Prepared(self, arguments, self._parameters.digest(given, arguments))

    def prepare(self, *args: P.args, **kwargs: P.kwargs) -> Prepared:
        """A call for `dispatch_many`, a batch or a chain, which commit many at once."""
        return self._prepare(self._parameters.by_name(args, kwargs), _ROOMY)

    def dispatch(self, *args: P.args, **kwargs: P.kwargs) -> Pending[Run[T]]:
        """Start a run of its own, which is on disk once this is awaited.

        Arguments that do not fit raise `TypeError` or `InvalidPayload`, and nothing is stored. An idempotency key
        that was used with other arguments raises `KeyConflict`. In a workflow function it happens once, and the run
        is independent but under the same tree cap.
        """
        given = self._parameters.by_name(args, kwargs)
        if body := body_here():
            operation = self._start_from(body, "command", DISPATCH + self._definition.name, given)
            return self._started(body, operation)
        runtime = self._options.get("queuety") or current_runtime()
        if isinstance(runtime, Blocking):
            raise TypeError("This was given a SyncQueuety, so call .dispatch_sync(...), or give it an async Queuety.")
        return self._dispatch(runtime, self._prepare(given, runtime._settings.capacity))

    def dispatch_sync(self, *args: P.args, **kwargs: P.kwargs) -> SyncRun[T]:
        """`dispatch` for code that blocks. The run is on disk on return.

        It uses the program's `SyncQueuety`, or a `Queuety` that is started on another thread.
        """
        calls.refuse_on_loop(f"{self._handler.step_name}.dispatch")
        chosen = self._options.get("queuety")
        runtime = (chosen._runtime if isinstance(chosen, Blocking) else chosen) or calls.default_runtime()
        prepared = self._prepare(self._parameters.by_name(args, kwargs), runtime._settings.capacity)
        with blocking_conflicts(runtime):
            return SyncRun(calls.call(runtime, lambda q: q.dispatch(prepared)), runtime, self._parameters.result)

    @in_any_handler
    async def _dispatch(self, runtime: Any, prepared: Prepared) -> Run[T]:
        return Run(await runtime.dispatch(prepared), runtime, self._parameters.result)

    async def _started(self, body: Body, operation: tuple[Operation, str, Command]) -> Run[T]:
        try:
            return Run(await body.perform(*operation, int), None, self._parameters.result)
        except KeyConflict as conflict:
            conflict.run = Run(conflict.workflow_id)
            raise

    def _start_from(
        self, body: Body, kind: OperationKind, name: str, given: Mapping[str, object]
    ) -> tuple[Operation, str, Command]:
        refuse_connection(self._options.get("connection"))
        prepared = self._prepare(given, body.settings.capacity)
        new = prepare_run(body.settings, prepared, None, {})
        command = refusable(functools.partial(dispatch.for_body, new))
        return *body.written(kind, name, prepared.arguments, prepared.digest), command

    def _refuse(self, options: Iterable[str]) -> None:
        for name in options:
            if self._options.get(name) not in (None, False):
                raise TypeError(f"{name}= is for a run of its own. Use .dispatch(...), and await the run's result.")


class Task(_Dispatchable[P, T], Generic[P, R, T]):
    """What `@task` returns. `R` is what a direct call returns, and `T` the result."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """In a workflow function, a durable call. Anywhere else, only a call of the function as written."""
        if (body := body_here()) is None:
            return cast(R, self._handler.function(*args, **kwargs))
        if not self._parameters.is_async:
            name = self._handler.step_name
            raise NotDurable(
                f"{name} is a plain def, which would run in the body itself. Write `await {name}.call(...)`."
            )
        return cast(R, self._call_from(body, args, kwargs))

    def call(self, *args: P.args, **kwargs: P.kwargs) -> Pending[T]:
        """In a workflow function, a durable call of a task that may be a plain `def`."""
        return self._call_from(running_body(f"{self._handler.step_name}.call"), args, kwargs)

    @functools.cached_property
    def _stored_call(self) -> tuple[Call, str, bytes]:
        self._refuse(name for name in self._options if name not in _ALSO_IN_A_BODY)
        call = self._handler.use(**{name: self._options.get(name) for name in _ALSO_IN_A_BODY if name != "retry_on"})
        return _stored(call.model_copy(update={"retry_on": self._call.retry_on}))

    def _call_from(self, body: Body, args: Sequence[object], kwargs: Mapping[str, object]) -> Coroutine[Any, Any, Any]:
        parameters = self._parameters
        given = parameters.by_name(args, kwargs)
        arguments = parameters.encode(given, body.settings.capacity)
        operation, place = body.written("call", self._call.handler, arguments, parameters.digest(given, arguments))
        call, operation.call, stored = self._stored_call
        if call.concurrency_group and "{" in call.concurrency_group:
            group = _group(call, parameters.with_defaults_for(call.concurrency_group, arguments, _ROOMY))
            _, operation.call, stored = _stored(call.model_copy(update={"concurrency_group": group}))
        return body.perform(operation, place, stored, parameters.result.decode, commits=bool(self._handler.transaction))


def _stored(call: Call) -> tuple[Call, str, bytes]:
    text = call.model_dump_json(exclude_defaults=True).encode()
    return call, hashlib.sha256(text).hexdigest()[:12], text


def _group(call: Call, arguments: Encoded) -> str:
    """The template filled in from the call's arguments, as a job's is from its payload."""
    try:
        group = (call.concurrency_group or "").format_map({name: decode(value) for name, value in arguments.items()})
    except KeyError as error:
        raise TypeError(f"The concurrency group {call.concurrency_group!r} needs the argument {error}.") from None
    return group.replace("{", "{{").replace("}", "}}")


class Workflow(_Dispatchable[P, T]):
    """What `@workflow` returns."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Pending[T]:
        """In another workflow function, a child run. Failure and cancellation cross both ways."""
        if (body := body_here()) is None:
            name = self._handler.step_name
            raise NotDurable(
                f"{name} is a workflow, so start it: `run = await {name}.dispatch(...)`, then `await run.result()`."
            )
        # It could be given another's run, and would then cancel that.
        self._refuse(("idempotency_key", "unique", "debounce"))
        operation = self._start_from(body, "child", self._definition.name, self._parameters.by_name(args, kwargs))
        return body.perform(*operation, self._parameters.result.decode)
