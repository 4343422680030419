"""The transaction through which commands read and change runs. It knows only what it was given."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

from queuety_async.core.model import lanes
from queuety_async.core.model.accounts import NamedAccount
from queuety_async.core.model.errors import Cause
from queuety_async.core.model.events import Event, Op
from queuety_async.core.model.functions import Input, Turn
from queuety_async.core.model.records import BUDGET, NO_POLICY, POLICY, Policy, Record, RecordKind
from queuety_async.core.model.run import Run, Task
from queuety_async.errors import BudgetExceeded, InvalidPayload, WorkflowNotFound
from queuety_async.values import Capacity

P = ParamSpec("P")
T = TypeVar("T")
E = TypeVar("E", bound=Event)
FollowUp: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...]]
ArtifactRow: TypeAlias = tuple[int, str, str, str, str, float, bytes]
"""Run, key, kind, format (json, text or bytes), metadata as JSON, time, content."""
UsageKey: TypeAlias = tuple[str, int, str, str, int]
"""Budget, quarter hour, workflow, model, and 1 if the row counts in totals. See `spending.usage`."""


class Missing(Exception):
    """The command needs these loaded, and should then be run again."""

    def __init__(
        self, runs: Iterable[int] = (), records: Iterable[str] = (), keys: Iterable[str] = (), ids: int = 0
    ) -> None:
        self.runs = runs
        self.records = records
        self.keys = keys
        self.ids = ids


class Failure(Exception):
    """Raised while advancing a run, to fail that run. The transaction goes on."""

    def __init__(self, run: Run, kind: Cause | str, message: str, exception: str | None = None) -> None:
        """`kind` is the engine's own cause, or the name of a handler's exception."""
        self.run = run
        self.kind = kind
        self.message = message
        self.exception = exception
        """For a function's call, as `exceptions.store` gives it."""


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Turn what would fail a run into an error for the caller whose request it was."""
    try:
        yield
    except Failure as failure:
        error = BudgetExceeded if failure.kind is Cause.BUDGET_EXCEEDED else InvalidPayload
        raise error(failure.message) from None


@dataclass(slots=True)
class Slots:
    """What the deciding process offers to run itself, which saves a commit for each claim."""

    worker: str = ""
    free: int = 0
    serves: Callable[[str, str], bool] = lambda queue, handler: False
    backlog: int = lanes.NO_RANK
    """The rank of the call that is next in line for one of these slots."""
    backlog_key: str | None = ""
    """The fairness key of all that waits at that priority, or `None` if there are several."""
    take_turn: Callable[[Run, Input, float], Turn | None] = lambda run, given, now: None
    """Give a function's body its next input, if that can be done at once. Raises `ReplayDiverged`."""


@dataclass(slots=True, eq=False)
class Tx:
    now: float
    random: Random
    capacity: Capacity
    slots: Slots
    known_runs: dict[int, Run]
    known_records: dict[str, Record[Any]]
    absent: set[int] = field(default_factory=set)
    keys: dict[str, int | None] = field(default_factory=dict)
    """The run of each idempotency key that was looked up."""
    ids: deque[int] = field(default_factory=deque)

    runs: dict[int, Run] = field(default_factory=dict)
    """Every run read or changed. The commit succeeds only if none has moved meanwhile."""
    records: dict[str, Record[Any]] = field(default_factory=dict)
    new_keys: list[tuple[str, int]] = field(default_factory=list)
    tags: dict[tuple[int, str], str] = field(default_factory=dict)
    """The new value of each run's tags, by name."""
    artifacts: dict[tuple[int, str], ArtifactRow] = field(default_factory=dict)
    budgets: dict[str, NamedAccount] = field(default_factory=dict)
    """The named budgets that have been brought up to date."""
    usage: dict[UsageKey, list[int]] = field(default_factory=dict)
    """What to add to the ledger's figures."""
    alerts: list[tuple[Run, str, str]] = field(default_factory=list)
    """A run, a named budget that it has run low or empty, and which."""
    refused_signals: list[tuple[int, str, str]] = field(default_factory=list)
    """The run, the name and the error's type of each posted signal that was dropped."""
    offers_owed: set[int] = field(default_factory=set)
    """See `tasks.offer_soon`."""
    deleted: set[int] = field(default_factory=set)
    definitions_unused_since: float | None = None
    claims: list[tuple[Run, Task]] = field(default_factory=list)
    """The tasks this process must start once the commit is through."""
    follow_ups: deque[FollowUp] = field(default_factory=deque)
    deferred: list[tuple[Missing, FollowUp]] = field(default_factory=list)
    reopened: set[str] = field(default_factory=set)
    moves: dict[int, int] = field(default_factory=dict)
    changes: int = 0
    """Rises with each event and follow-up, to show whether a command that raised had changed anything."""
    policy: Policy = NO_POLICY
    in_time: bool = False
    """See `timers.in_time`."""
    apart: bool = False
    """It commits with a caller's own transaction, so it changes no stored run. See `commands.posting`."""
    _covered: set[int] = field(default_factory=set)
    """Owners of caps whose own caps are loaded: those over a run include all that are over them."""

    def open(self) -> None:
        self.policy = self.record(POLICY).value or NO_POLICY

    def set_policy(self, policy: Policy) -> None:
        self.policy = policy
        self.record(POLICY).value = None if policy == NO_POLICY else policy

    def find(self, run_id: int) -> Run | None:
        """The run, with the ancestors whose caps cover it and its named budgets loaded too."""
        run = self.runs.get(run_id)
        if run is None:
            run = self.known_runs.get(run_id)
            if run is None:
                if run_id in self.absent:
                    return None
                raise Missing(runs=[run_id])
            if run.origin.caps and run_id not in self._covered:
                self._need_loaded(run.origin.caps)
                self._covered.update(run.origin.caps)
            if run.origin.budgets:
                self.need_budgets(run.origin.budgets)
            self.runs[run_id] = run
        return None if run_id in self.deleted else run

    def run(self, run_id: int) -> Run:
        run = self.find(run_id)
        if run is None:
            raise WorkflowNotFound(run_id)
        return run

    def need(self, run_ids: Iterable[int]) -> None:
        """Make sure that `find` will not raise for any of these, asking for all that lack at once."""
        wanted = set(run_ids)
        for run_id in [*wanted]:
            if run := self.known_runs.get(run_id):
                wanted.update(run.origin.caps or ())
        self._need_loaded(wanted)

    def _need_loaded(self, wanted: Collection[int]) -> None:
        if lacking := [i for i in wanted if i not in self.known_runs and i not in self.absent and i not in self.runs]:
            raise Missing(runs=lacking)
        self.need_budgets(name for i in wanted if (run := self.known_runs.get(i)) for name in run.origin.budgets or ())

    def need_budgets(self, names: Iterable[str]) -> None:
        self.need_records(BUDGET.name + name for name in names)

    def record(self, kind: RecordKind[T], key: str = "") -> Record[T]:
        return self.record_named(kind.name + key)

    def record_named(self, name: str) -> Record[Any]:
        record = self.known_records.get(name)
        if record is None:
            raise Missing(records=[name])
        self.records[name] = record
        return record

    def need_records(self, names: Iterable[str]) -> None:
        if lacking := [name for name in names if name not in self.known_records]:
            raise Missing(records=lacking)

    def key_owner(self, key: str) -> int | None:
        if key not in self.keys:
            raise Missing(keys=[key])
        return self.keys[key]

    def new_ids(self, count: int) -> list[int]:
        if len(self.ids) < count:
            raise Missing(ids=count)
        return [self.ids.popleft() for _ in range(count)]

    def log(
        self, run: Run, kind: Callable[Concatenate[float, Sequence[Op], P], E], *fields: P.args, **_: P.kwargs
    ) -> E:
        """Journal an event, together with the data changed since the last one."""
        ops = run.data.ops or ()
        if ops:
            run.data.ops = []
        event = kind(self.now, ops, *fields)  # type: ignore[call-arg]
        run.events.append(event)
        self.changes += 1
        return event

    def then(self, function: Callable[Concatenate[Tx, P], object], *args: P.args, **_: P.kwargs) -> None:
        """Run a command after the present one, in this transaction.

        If it has to wait for a load, other commands come first, so it must check that it still applies.
        """
        self.follow_ups.append((function, args))
        self.changes += 1
