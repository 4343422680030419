"""The dashboard acts only on what the person chose, and only once."""

import asyncio

import pytest
from playwright.async_api import expect

from queuety_async import Queuety, handler

pytestmark = pytest.mark.asyncio(loop_scope="package")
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


@pytest.mark.parametrize(("name", "gap", "count"), [("Approve", 0, 2), ("Approve", 0.6, 1), ("Reject", 0.3, 2)])
async def test_a_double_click_answers_only_the_card_that_was_shown(q, page, name, gap, count):
    decision = Queuety.workflow("decision").wait_for_decision()
    first, _ = await parked(q, decision), await parked(q, decision)
    await page.goto("/inbox")
    await double_click(page, button(page, name), gap, count)
    await q.result(first)
    assert await statuses(q) == ["completed", "waiting_for_signal"]
    await expect(button(page, name)).to_be_disabled()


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
            await expect(page.locator("#done")).to_contain_text("consumed")
            await page.reload()
        await double_click(page, button(page, opener), 0.1, 2)
        await page.locator(f":popover-open [name={field}]").fill(text, timeout=5000)
        await double_click(page, button(page, confirm), 0, 2)
    assert posts == ["limits", "signal", "retry"]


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
