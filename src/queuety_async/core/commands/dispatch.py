"""Commands that create runs: single ones, batches and chains."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Container, Sequence

from queuety_async.core.commands import debouncing
from queuety_async.core.lifecycle import places, starts
from queuety_async.core.lifecycle.starts import NewRun
from queuety_async.core.model import hidden
from queuety_async.core.model.events import DataChanged
from queuety_async.core.model.records import DEBOUNCE_MARK, UNIQUE, Record
from queuety_async.core.model.run import Origin, Run
from queuety_async.core.model.spaces import CASCADED, EARLIER_LINKS, GROUPS, LAST_LINK
from queuety_async.core.model.tx import Missing, Tx, refusing
from queuety_async.core.spending import budgets
from queuety_async.core.steps import batch
from queuety_async.definition.handlers import present_name
from queuety_async.definition.models import Definition
from queuety_async.errors import ClaimLost, KeyConflict

_JOB_FORMS = ("job", "named_job")


def _name(definition: Definition) -> str:
    """A job or a function goes by its present name."""
    return present_name(definition.name) if definition.form in (*_JOB_FORMS, "function") else definition.name


def _has_other_tags(new: NewRun, owner: Run, parent: Run | None) -> bool:
    """Inherited tags count too, but not those that their common parent has added, perhaps since."""
    given = new.origin.tags or {}
    differing = {
        name for name, _ in ((parent.tags if parent else {}) | given).items() ^ (owner.origin.tags or {}).items()
    }
    added = parent.added_tags if parent and parent.id == owner.parent else None
    return bool(differing - ((added or {}).keys() - given.keys()))


def check_same_work(tx: Tx, new: NewRun, owner_id: int, label: str, parent: Run | None) -> None:
    """Refuse to answer a job with a run of something else. Builders share keys whatever their names."""
    owner = tx.find(owner_id)
    if owner is None:
        return
    ours, theirs = new.definition, owner.definition
    digests = {new.origin.arguments, owner.origin.arguments} - {None}
    if len(digests) > 1 and new.origin.key == owner.origin.key and _name(ours) == _name(theirs):
        raise KeyConflict(owner_id, f"The {label} belongs to workflow {owner_id}, which has other arguments.")
    # A debounced run also has the keys of the calls that came after the first.
    has_key = new.origin.key == owner.origin.key or (owner.origin.unique or "").startswith(DEBOUNCE_MARK)
    if new.origin.key is not None and has_key and _has_other_tags(new, owner, parent):
        raise KeyConflict(
            owner_id,
            f"The {label} belongs to workflow {owner_id}, which was dispatched with other tags. "
            "Keys are shared by all tenants, so begin each with its tenant's name.",
        )
    jobs = [definition.form in (*_JOB_FORMS, "function") for definition in (ours, theirs)]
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


def _unique(tx: Tx, name: str) -> Record[int]:
    return tx.record_named(hidden.name(tx.policy, UNIQUE.name + name))


def _existing(tx: Tx, origin: Origin, callers: Container[int]) -> int | None:
    """A run that dispatches its own unique name hands the name on."""
    owner = None if origin.key is None else tx.key_owner(origin.key)
    if owner is None and origin.unique:
        owner = _unique(tx, origin.unique).value
        return None if owner in callers else owner
    return owner


def _need_budgets(tx: Tx, new_runs: Sequence[NewRun]) -> None:
    """All at once, or each would make the command start again."""
    if names := [name for new in new_runs for name in new.origin.budgets or ()]:
        tx.need_budgets(names)


def _owners(tx: Tx, new_runs: Sequence[NewRun], parent: Run | None) -> tuple[list[int | None], Container[int]]:
    """For each, the run that has its key or unique name and does the same work; and the callers, which do not count."""
    callers: Container[int] = ()
    if names := [UNIQUE.name + new.origin.unique for new in new_runs if new.origin.unique]:
        hidden.need(tx, names)
        callers = _callers(tx, parent)
    owners = [_existing(tx, new.origin, callers) for new in new_runs]
    if any(owners):
        tx.need(filter(None, owners))
        for new, owner in zip(new_runs, owners, strict=True):
            if owner:
                by_key = new.origin.key is not None and tx.key_owner(new.origin.key)
                check_same_work(tx, new, owner, "idempotency key" if by_key else "unique name", parent)
    return owners, callers


def dispatch(tx: Tx, new_runs: Sequence[NewRun], parent_id: int | None = None) -> list[int]:
    """Create a run for each of these, all or none, and return the ids.

    One whose idempotency key or unique name is taken gets the id of the run that has it.
    """
    keys = [key for new in new_runs if (key := new.origin.key) is not None and key not in tx.keys]
    names = [UNIQUE.name + new.origin.unique for new in new_runs if new.origin.unique]
    lacking = [name for plain in names if (name := hidden.name(tx.policy, plain)) not in tx.known_records]
    if keys or lacking or len(tx.ids) < len(new_runs):
        raise Missing(runs=[parent_id] if parent_id else (), records=lacking, keys=keys, ids=len(new_runs))
    _need_budgets(tx, new_runs)
    parent = tx.find(parent_id) if parent_id else None
    owners, callers = _owners(tx, new_runs, parent)
    with refusing():
        prepared = [
            None if owner else starts.prepare(tx, new, parent) for new, owner in zip(new_runs, owners, strict=True)
        ]
    if any(new.debounce for new in new_runs):
        debouncing.prepare(tx, new_runs, prepared)
    ids, created, new_ids = [], [], []
    for new, run in zip(new_runs, prepared, strict=True):
        origin = new.origin
        run_id = _existing(tx, origin, callers)
        if run and run_id is None and new.debounce:
            run_id = debouncing.dispatch(tx, run, new.debounce, parent)
        elif run and run_id is None:
            run_id = tx.ids.popleft()
            created.append(run)
            new_ids.append(run_id)
            if origin.unique:
                _unique(tx, origin.unique).value = run_id
        if run_id and origin.key is not None and tx.keys[origin.key] is None:
            tx.keys[origin.key] = run_id
            tx.new_keys.append((origin.key, run_id))
            # It holds the unique name, and from now on the key too.
            if (answering := tx.runs.get(run_id)) and not tx.apart:
                tx.log(answering, DataChanged)
        ids.append(run_id or 0)
    starts.launch(tx, created, new_ids, parent)
    return ids


def unless_cascaded(
    command: Callable[[Tx, Sequence[NewRun], int | None], list[int]],
    task_id: int,
    tx: Tx,
    new_runs: Sequence[NewRun],
    parent_id: int | None,
) -> list[int]:
    """Dispatch for a handler, unless a cascade has cancelled it and would miss these children."""
    parent = tx.find(parent_id) if parent_id else None
    if parent and parent.data.has(CASCADED) and task_id not in parent.claimed:
        raise ClaimLost(f"Workflow {parent.id} was cancelled with its descendants, so it can start no more.")
    return command(tx, new_runs, parent_id)


def _admit(tx: Tx, new_runs: Sequence[NewRun], parent_id: int | None, keyed: NewRun) -> int | None:
    """Ask for all that the runs need and refuse any that is unfit. Returns the run that has the key, if any."""
    parent = tx.find(parent_id) if parent_id else None
    if keyed.origin.key is not None and (owner := tx.key_owner(keyed.origin.key)):
        check_same_work(tx, keyed, owner, "idempotency key", parent)
        return owner
    if len(tx.ids) < len(new_runs):
        raise Missing(ids=len(new_runs))
    _need_budgets(tx, new_runs)
    _owners(tx, new_runs, parent)
    with refusing():
        for new in new_runs:
            starts.prepare(tx, new, parent)
    return None


def create_batch(tx: Tx, new_runs: Sequence[NewRun], parent_id: int | None) -> list[int]:
    """The first run is the batch, and the rest become its children. Returns the batch's id."""
    if owner := _admit(tx, new_runs, parent_id, new_runs[0]):
        return [owner]
    (batch_id,) = dispatch(tx, new_runs[:1], parent_id)
    jobs = dispatch(tx, new_runs[1:], batch_id)
    tx.run(batch_id).data.put(GROUPS, batch.JOBS, jobs)
    return [batch_id]


def create_chain(tx: Tx, new_runs: Sequence[NewRun], parent_id: int | None) -> list[int]:
    """Each run starts once the one before has completed. Returns the id of the last."""
    if owner := _admit(tx, new_runs, parent_id, new_runs[-1]):
        return [owner]
    previous: list[int] = []
    links = []
    for new in new_runs:
        unused = tx.ids[0]
        previous = dispatch(tx, [dataclasses.replace(new, after=previous)], parent_id)
        if previous == [unused]:  # Otherwise a unique name has led to a run that is not the chain's own.
            links.append(unused)
    if links[1:] and previous == links[-1:]:
        last = links.pop()
        tx.run(last).data.put(EARLIER_LINKS, "", links)
        for link in links:
            tx.run(link).data.put(LAST_LINK, "", last)
    return previous


def for_body(new: NewRun, tx: Tx, parent: Run) -> int:
    """Start a run for the body of a workflow function."""
    with refusing():
        budgets.check(parent, "max_started_workflows", parent.started + 1, "this would make it {}")
    new.origin.trace = parent.origin.trace
    (run_id,) = dispatch(tx, [new], parent.id)
    if not (new.origin.key or new.origin.unique or new.debounce):
        places.hand_down(tx, parent, tx.run(run_id))
    parent.started += 1
    return run_id
