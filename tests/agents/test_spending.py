"""charge, reserve and remaining_cost_units, within one run and under a tree cap."""

import asyncio
import random

import pytest

from queuety_async import BudgetExceeded, Queuety, WorkflowCancelled, WorkflowFailed, handler


async def budget(q, run):
    return (await q.workflow_status(run)).budget


async def failure(q, run):
    with pytest.raises(WorkflowFailed) as raised:
        await q.result(run, timeout=30)
    return raised.value.error


async def let_it_be_refused(ctx):
    """A round trip through the writer, after which every reservation asked for earlier has had its first verdict."""
    for _ in range(3):
        await ctx.remaining_cost_units()


async def test_charge_adds_to_the_declared_cost_and_outlives_a_failed_attempt(q):
    @handler(cost_units=2, backoff=0)
    async def step(state, ctx):
        await ctx.charge(10)
        if ctx.attempt == 1:
            raise OSError("flaky")

    run = await q.dispatch(q.workflow("w").then(step))
    await q.result(run)
    assert (await budget(q, run))["cost_units"] == 22


@pytest.mark.parametrize(("units", "fits"), [(9, True), (10, False)])
async def test_charge_past_the_limit_is_recorded_and_fails_the_run_even_if_caught(q, units, fits):
    refusals = []

    @handler
    async def step(state, ctx):
        try:
            await ctx.charge(units)
        except BudgetExceeded as error:
            refusals.append(str(error))

    run = await q.dispatch(q.workflow("w").max_cost_units(10).then(step))
    status = await q.wait_for_status(run)
    assert (status.status, status.budget["cost_units"]) == ("completed" if fits else "failed", 10)
    assert ["max_cost_units is 10" in text for text in refusals] == ([] if fits else [True])


async def test_amounts_are_whole_and_not_negative(q):
    @handler
    async def step(state, ctx):
        for bad in (-1, 0.5, "3", True):
            with pytest.raises(ValueError, match="units"):
                await ctx.charge(bad)
            with pytest.raises(ValueError, match="units"):
                async with ctx.reserve(bad):
                    pass

    run = await q.dispatch(step)
    await q.result(run)
    assert (await budget(q, run))["cost_units"] == 1


@pytest.mark.parametrize("fails", [False, True])
async def test_reservation_releases_what_was_not_charged(q, fails):
    @handler
    async def step(state, ctx):
        try:
            async with ctx.reserve(99):
                await ctx.charge(30)
                if fails:
                    raise OSError
        except OSError:
            pass
        return {"left": await ctx.remaining_cost_units()}

    run = await q.dispatch(q.workflow("w").max_cost_units(100).then(step))
    assert await q.result(run) == {"left": 69}
    assert (await budget(q, run))["cost_units"] == 31


async def test_reservation_that_cannot_fit_never_runs_its_block_and_may_be_caught(q):
    @handler
    async def step(state, ctx):
        with pytest.raises(BudgetExceeded, match="max_cost_units is 10"):
            async with ctx.reserve(10):
                raise AssertionError("admitted")
        async with ctx.reserve(9):
            await ctx.charge(9)

    run = await q.dispatch(q.workflow("w").max_cost_units(10).then(step))
    await q.result(run, timeout=30)
    assert (await budget(q, run))["cost_units"] == 10


async def test_remaining_is_none_without_a_limit_and_else_the_tightest(q):
    @handler
    async def look(state, ctx):
        return {"left": await ctx.remaining_cost_units()}

    child = q.workflow("child").max_cost_units(50).then(look)
    assert await q.result(await q.dispatch(look)) == {"left": None}
    for cap, left in ((20, 19), (500, 49)):
        assert await q.result(await q.dispatch(q.workflow("w").max_tree_cost_units(cap).run_workflow(child))) == {
            "left": left
        }


@pytest.mark.parametrize(("first_spends", "second"), [(10, "admitted"), (60, "refused")])
async def test_reservation_waits_for_another_and_is_then_judged_on_what_that_spent(q, first_spends, second):
    holding, asking = asyncio.Event(), asyncio.Event()
    order = []

    @handler
    async def branch(state, item, ctx):
        if item == "first":
            async with ctx.reserve(60):
                holding.set()
                await asking.wait()
                await let_it_be_refused(ctx)
                order.append("first")
                await ctx.charge(first_spends)
            return
        await holding.wait()
        asking.set()
        try:
            async with ctx.reserve(60):
                order.append("admitted")
        except BudgetExceeded:
            order.append("refused")

    flow = q.workflow("w").max_cost_units(100).for_each("items", branch)
    await q.result(await q.dispatch(flow, {"items": ["first", "second"]}), timeout=30)
    assert order == ["first", second]


async def test_concurrent_reservations_of_one_handler_take_turns(q):
    open_now, most = 0, 0

    @handler
    async def step(state, ctx):
        async def call():
            nonlocal open_now, most
            async with ctx.reserve(40):
                open_now += 1
                most = max(most, open_now)
                await ctx.charge(1)
                open_now -= 1

        await asyncio.gather(*(call() for _ in range(6)))

    run = await q.dispatch(q.workflow("w").max_cost_units(100).then(step))
    await q.result(run, timeout=30)
    assert (most, (await budget(q, run))["cost_units"]) == (2, 7)


async def test_waiting_reservation_goes_ahead_when_the_cap_is_raised(q):
    admitted = asyncio.Event()

    @handler
    async def step(state, ctx):
        async def second():
            async with ctx.reserve(60):
                admitted.set()

        async def first():
            async with ctx.reserve(60):
                await let_it_be_refused(ctx)
                assert not admitted.is_set()
                await q.set_limits(ctx.workflow_id, max_cost_units=200)
                await admitted.wait()

        await asyncio.gather(first(), second())

    await q.result(await q.dispatch(q.workflow("w").max_cost_units(100).then(step, max_attempts=1)), timeout=30)


async def test_nested_reservation_does_not_wait_for_the_one_around_it(q):
    @handler
    async def step(state, ctx):
        async with ctx.reserve(60), ctx.reserve(60):
            pass

    assert (await failure(q, await q.dispatch(q.workflow("w").max_cost_units(100).then(step)))).type == "BudgetExceeded"


@pytest.mark.parametrize("where", ["one handler", "two runs"])
async def test_holders_that_each_want_more_do_not_deadlock(q, where):
    both = asyncio.Barrier(2)
    outcomes = []

    async def greedy(ctx):
        try:
            async with ctx.reserve(40):
                await both.wait()
                async with ctx.reserve(40):
                    outcomes.append("admitted")
        except BudgetExceeded:
            outcomes.append("refused")

    @handler
    async def step(state, ctx):
        await asyncio.gather(*(greedy(ctx) for _ in range(2 if where == "one handler" else 1)))

    child = q.workflow("child").then(step)
    flow = q.workflow("w").max_tree_cost_units(100).start_agents("tasks", child).wait_for_agents()
    await q.result(await q.dispatch(flow, {"tasks": [1] if where == "one handler" else [1, 2]}), timeout=10)
    assert sorted(outcomes) == ["admitted", "refused"]


@pytest.mark.parametrize("by", ["reservation", "declared cost"])
async def test_child_does_not_wait_for_its_ancestors_reservation(q, by):
    @handler(cost_units=60 if by == "declared cost" else 1)
    async def child(state, ctx):
        async with ctx.reserve(60 if by == "reservation" else 0):
            pass

    @handler
    async def parent(state, ctx):
        async with ctx.reserve(60):
            return {"child": (await failure(q, await Queuety.dispatch(child))).type}

    run = await q.dispatch(q.workflow("w").max_tree_cost_units(100).then(parent, max_attempts=1))
    assert await q.result(run, timeout=30) == {"child": "BudgetExceeded"}


async def test_waiting_reservations_hold_no_slot(database):
    @handler
    async def helper():
        pass

    @handler
    async def branch(state, item, ctx):
        async with ctx.reserve(60):
            await q.result(await q.dispatch(helper))

    async with Queuety(database, concurrency=1) as q:
        run = await q.dispatch(q.workflow("w").max_cost_units(100).for_each("items", branch), {"items": [1, 2, 3]})
        assert (await q.result(run, timeout=30))["branch_results"]["succeeded"] == 3


@pytest.mark.parametrize("by", ["cancel", "step timeout", "own timeout"])
async def test_reservation_cut_short_counts_as_spent(q, by):
    inside = asyncio.Event()

    @handler(max_attempts=1, timeout=1 if by == "step timeout" else None)
    async def step(state, ctx):
        async with asyncio.timeout(None) as limit, ctx.reserve(50):
            await ctx.charge(20)
            inside.set()
            if by == "own timeout":
                limit.reschedule(0)
            await asyncio.Event().wait()

    run = await q.dispatch(q.workflow("w").max_cost_units(100).then(step))
    if by == "cancel":
        await inside.wait()
        await q.cancel_workflow(run)
    assert (await q.wait_for_status(run, timeout=30)).budget["cost_units"] == 50


@pytest.mark.parametrize("final", [False, True])
async def test_cancelled_run_counts_its_reservation_until_the_handler_settles_it(q, final):
    inside, stopped = asyncio.Event(), asyncio.Event()

    @handler
    async def step(state, ctx):
        async with ctx.reserve(50):
            try:
                inside.set()
                await asyncio.Event().wait()
            finally:
                await stopped.wait()
                await ctx.charge(20, final=final)

    run = await q.dispatch(q.workflow("w").max_tree_cost_units(100).then(step, cost_units=0))
    await inside.wait()
    await q.cancel_workflow(run)
    assert (await q.wait_for_status(run, timeout=0.1)).budget["cost_units"] == 50
    stopped.set()
    budget = (await q.wait_for_status(run)).budget
    assert budget["cost_units"] == budget["tree_cost_units"] == (20 if final else 50)


async def test_reservation_given_up_before_its_block_began_costs_nothing(q):
    @handler
    async def step(state, ctx):
        async def call():
            async with ctx.reserve(50):
                raise AssertionError("admitted")

        asking = asyncio.create_task(call())
        await asyncio.sleep(0)
        asking.cancel()
        await asyncio.wait([asking])
        await let_it_be_refused(ctx)

    run = await q.dispatch(q.workflow("w").max_cost_units(100).then(step))
    await q.result(run)
    assert (await budget(q, run))["cost_units"] == 1


async def test_tree_cap_counts_every_descendant_and_each_run_counts_only_itself(q):
    @handler(cost_units=2)
    async def leaf(state, ctx):
        await ctx.charge(5)

    @handler
    async def middle(state):
        await Queuety.result(await Queuety.dispatch(leaf))

    child = q.workflow("child").then(middle).run_workflow(q.workflow("nested").then(leaf))
    flow = q.workflow("w").max_tree_cost_units(37).then(leaf).start_agents("tasks", child).wait_for_agents()
    run = await q.dispatch(flow, {"tasks": [1, 2]})
    await q.result(run, timeout=30)
    spent = await budget(q, run)
    assert (spent["cost_units"], spent["tree_cost_units"], spent["max_tree_cost_units"]) == (7, 37, 37)


async def test_tree_cap_outlasts_the_run_that_set_it_and_can_be_topped_up(q):
    calls = []

    @handler(cost_units=30)
    async def work(state):
        calls.append(1)

    child = q.workflow("child").wait_for_signal("go").then(work)
    root = await q.dispatch(q.workflow("w").max_tree_cost_units(29).start_agents("tasks", child), {"tasks": [1]})
    (started,) = (await q.result(root))["agent_workflow_ids"]
    await q.signal(started, "go")
    assert f"max_tree_cost_units of workflow {root} is 29" in (await failure(q, started)).message
    assert not calls
    await q.set_limits(root, max_tree_cost_units=30)
    await q.retry_workflow(started)
    await q.result(started)
    assert (await budget(q, root))["tree_cost_units"] == 30


async def test_inner_cap_cannot_lift_the_outer(q):
    @handler(cost_units=30)
    async def work(state):
        raise AssertionError("started")

    inner = q.workflow("inner").max_tree_cost_units(1000).run_workflow(q.workflow("leaf").then(work))
    run = await q.dispatch(q.workflow("outer").max_tree_cost_units(20).run_workflow(inner))
    assert "is 20" in (await failure(q, run)).message


@pytest.mark.parametrize("seed", range(3))
async def test_reserved_work_never_passes_the_cap(database, seed):
    really_spent = []

    @handler(backoff=0)
    async def spender(state, ctx):
        chance = random.Random(f"{seed}-{state['agent_task']}-{ctx.attempt}")
        for _ in range(4):
            most = chance.randint(1, 60)
            async with ctx.reserve(most):
                really_spent.append(chance.randint(0, most))
                await ctx.charge(really_spent[-1])
            if chance.random() < 0.15:
                raise OSError

    flow = Queuety.workflow("w").max_tree_cost_units(300)
    flow = flow.start_agents("tasks", Queuety.workflow("c").then(spender, cost_units=0))
    async with Queuety(database, concurrency=3) as q, Queuety(database, concurrency=3):
        run = await q.dispatch(flow.wait_for_agents(mode="settled"), {"tasks": [*range(12)]})
        await q.result(run, timeout=60)
        assert 240 < sum(really_spent) == (await budget(q, run))["tree_cost_units"] <= 300


WORKER = """
    import asyncio, sys
    from queuety_async import Queuety, handler

    async def pause():
        print("working")
        if sys.argv[2] == "stuck":
            await asyncio.Event().wait()

    @handler(name="spending_declared", cost_units=30)
    async def declared(state):
        await pause()

    @handler(name="spending_reserved")
    async def reserved(state, ctx):
        async with ctx.reserve(30):
            await pause()
            await ctx.charge(30)

    async def main():
        async with Queuety(sys.argv[1], concurrency=1, lease=2) as q:
            if sys.argv[2] == "stuck":
                step = declared if sys.argv[3] == "declared" else reserved
                child = q.workflow("child").then(step, cost_units=30 if step is declared else 0)
                flow = q.workflow("root").max_tree_cost_units(100).start_agents("tasks", child)
                await q.dispatch(flow.wait_for_agents(mode="settled"), {"tasks": [*range(10)]})
            await asyncio.Event().wait()

    asyncio.run(main())
"""


@pytest.mark.parametrize(("how", "completed"), [("declared", 3), ("reserved", 2)])
async def test_tree_cap_holds_over_two_processes_of_which_one_is_killed(database, spawn, how, completed):
    doomed = await spawn(WORKER, database, "stuck", how)
    await doomed.expect("working")
    survivor = await spawn(WORKER, database, "busy")
    await survivor.expect("working")
    await doomed.kill()
    async with Queuety(database, worker=False) as q:
        (root,) = await q.list_workflows(name="root")
        assert len((await q.result(root.workflow_id, timeout=60))["agent_results"]) == completed
        assert (await budget(q, root.workflow_id))["tree_cost_units"] == 90
        assert {run.error.type for run in await q.list_workflows("failed")} == {"BudgetExceeded"}
    await survivor.kill()
    assert survivor.lines == ["working"] * completed


async def test_spans_and_metrics_carry_real_charges(database):
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    @handler(cost_units=2)
    async def step(state, ctx):
        async with ctx.reserve(50):
            await ctx.charge(7)

    spans, metrics, tracer = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    tracer.add_span_processor(SimpleSpanProcessor(spans))
    async with Queuety(database, tracer_provider=tracer, meter_provider=MeterProvider([metrics])) as q:
        await q.result(await q.dispatch(q.workflow("w").then(step, "paid")))
    (span,) = [span for span in spans.get_finished_spans() if span.name == "step paid"]
    assert (span.attributes["queuety.step.cost_units"], span.attributes["queuety.workflow.cost_units"]) == (9, 9)
    (scope,) = metrics.get_metrics_data().resource_metrics[0].scope_metrics
    (cost,) = [metric for metric in scope.metrics if "cost" in metric.name]
    assert sum(point.value for point in cost.data.data_points) == 9


@pytest.mark.parametrize("limit", ["max_cost_units", "max_tree_cost_units"])
@pytest.mark.parametrize("role", ["compensate_with", "on_cancel"])
async def test_cleanup_runs_whatever_it_declares_but_cannot_reserve_past_a_cap(q, limit, role):
    @handler(cost_units=4)
    async def step(state):
        pass

    @handler(cost_units=1000)
    async def runaway(state, ctx):
        for _ in range(10):
            async with ctx.reserve(3):
                await ctx.charge(3)

    builder = getattr(q.workflow("w").then(step), role)(runaway).wait_for_signal("never")
    run = await q.dispatch(getattr(builder, limit)(12))
    await q.wait_for_status(run, "waiting_for_signal")
    await q.cancel_workflow(run)
    with pytest.raises(WorkflowCancelled):
        await q.result(run, timeout=30)
    info = await q.workflow_status(run)
    assert info.budget["cost_units"] == 10
    assert [each.type for each in info.cleanup_failures] == ["BudgetExceeded"]


async def test_no_free_step_starts_once_a_cap_is_passed(database):
    @handler
    async def spend(ctx):
        await ctx.charge(30)

    agent = Queuety.workflow("agent").then(spend, cost_units=0)
    team = (
        Queuety.workflow("team").max_tree_cost_units(100).start_agents("tasks", agent).wait_for_agents(mode="settled")
    )
    async with Queuety(database, concurrency=1) as q:
        run = await q.dispatch(team, {"tasks": [*range(20)]})
        await q.result(run, timeout=30)
        retried = (await q.list_workflows("failed"))[0].workflow_id
        await q.retry_workflow(retried)
        assert (await failure(q, retried)).type == "BudgetExceeded"
        assert (await budget(q, run))["tree_cost_units"] == 120


async def test_reservation_is_waited_for_again_once_its_holders_child_was_served(q):
    brief_open, brief_over, child_done, let_go = (asyncio.Event() for _ in range(4))

    @handler
    async def brief(ctx):
        async with ctx.reserve(20):
            brief_open.set()
            await brief_over.wait()

    async def reserve_and_then(ctx, units, event):
        async def enter():
            async with ctx.reserve(units):
                pass

        async def refused():
            await let_it_be_refused(ctx)
            event.set()

        await asyncio.gather(enter(), refused())

    @handler
    async def child(ctx):
        await reserve_and_then(ctx, 30, brief_over)

    @handler
    async def holder(ctx):
        await brief_open.wait()
        async with ctx.reserve(60):
            await q.result(await q.dispatch(child))
            child_done.set()
            await let_go.wait()

    @handler
    async def sibling(ctx):
        await child_done.wait()
        await reserve_and_then(ctx, 50, let_go)

    @handler
    async def root():
        return [await q.dispatch(each) for each in (brief, holder, sibling)]

    for run in (await q.result(await q.dispatch(root, limits={"max_tree_cost_units": 100})))["result"]:
        assert (await q.wait_for_status(run, timeout=30)).error is None


@pytest.mark.parametrize(("declared", "reserved", "directly"), [(60, 0, True), (1, 60, True), (1, 60, False)])
async def test_run_that_needs_the_funds_of_a_sibling_awaiting_it_is_refused(q, declared, reserved, directly):
    @handler(cost_units=60)
    async def research():
        pass

    @handler(cost_units=declared)
    async def write(state, ctx):
        async with ctx.reserve(reserved):
            await q.signal(state["other"], "go")
            through_a_child = Queuety.workflow("child").wait_for_workflow("other")
            await q.wait_for_status(state["other"] if directly else await q.dispatch(through_a_child, dict(state)))

    @handler
    async def root():
        other = await q.dispatch(Queuety.workflow("research").wait_for_signal("go").then(research))
        return [other, await q.dispatch(write, {"other": other})]

    other, writer = (await q.result(await q.dispatch(root, limits={"max_tree_cost_units": 100})))["result"]
    assert (await failure(q, other)).type == "BudgetExceeded"
    await q.result(writer, timeout=30)
