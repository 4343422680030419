"""A refusal, an outage or a lost lock at the worst moment must cost the run nothing."""

import asyncio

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


async def test_signal_that_arrives_while_the_handler_is_parking_wakes_it(q):
    unwinding, sent = asyncio.Event(), asyncio.Event()

    @handler
    async def listen(ctx):
        try:
            return {"heard": await ctx.wait_for_signal("word", "word")}
        finally:
            unwinding.set()
            await sent.wait()

    run_id = await q.dispatch(listen)
    await unwinding.wait()
    await q.signal(run_id, "word", "hello")
    sent.set()

    assert await q.result(run_id) == {"heard": "hello"}


async def test_result_that_the_database_refuses_gives_up_its_place_and_lets_hooks_run(q, monkeypatch):
    commit, hooked = q._engine.store.commit, []

    async def picky(changes):
        if "unstorable" in repr(changes.journal):
            raise ValueError("The database cannot store this.")
        await commit(changes)

    @handler(concurrency_limit=1)
    async def answer(state):
        return {"answer": "unstorable" if state["bad"] else "fine"}

    @handler
    async def hook():
        hooked.append(True)

    monkeypatch.setattr(q._engine.store, "commit", picky)
    with pytest.raises(WorkflowFailed, match="InternalError"):
        await q.result(await q.dispatch(q.workflow("bad").then(answer).on_failure(hook), {"bad": True}), timeout=10)

    assert hooked == [True]
    assert (await q.result(await q.dispatch(answer, {"bad": False}), timeout=10))["answer"] == "fine"


async def test_failure_is_logged_even_if_a_retry_shares_its_commit(q, caplog):
    run_id = await q.dispatch(q.workflow("gated").wait_for_approval())

    await asyncio.gather(q.reject_workflow(run_id), q.retry_workflow(run_id))

    assert [record.error_type for record in caplog.records if record.levelname == "ERROR"] == ["Rejected"]
