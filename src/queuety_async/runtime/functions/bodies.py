"""The bodies that are warm in this process. One is only a copy of what the record says, so any may be dropped.

A body takes its turn while the commit of its input is being decided, so that a result and the operations that follow
from it are one commit. If that commit is refused, the body is dropped.
"""

from __future__ import annotations

import asyncio
import time
from collections import OrderedDict
from collections.abc import Mapping

from queuety_async.core.lifecycle.attempts import Report
from queuety_async.core.model.errors import AttemptError, Cause
from queuety_async.core.model.functions import FAULT, Input, Turn
from queuety_async.core.model.run import Run
from queuety_async.core.model.tx import Tx
from queuety_async.definition.handlers import REGISTRY
from queuety_async.errors import ReplayDiverged
from queuety_async.runtime.functions.body import Body
from queuety_async.runtime.handlers.attempt import Attempt
from queuety_async.runtime.settings import Settings

_MOST_PARKED = 1024
_REPLAYED_IN_LINE = 128
"""A body that is further behind than this catches up in a task of its own, where it holds up no commit."""
_SLICE = 0.005
"""Seconds of replay between two turns of the host's loop."""


class Bodies:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._warm: OrderedDict[int, Body] = OrderedDict()
        self._uncommitted: set[int] = set()
        self.running: Body | None = None
        self.raised: dict[int, BaseException] = {}
        """What left the bodies that the commit in hand ends."""

    def _body_of(self, run: Run) -> Body:
        assert run.body
        body = self._warm.pop(run.id, None)
        if body:
            fits = body.identity == (run.visit, run.body.epoch) and body.position <= run.body.seen
            if fits and REGISTRY.get(body.handler.call.handler) is body.handler:
                return body
            body.drop()
        return Body(run, self._settings)

    def take_turn(self, run: Run, given: Input, now: float) -> Turn | None:
        assert run.body
        body = self._body_of(run)
        if run.body.seen - body.position > _REPLAYED_IN_LINE:
            self._warm[run.id] = body
            return None
        self.running = body
        try:
            while body.position < run.body.seen:
                body.replay(run)
            turn = body.live(run, given, now)
            if self._settings.verify_replay:
                self._verify(run, body, now, turn)
        except BaseException:
            body.drop()
            raise
        finally:
            self.running = None
        if turn.ending:
            body.drop()
            if body.error:
                self.raised[run.id] = body.error
        else:
            self._warm[run.id] = body
            self._uncommitted.add(run.id)
        return turn

    def _verify(self, run: Run, body: Body, now: float, turn: Turn) -> None:
        """A second coroutine, which replays the record, must do all that the first has done."""
        assert run.body
        twin = body.twin = body.twin or Body(run, self._settings)
        while twin.position < run.body.seen:
            twin.replay(run)
        twin.repeat(run, now, turn)

    async def warm_up(self, attempt: Attempt) -> Report:
        """The task for a turn: bring the body up to where the record ends. Its commit takes the turn."""
        run = attempt.run
        if not run.body or run.body.over:
            return Report("ok", attempt.started_at)
        body = self._body_of(run)
        try:
            await catch_up(body, run)
        except ReplayDiverged as error:
            body.drop()
            described = AttemptError(Cause.REPLAY_DIVERGED.value, str(error))
            return Report("failed", attempt.started_at, error=described, retry=False, cause=Cause.REPLAY_DIVERGED)
        self._forget(run.id)
        self._warm[run.id] = body
        return Report("ok", attempt.started_at)

    def _forget(self, run_id: int) -> None:
        if body := self._warm.pop(run_id, None):
            body.drop()

    def forget_uncommitted(self) -> None:
        while self._uncommitted:
            self._forget(self._uncommitted.pop())

    def committed(self, tx: Tx) -> None:
        self._uncommitted.clear()
        self.raised.clear()
        if self._warm:
            for run_id in self._warm.keys() & tx.runs.keys():
                if (state := tx.runs[run_id].body) is None or state.over:
                    self._forget(run_id)
            for run_id in tx.absent:
                self._forget(run_id)
            while len(self._warm) > max(0, _MOST_PARKED + self._settings.concurrency):
                self._forget(next(iter(self._warm)))

    def close(self) -> None:
        for run_id in [*self._warm]:
            self._forget(run_id)


async def catch_up(body: Body, run: Run, seen: int | None = None) -> None:
    """Replay without stalling the host's loop. It gives up if the record is rewritten meanwhile."""
    pause_at = time.perf_counter() + _SLICE
    while (
        (state := run.body)
        and body.identity == (run.visit, state.epoch)
        and body.position < (state.seen if seen is None else seen)
    ):
        body.replay(run)
        if time.perf_counter() > pause_at:
            await asyncio.sleep(0)
            pause_at = time.perf_counter() + _SLICE


async def differences(run: Run, settings: Settings, accepted: Mapping[str, int]) -> tuple[list[str], str | None]:
    """Replay a private copy of a run. Returns the differences that are accepted, and the first that is not."""
    assert run.body
    body, fault = Body(run, settings), run.data.get(FAULT)
    body.accepted = {**body.accepted, **accepted}
    try:
        await catch_up(body, run, min(fault.turn, run.body.seen) if fault and run.body.over else None)
        if not run.body.over:
            body.rehearse(run)
    except ReplayDiverged as error:
        return body.differences, str(error)
    finally:
        body.drop()
    return body.differences, None
