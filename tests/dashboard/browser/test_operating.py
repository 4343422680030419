"""What an operator does in a day, as far as it rests on the script, the style sheet or the browser's forms."""

import re

import pytest
from playwright.async_api import expect
from starlette.responses import HTMLResponse, RedirectResponse

from dashboard.visiting import settled
from queuety_async import Queuety, handler, usd

pytestmark = pytest.mark.asyncio(loop_scope="package")

APPROVAL = Queuety.workflow("approval").wait_for_approval()


@handler(name="operator.pay", max_attempts=1)
async def pay(ctx):
    await ctx.charge(usd(0.25), model="a-model-with-a-rather-long-name-2030-01-01")
    raise OSError("declined " + "x" * 300)


async def press(page, name):
    """By keyboard, since two clicks in one place are taken for a double click."""
    await page.get_by_role("button", name=name, exact=True).press("Enter")


async def test_runs_are_searched_for_and_changed_in_bulk(q, page):
    for tenant in "aab":
        await settled(q, pay, tags={"tenant": tenant})
    await page.goto("/failures")
    await page.get_by_role("link", name="OSError").click()
    await page.get_by_label("Tag").fill("tenant=a")
    await page.get_by_label("Started from").fill("2020-01-01T00:00")
    await press(page, "Search")
    await page.wait_for_url(re.compile("tag=tenant%3Da"))
    await page.reload()
    await expect(page.locator("#runs tbody tr")).to_have_count(2)
    await expect(page.get_by_label("Started from")).to_have_value("2020-01-01T00:00")
    await page.get_by_role("link", name="Delete…").click()
    await press(page, "Delete 2 runs")
    await expect(page.locator("#done")).to_have_text("Deleted 2 runs.")
    assert [run.tags for run in await q.list_workflows()] == [{"tenant": "b"}]


async def test_a_budget_is_set_and_topped_up_and_a_schedule_is_run(q, page):
    await page.goto("/spending")
    await press(page, "Set a budget")
    await page.keyboard.type("tenant:acme")
    await page.get_by_label("Amount").fill("2.5")
    await page.locator("[name=unit]").select_option("Dollars")
    await press(page, "Set budget")
    await press(page, "Top up")
    await page.keyboard.type("0.75\n")
    await expect(page.locator("#gauge-spent")).to_contain_text("$0.00 of $3.25")

    await q.schedules.add("nightly run", APPROVAL, every=9999)
    await page.goto("/schedules")
    await press(page, "Pause")
    await expect(page.locator("#schedules .badge")).to_have_text("Paused")
    await press(page, "Run now")
    await press(page, "Start run")
    await press(page, "Signal")
    await page.keyboard.type("early\n")
    await expect(page.locator("#done")).to_contain_text("was kept")


async def test_a_row_that_has_the_focus_or_the_pointer_stays_current(q, page, tmp_path):
    await q.queues.pause("a-slow-one")
    await page.goto("/queues")
    row = page.locator("#queue-a-slow-one")
    await page.keyboard.press("j")
    await row.hover()
    runs = await q.dispatch_many(pay, [{}] * 12, queue="a-slow-one")
    await expect(row).to_contain_text(re.compile(r"Paused\s+12\s+0"))
    await q.cancel_workflows(queue="a-slow-one")
    await q.queues.resume("a-slow-one")
    await expect(row).to_contain_text(re.compile(r"Open\s+0\s+0\s+0\s+0"))
    await expect(row).to_be_focused()
    await expect(row.get_by_role("button", name="Pause")).to_be_enabled()

    async with Queuety(tmp_path / "queuety.db", concurrency=77) as other:
        await other.wait_for_status(await other.dispatch(pay))
        await page.goto("/workers")
        row = page.locator("#" + await page.locator("tr:has(td:text-is('77'))").get_attribute("id"))
        await row.locator("summary").focus()
    await expect(row.locator(".badge")).to_have_text("Stopped")

    await page.goto("/?status=cancelled")
    await page.keyboard.press("j")
    await q.delete_workflow(runs[-1])
    await expect(page.locator(f"#run-{runs[-1]} .badge")).to_be_hidden()


async def test_a_session_that_has_ended_asks_to_sign_in_again(q, page, site):
    run_id = await settled(q, APPROVAL)
    await page.goto(f"/runs/{run_id}/output")
    notice = page.get_by_role("link", name="Sign in again")
    for verdict in (False, True, RedirectResponse("/login"), True, HTMLResponse("<h1>Sign in</h1>")):
        site.authorize = lambda request, verdict=verdict: verdict
        await expect(notice).to_be_visible(visible=verdict is not True)
    await expect(page.locator("#live")).to_have_text("Signed out")
    await press(page, "Pause")
    await expect(page.locator(".switch .refusal").first).to_contain_text("Sign in again")
    await expect(page.locator("h1")).to_contain_text("approval")


async def test_on_a_phone_no_page_overflows_and_a_gate_is_answered(q, browser, site):
    long = "a_name_with_no_place_to_break_" * 2
    await q.budgets.set(long, usd(5))
    await q.schedules.add(long, pay, every=9999)
    failed = await settled(q, pay, queue=long, budgets=[long], tags={long: long}, idempotency_key=long)
    gated = await settled(q, Queuety.workflow(long).wait_for_approval(), {long: long * 9})
    phone = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}
    async with await browser.new_context(base_url=site.origin, **phone) as window:
        page = await window.new_page()
        sections = ("/", "/failures", "/spending", "/queues", "/schedules", "/workers")
        for path in (*sections, f"/runs/{failed}", f"/runs/{failed}/history", f"/runs/{gated}", "/inbox"):
            await page.goto(path)
            widths = "[document.documentElement, ...document.querySelectorAll('.scroll')].map(e => e.scrollWidth)"
            assert max(await page.evaluate(widths)) <= 360, path
        await page.get_by_role("button", name="Approve").tap()
        await q.result(gated, timeout=30)
