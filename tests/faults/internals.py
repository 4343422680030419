"""What the simulation and the chaos run need that the public API does not give. `planted` and `store` have the rest."""

import contextlib
import sys
import time
import uuid
from random import Random
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

from queuety_async import Queuety, ReplayDiverged
from queuety_async.core import journal
from queuety_async.core.commands import control
from queuety_async.core.model.functions import INPUTS, Returned
from queuety_async.core.model.spaces import COPIED
from queuety_async.core.steps.function import calls, turns
from queuety_async.definition.handlers import REGISTRY
from queuety_async.runtime import engine
from queuety_async.runtime.functions import bodies
from queuety_async.runtime.functions.body import Body
from queuety_async.store import borrowed, cache, writer
from queuety_async.store.encryption import enrolling
from queuety_async.values import decode, decode_mapping, keyring

GARBAGE = "{garbage"
MOST_CACHED = 3
SQUEEZES = {
    "frequent snapshots": (journal, {"_SNAPSHOT_FLOOR": 300, "_SNAPSHOT_RATIO": 1}),
    "small cache": (cache, {"_MOST_RUNS": MOST_CACHED, "_FEWEST_RUNS": 1, "_ROOMY": 2, "_MOST_RECORDS": 4}),
    "cold bodies": (bodies, {"_MOST_PARKED": 0}),
    "slow replays": (bodies, {"_REPLAYED_IN_LINE": 2, "_SLICE": -1}),
    "few lines": (calls, {"_MOST_LINES": 1}),
    "few turns": (turns, {"_TURNS_PER_TX": 2}),
}
"""Thresholds, lowered so that a handful of small runs pass them."""

UNFINISHED = "SELECT id, status FROM queuety_runs WHERE ended_at IS NULL ORDER BY id"
ANYTHING_OPEN = """
    SELECT 1 FROM queuety_runs WHERE ended_at IS NULL UNION SELECT 1 FROM queuety_lanes
    UNION SELECT 1 FROM queuety_records WHERE name LIKE 'schedule:%' OR name = 'damaged'"""


class Runtime(Queuety):
    """A runtime on a given store, which can die on the spot."""

    def __init__(self, store, **options):
        self.store = store
        super().__init__(**options)

    def _make_store(self):
        return self.store

    def die(self):
        self._started._supervisor.cancel()

    def cached_runs(self):
        return len(self._engine.cache.runs)


@contextlib.contextmanager
def determined(loop, random, squeezes):
    """Give the engine the loop's clocks and seeded randomness, and no watchdog thread."""
    modules = {
        time: SimpleNamespace(
            time=loop.wall_clock, monotonic=loop.time, thread_time=lambda: 0.0, perf_counter=loop.time
        ),
        uuid: SimpleNamespace(uuid4=lambda: uuid.UUID(int=random.getrandbits(128))),
    }
    stand_ins = {
        "random": SimpleNamespace(Random=lambda: Random(random.random())),
        "Watchdog": lambda *_: SimpleNamespace(stop=lambda: None),
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(REGISTRY))  # What one seed registers, the next must not see.
        for module, values in [
            (engine, stand_ins),
            (borrowed, {"random": stand_ins["random"]}),
            (writer, {"_REVIEW_EVERY": 5}),
            *map(SQUEEZES.get, squeezes),
        ]:
            stack.enter_context(mock.patch.multiple(module, **values))
        for module in (keyring, enrolling):
            stack.enter_context(mock.patch.object(module, "urandom", Random(0).randbytes))
        for name, module in [*sys.modules.items()]:
            for real, stand_in in modules.items() if name.startswith("queuety_async.") else ():
                if vars(module).get(real.__name__) is real:
                    stack.enter_context(mock.patch.object(module, real.__name__, stand_in))
        yield


def read(q, sql, *parameters):
    return q._engine.store.read(sql, *parameters)


def worker_id(q):
    return q._engine.worker


def claim_version(ctx):
    return ctx._attempt.run.version


def admission(ctx):
    """The handler was admitted at some moment between these two."""
    return ctx._attempt.run.updated_at, ctx._attempt.process.settings.clock()


def bad_command(q, run_id):
    """A command with a bug: it raises after it has paused the run."""

    def command(tx):
        control.pause(tx, run_id)
        raise ZeroDivisionError

    return q._engine.writer.call(run_id, command)


class Hidden(NamedTuple):
    form: str
    kinds: dict
    """Of the steps, by name."""
    declared_limits: dict
    state: dict
    """With its private keys."""
    caps: list
    tick: float | None
    from_snapshot: bool
    kept: list
    """Waits, tasks and funds that it has not given up."""
    tree_live: int
    copied: bool
    replayed: object
    """What a completed function returns when it is given its recorded inputs again."""


def _replayed(run, settings):
    if not (run.body and run.outcome == "completed" and run.data.has(INPUTS)):
        return None
    body = Body(run, settings)
    try:
        while body.position < run.body.seen:
            body.replay(run)
    except ReplayDiverged as error:  # A replay does not expect to reach the end.
        return decode(body.turn.ending.value) if isinstance(body.turn.ending, Returned) else str(error)
    finally:
        body.drop()
    return "no end"


async def hidden(q, ids):
    found = {}
    for run in (await q._engine.reader.runs(ids, {})).values():
        funds = [
            ledger for ledger in (run.cost, run.tree) if ledger and (ledger.held or ledger.declared or ledger.pinned)
        ]
        found[run.id] = Hidden(
            run.definition.form,
            {step.name: step.kind for step in run.definition.steps},
            run.definition.limits.given,
            decode_mapping(run.state),
            run.origin.caps or [],
            run.origin.scheduled_at,
            run.base > 1,
            [*filter(None, (run.waits, run.ready, run.idle, run.claimed, run.revoked, funds))],
            run.tree_live,
            run.data.has(COPIED),
            _replayed(run, q._engine.settings),
        )
    return found


async def failures(q):
    """The index of failed runs."""
    rows = await read(q, "SELECT run, error_type, step FROM queuety_failures")
    return {run: (error_type, step) for run, error_type, step in rows}


async def leftovers(q):
    """The rows that should have gone with the last run."""
    records = await read(q, "SELECT name, value FROM queuety_records WHERE name LIKE 'limit:%' OR name LIKE 'unique:%'")
    in_use = [
        name
        for name, value in records
        if name.startswith("unique:") or (value != GARBAGE and decode(value).get("held"))
    ]
    return [*await read(q, "SELECT lane, run FROM queuety_lanes"), *in_use]
