"""One coroutine of a workflow function: giving it inputs, live or from the record, and hearing what it begins."""

from __future__ import annotations

import asyncio
import contextlib
import sys
import traceback
from collections import deque
from collections.abc import Callable, Mapping
from functools import cached_property
from random import Random
from typing import Any, NoReturn

from msgspec.structs import replace

from queuety_async.core.model import codec
from queuety_async.core.model.errors import AttemptError
from queuety_async.core.model.functions import (
    ACCEPTED,
    AGAIN,
    FIRST_TAGS,
    INPUTS,
    LATE,
    OPERATIONS,
    Aborted,
    Command,
    Fault,
    Input,
    Operation,
    OperationKind,
    Restarted,
    Returned,
    Start,
    Turn,
    unwrap,
    wrap,
)
from queuety_async.core.model.run import Run
from queuety_async.core.steps.function import turns
from queuety_async.definition.handlers import REGISTRY, Handler
from queuety_async.errors import (
    BudgetExceeded,
    InvalidPayload,
    NotDurable,
    ReplayDiverged,
    TaskFailed,
)
from queuety_async.runtime.functions import matching, raising
from queuety_async.runtime.functions.loop import BodyLoop, Patient
from queuety_async.runtime.handlers import exceptions
from queuety_async.runtime.settings import Settings
from queuety_async.values import Encoded, storable

_decode_start = codec.decoder(Start)


def running_body(what: str) -> Body:
    loop = asyncio._get_running_loop()
    if type(loop) is not BodyLoop:
        raise NotDurable(f"{what} works only in the body of a @workflow function.")
    body: Body = loop.owner
    return body


class Body:
    def __init__(self, run: Run, settings: Settings) -> None:
        assert run.body
        self.run_id = run.id
        self.origin = run.origin
        self.settings = settings
        self.handler: Handler = REGISTRY[turns.step_of(run).call.handler]
        self.identity = (run.visit, run.body.epoch)
        """It stands for the run only while these are the run's."""
        self.position = 0
        self._by_name = run.body.by_name
        self.loop = BodyLoop(self)  # type: ignore[abstract]
        self.tags = run.data.get(FIRST_TAGS) or {}
        self.patches: dict[str, bool] = {}
        self.signals: dict[str, deque[tuple[int, bytes]]] = {}
        self.listeners: dict[asyncio.Future[None], str] = {}
        self.closed = False
        """Every operation is refused."""
        self.error: BaseException | None = None
        self.accepted: Mapping[str, int] = run.data.all(ACCEPTED) if run.data.has(ACCEPTED) else {}
        self.differences: list[str] = []
        self.turn = Turn([], [])
        self.expected: matching.Expected | None = None
        """Set while a turn is replayed."""
        self.twin: Body | None = None
        self._refused = {*run.data.ids(AGAIN)} if run.data.has(AGAIN) else ()
        self._again: list[tuple[int, Operation, Command]] = []
        self._seed = 0
        self._last_operation = 0
        self._main: asyncio.Task[Any] | None = None
        self._futures: dict[int, asyncio.Future[Input]] = {}
        self._diverged: str | None = None
        self._revised: dict[int, Operation] = {}
        self._reached: dict[int, tuple[BaseException, int]] = {}
        """For each exception that was handed to the body or that it was handling, the first turn of that."""

    @cached_property
    def random(self) -> Random:
        return Random(self._seed)

    @cached_property
    def _classes(self) -> dict[str, Any]:
        return exceptions.loaded_classes()

    # Turns.

    def replay(self, run: Run) -> None:
        """Take the next turn from the record. Raises `ReplayDiverged`."""
        assert run.body
        data, recorded = run.data, {}
        while self._last_operation < run.body.operations:
            operation = data.get(OPERATIONS, str(self._last_operation + 1))
            if operation and operation.turn > self.position:
                break
            self._last_operation += 1
            if operation:
                recorded[self._last_operation] = operation
        turn = self._check(run, recorded, data.get(LATE, str(self.position)))
        if turn.ending:
            raise ReplayDiverged(self._mismatch("more to do", self._describe_pause(turn)))

    def repeat(self, run: Run, now: float, first: Turn) -> None:
        """Take the turn that another coroutine has just taken. Raises `ReplayDiverged`."""
        self._last_operation = max([self._last_operation, *(number for number, _, _ in first.begun)])
        turn = self._check(run, {number: operation for number, operation, _ in first.begun}, now)
        if not isinstance(first.ending, Aborted) and turn.ending != first.ending:
            raise ReplayDiverged(
                self._mismatch(f"the ending {first.ending}", f"{self._describe_pause(turn)} with {turn.ending}")
            )

    def _check(self, run: Run, recorded: dict[int, Operation], clock: float | None) -> Turn:
        expected = self.expected = matching.Expected(recorded)
        given = run.data.get(INPUTS, str(self.position))
        assert given
        turn = self._take(given, clock)
        for missing in expected.left.values():
            if not (missing.kind == "patch" and missing.free):
                raise ReplayDiverged(self._mismatch(matching.describe(missing), self._describe_pause(turn)))
        return turn

    def live(self, run: Run, given: Input, now: float) -> Turn:
        assert run.body
        self.expected, self._last_operation = None, run.body.operations
        turn = self._take(given, now)
        if self._revised:
            turn.revised = [(number, each) for number, each in self._revised.items() if number in self._futures]
            self._revised = {}
        turn.until = self.loop.first_timer() if self.loop.timers else None
        if self._again:
            turn.again, self._again = self._again, []
        if self.listeners:
            turn.listening = sorted({*self.listeners.values()})
        if not (turn.ending or self._futures or turn.listening or turn.until is not None):
            stuck = NotDurable(
                f"The function waits at {self._place()} for something that can never happen, such as a thread or an "
                "event that nothing sets. It can wait for tasks, workflows, timers and what `durable` offers. Move "
                "any other wait into a @task."
            )
            turn.ending = self._abort(stuck)
        return turn

    def rehearse(self, run: Run) -> None:
        """Take, in silence, the turns that are still to come from what is stored. Raises `ReplayDiverged`."""
        assert run.body
        self.expected, self._last_operation = None, run.body.operations
        while given := run.data.get(INPUTS, str(self.position)):
            if self._take(given, None, quiet=True).ending:
                return

    def _take(self, given: Input, clock: float | None, *, quiet: bool = False) -> Turn:
        turn = self.turn = Turn([], [])
        self.loop.quiet = quiet or self.expected is not None
        try:
            self.loop.inside(self._feed, given, clock or given.at)
        except NotDurable as spinning:
            turn.ending = self._abort(spinning)
        if self._diverged:
            raise ReplayDiverged(self._diverged)
        if not turn.ending and self._main and self._main.done():
            turn.ending = self._ending(self._main)
        self.position += 1
        return turn

    def _feed(self, given: Input, clock: float) -> None:
        """Timers that were due by the time of the input come before it, however late the turn is taken."""
        loop = self.loop
        loop.now = max(loop.now, clock)
        while loop.timers and loop.fire_timer(given.at):
            loop.drain()
        if given.operation and given.kind != "signal":
            if (future := self._futures.pop(given.operation, None)) and not future.done():
                future.set_result(given)
        elif given.kind == "signal":
            self.signals.setdefault(given.name, deque()).append((given.operation, unwrap(given.value)))
            for listener, name in self.listeners.items():
                if name == given.name and not listener.done():
                    listener.set_result(None)
        elif given.kind == "start":
            start: Start = _decode_start(unwrap(given.value))
            self._seed = start.seed
            arguments = {name: unwrap(value) for name, value in start.arguments.items()}
            self._main = loop.create_task(self._run(arguments), context=self.settings.context.copy())
        elif given.kind == "cancel" and self._main:
            self._main.cancel()
        loop.drain()

    async def _run(self, arguments: Encoded) -> bytes:
        parameters = self.handler.parameters
        try:
            if not self.origin.from_state:
                parameters.refuse_unknown(arguments.keys())
            args, kwargs = parameters.bind(arguments)
        except (InvalidPayload, TypeError) as error:
            if not (self._by_name or self.origin.from_state):
                # They fitted the dispatcher's code, which another worker may have.
                self.diverge("its arguments", f"cannot take them: {error}")
            raise
        return parameters.result.encode(await self.handler.function(*args, **kwargs), self.settings.capacity)

    def _ending(self, main: asyncio.Task[bytes]) -> Returned | Aborted:
        try:
            return Returned(main.result())
        except asyncio.CancelledError as cancelled:
            return Aborted(Fault(self._first_reached(cancelled)), None)
        except BaseException as error:
            return self._abort(error)

    def _abort(self, error: BaseException) -> Aborted:
        if type(error) is RuntimeError and "attached to a different loop" in str(error):
            error = NotDurable(
                "A workflow function cannot await what belongs to the program's event loop, because it is replayed. "
                "Move that line into a @task, and await the task."
            ).with_traceback(error.__traceback__)
        self.error, self.closed = error, True
        named = next(iter(leaves)) if len(leaves := [*exceptions.leaves(error)]) == 1 else error
        kind = named.type if isinstance(named, TaskFailed) else type(named).__name__
        described = AttemptError(
            kind, exceptions.message_of(named), storable("".join(traceback.format_exception(error)), 16_000)
        )
        return Aborted(Fault(self._first_reached(error), exceptions.store(error).decode()), described)

    def _first_reached(self, error: BaseException) -> int:
        known = (self._reached.get(id(each)) for each in exceptions.causes(error, context=True))
        return min((turn for _, turn in filter(None, known)), default=self.position)

    def _place(self) -> str:
        link: Any = self._main and self._main.get_coro()
        place = "an unknown line"
        while getattr(link, "cr_frame", None):
            place = place if matching.is_library(link.cr_frame) else matching.place_of(link.cr_frame)
            link = link.cr_await
        return place

    def _describe_pause(self, turn: Turn) -> str:
        if isinstance(turn.ending, Aborted) and self.error:
            frames = [frame for frame, _ in traceback.walk_tb(self.error.__traceback__)]
            where = matching.place_of(next((each for each in reversed(frames) if not matching.is_library(each)), None))
            return f"raises {type(self.error).__name__} ({exceptions.message_of(self.error):.300}) at {where}"
        if turn.ending:
            code = getattr(self.handler.source.written, "__code__", None)
            return f"ends ({code.co_filename}, line {code.co_firstlineno})" if code else "ends"
        return f"waits at {self._place()}"

    def _mismatch(self, before: str, now: str) -> str:
        return (
            f"The replay of {self.handler.step_name} differs from its record, which has {before}, where the code "
            f"{now}. Deploy code that fits (see durable.patched and version=), and keep clocks, random values and "
            "I/O in tasks."
        )

    def diverge(self, before: str, now: str) -> None:
        self._diverged, self.closed = self._diverged or self._mismatch(before, now), True

    def drop(self) -> None:
        self.closed = True
        self.loop.unwind()
        if self.twin:
            self.twin.drop()

    # Operations.

    def written(self, kind: OperationKind, name: str, arguments: Encoded, digest: str = "") -> tuple[Operation, str]:
        """An operation as it is where the call is written, and in a replay that place."""
        operation = Operation(kind, 0, name, {key: wrap(value) for key, value in arguments.items()}, digest)
        if handling := sys.exception():
            self._reached.setdefault(id(handling), (handling, self.position))
            operation.free = any(isinstance(each, BudgetExceeded) for each in exceptions.causes(handling, context=True))
        return operation, matching.place_of(sys._getframe(2)) if self.expected else ""

    def begin(self, operation: Operation, place: str = "", extra: Any = None) -> int:
        """Returns its number, or 0 if it is refused."""
        if self.closed or (self._main and self._main.done()):
            return 0
        if (expected := self.expected) is None:
            self._last_operation += 1
            operation.turn = self.position
            self.turn.begun.append((self._last_operation, operation, extra))
            return self._last_operation
        if number := expected.take(operation):
            return self._replayed(number, operation, extra)
        found = f"has {matching.describe(operation)} ({place or self._place()})"
        if accepted := expected.take_accepted(operation, self.accepted):
            self.differences.append(f"The record has {matching.describe(accepted[1])}, where the code {found}.")
            if operation.kind == "call":
                self._revised[accepted[0]] = replace(
                    accepted[1], arguments=operation.arguments, digest=operation.digest
                )
            return self._replayed(accepted[0], operation, extra)
        nearest = expected.nearest(operation)
        self.diverge(matching.describe(nearest) if nearest else "nothing more at that point", found)
        return 0

    def _replayed(self, number: int, operation: Operation, extra: Any) -> int:
        if number in self._refused:
            self._again.append((number, operation, extra))
        return number

    def patched(self, name: str, *, retired: bool) -> bool:
        if name not in self.patches:
            operation = Operation("patch", 0, name, {}, free=retired)
            self.patches[name] = bool(self.expected.take(operation) if self.expected else self.begin(operation))
        return self.patches[name]

    def note(self, kind: OperationKind, name: str, arguments: Encoded) -> None:
        """Begin an operation that has no outcome."""
        self.begin(*self.written(kind, name, arguments))

    async def outcome(self, number: int, kind: OperationKind, *, commits: bool = False) -> Input:
        """Wait for an operation. If this is cancelled so is that, and a call or a child has then stopped.

        A call that `commits` a transaction may have done so by then. Its result comes first, and then the cancellation.
        """
        future: asyncio.Future[Input] = asyncio.Future(loop=self.loop)
        self._futures[number] = future
        try:
            return await future
        except asyncio.CancelledError:
            if (
                self._futures.pop(number, None)
                and kind != "command"
                and self.begin(Operation("cancel", 0, str(number), {}))
            ):
                given = await self._stopped(number, kind)
                if commits and given and given.kind == "result":
                    self.loop.cancel_again()
                    return given
            raise

    async def _stopped(self, number: int, kind: OperationKind) -> Input | None:
        if kind in ("call", "child"):
            future = self._futures[number] = Patient(loop=self.loop)
            with contextlib.suppress(asyncio.CancelledError):
                await future
            return future.result() if future.done() and not future.cancelled() else None
        return None

    async def perform(
        self, operation: Operation, place: str, extra: Any, read: Callable[[bytes], Any], *, commits: bool = False
    ) -> Any:
        """Begin an operation, and return its value as `read` gives it or raise its error."""
        given = await self.outcome(self.begin(operation, place, extra), operation.kind, commits=commits)
        if given.kind != "result":
            raised = raising.error_of(operation, given, lambda: self._classes)
            self._reached[id(raised)] = (raised, self.position)
            raise raised
        try:
            return read(unwrap(given.value))
        except InvalidPayload as error:
            self.diverge(
                f"a result of {matching.describe(operation)}", f"cannot read that ({place or self._place()}): {error}"
            )
            return await self.loop.create_future()

    def restart(self, arguments: Encoded) -> NoReturn:
        if not self.closed:
            self.turn.ending, self.closed = Restarted(arguments), True
        raise asyncio.CancelledError
