"""Failures are grouped, and retried or cancelled in bulk."""

import asyncio
from datetime import UTC, datetime

import pytest

from queuety_async import BulkProgress, NonRetryable, Queuety, handler, task, workflow
from queuety_async.client.runs import bulk

ACME, GLOBEX = {"tenant": "acme"}, {"tenant": "globex"}
BROKEN = set()


class Declined(NonRetryable):
    pass


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    BROKEN.update({"charge", "ship"})
    monkeypatch.setattr(bulk, "_BATCH", 3)
    monkeypatch.setattr(bulk, "_PAGE", 5)


@handler(name="bulk.charge")
async def charge(state):
    if "charge" in BROKEN:
        raise (Declined if state.get("poor") else NonRetryable)("no card")


@task(name="bulk.ship")
async def ship() -> None:
    if "ship" in BROKEN:
        raise NonRetryable("no van")


@handler(name="bulk.undo")
async def undo(state):
    pass


@workflow(name="bulk.order")
async def order() -> None:
    await ship()


CHECKOUT = Queuety.workflow("checkout").then(charge, "charge")
HELD = Queuety.workflow("held").wait_for_signal("go")


async def ended(q, ids):
    return [(await q.wait_for_status(each, "completed", timeout=20)).status for each in ids]


async def test_failures_are_grouped_until_they_are_retried_or_cancelled(q):
    began = datetime.now(UTC)
    ids = await q.dispatch_many(CHECKOUT, [{"poor": n < 3} for n in range(5)], tags=ACME)
    other = await order.options(tags=GLOBEX, idempotency_key="globex:1").dispatch()
    await ended(q, [*ids, other])
    groups = await q.failure_groups()
    assert [(each.name, each.error_type, each.count, each.example, each.message) for each in groups] == [
        ("checkout", "Declined", 3, ids[2], "no card"),
        ("checkout", "NonRetryable", 2, ids[4], "no card"),
        ("bulk.order", "NonRetryable", 1, other, "no van"),
    ]
    assert groups[0].step == "charge"
    assert groups[0].last == max([(await q.workflow_status(each)).ended_at for each in ids[:3]]) >= groups[0].first
    for where, expected in (
        ({"tags": ACME}, groups[:2]),
        ({"error_type": "NonRetryable"}, groups[1:]),
        ({"name": "checkout", "since": began.replace(year=2000)}, groups[:2]),
        ({"key_prefix": "globex:"}, groups[2:]),
        ({"status": "completed"}, []),
        ({"limit": 1}, groups[:1]),
    ):
        assert await q.failure_groups(**where) == expected
    BROKEN.remove("ship")
    await q.retry_workflow(other)
    await q.cancel_workflow(ids[0])
    await q.retry_workflow(ids[1])
    await ended(q, [other, ids[1]])
    again = await q.failure_groups(error_type="Declined")
    assert [each.count for each in await q.failure_groups()] == [2, 2]
    assert again[0].last > groups[0].last


async def test_bulk_retry_takes_every_kind_of_run_and_leaves_other_tenants(q):
    compensated = Queuety.workflow("undone").then(undo).compensate_with(undo).then(charge).compensate_on_failure()
    ids = [
        *await q.dispatch_many(CHECKOUT, [{}] * 7, tags=ACME),
        await order.options(tags=ACME).dispatch(),
        await ship.options(tags=ACME).dispatch(),
        await q.chain([charge] * 4, tags=ACME),
    ]
    spared = [await q.dispatch(CHECKOUT, tags=GLOBEX), await q.dispatch(compensated, tags=ACME)]
    await ended(q, ids + spared)
    BROKEN.clear()
    assert await q.retry_workflows(tags=ACME, dry_run=True) == 13
    assert (await q.count_workflows())["failed"] == 15
    reports = []
    assert await q.retry_workflows(tags=ACME, progress=reports.append) == 13
    assert (reports[0], reports[1], reports[-1]) == (
        BulkProgress(14, 0, 0),
        BulkProgress(14, 3, 3),
        BulkProgress(14, 14, 13),
    )
    assert await ended(q, ids + spared) == ["completed"] * 10 + ["failed"] * 2
    assert await q.retry_workflows(tags=ACME) == 0


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("change", ["retry", "cancel"])
async def test_new_work_is_served_before_what_a_bulk_change_began(database, change):
    order = []

    @handler(name=f"bulk.note.{change}")
    async def note(state):
        if state["who"] == "old" and "charge" in BROKEN:
            raise NonRetryable("not yet")
        order.append(state["who"])

    async with Queuety(database) as q:
        if change == "retry":
            ids = await q.dispatch_many(
                Queuety.workflow("outer").run_workflow(Queuety.workflow("inner").then(note)), [{"who": "old"}] * 4
            )
            await ended(q, ids)
        else:
            ids = await q.dispatch_many(
                Queuety.workflow("outer").wait_for_signal("go").on_cancel(note), [{"who": "old"}] * 4
            )
    BROKEN.clear()
    async with Queuety(database, worker=False) as q:
        assert await getattr(q, f"{change}_workflows")(name="outer") == 4
        await q.dispatch(note, {"who": "new"})
    async with Queuety(database, concurrency=1) as q:
        await ended(q, ids)
    assert order == ["new", *["old"] * 4]


async def test_a_run_that_fails_again_is_retried_once(q):
    ids = await q.dispatch_many(CHECKOUT, [{}] * 8)
    await ended(q, ids)
    assert await q.retry_workflows(name="checkout") == 8
    await ended(q, ids)
    assert [event.kind for event in await q.workflow_timeline(ids[0])].count("retried") == 1


async def test_bulk_cancel_spares_ended_runs_unless_asked_and_can_be_stopped_and_repeated(q):
    failed, done = await q.dispatch(CHECKOUT, tags=ACME), await q.dispatch(undo, tags=ACME)
    ids, other = await q.dispatch_many(HELD, [{}] * 8, tags=ACME), await q.dispatch(HELD, tags=GLOBEX)
    await ended(q, [failed, done])
    assert await q.cancel_workflows(tags=ACME, dry_run=True) == 8
    call = asyncio.create_task(q.cancel_workflows(tags=ACME, progress=lambda at: at.seen and call.cancel()))
    await asyncio.wait([call])
    assert await q.cancel_workflows(tags=ACME) == 5
    assert await ended(q, [failed, done, *ids]) == ["failed", "completed", *["cancelled"] * 8]
    assert (await q.workflow_status(other)).status == "waiting_for_signal"
    assert await q.cancel_workflows(status=["failed", "completed"]) == 1


async def test_a_run_that_has_left_the_filter_since_it_was_found_is_spared(q):
    ids = await q.dispatch_many(HELD, [{}] * 5)
    pauses = []

    def pause_the_last(progress):
        if progress.seen == 3:
            pauses.append(asyncio.create_task(q.pause_workflow(ids[-1])))

    assert await q.cancel_workflows(status="waiting_for_signal", progress=pause_the_last) == 4
    assert (await q.workflow_status(ids[-1])).status == "paused"


@pytest.mark.stores("sqlite")
async def test_a_bulk_change_with_no_filter_or_an_empty_one_is_refused(q):
    run = await q.dispatch(HELD)
    for call in (q.retry_workflows, q.cancel_workflows):
        for where in ({}, {"name": None}, {"dry_run": True}):
            with pytest.raises(ValueError, match="at least one filter"):
                await call(**where)
        for where in ({"tags": {}}, {"key_prefix": ""}, {"tags": {}, "name": "held"}):
            with pytest.raises(ValueError, match="is empty"):
                await call(**where)
        with pytest.raises(TypeError, match="plain function"):
            await call(name="held", progress=asyncio.sleep)
    assert (await q.workflow_status(run)).status == "waiting_for_signal"
