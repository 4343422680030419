"""What a handler's task is waiting for, found by following it through `gather`, `wait` and task groups.

asyncio has no public way to ask, so this reads a few of its private attributes. Where it cannot tell, it says that
the handler is busy, and that is safe: a busy handler stays in memory, where its answers still reach it.
"""

from __future__ import annotations

import asyncio
import gc
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from types import AsyncGeneratorType, CoroutineType, FrameType
from typing import Any

from queuety_async.runtime.handlers import exits

_SYNCHRONISATION = ("asyncio.locks", "asyncio.queues", "anyio.")


def _stack(task: asyncio.Task[Any]) -> Iterator[tuple[object, FrameType]]:
    """The coroutines of a suspended task and their frames, outermost first."""
    link: object = task.get_coro()
    while link is not None:
        if isinstance(link, CoroutineType):
            frame, following = link.cr_frame, link.cr_await
        elif isinstance(link, AsyncGeneratorType):
            frame, following = link.ag_frame, link.ag_await
        else:  # What `anext` returns only refers to its generator.
            inner = (each for each in gc.get_referents(link) if isinstance(each, CoroutineType | AsyncGeneratorType))
            frame, following = None, next(inner, None)
        if frame:
            yield link, frame
        link = following


def _entered(coroutine: object) -> Iterator[Any]:
    """Its variables and the context managers that it is inside."""
    return (getattr(each, "__self__", each) if callable(each) else each for each in gc.get_referents(coroutine))


def _is_group(value: object) -> bool:
    return type(value).__name__ == "TaskGroup" and hasattr(value, "_tasks")


@dataclass(slots=True)
class Survey:
    """Of a handler's task and all that it waits for. `waiting` are the tasks that are in one of the handler's waits."""

    waiting: Collection[asyncio.Task[Any]] = ()
    parkable: Mapping[Any, bool] = field(default_factory=dict)
    """For some tasks, whether they and all that they await may be parked at a lock, queue or event."""
    blocked_threads: int = 0
    """How many threads are known to be blocked in one of the waits."""
    threads: int = 0
    """How many of those it may be awaiting."""
    busy: bool = False
    """Something is running, sleeping, or waiting for the world outside."""
    timed: bool = False
    """A timer of asyncio's own may end a wait."""
    synchronising: set[asyncio.Task[Any]] = field(default_factory=set)
    """These wait at a lock, queue or event, which says nothing about who will end that."""
    aborting: bool = False
    """A task group is cancelling its tasks because one of them failed."""
    seen: dict[object, bool] = field(default_factory=dict)
    """All that was reached, and whether it is parkable."""

    def follow(self, start: asyncio.Future[Any]) -> Survey:
        queue: list[tuple[Any, bool]] = [(start, False)]
        for future, inherited in queue:
            if not future.done() and future not in self.seen:
                self.seen[future] = parkable = self.parkable.get(future, inherited)
                awaited = self._awaited_by(future) if isinstance(future, asyncio.Task) else self._members(future)
                queue += [(each, parkable) for each in awaited]
        return self

    def _members(self, future: asyncio.Future[Any]) -> list[Any]:
        members = [*getattr(future, "_children", ())]
        if self.threads < self.blocked_threads and _is_of_thread(future):
            self.threads += 1
        else:
            self.busy |= not members
        return members

    def _awaited_by(self, task: asyncio.Task[Any]) -> list[Any]:
        stack = [*_stack(task)]
        groups = [each for coroutine, _ in stack for each in _entered(coroutine) if _is_group(each)]
        self.aborting |= any(getattr(group, "_errors", None) or getattr(group, "_exceptions", None) for group in groups)
        # An anyio group that is still open may be a library's, whose tasks serve it for as long as it lasts.
        members = [each for group in groups if isinstance(group, asyncio.TaskGroup) for each in vars(group)["_tasks"]]
        if task in self.waiting:
            # A timeout further out is there to bound the handler's work, and parking is none.
            callers = [each for each, frame in stack if not frame.f_globals["__name__"].startswith("queuety_async.")]
            scopes = _entered(callers[-1]) if callers else ()
            self.timed |= any(isinstance(each, asyncio.Timeout) and each.when() is not None for each in scopes)
            return members
        awaited = getattr(task, "_fut_waiter", None)
        if awaited is None or awaited.done() or not stack:
            self.busy = True
            return members
        frame = stack[-1][1]
        module, function, variables = frame.f_globals["__name__"], frame.f_code.co_name, frame.f_locals
        if module == "asyncio.tasks" and function in ("_wait", "wait_for") and variables.get("waiter") is awaited:
            self.timed |= variables["timeout"] is not None
            return [*members, *(variables["fs"] if function == "_wait" else [variables["fut"]])]
        if _is_group(variables.get("self")):
            return [*members, *variables["self"]._tasks]
        if module.startswith(_SYNCHRONISATION):
            self.synchronising.add(task)
            return members
        return [*members, awaited]

    @property
    def only_waits(self) -> bool:
        """Whether the handler can go on only once one of its waits has ended."""
        # Tasks that were not reached may be behind a queue, as those of `as_completed` are, if anyone awaits them.
        if self.synchronising and any(task not in self.seen and _is_awaited(task) for task in self.waiting):
            return not self.busy
        reached = self.threads > 0 or not self.seen.keys().isdisjoint(self.waiting)
        return reached and not self.busy and all(self.seen[task] for task in self.synchronising)


def _is_of_thread(future: asyncio.Future[Any]) -> bool:
    callbacks = getattr(future, "_callbacks", None) or ()
    return any(getattr(callback, "__qualname__", "").startswith("_chain_future.") for callback, _ in callbacks)


def _is_awaited(task: asyncio.Task[Any]) -> bool:
    callbacks = getattr(task, "_callbacks", None) or ()
    return any(getattr(callback, "__module__", None) != exits.__name__ for callback, _ in callbacks)
