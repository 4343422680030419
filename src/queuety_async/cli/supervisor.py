"""The process that `queuety work` leaves in charge. It imports none of the application's code."""

from __future__ import annotations

import contextlib
import multiprocessing
import signal
import threading
import time
from multiprocessing.connection import wait

import click

from queuety_async.cli import probes, worker
from queuety_async.cli.commands import Problem

_POLL = 0.1
_FIRST_DELAY = 0.1
_LONGEST_DELAY = 10.0
_HEALTHY_AFTER = 30.0
"""A worker that has lived this long is restarted at once; otherwise each delay is twice the last."""
_SILENT_AFTER = 5.0
"""A worker reports at least every 3 seconds, unless its event loop is blocked."""


def note(message: str) -> None:
    with contextlib.suppress(OSError):  # Losing the log is no reason to leave the workers unsupervised.
        click.echo(message, err=True)


class _Child:
    def __init__(self, plan: worker.Plan, delay: float = _FIRST_DELAY) -> None:
        # Never forked: each worker imports the application itself, and opens its own connections.
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=worker.main, args=(plan, theirs), name="queuety-worker")
        self.process.start()
        theirs.close()
        self.born = time.monotonic()
        self.delay = delay
        self.started = False
        self.problem: Problem | None = None
        self.restart_at: float | None = None
        self.pid = self.process.pid
        self._reported: tuple[float, probes.Report] | None = None

    def listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while self.pipe.poll():
                if isinstance(message := self.pipe.recv(), dict):
                    self._reported = time.monotonic(), message
                elif message:
                    self.problem = Problem(*message)
                else:
                    self.started = True
                    note(f"Worker {self.process.pid} started.")

    def health(self) -> probes.Report:
        """Called from the threads that serve probes."""
        if self.restart_at is not None:
            return probes.unwell("The worker has died, and is about to be replaced.")
        if not self._reported:
            return probes.unwell("The worker is starting.")
        at, report = self._reported
        if (silence := time.monotonic() - at) > _SILENT_AFTER:
            return probes.unwell(f"The worker's event loop has been blocked for {silence:.0f} s.", loop=False)
        return report

    def ending(self) -> str:
        code = self.process.exitcode or 0
        return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"


class Supervisor:
    def __init__(self, plan: worker.Plan, count: int, changed: threading.Event | None = None) -> None:
        """`changed` is set when the workers should start anew."""
        self._plan = plan
        self._count = count
        self._changed = changed
        self._children: list[_Child] = []
        self._signals = 0
        self._stopping = False

    def run(self) -> None:
        """Returns after a clean stop. Raises `Problem` if the first worker cannot start, or the stop is forced."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        while not self._signals:
            try:
                self._supervise()
            finally:
                self._stop()

    def reports(self) -> list[probes.Report]:
        if self._stopping or not (children := [*self._children]):
            return [probes.unwell("The workers are stopping." if self._stopping else "No worker is running.")]
        return [{"pid": child.pid, **child.health()} for child in children]

    def _is_outdated(self) -> bool:
        return bool(self._changed and self._changed.is_set())

    def _supervise(self) -> None:
        """Until a signal or a changed file."""
        try:
            self._start()
        except Problem as problem:
            if not self._changed:
                raise
            self._children = []
            note(f"{problem.message}\nWaiting for a file to change.")
        while not self._signals and not self._is_outdated():
            self._children[:] = map(self._tend, self._children)
            self._rest()
        if self._changed and not self._signals:
            self._changed.clear()
            note("A file has changed. Restarting once the running handlers have finished, or at the next change.")

    def _on_signal(self, *_: object) -> None:
        self._signals += 1

    def _alive(self) -> list[_Child]:
        return [child for child in self._children if child.process.is_alive()]

    def _rest(self) -> None:
        if alive := self._alive():
            wait([child.process.sentinel for child in alive], _POLL)
        else:
            time.sleep(_POLL)

    def _start(self) -> None:
        """One worker first, so that a mistake is reported once and ends the command."""
        first = _Child(self._plan)
        self._children.append(first)
        while not first.started:
            self._rest()
            alive = first.process.is_alive()
            first.listen()
            if self._signals or self._is_outdated():
                return
            if not alive and not first.started:
                raise first.problem or Problem(f"The first worker {first.ending()} while starting.")
        for _ in range(self._count - 1):
            self._children.append(_Child(self._plan))

    def _tend(self, child: _Child) -> _Child:
        """The child, or its replacement once that is due."""
        alive, now = child.process.is_alive(), time.monotonic()
        child.listen()
        if alive:
            return child
        if child.restart_at is None:
            if now - child.born > _HEALTHY_AFTER:
                child.delay = _FIRST_DELAY
            child.restart_at = now + child.delay
            cause = f" {child.problem.message}" if child.problem else ""
            note(f"Worker {child.process.pid} {child.ending()}; restarting it in {child.delay:g} s.{cause}")
        if now < child.restart_at:
            return child
        replacement = _Child(self._plan, min(2 * child.delay, _LONGEST_DELAY))
        child.pipe.close()
        child.process.close()
        return replacement

    def _stop(self) -> None:
        self._stopping = True
        if self._signals:
            self._signals = 1  # One request may arrive twice: sent to the process, and to its group.
            note("Stopping once the running handlers have finished. Signal again to stop at once.")
        for child in self._children:
            with contextlib.suppress(OSError):
                child.pipe.send("stop")
        while self._alive() and self._signals < 2 and (self._signals or not self._is_outdated()):
            self._rest()
        alive = self._alive()
        for child in alive:
            child.process.kill()
            child.process.join()
        self._children, self._stopping = [], bool(self._signals)
        if alive and self._signals:
            raise Problem("Stopped at once. The steps that were running will run again.")
        if self._changed:
            self._changed.clear()  # The next workers import all that has changed so far.
