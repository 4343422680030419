"""Deleting runs that a caller names, with their descendants and the webhook messages about them.

The youngest go first, in small commits. So whatever an interruption leaves can still be reached from the same runs.
"""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Unpack

from queuety_async.client.runs import bulk
from queuety_async.client.runs.filters import RunFilter, among, bulk_selection
from queuety_async.client.runs.steering import submit_once
from queuety_async.client.runs.workers import workers
from queuety_async.core.commands import posting, purging
from queuety_async.core.commands.purging import Standing
from queuety_async.core.model.records import POSTED
from queuety_async.core.model.run import Run
from queuety_async.core.model.selection import Selection
from queuety_async.definition.arguments import Duration, optional_seconds, run_id
from queuety_async.errors import InvalidTransition
from queuety_async.runtime.engine import Engine
from queuety_async.runtime.services.retention import stored_batches
from queuety_async.store.queries import pages
from queuety_async.store.queries import runs as queries
from queuety_async.store.queries.selecting import Search

log = logging.getLogger("queuety_async")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.25
_ANY = Selection()
_NAMED = 20


@dataclass(slots=True)
class _Doomed:
    """Some runs, and all that would go with them."""

    standings: dict[int, Standing] = field(default_factory=dict)
    messages: set[int] = field(default_factory=set)
    """The webhook deliveries among them, which are not counted and need no `cancel`."""


def _unfinished(workflow_id: int) -> InvalidTransition:
    return InvalidTransition(
        f"Workflow {workflow_id} has not finished, so it cannot be deleted. Wait, or pass cancel=True or --cancel."
    )


def _listed(ids: Sequence[int]) -> str:
    more = f" and {len(ids) - _NAMED} more" if len(ids) > _NAMED else ""
    return f"workflow{'s' * (len(ids) > 1)} {', '.join(map(str, ids[:_NAMED]))}{more}"


class _Deletion:
    def __init__(self, engine: Engine, cancel: bool, grace: Duration | None, force: bool) -> None:
        for name, value in (("cancel", cancel), ("force", force)):
            if not isinstance(value, bool):
                raise TypeError(f"{name} is True or False, not {value!r}.")
        if force and not cancel:
            raise ValueError("force gives up the cleanup of the runs that cancel stops, so it needs cancel too.")
        self._engine = engine
        self._cancel, self._force = cancel, force
        seconds = optional_seconds(grace, "grace")
        self._grace = math.inf if seconds is None else seconds
        caller = engine.executor.caller()
        self._own_run = caller.claim.run if caller else None
        self._counted: dict[int, int] = {}
        """The runs that `count` may meet again, each with the last id through which it can."""

    async def _survey(self, roots: Sequence[int], where: Selection) -> _Doomed:
        """Raises if any of them may not go."""
        engine, doomed, generation = self._engine, _Doomed(), {*roots}
        while generation:
            following: set[int] = set()
            async for batch in stored_batches(engine, sorted(generation)):
                standings, children = await engine.writer.call(None, purging.examine, batch, where)
                messages = await queries.messages_about(engine.reader.fetch, [*standings])
                doomed.standings |= standings
                doomed.messages.update(messages)
                following.update(children, messages)
            generation, where = {each for each in following if each not in doomed.standings}, _ANY
        if self._own_run in doomed.standings:
            raise InvalidTransition(
                f"This would delete workflow {self._own_run}, whose handler is asking. Do it from a run that is not "
                "among those to delete, nor one of their descendants."
            )
        for each, standing in doomed.standings.items():
            if not (standing.finished or self._cancel or each in doomed.messages):
                raise _unfinished(each)
        return doomed

    async def count(self, roots: Sequence[int], where: Selection) -> int:
        """What `delete` would return, if the batches come in order of id."""
        doomed = await self._survey(roots, where)
        new = {each: max(each, it.last_link) for each, it in doomed.standings.items() if each not in self._counted}
        self._counted = {each: last for each, last in (self._counted | new).items() if last > roots[-1]}
        return len(new.keys() - doomed.messages)

    async def delete(self, roots: Sequence[int], where: Selection) -> int:
        deleted = 0
        while found := (doomed := await self._survey(roots, where)).standings:
            if busy := sorted(each for each, standing in found.items() if not standing.at_rest):
                await self._stop(busy)
                # They may have started more runs on their way, and no longer have the status that selected them.
                roots, where = [each for each in roots if each in found], _ANY
                continue
            async for batch in stored_batches(self._engine, sorted(found, key=lambda each: -found[each].order)):
                versions = {each: found[each].version for each in batch}
                if (gone := await self._engine.writer.call(None, purging.erase, versions)) is None:
                    break
                deleted += len({*gone} - doomed.messages)
            else:
                break
        return deleted

    async def _stop(self, busy: list[int]) -> None:
        engine = self._engine
        async for batch in stored_batches(engine, busy):
            await engine.writer.call(None, purging.call_off, batch)
        async with engine.executor.slot_lent():
            left = await self._outwait(busy)
        if not self._force and (owing := [run.id for run in left if not run.finished]):
            raise InvalidTransition(
                f"Cancelled {_listed(owing)}, whose compensations, hooks or cleanup have not finished, so the deletion "
                "has stopped. Call again once a worker has run them, or with a longer grace. To skip them and delete "
                "anyway, pass force=True or --force."
            )
        async for batch in stored_batches(engine, [run.id for run in left]):
            if unclean := await engine.writer.call(None, purging.cut_short, batch, self._force):
                log.warning(
                    "Deleting workflows %s although their compensations, hooks or cleanup have not finished.",
                    ", ".join(map(str, unclean)),
                )
        if left and not await workers(engine):
            self._grace = 0  # Nobody will clean up after the next ones either.

    async def _outwait(self, busy: list[int]) -> list[Run]:
        """Those that are still not at rest once none has come to rest for the whole grace."""
        pause, give_up = _FIRST_PAUSE, time.monotonic() + self._grace
        while True:
            runs = await self._engine.reader.runs(busy, {}, data=False)
            left = [run for run in map(runs.get, busy) if run and purging.is_stopping(run)]
            if len(left) < len(busy):
                busy, give_up = [run.id for run in left], time.monotonic() + self._grace
            if not left or time.monotonic() >= give_up:
                return left
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)


async def _take_up_posts(engine: Engine) -> None:
    """A caller's transaction may have left a signal for one of the runs, or a child, that no worker has seen yet."""
    for page in pages(await engine.reader.records_under(POSTED)):
        await asyncio.gather(*(engine.writer.call(None, posting.carry_out, record.name) for record in page))


async def delete_workflow(
    engine: Engine, workflow_id: int, *, cancel: bool = False, grace: Duration | None = 10, force: bool = False
) -> int:
    """Delete a run and its descendants with all that they hold, and return how many runs went.

    On return no query can read their values; `scrub` removes the bytes. The webhook messages about them go too,
    delivered or not. Their keys are free again, and what they spent stays in budgets and in `usage`.

    The id that `chain` returns stands for all its links.

    If any has not finished, it raises `InvalidTransition` and deletes nothing, unless `cancel`. Then they are
    cancelled, and their handlers and cleanup get `grace` seconds to finish (`None`: as long as they take). If cleanup
    is still owed after that, it raises `InvalidTransition` and leaves them cancelled, unless `force`, which skips
    that cleanup. If it is interrupted, call it again.
    """
    deletion = _Deletion(engine, cancel, grace, force)
    # Recorded, so that a handler that starts again is not told that the run does not exist.
    await submit_once(engine, workflow_id, "a deletion", b"null", purging.require)
    await _take_up_posts(engine)
    return await deletion.delete([run_id(workflow_id)], _ANY)


async def delete_workflows(
    engine: Engine,
    *,
    cancel: bool = False,
    grace: Duration | None = 10,
    force: bool = False,
    dry_run: bool = False,
    progress: bulk.OnProgress | None = None,
    **filters: Unpack[RunFilter],
) -> int:
    """Delete the runs that the filter selects, each as `delete_workflow` does, and return how many went in all.

    Without `cancel` it first goes through them all, and deletes nothing if one of them or of their descendants has
    not finished. `dry_run` only counts. `progress` is called after each batch.
    """
    where, deletion = bulk_selection(filters), _Deletion(engine, cancel, grace, force)
    bulk.check_progress(progress)
    if not dry_run:
        await _take_up_posts(engine)
    if not cancel:
        search = await Search.begin(engine.reader.fetch, among(where, bulk.UNFINISHED))
        async for page in search.oldest_first(1):
            if page:
                raise _unfinished(page[0])
    if not (cancel or dry_run):
        checked = progress and (lambda so_far: progress(replace(so_far, changed=0, checking=True)))
        await bulk.change_all(engine, where, lambda ids: deletion.count(ids, where), checked)
    change = deletion.count if dry_run else deletion.delete
    return await bulk.change_all(engine, where, lambda ids: change(ids, where), progress)
