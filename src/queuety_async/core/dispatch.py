"""Creating runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Final

from pydantic_core import from_json, to_json

from queuety_async.core import budgets, flow, state
from queuety_async.core.run import Ledger, Origin, Run
from queuety_async.core.steps import machine
from queuety_async.core.tx import Missing, Tx, refusing
from queuety_async.definition.handlers import REGISTRY
from queuety_async.definition.models import Definition
from queuety_async.errors import KeyConflict
from queuety_async.values import Encoded

CHILDREN: Final = "children"
"""Lists of the ids of the runs this one started."""
ADOPTED: Final = "adopted"
"""The ids, as keys, of the descendants whose own parents were purged."""

_JOB_FORMS = ("job", "named_job")


@dataclass(slots=True)
class Order:
    """A run to create."""

    definition: Definition
    payload: Encoded
    origin: Origin
    limits: dict[str, int | None] = field(default_factory=dict)
    """Overrides; `None` lifts a limit."""
    after: Sequence[int] = ()


def offspring(run: Run) -> list[int]:
    """The nearest descendants, some of which may have been purged."""
    started = [child for ids in run.data.space(CHILDREN).values() for child in from_json(ids)]
    return [*started, *map(int, run.data.space(ADOPTED))]


def child_order(parent: Run, definition: Definition, payload: Encoded) -> Order:
    return Order(definition, payload, Origin(definition.priority, trace=parent.origin.trace))


def _without_steering(order: Order) -> Encoded:
    """Or a handler that returns `{**state}` would let whoever wrote the payload steer the run."""
    steering = {flow.NEXT_STEP, machine.EVENT} if order.definition.form == "machine" else {flow.NEXT_STEP}
    if order.payload.keys().isdisjoint(steering):
        return order.payload
    return {key: value for key, value in order.payload.items() if key not in steering}


def prepare(tx: Tx, order: Order, parent: Run | None = None) -> Run:
    """Build a run without an id, or raise `Failure` if its payload is too large. Changes nothing."""
    definition, origin = order.definition, order.origin
    if parent and (parent.tree or parent.origin.caps):
        caps = {*(origin.caps or ()), *(parent.origin.caps or ()), *([parent.id] if parent.tree else ())}
        origin = dataclasses.replace(origin, caps=sorted(caps))
    run = Run(0, definition, origin, parent.id if parent else None, tx.now)
    limits = definition.limits.given
    run.limits = {k: v for k, v in (limits | order.limits).items() if v is not None} if order.limits else limits
    if budgets.TREE_LIMIT in run.limits:
        run.tree = Ledger()
    state.apply(run, state.weigh(tx, run, _without_steering(order)))
    for target in order.after:
        run.data.put(flow.AFTER, str(target), b"1")
    return run


def launch(tx: Tx, runs: Sequence[Run], ids: Sequence[int], parent: Run | None = None) -> None:
    """Add prepared runs to the transaction and begin them at their `step`."""
    for run, run_id in zip(runs, ids, strict=True):
        run.id = run_id
        tx.runs[run_id] = run
        tx.log(run, "dispatched", run.step)
        flow.count_in_trees(tx, run, 1)
        run.visit = 1
        flow.proceed(tx, run)
    if parent and ids:
        parent.data.put(CHILDREN, str(ids[0]), to_json(ids))
        tx.log(parent, "started", parent.step, ids)


def _name(definition: Definition) -> str:
    """A job goes by its handler's present name."""
    known = REGISTRY.get(definition.name) if definition.form in _JOB_FORMS else None
    return known.call.handler if known else definition.name


def check_same_work(tx: Tx, order: Order, owner_id: int, label: str) -> None:
    """Refuse to answer a job with a run of something else. Builders share keys whatever their names."""
    owner = tx.find(owner_id)
    if owner is None:
        return
    ours, theirs = order.definition, owner.definition
    jobs = [definition.form in _JOB_FORMS for definition in (ours, theirs)]
    if (any(jobs) and not (all(jobs) and _name(ours) == _name(theirs))) or (ours.form == "batch") != (
        theirs.form == "batch"
    ):
        raise KeyConflict(
            owner_id,
            f"The {label} belongs to workflow {owner_id}, a run of {theirs.name!r}, so it cannot start "
            f"{ours.name!r}. Give each kind of work its own, for example by beginning it with the work's name.",
        )


def _callers(tx: Tx, parent: Run | None) -> set[int]:
    """The dispatching run, and those in which it is nested: none of them can end before it does."""
    found = set()
    while parent:
        found.add(parent.id)
        above = tx.find(parent.parent) if parent.parent else None
        parent = above if above and above.nested == parent.id else None
    return found


def _existing(tx: Tx, origin: Origin, callers: Container[int]) -> int | None:
    """A run that dispatches its own unique name hands the name on."""
    owner = None if origin.key is None else tx.key_owner(origin.key)
    if owner is None and origin.unique:
        owner = tx.record(f"unique:{origin.unique}").value
        return None if owner in callers else owner
    return owner


def dispatch(tx: Tx, orders: Sequence[Order], parent_id: int | None = None) -> list[int]:
    """Command: create a run for each order, all or none, and return the ids.

    An order whose idempotency key or unique name is taken gets the id of the run that has it.
    """
    keys = [key for order in orders if (key := order.origin.key) is not None and key not in tx.keys]
    names = [f"unique:{order.origin.unique}" for order in orders if order.origin.unique]
    lacking = [name for name in names if name not in tx.known_records]
    if keys or lacking or len(tx.ids) < len(orders):
        raise Missing(runs=[parent_id] if parent_id else (), records=lacking, keys=keys, ids=len(orders))
    parent = tx.find(parent_id) if parent_id else None
    callers = _callers(tx, parent) if names else ()
    owners = [_existing(tx, order.origin, callers) for order in orders]
    if any(owners):
        tx.need(filter(None, owners))
        for order, owner in zip(orders, owners, strict=True):
            if owner:
                by_key = order.origin.key is not None and tx.key_owner(order.origin.key)
                check_same_work(tx, order, owner, "idempotency key" if by_key else "unique name")
    with refusing():
        prepared = [None if owner else prepare(tx, order, parent) for order, owner in zip(orders, owners, strict=True)]
    ids, new_runs, new_ids = [], [], []
    for order, run in zip(orders, prepared, strict=True):
        origin = order.origin
        run_id = _existing(tx, origin, callers)
        if run and run_id is None:
            run_id = tx.ids.popleft()
            new_runs.append(run)
            new_ids.append(run_id)
            if origin.unique:
                tx.record(f"unique:{origin.unique}").value = run_id
        if run_id and origin.key is not None and tx.keys[origin.key] is None:
            tx.keys[origin.key] = run_id
            tx.new_keys.append((origin.key, run_id))
            if answering := tx.runs.get(run_id):  # It holds the unique name, and from now on the key too.
                tx.log(answering, "data")
        ids.append(run_id or 0)
    launch(tx, new_runs, new_ids, parent)
    return ids
