"""Going on from a point in a run's past: in the same run (rewind), or in a new one (fork, replay)."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final

from msgspec import structs

from queuety_async.core.lifecycle import cleanup, endings, retries, starts, tasks, transitions
from queuety_async.core.lifecycle.starts import NewRun
from queuety_async.core.model import state
from queuety_async.core.model.data import Data
from queuety_async.core.model.events import Forked, Paused, Rewound
from queuety_async.core.model.functions import BodyState
from queuety_async.core.model.spaces import COPIED, FORKED, REWOUND, STATE
from queuety_async.core.model.tx import Tx, refusing
from queuety_async.core.spending import budgets
from queuety_async.core.steps import machine
from queuety_async.errors import WorkflowFinished
from queuety_async.values import Encoded

FORK_KEY: Final = "\x1ffork:"
"""Begins the key by which a run's forks are found, so that the original need not change."""


@dataclass(slots=True)
class StartingPoint:
    """Where a new run begins, and what it takes over from another."""

    step: int
    spaces: Mapping[str, Encoded]
    acted: bool = False
    paused: bool = False
    body: BodyState | None = None
    used: Mapping[str, int] = field(default_factory=dict)
    """What it has already used of its budgets, by the names in a status's `budget`."""
    original: int | None = None
    """Of a fork."""


def carried(data: Data) -> dict[str, Encoded]:
    """What later steps rely on besides the state. Compensations are left out: they belong to one run."""
    return {name: dict(values) for name, values in data.spaces.items() if any(each.covers(name) for each in FORKED)}


def rewind(tx: Tx, run_id: int, step: int, past: Data) -> None:
    """Enter `step` again with the data of `past`. Cost, visits and transitions only go forward."""
    run = tx.run(run_id)
    if run.compensated:
        done = "cancelled" if run.outcome == "cancelled" else "compensated"
        raise WorkflowFinished(f"Workflow {run_id} was {done}, so it cannot be rewound. Fork it instead.")
    with refusing():
        # On a stand-in, so that a limit lowered since then refuses the call instead of failing the run.
        state.check(tx, structs.replace(run, data=Data(), public_bytes=0, state_bytes=0), past.spaces[STATE.name])
    budgets.require_caps(tx, run.origin, "rewound")
    if not run.outcome and not run.nested and tasks.has_begun(run):
        cleanup.note_begun(run)
    cleanup.note_rewind(run)
    endings.abandon(tx, run, past)
    retries.reopen(tx, run)
    state.replace(tx, run, past.raw(STATE))
    for space in REWOUND:
        run.data.replace(space.name, past.raw(space))
    tx.log(run, Rewound, step)
    transitions.enter(tx, run, step)


def begin_at(point: StartingPoint, tx: Tx, new_runs: Sequence[NewRun], parent_id: int | None) -> list[int]:
    """A command once given its starting point. Create the one run, part of the way through."""
    (new,) = new_runs
    parent = tx.find(parent_id) if parent_id else None
    tx.need(new.origin.caps or ())
    budgets.require_caps(tx, new.origin, "forked")
    with refusing():
        run = starts.prepare(tx, new, parent)
    ids = tx.new_ids(1)
    for name, values in point.spaces.items():
        run.data.replace(name, values)
    run.data.flag(COPIED)
    if point.acted:
        machine.note_acted(run)
    run.step, run.paused, run.body = point.step, point.paused, copy.copy(point.body)
    run.transitions = point.used.get("transitions", 0)
    run.started = point.used.get("started_workflows", 0)
    run.cost.spent = point.used.get("cost_units", 0)
    if run.tree:
        run.tree.spent = point.used.get("tree_cost_units", run.cost.spent)
    starts.launch(tx, [run], ids, parent)
    if point.original:
        tx.log(run, Forked, point.original)
        tx.new_keys.append((f"{FORK_KEY}{point.original}:{run.id}", run.id))
    if run.paused:
        tx.log(run, Paused)
    elif run.step == len(run.definition.steps):
        endings.end(tx, run, "completed")
    return ids
