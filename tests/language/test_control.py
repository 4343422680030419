"""Cancel, compensation, pause and retry."""

import asyncio
import threading

import pytest

from language.parts import Held, count, failure, gives, notes, refuse, settled, step
from queuety_async import (
    InvalidTransition,
    NonRetryable,
    Queuety,
    WorkflowCancelled,
    WorkflowFinished,
    WorkflowNotFound,
)
from queuety_async.testing import MemoryQueuety

W = Queuety.workflow("w")
PARKED = W.wait_for_signal("go")


def records(log):
    async def record(state):
        log.append(dict(state))

    return step(record)


async def cancel(q, run, **options):
    await q.cancel_workflow(run, **options)
    with pytest.raises(WorkflowCancelled):
        await q.result(run)
    return await q.workflow_status(run)


async def test_cancel_from_another_runtime_lets_finally_await_then_compensates_then_runs_the_hook(q, database):
    log, held = [], Held()

    async def work():
        try:
            await held.handler()
        finally:
            await asyncio.sleep(0.01)
            log.append("finally")

    flow = W.then(count).compensate_with(notes(log, "undo")).then(step(work)).on_cancel(notes(log, "hook"))
    run = await flow.dispatch()
    await held.started.wait()
    async with Queuety(database, worker=False) as client:
        await cancel(client, run)
    assert log == ["finally", "undo", "hook"]


async def test_a_thread_is_waited_for_and_its_result_refused(q):
    log, started, release = [], threading.Event(), threading.Event()

    def blocking():
        started.set()
        release.wait(30)
        log.append("thread")
        return {"late": True}

    run = await W.then(step(blocking)).compensate_with(notes(log, "undo"), if_started=True).dispatch()
    await asyncio.to_thread(started.wait, 30)
    await q.cancel_workflow(run)
    await q.advance(patience=0.02)
    assert log == []
    release.set()
    assert (await q.wait_for_status(run)).state == {}
    assert log == ["thread", "undo"]


@pytest.mark.parametrize("pruned", [False, True], ids=["whole", "pruned"])
async def test_compensations_run_in_reverse_each_on_the_state_its_step_left(q, pruned):
    log = []
    flow = (
        W.then(count, "top")
        .compensate_with(records(log))
        .repeat_until("top", "n", 2)
        .then(gives(n=9, _p=1))
        .compensate_with(records(log))
        .then(gives(other=1))
        .wait_for_signal("go")
        .compensate_with(refuse)
    )
    run = await (flow.prune_state_after(1) if pruned else flow).dispatch()
    await q.advance()
    assert (await cancel(q, run)).cleanup_failures == []
    assert log == [{"n": 9, "_p": 1}, {"n": 2}, {"n": 1}]


async def test_a_compensation_finds_its_state_behind_a_long_history(q):
    log = []
    churn = step(lambda state: {"n": state["n"] + 1, "blob": str(state["n"]) * 5000})
    flow = W.then(churn, "top").compensate_with(records(log)).repeat_until("top", "n", 30).wait_for_signal("go")
    run = await flow.dispatch({"n": 0})
    await q.advance()
    await cancel(q, run)
    assert log == [{"n": n + 1, "blob": str(n) * 5000} for n in reversed(range(30))]


async def test_compensations_are_retried_outside_the_budgets_and_their_failures_shown(q):
    log, keys = [], []

    async def flaky(ctx):
        keys.append(ctx.idempotency_key)
        if ctx.attempt < 3:
            raise OSError
        log.append("flaky")

    flow = (
        W.then(step(lambda ctx: keys.append(ctx.idempotency_key)))
        .compensate_with(step(flaky, cost_units=50))
        .then(count)
        .compensate_with(refuse)
        .wait_for_signal("go")
        .on_cancel(notes(log, "hook"))
    )
    run = await flow.max_cost_units(2).max_transitions(2).dispatch()
    await q.advance()
    await q.cancel_workflow(run)
    await q.cancel_workflow(run)
    assert (await settled(q, run)).cleanup_pending == 2
    await q.advance(minutes=1)
    info = await cancel(q, run)
    assert log == ["flaky", "hook"]
    assert [each.message for each in info.cleanup_failures] == ["refused"]
    assert (info.budget["cost_units"], info.budget["transitions"], info.cleanup_pending) == (2, 2, 0)
    assert keys[0] != keys[1] == keys[2] == keys[3]


async def test_compensation_goes_on_after_a_restart_without_repeating_what_is_done(database):
    log, held = [], Held()
    flow = (
        W.then(count)
        .compensate_with(records(log))
        .then(count)
        .compensate_with(held.handler)
        .then(count)
        .compensate_with(records(log))
        .then(refuse)
        .compensate_on_failure()
    )
    async with MemoryQueuety(database) as q:
        run = await flow.dispatch()
        await held.started.wait()
    held.release.set()
    async with MemoryQueuety(database) as q:
        assert (await failure(q, run)).message == "refused"
        with pytest.raises(WorkflowFinished, match="compensated"):
            await q.retry_workflow(run)
        await q.cancel_workflow(run)
        await q.advance()
    assert log == [{"n": 3}, {"n": 1}]


async def test_a_failed_run_keeps_its_work_until_it_is_cancelled(q):
    log = []
    flow = W.then(count).compensate_with(notes(log, "done")).then(refuse).compensate_with(notes(log, "unfinished"))
    run = await flow.on_cancel(notes(log, "hook")).dispatch()
    await failure(q, run)
    assert log == []
    await cancel(q, run)
    assert log == ["done", "hook"]
    with pytest.raises(WorkflowFinished):
        await q.retry_workflow(run)


async def test_if_started_undoes_a_step_once_if_it_began_and_never_otherwise(q):
    @step
    async def flaky():
        raise OSError

    for label, flow, expected in [
        ("failed", W.then(refuse), 1),
        ("backing off", W.then(flaky), 1),
        ("part of a fan-out", W.for_each("items", flaky), 1),
        ("part of a parallel", W.parallel([count, refuse]), 1),
        ("nested", W.run_workflow(PARKED), 1),
        ("finished", W.then(count), 1),
        ("not reached", PARKED.then(count), 0),
        ("never claimed", W.then(count, queue="idle"), 0),
        ("unaffordable", W.then(count, cost_units=5).max_cost_units(4), 0),
    ]:
        log = []
        await q.queues.pause("idle")
        run = await flow.compensate_with(notes(log, "undo"), if_started=True).delay(60).dispatch({"items": [1, 2]})
        await q.advance()
        await cancel(q, run)
        assert len(log) == expected, label


async def test_every_way_to_fail_compensates_at_once_when_asked(q):
    log = []
    booked = W.then(count).compensate_with(notes(log, "undo")).compensate_on_failure().on_cancel(notes(log, "no"))
    flows = [
        booked.then(refuse),
        booked.then(count).max_cost_units(1),
        booked.wait_for_signal("never", timeout=1),
        booked.delay(60).must_complete_within(1),
        booked.for_each("absent", count),
        booked.run_workflow(W.then(refuse)),
        booked.repeat_until("again", "never", name="again", max_iterations=1),
    ]
    runs = [await flow.dispatch() for flow in flows]
    await q.advance(1)
    assert {(await q.wait_for_status(run)).status for run in runs} == {"failed"}
    assert log == ["undo"] * len(flows)


async def test_started_runs_go_on_unless_the_cancel_cascades(q):
    child = W.start_workflows("more", PARKED).wait_for_signal("go")
    flow = W.start_workflows("items", child).wait_for_signal("go")
    run = await flow.dispatch({"items": [1, 2], "more": [1]})
    await q.advance()
    await cancel(q, run)
    assert len(await q.list_workflows("waiting_for_signal")) == 4
    await q.signal((await q.workflow_status(run)).state["started_workflow_ids"][0], "go")
    bystander = await PARKED.dispatch()
    await cancel(q, run, cascade=True)
    assert [info.workflow_id for info in await q.list_workflows("waiting_for_signal")] == [bystander]
    assert len(await q.list_workflows("completed")) == 1


@pytest.mark.parametrize("last", ["waiting", "failed"])
async def test_cancelling_a_parent_undoes_its_nested_run_first(q, last):
    log = []
    child = W.then(count).compensate_with(notes(log, "inner")).on_cancel(notes(log, "inner hook"))
    child = child.wait_for_signal("go") if last == "waiting" else child.then(refuse)
    run = await W.then(count).compensate_with(notes(log, "outer")).run_workflow(child).dispatch()
    await q.advance()
    await cancel(q, run)
    assert log == ["inner", "inner hook", "outer"]


@pytest.mark.parametrize("ending", ["cancel", "failure"])
async def test_completed_nested_runs_are_undone_in_their_turn_at_any_depth_even_after_a_purge(q, ending):
    log = []
    inner = W.then(count).compensate_with(records(log)).then(gives()).compensate_with(refuse)
    middle = W.run_workflow(inner).on_cancel(notes(log, "middle hook"))
    parent = W.then(count).compensate_with(notes(log, "first")).run_workflow(middle, name="lap")
    parent = parent.repeat_until("lap", "n", 3).run_workflow(W.then(gives()).on_cancel(notes(log, "never")))
    parent = parent.then(gives()).compensate_with(notes(log, "last")).wait_for_approval().compensate_on_failure()
    run = await parent.dispatch()
    await q.advance(days=1)
    assert await q.purge(0) == 0
    await (q.cancel_workflow if ending == "cancel" else q.reject_workflow)(run)
    info = await q.wait_for_status(run)
    assert log == ["last", {"n": 3}, "middle hook", {"n": 2}, "middle hook", "first"]
    assert [error.message for error in info.cleanup_failures] == ["refused"] * 2
    assert [each.status for each in await q.list_workflows(limit=5)] == ["completed"] + ["cancelled"] * 4
    assert await q.purge(0) == 6


async def test_a_wait_that_timed_out_is_not_undone_unless_a_nested_run_had_started(q):
    log = []
    builder = W.wait_for_signal("paid", timeout=1, on_timeout="b").compensate_with(notes(log, "refund"))
    builder = builder.run_workflow(PARKED, name="b", timeout=1, on_timeout="c").compensate_with(notes(log, "b"))
    builder = builder.run_workflow(PARKED, name="c", timeout=1, on_timeout="d")
    run = await builder.compensate_with(notes(log, "c"), if_started=True).wait_for_approval(name="d").dispatch()
    await q.advance(5)
    await cancel(q, run)
    assert log == ["c"]


async def test_a_steps_own_compensation_replaces_those_of_its_nested_run(q):
    log = []
    child = W.then(count).compensate_with(notes(log, "inner"))
    run = await W.run_workflow(child).compensate_with(notes(log, "own")).wait_for_approval().dispatch()
    await q.advance()
    await cancel(q, run)
    assert log == ["own"]


async def test_a_nested_run_whose_result_was_refused_is_undone_once(q):
    log = []
    child = W.then(gives(text="x" * 100)).compensate_with(notes(log, "inner"))
    run = await W.run_workflow(child).max_state_bytes(50).dispatch()
    assert (await failure(q, run)).type == "BudgetExceeded"
    await q.retry_workflow(run)
    await failure(q, run)
    await cancel(q, run)
    assert log == ["inner"]


async def test_a_compensation_can_wait_for_a_signal_and_no_other_is_taken(q):
    log = []

    async def refund(ctx):
        log.append(await ctx.wait_for_signal("confirmation", "refunded"))

    run = await W.then(count).compensate_with(step(refund)).wait_for_signal("go").dispatch()
    await q.advance()
    await q.cancel_workflow(run)
    await q.advance()
    with pytest.raises(WorkflowFinished):
        await q.signal(run, "go")
    await q.signal(run, "refunded", 7)
    assert ((await q.wait_for_status(run)).status, log) == ("cancelled", [7])


async def test_a_hook_that_failed_has_fresh_once_values_for_the_next_failure(q):
    log = []

    async def alert(ctx):
        await ctx.once("page", log.append, "paged")
        raise NonRetryable("no ticket")

    run = await W.then(refuse).on_failure(step(alert)).dispatch()
    await failure(q, run)
    await q.retry_workflow(run)
    await failure(q, run)
    assert log == ["paged"] * 2


async def test_cancel_remaining_spares_the_runs_that_one_was_to_start_after(q):
    earlier = await PARKED.dispatch()
    await cancel(q, await q.dispatch(W.wait_for_workflows("ids", cancel_remaining=True), after=earlier))
    assert (await q.workflow_status(earlier)).status == "waiting_for_signal"


async def test_a_handler_can_cancel_its_own_run(q):
    async def quit_(ctx):
        await Queuety.cancel_workflow(ctx.workflow_id)
        return {"kept": True}

    info = await q.wait_for_status(await W.then(step(quit_)).then(count).dispatch())
    assert (info.status, info.state) == ("cancelled", {})


async def test_control_of_a_missing_or_completed_run_is_refused(q):
    run = await W.then(count).dispatch()
    await q.result(run)
    for call in (q.cancel_workflow, q.pause_workflow, q.resume_workflow, q.retry_workflow, q.set_limits):
        with pytest.raises(WorkflowNotFound):
            await call(999)
        with pytest.raises(WorkflowFinished):
            await call(run)
    with pytest.raises(InvalidTransition, match="only a failed run"):
        await q.retry_workflow(await PARKED.dispatch())


async def test_pause_lets_the_running_step_finish_and_starts_no_other(q):
    held = Held(first=True)
    run = await W.then(held.handler).then(count).dispatch()
    await held.started.wait()
    await q.pause_workflow(run)
    await q.pause_workflow(run)
    held.release.set()
    await q.advance(days=1)
    info = await q.workflow_status(run)
    assert (info.status, info.state) == ("paused", {"first": True})
    await q.resume_workflow(run)
    assert await q.result(run) == {"first": True, "n": 1}


async def test_whatever_comes_during_a_pause_takes_effect_on_resume(q):
    @step
    async def second_time(ctx):
        if ctx.attempt == 1:
            raise OSError

    other = await PARKED.dispatch()
    flows = {
        "signal": PARKED,
        "gate": W.wait_for_approval(),
        "timer": W.delay(60),
        "timeout": W.wait_for_input(timeout=60, on_timeout="after"),
        "backoff": W.then(second_time),
        "branches": W.for_each("items", second_time),
        "workflow": W.wait_for_workflow(other),
        "nested": W.run_workflow(W.delay(60)),
    }
    runs = {kind: await flow.then(count, "after").dispatch({"items": [1, 2]}) for kind, flow in flows.items()}
    await q.advance()
    for run in runs.values():
        await q.pause_workflow(run)
    await q.signal(runs["signal"], "go")
    await q.approve_workflow(runs["gate"])
    await q.signal(other, "go")
    await q.advance(days=1)
    for kind, run in runs.items():
        info = await q.workflow_status(run)
        assert (info.status, "n" in info.state) == ("paused", False), kind
        await q.resume_workflow(run)
        assert (await q.result(run))["n"] == 1, kind


async def test_a_paused_fan_out_starts_no_more_branches_and_can_be_cancelled(q):
    log, held = [], Held()
    run = (
        await W.for_each("items", held.handler, concurrency=2)
        .on_cancel(notes(log, "hook"))
        .dispatch({"items": [0] * 9})
    )
    await held.started.wait()
    await q.pause_workflow(run)
    held.release.set()
    assert (await settled(q, run)).progress == {"done": 2, "total": 9, "failed": 0}
    await cancel(q, run)
    assert log == ["hook"]


async def test_retry_continues_from_the_failed_step_with_a_raised_limit(q):
    log = []
    run = await W.then(notes(log, 1)).then(notes(log, 2), cost_units=50).max_cost_units(40).dispatch()
    await failure(q, run)
    await q.retry_workflow(run)
    assert (await failure(q, run)).type == "BudgetExceeded"
    with pytest.raises(TypeError, match="max_cost"):
        await q.retry_workflow(run, max_cost=80)
    await q.retry_workflow(run, max_cost_units=80)
    await q.result(run)
    info = await q.workflow_status(run)
    assert (log, info.error, info.budget["max_cost_units"], info.budget["cost_units"]) == ([1, 2], None, 80, 51)


async def test_retrying_a_parent_continues_its_nested_run(q):
    log, broken = [], [True]

    async def fragile():
        if broken:
            raise NonRetryable

    run = await W.run_workflow(W.then(notes(log, "once", a=1)).then(step(fragile))).dispatch()
    await failure(q, run)
    broken.clear()
    await q.retry_workflow(run)
    assert (await q.result(run), log) == ({"a": 1}, ["once"])


async def test_set_limits_changes_the_budgets_of_a_live_run(q):
    flow = PARKED.then(count).then(count).max_cost_units(2)
    raised, lowered = await flow.dispatch(limits={"max_cost_units": 1}), await flow.dispatch()
    await q.set_limits(raised, max_cost_units=None)
    await q.set_limits(lowered, max_cost_units=1)
    for run in (raised, lowered):
        await q.signal(run, "go")
    assert await q.result(raised) == {"n": 2}
    assert (await failure(q, lowered)).type == "BudgetExceeded"


async def test_compensations_get_back_values_that_grew_shrank_came_and_went(q):
    log, left = [], []

    async def lap(state):
        n = state["n"] + 1
        output = {"n": n, "log": [*state["log"][: 999 if n % 40 else 1], "é" * 50], f"k{n % 3}": n}
        left.append(output)
        return output

    flow = W.then(step(lap), "top").compensate_with(records(log)).repeat_until("top", "n", 120).prune_state_after(1)
    run = await flow.wait_for_signal("go").dispatch({"n": 0, "log": []})
    await q.wait_for_status(run, "waiting_for_signal")
    await cancel(q, run)
    assert log == left[::-1]


@pytest.mark.parametrize("cascade", [True, False])
async def test_cancelled_handler_starts_no_child_behind_a_cascade(q, cascade):
    held = Held()

    async def spawn():
        try:
            await held.handler()
        finally:
            await q.dispatch(Queuety.workflow("late").wait_for_signal("go"))

    async def hook():
        await q.dispatch(Queuety.workflow("notice").wait_for_signal("go"))

    run = await q.dispatch(W.then(step(spawn)).on_cancel(step(hook)))
    await held.started.wait()
    await cancel(q, run, cascade=cascade)
    assert len(await q.list_workflows(name="late")) == (0 if cascade else 1)
    assert len(await q.list_workflows(name="notice")) == 1
