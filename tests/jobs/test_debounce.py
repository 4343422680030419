"""Many calls, one run."""

import asyncio
from datetime import timedelta

import pytest

from queuety_async import (
    Debounce,
    KeyConflict,
    NonRetryable,
    Queuety,
    WorkflowCancelled,
    WorkflowFailed,
    durable,
    handler,
    task,
    workflow,
)
from queuety_async.testing import FakeQueuety, MemoryQueuety
from support.connections import Own, is_postgres, orders_table, rows

QUIET = Debounce("document:7", 10)


@pytest.fixture
def ran():
    return []


@pytest.fixture
def index(ran):
    @task(name="debounce.index")
    async def index(text: str = "", draft: bool = False) -> str:
        ran.append(text + "?" * draft)
        if text == "bad":
            raise NonRetryable(text)
        return text

    return index


@pytest.fixture
def held(index):
    @workflow(name="debounce.held")
    async def held(text: str) -> str:
        await index(text)
        await durable.receive("go")
        return text

    return held


@pytest.fixture
async def own(timed, database):
    rows(database, f"CREATE TABLE {orders_table(database)} (run int8)")
    async with Own("asyncpg" if is_postgres(database) else "aiosqlite", database, timed) as connection:
        yield connection


@pytest.mark.parametrize("style", ["handler", "task", "builder", "function", "name"])
async def test_one_run_after_the_calls_stop_has_the_latest_payload(timed, ran, index, style):
    @handler(name="debounce.plain")
    async def plain(state):
        ran.append(state["text"] + "?" * state.get("draft", 0))

    @workflow
    async def function(text: str, draft: bool = False):
        await index(text, draft)

    targets = {"handler": plain, "task": index, "builder": Queuety.workflow("w").then(index), "function": function}
    target, ids = targets.get(style, "debounce.plain"), set()
    for payload in ({"text": "a", "draft": True}, {"text": "b", "draft": True}, {"text": "c"}):
        ids.add(await timed.dispatch(target, payload, debounce=QUIET))
        await timed.advance(9)
    assert (ran, len(ids)) == ([], 1)
    await timed.advance(1)
    assert ran == ["c"]
    assert await timed.dispatch(target, {"text": "d"}, debounce=QUIET) not in ids
    await timed.advance(10)
    assert ran == ["c", "d"]


async def test_max_wait_counts_from_the_first_call(timed, ran, index):
    for number in range(8):
        await index.options(debounce=Debounce(7, 10, max_wait=timedelta(seconds=20))).dispatch(str(number))
        await timed.advance(6)
    assert ran == ["3", "7"]


@pytest.mark.parametrize("ending", ["signal", "cancel"])
async def test_call_during_the_run_starts_another_after_it(timed, ran, held, ending):
    quiet = held.options(debounce=QUIET)
    first = await quiet.dispatch("a")
    await timed.advance(10)
    await (await quiet.dispatch("withdrawn")).cancel()
    second, third = await quiet.dispatch("b"), await quiet.dispatch("c")
    await timed.advance(60)
    assert (ran, second.id) == (["a"], third.id)
    await (first.signal("go", None) if ending == "signal" else first.cancel())
    await timed.advance()
    assert ran == ["a", "c"]


async def test_calls_at_once_in_two_processes_and_a_restart_make_one_run(database, ran, index):
    quiet = index.options(debounce=QUIET)
    async with Queuety(database, worker=False) as one, Queuety(database, worker=False) as two:
        ids = await asyncio.gather(*(q.dispatch(quiet.prepare("early")) for q in (one, two) * 10))
        ids += await two.dispatch_many([quiet.prepare("late"), quiet.prepare("last")])
    async with MemoryQueuety(database) as worker:
        await worker.advance(20)
        assert (await worker.get_run(ids[0]).result(), ran, len({*ids})) == ("last", ["last"], 1)


async def test_call_never_reaches_the_run_of_another_tenant_or_target(timed, ran, index, held):
    await timed.budgets.set("tenant:*", 10)

    @task
    async def inside(text: str) -> int:
        return (await index.options(debounce=QUIET).dispatch(text)).id

    others = [{"tags": {"tenant": "a"}}, {"budgets": ["tenant:a"]}, {"fairness_key": "a"}]
    others += [{"limits": {"max_tree_cost_units": 5}}]
    runs = [await index.options(debounce=QUIET, **each).dispatch(str(n)) for n, each in enumerate([{}, *others])]
    inherited = [await (await inside.options(**each).dispatch("inherited")).result() for each in others]
    other_target = await held.options(debounce=QUIET).dispatch("held")
    assert inherited[:3] == [run.id for run in runs[1:4]]
    assert len({*(run.id for run in runs), inherited[3], other_target.id}) == 7
    await index.options(debounce=QUIET, idempotency_key="k", tags={"tenant": "a"}).dispatch("secret")
    with pytest.raises(KeyConflict):
        await index.options(debounce=QUIET, idempotency_key="k", tags={"tenant": "b"}).dispatch("secret")


async def test_repeated_call_with_an_idempotency_key_counts_once(timed, ran, index):
    for text in "abcb":
        await index.options(debounce=QUIET, idempotency_key=text).dispatch(text)
    await timed.advance(10)
    assert ran == ["c"]


async def test_body_and_schedule_debounce_with_other_callers(timed, ran, index):
    @workflow
    async def editing() -> str:
        runs = [await index.options(debounce=QUIET).dispatch(text) for text in "ab"]
        return await runs[0].result()

    await timed.schedules.add("sweep", index, {"text": "tick"}, every=60, debounce=QUIET)
    await timed.advance(55)
    run = await editing.dispatch()
    await timed.advance(15)
    assert (await run.result(), ran) == ("tick", ["tick"])
    await timed.advance(60)
    assert ran == ["tick", "tick"]


async def test_run_that_waits_for_the_one_after_it_fails_instead_of_hanging():
    @task
    async def again() -> None:
        await (await again.options(debounce=QUIET).dispatch()).result()

    async with MemoryQueuety() as q:
        run = await again.options(debounce=QUIET).dispatch()
        await q.advance(10)
        with pytest.raises(WorkflowFailed, match="starts only after this one"):
            await run.result(5)


async def test_fork_and_retry_have_the_latest_payload(timed, ran, index):
    flow = Queuety.workflow("w").then(index)
    for text in ("a", "bad"):
        run = await timed.dispatch(flow, {"text": text}, debounce=QUIET)
    await timed.advance(10)
    await timed.retry_workflow(run)
    await timed.fork_workflow(run, at_step=0)
    await timed.advance()
    assert ran == ["bad"] * 3


async def test_call_in_a_transaction_counts_once_it_commits_and_gets_the_result(timed, own, ran, index):
    quiet = index.options(debounce=QUIET)
    ids = []
    for text in "ab":
        async with own.transaction():
            ids.append(await own.call("dispatch", quiet.prepare(text)))
        await timed.advance(6)
    ids.append((await quiet.dispatch("c")).id)
    async with own.transaction():
        ids += await own.call("dispatch_many", [quiet.prepare("d"), quiet.prepare("e")])
    async with own.transaction(commit=False):
        await own.call("dispatch", quiet.prepare("rolled back"))
    await timed.advance(9)
    assert ran == []
    await timed.advance(1)
    assert ([await timed.get_run(each).result() for each in ids], ran) == (["e"] * 5, ["e"])


async def test_signals_to_a_call_in_a_transaction_reach_the_run_that_it_joins(timed, own):
    @workflow
    async def listen() -> list[str]:
        return [await durable.receive("word") for _ in range(2)]

    quiet = listen.options(debounce=QUIET)
    leader = await quiet.dispatch()
    async with own.transaction():
        follower = await own.call("dispatch", quiet.prepare())
        await own.call("signal", follower, "word", "early")
    await timed.advance(11)
    await timed.signal(follower, "word", "late")
    assert await leader.result(30) == await timed.get_run(follower).result(30) == ["early", "late"]


@pytest.mark.parametrize("error", [WorkflowFailed, WorkflowCancelled])
async def test_call_in_a_transaction_ends_as_the_run_does_with_no_hook_of_its_own(timed, own, ran, index, error):
    @handler
    async def hook():
        ran.append("hook")

    flow = Queuety.workflow("w").then(index).on_failure(hook).on_cancel(hook)
    leader = await timed.dispatch(flow, {"text": "a"}, debounce=QUIET)
    async with own.transaction():
        follower = await own.call("dispatch", flow, {"text": "bad"}, debounce=QUIET)
    await timed.advance(1)
    if error is WorkflowCancelled:
        await timed.cancel_workflow(leader)
    await timed.advance(10)
    with pytest.raises(error):
        await timed.result(follower)
    assert ran.count("hook") == 1


@pytest.mark.stores("postgres")
async def test_open_transaction_holds_up_no_debounced_run(timed, own, ran, index):
    quiet = index.options(debounce=QUIET)
    async with own.transaction():
        await own.call("dispatch", quiet.prepare("late"))
        await quiet.dispatch("a")
        await own.call("dispatch", quiet.prepare("later"))
        await timed.advance(10)
        assert ran == ["a"]
    await timed.advance(10)
    assert ran == ["a", "later"]


async def test_fake_shows_the_one_run_with_its_latest_payload(index):
    async with FakeQueuety() as q:
        for text in "ab":
            await index.options(debounce=QUIET).dispatch(text)
        assert [each.payload for each in q.dispatched()] == [{"text": "b"}]


async def test_what_cannot_be_debounced_is_refused(index, held):
    @workflow
    async def parent():
        await held.options(debounce=QUIET)("a")

    for arguments in (("", 1), ("k", -1), ("k", "soon"), ("k", 1, float("nan")), (None, 1)):
        with pytest.raises(ValueError, match="Invalid"):
            Debounce(*arguments)
    async with MemoryQueuety() as q:
        with pytest.raises(TypeError, match="Debounce"):
            await q.dispatch(index, debounce=5)
        for name, value in {"unique": True, "delay": 0, "at": q.now, "after": 1}.items():
            with pytest.raises(ValueError, match=f"debounce or {name}"):
                await q.dispatch(index, debounce=QUIET, **{name: value})
        for start in (q.create_batch, q.chain):
            with pytest.raises(ValueError, match="cannot debounce"):
                await start([index.options(debounce=QUIET).prepare()])
        with pytest.raises(WorkflowFailed, match="run of its own"):
            await (await parent.dispatch()).result()
