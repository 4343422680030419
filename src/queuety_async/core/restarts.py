"""Going on from a point in a run's past: in the same run (rewind), or in a new one (fork, replay)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from queuety_async.core import budgets, cleanup, control, dependencies, dispatch, effects, flow, state
from queuety_async.core.data import STATE, Data
from queuety_async.core.dispatch import Order
from queuety_async.core.run import Origin, Run
from queuety_async.core.steps import machine, repeat, start
from queuety_async.core.tx import Tx, refusing
from queuety_async.errors import WorkflowFinished
from queuety_async.values import Encoded

_CARRIED = (state.PRUNING, dependencies.GROUPS, repeat.LAPS)


@dataclass(slots=True)
class Outset:
    """Where a new run begins, and what it takes over from another."""

    step: int
    spaces: Mapping[str, Encoded]
    acted: bool = False
    paused: bool = False
    used: Mapping[str, int] = field(default_factory=dict)
    """What it has already used of its budgets, by the names in a status's `budget`."""


def carried(data: Data) -> dict[str, Encoded]:
    """What later steps rely on besides the state. Compensations are left out: they belong to one run."""
    return {
        name: dict(space)
        for name, space in data.spaces.items()
        if name in (*_CARRIED, start.COLLECTED) or name.startswith(start.STARTED)
    }


def acted(data: Data) -> bool:
    """Whether a machine's state already holds the output of its action, and it has only to wait for an event."""
    return [*data.space(machine.VISIT)] == ["acted"]


def _set_spaces(run: Run, spaces: Mapping[str, Encoded]) -> None:
    for name, space in spaces.items():
        run.data.drop(name)
        for key, value in space.items():
            run.data.put(name, key, value)


def rewind(tx: Tx, run_id: int, step: int, past: Data) -> None:
    """Command: enter `step` again with the data of `past`. Cost, visits and transitions only go forward."""
    run = tx.run(run_id)
    if run.compensated:
        done = "cancelled" if run.outcome == "cancelled" else "compensated"
        raise WorkflowFinished(f"Workflow {run_id} was {done}, so it cannot be rewound. Fork it instead.")
    with refusing():
        # On a stand-in, so that a limit lowered since then refuses the call instead of failing the run.
        state.weigh(tx, Run(0, run.definition, Origin(), None, tx.now, limits=run.limits), past.spaces[STATE])
    budgets.require_caps(tx, run.origin, "rewound")
    dependencies.abandon(tx, run, past)
    control.reopen(tx, run)
    state.replace(tx, run, past.spaces[STATE])
    # The runs it started stay its own, so what it knows about them is not rewound.
    rewound = (*_CARRIED, start.COLLECTED, cleanup.UNDO, cleanup.FAILURES, effects.PROGRESS)
    _set_spaces(run, {name: past.spaces.get(name, {}) for name in rewound})
    tx.log(run, "rewound", step)
    flow.enter(tx, run, step)


def begin_at(outset: Outset, tx: Tx, orders: Sequence[Order], parent_id: int | None) -> list[int]:
    """Command, once given its `outset`: create the run of the one order, part of the way through."""
    (order,) = orders
    parent = tx.find(parent_id) if parent_id else None
    tx.need(order.origin.caps or ())
    budgets.require_caps(tx, order.origin, "forked")
    with refusing():
        run = dispatch.prepare(tx, order, parent)
    ids = tx.new_ids(1)
    _set_spaces(run, {**outset.spaces, dependencies.COPIED: {"": b"1"}})
    if outset.acted:
        run.data.put(machine.VISIT, "acted", b"1")
    run.step, run.paused = outset.step, outset.paused
    run.transitions = outset.used.get("transitions", 0)
    run.started = outset.used.get("started_workflows", 0)
    run.cost.spent = outset.used.get("cost_units", 0)
    if run.tree:
        run.tree.spent = outset.used.get("tree_cost_units", run.cost.spent)
    dispatch.launch(tx, [run], ids, parent)
    if run.paused:
        tx.log(run, "paused")
    return ids
