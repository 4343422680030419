"""The handlers running in this process, and the slots they take."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Iterator, Mapping
from types import MappingProxyType

from queuety_async.core.commands import workers
from queuety_async.core.lifecycle import cleanup
from queuety_async.core.lifecycle.attempts import Claim, Report
from queuety_async.core.model import codec, memos
from queuety_async.core.model.errors import AttemptError, Cause
from queuety_async.core.model.kinds import KINDS, call_of
from queuety_async.core.model.run import Run, Task
from queuety_async.errors import DamagedData, QueuetyError
from queuety_async.runtime.functions.bodies import Bodies
from queuety_async.runtime.handlers import calls
from queuety_async.runtime.handlers.attempt import CURRENT, Attempt, caller
from queuety_async.runtime.handlers.children import Children
from queuety_async.runtime.handlers.sessions import Sessions
from queuety_async.runtime.handlers.suspects import Suspects
from queuety_async.runtime.handlers.transactions import Transaction
from queuety_async.runtime.process import Process
from queuety_async.runtime.services.telemetry import Telemetry
from queuety_async.store.deciding import Command

log = logging.getLogger("queuety_async")

_FEWEST_HUNG = 32
"""Threads that have outlived their timeouts give their slots back, up to this many or the concurrency if higher."""
_LAST_WORDS = 1.0
"""Seconds that handlers cancelled by `stop` get for their `finally` blocks."""
_DAMAGED_PAUSE = 2.0
_NO_MEMOS: Mapping[str, bytes] = MappingProxyType({})


class Executor:
    def __init__(self, process: Process, telemetry: Telemetry, bodies: Bodies) -> None:
        self._bodies = bodies
        self._process = process
        self._slots = process.slots
        self._telemetry = telemetry
        self._suspects = Suspects()
        self._sessions = Sessions(process)
        self.children = Children(process.settings)
        self.by_run: dict[int, dict[Claim, Attempt]] = {}
        self.versions: dict[int, int] = {}
        """For each of those runs, the version its handlers were last checked against."""
        self.coroutines: dict[asyncio.Task[None], Attempt] = {}
        self.raised: dict[int, BaseException] = {}
        """The exceptions of the attempts that the commit in hand reports, by run."""
        self._hung = 0
        self._emptied: asyncio.Event | None = None

    def is_running(self, run_id: int) -> bool:
        """Whether a handler here has a claim on the run that stood when last seen."""
        return any(not attempt.interrupted for attempt in self.by_run.get(run_id, {}).values())

    def caller(self) -> Attempt | None:
        return caller(self._process)

    def attempts(self) -> Iterator[Attempt]:
        return (attempt for running in [*self.by_run.values()] for attempt in [*running.values()])

    def start(self, run: Run, task: Task) -> None:
        claim = Claim(run.id, task.id, task.starts)
        position = None
        state: Mapping[str, bytes] = run.state
        if revoked := task.id not in run.claimed:  # In the very commit that claimed it.
            arguments: tuple[bytes, ...] = ()
        elif task.role == "undo":
            arguments, position = (), cleanup.past_state(run, task)
        elif task.role == "hook":
            arguments = (codec.encode(run.error and run.error.described()),)
        else:
            step = run.definition.steps[task.step]
            kind = KINDS[step.kind]
            state, arguments = kind.state(run, task), kind.arguments(run, step, task)
        data = run.data
        stored = dict(data.raw(memos.space(task))) if len(data.spaces) > 1 else _NO_MEMOS
        call = call_of(run, task)
        attempt = Attempt(self._process, claim, run, task, call, task.attempt, state, arguments, stored, position)
        if revoked:
            attempt.interrupt("revoked")
        self.by_run.setdefault(run.id, {})[claim] = attempt
        self.versions[run.id] = run.version
        self._slots.busy += 1
        # Not `create_task`: under an eager task factory the handler would start while a commit is being published.
        self.coroutines[asyncio.Task(self._run(attempt), loop=self._process.loop, name="queuety-step")] = attempt

    async def _run(self, attempt: Attempt) -> None:
        CURRENT.set(attempt)
        coroutine = asyncio.current_task(self._process.loop)
        assert coroutine
        attempt.started_at = self._process.settings.clock()
        traced = self._telemetry.enabled and not attempt.interrupted
        detach = self._telemetry.attempt_started(attempt, attempt.started_at) if traced else None
        try:
            if attempt.run.definition.form == "function" and attempt.task.role in ("turn", "step"):
                report = await self._bodies.warm_up(attempt)
            elif maker := calls.handler_of(attempt).transaction:
                attempt.transaction = Transaction(attempt, self._sessions, maker)
                report = await attempt.transaction.perform(
                    lambda: calls.perform(attempt, coroutine, self._suspects, self.children)
                )
            else:
                if attempt.task.stopping:  # A deploy has taken its transaction away.
                    attempt.interrupt("revoked")
                report = await calls.perform(attempt, coroutine, self._suspects, self.children)
                report.sure = True
        finally:
            if detach:
                detach()
            del self.coroutines[coroutine]
        if attempt.threads and not attempt.report:
            await self._outlive(attempt, report)
        else:
            self._report(attempt, report)

    async def _outlive(self, attempt: Attempt, report: Report) -> None:
        """Report an attempt whose thread has outlived its timeout, and then the end of that thread."""
        claim, most = attempt.claim, max(self._process.settings.concurrency, _FEWEST_HUNG)
        if not (await asyncio.wait(attempt.threads, timeout=0))[1]:
            self._report(attempt, report)
            return
        report.hung = True
        self._hung += 1
        log.warning(
            "Step %r of workflow %d has timed out, but its thread cannot be stopped. %d such threads are running%s.",
            *(attempt.step_name, claim.run, self._hung),
            f", and those past {most} keep their slots" if self._hung > most else "",
        )
        if self._hung <= most:
            self._slots.give_back(attempt)
        args = (claim, report, False)
        self._process.writer.submit(Command(workers.report, args, claim.run, lambda _: self._note_raised(attempt)))
        try:
            await asyncio.wait(attempt.threads)
        finally:
            self._hung -= 1
        self._report(attempt, Report("released", error=report.error))

    def _note_raised(self, attempt: Attempt) -> None:
        if attempt.raised:
            self.raised[attempt.claim.run], attempt.raised = attempt.raised, None

    def _report(self, attempt: Attempt, report: Report) -> None:
        if attempt.report is None:
            attempt.report = report
            if attempt.run.definition.form == "job" and not report.hung:
                # It has no next step to keep the slot for, so the commit of its result can claim the next job.
                self._slots.give_back(attempt)
            args = (attempt.claim, report, attempt.holds_slot)
            self._process.writer.submit(Command(workers.report, args, attempt.claim.run, self._retire))

    def _retire(self, command: Command) -> None:
        claim: Claim = command.args[0]
        run_id = claim.run
        running = self.by_run[run_id]
        attempt = running.pop(claim)
        if not running:
            del self.by_run[run_id]
            self.versions.pop(run_id, None)
        self._slots.busy -= attempt.holds_slot
        if attempt.raised:
            self._note_raised(attempt)
        if attempt.transaction and not command.error:
            attempt.transaction.reported(command.args[1])
        if attempt.span:
            self._telemetry.attempt_committed(attempt, self._process.cache.runs.get(run_id, attempt.run))
        if self._emptied and not self.by_run:
            self._emptied.set()
        if command.error:
            self._report_again(command)

    def _report_again(self, refused: Command) -> None:
        """Nobody takes a claim over from a live worker, so one whose report was refused would stand for ever."""
        (claim, report, _), error = refused.args, refused.error
        if isinstance(error, DamagedData):
            again = Command(workers.report, (claim, report, False), claim.run, self._report_again)
            self._process.loop.call_later(_DAMAGED_PAUSE, self._process.writer.submit, again)
        elif error and not isinstance(error, QueuetyError):
            cause = AttemptError(Cause.INTERNAL_ERROR.value, "The attempt's report could not be stored.", "")
            bare = Report("failed", report.started_at, error=cause, retry=False, cause=Cause.INTERNAL_ERROR)
            self._process.writer.submit(Command(workers.report, (claim, bare, False), claim.run))

    def reconcile(self, run: Run | None, run_id: int) -> None:
        """Cancel the handlers whose claims no longer stand."""
        if running := self.by_run.get(run_id):
            self.versions[run_id] = run.version if run else 0
            for claim, attempt in running.items():
                task = run and run.claimed.get(claim.task)
                if not task or task.starts != claim.starts or task.stopping:
                    attempt.interrupt("revoked")

    def slot_lent(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Free the calling handler's slot, if any, while it waits for something that may need one."""
        attempt = self.caller()
        return attempt.slot_lent() if attempt else contextlib.nullcontext()

    async def _wait_until_empty(self, seconds: float) -> None:
        self._emptied = asyncio.Event()
        if self.by_run:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._emptied.wait(), seconds)

    async def drain(self, grace: float) -> None:
        """Let handlers finish, then cancel them, then hand back those that still will not end."""
        await self._wait_until_empty(grace)
        if grace and (unfinished := sum(not attempt.interrupted for attempt in self.attempts())):
            log.warning(
                "Stopping cancels %d handlers that did not finish within shutdown_grace (%g s); they will run again. "
                "A program that only dispatches or inspects should take no work: Queuety(..., worker=False).",
                *(unfinished, grace),
            )
        for attempt in self.attempts():
            attempt.interrupt("stopping")
        await self._wait_until_empty(_LAST_WORDS)
        for attempt in self.attempts():
            self._report(attempt, Report("released"))
        await self._sessions.finish()
