"""One worker process of `queuety work`.

It talks to its supervisor over a pipe. It sends `None` once started, or a problem's message and exit code,
and then its health as a `dict`, again and again. Any message it receives asks it to stop, and the pipe closing means
that the supervisor has died.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import signal
import threading
from multiprocessing.connection import Connection
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from queuety_async.cli import loading
from queuety_async.cli.commands import Exit, Problem, reporting

if TYPE_CHECKING:
    from queuety_async import Queuety

_LAST_SECONDS = 3.0
"""How long a process may linger after its runtime has stopped, or its supervisor has died."""
_POLL = 0.05
_HEALTH_CHECK = 1.0


class Plan(NamedTuple):
    application: str
    database: str | None
    queues: tuple[str, ...] | None
    concurrency: int | None
    log_level: str


def _runtime(plan: Plan) -> Queuety:
    from queuety_async import Queuety, SyncQueuety

    found = loading.load(plan.application)
    if isinstance(found, ModuleType):
        # Starting a fresh runtime beside the module's own would serve another database, or lack its `deps`.
        if names := [name for name, value in vars(found).items() if isinstance(value, Queuety)]:
            raise Problem(f"Say which runtime to start: {found.__name__}:{names[0]}.", Exit.USAGE)
        if plan.database is None and any(isinstance(value, SyncQueuety) for value in vars(found).values()):
            raise Problem(
                f"{found.__name__} has only a SyncQueuety. Give its database with --db, or name a Queuety.",
                Exit.USAGE,
            )
        found = Queuety()
    if not isinstance(found, Queuety):
        raise Problem(f"{plan.application!r} is a {type(found).__name__}, not a Queuety.", Exit.USAGE)
    found.configure(database=plan.database, worker=True, concurrency=plan.concurrency, queues=plan.queues)
    return found


def _exit_soon(code: int) -> None:
    """Whatever a handler is still doing. Its step is not lost: another worker runs it again."""
    timer = threading.Timer(_LAST_SECONDS, os._exit, [code])
    timer.daemon = True
    timer.start()


def _listen(supervisor: Connection, stopping: threading.Event) -> None:
    """In a thread, so that even a blocked event loop does not outlive the supervisor."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            supervisor.recv()
            stopping.set()
    stopping.set()
    _exit_soon(1)


async def _until_broken(q: Queuety, supervisor: Connection) -> None:
    """Reports its health. Raises `NotRunning` if the runtime breaks down, so that the process is replaced."""
    from queuety_async import StoreUnavailable

    while True:
        health = await q.health()
        with contextlib.suppress(OSError):
            supervisor.send(health.model_dump())
        if not health.loop:
            with contextlib.suppress(StoreUnavailable):
                await q.workflow_status(0)
        await asyncio.sleep(_HEALTH_CHECK)


async def _serve(q: Queuety, supervisor: Connection, stopping: threading.Event) -> None:
    async with q:
        supervisor.send(None)
        health = asyncio.create_task(_until_broken(q, supervisor))
        while not stopping.is_set() and not health.done():
            await asyncio.sleep(_POLL)
        if not health.cancel():
            health.result()
    _exit_soon(0)


def main(plan: Plan, supervisor: Connection) -> None:
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    threading.Thread(target=_listen, args=(supervisor, stopping), name="queuety-supervisor", daemon=True).start()
    try:
        with reporting():
            q = _runtime(plan)
            if not logging.getLogger("queuety_async").hasHandlers():
                logging.basicConfig(format="%(asctime)s %(process)d %(levelname)s %(name)s: %(message)s")
                logging.getLogger("queuety_async").setLevel(plan.log_level.upper())
            if not stopping.is_set():
                asyncio.run(_serve(q, supervisor, stopping))
    except Problem as problem:
        with contextlib.suppress(OSError):
            supervisor.send((problem.message, problem.exit_code))
        _exit_soon(problem.exit_code)
        raise SystemExit(problem.exit_code) from None
