"""Inside a child process: it answers one request at a time, and does not outlive its worker."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import importlib.util
import os
import pickle
import signal
import socket
import struct
import sys
import threading
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from queuety_async.definition.handlers import REGISTRY, Handler
from queuety_async.errors import InvalidPayload, NonRetryable
from queuety_async.runtime.handlers import exceptions
from queuety_async.runtime.handlers.entering import bind, entered
from queuety_async.runtime.handlers.exits import as_failure

NAME = "queuety-child"
LENGTH = struct.Struct("!Q")
"""Each message is a pickle, after its length."""

_MEMORY_GROWTH = 256 * 2**20
_FILES_GROWTH = 128
"""A child that holds this much more than after the first call of each function has a leak, and is replaced."""

_serving = False


class Request(NamedTuple):
    handler: str
    modules: Mapping[str, str | None]
    """Each with its file."""
    hooks: bytes
    arguments: tuple[Mapping[str, bytes], tuple[bytes, ...]] | None
    """`None` only asks for the imports."""


class Answer(NamedTuple):
    value: bytes
    """A pickle, or the stored exception."""
    traceback: str | None
    worn: bool


def framed(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data


def refuse_while_importing() -> None:
    """A child imports the main script. Without a guard it would run the program again, dispatches and all."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.current_process().name == NAME and not _serving:
        raise RuntimeError('With process=True, the script must start its work under `if __name__ == "__main__":`.')


def _end_with_worker(sentinel: int) -> None:
    """The sentinel is a pipe that closes when the worker ends, however it does. The child's own children end too."""
    from multiprocessing.connection import wait

    def watch() -> None:
        wait([sentinel])
        if sys.platform != "win32":
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    if sys.platform != "win32":
        os.setsid()
    if sys.platform == "linux":
        import fcntl

        # The kernel sends the signal, so it arrives even while C code holds the GIL and keeps `watch` from running.
        with contextlib.suppress(OSError):
            fcntl.fcntl(sentinel, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(sentinel, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(sentinel, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=watch, name="queuety-worker-watch", daemon=True).start()


def _limit_memory(most: int | None) -> None:
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(OSError):  # If the machine runs out, the kernel takes this and not the worker.
            Path("/proc/self/oom_score_adj").write_text("1000")
        if most:
            resource.setrlimit(resource.RLIMIT_DATA, (most, resource.getrlimit(resource.RLIMIT_DATA)[1]))


def _held() -> tuple[int, int]:
    """Bytes of memory, and open files."""
    if sys.platform == "win32":
        return 0, 0
    import resource

    try:
        if sys.platform == "linux":
            pages = int(Path("/proc/self/statm").read_bytes().split()[1])
            return pages * resource.getpagesize(), len(os.listdir("/proc/self/fd"))
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, len(os.listdir("/dev/fd"))
    except FileNotFoundError:
        return 0, 0


class _Wear:
    """What a function's first call leaves behind is taken for a cache. What later calls add is a leak."""

    def __init__(self, most: int | None) -> None:
        self._allowed = min(_MEMORY_GROWTH, most // 8 if most else _MEMORY_GROWTH), _FILES_GROWTH
        self._called: set[str] = set()
        self._last, self._leaked = _held(), [0, 0]

    def after(self, handler: str) -> bool:
        before, self._last = self._last, _held()
        if handler in self._called:
            self._leaked = [max(0, n + new - old) for n, new, old in zip(self._leaked, self._last, before, strict=True)]
        self._called.add(handler)
        return any(leaked > allowed for leaked, allowed in zip(self._leaked, self._allowed, strict=True))


def _import(name: str, file: str | None) -> None:
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        spec = file and importlib.util.spec_from_file_location(name, file)
        if not (spec and spec.loader and f"{name}.".startswith(f"{error.name}.")):
            raise
        sys.modules[name] = module = importlib.util.module_from_spec(spec)  # As a test runner loads a file.
        spec.loader.exec_module(module)


def _find(request: Request) -> Handler:
    for name, file in request.modules.items():
        if request.handler not in REGISTRY:
            _import(name, file)
    if request.handler not in REGISTRY:
        raise NonRetryable(
            f"A child process cannot import {request.handler!r}. With process=True, define it at the top of a "
            "module, and not in a notebook, a package's __main__.py or an `if __name__` block."
        )
    return REGISTRY[request.handler]


def _perform(request: Request) -> bytes:
    value = None
    with entered(pickle.loads(request.hooks)):  # First, because the imports may need what a hook sets up.
        handler = _find(request)
        if request.arguments:
            args, kwargs = bind(handler, *request.arguments, None)
            value = handler.function(*args, **kwargs)
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InvalidPayload(f"The result cannot leave its process: {error}. Return plain data or a model.") from None


def _answer(request: Request, wear: _Wear) -> Answer:
    try:
        value, trace, exhausted = _perform(request), None, False
    except BaseException as error:
        value = exceptions.store(as_failure(error) if isinstance(error, SystemExit) else error)
        trace, exhausted = "".join(traceback.format_exception(error)), isinstance(error, MemoryError)
    for stream in (sys.stdout, sys.stderr):  # A child ends by being killed.
        with contextlib.suppress(Exception):
            stream.flush()
    return Answer(value, trace, exhausted or bool(request.arguments and wear.after(request.handler)))


def serve(channel: socket.socket, most_memory: int | None) -> None:
    import multiprocessing

    global _serving
    _serving = True
    worker: Any = multiprocessing.parent_process()
    _end_with_worker(worker.sentinel)
    _limit_memory(most_memory)
    channel.set_inheritable(False)
    # A service manager signals every process, and the worker has its grace period to give.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    if hasattr(os, "register_at_fork"):  # Its own forks can be terminated, as a multiprocessing.Pool expects.
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    with contextlib.suppress(Exception):
        faulthandler.enable()
    wear = _Wear(most_memory)
    with channel.makefile("rb") as requests:
        while header := requests.read(LENGTH.size):
            channel.sendall(framed(_answer(pickle.loads(requests.read(*LENGTH.unpack(header))), wear)))
