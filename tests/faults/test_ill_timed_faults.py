"""A refusal, an outage or a lost lock at the worst moment must cost the run nothing."""

import pytest

from queuety_async import Queuety, StoreUnavailable, WorkflowFailed, handler


async def test_once_is_not_paid_again_after_its_step_output_was_refused(q):
    paid = []

    async def pay():
        paid.append(1)
        return "x" * 500

    @handler
    async def ask(ctx):
        return {"answer": await ctx.once("model", pay)}

    run_id = await q.dispatch(Queuety.workflow("ask").max_state_bytes(100).then(ask))
    with pytest.raises(WorkflowFailed, match="max_state_bytes"):
        await q.result(run_id)
    await q.retry_workflow(run_id, max_state_bytes=1000)

    assert await q.result(run_id) == {"answer": "x" * 500}
    assert len(paid) == 1


async def test_storage_fault_met_inside_a_handler_uses_no_attempt(q, monkeypatch):
    async def away(*_):
        monkeypatch.undo()
        raise StoreUnavailable("The database is away.")

    calls = []

    @handler(max_attempts=1)
    async def look(ctx):
        calls.append(ctx.attempt)
        if len(calls) == 1:
            monkeypatch.setattr(q._engine.reader, "fetch", away)
        await q.workflow_status(ctx.workflow_id)

    await q.result(await q.dispatch(look))

    assert calls == [1, 1]


async def test_call_is_not_blamed_for_rows_that_moved_after_its_locks_were_lost(client, database, monkeypatch):
    run_id = await client.dispatch(Queuety.workflow("parked").wait_for_signal("go"))
    engine, overtakings = client._engine, [1, 2, 3]
    refresh = engine.cache.refresh

    async def overtaken(tx, runs, records):
        await refresh(tx, runs, records)
        await engine.store.unlock()
        if run_id in runs and overtakings:
            await other.signal(run_id, "noise", {"n": overtakings.pop()})

    def needs_the_latest(tx):
        if tx.run(run_id).version < 4:
            raise TypeError("This is what a stale run beside a fresh record leads to.")
        return "decided"

    async with Queuety(database, worker=False) as other:
        monkeypatch.setattr(engine.cache, "refresh", overtaken)
        assert await engine.writer.call(run_id, needs_the_latest) == "decided"
