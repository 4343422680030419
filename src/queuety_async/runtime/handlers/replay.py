"""The record of what an attempt did, and its replay when the handler starts again.

A handler starts again after a wait, a failure or a crash. It then gets the recorded outcome of each `once`, wait,
dispatch and signal, in the order in which they were committed, and what it emitted and charged before a wait is
not repeated.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import heapq
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from msgspec.structs import replace
from pydantic_core import to_json

from queuety_async.core.commands import effects
from queuety_async.core.model import memos
from queuety_async.core.model.memos import Change, Note
from queuety_async.errors import (
    BudgetExceeded,
    InvalidTransition,
    KeyConflict,
    ReplayDiverged,
    WorkflowFailed,
    WorkflowNotFound,
)
from queuety_async.runtime.handlers import exceptions
from queuety_async.runtime.handlers.attempt import Attempt
from queuety_async.runtime.handlers.blocking import Survey
from queuety_async.runtime.handlers.concurrency import IN_THREAD, WORK, Line, Parked, Work, current_task, scope, settle
from queuety_async.runtime.handlers.unpaid import UNPAID
from queuety_async.values import decode, fingerprint

R = TypeVar("R")
E = TypeVar("E", bound=BaseException)

_REFUSALS = (InvalidTransition, BudgetExceeded, KeyConflict, WorkflowNotFound, TimeoutError)
"""Verdicts on a call that might go the other way if it were made again."""
_SLACK = 1.0
"""Seconds, beyond twice what it took before, in which a call that the handler had cancelled is cancelled again."""


@dataclass(slots=True, eq=False)
class _Failure:
    key: str
    error: BaseException
    note: Note
    value: bytes | None = None
    """Until it is stored."""


@dataclass(slots=True)
class Repeats:
    """What a scope has emitted or charged in this start, and what is left of what it had when it last parked."""

    expected: Counter[int]
    left: int
    seen: list[int] = field(default_factory=list)

    def is_repeat(self, item: int, *, whatever_it_is: bool = False) -> bool:
        self.seen.append(item)
        repeat = self.left > 0 and (whatever_it_is or self.expected[item] > 0)
        if repeat:
            self.left -= 1
            self.expected[item] -= 1
        return repeat


class Replay:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._writer = attempt.process.writer
        self._loop = attempt.process.loop
        self.memos = dict(attempt.memos)
        self._places = {key: place for place, key in enumerate(self.memos)}
        self._notes = {key: note for key in self.memos if (note := memos.note_of(self.memos, key))}
        self._restarted = bool(self._notes)
        self._parked_at = note.version if (note := self._notes.get(memos.PARKED)) else 0
        self.catching_up = bool(self._parked_at)
        """The handler has yet to get the answer that it parked for, so it should do only what it did before."""
        self._expected_calls: defaultdict[str, set[str]] = defaultdict(set)
        for key, note in self._notes.items():
            if note.kind == "call" and not note.stale:
                self._expected_calls[note.asked].add(key)
        self.reserved = Counter(note.reserved for note in self._notes.values() if note.reserved)
        """How many `once` outcomes still to be replayed came from `reserve` blocks of each size."""
        self.works: set[Work] = set()
        self.reached = 0
        self.activity = 0
        self.ending: type[BaseException] | None = None if attempt.coroutine else asyncio.CancelledError
        """Once the handler is parking or has returned, what anything new raises."""
        self.diverged: ReplayDiverged | None = None
        self._calls: defaultdict[str, list[int]] = defaultdict(lambda: [0])
        self._failed: Counter[str] = Counter()
        self._cancelled: Counter[str] = Counter()
        self._failures: list[_Failure] = []
        self._unpassed: list[_Failure] = []
        self._under_way: dict[str, asyncio.Future[Any]] = {}
        """For a key whose caller was cancelled, the call or the commit that went on."""
        self._repeats: dict[str, Repeats] = {}
        self._last_words: list[Change] = []
        self._children: set[int] = set()
        self._called_at = -1
        """The run's version when this attempt last made a dispatch or the like."""
        self.line = Line(self._loop)

    # Order.

    def is_direct(self) -> bool:
        """Whether the caller is the handler itself, and not a task that it started."""
        return IN_THREAD.get() or current_task() is self._attempt.coroutine

    async def in_turn(self, key: str | None) -> None:
        """Tasks get their outcomes one at a time, by age, so a race ends as it did before. New work comes last."""
        self.activity += 1
        if self.is_direct() or (key is None and not self._restarted):
            return
        note = self._notes.get(key or "")
        await self.line.wait(None if key is None else (note.version if note else 0, self._places.get(key, 0)))

    def learn(self, found: dict[str, bytes], version: int = 0) -> None:
        """Take in memos that have just been committed."""
        for key, value in found.items():
            self.memos[key] = value
            self._places[key] = len(self._places)
            if note := memos.note_of(found, key) or (version and Note("once", version=version)):
                self._notes[key] = note

    # Work in flight.

    def admit(self) -> None:
        """Refuse new work once the attempt is ending. What is part of work in flight may go on."""
        if self.diverged:
            raise self.diverged
        if self.ending is Parked or (self.ending and not WORK.get()):
            raise self.ending

    @contextlib.contextmanager
    def working(self, key: str | None = None) -> Iterator[None]:
        outer = WORK.get()
        work = Work(current_task(), outer, key or scope(), self._loop.create_future())
        self.works.add(work)
        WORK.set(work)
        try:
            yield
        finally:
            WORK.set(outer)
            self.works.remove(work)
            self.activity += 1
            work.done.set_result(None)
            if key and self.ending is not Parked:
                self._repeats.pop(memos.CHUNKS + key, None)
                self._repeats.pop(memos.CHARGES + key, None)

    async def settle(self, *, finish: bool) -> None:
        """The handler has ended. Let work in flight `finish`, unless the attempt is interrupted; cancel the rest."""
        self.ending = self.ending or asyncio.CancelledError
        await settle(self.works, lambda: finish and not self._attempt.interrupted)

    # Failures.

    def failed(self, key: str, error: E, value: bytes | None = None, note: Note | None = None) -> E:
        """Note a failure that reaches the handler. It is replayed only if the handler gets past it."""
        failure = _Failure(key, error, note or self._notes.get(key) or Note("failure", passed=True), value)
        self._failures.append(failure)
        if failure.note.kind == "failure" and not failure.note.passed:
            self._unpassed.append(failure)
        return error

    @contextlib.asynccontextmanager
    async def failing_alike(
        self, key: str, kinds: tuple[type[Exception], ...] = _REFUSALS, reserved: int = 0
    ) -> AsyncIterator[None]:
        """Around a call. If the handler got past a failure of it before, that is raised instead."""
        failure_key = f"{memos.OWN}{self._failed[key]}:{key}"
        if failure_key in self.memos:
            await self.in_turn(failure_key)
            self._failed[key] += 1
            self.reserved[reserved] -= 1
            raise self.failed(failure_key, exceptions.rebuild(self.memos[failure_key]))
        try:
            yield
        except kinds as error:
            if error is not self.diverged:
                self._failed[key] += 1
                note = Note("failure", reserved=reserved, version=self._attempt.run.version + 1)
                self.failed(failure_key, error, exceptions.store(error), note)
            raise

    @contextlib.asynccontextmanager
    async def cancelled_alike(self, key: str, *, is_once: bool) -> AsyncIterator[None]:
        """Around a `once` or a wait. One that the handler cancelled and got past only waits to be cancelled again."""
        failure_key = f"{memos.OWN}cancelled:{self._cancelled[key]}:{key}"
        note, since = self._notes.get(failure_key), self._loop.time()
        replaying = bool(note and not note.stale and key not in self.memos)
        try:
            if note and replaying:
                patience = 2 * float(self.memos[failure_key])
                async with self._attempt.slot_lent() if patience > _SLACK else contextlib.nullcontext():
                    await asyncio.sleep(patience + _SLACK)
                if is_once and note.version <= self._parked_at:
                    raise self.diverge([failure_key], f"cancelled once({key!r})", "waits for its value")
                replaying = False
            yield
        except asyncio.CancelledError as error:
            self._cancelled[key] += 1
            if key not in self.memos and not (self.ending or self._attempt.interrupted):
                if replaying:
                    self.failed(failure_key, error)
                else:
                    took = to_json(self._loop.time() - since)
                    self.failed(failure_key, error, took, Note("failure", version=self._attempt.run.version + 1))
            raise

    def passing(self, failures: Sequence[_Failure] | None = None) -> list[Change]:
        """What to store along with a success, for the failures that came before its call began."""
        passed = [each for each in (self._unpassed if failures is None else failures) if not each.note.passed]
        for failure in passed:
            failure.note = replace(failure.note, passed=True)
        self._unpassed = [each for each in self._unpassed if not each.note.passed]
        return [Change(each.key, each.value, each.note) for each in passed]

    async def _store_failures(self) -> list[_Failure]:
        """Before a call that may take a failed one's place, or a crash during it could lead to both."""
        before, claim = [*self._unpassed], self._attempt.claim
        if changes := [Change(each.key, each.value, each.note) for each in before if each.value]:
            await self._writer.call_with_retry(claim.run, effects.remember, claim, changes)
            for failure in before:
                failure.value = None
        return before

    def diverge(self, keys: Sequence[str], before: str, now: str) -> ReplayDiverged:
        """It fails the attempt even if the handler catches it."""
        self._last_words += [Change(key, None, replace(self._notes[key], stale=True)) for key in keys]
        self.diverged = ReplayDiverged(
            f"The handler started again and took another path: it had {before:.600}, and now {now:.600}. Compute "
            "such values inside ctx.once, so that they stay the same, or give a call that is meant to differ an "
            "idempotency_key. retry_workflow goes on with the new path."
        )
        return self.diverged

    def check(self, key: str, kind: str, asked: str, *, same: Callable[[str, str], bool] = str.__eq__) -> bool:
        """Whether there is a memo for the key. One that was made for something else raises."""
        note = self._notes.get(key)
        if note and key in self.memos and not (note.kind == kind and same(note.asked, asked)):
            if not note.stale:
                raise self.diverge([key], _asking(note.kind, key, note.asked), _asking(kind, key, asked))
            del self.memos[key], self._notes[key]
            claim = self._attempt.claim
            self._writer.call_with_retry(
                claim.run, effects.remember, claim, [Change(key)]
            ).cancel()  # It still commits.
        return key in self.memos

    # `once`.

    async def once(self, key: str, call: Callable[[], Awaitable[bytes]], reserved: int) -> bytes:
        """The value of the call, from the record if it is there. `reserved` is the size of the block around it."""
        async with self.failing_alike(key, (Exception,), reserved), self.cancelled_alike(key, is_once=True):
            await self._obtain(key, call, reserved)
        await self.in_turn(key)
        return self.memos[key]

    async def ask(self, question: str, call: Callable[[], Awaitable[bytes]], reserved: int) -> tuple[str, bytes]:
        """The key and the value of the nth equal question. A failure is not recorded, and takes no number."""
        identity, number = self._number("ask", to_json(question))
        key = f"ask:{identity}:{number}"
        try:
            await self._obtain(key, call, reserved)
        except BaseException:
            heapq.heappush(self._calls[identity], number)
            raise
        await self.in_turn(key)
        return key, self.memos[key]

    def is_newest(self, key: str) -> bool:
        """Whether nothing has been committed since this memo."""
        ages = {
            each: (note.version, self._places[each]) for each, note in self._notes.items() if note.kind != "failure"
        }
        return key in ages and ages[key] == max(ages.values()) and ages[key][0] > self._called_at

    async def _obtain(self, key: str, call: Callable[[], Awaitable[bytes]], reserved: int) -> None:
        if earlier := self._under_way.get(key):
            await asyncio.wait([earlier])
        if self.check(key, "once", ""):
            self.reserved[reserved] -= 1
            self.reached += 1
        else:
            await self.in_turn(None)
            self.admit()
            make = self._make(key, call, reserved)
            await (make if self.is_direct() else self._apart(key, make))

    async def _make(self, key: str, call: Callable[[], Awaitable[bytes]], reserved: int) -> None:
        claim = self._attempt.claim
        with self.working(key):
            failures = await self._store_failures()
            value = await call()
            self.reached += 1
            changes = [*self.passing(failures), Change(key, value, Note("once", reserved=reserved))]
            commit = self._writer.call_with_retry(claim.run, effects.memoise, claim, key, changes, self.reached)
            self._under_way[key] = commit

            def committed(_: object) -> None:
                del self._under_way[key]
                if not commit.exception():
                    self.learn({key: value}, self._attempt.run.version)

            commit.add_done_callback(committed)
            await asyncio.shield(commit)

    async def _apart(self, key: str, make: Any) -> None:
        """In a task of its own, the call outlives the cancellation that a sibling's failure sends its caller."""
        task = self._loop.create_task(make)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            handler = self._attempt.coroutine
            if handler and not self._attempt.interrupted and Survey().follow(handler).aborting:
                self._under_way.setdefault(key, task)
            else:
                task.cancel()
                while not task.done():
                    with contextlib.suppress(asyncio.CancelledError):
                        await asyncio.wait([task])
            raise
        task.result()

    # Answers, calls and repeats.

    async def answer(self, key: str) -> bytes:
        """Hand the handler the answer to a wait."""
        await self.in_turn(key)
        self.reached += 1
        note = self._notes.get(key)
        if self.catching_up and note and note.version >= self._parked_at:
            self.catching_up = False
            for keys in self._expected_calls.values():
                keys -= {each for each in keys if self._notes[each].version <= self._parked_at}
            if self.is_direct() and not self.works:  # So all that follows is new.
                for prefix in (memos.CHUNKS, memos.CHARGES):
                    self.repeats(prefix).left = 0
        return self.memos[key]

    async def call(
        self,
        what: str,
        details: bytes | None,
        command: Callable[..., R],
        send: Callable[[Callable[..., R]], Awaitable[R]],
    ) -> R:
        """Have `send` commit a command such as a dispatch, unless this is the nth equal call and one is recorded.

        It has no `details` if it has an idempotency key of its own.
        """
        if details is None:
            async with self.keyed_call():
                return await send(command)
        asked = f"{what} inside once({scope()!r})" if scope() else what
        identity, number = self._number(what, details)
        key = f"{memos.OWN}{identity}:{number}"
        try:
            self._expected_calls[asked].discard(key)
            async with self.failing_alike(key):
                await self.in_turn(key if key in self.memos else None)
                if key in self.memos:
                    return cast(R, decode(self.memos[key]))
                self.admit()
                # After a failure, a task that has done work of its own may just have overtaken the others.
                in_order = self.catching_up or self.is_direct() or UNPAID.get().free
                if in_order and (expected := self._expected_calls[asked]):
                    raise self.diverge([*expected], f"made {asked}", f"makes it with other data: {details.decode()}")
                changes = [Change(each.key, each.value, replace(each.note, passed=True)) for each in self._unpassed]
                failures = [*self._unpassed]
                result = await send(
                    functools.partial(
                        effects.recording, self._attempt.claim, key, Note("call", asked), changes, command
                    )
                )
        except BaseException:
            heapq.heappush(self._calls[identity], number)  # The handler may try the same call again.
            raise
        self._called_at = self._attempt.run.version
        self.passing(failures)
        self._children.update(result if isinstance(result, list) else ())
        return result

    @contextlib.asynccontextmanager
    async def keyed_call(self) -> AsyncIterator[None]:
        """Around a call that its idempotency key keeps from being repeated, so that it needs no memo."""
        if self.ending is Parked:
            raise Parked
        claim, failures = self._attempt.claim, await self._store_failures()
        yield
        self._called_at = self._attempt.run.version
        if changes := self.passing(failures):
            await self._writer.call_with_retry(claim.run, effects.remember, claim, changes)

    def _number(self, what: str, details: bytes) -> tuple[str, int]:
        """Names a call among the attempt's: a digest, and the lowest number that no equal call has."""
        identity = fingerprint(b"[%b,%b]" % (to_json([scope(), what]), details))[:32]
        free = self._calls[identity]
        number = heapq.heappop(free)
        if not free:
            free.append(number + 1)
        return identity, number

    def key_for(self, what: str, details: bytes) -> str:
        """An idempotency key that the same call has each time the handler starts."""
        return "{}-{}-{}".format(self._attempt.idempotency_key, *self._number(what, details))

    def may_retry(self, run_id: int) -> bool:
        """Whether a run that the handler awaits is one whose failure may have ended an earlier attempt."""
        retrying = memos.CHILD_FAILED in self.memos or (self._attempt.run.retried and self._attempt.attempt == 1)
        known = run_id in self._children or f"{memos.OWN}run:{run_id}" in self.memos
        self._children.add(run_id)
        return retrying and not known

    def awaited_run_failed(self, error: WorkflowFailed) -> None:
        key = f"{memos.OWN}run:{error.workflow_id}"
        self.failed(key, error, b"1", self._notes.get(key) or Note("failure"))

    def repeats(self, prefix: str) -> Repeats:
        key = prefix + scope()
        if key not in self._repeats:
            before = decode(self.memos.get(key, b"[]"))
            self._repeats[key] = Repeats(Counter(before), len(before))
        return self._repeats[key]

    def last_changes(self, error: BaseException | None, *, parked: bool) -> list[Change]:
        """What the attempt's report stores."""
        if parked:
            lists = [Change(key, to_json(each.seen)) for key, each in self._repeats.items() if each.seen]
            return [*self.passing(), *lists, Change(memos.PARKED, b"1", Note("mark"))]
        if error is None:
            return []
        escaped = {*map(id, exceptions.causes(error)), *map(id, exceptions.causes(exceptions.put_off_by(error)))}
        # As after a crash: what was cut short may have been taking a failed call's place.
        kept = {each for each in self._failures if each.note.passed or self._attempt.interrupted}
        forgotten = [Change(each.key) for each in self._failures if id(each.error) in escaped or each not in kept]
        by_child = any(isinstance(each, WorkflowFailed) for each in exceptions.causes(error, context=True))
        return [*self._last_words, *forgotten, Change(memos.CHILD_FAILED, b"1" if by_child else None)]


def _asking(kind: str, key: str, asked: str) -> str:
    forms = {"decision": f"asked for a decision on {asked}", "signal": f"waited for the signal {asked!r}"}
    return f"{forms.get(kind, 'called once')} under the key {key!r}"
