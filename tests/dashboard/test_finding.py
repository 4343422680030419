"""Searching for runs, and changing all that a search finds."""

from datetime import timedelta
from urllib.parse import quote

from dashboard.visiting import form_on, listed, read, send, settled
from queuety_async import Queuety, handler

PARKED = Queuety.workflow("parked").wait_for_signal("go")


@handler(name="finding.pay", max_attempts=1)
async def pay(state, ctx):
    if not state.get("mended"):
        raise {"card": PermissionError, "bank": TimeoutError}[state["fault"]](f"The {state['fault']} refused.")


async def test_runs_are_found_by_every_filter_and_by_id_or_key(q, web):
    first = await settled(q, pay, {"fault": "card"}, tags={"tenant": "a&b", "plan": "x=1"}, idempotency_key="order:1")
    second = await settled(q, PARKED, tags={"tenant": "a&b"}, queue="slow", idempotency_key="order:22")
    third = await settled(q, pay, {"fault": "bank"}, idempotency_key="9000")
    began = (await q.workflow_status(second)).created_at
    for search, ids in {
        "tag=tenant=a%26b&tag=": [second, first],
        "tag=tenant=a%26b&tag=plan=x=1": [first],
        "key_prefix=order:": [second, first],
        "queue=slow": [second],
        "name=finding.pay&error_type=TimeoutError": [third],
        f"since={began:%Y-%m-%dT%H:%M:%S.%f}": [third, second],
        f"until={quote(began.isoformat())}": [first],
        f"since={began + timedelta(days=1):%Y-%m-%dT%H:%M}": [],
    }.items():
        assert await listed(web, f"/?{search}") == ids, search
    assert "Awaiting signal 1 Awaiting runs 0" in (page := await read(web, "/?tag=tenant=a%26b&status=failed"))
    assert "Failed 1 Cancelled 0" in page
    for typed, place in {
        f" #{second}": f"/runs/{second}",
        "order:1": f"/runs/{first}",
        "9000": f"/runs/{third}",
        "order:2": "/?key_prefix=order%3A2",
    }.items():
        assert (await web.get("/find", params={"id": typed})).headers["location"] == place


async def test_failures_are_grouped_and_a_group_is_retried_after_its_count_is_shown(q, web):
    cards = [await settled(q, pay, {"fault": "card"}, tags={"tenant": tenant}) for tenant in "aab"]
    bank = await settled(q, pay, {"fault": "bank"})
    page = await read(web, "/failures")
    assert page.index("PermissionError The card refused. finding.pay finding.pay 3") < page.index("TimeoutError")
    assert "finding.pay 2" in (page := await read(web, "/failures?tag=tenant=a")) and "TimeoutError" not in page

    confirming = "/bulk/retry?error_type=PermissionError"
    assert "Retry 3 runs?" in await read(web, confirming)
    assert "Retried 3 runs." in await send(web, confirming, "retry")
    retried = [run for run in (*cards, bank) if "retried" in {each.kind for each in await q.workflow_timeline(run)}]
    assert retried == cards


async def test_a_bulk_change_takes_in_no_more_than_was_shown(q, web):
    shown = [await settled(q, PARKED) for _ in range(2)]
    address, form = await form_on(web, "/bulk/cancel?name=parked", "cancel")
    later = await settled(q, PARKED)
    assert (await web.post(address, data=form)).headers["location"] == "/?name=parked&did=cancel&n=2"
    assert await listed(web, "/?status=cancelled") == shown[::-1]

    last = await settled(q, PARKED)
    await q.cancel_workflow(last)
    address, form = await form_on(web, "/bulk/delete?status=cancelled", "delete")
    await q.cancel_workflow(later)
    refusal = await web.post(address, data=form)
    assert (refusal.status_code, "4 runs match now, and you were shown 3" in refusal.text) == (409, True)
    assert len(await q.list_workflows()) == 4
    assert "Cancel 0 runs: none can be" in await read(web, "/bulk/cancel?name=parked")


async def test_runs_are_deleted_with_their_descendants_and_live_ones_only_if_asked(q, web):
    family = Queuety.workflow("family").start_workflows("items", PARKED).wait_for_signal("go")
    await settled(q, family, {"items": [1, 2]})
    other, kept = await settled(q, pay, {"mended": True}), await settled(q, PARKED)
    confirming = "/bulk/delete?name=family"
    assert "Delete 1 run?" in (page := await read(web, confirming)) and "3 runs in all" in page
    address, form = await form_on(web, confirming, "delete")
    assert (await web.post(address, data=form)).status_code == 409
    assert "Deleted 3 runs." in await send(web, confirming, "delete", cancel="on")
    assert "Deleted 1 run." in await send(web, f"/runs/{other}", "delete")
    assert await listed(web, "/") == [kept]
