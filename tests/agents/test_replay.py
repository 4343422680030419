"""A handler that starts again takes the path that it took before, or fails. It repeats nothing that it has done."""

import asyncio
import contextlib
import itertools

import anyio
import pytest
from pydantic import BaseModel, ValidationError

from queuety_async import Queuety, RetryAfter, WorkflowFailed, handler
from support.replays import child, finish, job, parked


async def children(q, run):
    return [each for each in await q.list_workflows() if each.parent_workflow_id == run]


class Declined(Exception):
    def __init__(self, code, *, gateway):
        super().__init__(f"declined with {code}")
        self.code, self.gateway = code, gateway


class Order(BaseModel):
    amount: int


@pytest.mark.parametrize("catches", [False, True])
async def test_answer_holds_only_for_the_request_that_was_shown(q, catches):
    amounts, paid = [10, 9000, 9000, 9000], []

    async def pay(state, ctx):
        amount = amounts.pop(0)
        with contextlib.suppress(Exception if catches else ()):
            await ctx.wait_for_decision("ok", {"amount": amount})
        await ctx.once("pay", paid.append, amount)

    run = await q.dispatch(job(pay))
    await parked(q, run)
    await q.approve_workflow(run)
    error = (await q.wait_for_status(run, "failed")).error
    assert error.type == "ReplayDiverged" and '{"amount":10}' in error.message and '{"amount":9000}' in error.message
    assert paid == []
    await q.retry_workflow(run)
    assert (await parked(q, run)).wait_details["request"] == {"amount": 9000}
    await q.approve_workflow(run)
    await q.result(run)
    assert paid == [9000]


async def test_equal_request_in_another_order_is_the_same(q):
    requests = [{"a": 1, "b": {1, 9}}, {"b": {9, 1}, "a": 1.0}]

    async def ask(state, ctx):
        return await ctx.wait_for_decision("ok", requests.pop(0))

    run = await q.dispatch(job(ask))
    await parked(q, run)
    await q.approve_workflow(run)
    assert (await q.result(run))["outcome"] == "approved"


@pytest.mark.parametrize("then", ["another signal", "decision", "once"])
async def test_key_that_comes_to_mean_something_else_diverges(q, then):
    starts = []

    async def fickle(state, ctx):
        starts.append(1)
        if len(starts) == 1:
            await ctx.wait_for_signal("k", "go")
        elif then == "once":
            await ctx.once("k", list)
        else:
            await (ctx.wait_for_decision("k") if then == "decision" else ctx.wait_for_signal("k", "other"))

    with pytest.raises(WorkflowFailed, match="ReplayDiverged.*signal 'go'"):
        await finish(q, await q.dispatch(job(fickle)))


def _invalid():
    try:
        Order(amount="many")
    except ValidationError as error:
        return error


FAILURES = {
    "custom": (Declined(51, gateway=object()), lambda e: isinstance(e, Declined) and e.code == 51),
    "os": (ConnectionResetError(104, "reset"), lambda e: isinstance(e, ConnectionResetError) and e.errno == 104),
    "key": (KeyError("card"), lambda e: isinstance(e, KeyError) and e.args == ("card",)),
    "group": (ExceptionGroup("g", [ValueError("v")]), lambda e: isinstance(e.exceptions[0], ValueError)),
    "pydantic": (_invalid(), lambda e: isinstance(e, ValidationError) and e.errors()[0]["loc"] == ("amount",)),
}


@pytest.mark.parametrize("kind", FAILURES)
@pytest.mark.parametrize("across", ["wait", "retry"])
async def test_failure_that_the_handler_got_past_is_replayed(q, kind, across):
    (failure, is_alike), calls, caught = FAILURES[kind], [], []

    async def card():
        calls.append("card")
        if len(calls) == 1:
            raise failure

    async def pay(state, ctx):
        try:
            await ctx.once("card", card)
        except Exception as error:
            caught.append(error)
            await ctx.once("invoice", calls.append, "invoice")
        if across == "wait":
            await ctx.wait_for_signal("w", "go")
        elif ctx.attempt == 1:
            raise RuntimeError

    run = await q.dispatch(job(pay))
    await (finish(q, run) if across == "wait" else q.result(run))
    assert calls == ["card", "invoice"]
    assert len(caught) == 2 and all(map(is_alike, caught))
    assert kind == "group" or str(caught[0]) == str(caught[1])


@pytest.mark.parametrize("how", ["raise", "log and raise", "translate", "collect"])
async def test_failure_that_ended_the_attempt_is_tried_again(q, how):
    calls = []

    async def flaky():
        calls.append(1)
        if len(calls) == 1:
            raise ConnectionError
        return "fine"

    async def work(state, ctx):
        if how == "collect":
            results = await asyncio.gather(ctx.once("a", flaky), ctx.once("b", list), return_exceptions=True)
            assert results[0] == "fine"
            return results[0]
        try:
            return await ctx.once("a", flaky)
        except ConnectionError:
            if how == "translate":
                raise RetryAfter(0) from None
            if how == "log and raise":
                await ctx.once("log", list)
            raise

    assert await q.result(await q.dispatch(job(work))) == {"result": "fine"}
    assert len(calls) == 2


async def test_attempt_that_gets_further_starts_the_count_of_failures_again(q):
    refused = set()

    async def turn(number):
        if number in (2, 5, 8, 9) and (number not in refused or number == 9):
            refused.add(number)
            raise ConnectionError("429")

    async def agent(state, ctx):
        for number in range(10):
            await ctx.once(f"turn:{number}", turn, number)

    run = await q.dispatch(job(agent))
    with pytest.raises(WorkflowFailed):
        await q.result(run)
    assert refused == {2, 5, 8, 9}
    assert sum(event.kind == "attempt" for event in await q.workflow_timeline(run)) == 6


async def test_attempts_that_only_change_their_keys_still_run_out(q):
    async def restless(state, ctx):
        await ctx.once(f"try:{ctx.attempt}", list)
        raise RuntimeError(ctx.attempt)

    with pytest.raises(WorkflowFailed, match="RuntimeError: 3"):
        await q.result(await q.dispatch(job(restless)))


STARTS = {
    "dispatch": (lambda: Queuety.dispatch(child, {"n": 1}), 1),
    "many": (lambda: Queuety.dispatch_many(child, [{"n": 1}, {"n": 1}]), 2),
    "batch": (lambda: Queuety.create_batch([child, child]), 1),
    "chain": (lambda: Queuety.chain([child, child]), 2),
    "unique": (lambda: Queuety.dispatch(child, unique="one"), 1),
    "builder": (lambda: Queuety.workflow("built").then(child).dispatch(), 1),
    "two equal": (lambda: asyncio.gather(Queuety.dispatch(child), Queuety.dispatch(child)), 2),
}


@pytest.mark.parametrize("form", STARTS)
async def test_handler_that_starts_again_dispatches_nothing_twice(q, form):
    (start, count), ids = STARTS[form], []

    async def parent(state, ctx):
        ids.append(await start())
        await ctx.wait_for_signal("w", "go")
        if ctx.attempt == 1:
            raise RuntimeError

    run = await q.dispatch(job(parent))
    await finish(q, run)
    assert len(ids) == 3 and ids[0] == ids[1] == ids[2]
    assert len(await children(q, run)) == count


async def test_dispatch_inside_a_once_is_not_taken_for_an_equal_one_outside(q):
    async def parent(state, ctx):
        inside = await ctx.once("start", Queuety.dispatch, child)
        outside = await Queuety.dispatch(child)
        await ctx.wait_for_signal("w", "go")
        return [inside, outside]

    run = await q.dispatch(job(parent))
    assert (await finish(q, run))["result"] == sorted(each.workflow_id for each in await children(q, run))


async def test_dispatch_whose_data_changes_across_a_wait_diverges(q):
    amounts = [10, 9000]

    async def parent(state, ctx):
        await Queuety.dispatch(child, {"amount": amounts.pop(0)})
        await ctx.wait_for_signal("w", "go")

    run = await q.dispatch(job(parent))
    with pytest.raises(WorkflowFailed, match="ReplayDiverged"):
        await finish(q, run)
    assert len(await children(q, run)) == 1


@pytest.mark.parametrize("form", ["async", "plain", "gathered"])
async def test_dispatch_whose_data_changes_across_a_retry_diverges(q, form):
    numbers, broken = itertools.count(), [True]

    def plain(state):
        Queuety.dispatch(child, {"id": next(numbers)})
        assert not broken

    async def parent(state):
        start = Queuety.dispatch(child, {"id": next(numbers)})
        await (asyncio.gather(start) if form == "gathered" else start)
        assert not broken

    run = await q.dispatch(job(plain if form == "plain" else parent))
    assert (await q.wait_for_status(run)).error.type == "ReplayDiverged"
    assert len(await children(q, run)) == 1
    broken.clear()
    await q.retry_workflow(run)
    await q.result(run)


async def test_task_that_overtakes_another_on_a_retry_has_not_diverged(q):
    async def parent(state, ctx):
        async def start(number):
            await (asyncio.sleep(0) if number == ctx.attempt else first.wait())
            assert number <= ctx.attempt
            await Queuety.dispatch(child, {"n": number})
            first.set()

        first = asyncio.Event()
        await asyncio.gather(start(1), start(2))

    run = await q.dispatch(job(parent))
    await q.result(run)
    assert len(await children(q, run)) == 2


@pytest.mark.parametrize("goes_on", [False, True])
async def test_output_of_a_generator_that_reads_its_chunks_and_waits_is_its_stream(q, goes_on):
    async def write(state, ctx):
        for letter in "ab"[len(ctx.chunks) * goes_on :]:
            yield letter
        await ctx.wait_for_signal("w", "go")
        yield "c"

    run = await q.dispatch(job(write))
    (output,) = (await finish(q, run)).values()
    assert output == [chunk.data async for chunk in q.stream(run)] == ["a", "b", "c"]


async def test_handler_that_starts_again_steers_other_runs_once(q):
    listener = await q.dispatch(Queuety.workflow("listener").wait_for_approval().wait_for_signal("never"))
    door = Queuety.machine("door").state("shut").on("push", "open").state("open").on("push", "shut")
    machine = await q.dispatch(door)

    async def sender(state, ctx):
        await Queuety.signal(listener, "ping", 1)
        await Queuety.signal(listener, "ping", 1)
        await Queuety.approve_workflow(listener)
        await Queuety.machine_event(machine, "push")
        await Queuety.fork_workflow(machine)
        await ctx.wait_for_signal("w", "go")

    run = await q.dispatch(job(sender))
    await finish(q, run)
    assert sum(event.kind == "signal" for event in await q.workflow_timeline(listener)) == 2
    assert (await q.machine_status(machine)).current_state == "open"
    assert len(await children(q, run)) == 1


async def test_finally_block_does_not_act_while_the_handler_parks(q):
    async def careful(state, ctx):
        helper = await Queuety.dispatch(Queuety.workflow("helper").wait_for_signal("never"))
        try:
            await ctx.wait_for_signal("w", "go")
            return (await Queuety.workflow_status(helper)).status
        finally:
            await Queuety.cancel_workflow(helper)

    assert (await finish(q, await q.dispatch(job(careful))))["result"] == "waiting_for_signal"


@pytest.mark.parametrize("form", ["async", "plain", "generator", "changing text"])
async def test_turns_with_waits_emit_and_charge_once_each(q, form):
    texts = iter(range(1000))

    async def chat(state, ctx):
        for turn in range(6):
            await ctx.emit([turn, next(texts) if form == "changing text" else 0])
            await ctx.charge(5)
            await ctx.wait_for_signal(f"turn:{turn}", "go")

    def plain_chat(state, ctx):
        for turn in range(6):
            ctx.emit([turn])
            ctx.charge(5)
            ctx.wait_for_signal(f"turn:{turn}", "go")

    async def yielding_chat(state, ctx):
        for turn in range(6):
            yield [turn]
            await ctx.charge(5)
            await ctx.wait_for_signal(f"turn:{turn}", "go")

    run = await q.dispatch(job({"plain": plain_chat, "generator": yielding_chat}.get(form, chat)))
    for _ in range(6):
        await parked(q, run)
        await q.signal(run, "go")
    await q.result(run)
    assert [(chunk.data[0], chunk.attempt) async for chunk in q.stream(run)] == [(turn, 1) for turn in range(6)]
    assert (await q.workflow_status(run)).budget["cost_units"] == 31


async def test_replayed_turns_need_no_funds_and_are_not_charged_again(q):
    async def agent(state, ctx):
        for turn in range(3):
            async with ctx.reserve(35):
                await ctx.charge(await ctx.once(f"turn:{turn}", lambda: 30))
        await ctx.wait_for_signal("w", "go")
        if ctx.attempt == 1:
            raise RuntimeError

    run = await q.dispatch(job(agent), limits={"max_cost_units": 100})
    await finish(q, run)
    assert (await q.workflow_status(run)).budget["cost_units"] == 91


async def test_paid_call_outside_once_is_counted_each_time_that_it_is_made(q):
    bill = []

    async def agent(state, ctx):
        async with ctx.reserve(10):
            await asyncio.sleep(0)
            bill.append(7)
            await ctx.charge(7)
        await ctx.wait_for_signal("w", "go")

    run = await q.dispatch(job(agent))
    await finish(q, run)
    assert (await q.workflow_status(run)).budget["cost_units"] == 1 + sum(bill) == 15


async def _first_by_wait(waits):
    done, _ = await asyncio.wait(map(asyncio.ensure_future, waits), return_when=asyncio.FIRST_COMPLETED)
    await asyncio.sleep(0.02)  # The loser is left waiting while the handler works on.
    (winner,) = done
    return winner.result()


async def _first_by_as_completed(waits):
    return await next(iter(asyncio.as_completed(waits)))


async def _first_by_anyio(waits):
    async def race(wait):
        results.append(await wait)
        group.cancel_scope.cancel()

    results = []
    async with anyio.create_task_group() as group:
        for wait in waits:
            group.start_soon(race, wait)
    (result,) = results
    return result


@pytest.mark.parametrize("first", [_first_by_wait, _first_by_as_completed, _first_by_anyio])
@pytest.mark.parametrize("winner", ["a", "b"])
async def test_first_signal_ends_a_race_and_wins_every_replay(q, first, winner):
    won = []

    async def race(state, ctx):
        won.append(await first([ctx.wait_for_signal(name, name) for name in "ab"]))
        await ctx.wait_for_signal("w", "go")

    run = await q.dispatch(job(race))
    await parked(q, run)
    await q.signal(run, winner, winner)
    await q.signal(run, {"a": "b", "b": "a"}[winner], "loser")
    await finish(q, run)
    assert set(won) == {winner}


async def test_signal_that_loses_a_race_is_kept_for_the_next(q):
    async def listen(state, ctx):
        heard = []
        for turn in range(4):
            waits = [asyncio.create_task(ctx.wait_for_signal(f"{name}:{turn}", name)) for name in "ab"]
            (done,), (pending,) = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            pending.cancel()
            heard.append(done.result())
        return heard

    run = await q.dispatch(job(listen))
    await parked(q, run)
    await asyncio.gather(*(q.signal(run, name, number) for number, name in enumerate("baab")))
    assert (await q.result(run, timeout=20))["result"] == [0, 1, 2, 3]


async def test_gathered_gates_are_open_together_and_keep_their_tokens(q):
    async def both(state, ctx):
        return await asyncio.gather(ctx.wait_for_decision("legal", "L"), ctx.wait_for_decision("money", "M"))

    run = await q.dispatch(job(both))
    tokens = {gate["request"]: gate["token"] for gate in (await parked(q, run)).wait_details["gates"]}
    await q.reject_workflow(run, token=tokens["M"])
    await parked(q, run)
    await q.approve_workflow(run, token=tokens["L"])
    assert [each["outcome"] for each in (await q.result(run))["result"]] == ["approved", "rejected"]


@pytest.mark.parametrize("winner", ["signal", "work"])
async def test_wait_can_race_ordinary_work(q, winner):
    begun, work = asyncio.Event(), asyncio.get_running_loop().create_future()

    async def race(state, ctx):
        begun.set()
        stop = asyncio.create_task(ctx.wait_for_signal("stop", "stop"))
        done, _ = await asyncio.wait([stop, work], return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()

    run = await q.dispatch(job(race))
    await begun.wait()
    if winner == "signal":
        await q.signal(run, "stop", "signal")
    else:
        asyncio.get_running_loop().call_later(0.05, work.set_result, "work")
    assert await q.result(run, timeout=20) == {"result": winner}


async def _signal_or_event(ctx, event):
    racers = [asyncio.create_task(ctx.wait_for_signal("w", "go")), asyncio.create_task(event.wait())]
    try:
        await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
    finally:
        racers[1].cancel()
    return "event" if event.is_set() else "signal"


async def test_event_inside_a_parkable_block_does_not_keep_the_handler_in_memory(q):
    async def race(state, ctx):
        with ctx.parkable():
            return await _signal_or_event(ctx, asyncio.Event())

    assert await finish(q, await q.dispatch(job(race))) == {"result": "signal"}


@pytest.mark.parametrize("where", ["after the block", "in a once"])
async def test_event_that_a_parkable_block_does_not_cover_can_win_a_race(q, where):
    async def race(state, ctx):
        asyncio.get_running_loop().call_later(0.1, (event := asyncio.Event()).set)
        with ctx.parkable():
            if where == "in a once":
                return await asyncio.create_task(ctx.once("race", _signal_or_event, ctx, event))
        return await _signal_or_event(ctx, event)

    assert await q.result(await q.dispatch(job(race)), timeout=20) == {"result": "event"}


@pytest.mark.parametrize("form", ["timeout", "wait_for"])
async def test_asyncio_timeout_around_a_wait_ends_it(q, form):
    async def impatient(state, ctx):
        try:
            if form == "wait_for":
                await asyncio.wait_for(ctx.wait_for_signal("w", "never"), 0.05)
            async with asyncio.timeout(0.05):
                await ctx.wait_for_signal("w", "never")
        except TimeoutError:
            return "gave up"

    assert await q.result(await q.dispatch(job(impatient)), timeout=20) == {"result": "gave up"}


async def _in_task_group(*coroutines):
    async with asyncio.TaskGroup() as group:
        for coroutine in coroutines:
            group.create_task(coroutine)


@pytest.mark.parametrize("together", [asyncio.gather, _in_task_group])
@pytest.mark.parametrize("first", ["parks", "fails"])
async def test_work_in_flight_finishes_before_the_attempt_parks_or_fails(q, together, first):
    calls, trouble = [], asyncio.Event()

    async def ask(ctx, name):
        async with ctx.reserve(1000):
            calls.append(name)
            await trouble.wait()
            await asyncio.sleep(0.05)
            await ctx.charge(7)

    async def troubled(ctx):
        while len(calls) < 2:
            await asyncio.sleep(0.001)
        trouble.set()
        if first == "parks":
            await ctx.wait_for_signal("w", "go")
        elif ctx.attempt == 1:
            raise ConnectionError("429")

    async def team(state, ctx):
        await together(troubled(ctx), ctx.once("a", ask, ctx, "a"), ctx.once("b", ask, ctx, "b"))

    run = await q.dispatch(job(team), limits={"max_cost_units": 5000})
    await (finish(q, run) if first == "parks" else q.result(run))
    assert sorted(calls) == ["a", "b"]
    assert (await q.workflow_status(run)).budget["cost_units"] == 15


async def test_block_that_raises_having_charged_nothing_counts_as_spent(q):
    bill = []

    async def stream(state, ctx):
        async with ctx.reserve(40):
            bill.append(39)
            raise ConnectionError("The stream broke.")

    run = await q.dispatch(job(stream, max_attempts=10), limits={"max_cost_units": 100})
    info = await q.wait_for_status(run)
    assert (info.error.type, sum(bill), info.budget["cost_units"]) == ("BudgetExceeded", 78, 80)


@pytest.mark.parametrize(("how", "spent"), [("charge(0)", 0), ("charge(3)", 3), ("RetryAfter", 0), ("refused", 0)])
async def test_block_that_says_what_it_cost_is_not_forfeited(q, how, spent):
    async def stream(state, ctx):
        async with ctx.reserve(40):
            if how == "RetryAfter":
                raise RetryAfter(0)
            async with ctx.reserve(90) if how == "refused" else contextlib.nullcontext():
                await ctx.charge(spent)
            raise ConnectionError

    run = await q.dispatch(job(stream, max_attempts=1), limits={"max_cost_units": 100})
    assert (await q.wait_for_status(run)).budget["cost_units"] == spent


@handler
async def spend(state, ctx):
    async def turn():
        async with ctx.reserve(20):
            await ctx.charge(20)

    for number in range(2):
        await ctx.once(f"turn:{number}", turn)


@handler(backoff=0)
async def delegate(state):
    for run in await Queuety.dispatch_many(spend, [{"n": n} for n in range(4)]):
        await Queuety.result(run)


SPENDER = Queuety.workflow("spender").then(spend)
TREES = {
    "started": lambda root: root.start_agents("tasks", SPENDER).wait_for_agents(),
    "cancel_remaining": lambda root: root.start_agents("tasks", SPENDER).wait_for_agents(cancel_remaining=True),
    "two deep": lambda root: root.run_workflow(TREES["started"](Queuety.workflow("middle"))),
    "awaited by a handler": lambda root: root.then(delegate),
}


@pytest.mark.parametrize("shape", TREES)
async def test_retrying_a_run_retries_the_failed_runs_that_it_waits_for(q, shape):
    run = await q.dispatch(TREES[shape](Queuety.workflow("root").max_tree_cost_units(70)), {"tasks": [1, 2, 3, 4]})
    assert (await q.wait_for_status(run)).status == "failed"
    for each in await q.list_workflows():
        await q.wait_for_status(each.workflow_id)
    await q.retry_workflow(run, max_tree_cost_units=500)
    await q.result(run)
    assert [each.status for each in await q.list_workflows() if each.name.startswith("spend")] == ["completed"] * 4


async def test_child_whose_failure_the_handler_got_past_is_not_retried(q):
    calls = []

    async def pay(state):
        calls.append(state["by"])
        if calls.count(state["by"]) == 1:
            raise ConnectionError

    paying = job(pay, max_attempts=1)

    async def order(state):
        try:
            await Queuety.result(await Queuety.dispatch(paying, {"by": "card"}))
        except WorkflowFailed:
            await Queuety.result(await Queuety.dispatch(paying, {"by": "invoice"}))

    await q.result(await q.dispatch(job(order)))
    assert calls == ["card", "invoice", "invoice"]
