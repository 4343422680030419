"""The inbox, queues and schedules, and what the page says after an action."""

import asyncio
import re

import pytest

from dashboard.visiting import form_on, read, send, settled
from queuety_async import Queuety, handler, task, workflow

WORKER = """
import asyncio, sys
from queuety_async import Queuety, handler

@handler(name="operating.elsewhere", queue="far")
async def elsewhere():
    print("running", flush=True)
    await asyncio.Event().wait()

async def main():
    async with Queuety(sys.argv[1], lease=1) as q:
        await q.result(await q.dispatch(elsewhere))

asyncio.run(main())
"""


@handler(name="operating.write")
async def write(state):
    return state.get("gives")


@handler(name="operating.mail", queue="mail", max_attempts=1)
async def mail():
    raise OSError("bounced")


async def test_a_card_has_the_draft_whichever_step_wrote_it(q, web):
    draft = "A long draft. " * 300 + "The end."
    flow = Queuety.workflow("w").then(write).delay(0).wait_for_approval()
    old = {f"old{n}": n for n in range(20)}
    written = await settled(q, flow, {**old, "gives": {"draft": draft}})
    await q.wait_for_status(written, "waiting_for_signal")
    await q.signal(written, "unrelated")
    await settled(q, Queuety.workflow("w").wait_for_approval(), {"refund": 120, "_card": "hunter2"})
    page = await read(web, "/inbox")
    assert f"draft {draft}" in page and "See the whole state" in page
    assert "refund 120" in page and "hunter2" not in page


async def test_the_inbox_counts_gates_and_is_empty_only_if_none_is_open(q, web):
    @handler
    async def ask(state, item, ctx):
        await ctx.wait_for_decision("pay", item)

    await settled(q, Queuety.workflow("signalled").wait_for_signal("go"))
    page = await read(web, "/inbox")
    assert "Nothing is waiting" not in page and "wait for a signal or an event: 1" in page
    await settled(q, Queuety.workflow("fan").for_each("items", ask), {"items": [1, 2, 3]})
    page = await read(web, "/inbox?skip=10")
    assert "Inbox 3 Spending" in page and "3 open gates" in page and page.count("Decision needed") == 3
    assert '"count">3<' in (await web.get("/runs/404")).text
    assert await q.count_open_gates(cap=2) == 2


async def test_a_run_and_its_forks_link_to_each_other(q, web):
    run_id = await settled(q, write)
    forks = [await q.fork_workflow(run_id, at_step=0) for _ in range(2)]
    assert f"Forks #{forks[0]} #{forks[1]}" in await read(web, f"/runs/{run_id}/history")
    page = await read(web, f"/runs/{forks[0]}/history")
    assert f"Fork of #{run_id}" in page and f"forked original #{run_id}" in page
    assert f'href="/runs/{forks[0]}"' in (await web.get(f"/runs/{run_id}")).text
    await q.delete_workflow(forks[0], cancel=True)
    assert (await q.workflow_digest(run_id)).forks == forks[1:]


async def test_the_page_says_whether_a_signal_was_consumed_or_kept(q, web):
    here = f"/runs/{await settled(q, Queuety.workflow('w').wait_for_signal('a').wait_for_signal('b').delay(999))}"
    page = await send(web, here, "signal", name="b")
    assert "The signal was kept" in page and "Signals kept until a wait takes them: b" in page
    page = await send(web, here, "signal", name="a")
    assert "The signal was consumed." in page and "Signals kept" not in page


async def test_a_failure_counts_under_the_queue_of_the_call_that_failed(q, web):
    @task(queue="texts", max_attempts=1)
    async def text():
        raise OSError("no signal")

    @workflow
    async def notify():
        await text()

    steps = await settled(q, Queuety.workflow("w").then(write).then(mail))
    for target in (mail, notify, Queuety.workflow("w").parallel([write, mail])):
        await settled(q, target)
    await settled(q, mail, queue="urgent")
    await settled(q, Queuety.workflow("w").max_transitions(1).then(write).then(mail))
    failed = dict(re.findall(r"(\w+) Open 0 0 0 (\d)", await read(web, "/queues")))
    assert failed == {"default": "1", "mail": "3", "texts": "1", "urgent": "1"}
    await q.cancel_workflow(steps)
    assert "mail Open 0 0 0 2" in await read(web, "/queues")


async def test_a_killed_workers_calls_do_not_count_as_running(database, spawn):
    worker = await spawn(WORKER, database)
    await worker.expect("running")
    async with Queuety(database, worker=False, lease=1) as q, asyncio.timeout(60):
        assert [(each.ready, each.running) for each in await q.queues.stats("far")] == [(0, 1)]
        await worker.kill()
        while await q.workers():
            await asyncio.sleep(0.05)
        assert [(each.ready, each.running) for each in await q.queues.stats("far")] == [(1, 0)]


@pytest.mark.stores("sqlite")
async def test_an_idle_queue_is_paused_and_resumed(q, web):
    assert "operating.write" in await read(web, "/workers")
    assert "default Paused" in await send(web, "/queues", r"pause\?name=default")
    assert "a/b Paused 0 0 0 0" in await send(web, "/queues", "pause", name="a/b")
    run_id = await q.dispatch(write, queue="a/b")
    assert "a/b Paused 1 0 0 0" in await read(web, "/queues")
    await send(web, "/queues", r"resume\?name=a")
    await q.result(run_id, timeout=30)


async def test_a_schedule_is_shown_in_its_zone_and_is_paused_triggered_and_resumed(q, web):
    await q.schedules.add("a/nightly", mail, cron="30 6 29 2 *", timezone="Europe/Berlin")
    await q.schedules.add("offset", write, cron="15 3 29 2 *", timezone="+05:30")
    page = await read(web, "/schedules")
    assert "-02-29 06:30:00 CET" in page and "-02-29 03:15:00 UTC+05:30" in page
    assert "06:30:00 CET" not in await send(web, "/schedules", "pause")
    address, form = await form_on(web, "/schedules", "trigger")
    places = {(await web.post(address, data=form)).headers["location"] for _ in range(2)}
    (run,) = await q.list_workflows()
    assert places == {f"/runs/{run.workflow_id}"}
    await q.wait_for_status(run.workflow_id)
    assert re.search(rf"#{run.workflow_id} Failed \w+ [-\d]+ [:\d]+ CES?T Paused", await read(web, "/schedules"))
    assert "06:30:00 CET" in await send(web, "/schedules", "resume")
