"""A form acts once, however often it arrives."""

import asyncio

from dashboard.visiting import form_on, settled
from queuety_async import Queuety, handler
from queuety_async.dashboard import create_app


@handler(name="resending.refuse", max_attempts=1)
async def refuse():
    raise OSError("no")


async def test_a_form_that_is_sent_again_acts_once(q, web):
    run_id = await q.dispatch(Queuety.workflow("w").wait_for_signal("go").then(refuse))
    here = f"/runs/{run_id}"
    address, form = await form_on(web, here, "fork")
    answers = await asyncio.gather(*(web.post(address, data=form) for _ in range(3)))
    assert len({answer.headers["location"] for answer in answers}) == 1
    address, form = await form_on(web, here, "fork")
    await web.post(address, data=form)
    assert len(await q.list_workflows()) == 3

    address, form = await form_on(web, here, "pause")
    await web.post(address, data=form)
    await q.resume_workflow(run_id)
    await web.post(address, data=form)
    assert (await q.workflow_status(run_id)).status == "waiting_for_signal"

    address, form = await form_on(web, here, "signal")
    await web.post(address, data=form | {"name": "go"})
    await q.wait_for_status(run_id, "failed")
    address, form = await form_on(web, here, "retry")
    for _ in range(2):
        assert (await web.post(address, data=form)).status_code == 303
        await q.wait_for_status(run_id, "failed")
    assert [event.kind for event in await q.workflow_timeline(run_id)].count("retried") == 1


async def test_a_signal_that_is_sent_again_to_another_server_is_delivered_once(q, web, client_of):
    run_id = await settled(q, Queuety.workflow("w").wait_for_signal("go").wait_for_signal("go"))
    address, form = await form_on(web, f"/runs/{run_id}", "signal")
    async with client_of(create_app(q, authorize=lambda _: True)) as other:
        for server in (web, other):
            assert (await server.post(address, data=form | {"name": "go"})).status_code == 303
    assert (await q.workflow_status(run_id)).current_step == 1


async def test_an_input_gate_takes_null_only_when_it_is_typed(q, web):
    run_id = await settled(q, Queuety.workflow("w").wait_for_input())
    address, form = await form_on(web, "/inbox", "input")
    for blank in ("", " \r\n"):
        assert (await web.post(address, data=form | {"data": blank})).status_code == 400
    await web.post(address, data=form | {"data": "null", "format": "json"})
    assert (await q.result(run_id))["input"] is None
