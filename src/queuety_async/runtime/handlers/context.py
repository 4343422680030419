"""What a handler gets as `ctx`."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hashlib
import inspect
import zlib
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from types import MappingProxyType
from typing import Any, Generic

from pydantic import BaseModel, ConfigDict
from pydantic_core import to_json
from typing_extensions import TypeVar

from queuety_async.core.commands import charges, effects
from queuety_async.core.lifecycle.parking import Request
from queuety_async.core.model import memos
from queuety_async.core.model.tx import Tx
from queuety_async.core.spending import usage
from queuety_async.definition.arguments import NAME, SECONDS, UNITS, Duration, build, check, check_key
from queuety_async.definition.tags import Key, checked_tags
from queuety_async.errors import ClaimLost, NonRetryable, NotDurable, WaitTimeout
from queuety_async.runtime.handlers.answers import Answers
from queuety_async.runtime.handlers.attempt import CURRENT, Attempt
from queuety_async.runtime.handlers.concurrency import Parked, current_task
from queuety_async.runtime.handlers.own_lock import unless_locked
from queuety_async.runtime.handlers.parking import Parking
from queuety_async.runtime.handlers.replay import Replay
from queuety_async.runtime.handlers.spending import Spending
from queuety_async.runtime.handlers.threads import from_any_thread, in_thread
from queuety_async.runtime.handlers.unpaid import UNPAID, Unpaid
from queuety_async.store.deciding import Command
from queuety_async.values import decode, encode

Deps = TypeVar("Deps", default=Any)

_BUFFERED_CHUNKS = 256
_BUFFERED_BYTES = 2**20


class _Progress(BaseModel):
    model_config = ConfigDict(defer_build=True, strict=True, allow_inf_nan=False)

    done: int | float
    total: int | float | None
    message: str | None


class Context(Generic[Deps]):
    """One attempt's view of its run. `Context[MyDeps]` types `deps`."""

    _tagged: Mapping[str, str] = MappingProxyType({})
    """Kept here too, because the writer may have replaced the attempt's copy of the run."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._writer = attempt.process.writer
        self._capacity = attempt.process.settings.capacity
        self._keys: set[str] = set()
        if attempt.memos:  # They are checked even if the handler no longer asks for any.
            attempt.part(Replay)
        self._earlier = attempt.earlier_chunks
        self._continued: Sequence[str] = ()
        """The earlier chunks, once the handler has read them and so is taken to go on from them."""
        self._emitted: list[tuple[bytes, bool]] | None = None
        """Kept only for a generator, whose output they are, each with whether it was a repeat."""
        self._buffer: list[bytes] | None = None
        self._buffered_bytes = 0
        self.workflow_id: int = attempt.claim.run
        self.step_name: str = attempt.step_name
        self.attempt: int = attempt.attempt
        """From 1. Crashes, shutdowns and waits use none."""
        self.deps: Deps = attempt.process.settings.deps

    # Made at first use, since many handlers want only `deps`.

    @functools.cached_property
    def _replay(self) -> Replay:
        return self._attempt.part(Replay)

    @functools.cached_property
    def _spending(self) -> Spending:
        return Spending(self._attempt)

    @functools.cached_property
    def _flushed(self) -> asyncio.Event:
        return asyncio.Event()

    @staticmethod
    def current() -> Context[Any]:
        """The context of the task or handler that is running, from any depth of calls."""
        if (attempt := CURRENT.get()) is None:
            raise NotDurable(
                "No task or handler is running here. A task that is called directly has no context, so dispatch it; "
                "a workflow function has `durable` instead, and a function with process=True has none."
            )
        return attempt.part(Context)

    @property
    def session(self) -> Any:
        """The SQLAlchemy session of a task with `transaction=`. It is committed when the task returns."""
        if (session := self._attempt.transaction and self._attempt.transaction.session) is None:
            raise NonRetryable("There is a session only inside a @task(transaction=sessionmaker) that is running.")
        return session

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """The runtime's event loop, for code in a thread that has a coroutine to run there."""
        return self._attempt.process.loop

    @functools.cached_property
    def chunks(self) -> list[Any]:
        """What earlier attempts at this visit emitted. A generator that reads this continues them in its output."""
        self._continued = self._earlier
        return [*map(decode, self._earlier)]

    @property
    def idempotency_key(self) -> str:
        """Equal across the retries of one visit to a step or branch, and different for every other."""
        return self._attempt.idempotency_key

    def key_for(self, label: str) -> str:
        """An idempotency key for one of several outside calls that this step makes."""
        return f"{self.idempotency_key}-{hashlib.sha256(to_json(label)).hexdigest()[:16]}"

    @property
    def scheduled_at(self) -> datetime | None:
        """The tick that started this run, if a schedule did."""
        at = self._attempt.run.origin.scheduled_at
        return None if at is None else datetime.fromtimestamp(at, UTC)

    @property
    def tags(self) -> dict[str, str]:
        """The run's tags."""
        return {**self._attempt.run.tags, **self._tagged}

    @from_any_thread
    async def tag(self, /, **tags: Key) -> None:
        """Add tags to the run, or change them. On disk on return. The runs that it starts from now on inherit them."""
        checked = checked_tags(tags)
        await self._writer.call_with_retry(self.workflow_id, effects.tag, self._attempt.claim, checked)
        self._tagged = {**self._tagged, **checked}

    @contextlib.contextmanager
    def _using(self, key: str) -> Iterator[None]:
        if check_key(key, "key", self._capacity) in self._keys:
            raise NonRetryable(
                f"This attempt has already used the key {key!r}. Give each call its own, as in f'{key}:{{i}}'."
            )
        self._keys.add(key)
        try:
            yield
        except BaseException as error:
            if not isinstance(error, WaitTimeout):
                self._keys.discard(key)  # The handler may try the same call again.
            raise

    @from_any_thread
    async def once(self, key: str, fn: Callable[..., Any], *args: Any) -> Any:
        """Call `fn(*args)` and commit its value; later attempts at this visit get the value without the call.

        The value is decoded from JSON the first time too. A crash before the commit repeats the call. A call
        that raised or was cancelled may be made again under the same key. If the handler got past a failure, by
        catching it and going on to another `once`, wait or dispatch, later attempts get that failure again without
        the call. A plain `def` runs in a thread.
        """
        if not callable(fn):
            if inspect.iscoroutine(fn):
                fn.close()
            raise TypeError(
                f"once takes the function and its arguments, not the {type(fn).__name__} that calling it gives: "
                f"write ctx.once({key!r}, fn, *args), so that a retry can skip the call."
            )
        with self._using(key):
            return await self._recorded(self._replay.once, key, f"once({key!r})", fn, args)

    @from_any_thread
    async def ask(self, question: str, fn: Callable[[], Any], *, excused: Sequence[type[Exception]] = ()) -> Any:
        """Like `once`, for a call with no key whose answer may be a bad one, as a model's may.

        In a later attempt the nth equal `question` gets the nth committed value. A failure is never replayed. If
        the attempt raises, its latest value is forgotten, unless something has been committed since, or the
        exception is one of `excused`, `BudgetExceeded` or `RetryAfter`.
        """
        answers = self._attempt.part(Answers)
        answers.excused.update(excused)
        return await self._recorded(answers.ask, question, "ask", fn, ())

    async def _recorded(
        self,
        obtain: Callable[..., Awaitable[bytes]],
        key: str,
        what: str,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
    ) -> Any:
        free = UNPAID.get().free

        async def call() -> bytes:
            nonlocal free
            free = False
            await self._spending.admit_deferred()
            Unpaid(free=bool(self._attempt.memos)).follow(self._attempt.process.loop)
            try:
                value = await self._invoke(fn, args)
            except Exception as error:
                self._spending.call_failed(error)
                raise
            return encode(value, f"the value of {what}", self._capacity)

        try:
            stored = await obtain(key, call, self._spending.innermost_reservation())
        finally:
            UNPAID.set(Unpaid(free))
        UNPAID.set(Unpaid(free, key))
        return decode(stored)

    async def _invoke(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if inspect.iscoroutinefunction(fn):
            return await fn(*args)
        result = await in_thread(self._attempt, functools.partial(fn, *args))
        return await result if inspect.isawaitable(result) else result

    async def _wait(self, key: str, signal: str | None, timeout: Duration | None, shown: bytes | None = None) -> Any:
        seconds = None if timeout is None else check(SECONDS, timeout, "timeout")
        UNPAID.set(Unpaid(UNPAID.get().free))
        with self._using(key):
            return await self._attempt.part(Parking).wait(Request(key, signal, seconds, shown))

    @from_any_thread
    async def wait_for_signal(self, key: str, signal: str, *, timeout: Duration | None = None) -> Any:
        """Return a signal's data, or raise `WaitTimeout`.

        Until then the run is parked with no slot or attempt used. The handler then starts again from the
        top, so work before this call belongs in `once`.
        """
        return await self._wait(key, check_key(signal, "signal name", self._capacity), timeout)

    @from_any_thread
    async def wait_for_decision(
        self, key: str, request: Any = None, *, timeout: Duration | None = None
    ) -> dict[str, Any]:
        """Like `wait_for_signal`, for `approve_workflow` or `reject_workflow`: `{"outcome": ..., "data": ...}`.

        `request` is shown to whoever decides, in the status's `wait_details`. The answer holds only for that
        request: if the handler starts again and asks about another, the step fails with `ReplayDiverged`.
        """
        shown = None if request is None else encode(request, "the request", self._capacity)
        decision: dict[str, Any] = await self._wait(key, None, timeout, shown)
        return decision

    @contextlib.contextmanager
    def parkable(self) -> Iterator[None]:
        """Let the run park while this block, or a task that it awaits, is at an asyncio lock, queue or event.

        Otherwise a handler that awaits one of those beside its wait stays in memory, since anyone might end it.
        Put it around a library that passes messages among its own tasks. It does not reach into a `once`.
        """
        tasks, task = self._attempt.part(Parking).parkable, current_task()
        tasks.append(task)
        try:
            yield
        finally:
            tasks.remove(task)

    @from_any_thread
    async def charge(
        self,
        units: int,
        *,
        model: str | None = None,
        input_tokens: int = 0,
        output_tokens: int = 0,
        estimated: bool = False,
        final: bool = False,
    ) -> None:
        """Record real spend on top of the declared cost. It is on disk on return, and stays if the attempt fails.

        The model, the tokens and whether it is only `estimated` go to `Queuety.usage`.

        Inside `reserve` it draws on the reservation; `final` says that the block has cost no more, even if it is
        cancelled. If it passes a limit, it is recorded all the same, `BudgetExceeded` is raised, and the run fails
        even if the handler catches that. A charge that came before a wait, or after a `once`, is skipped when the
        handler starts again, unless it has awaited or blocked on anything but the runtime, and so may have paid anew.
        """
        tokens = check(UNITS, input_tokens, "input_tokens"), check(UNITS, output_tokens, "output_tokens")
        part = usage.ESTIMATED if estimated else usage.METERED
        await self._spending.charge(
            units, final, usage.Details(part, "" if model is None else check(NAME, model, "model"), *tokens)
        )

    def reserve(self, units: int) -> contextlib.AbstractAsyncContextManager[None]:
        """Admit the block only if `units` fit under every limit. What it does not charge is released.

        It waits, holding no slot, while only other open reservations are in the way, and otherwise raises
        `BudgetExceeded`. A block cut short by a crash, cancellation or timeout counts as fully spent, and so does
        one that raises, or catches the failure of a `once`, having charged nothing. `charge(0)` or `RetryAfter` says
        that a failed call was free.
        """
        if asyncio._get_running_loop() is not self._attempt.process.loop:
            raise NonRetryable(
                "ctx.reserve does not work in a thread. Make the handler an `async def`, and call blocking code "
                "inside the block with `await ctx.once(key, fn)`."
            )
        return self._spending.reserve(units)

    @from_any_thread
    async def remaining_cost_units(self) -> int | None:
        """What this handler may still spend under the tightest limit, or `None` if there is none."""
        return await self._writer.call_with_retry(self.workflow_id, charges.remaining, self._attempt.claim)

    @from_any_thread
    async def emit(self, chunk: Any) -> None:
        """Add a chunk to the run's stream. Chunks commit in order, in the background, before the step does.

        What was emitted before a wait is not emitted again after it. A retry is a new attempt in the stream.
        """
        encoded, replay = encode(chunk, "the chunk", self._capacity), self._replay
        if replay.ending is Parked:  # In a `finally`, which will run again.
            return
        repeated = replay.repeats(memos.CHUNKS).is_repeat(zlib.crc32(encoded), whatever_it_is=replay.catching_up)
        if self._emitted is not None:
            self._emitted.append((encoded, repeated))
        if repeated:
            return
        while self._buffer and (len(self._buffer) >= _BUFFERED_CHUNKS or self._buffered_bytes > _BUFFERED_BYTES):
            self._writer.refuse_behind_own_lock()
            self._flushed.clear()
            await self._flushed.wait()
        if self._attempt.report:
            raise ClaimLost(f"This attempt at workflow {self.workflow_id} has ended.")
        if self._buffer is None:
            self._buffer, self._buffered_bytes = [], 0
            self._writer.submit(Command(self._flush, (self._buffer,), self.workflow_id))
        self._buffer.append(encoded)
        self._buffered_bytes += len(encoded)

    def _flush(self, tx: Tx, buffer: list[bytes]) -> None:
        if self._buffer is buffer:
            self._buffer = None
            self._flushed.set()
        effects.emit(tx, self._attempt.claim, buffer)

    @from_any_thread
    async def put_artifact(
        self, key: str, content: Any, *, kind: str | None = None, metadata: Mapping[str, Any] | None = None
    ) -> None:
        """Keep JSON, text or bytes beside the run, outside its state. On disk on return; a key is overwritten."""
        check_key(key, "artifact key", self._capacity)
        if isinstance(content, bytes | bytearray | memoryview):
            form, stored = "bytes", bytes(content)
        else:
            form, stored = (
                "text" if isinstance(content, str) else "json",
                encode(content, f"artifact {key!r}", self._capacity),
            )
        details = encode(dict(metadata or {}), "the artifact's metadata", self._capacity)
        kind = form if kind is None else check(NAME, kind, "artifact kind")
        claim = self._attempt.claim
        await self._writer.call_with_retry(claim.run, effects.put_artifact, claim, key, kind, form, stored, details)

    @from_any_thread
    async def progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        """Show how far the handler has come in the run's status. On disk on return, unless SQLite is locked."""
        report = build(_Progress, "progress", done=done, total=total, message=message)
        value = encode(dict(report), "the progress", self._capacity)
        commit = self._writer.call_with_retry(self.workflow_id, effects.progress, self._attempt.claim, value)
        await unless_locked(self._writer, commit)
