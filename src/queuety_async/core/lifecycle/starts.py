"""Creating runs, and beginning the step that a run has come to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from queuety_async.core.lifecycle import tags
from queuety_async.core.model import state
from queuety_async.core.model.events import Dispatched, Started
from queuety_async.core.model.kinds import KINDS
from queuety_async.core.model.records import POSTED, PostedSignal, PostedStart, Record
from queuety_async.core.model.run import Origin, Run
from queuety_async.core.model.spaces import ADOPTED, AFTER, CHILDREN, DEBOUNCED
from queuety_async.core.model.tx import Tx
from queuety_async.core.model.waits import RunsWait, StartAfter, StartAt
from queuety_async.core.spending import budgets, named
from queuety_async.core.waiting import dependencies, waits
from queuety_async.definition.debounce import Debounce
from queuety_async.definition.enums import WaitMode
from queuety_async.definition.models import Definition
from queuety_async.values import Encoded

_LONG_AGO = 365 * 86400.0
_MOVES_PER_TX = 200
"""Steps without handlers complete at once; a loop of them gives way after this many."""


@dataclass(slots=True)
class NewRun:
    """A run to create."""

    definition: Definition
    payload: Encoded
    origin: Origin
    limits: dict[str, int | None] = field(default_factory=dict)
    """Overrides; `None` lifts a limit."""
    after: Sequence[int] = ()
    debounce: Debounce | None = None


def offspring(run: Run) -> list[int]:
    """The nearest descendants, some of which may have been purged."""
    return [*(child for ids in run.data.all(CHILDREN).values() for child in ids), *run.data.ids(ADOPTED)]


def new_child(parent: Run, definition: Definition, payload: Encoded) -> NewRun:
    return NewRun(definition, payload, Origin(definition.priority, trace=parent.origin.trace, from_state=True))


def _without_steering(new: NewRun) -> Encoded:
    """Or a handler that returns `{**state}` would let whoever wrote the payload steer the run."""
    steering = {state.NEXT_STEP, state.EVENT} if new.definition.form == "machine" else {state.NEXT_STEP}
    if new.definition.returns or new.payload.keys().isdisjoint(steering):
        return new.payload
    return {key: value for key, value in new.payload.items() if key not in steering}


def prepare(tx: Tx, new: NewRun, parent: Run | None = None) -> Run:
    """Build a run without an id, or raise `Failure` if its payload is too large. Changes nothing."""
    definition, origin = new.definition, new.origin
    if parent and (parent.tree or parent.origin.caps):
        caps = {*(origin.caps or ()), *(parent.origin.caps or ()), *([parent.id] if parent.tree else ())}
        origin = replace(origin, caps=sorted(caps))
    if origin.budgets:
        named.require(tx, origin.budgets)
    if parent and parent.origin.budgets:
        origin = replace(origin, budgets=[*dict.fromkeys([*parent.origin.budgets, *(origin.budgets or ())])])
    if parent and (parent.origin.tags or parent.added_tags):
        origin = replace(origin, tags=parent.tags | (origin.tags or {}))
    if parent and parent.origin.fairness_key and not origin.fairness_key:
        origin = replace(origin, fairness_key=parent.origin.fairness_key)
    run = Run(id=0, definition=definition, origin=origin, parent=parent.id if parent else None, created_at=tx.now)
    if parent and new.origin.tags:
        tags.check_room(run, {})
    limits = definition.limits.given
    if limits or new.limits:
        budgets.set_limits(run, {name: limit for name, limit in (limits | new.limits).items() if limit is not None})
    state.apply(run, state.check(tx, run, _without_steering(new)))
    for target in new.after:
        run.data.flag(AFTER, target)
    return run


def launch(tx: Tx, runs: Sequence[Run], ids: Sequence[int], parent: Run | None = None) -> None:
    """Add prepared runs to the transaction and begin them at their `step`."""
    for run, run_id in zip(runs, ids, strict=True):
        run.id = run_id
        tx.runs[run_id] = run
        tx.log(run, Dispatched, run.step)
        if run.origin.tags:
            tags.index(tx, run, run.origin.tags)
        run.visit, run.held_back = 1, True
    if tx.apart and ids:
        post(tx, PostedStart([*ids], parent.id if parent else None))
    else:
        set_off(tx, runs, ids, parent)


def post(tx: Tx, what: PostedSignal | PostedStart) -> None:
    """It is dated long ago, so that it is due at once by any worker's clock, and in the order of posting."""
    name = f"{POSTED.name}{tx.random.getrandbits(96):x}"
    tx.records[name] = Record(name, value=what, due=tx.now - _LONG_AGO)


def set_off(tx: Tx, runs: Sequence[Run], ids: Sequence[int], parent: Run | None) -> None:
    """The part of a launch that may change other runs."""
    for run in runs:
        count_in_trees(tx, run, 1)
        if run.held_back and run.wake_at is None:  # A posted run may have been cancelled or resumed since.
            proceed(tx, run)
    if parent and ids:
        parent.data.put(CHILDREN, str(ids[0]), [*ids])
        tx.log(parent, Started, parent.step, ids)


def count_in_trees(tx: Tx, run: Run, change: int) -> None:
    for cap in run.origin.caps or ():
        if (owner := tx.find(cap)) and owner.tree:
            owner.tree_live += change


def proceed(tx: Tx, run: Run) -> None:
    """Have the current step begin."""
    run.turn += 1
    run.held_back = False
    tx.then(_begin, run, run.turn)


def _begin(tx: Tx, run: Run, turn: int) -> None:
    if run.turn != turn:
        return
    moves = tx.moves[run.id] = tx.moves.get(run.id, 0) + 1
    if run.paused or moves > _MOVES_PER_TX:
        run.held_back = True
        run.wake_at = tx.now
    elif run.data.has(AFTER):
        _wait_for_others(tx, run)
    elif run.origin.unique and (calls := run.data.get(DEBOUNCED, "")):
        waits.open_wait(tx, run, StartAt(), (calls.until or tx.now) - tx.now)  # It goes on in `debouncing.time_up`.
    elif (not_before := run.origin.not_before) and not_before > tx.now:
        run.place = not_before
        waits.open_wait(tx, run, StartAt(), not_before - tx.now)
    else:
        definition = run.definition
        if definition.deadline and run.deadline is None:
            run.deadline = tx.now + definition.deadline
        step = definition.steps[run.step]
        KINDS[step.kind].begin(tx, run, step)


def _wait_for_others(tx: Tx, run: Run) -> None:
    ids = run.data.ids(AFTER)
    tx.need(ids)
    # A schedule's buffered tick or a debounced run only keeps out of the way of earlier ones; it needs none of them.
    mode = WaitMode.ALL if run.origin.scheduled_at is None and not run.data.has(DEBOUNCED) else WaitMode.SETTLED
    tx.then(start_if_free, run, dependencies.watch(tx, run, ids, mode, kind=StartAfter))


def start_if_free(tx: Tx, run: Run, wait: RunsWait) -> None:
    """The runs that this one starts after may have ended."""
    if wait in run.waits and (satisfied := dependencies.verdict(wait)) is not None:
        if not satisfied:
            raise dependencies.failure(tx, run, wait)
        waits.close(tx, run, wait, "done")
        run.data.drop(AFTER)
        proceed(tx, run)
