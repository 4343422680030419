"""`queuety_async.testing`: the clock, overrides, the fake and the fixtures."""

import asyncio
import functools
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from unittest.mock import AsyncMock

import pytest

from queuety_async import InvalidPayload, Queuety, WorkflowFailed, handler
from queuety_async.testing import FakeQueuety, MemoryQueuety


async def test_thirty_daily_reminders_each_see_their_own_day(q):
    start, seen = q.now, []

    @handler
    async def remind(state):
        seen.append(q.now - start)
        return {"done": len(seen) == 30}

    run = await q.workflow("drip").delay(days=1, name="wait").then(remind).repeat_until("wait", "done").dispatch()
    await q.advance(days=29, hours=23)
    assert len(seen) == 29
    await q.advance(timedelta(hours=1))
    assert seen == [timedelta(days=day) for day in range(1, 31)]
    assert q.now == start + timedelta(days=30)
    assert (await q.workflow_status(run)).status == "completed"


@pytest.mark.parametrize("length", [0.1, 1 / 3, 0.000_001_4, 1234.567_891])
async def test_fractional_timers_fire_when_their_sum_has_passed(length):
    async with MemoryQueuety(now=datetime(2031, 5, 1, 1, 2, 3, 456_789, UTC)) as q:
        run = await q.workflow("short").delay(length).delay(length).delay(length).dispatch()
        for _ in range(3):
            await q.advance(length)
        assert (await q.workflow_status(run)).status == "completed"


async def test_timers_of_many_runs_fire_in_order_of_time(q):
    order = []

    @handler
    def note(state):
        time.sleep(0.002)
        order.append(state["hours"])

    for hours in (5, 1, 4, 2, 3):
        await q.workflow("later").delay(hours=hours).then(note).dispatch({"hours": hours})
    await q.advance(days=1)
    assert order == [1, 2, 3, 4, 5]


async def test_advance_steps_through_backoff_and_rate_limits(q):
    start, tries, starts = q.now, [], []

    @handler(backoff=[60, 600], max_attempts=3)
    async def flaky(state):
        tries.append((q.now - start).total_seconds())
        raise OSError

    @handler(rate_limit=(1, 3600))
    async def limited(state):
        starts.append((q.now - start).total_seconds())

    await q.dispatch(flaky)
    await q.dispatch_many(limited, [{}] * 3)
    await q.advance(days=1)
    assert tries == [0, 60, 660]
    assert starts == pytest.approx([0, 3600, 7200], abs=1)


async def test_advance_fires_every_tick_of_a_schedule(database):
    ticks = []

    @handler
    async def nightly(state):
        ticks.append(q.now)

    async with MemoryQueuety(database, now=datetime(2030, 1, 1, tzinfo=UTC)) as q:
        await q.schedules.add("nightly", nightly, cron="0 3 * * *")
        await q.advance(days=3)
    assert ticks == [datetime(2030, 1, day, 3, tzinfo=UTC) for day in (1, 2, 3)]


async def test_advance_passes_a_handler_that_awaits_a_timed_child(q):
    @handler
    async def parent(state):
        return await Queuety.result(await Queuety.workflow("child").delay(days=2).dispatch({"a": 1}))

    run = await q.workflow("parent").then(parent).delay(days=1).dispatch()
    await q.advance(days=3, patience=60)
    info = await q.workflow_status(run)
    assert (info.status, info.state) == ("completed", {"a": 1})


async def test_the_clock_times_out_a_handler_that_never_ends(q):
    @handler(timeout=3600, max_attempts=1)
    async def hang(state):
        await asyncio.Event().wait()

    run = await q.dispatch(hang)
    await q.advance(minutes=59, patience=0.02)
    assert (await q.workflow_status(run)).status == "running"
    await q.advance(minutes=1)
    assert (await q.workflow_status(run)).error.type == "TimeoutError"


async def test_an_endless_loop_and_a_forgotten_advance_raise_instead_of_hanging():
    async with MemoryQueuety(timeout=0.05) as q:
        for wait in (q.result, q.wait_for_status):
            with pytest.raises(TimeoutError, match="clock stands still"):
                await wait(await q.workflow("late").delay(1).dispatch())
        await q.workflow("spin").delay(0, name="top").repeat_until("top", "never").dispatch()
        with pytest.raises(TimeoutError, match="loop for ever"):
            await q.advance(days=1)


async def test_overrides_take_any_callable_and_stay_in_their_runtime():
    @handler(name="testing.real", cost_units=7)
    async def real(state):
        return {"by": "real"}

    async def with_context(state, ctx):
        return {"by": ctx.deps}

    mock = AsyncMock(return_value={"by": "mock"})
    stand_ins = {
        "lambda": lambda: {"by": "lambda"},
        "deps": with_context,
        "mock": mock,
        "partial": functools.partial(lambda who, state: {"by": who}, "partial"),
    }
    for key in (real, "testing.real"):
        for expected, stand_in in stand_ins.items():
            async with MemoryQueuety(deps="deps", overrides={key: stand_in}) as q:
                run = await q.dispatch(real, {"n": 1})
                assert (await q.result(run))["by"] == expected
                assert (await q.workflow_status(run)).budget["cost_units"] == 7
    assert mock.await_args.args == ({"n": 1},)
    async with MemoryQueuety() as q:
        assert await q.result(await q.dispatch(real)) == {"by": "real"}
        q.override(real, AsyncMock(side_effect=OSError("down")))
        run = await q.dispatch(real)
        await q.advance(minutes=1)
        with pytest.raises(WorkflowFailed, match="down"):
            await q.result(run)


def test_bad_arguments_are_refused_at_once():
    @handler
    async def real(state): ...

    with pytest.raises(ValueError, match="no handler named 'tpyo'"):
        MemoryQueuety(overrides={"tpyo": print})
    with pytest.raises(TypeError, match="override is a function"):
        MemoryQueuety(overrides={real: {"a": 1}})
    with pytest.raises(ValueError, match="time zone"):
        MemoryQueuety(now=datetime(2030, 1, 1))


async def test_the_fake_records_dispatches_and_runs_nothing():
    calls = []

    @handler
    async def send(state):
        calls.append(state)

    onboarding = Queuety.workflow("onboarding").then(send)
    async with FakeQueuety() as fake:
        first = await onboarding.dispatch({"user": 1, "tags": ["a"]}, idempotency_key="u1")
        assert await onboarding.dispatch({"user": 2}, idempotency_key="u1") == first
        await Queuety.dispatch(send, {"to": "a"}, delay=60, queue="mail")
        with pytest.raises(InvalidPayload):
            await Queuety.dispatch(send, {"to": b"bytes"})
        await fake.advance(days=0)
    assert calls == []
    fake.assert_dispatched(onboarding, {"tags": ("a",)})  # Compared as it would be stored.
    fake.assert_dispatched("onboarding", {"user": 2}, times=0)
    (job,) = fake.dispatched(send)
    assert (job.payload, job.queue, job.at) == ({"to": "a"}, "mail", fake.now + timedelta(seconds=60))
    with pytest.raises(AssertionError, match=r"(?s)Expected 1 of 'onboarding' with .* found 0.*'user': 1"):
        fake.assert_dispatched(onboarding, {"user": 3})


async def test_the_fake_records_the_jobs_of_batches_and_chains():
    async with FakeQueuety() as fake:
        for _ in range(2):
            batch = await Queuety.create_batch([("resize", {"n": 1}), ("resize", {"n": 2})], idempotency_key="once")
        last = await Queuety.chain(["dump", "upload"])
    assert [each.name for each in fake.dispatched()] == ["batch", "resize", "resize", "dump", "upload"]
    assert [each.workflow_id for each in fake.dispatched()][::4] == [batch, last]
    fake.assert_dispatched("resize", {"n": 2})


SUITE = """
import sys
import pytest

def test_the_plugin_loads_no_engine():
    assert not {{"pydantic", "aiosqlite", "queuety_async.app"}} & set(sys.modules)

@pytest.fixture
def anyio_backend():
    return "asyncio"

@pytest.fixture
def queuety_options():
    return {{"deps": "mine"}}

{mark}
async def test_clock(queuety):
    from queuety_async import Queuety, handler

    @handler
    async def read(ctx):
        return {{"deps": ctx.deps}}

    run = await Queuety.workflow("w").delay(days=30).then(read).dispatch()
    await queuety.advance(days=30)
    assert await queuety.result(run) == {{"deps": "mine"}}

{mark}
async def test_fake(fake_queuety):
    from queuety_async import Queuety

    await Queuety.dispatch("send")
    fake_queuety.assert_dispatched("send")
"""


@pytest.mark.parametrize(
    ("mark", "options"),
    [
        ("@pytest.mark.asyncio", "-p asyncio --asyncio-mode=strict"),
        ("", "-p asyncio --asyncio-mode=auto"),
        ("@pytest.mark.anyio", ""),
        ("@pytest.mark.anyio", "-p asyncio --asyncio-mode=strict"),
    ],
    ids=["strict", "auto", "anyio", "anyio-beside-strict"],
)
def test_the_fixtures_work_under_each_async_plugin(tmp_path, mark, options):
    (tmp_path / "test_user.py").write_text(SUITE.format(mark=mark))
    command = f"-m pytest -q --disable-plugin-autoload --assert=plain -p anyio -p queuety {options}"
    done = subprocess.run([sys.executable, *command.split()], cwd=tmp_path, capture_output=True, text=True)
    assert "3 passed" in done.stdout, done.stdout + done.stderr
