"""Records: small named documents that runs share, versioned like runs so that one commit covers both."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Final, Generic, NamedTuple, TypeVar, cast

from msgspec import Struct, field

from queuety_async.core.model import codec, lanes
from queuety_async.core.model.accounts import NamedAccount, SharedAccount, Terms

T = TypeVar("T")

CLOCK_SLACK: Final = 5.0
"""A record dated more than this many seconds ahead was written by a clock that ran fast."""

_DECODERS: dict[str, Callable[[str], Any]] = {}


class RecordKind(Generic[T]):
    """One record, or if `name` ends in a colon, all whose names begin so."""

    def __init__(self, name: str, of: type[T]) -> None:
        self.name = name
        _DECODERS[name] = codec.decoder(of)


@dataclass(slots=True, eq=False)
class Record(Generic[T]):
    """`value` is `None` for a record that does not exist; setting it to `None` deletes the record."""

    name: str
    version: int = 0
    """Random rather than counted, so that a record deleted and made again is not mistaken for the old one."""
    stored: tuple[str | None, float | None, float | None] = (None, None, None)
    value: T | None = None
    due: float | None = None
    """When `timers.tick_record` should look at it."""
    closed_until: float | None = None
    """For a shared limit, the time before which nothing queued at it can start. For a schedule, when it was written.

    Every survey finds the records for which this lies ahead, and so those that a fast clock left behind.
    """
    unchanged: Policy | None = None
    """A policy is never changed in place, so while this is the value there is nothing to encode."""

    def restore(self) -> None:
        text, self.due, self.closed_until = self.stored
        self.value = None if text is None else decode_record(self.name, text)
        self.note_stored()

    def note_stored(self) -> None:
        self.unchanged = self.value if isinstance(self.value, Policy) else None


def decode_record(name: str, text: str) -> Any:
    return _DECODERS["".join(name.partition(":")[:2])](text)


class Budget(NamedTuple):
    cost_units: int
    period: float | None
    money: bool = False


class Subscription(Struct, frozen=True):
    """A webhook. `WebhookInfo` says what the fields mean."""

    name: str
    url: str
    secret: str
    events: list[str]
    workflows: list[str] | None
    queue: str | None
    max_attempts: int
    backoff: str | float | tuple[float, ...]
    timeout: float
    disabled_at: float | None = None
    old_secrets: dict[str, float] = field(default_factory=dict)
    """The replaced secrets, each with the time when it stops signing."""

    def still_signing(self, now: float) -> dict[str, float]:
        return {secret: until for secret, until in self.old_secrets.items() if until > now}


class Sweep(NamedTuple):
    """A re-encryption that is under way."""

    key: str
    token: int


class Encryption(Struct, frozen=True, omit_defaults=True):
    secret: str
    """Keys the digests in `hidden`."""
    keys: tuple[str, ...] = ()
    """The ids of the keys that something may be encrypted with."""
    plain: bool = False
    """Something from before encryption may be left."""
    sweep: Sweep | None = None
    """Cleared by any write with another key than its own."""


class Policy(Struct, frozen=True, omit_defaults=True):
    """What binds every process. Every transaction reads it."""

    paused: tuple[str, ...] = ()
    budgets: dict[str, Budget] = field(default_factory=dict)
    """By scope: `queue:<name>` or `group:<name>`."""
    webhooks: dict[str, Subscription] = field(default_factory=dict)
    patterns: dict[str, Terms] = field(default_factory=dict)
    """Of named budgets, such as `tenant:*`."""
    encryption: Encryption | None = None


class Worker(Struct):
    """What a live worker can run."""

    host: str
    pid: int
    started_at: float
    concurrency: int
    queues: list[str] | None
    handlers: list[str]


def lack_among(workers: Iterable[Worker], queue: str, handler: str) -> str | None:
    """Why none of these workers would take a call."""
    able = [worker for worker in workers if handler in worker.handlers]
    if not able:
        return f"No live worker has the handler {handler!r}."
    if queue != lanes.ANY_QUEUE and not any(worker.queues is None or queue in worker.queues for worker in able):
        return f"No live worker that has the handler {handler!r} serves the queue {queue!r}."
    return None


class PostedSignal(Struct, tag="signal"):
    run: int
    name: str
    data: str
    key: str | None
    require_waiting: bool
    at: float


class PostedStart(Struct, tag="start"):
    """Of runs that exist, but have yet to begin and to be known to their parent."""

    runs: list[int]
    parent: int | None


class SetAside(NamedTuple):
    reason: str
    places_freed: bool


NO_POLICY: Final = Policy()

POLICY: Final = RecordKind("policy", Policy)
LIMIT: Final = RecordKind("limit:", SharedAccount)
BUDGET: Final = RecordKind("budget:", NamedAccount)
BUDGET_LINE: Final = RecordKind("budget-line:", bool)
"""Closes the lanes of the calls of one size that wait at a named budget. Its key is `<size>:<budget>`."""
TOP_UP: Final = RecordKind("top-up:", int)
"""What was added to a budget under an idempotency key."""
UNIQUE: Final = RecordKind("unique:", int)
"""The unfinished run that has a unique name."""
DEBOUNCE_MARK: Final = "@"
"""Begins the unique name of debounced runs, which the latest of them holds."""
POSTED: Final[RecordKind[PostedSignal | PostedStart]] = RecordKind("posted:", cast(Any, PostedSignal | PostedStart))
"""What a caller's own transaction has left for a worker to do."""
WORKER: Final = RecordKind("worker:", Worker)
ROSTER: Final = RecordKind("roster", list[str])
"""The ids of the workers, so that a command can find their records. Some may have gone."""
SET_ASIDE: Final = RecordKind("damaged", dict[int, SetAside])
"""The damaged runs that were taken out of their lanes."""
UNREADABLE: Final = RecordKind("damaged:", str)
"""What a damaged record held."""
