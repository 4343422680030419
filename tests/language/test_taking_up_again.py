"""What a retry or a rewind means for nested runs, batches, waiters and attempts that have not stopped yet."""

import asyncio
import contextlib

import pytest

from language.parts import Held, failure, notes, settled, step
from queuety_async import ClaimLost, NonRetryable, Queuety, WaitTimeout

W = Queuety.workflow("w")
PARKED = W.wait_for_signal("go")


def fails_once():
    calls = []

    async def fail():
        calls.append(1)
        if len(calls) == 1:
            raise NonRetryable("once")

    return step(fail)


async def nested_id(q, name):
    return (await q.list_workflows(name=name))[0].workflow_id


@pytest.mark.parametrize("depth", [1, 2])
async def test_retry_after_a_deadline_redoes_nothing_in_a_nested_run(q, depth):
    log = []
    flow = Queuety.workflow("pay").then(notes(log, "pay")).compensate_with(notes(log, "refund")).wait_for_signal("go")
    for _ in range(depth):
        flow = W.run_workflow(flow)
    run = await q.dispatch(flow.must_complete_within(hours=1))
    await q.advance(hours=1)
    assert (await failure(q, run)).type == "DeadlineExceeded"
    await q.retry_workflow(run)
    await q.signal(await nested_id(q, "pay"), "go")
    await q.result(run, timeout=30)
    assert log == ["pay"]


@pytest.mark.parametrize("action", ["cancel", "rewind"])
async def test_cancel_or_rewind_after_a_deadline_compensates_the_nested_run(q, action):
    log = []
    saga = W.then(notes(log, "pay")).compensate_with(notes(log, "refund")).wait_for_signal("go")
    run = await q.dispatch(W.run_workflow(saga).must_complete_within(hours=1))
    await q.advance(hours=1)
    await (q.cancel_workflow(run) if action == "cancel" else q.rewind_workflow(run, 0))
    await settled(q, run)
    assert log == ["pay", "refund", *["pay"] * (action == "rewind")]


def slow_to_undo(log):
    """A saga whose compensation takes effect only at its second attempt, an hour after the first."""

    async def unbook(ctx):
        if ctx.attempt == 1:
            raise OSError("away")
        log.append("unbook")

    return W.then(notes(log, "book")).compensate_with(step(unbook, backoff=3600)).wait_for_signal("go")


@pytest.mark.parametrize("again", ["retry", "rewind", "on_timeout"])
async def test_nested_run_starts_anew_only_once_the_old_one_is_undone(q, again):
    log = []
    jump = {"on_timeout": "nested"} if again == "on_timeout" else {}
    run = await q.dispatch(W.run_workflow(slow_to_undo(log), name="nested", timeout=60, **jump))
    await q.advance(1 if again == "rewind" else 60)
    if again != "on_timeout":
        await (q.retry_workflow(run) if again == "retry" else q.rewind_workflow(run, 0))
    written = (await settled(q, run)).updated_at
    await q.advance(3599)
    assert (log, (await q.workflow_status(run)).updated_at) == (["book"], written)
    await q.advance(1)
    assert log == ["book", "unbook", "book"]


async def test_parents_compensations_wait_for_the_nested_run_that_timed_out(q):
    log = []
    outer = W.then(notes(log, "outer")).compensate_with(notes(log, "undo outer"))
    run = await q.dispatch(outer.run_workflow(slow_to_undo(log), timeout=60, on_timeout="w").delay(days=1, name="w"))
    await q.advance(60)
    await q.cancel_workflow(run)
    await q.advance(3600)
    assert log == ["outer", "book", "unbook", "undo outer"]


@pytest.mark.parametrize("kept_by", ["its batch", "its cap"])
async def test_purge_spares_the_nested_run_of_a_failed_run_that_is_kept(q, kept_by):
    log = []
    job = W.run_workflow(W.then(notes(log, "pay")).then(fails_once()))
    if kept_by == "its batch":
        batch = await q.create_batch([job, PARKED], allow_failures=True)
        run = (await q.batch_status(batch)).job_ids[0]
    else:
        run = await q.dispatch(W.max_tree_cost_units(99).start_workflows("t", PARKED).run_workflow(job), {"t": [1]})
    await failure(q, run)
    await q.advance(10)
    assert await q.purge(0) == 0
    await q.retry_workflow(run)
    await q.result(run, timeout=30)
    assert log == ["pay"]


async def test_nested_run_goes_on_if_its_failure_undid_nothing(q):
    log = []
    inner = W.compensate_on_failure().on_cancel(notes(log, "hook")).then(notes(log, "pay")).then(fails_once())
    run = await q.dispatch(W.run_workflow(inner))
    await failure(q, run)
    await q.retry_workflow(run)
    await q.result(run, timeout=30)
    assert log == ["pay"]


async def failed_batch(q, job):
    batch = await q.create_batch([job, W.delay(10).then(fails_once())])
    await q.advance(10)
    await failure(q, batch)
    await settled(q, batch)
    await q.retry_workflow(batch)
    await q.advance(days=2)
    return await q.workflow_status(batch)


@pytest.mark.parametrize("undoing", ["compensation", "nested compensation", "hook", "hook in the first step"])
async def test_retry_of_a_batch_never_resumes_a_job_that_was_undone(q, undoing):
    log = []
    booking, undo = W.then(notes(log, "book")), notes(log, "unbook")
    if undoing == "hook in the first step":
        booking = W.run_workflow(booking.delay(days=1))
    booking = booking.on_cancel(undo) if "hook" in undoing else booking.compensate_with(undo)
    if undoing == "nested compensation":
        booking = W.run_workflow(booking)
    batch = await failed_batch(q, booking.delay(days=1).then(notes(log, "ship")))
    assert (batch.status, log) == ("failed", ["book", "unbook"])
    assert "is cancelled" in batch.error.message


async def test_retry_of_a_batch_resumes_a_job_that_had_nothing_to_undo_yet(q):
    log = []
    job = W.delay(days=1).then(notes(log, "book")).compensate_with(notes(log, "unbook"))
    assert ((await failed_batch(q, job)).status, log) == ("completed", ["book"])


@pytest.mark.parametrize(("undone", "expected"), [(False, ["book"]), (True, ["book", "unbook", "book"])])
async def test_retry_of_a_batch_resumes_a_nested_run_unless_it_was_undone(q, undone, expected):
    log = []
    booking = W.then(notes(log, "book"))
    if undone:
        booking = booking.compensate_with(notes(log, "unbook"))
    assert (await failed_batch(q, W.run_workflow(booking.delay(days=1)))).status == "completed"
    assert log == expected


@pytest.mark.parametrize("mode", ["any", "settled"])
async def test_open_wait_counts_a_retried_run_as_unfinished(q, mode):
    retried = await q.dispatch(W.then(fails_once()).wait_for_signal("go"))
    other = await q.dispatch(PARKED)
    waiter = await q.dispatch(W.wait_for_workflows([retried, other], mode))
    await failure(q, retried)
    await q.retry_workflow(retried)
    await q.cancel_workflow(other)
    assert (await settled(q, waiter)).wait_details["remaining"] == [str(retried)]
    await q.signal(retried, "go", {"answer": 1})
    assert await q.result(waiter, timeout=30) == {"answer": 1}


async def test_open_wait_counts_a_rewound_run_as_unfinished(q):
    rewound, other = await q.dispatch(PARKED), await q.dispatch(PARKED)
    waiter = await q.dispatch(W.wait_for_workflows([rewound, other]))
    await q.signal(rewound, "go", {"answer": 1})
    await q.rewind_workflow(rewound, 0)
    await q.signal(other, "go")
    await q.signal(rewound, "go", {"answer": 2})
    assert await q.result(waiter, timeout=30) == {"answer": 2}


async def test_retry_waits_again_for_the_handlers_timeout_that_failed_the_run_and_no_other(q):
    async def ask(ctx):
        with contextlib.suppress(WaitTimeout):
            await ctx.wait_for_signal("optional", "hint", timeout=10)
        return {"got": await ctx.wait_for_signal("needed", "go", timeout=10)}

    run = await q.dispatch(step(ask))
    await q.advance(20)
    assert (await failure(q, run)).type == "WaitTimeout"
    await q.retry_workflow(run)
    assert (await settled(q, run)).waiting_for == ["go"]
    await q.signal(run, "go", 1)
    assert await q.result(run, timeout=30) == {"got": 1}


@pytest.mark.parametrize("again", ["retry", "rewind"])
@pytest.mark.parametrize("stores", ["once", "artifact"])
async def test_attempt_that_outlives_a_retry_or_rewind_replaces_nothing(q, again, stores):
    late, refused, calls = Held(), asyncio.Event(), []

    async def write(text):
        if text == "first":
            with contextlib.suppress(asyncio.CancelledError):
                await late.handler()
            await late.release.wait()
        return text

    async def draft(ctx):
        calls.append("second" if calls else "first")
        try:
            text = await ctx.once("draft", write, calls[-1]) if stores == "once" else await write(calls[-1])
            await ctx.put_artifact("draft", text)
        except ClaimLost:
            refused.set()
            raise
        await ctx.wait_for_signal("shown", "go")
        return {"draft": text if stores == "once" else None}

    run = await q.dispatch(W.then(step(draft)).must_complete_within(60))
    await late.started.wait()
    await q.advance(60, patience=0.01)
    await late.cancelled.wait()
    await (q.retry_workflow(run) if again == "retry" else q.rewind_workflow(run, 0))
    await q.advance(patience=0.01)
    assert calls == ["first"]
    late.release.set()
    await asyncio.wait_for(refused.wait(), 30)
    await q.signal(run, "go")
    assert await q.result(run, timeout=30) == {"draft": "second" if stores == "once" else None}
    assert (await q.workflow_artifact(run, "draft")).content == "second"
