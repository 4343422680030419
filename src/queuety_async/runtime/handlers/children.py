"""The child processes that run functions with `process=True`.

`anyio.to_process` would discard their output and tracebacks, keep one that leaks, and leave a busy one running after
its worker was killed. `multiprocessing` starts them here, and a socket each carries the calls.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from queuety_async.definition.handlers import Handler, Middleware
from queuety_async.errors import NonRetryable, ProcessDied
from queuety_async.runtime.handlers import child, exceptions
from queuety_async.runtime.handlers.entering import hooks
from queuety_async.runtime.settings import Settings

_TO_IMPORT = 300.0
_BETWEEN_LOOKS = 0.5
"""Seconds. A dead child's socket stays open if a process that it forked has it too."""


class InChildProcess(Exception):
    """The cause of an exception that a child raised. Its message is the traceback there."""


def _how_it_ended(code: int | None) -> str:
    if code is None or code >= 0:
        return f"exited with code {code}. Its standard error may say why"
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    return f"was killed by {name}" + (", perhaps for lack of memory" if name == "SIGKILL" else "")


class Child:
    _request: child.Request

    def __init__(self, most_memory: int | None) -> None:
        import multiprocessing

        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        # Not a fork, which would inherit the worker's threads' locks and its open database.
        starter = multiprocessing.get_context("spawn")
        self._process = starter.Process(target=child.serve, args=(theirs, most_memory), name=child.NAME)
        with theirs:
            self._process.start()
        self._imported: set[str] = set()
        self.usable = True
        self.failure: Exception | None = None
        """Why it could not be prepared. The call raises it, where middleware sees it."""

    def is_alive(self) -> bool:
        return self._process.is_alive()

    async def prepare(self, handler: Handler, around: Sequence[Middleware]) -> None:
        files = {name: getattr(sys.modules.get(name), "__file__", None) for name in handler.modules}
        try:
            pickled = pickle.dumps(hooks(around))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise NonRetryable(f"With process=True, a middleware's `blocking` must be picklable: {error}.") from None
        self._request = child.Request(handler.call.handler, files, pickled, None)
        if handler.call.handler not in self._imported:
            async with asyncio.timeout(_TO_IMPORT):
                await self._ask(self._request)
            self._imported.add(handler.call.handler)

    async def call(self, state: Mapping[str, bytes], extra: Sequence[bytes]) -> Any:
        if self.failure:
            raise self.failure
        if not self.usable and self._socket.fileno() < 0:  # Middleware has called again after a crash or a timeout.
            raise ProcessDied("This attempt's child process has ended. The next attempt gets another.")
        return await self._ask(self._request._replace(arguments=(dict(state), tuple(extra))))

    async def _receive(self, size: int) -> bytearray:
        data = bytearray(size)
        left = memoryview(data)
        while left:
            if not (count := await asyncio.get_running_loop().sock_recv_into(self._socket, left)):
                raise EOFError
            left = left[count:]
        return data

    async def _exchange(self, request: child.Request) -> child.Answer | None:
        try:
            await asyncio.get_running_loop().sock_sendall(self._socket, child.framed(request))
            (size,) = child.LENGTH.unpack(await self._receive(child.LENGTH.size))
            answer: child.Answer = pickle.loads(await self._receive(size))
        except (EOFError, OSError):
            return None
        return answer

    async def _ask(self, request: child.Request) -> Any:
        exchange, answer = asyncio.create_task(self._exchange(request)), None
        try:
            while not (await asyncio.wait([exchange], timeout=_BETWEEN_LOOKS))[0] and self.is_alive():
                pass
            answer = exchange.result() if exchange.done() else None
        finally:
            if answer is None:
                self.kill()
                exchange.cancel()
                await asyncio.wait([exchange])  # The loop must let go of the socket before that is closed.
                self._socket.close()
                while self.is_alive():
                    await asyncio.sleep(0.002)
        if answer is None:
            raise ProcessDied(f"The child process {_how_it_ended(self._process.exitcode)}.")
        self.usable &= not answer.worn
        if answer.traceback is None:
            return pickle.loads(answer.value)
        raise exceptions.rebuild(answer.value) from InChildProcess(answer.traceback)

    def kill(self) -> None:
        """With whatever it has started."""
        self.usable = False
        if sys.platform != "win32" and (pid := self._process.pid):
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        self._process.kill()  # It may not lead a group yet.

    def close(self) -> None:
        if self.is_alive():
            self.kill()
            self._process.join(1)
        self._socket.close()


class Children:
    """They start when first needed, and are used again until they die or leak."""

    def __init__(self, settings: Settings) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self._free = asyncio.Semaphore(settings.processes or cores or 1)
        self._most_memory = settings.process_memory
        self._idle: list[Child] = []
        self._busy: set[Child] = set()

    async def take(self, handler: Handler, around: Sequence[Middleware]) -> Child:
        """One that has imported the handler."""
        await self._free.acquire()
        try:
            while self._idle and not self._idle[-1].is_alive():
                self._idle.pop().close()
            taken = self._idle.pop() if self._idle else Child(self._most_memory)
        except BaseException:
            self._free.release()
            raise
        self._busy.add(taken)
        try:
            await taken.prepare(handler, around)
        except Exception as error:
            taken.usable, taken.failure = False, error  # A failed import may have been left half done.
        except BaseException:
            self.give_back(taken)
            raise
        return taken

    def give_back(self, taken: Child) -> None:
        self._busy.discard(taken)
        self._free.release()
        if taken.usable:
            self._idle.append(taken)
        else:
            taken.close()

    def close(self) -> None:
        for each in self._busy:
            each.kill()
        while self._idle:
            self._idle.pop().close()
