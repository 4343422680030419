import asyncio

import pytest
from playwright.async_api import expect

from queuety_async import Queuety, durable, handler, workflow

pytestmark = pytest.mark.asyncio(loop_scope="package")


@handler(name="browser.work", cost_units=3)
async def work(state):
    return {"draft": state.get("text", "A draft")}


GATED = Queuety.workflow("gated").then(work).wait_for_decision()


async def gated(q, flow=GATED, payload=None):
    run_id = await q.dispatch(flow, payload)
    await q.wait_for_status(run_id, "waiting_for_signal")
    return run_id


async def test_live_updates_keep_typing_and_focus_and_never_swap_a_gate(q, page):
    markup = "<img src=x onerror=alert(1)>"
    first = await gated(q)
    second = await gated(q, GATED.wait_for_approval(), {"text": markup})
    await page.goto("/inbox")
    card = page.locator("#" + await page.locator(".gate").last.get_attribute("id"))
    await expect(card).to_contain_text(markup)
    await expect(page.locator("main img")).to_have_count(0)
    note = card.get_by_role("textbox")
    await note.press_sequentially("Lks good")
    for _ in "ks good":
        await page.keyboard.press("ArrowLeft")

    await q.approve_workflow(first)
    third = await gated(q)
    await expect(page.get_by_role("link", name=f"gated #{third}")).to_be_visible()
    await expect(page.get_by_role("link", name=f"gated #{first}")).to_have_count(0)
    await page.keyboard.type("oo")
    await expect(note).to_have_value("Looks good")

    await q.approve_workflow(second)
    await expect(page.get_by_role("heading", name="Approval needed")).to_be_visible()
    await expect(note).to_be_focused()
    await card.get_by_role("button", name="Approve").click()
    await expect(card.get_by_role("alert")).to_contain_text("another visit")
    await expect(note).to_have_value("Looks good")

    last = page.locator(".gate", has_text=f"#{third}")
    await last.get_by_role("textbox").fill("Too long")
    await last.get_by_role("button", name="Reject").click()
    assert (await q.result(third))["decision"] == {"outcome": "rejected", "data": "Too long"}
    await page.get_by_role("button", name="Show updates").click()
    await expect(last).to_have_count(0)


async def test_a_failed_run_is_repaired_by_keyboard_alone(q, page):
    run_id = await gated(q, Queuety.workflow("tight").max_cost_units(4).then(work).then(work))
    await q.dispatch(work)
    await page.goto("/")
    await page.keyboard.type("gi")
    await page.wait_for_url("/inbox")
    await page.keyboard.type("gr")
    await page.wait_for_url("/")
    await page.keyboard.type("jj")
    newest = await q.dispatch(work)
    await expect(page.locator(f"#run-{newest}")).to_be_visible()
    await page.keyboard.press("Enter")
    await page.wait_for_url(f"/runs/{run_id}")
    await expect(page.locator("#error")).to_contain_text("max_cost_units is 4")

    await page.keyboard.press("j")
    await page.keyboard.press("Enter")
    change = page.locator("#waterfall .changes").first
    await expect(change).to_be_visible()
    await page.get_by_role("button", name="Retry", exact=True).press("Enter")
    await page.keyboard.type("6\n")
    await expect(page.locator("#status")).to_have_text("Completed")
    await expect(page.locator("#gauge-cost")).to_contain_text("6 of 6")
    await expect(page.get_by_role("button", name="Retry")).to_have_count(0)
    await expect(change).to_be_visible()

    await page.get_by_role("button", name="Fork", exact=True).press("Enter")
    await page.keyboard.press("Tab")
    await page.keyboard.type("{")
    await page.get_by_role("button", name="Start fork").press("Enter")
    await expect(page.get_by_role("alert")).to_contain_text("not JSON")
    await page.get_by_role("textbox", name="State to merge").fill('{"text": "Forked"}')
    await page.get_by_role("button", name="Start fork").press("Enter")
    await page.wait_for_url(lambda url: not url.endswith(f"/runs/{run_id}"))
    assert (await q.result(int(page.url.rpartition("/")[2])))["draft"] == "Forked"

    await page.keyboard.type(f"/{newest}\n")
    await page.wait_for_url(f"/runs/{newest}")


async def test_output_streams_in_whole_and_the_theme_is_remembered(q, page):
    turns, long = asyncio.Queue(), [f"{n} " for n in range(1500)]

    @handler(backoff=0)
    async def speak(ctx):
        while words := await turns.get():
            for word in words:
                await ctx.emit(word)
        if ctx.attempt == 1:
            raise OSError("cut off")

    await page.goto(f"/runs/{await q.dispatch(speak)}/output")
    for words, shown in ((["Hello"], "Hello"), ([" <b>you</b>"], "Hello <b>you</b>")):
        turns.put_nowait(words)
        await expect(page.locator(".stream")).to_have_text(shown)
    for words in (None, long, ["x" * 60_000], None):
        turns.put_nowait(words)
    await expect(page.locator("#status")).to_have_text("Completed")
    for _ in range(2):
        await expect(page.locator(".void")).to_contain_text("This attempt failed")
        assert await page.locator(".stream pre").all_text_contents() == [
            "Hello <b>you</b>",
            "".join(long) + "x" * 60_000,
        ]
        await page.reload()

    body, light, dark = page.locator("body"), "rgb(246, 247, 249)", "rgb(12, 14, 20)"
    await expect(body).to_have_css("background-color", light)
    await page.emulate_media(color_scheme="dark")
    await expect(body).to_have_css("background-color", dark)
    await page.keyboard.press("t")
    await page.reload()
    await expect(body).to_have_css("background-color", light)
    await page.evaluate("localStorage.clear()")

    await q.stop()
    await expect(page.locator("#live")).to_have_text("Offline")
    await q.start()
    await expect(page.locator("#live")).to_have_text("Live")


async def test_a_function_is_answered_and_forked(q, page):
    @workflow
    async def ask() -> int:
        return await durable.input("How many?", int)

    run = await ask.dispatch()
    await q.wait_for_status(run, "waiting_for_signal")
    await page.goto(f"/runs/{run}")
    gate = page.locator(".gate")
    await gate.get_by_role("textbox").fill("many")
    await gate.get_by_role("button", name="Submit").click()
    await expect(gate.get_by_role("alert")).to_contain_text("valid integer")
    await gate.get_by_role("textbox").fill("3")
    await gate.get_by_role("button", name="Submit").click()
    assert await run.result(timeout=30) == 3
    await page.goto(f"/runs/{run}")
    await page.get_by_role("button", name="Fork", exact=True).click()
    await page.get_by_role("button", name="Start fork").click()
    await page.wait_for_url(f"**/runs/{run + 1}")
    assert await q.get_run(run + 1).result(timeout=30) == 3
