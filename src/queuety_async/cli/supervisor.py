"""The process that `queuety work` leaves in charge. It imports none of the application's code."""

from __future__ import annotations

import contextlib
import multiprocessing
import signal
import time
from multiprocessing.connection import wait

import click

from queuety_async.cli import worker
from queuety_async.cli.commands import Problem

_POLL = 0.1
_FIRST_DELAY = 0.1
_LONGEST_DELAY = 10.0
_HEALTHY_AFTER = 30.0
"""A worker that has lived this long is restarted at once; otherwise each delay is twice the last."""


def _note(message: str) -> None:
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

    def listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while self.pipe.poll():
                if message := self.pipe.recv():
                    self.problem = Problem(*message)
                else:
                    self.started = True
                    _note(f"Worker {self.process.pid} started.")

    def ending(self) -> str:
        code = self.process.exitcode or 0
        return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"


class Supervisor:
    def __init__(self, plan: worker.Plan, count: int) -> None:
        self._plan = plan
        self._count = count
        self._children: list[_Child] = []
        self._signals = 0

    def run(self) -> None:
        """Returns after a clean stop. Raises `Problem` if the first worker cannot start, or the stop is forced."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        try:
            self._start()
            while not self._signals:
                self._children[:] = map(self._tend, self._children)
                self._rest()
        finally:
            self._stop()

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
            if self._signals:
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
            _note(f"Worker {child.process.pid} {child.ending()}; restarting it in {child.delay:g} s.{cause}")
        if now < child.restart_at:
            return child
        replacement = _Child(self._plan, min(2 * child.delay, _LONGEST_DELAY))
        child.pipe.close()
        child.process.close()
        return replacement

    def _stop(self) -> None:
        if self._signals:
            self._signals = 1  # One request may arrive twice: sent to the process, and to its group.
            _note("Stopping once the running handlers have finished. Signal again to stop at once.")
        for child in self._children:
            with contextlib.suppress(OSError):
                child.pipe.send("stop")
        while self._alive() and self._signals < 2:
            self._rest()
        if alive := self._alive():
            for child in alive:
                child.process.kill()
                child.process.join()
            raise Problem("Stopped at once. The steps that were running will run again.")
