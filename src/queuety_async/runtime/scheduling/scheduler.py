"""Which stored work this process takes up next: claims, timers, due records and dead workers' runs.

It keeps the first rank of each lane, learnt from this process's commits and from surveys. One may be stale,
which costs one query that finds nothing.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec import DecodeError

from queuety_async.core.commands import posting, timers, workers
from queuety_async.core.journal import Changes
from queuety_async.core.model import lanes
from queuety_async.core.model.records import POLICY, POSTED, decode_record
from queuety_async.core.model.tx import Slots, Tx
from queuety_async.definition.handlers import REGISTRY
from queuety_async.runtime.functions.bodies import Bodies
from queuety_async.runtime.process import Process
from queuety_async.runtime.scheduling.lane_order import LaneOrder, in_order
from queuety_async.runtime.scheduling.pace import Pace
from queuety_async.store.deciding import Command
from queuety_async.store.interface import Row, Wanted

_ROUND = 128
"""The most runs of one kind taken up in one transaction."""
_FEWEST_ROWS = 3
_NONE_FREE = -(2**30)
"""So far below zero that the slots which finishing handlers give back do not count either."""


class Scheduler:
    def __init__(self, process: Process, bodies: Bodies) -> None:
        self._take_turn = bodies.take_turn
        self._settings = process.settings
        self._store = process.store
        self._slots = process.slots
        self._worker = process.worker
        self._kick = process.writer.kick
        self.active = process.settings.worker
        self._order = LaneOrder(self._serves_route)
        self._pace = Pace(self._kick)
        self.in_company = False
        """Other workers are alive."""
        self._policy = ""
        self.next_timer: int | None = None
        self.records_due: dict[str, float] = {}
        self._written: dict[str, tuple[Any, ...]] = {}
        """The records written here since the last survey began, which that survey may have missed."""
        self._rows_to_ask: dict[str, int] = {}
        """How many rows to ask at a limit: half as many again as it admitted last time."""
        self._asked: list[tuple[Row, Command]] = []
        """The rows that the transaction in hand is to claim from."""
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = 0.0
        self.dead: set[str] = set()
        self.wants_survey = False

    def serves(self, queue: str, handler: str) -> bool:
        queues = self._settings.queues
        return handler in REGISTRY and (queues is None or queue in queues or queue == lanes.ANY_QUEUE)

    def _serves_route(self, route: lanes.Route) -> bool:
        return self.serves(route.queue, route.handler) and lanes.mark(self._worker, route.handler) not in route.limit

    def slots(self, now: float) -> Slots:
        """What this process offers to run."""
        if not self.active:
            return Slots(self._worker, _NONE_FREE)
        free = self._slots.free
        if self.in_company:
            free = min(free, self._pace.room(self._slots.busy))
        slots = Slots(self._worker, free, self.serves, take_turn=self._take_turn)
        self._order.refresh(now)
        if self._order.ranks:
            slots.backlog, slots.backlog_key = self._order.head()
        return slots

    def _timer_due(self, now: float) -> bool:
        return self.next_timer is not None and self.next_timer <= lanes.time_rank(now)

    def has_due_work(self, now: float) -> bool:
        if not self.active:
            return False
        if self.dead or self._timer_due(now) or (self.records_due and min(self.records_due.values()) <= now):
            return True
        return bool(self._order.ranks) and (slots := self.slots(now)).free > 0 and slots.backlog != lanes.NO_RANK

    def _most_at(self, limit: str) -> int:
        return self._rows_to_ask.get(limit, _FEWEST_ROWS)

    async def due_work(self, tx: Tx) -> list[Command]:
        tx.slots = self.slots(tx.now)
        free = min(tx.slots.free, _ROUND)
        turns = self._order.next_turns(free, self._most_at)
        rivals = Counter(turn.priority for turn in turns)
        most = {}
        for turn in turns:
            share = math.ceil(free / rivals[turn.priority]) + 1  # The one more tells where the lane goes on.
            for lane in turn.lanes:
                most[lane] = min(share, self._most_at(lanes.route(lane).limit)) if lane[0] == lanes.LIMITED else share
        wanted = [Wanted(lane, lanes.NO_RANK, count, *self._order.start(lane)) for lane, count in most.items()]
        wanted += [Wanted(lanes.WORKER + worker, lanes.NO_RANK, _ROUND) for worker in self.dead]
        if timers_due := self._timer_due(tx.now):
            wanted.append(Wanted(lanes.TIMER, lanes.time_rank(tx.now), _ROUND, self.next_timer or 0))
        rows = await self._store.due(wanted) if wanted else []

        commands = self._takeovers([row for row in rows if row[0][0] == lanes.WORKER])
        found = in_order([row for row in rows if row[0] in most], turns)
        commands += self._claims(tx, most, found, free, contested=len(turns) > 1)
        ticks = [Command(timers.tick, (row[2],), row[2]) for row in rows if row[0] == lanes.TIMER]
        if timers_due and len(ticks) < _ROUND:
            self.next_timer = None
            self.wants_survey = True
        for name in [name for name, due in self.records_due.items() if due <= tx.now]:
            del self.records_due[name]
            if name.startswith(POSTED.name):  # Before the timers, which a signal may have been in time for.
                commands.append(Command(posting.carry_out, (name,), record=name))
            else:
                ticks.append(Command(timers.tick_record, (name,), record=name))
            self.wants_survey = True
        return commands + ticks

    def _takeovers(self, rows: list[Row]) -> list[Command]:
        commands = [Command(workers.recover, (run, lane[1:]), run) for lane, _, run in rows]
        for worker in self.dead - {row[0][1:] for row in rows}:
            self.dead.remove(worker)
            commands.append(Command(workers.retire, (worker,)))
        return commands

    def _claims(self, tx: Tx, most: dict[str, int], rows: list[Row], free: int, *, contested: bool) -> list[Command]:
        taken: list[Row] = []
        unread = dict(most)
        following, left = {}, []
        at_limit: Counter[str] = Counter()
        full = free <= 0
        for row in rows:
            lane = row[0]
            if lane[0] == lanes.LIMITED and not full:
                at_limit[limit := lanes.route(lane).limit] += 1
                if at_limit[limit] > self._most_at(limit):
                    left.append(row)
                    continue
            (left if full else taken).append(row)
            unread[lane] -= 1
            if not unread[lane]:
                following[lane] = row
            # What stands behind the last row that was read of a lane may come before the next row.
            full = full or len(taken) == free or (not unread[lane] and lane[0] == lanes.READY)
        following |= {row[0]: row for row in reversed(left)}
        for lane in most:
            self._order.move(*following.get(lane, (lane, None)))
        tx.slots.backlog, tx.slots.backlog_key = self._order.head()
        # A run gets one slot, and more for as long as no other is next. Slots that are still left go to any run.
        nexts = [0] * len(taken) if contested else [*(row[1] for row in taken[1:]), lanes.NO_RANK]
        claims: dict[int, Command] = {}
        for (lane, _, run), up_to in zip(taken, nexts, strict=False):
            if run not in claims:
                record = lanes.route(lane).limit if lane[0] != lanes.READY else None
                claims[run] = Command(workers.claim, (run, 1, up_to), run, record=record)
        self._asked = [(row, claims[row[2]]) for row in taken]
        again = [*claims] if len(claims) < free else []
        return [*claims.values(), *(Command(workers.claim, (run, free), run) for run in again)]

    def _note_lane(self, lane: str, rank: int, run: int = 0) -> None:
        if lane == lanes.TIMER:
            self.next_timer = rank if self.next_timer is None else min(rank, self.next_timer)
        elif lane[0] not in (lanes.WORKER, lanes.GATE) and (rank, run) < self._order.start(lane):
            self._order.move(lane, rank, run)

    def _note_record(self, name: str, due: float | None, closed_until: float | None, value: str) -> None:
        if name == POLICY.name and value != self._policy:
            self._policy, paused = value, ()
            with contextlib.suppress(DecodeError, UnicodeDecodeError):  # A damaged policy counts as absent.
                paused = decode_record(name, value or "{}").paused
            self._order.pause(paused)
        self.records_due.pop(name, None)
        if due is not None and (len(self.records_due) < 2 * _ROUND or due < min(self.records_due.values())):
            self.records_due[name] = due
        if closed_until is None:
            self._order.open(name)
        else:
            self._order.close(name, closed_until)

    def committed(self, tx: Tx, changes: Changes) -> None:
        if not self.active:
            return
        if self.in_company and tx.claims:
            self._pace.note(self._slots.busy)
        if self._asked:
            self._review_round(tx, changes)
        for lane, rank, run in changes.lanes_added:
            self._note_lane(lane, rank, run)
        written = [(name, due, until, value) for name, _, value, due, until in changes.record_puts]
        for row in [*written, *[(name, None, None, "") for name in changes.record_deletes]]:
            self._written[row[0]] = row
            self._note_record(*row)
        self.set_alarm(tx.now)

    def _review_round(self, tx: Tx, changes: Changes) -> None:
        asked, self._asked = self._asked, []
        claimed = {run.id for run, _ in tx.claims}
        moved = {row[0] for row in changes.lanes_removed}
        runs_in: dict[str, list[int]] = {}
        for (lane, rank, run_id), command in asked:
            runs_in.setdefault(lane, []).append(run_id)
            if run_id in claimed:
                moved.add(lane)
            elif command.result is False:
                moved.add(lane)
                self._note_lane(lane, rank, run_id)
        admitted: Counter[str] = Counter()
        for lane, runs in runs_in.items():
            limit = tx.records.get(name := lanes.route(lane).limit) if lane[0] == lanes.LIMITED else None
            if limit and limit.closed_until and limit.closed_until > tx.now:
                self._order.close(limit.name, limit.closed_until)
            elif lane not in moved and not (limit and limit.name in tx.reopened):
                self._order.move(lane, None)  # Nothing came of it, so leave it to the next survey and do not spin.
                continue
            for run_id in tx.runs.keys() & runs:
                if (first := tx.runs[run_id].stored_lanes.get(lane)) is not None:
                    self._note_lane(lane, first, run_id)
            if limit:
                admitted[name] += len(claimed.intersection(runs))
        if len(self._rows_to_ask) > _ROUND:
            self._rows_to_ask.clear()
        self._rows_to_ask |= {name: _FEWEST_ROWS + count + count // 2 for name, count in admitted.items()}
        # A key goes to the back with its last call, so only that one counts.
        for lane, rank in reversed({row[0]: row[1] for row, _ in reversed(asked) if row[2] in claimed}.items()):
            self._order.served(lane, rank)

    def abandoned(self) -> None:
        """The transaction was not committed, so what `due_work` crossed off must be found again."""
        for row, _ in self._asked:
            self._note_lane(*row)
        self._asked = []
        self.wants_survey = True

    def begin_survey(self) -> None:
        self.wants_survey = False
        self._written = {}

    def surveyed(self, ranks: Sequence[Row], records: Sequence[Row], now: float) -> None:
        latest = {row[0]: row for row in ((POLICY.name, None, None, ""), *records, *self._written.values())}
        self._order.reconsider(latest)
        self.records_due = {}
        for row in latest.values():
            self._note_record(*row)
        known = self._order.ranks
        news = [(rank, lane) for lane, rank in ranks if rank is not None and rank < known.get(lane, lanes.NO_RANK)]
        for rank, lane in sorted(news):  # New keys join their rings oldest first.
            self._note_lane(lane, rank)
        self.set_alarm(now)
        self._kick()

    def next_time(self, now: float) -> float | None:
        """When something next falls due, as far as is known."""
        times = [*self.records_due.values()]
        if (opening := self._order.next_opening(now)) is not None:
            times.append(opening)
        if self.next_timer is not None:
            times.append(self.next_timer / 1e6)
        return min(times) if times else None

    def set_alarm(self, now: float) -> None:
        at = self.next_time(now) if self.active else None
        if self._alarm and (at != self._alarm_at or self._alarm_at <= now):
            self._alarm.cancel()
            self._alarm = None
        if at is not None and not self._alarm:
            self._alarm_at = at
            self._alarm = asyncio.get_running_loop().call_later(at - now, self._ring)

    def _ring(self) -> None:
        self._alarm = None
        now = self._settings.clock()
        if self._alarm_at > now:  # The loop's clock and ours do not tick together.
            self._alarm = asyncio.get_running_loop().call_later(max(0.001, self._alarm_at - now), self._ring)
        elif not self.has_due_work(now):
            self.set_alarm(now)
        self._kick()
