"""A run in memory. Its header is small and rewritten by each commit; all that can grow is in `data`."""

from __future__ import annotations

from typing import Any, Final, Literal

from msgspec import Struct, field
from msgspec.structs import astuple

from queuety_async.core.model import codec, lanes
from queuety_async.core.model.accounts import Account, Hold
from queuety_async.core.model.data import Data
from queuety_async.core.model.errors import RunError
from queuety_async.core.model.events import Event, Outcome, Role
from queuety_async.core.model.functions import BodyState
from queuety_async.core.model.history import StateHistory
from queuety_async.core.model.records import BUDGET_LINE
from queuety_async.core.model.spaces import STATE
from queuety_async.core.model.waits import HUMAN_GATES, Wait
from queuety_async.definition.enums import Priority
from queuety_async.definition.models import Definition
from queuety_async.values import Encoded, public
from queuety_async.values.sharing import SharedState

CLEANUP_ROLES = ("undo", "hook")

_AT_BUDGET = lanes.LIMITED + BUDGET_LINE.name
_WAITING = {"signal": "waiting_for_signal", "workflow": "waiting_for_workflows", "timer": "waiting_for_timer"}


class Task(Struct, array_like=True, eq=False, gc=False):
    """One call of a handler that has yet to succeed: what is claimed, retried and timed."""

    id: int
    role: Role
    step: int
    visit: int
    index: int = 0
    """Which branch, edge, compensation or hook."""
    lane: str = ""
    rank: int = 0
    worker: str = ""
    attempt: int = 1
    starts: int = 0
    """How often it was claimed. With the worker's id, this fences results."""
    crashes: int = 0
    due: float | None = None
    declared: int = 0
    """The cost set aside while it runs."""
    reserved: int = 0
    pinned: int = 0
    """How much of `declared` and `reserved` cannot come back before some waiter is served."""
    breach: str | None = None
    limits: dict[str, int] | None = None
    """The shared limits it occupies, with its weight in each."""
    superseded: bool = False
    """Revoked, and its run has since been retried or rewound, or its attempt has already timed out."""
    pinning: bool = False
    """It waits for funds, so what its run's ancestors hold is pinned."""
    parks: int = 0
    furthest: int = 0
    """The most `once` calls and waits that any attempt has got through."""
    forgiven: int = 0
    """The attempts that no longer count as failures, because a later one got further."""
    tried: bool = False
    """It is a suspect, and its handler has begun since it was claimed."""
    on_trial: bool = False
    """It is the suspect that a crash would now be blamed on."""
    blames: int = 0
    behind: bool = False
    """It is idle until an earlier attempt has stopped."""
    hung: bool = False
    """It is revoked, and stands for a thread that has outlived its timeout."""
    call: str = ""
    """For a function's call, its key in `CALLS`."""
    line: str = ""
    """The calls that wait behind it. See `steps.function.calls`."""
    free: bool = False
    """No budget holds it back."""
    needs: int = 0
    """What its handler wanted to reserve when it was parked for a named budget."""
    holds: list[Hold] | None = None
    """Under named budgets: its declared cost, and then its reservations, oldest first."""
    unreserved: int = 0
    """What this start has charged to period budgets outside reservations."""
    queue: str = ""
    """Of a function's call that has begun, for those who read only the header."""
    since: float = 0.0
    """When it began to wait in a lane, if it had to."""
    unsure: int = 0
    """How many starts may have committed a transaction of the application's, with no report on whether they did."""
    stopping: Literal["", "cancel", "crash"] = ""
    """Why it is only to find that out, and not to run again. See `lifecycle.doubts`."""

    @property
    def branch(self) -> int | None:
        return self.index if self.role == "branch" or self.role == "call" else None

    @property
    def awaited_budget(self) -> str | None:
        """The named budget at which it has lined up."""
        return lanes.route(self.lane).limit.split(":", 2)[2] if self.lane.startswith(_AT_BUDGET) else None


class Fan(Struct, array_like=True, gc=False):
    """A fan-out under way."""

    next: int
    total: int
    needed: int


class Origin(Struct, array_like=True, eq=False):
    """What is fixed when a run is dispatched."""

    priority: Priority = Priority.NORMAL
    key: str | None = None
    trace: str | None = None
    caps: list[int] | None = None
    """The ancestors whose tree caps cover this run."""
    queue: str | None = None
    max_attempts: int | None = None
    not_before: float | None = None
    unique: str | None = None
    scheduled_at: float | None = None
    arguments: str | None = None
    """With a key, the digest of a task's or a function's arguments."""
    budgets: list[str] | None = None
    counts_money: bool = False
    """A cap among the limits of its dispatch was given in `usd`."""
    from_state: bool = False
    """A builder's step started it with a state, of which a task or a function takes only the keys that it names."""
    tags: dict[str, str] | None = None
    """Those of its dispatch, over those that its parent then had."""
    fairness_key: str | None = None


class Header(Struct, array_like=True, eq=False):
    """The part of a run that each commit rewrites."""

    outcome: Outcome | None = None
    finished: bool = False
    """Ended, with its compensations and hooks done."""
    paused: bool = False
    held_back: bool = False
    """The current step has not begun, because of a pause or to let other work through."""
    step: int = 0
    visit: int = 0
    turn: int = 0
    """Rises whenever the run moves or is interrupted, so that stale follow-ups can tell."""
    transitions: int = 0
    started: int = 0
    public_bytes: int = 0
    state_bytes: int = 0
    task_count: int = 0
    limits: dict[str, int] = field(default_factory=dict)
    deadline: float | None = None
    wake_at: float | None = None
    """When to try again, if held back or short of funds."""
    error: RunError | None = None
    width: int = 0
    """How many tasks may be claimed at once; 0 is any number."""
    fan: Fan | None = None
    signal_count: int = 0
    unconsumed_signals: int = 0
    unconsumed_bytes: int = 0
    compensated: bool = False
    nested: int | None = None
    tree_live: int = 0
    """Unfinished descendants under this run's tree cap."""
    fan_bytes: int = 0
    """The size of the outputs that the latest fan-out has collected."""
    retried: bool = False
    """Since then, its tasks take their handlers' present options."""
    cost: Account = field(default_factory=Account)
    tree: Account | None = None
    waits: list[Wait] = field(default_factory=list)
    ready: list[Task] = field(default_factory=list)
    idle: list[Task] = field(default_factory=list)
    """Tasks that are backing off, parked, or behind an earlier attempt that has yet to stop."""
    claimed: dict[int, Task] = field(default_factory=dict)
    revoked: dict[int, Task] = field(default_factory=dict)
    """Tasks whose results are no longer wanted but whose handlers may still be running."""
    body: BodyState | None = None
    """Of a workflow function that has begun."""
    added_tags: dict[str, str] | None = None
    place: float = 0.0
    """The time by which its calls are ranked, if not that of its dispatch. See `lifecycle.places`."""
    steps_in_place: int = 0
    calls_in_place: int = 0
    gives_way_at: int | None = None
    """Its count of transitions when a bulk change reached it. See `places.give_way`."""


_STORED: Final = Header.__struct_fields__
decode_header: Final = codec.decoder(Header)
decode_origin: Final = codec.decoder(Origin)


class Run(Header, kw_only=True):
    """A header, with the other columns of its row, its data, and what only this process knows."""

    id: int
    definition: Definition
    origin: Origin
    parent: int | None
    created_at: float
    version: int = 0
    base: int = 1
    """The journal entry to load from: the first, or the last that ends with a snapshot."""
    updated_at: float = 0.0
    ended_at: float | None = None
    data: Data = field(default_factory=Data)
    events: list[Event] = field(default_factory=list)
    stored_head: str = ""
    stored_row: tuple[Any, ...] = ()
    stored_lanes: dict[str, int] = field(default_factory=dict)
    journal_bytes: int = 0
    """Written since `base`."""
    snapshot_at: int = 0
    streak: float = 0.0
    """When it last got a slot by waiting its turn."""
    items: list[Any] | None = None
    """The current fan-out's items, decoded once."""
    shared: SharedState | None = None
    """The state as its branches get it."""
    history: StateHistory | None = None
    """Where the compensations in hand find their states."""

    @property
    def state(self) -> Encoded:
        return self.data.spaces[STATE.name]

    @property
    def output(self) -> Encoded:
        """What a run that has completed gives to those who wait for it."""
        return {"result": self.state.get("result", b"null")} if self.definition.returns else public(self.state)

    @property
    def status(self) -> str:
        if self.outcome:
            return self.outcome
        if self.paused:
            return "paused"
        if self.waits and not self.claimed and not self.ready:
            return _WAITING[self.waits[0].type]
        if self.origin.budgets and self.ready and not self.claimed and self.ready[0].awaited_budget:
            return "waiting_for_budget"
        return "running"

    @property
    def queue(self) -> str:
        return self.origin.queue or self.definition.queue

    @property
    def tags(self) -> dict[str, str]:
        return {**(self.origin.tags or {}), **(self.added_tags or {})}

    @property
    def key_prefix(self) -> str:
        """Of its tasks' idempotency keys. The time keeps them apart between databases that share a service."""
        return f"{self.id}-{int(self.created_at * 1e6):x}-"

    def holds_calls(self) -> bool:
        """Whether its body is stalled, or has yet to hear of its cancel or to check its record after a retry."""
        return bool(self.body and (self.body.stalled or (self.body.waking and (self.outcome or self.retried))))

    def lanes(self) -> dict[str, int]:
        """The rank this run should have in each lane."""
        rows = {}
        for task in (self.claimed | self.revoked if self.revoked else self.claimed).values():
            rows[lanes.WORKER + task.worker] = 0
        if self.waits and (gates := [wait.since for wait in self.waits if wait.gate in HUMAN_GATES]):
            rows[lanes.GATE] = lanes.time_rank(min(gates))
        times = [] if self.deadline is None else [self.deadline]
        if not self.paused:
            if self.wake_at is not None:
                times.append(self.wake_at)
            elif self.ready and not 0 < self.width <= len(self.claimed):
                for task in self.ready:
                    if not (task.call and self.holds_calls()):  # Or it would stand in the way of the runs behind it.
                        rows[task.lane] = min(task.rank, rows.get(task.lane, task.rank))
            if self.ready and (self.tree or self.origin.caps):
                times += [task.due for task in self.ready if task.due is not None]
            if self.waits:
                times += [wait.until for wait in self.waits if wait.until is not None]
            if self.idle:
                times += [task.due for task in self.idle if task.due is not None]
        if times:
            rows[lanes.TIMER] = lanes.time_rank(min(times))
        return rows

    def head(self) -> str:
        """The header as it is stored."""
        return codec.encode(astuple(self)[: len(_STORED)]).decode()

    def restore(self, head: str) -> None:
        """Become the run that a stored header describes."""
        visit = self.visit
        for name, value in zip(_STORED, astuple(decode_header(head)), strict=True):
            setattr(self, name, value)
        if self.visit != visit:
            self.items = None
        self.stored_head, self.stored_lanes, self.events = head, self.lanes(), []
