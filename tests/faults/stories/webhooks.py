"""Subscriptions that change while messages are under way."""

from faults.receiver import URL
from faults.stories.telling import ends, flow, give, story
from faults.verdicts import expect, refused
from queuety_async import NotWaiting


async def _deliveries(q, name):
    return [info for info in await q.list_workflows(name="queuety.webhook") if info.state["webhook"] == name]


@story
async def subscriber_gone(q, world):
    await world.subscribe(q, "gone", events=["completed"], workflows=["story"])
    await q.result(await q.dispatch(flow().then(give)))
    (delivery,) = await _deliveries(q, "gone")
    await ends(q, delivery.workflow_id, "NonRetryable", "A delivery that was answered 410")
    await q.webhooks.add("gone", URL + "gone", events=["completed"], workflows=["story"])
    await q.result(await q.dispatch(flow().then(give)))
    expect(len(await _deliveries(q, "gone")), 1, "The messages for a disabled subscription")
    expect([await q.webhooks.enable(name) for name in ("gone", "other")], [True, False], "Enabling")
    await q.result(await q.dispatch(flow().then(give)))
    expect(len(await _deliveries(q, "gone")), 2, "The messages after enabling")
    await q.webhooks.add("gone", URL + "elsewhere", secret="whsec_" + "A" * 32, workflows=["other"])
    expect([(each.url, each.disabled_at) for each in await q.webhooks.list()], [(URL + "elsewhere", None)], "Moved")
    expect([await q.webhooks.remove("gone") for _ in range(2)], [True, False], "Removing")


@story
async def secret_rotated(q, world):
    """The receiver still checks the old secret."""
    await world.subscribe(q, "gates", events=["gate_opened"], workflows=["story"])
    await q.webhooks.rotate_secret("gates")
    await refused(Exception, q.webhooks.rotate_secret("other"), "Rotating an unknown subscription")
    await q.webhooks.add("gates", URL + "gates", events=["gate_opened"], workflows=["story"], backoff=0.05)
    run_id = await q.dispatch(flow().wait_for_approval())
    (delivery,) = await _deliveries(q, "gates")
    await ends(q, delivery.workflow_id, "completed", "A delivery")
    await refused(NotWaiting, q.approve_workflow(run_id, token="another"), "An answer with another token")
    await q.approve_workflow(run_id, token=delivery.state["message"]["data"]["wait_token"])
    await ends(q, run_id, "completed", "A gate answered with the message's token")
