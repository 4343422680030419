"""A long or wide run is told as truly as a short one."""

import asyncio
import re

import pytest
from pydantic_ai import Agent
from pydantic_ai.models.function import FunctionModel

from dashboard.visiting import passages, read, settled
from queuety_async import Queuety, handler
from queuety_async.integrations.pydantic_ai import DurableAgent


@handler(name="long.count")
async def count(state):
    return {"n": state.get("n", 0) + 1}


@handler(name="long.resize", max_attempts=1)
async def resize(state, item):
    if item == 7:
        raise ValueError("not an image")


async def test_an_agents_long_stream_is_shown_whole_while_it_runs_and_afterwards(q, web):
    words, halfway, go_on = [f"word{n} " for n in range(1200)], asyncio.Event(), asyncio.Event()

    async def speak(messages, info):
        for number, word in enumerate(words):
            if number == 600:
                halfway.set()
                await go_on.wait()
            yield word

    agent = DurableAgent(Agent(FunctionModel(stream_function=speak), name="writer"), stream=True)

    @handler
    async def write(ctx):
        return (await agent.run(ctx, "Write.")).output

    run_id = await q.dispatch(write)
    async with asyncio.timeout(30):
        await halfway.wait()
        await anext(q.stream(run_id))
    (early,) = await passages(web, f"/runs/{run_id}/output")
    assert early and "".join(words[:600]).startswith(early)
    go_on.set()
    await q.result(run_id)
    assert len((await q.workflow_output(run_id)).attempts[0].chunks) == 1200
    for pages in await asyncio.gather(*(passages(web, f"/runs/{run_id}/output") for _ in range(2))):
        assert pages == ["".join(words)]


@pytest.mark.stores("sqlite")
async def test_output_of_megabytes_goes_on_over_pages_without_gap_or_repeat(q, web):
    texts = ["\n" + letter * 900_000 for letter in "abcdef"]

    @handler(max_attempts=1)
    async def speak(ctx):
        for number, text in enumerate(texts):
            await ctx.emit(text)
            await ctx.once(str(number), lambda: None)
        raise OSError("cut off")

    path, pages = f"/runs/{await settled(q, speak)}/output", []
    while path:
        page = (await web.get(path)).text
        assert "This attempt failed" in page
        pages += await passages(web, path)
        path = (link := re.search(r'href="([^"]*)" rel="next"', page)) and link[1]
    assert len(pages) == 2 and "".join(pages) == "".join(texts)


async def test_steps_and_costs_are_those_of_the_whole_history(q, web):
    @handler(name="long.pay", cost_units=5, backoff=0)
    async def pay(ctx):
        if ctx.attempt == 1:
            async with ctx.reserve(900):
                raise OSError("no bill came")
        for _ in range(110):
            await ctx.charge(10)

    flow = Queuety.workflow("w").then(count, "first").then(pay, "pay")
    run_id = await settled(q, flow)
    page = await read(web, f"/runs/{run_id}")
    assert "not seen" not in page and "first: completed" in page
    assert re.search(r"pay attempt 2 [\d.]+ m?s 1,105 From", page)
    earlier = re.search(r'href="([^"]*)" rel="next"', (await web.get(f"/runs/{run_id}")).text)[1]
    assert re.search(r"pay failed [\d.]+ m?s 900 From", await read(web, earlier))


async def test_a_failed_branch_or_descendant_has_its_traceback_at_the_top(q, web):
    items, traceback = {"items": [*range(150)]}, r"Traceback .*? in resize .*?ValueError: not an image"
    album = Queuety.workflow("album").for_each("items", resize, name="each")
    lenient = await settled(q, Queuety.workflow("w").for_each("items", resize, mode="settled", name="each"), items)
    top = (await read(web, f"/runs/{lenient}")).partition("Transitions")[0]
    assert re.search(rf"Attempts that failed each\[7\] ValueError not an image {traceback}", top)

    root = await settled(q, Queuety.workflow("root").run_workflow(Queuety.workflow("mid").run_workflow(album)), items)
    (child,) = await q.list_workflows(name="album")
    top = (await read(web, f"/runs/{child.workflow_id}")).partition("Transitions")[0]
    assert re.search(rf"ValueError each\[7\] Item 7: not an image {traceback}", top)
    top = (await read(web, f"/runs/{root}")).partition("Transitions")[0]
    assert re.search(rf"mid #\d+ DependencyFailed .* album #{child.workflow_id} ValueError .*{traceback}", top)
