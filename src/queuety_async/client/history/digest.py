"""What a run's whole history comes to, which no one page of its timeline can tell."""

from __future__ import annotations

from collections import Counter

from queuety_async.client.history import past
from queuety_async.client.history.folding import Fold, folded
from queuety_async.client.history.timeline import TimelineEvent, Translator
from queuety_async.client.model import Model
from queuety_async.client.runs.inspecting import load
from queuety_async.core.model.events import Attempted, Charged, Event, Forked, Retried, Rewound, Stepped
from queuety_async.runtime.engine import Engine
from queuety_async.store.queries import runs as queries

_FAILURES = 10


class WorkflowDigest(Model):
    """A run's history in figures."""

    moves: dict[tuple[int, int], int]
    """How often it went from one step to another, by their indexes."""
    charged: dict[str, int]
    """What each attempt charged or forfeited beside its declared cost, by the cursor of its event."""
    charging: dict[int | None, int]
    """The same for the attempts that have not ended, by branch."""
    failures: list[TimelineEvent]
    """The last 10 attempts that failed, and that no later attempt or retry has made good. Newest first."""
    failed: int
    """How many of those there are."""
    forked_from: int | None
    forks: list[int]
    """Those that are still stored, oldest first."""


class _Digest(Fold):
    """It keeps places and figures, and none of a user's values."""

    def __init__(self, first: int) -> None:
        super().__init__(first)
        self.moves: Counter[tuple[int, int]] = Counter()
        self.charged: Counter[str] = Counter()
        self.charging: Counter[tuple[int, int | None]] = Counter()
        self.failures: dict[tuple[int, str, int | None], past.Position] = {}
        self.original: int | None = None

    def take(self, seq: int, events: list[Event]) -> None:
        ended: dict[tuple[int, int | None], int] = {}
        for index, event in enumerate(events):
            if type(event) is Attempted:
                ended[event.visit, event.branch] = index
                if units := self.charging.pop((event.visit, event.branch), 0):
                    self.charged[f"{seq}-{index}"] = units
                task = (event.visit, event.role, event.branch)
                if event.outcome in ("ok", "failed"):
                    self.failures.pop(task, None)
                if event.outcome == "failed":
                    self.failures[task] = (seq, index)
            elif type(event) is Stepped:
                self.moves[event.step, event.next] += 1
            elif type(event) is Charged:
                place = (event.visit, event.branch)
                if event.forfeited and place in ended:  # What an attempt left reserved is journalled after its end.
                    self.charged[f"{seq}-{ended[place]}"] += event.cost_units
                else:
                    self.charging[place] += event.cost_units
            elif type(event) is Forked:
                self.original = event.original
            elif type(event) in (Retried, Rewound):
                self.failures.clear()


async def workflow_digest(engine: Engine, workflow_id: int) -> WorkflowDigest:
    """The run's moves, charges, failures and forks. Raises `WorkflowNotFound` or `DamagedData`.

    It reads the whole journal, and when asked about the same run again soon, only what is new.
    """
    run = await load(engine, workflow_id, data=False)
    fold = await folded(engine, run, _Digest)
    digest = WorkflowDigest.model_construct(
        moves=dict(fold.moves),
        charged=dict(fold.charged),
        charging={branch: units for (visit, branch), units in fold.charging.items() if visit == run.visit},
        failures=[],
        failed=len(fold.failures),
        forked_from=fold.original,
        forks=await queries.forks(engine.reader.fetch, run.id),
    )
    for seq, index in [*fold.failures.values()][: -_FAILURES - 1 : -1]:
        async for _, entry in engine.reader.entries(run.id, seq, seq):
            event = past.decoded(run.id, entry)[index]
            event.ops = ()
            digest.failures.append(Translator(run.definition).translate((seq, index), event))
    return digest
