"""An event loop with no I/O and no clock of its own, on which the same inputs always lead to the same steps.

It is drained from inside the host's loop, which is put aside meanwhile.
"""

from __future__ import annotations

import asyncio
import builtins
import contextlib
import contextvars
import heapq
import itertools
import logging
import sys
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Iterator
from typing import Any, NoReturn, cast

from queuety_async.errors import NotDurable

log = logging.getLogger("queuety_async")

_MOST_CALLBACKS = 5_000_000
"""In one turn. A body that needs more is taken to be spinning."""
_BETWEEN_LOOKS = 100
_ROUNDS_OF_CANCELLING = 50
_ONE_TASK_PER_THREAD = sys.version_info >= (3, 14)


class _Task(asyncio.Task[Any]):
    """asyncio keeps tasks in sets. Hashed by address, their order would differ from one replay to the next."""

    def __init__(self, coroutine: Any, loop: BodyLoop, **options: Any) -> None:
        self._number = next(loop.numbers)
        super().__init__(coroutine, loop=loop, **options)

    def __hash__(self) -> int:
        return self._number


class _Future(asyncio.Future[Any]):
    """Hashed like a task, because it may be in the same sets."""

    def __init__(self, loop: BodyLoop) -> None:
        self._number = next(loop.future_numbers)
        super().__init__(loop=loop)

    def __hash__(self) -> int:
        return self._number


_GATHERING: Any = vars(asyncio.tasks)["_GatheringFuture"]


class _Gathering(_GATHERING):  # type: ignore[misc]
    _number: int

    def __hash__(self) -> int:
        return self._number


def _new_gathering(kind: Any, *_: Any, loop: Any = None) -> Any:
    """`gather` makes its future without asking the loop."""
    if type(loop) is not BodyLoop:
        return asyncio.Future.__new__(kind)
    future = asyncio.Future.__new__(_Gathering)
    future._number = next(loop.future_numbers)
    return future


class Patient(asyncio.Future[Any]):
    """A task that awaits it hears of a cancel only once it is done, unless the body is being dropped."""

    def cancel(self, msg: Any = None) -> bool:
        body = cast(BodyLoop, self.get_loop()).owner
        return (body is None or body.closed) and super().cancel(msg)


class _InOrder(set[Any]):
    def __init__(self, members: Iterable[Any]) -> None:
        self._order = dict.fromkeys(members)
        super().__init__(self._order)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._order)


def _set(*members: Any) -> set[Any]:
    return _InOrder(*members) if members and type(asyncio._get_running_loop()) is BodyLoop else builtins.set(*members)


class _Callback(list[Any]):
    """A function, its arguments, its context and when it is due, with what asyncio's users need of a handle.

    A list, because one is made for each step of each task and a constructor in Python would cost most of that.
    """

    __slots__ = ()

    def cancel(self) -> None:
        self[0] = None

    def cancelled(self) -> bool:
        return self[0] is None

    def when(self) -> float:
        return float(self[3])


class BodyLoop(asyncio.AbstractEventLoop):
    def __init__(self, owner: Any) -> None:
        # `as_completed` starts its coroutines in the order of a set of them, and those cannot be given a hash. So
        # on these loops, and no others, the sets that asyncio.tasks makes keep the order of what they were given.
        if "set" not in vars(asyncio.tasks):
            vars(asyncio.tasks)["set"] = _set
            _GATHERING.__new__ = staticmethod(_new_gathering)
        self.owner = owner
        self.now = 0.0
        self.numbers = itertools.count()
        self.future_numbers = itertools.count()
        self.quiet = False
        self._ready: deque[_Callback] = deque()
        self.timers: list[tuple[float, int, _Callback]] = []
        self._tasks: list[asyncio.Task[Any]] = []
        self._tidy_at = 64

    def time(self) -> float:
        return self.now

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        self._ready.append(
            handle := _Callback((callback, args, contextvars.copy_context() if context is None else context, 0))
        )
        return handle

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        return self.call_at(self.now + delay, callback, *args, context=context)

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        handle = _Callback((callback, args, contextvars.copy_context() if context is None else context, when))
        if when <= self.now:
            self._ready.append(handle)
        elif when < 1e11:  # Any later, and it never comes.
            heapq.heappush(self.timers, (when, next(self.numbers), handle))
        return handle

    def create_future(self) -> asyncio.Future[Any]:
        return _Future(self)

    def create_task(self, coro: Coroutine[Any, Any, Any], **options: Any) -> asyncio.Task[Any]:  # type: ignore[override]
        options.pop("eager_start", None)
        if len(self._tasks) > self._tidy_at:
            self._tasks = [task for task in self._tasks if not task.done()]
            self._tidy_at = 64 + 2 * len(self._tasks)
        self._tasks.append(task := _Task(coro, self, **options))
        return task

    get_debug: Any = bool  # Called for each future, and gives `False` without a frame.

    def get_task_factory(self) -> None:
        return None

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if not self.quiet:
            log.error("In a workflow function: %s", context["message"], exc_info=context.get("exception"))

    def first_timer(self) -> float | None:
        timers = self.timers
        while timers and timers[0][2].cancelled():
            heapq.heappop(timers)
        return timers[0][0] if timers else None

    def fire_timer(self, by: float) -> bool:
        """Make the first timer ready, if it is due by then."""
        if due := self.timers and (when := self.first_timer()) is not None and when <= by:
            self._ready.append(heapq.heappop(self.timers)[2])
        return bool(due)

    def drain(self) -> None:
        """Call from `inside`."""
        for _ in range(_MOST_CALLBACKS // _BETWEEN_LOOKS):
            self._run(_BETWEEN_LOOKS)
            if not self._ready:
                return
            if self._is_only_cancelling():
                self._run(len(self._ready))
                if self._is_only_cancelling():
                    return
        raise NotDurable("The function keeps running without waiting for anything. Poll with asyncio.sleep(seconds).")

    def _is_only_cancelling(self) -> bool:
        """A cancel scope of anyio cancels its tasks over and over until they end, which may take until a later turn."""
        return all(getattr(each[0], "__name__", "") == "_deliver_cancellation" for each in self._ready)

    def _run(self, most: int) -> None:
        ready = self._ready
        for _ in range(most):
            if not ready:
                return
            function, args, context, _ = ready.popleft()
            if function:
                try:
                    context.run(function, *args)
                except SystemExit:
                    pass  # Its task has it as its exception.
                except Exception as error:
                    self.call_exception_handler({"message": "a callback raised.", "exception": error})

    def inside(self, function: Callable[..., None], *args: Any) -> None:
        """Call with this as the running loop. Python 3.14 refuses to enter a task from inside another."""
        host, hooks = asyncio._get_running_loop(), sys.get_asyncgen_hooks()
        task = asyncio.current_task(host) if _ONE_TASK_PER_THREAD and host else None
        if host and task:
            asyncio._leave_task(host, task)
        sys.set_asyncgen_hooks(None, self._close_generator)
        asyncio._set_running_loop(self)
        try:
            function(*args)
        finally:
            asyncio._set_running_loop(host)
            sys.set_asyncgen_hooks(*hooks)
            if host and task:
                asyncio._enter_task(host, task)

    def _close_generator(self, generator: AsyncGenerator[Any, Any]) -> None:
        """One that is collected between turns is left as it is: its `finally` must not run outside the body."""
        if asyncio._get_running_loop() is self:
            self.create_task(generator.aclose())

    def cancel_again(self) -> None:
        """Cancel the running task at its next wait, unless it has by then left the block that had cancelled it."""
        task = asyncio.current_task(self)
        assert task
        requests = task.cancelling()

        def cancel() -> None:
            if task.cancelling() >= requests > 0 and task.cancel():
                task.uncancel()  # It is the same request.

        self.call_soon(cancel)

    def unwind(self) -> None:
        """Cancel every task until it has ended, or is plainly not going to."""
        self.quiet = True
        if not all(task.done() for task in self._tasks):
            self.inside(self._cancel_all)
        for task in self._tasks:
            task._log_destroy_pending = False  # type: ignore[attr-defined]
        self._tasks, self.timers, self.owner = [], [], None

    def _cancel_all(self) -> None:
        for _ in range(_ROUNDS_OF_CANCELLING):
            with contextlib.suppress(NotDurable):
                self.drain()
            if not [task for task in self._tasks if task.cancel()]:
                return


def _refusing(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise NotDurable(
            f"A workflow function cannot use sockets, subprocesses or threads (it called the loop's {name}), because "
            "it is replayed. Move that line into a @task, and await the task."
        )

    return refuse


for _name in vars(asyncio.AbstractEventLoop).keys() - vars(BodyLoop).keys():
    if not _name.startswith("_"):
        setattr(BodyLoop, _name, _refusing(_name))
