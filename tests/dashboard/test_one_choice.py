"""The dashboard acts only on what the person chose, and only once."""

import asyncio
import html
import re

import pytest
from playwright.async_api import expect

from queuety_async import Queuety, handler
from queuety_async.dashboard import create_app

in_browser = pytest.mark.stores("sqlite")
APPROVAL = Queuety.workflow("approval").wait_for_approval()
# Seconds between the clicks, and how the browser counts the second: a slow one looks like a click of its own.
double_clicks = pytest.mark.parametrize(("gap", "count"), [(0, 2), (0.6, 1)])


@handler(name="choice.refuse", max_attempts=1)
async def refuse():
    raise OSError("no")


async def parked(q, flow=APPROVAL):
    run_id = await q.dispatch(flow)
    await q.wait_for_status(run_id, "waiting_for_signal")
    return run_id


async def statuses(q):
    return [run.status for run in reversed(await q.list_workflows())]


def button(page, name):
    return page.get_by_role("button", name=name, exact=True).first


def posts_of(page):
    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request.url.rpartition("/")[2]))
    return posts


async def double_click(page, target, gap, count):
    await target.hover()
    for pause, number in ((gap, 1), (0.2, count)):
        await page.mouse.down(click_count=number)
        await page.mouse.up(click_count=number)
        await asyncio.sleep(pause)


@in_browser
@pytest.mark.parametrize(("name", "gap", "count"), [("Approve", 0, 2), ("Approve", 0.6, 1), ("Reject", 0.3, 2)])
async def test_a_double_click_answers_only_the_card_that_was_shown(q, page, name, gap, count):
    decision = Queuety.workflow("decision").wait_for_decision()
    first, _ = await parked(q, decision), await parked(q, decision)
    await page.goto("/inbox")
    await double_click(page, button(page, name), gap, count)
    await q.result(first)
    assert await statuses(q) == ["completed", "waiting_for_signal"]
    await expect(button(page, name)).to_be_disabled()


@in_browser
async def test_an_input_gate_is_answered_only_with_what_was_typed_for_it(q, page):
    run_id = await parked(q, Queuety.workflow("w").wait_for_input().wait_for_input())
    posts = posts_of(page)
    await page.goto(f"/runs/{run_id}")
    await button(page, "Submit").click()
    await page.get_by_role("textbox", name="Your answer").fill("yes", timeout=5000)
    assert not posts
    await double_click(page, button(page, "Submit"), 0.3, 2)
    await expect(page.locator(".gate.answered")).to_have_count(1)
    run = await q.workflow_status(run_id)
    assert (posts, run.current_step, run.state["input"]) == (["input"], 1, "yes")


@in_browser
async def test_a_double_click_sends_each_dialog_once(q, page):
    run_id = await parked(q, Queuety.workflow("w").wait_for_signal("go").then(refuse))
    posts = posts_of(page)
    await page.goto(f"/runs/{run_id}")
    for opener, field, text, confirm in (
        ("Limits", "max_transitions", "50", "Set limits"),
        ("Signal", "name", "go", "Send signal"),
        ("Retry", "max_transitions", "60", "Retry run"),
    ):
        if opener == "Retry":
            await q.wait_for_status(run_id, "failed")
            await page.reload()
        await double_click(page, button(page, opener), 0.1, 2)
        await page.locator(f":popover-open [name={field}]").fill(text, timeout=5000)
        await double_click(page, button(page, confirm), 0, 2)
    assert posts == ["limits", "signal", "retry"]


@in_browser
@double_clicks
async def test_a_double_click_pauses_forks_and_cancels_once(q, page, gap, count):
    run_id, posts = await parked(q), posts_of(page)
    await q.dispatch("choice.nobody_has_this")
    await page.goto("/queues")
    await double_click(page, button(page, "Pause"), gap, count)
    await page.goto(f"/runs/{run_id}")
    for name in ("Pause", "Resume", "Fork", "Start fork", "Cancel", "Cancel run"):
        await double_click(page, button(page, name), gap, count)
        if name == "Start fork":
            await page.wait_for_url(lambda url: not url.endswith(f"/{run_id}"))
    await expect(page.locator("#status")).to_have_text("Cancelled")
    assert posts == ["pause?name=default", "pause", "resume", "fork", "cancel"]


@in_browser
async def test_a_held_or_stray_enter_changes_nothing_more(q, page):
    run_id, posts = await parked(q), posts_of(page)
    await q.dispatch("choice.nobody_has_this")
    await page.goto("/queues")
    await page.keyboard.type("j\n")
    await page.goto(f"/runs/{run_id}")
    for name in ("Cancel", "Limits", "Fork", "Signal", "Pause"):
        await button(page, name).focus()
        for _ in range(5):
            await page.keyboard.down("Enter")
            await asyncio.sleep(0.03)
        await page.keyboard.up("Enter")
        await page.keyboard.press("Enter")
        await page.keyboard.press("Escape")
    await expect(page.locator("#status")).to_have_text("Paused")
    assert posts == ["pause"]


@in_browser
@pytest.mark.parametrize("path", ["/", "/inbox", "/queues", "/runs/{}"])
async def test_nothing_clickable_moves_under_the_pointer(q, page, path):
    first, _ = await parked(q, APPROVAL.wait_for_input()), await parked(q)
    await q.queues.pause("z")
    await page.goto(path.format(first))
    await page.mouse.move(600, 300)
    controls = await page.evaluate_handle("[...document.querySelectorAll('a, button:not(#updates), summary')]")
    places = "all => all.map(each => each.getBoundingClientRect()).map(box => [box.x, box.y].map(Math.round))"
    before = await controls.evaluate(places)

    await q.approve_workflow(first)
    await q.queues.pause("a")
    await parked(q)
    await expect(page.locator(".count")).to_have_text("3")
    assert await controls.evaluate(places) == before
    if path == "/runs/{}":
        await q.cancel_workflow(first)
        await expect(page.locator("#status")).to_have_text("Cancelled")
        assert await controls.evaluate(places) == before
    await button(page, "Show updates").click()
    await expect(button(page, "Show updates")).to_have_count(0)
    assert await controls.evaluate(places) != before


async def form_on(web, path, action):
    """The address and hidden fields of a form, as the page has them."""
    found = re.search(rf'action="([^"]*/actions/{action}[^"]*)"(.*?)</form>', (await web.get(path)).text, re.S)
    return html.unescape(found[1]), dict(re.findall(r'type="hidden" name="(\w+)" value="(.*?)"', found[2]))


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
    run_id = await parked(q, Queuety.workflow("w").wait_for_signal("go").wait_for_signal("go"))
    address, form = await form_on(web, f"/runs/{run_id}", "signal")
    async with client_of(create_app(q, authorize=lambda _: True)) as other:
        for server in (web, other):
            assert (await server.post(address, data=form | {"name": "go"})).status_code == 303
    assert (await q.workflow_status(run_id)).current_step == 1


async def test_an_input_gate_takes_null_only_when_it_is_typed(q, web):
    run_id = await parked(q, Queuety.workflow("w").wait_for_input())
    address, form = await form_on(web, "/inbox", "input")
    for blank in ("", " \r\n"):
        assert (await web.post(address, data=form | {"data": blank})).status_code == 400
    await web.post(address, data=form | {"data": "null", "format": "json"})
    assert (await q.result(run_id))["input"] is None
