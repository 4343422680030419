"""Workflow functions: their calls, their waits, and getting one that has stalled to go on or to end."""

import asyncio

import pytest

from dashboard.visiting import act, read, send
from queuety_async import durable, task, workflow


@task(name="functions.write", max_attempts=1)
async def write(prompt: str) -> dict[str, str]:
    if prompt == "fail":
        raise OSError("no ink")
    return {"draft": f"On {prompt}", "_key": "hunter2"}


async def stalled(q):
    """A run whose code has changed a prompt since it was recorded."""
    prompt = "tides"

    @workflow
    async def essay() -> str:
        written = await write(prompt)
        await durable.receive("go")
        return written["draft"]

    run = await essay.dispatch()
    await q.wait_for_status(run, "waiting_for_signal")
    await q.stop()
    prompt = "waves"
    await q.start()
    await run.signal("go", None)
    async with asyncio.timeout(30):
        while "differs" not in ((await run.status()).stalled_reason or ""):
            await asyncio.sleep(0.01)
    return run


async def test_calls_are_shown_with_their_arguments_results_and_the_open_waits(q, web):
    @workflow(name="functions.part")
    async def part(n: int) -> int:
        return n + 1

    @workflow
    async def essay():
        await asyncio.gather(*map(write, ["<b>"] * 50 + ["fail"]), return_exceptions=True)
        await part(1)
        await write("tides")
        async with asyncio.timeout(9999):
            await asyncio.gather(durable.receive("go"), durable.decision())

    run = await essay.dispatch()
    await q.wait_for_status(run, "waiting_for_signal")
    page = await read(web, f"/runs/{run}/calls")
    assert "Open waits A person's decision" in page and "The signal go" in page and "due in 2h" in page
    assert 'prompt "<b>" → result {"draft":"On <b>"}' in page and "hunter2" not in page
    assert "Call 51 Failed functions.write" in page and 'prompt "fail" OSError: no ink' in page
    assert "Completed functions.part #" in page and "n 1 → result 2" in page and "Waiting a gate for decision" in page
    calls = await q.workflow_calls(run, limit=4)
    assert [call.status for call in calls] == ["failed", "completed", "completed", "waiting"]
    assert [call.number for call in await q.workflow_calls(run, before=3)] == [1, 2]
    assert "Call 1 " not in page and "Call 1 " in await read(web, f"/runs/{run}/calls?before=5")
    assert 'functions.write {"draft":"On tides"}' in await read(web, "/inbox")
    assert "The signal was consumed." in await send(web, f"/runs/{run}", "signal", name="go")


async def test_a_stalled_replay_shows_both_sides_and_goes_on_once_the_change_is_accepted(q, web):
    run = await stalled(q)
    page = await read(web, f"/runs/{run}")
    assert 'The record has a call of functions.write with {"prompt":"tides"}' in page
    assert f'The code has a call of functions.write with {{"prompt":"waves"}} ({__file__}, line' in page
    assert 'name="accept" value="functions.write"' in (await web.get(f"/runs/{run}")).text
    await send(web, f"/runs/{run}", "retry", accept_changes="another, functions.write")
    assert await run.result(timeout=30) == "On tides"


@pytest.mark.stores("sqlite")
async def test_a_stalled_function_is_ended_by_a_forced_cancel(q, web):
    run = await stalled(q)
    await send(web, f"/runs/{run}", "cancel")
    assert (await run.status()).ended_at is None
    await send(web, f"/runs/{run}", "cancel", force="on")
    assert (await q.wait_for_status(run, timeout=30)).status == "cancelled"


@pytest.mark.stores("sqlite")
async def test_a_function_that_cleaned_up_is_retried_only_if_the_operator_says_so(q, web):
    @workflow
    async def careful():
        try:
            await write("fail")
        finally:
            await write("undo")

    run = await careful.dispatch()
    await q.wait_for_status(run)
    assert 'in write raise OSError("no ink")' in (await read(web, f"/runs/{run}")).partition("Transitions")[0]
    assert "1 of them will be left as they are" in await read(web, "/bulk/retry?status=failed")
    assert "may have undone its work" in (await act(web, run, "retry")).text
    assert (await act(web, run, "retry", after_cleanup="on")).status_code == 200
    assert "retried" in [event.kind for event in await q.workflow_timeline(run)]
