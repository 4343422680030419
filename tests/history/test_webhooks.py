"""Webhooks, against a loopback server that verifies them with the reference library."""

import asyncio
import logging
import sys
import time
from email.utils import formatdate

import pytest
from aiohttp import web
from standardwebhooks import Webhook
from standardwebhooks.webhooks import WebhookVerificationError

from queuety_async import Capacity, MissingExtra, NonRetryable, Queuety, WorkflowFailed, handler

SECRET = "whsec_" + "c2VjcmV0" * 4
DELIVERY = "queuety.webhook"


@handler(name="webhooks.work")
async def work(state):
    if state.get("fail"):
        raise NonRetryable("out of paper")


class Subscriber:
    """Answers with each of `answers` in turn (`None` never answers), and then with 204."""

    def __init__(self):
        self.answers = []
        self.requests = asyncio.Queue()
        self.closing = asyncio.Event()

    async def receive(self, request):
        self.requests.put_nowait((request.path, dict(request.headers), await request.read()))
        status = self.answers.pop(0) if self.answers else 204
        status, headers = status if isinstance(status, tuple) else (status, {})
        if status is None:
            await self.closing.wait()
        return web.Response(status=status or 204, headers={"location": "/elsewhere"} | headers)

    async def message(self, secret=SECRET):
        path, headers, body = await asyncio.wait_for(self.requests.get(), 60)
        assert path == "/hook"
        return Webhook(secret).verify(body, headers) | {"id": headers["webhook-id"]}


@pytest.fixture
async def subscriber(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    subscriber = Subscriber()
    app = web.Application()
    app.router.add_route("*", "/{path}", subscriber.receive)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    subscriber.url = f"http://127.0.0.1:{runner.addresses[0][1]}/hook"
    yield subscriber
    subscriber.closing.set()
    await runner.cleanup()


async def deliveries(q):
    return [await q.wait_for_status(info.workflow_id) for info in await q.list_workflows(name=DELIVERY)]


async def test_each_event_is_signed_and_deliveries_trigger_none(q, subscriber):
    await q.webhooks.add("ops", subscriber.url, secret=SECRET)
    run = await q.dispatch(Queuety.workflow("review").wait_for_approval(), {"text": "é"}, idempotency_key="é")
    opened = await subscriber.message()
    assert (opened["type"], opened["data"]["gate"]) == ("workflow.gate_opened", "approval")
    await q.approve_workflow(run, token=opened["data"]["wait_token"])
    completed = await subscriber.message()
    assert (completed["type"], completed["data"]["workflow_id"]) == ("workflow.completed", run)
    assert completed["data"]["idempotency_key"] == "é"

    run = await q.dispatch(work, {"fail": True})
    failed = await subscriber.message()
    assert (failed["type"], failed["data"]["error"]["message"]) == ("workflow.failed", "out of paper")
    await q.cancel_workflow(run)
    assert (await subscriber.message())["type"] == "workflow.cancelled"

    assert [info.status for info in await deliveries(q)] == ["completed"] * 4
    assert len(await q.list_workflows(name=DELIVERY)) == 4
    assert len({opened["id"], completed["id"], failed["id"]}) == 3


async def test_errors_and_redirects_are_retried_with_one_id(q, subscriber):
    subscriber.answers = [500, 307]
    await q.webhooks.add("ops", subscriber.url, secret=SECRET, backoff=0, timeout=60)
    await q.dispatch(work)
    messages = [await subscriber.message() for _ in range(3)]
    assert messages == messages[:1] * 3
    (delivery,) = await deliveries(q)
    errors = [e.details["error"] for e in await q.workflow_timeline(delivery.workflow_id) if e.kind == "attempt"]
    assert "status 500" in errors[0]["message"]
    assert "Redirects are not followed" in errors[1]["message"]
    assert (errors[2], delivery.state["delivered"]) == (None, True)


async def test_silent_subscriber_times_out(q, subscriber):
    subscriber.answers = [None] * 2
    await q.webhooks.add("ops", subscriber.url, secret=SECRET, timeout=0.1, max_attempts=2, backoff=0)
    await q.result(await q.dispatch(work))
    (delivery,) = await deliveries(q)
    assert (delivery.status, delivery.error.type) == ("failed", "TimeoutError")


async def test_gone_disables_the_subscription_until_it_is_enabled(q, subscriber, caplog):
    subscriber.answers = [410]
    await q.webhooks.add("ops", subscriber.url, backoff=0)
    await q.result(await q.dispatch(work))
    (delivery,) = await deliveries(q)
    assert "'ops' answered 410 Gone" in caplog.text

    await q.webhooks.add("ops", subscriber.url, backoff=0)  # As at the program's next start.
    assert (await q.webhooks.list())[0].disabled_at
    await q.result(await q.dispatch(work))
    await q.retry_workflow(delivery.workflow_id)
    assert ([info.status for info in await deliveries(q)], subscriber.requests.qsize()) == (["failed"], 1)

    assert [await q.webhooks.enable("ops"), await q.webhooks.enable("other")] == [True, False]
    await q.retry_workflow(delivery.workflow_id)
    assert (await q.result(delivery.workflow_id))["delivered"]


async def test_another_url_enables_a_subscription_that_is_gone(q, subscriber):
    subscriber.answers = [410]
    await q.webhooks.add("ops", subscriber.url + "-old")
    await q.result(await q.dispatch(work))
    await deliveries(q)
    assert (await q.webhooks.list())[0].disabled_at
    await q.webhooks.add("ops", subscriber.url)
    assert (await q.webhooks.list())[0].disabled_at is None


@pytest.mark.parametrize(("header", "delay"), [("7200", 7200), ("date", 7200), ("1", 600), ("soon", 600)])
async def test_retry_after_puts_the_next_attempt_off_but_never_brings_it_forward(q, subscriber, header, delay):
    now = time.time()
    subscriber.answers = [(429, {"retry-after": formatdate(now + delay, usegmt=True) if header == "date" else header})]
    await q.webhooks.add("ops", subscriber.url, backoff=600)
    await q.result(await q.dispatch(work))
    (delivery,) = await q.list_workflows(name=DELIVERY)
    while (pending := (await q.workflow_outline(delivery.workflow_id)).pending[0]).kind != "backoff":
        await asyncio.sleep(0.01)
    assert pending.until.timestamp() - now == pytest.approx(delay, abs=100)


async def test_both_secrets_verify_during_a_rotation_and_then_only_the_new(queuety, subscriber):
    await queuety.webhooks.add("ops", subscriber.url, secret=SECRET)
    new = await queuety.webhooks.rotate_secret("ops", overlap=3600)
    assert await queuety.webhooks.add("ops", subscriber.url) == new != SECRET
    for secret in (SECRET, new):
        await queuety.dispatch(work)
        await subscriber.message(secret)
    await deliveries(queuety)
    await queuety.advance(3601)
    await queuety.dispatch(work)
    await subscriber.message(new)
    await queuety.dispatch(work)
    with pytest.raises(WebhookVerificationError):
        await subscriber.message(SECRET)


async def test_rotation_without_overlap_ends_every_earlier_secret(q, subscriber):
    await q.webhooks.add("ops", subscriber.url, secret=SECRET)
    second = await q.webhooks.rotate_secret("ops")
    await q.dispatch(work)
    await subscriber.message(SECRET)
    await q.webhooks.rotate_secret("ops", overlap=0)
    for secret in (SECRET, second):
        await q.dispatch(work)
        with pytest.raises(WebhookVerificationError):
            await subscriber.message(secret)
    with pytest.raises(LookupError, match="no webhook 'other'"):
        await q.webhooks.rotate_secret("other")


async def test_message_commits_with_its_event_and_is_sent_by_a_later_worker(database, subscriber):
    async with Queuety(database, worker=False) as client:
        await client.webhooks.add("ops", subscriber.url, secret=SECRET, events=["cancelled"])
        run = await client.dispatch(work, queue="mail")
        await client.cancel_workflow(run)
    async with Queuety(database, queues=["mail"]):
        assert (await subscriber.message())["data"]["workflow_id"] == run


async def test_removed_subscription_is_sent_nothing_more(database, subscriber):
    async with Queuety(database, worker=False) as client:
        await client.webhooks.add("ops", subscriber.url)
        await client.cancel_workflow(await client.dispatch(work))
        assert [await client.webhooks.remove("ops"), await client.webhooks.remove("ops")] == [True, False]
    async with Queuety(database) as q:
        await q.result(await q.dispatch(work))
        assert [info.state["delivered"] for info in await deliveries(q)] == [False]
    assert subscriber.requests.empty()


async def test_filters_choose_events_and_workflows(q, subscriber):
    await q.webhooks.add("ops", subscriber.url, secret=SECRET, events=["failed"], workflows=["wanted"])
    for name, payload in [("wanted", {}), ("other", {"fail": True}), ("wanted", {"fail": True})]:
        run = await q.dispatch(Queuety.workflow(name).then(work), payload)
        await q.wait_for_status(run)
    assert (await subscriber.message())["data"]["workflow_id"] == run
    assert len(await deliveries(q)) == 1


async def test_deliveries_count_against_no_budget_and_no_capacity(database, subscriber):
    async with Queuety(database, capacity=Capacity(state_bytes=100)) as q:
        await q.webhooks.add("ops", subscriber.url, secret=SECRET)
        await q.queues.set_budget("default", 1, per=3600)
        run = await q.dispatch(Queuety.workflow("w").max_tree_cost_units(1).max_started_workflows(1).then(work))
        await subscriber.message()
        budget = (await q.wait_for_status(run)).budget
        assert (budget["tree_cost_units"], budget["started_workflows"]) == (1, 0)
        assert [info.budget["cost_units"] for info in await deliveries(q)] == [0]


async def test_slow_subscriber_keeps_no_slot_from_workflows(database, subscriber):
    subscriber.answers = [None]
    async with Queuety(database, concurrency=1, shutdown_grace=0) as q:
        await q.webhooks.add("ops", subscriber.url, secret=SECRET, timeout=3600)
        await q.dispatch(work)
        await subscriber.message()
        await q.result(await q.dispatch(work), timeout=60)


async def test_secret_is_in_no_state_timeline_log_or_list(q, subscriber, caplog):
    caplog.set_level(logging.DEBUG)
    subscriber.answers = [500]
    secret = await q.webhooks.add("ops", subscriber.url, max_attempts=1)
    await q.dispatch(work)
    await subscriber.message(secret)
    (delivery,) = await deliveries(q)
    with pytest.raises(WorkflowFailed):
        await q.result(delivery.workflow_id)
    shown = f"{await q.export_workflow(delivery.workflow_id)} {await q.webhooks.list()} {caplog.text}"
    assert secret.removeprefix("whsec_") not in shown


async def test_adding_again_keeps_the_secret_unless_one_is_given(q, subscriber):
    made = await q.webhooks.add("ops", subscriber.url + "-old")
    assert await q.webhooks.add("ops", subscriber.url, events=["completed"]) == made
    (info,) = await q.webhooks.list()
    assert (info.name, info.url, info.events) == ("ops", subscriber.url, ["completed"])
    assert await q.webhooks.add("ops", subscriber.url, secret=SECRET) == SECRET
    await q.dispatch(work)
    with pytest.raises(WebhookVerificationError):
        await subscriber.message(made)


@pytest.mark.stores("sqlite")
async def test_bad_subscription_is_refused_without_repeating_a_secret(q, subscriber):
    cases = [
        ({"url": "/hook"}, "url"),
        ({"url": subscriber.url.replace("http", "ftp")}, "'http' or 'https'"),
        ({"url": subscriber.url.replace("//", "//me:hunter2@")}, "leave out the user name"),
        ({"secret": "hunter2"}, "base64"),
        ({"secret": "whsec_hunter22"}, "24 bytes"),
        ({"events": ["complete"]}, "'completed'"),
        ({"events": "failed"}, "events"),
        ({"events": []}, "events"),
        ({"workflows": "one"}, "workflows"),
        ({"timeout": 0}, "timeout"),
        ({"name": ""}, "name"),
    ]
    for options, cause in cases:
        with pytest.raises(ValueError, match=cause) as refusal:
            await q.webhooks.add(**{"name": "ops", "url": subscriber.url} | options)
        assert "hunter2" not in str(refusal.value)
    assert await q.webhooks.list() == []


@pytest.mark.stores("sqlite")
async def test_missing_httpx_names_the_install(q, subscriber, monkeypatch):
    monkeypatch.setitem(sys.modules, "httpx", None)
    with pytest.raises(MissingExtra, match=r"queuety-async\[webhooks\]"):
        await q.webhooks.add("ops", subscriber.url)


async def test_message_has_the_cost_of_the_last_step(q, subscriber):
    await q.webhooks.add("ops", subscriber.url, secret=SECRET)
    await q.dispatch(Queuety.workflow("paid").then(work, cost_units=5).then(work, cost_units=2))
    assert (await subscriber.message())["data"]["budget"]["cost_units"] == 7


async def test_delivery_runs_where_workers_serve_only_the_handlers_queue(database, subscriber):
    @handler(queue="gpu")
    async def render():
        pass

    async with Queuety(database, queues=["gpu"]) as q:
        await q.webhooks.add("ops", subscriber.url, secret=SECRET)
        await q.dispatch(Queuety.workflow("render").then(render))
        assert (await subscriber.message())["type"] == "workflow.completed"


async def test_budget_tells_once_when_it_is_low_and_once_when_it_is_empty(q, subscriber):
    await q.webhooks.add("billing", subscriber.url, secret=SECRET, events=["budget_low", "budget_empty"])
    await q.budgets.set("tenant:*", 10, per="month")
    for _ in range(12):
        await q.wait_for_status(await q.dispatch(work, budgets=["tenant:acme"]))
    assert len(await deliveries(q)) == 2
    messages = {each["type"]: each["data"] for each in (await subscriber.message(), await subscriber.message())}
    assert {kind: (data["budget"], data["spent"]) for kind, data in messages.items()} == {
        "budget.low": ("tenant:acme", 8),
        "budget.empty": ("tenant:acme", 10),
    }
