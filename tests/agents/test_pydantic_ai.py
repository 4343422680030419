"""The real Pydantic AI and OpenAI libraries, against the scripted provider."""

import asyncio
from datetime import timedelta

import pytest
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    BinaryContent,
    CancellationToken,
    FunctionToolset,
    ModelRetry,
    RunContext,
    ToolReturn,
)
from pydantic_ai.capabilities import ProcessEventStream
from pydantic_ai.models.fallback import FallbackModel

from queuety_async import Queuety, WorkflowFailed, handler
from queuety_async.integrations.pydantic_ai import DurableAgent
from support.agents import next_gate, output, refusal, spent, start

PICTURE = BinaryContent(b"\x89PNG\xff\x00", media_type="image/png")


@pytest.mark.parametrize("stream", [True, False])
async def test_requests_and_tools_are_charged_and_text_is_emitted(q, provider, stream):
    agent = Agent(provider.model())

    @agent.tool_plain
    def add(a: int, b: int) -> int:
        return a + b

    provider.script = [[("add", {"a": 1, "b": 2}), ("add", {"a": 3, "b": 4})], "Three| and seven"]
    durable = DurableAgent(
        agent, cost=lambda usage: usage.input_tokens / 8 + usage.output_tokens, tool_cost={"add": 5}, stream=stream
    )
    run = await start(q, durable)
    assert await output(q, run) == "Three and seven"
    assert (provider.tool_results(), await spent(q, run)) == (["3", "7"], 2 * 23 + 2 * 5)
    pieces = [{"request": "agent:1", "index": n, "text": text} for n, text in enumerate(["Three", " and seven"])]
    assert [chunk.data async for chunk in q.stream(run)] == (pieces if stream else [])


async def test_structured_output_and_the_agents_own_event_handler_work(q, provider):
    class City(BaseModel):
        name: str

    kinds = []

    async def listen(ctx, events):
        kinds.extend([event.event_kind async for event in events])

    provider.script = [[("final_result", {"name": "Oslo"})]]
    run = await start(q, DurableAgent(Agent(provider.model(), output_type=City)), event_stream_handler=listen)
    assert (await output(q, run), await spent(q, run)) == ({"name": "Oslo"}, 110)
    assert "part_start" in kinds


async def test_request_that_might_pass_the_cap_is_not_sent_until_it_is_topped_up(q, provider):
    agent = Agent(provider.model())
    agent.tool_plain(lambda: "é" * 2000, name="read")
    provider.script = [[("read", {})], "Done"]
    run = await start(q, DurableAgent(agent, max_tokens=50), cap=4000)
    assert (await q.wait_for_status(run)).error.type == "BudgetExceeded"
    assert [request["max_completion_tokens"] for request in provider.requests] == [50]
    await q.retry_workflow(run, max_cost_units=8000)
    assert (await output(q, run), len(provider.requests), await spent(q, run)) == ("Done", 2, 220)


async def test_output_limit_is_imposed_only_under_a_cap_and_never_over_the_agents_own(q, provider):
    provider.script = ["a", "b"]
    await output(q, await start(q, DurableAgent(Agent(provider.model())), cap=None))
    await output(q, await start(q, DurableAgent(Agent(provider.model(), model_settings={"max_tokens": 9000}))))
    assert [request.get("max_completion_tokens") for request in provider.requests] == [None, 9000]


async def test_files_under_a_cap_need_a_stated_size(q, provider):
    agent = Agent(provider.model())
    provider.script = ["A picture"]
    with pytest.raises(WorkflowFailed, match="max_input_tokens"):
        await output(q, await start(q, DurableAgent(agent), ["What is it?", PICTURE]))
    assert await output(q, await start(q, DurableAgent(agent, max_input_tokens=2000), [PICTURE])) == "A picture"


async def test_answer_whose_usage_passes_the_cap_is_kept_for_the_retry(q, provider):
    provider.script = ["Dear"]
    run = await start(q, DurableAgent(Agent(provider.model()), max_input_tokens=1, max_tokens=1), cap=50)
    assert (await q.wait_for_status(run)).error.type == "BudgetExceeded"
    await q.retry_workflow(run, max_cost_units=110)
    assert (await output(q, run), await spent(q, run)) == ("Dear", 110)


async def test_unreported_usage_costs_the_whole_reservation(q, provider):
    provider.script, provider.usage = ["Hi"], None
    run = await start(q, DurableAgent(Agent(provider.model()), max_input_tokens=300, max_tokens=50))
    assert (await output(q, run), await spent(q, run)) == ("Hi", 350)


async def test_rate_limit_is_waited_out_durably_and_costs_nothing(provider):
    from queuety_async.testing import MemoryQueuety

    agent = Agent(provider.model())
    calls = []
    agent.tool_plain(lambda: calls.append(1), name="note")
    provider.script = [[("note", {})], refusal(429, **{"Retry-After": "45"}), "Done"]
    async with MemoryQueuety() as q:
        run = await start(q, DurableAgent(agent))
        await q.advance(seconds=44)
        assert (len(provider.requests), await spent(q, run)) == (2, 110)
        await q.advance(seconds=2)
        assert (await output(q, run), len(provider.requests), await spent(q, run), calls) == ("Done", 3, 220, [1])


async def test_rejected_request_is_not_retried(q, provider):
    provider.script = [refusal(401)]
    run = await start(q, DurableAgent(Agent(provider.model())))
    with pytest.raises(WorkflowFailed, match="401"):
        await output(q, run)
    assert (len(provider.requests), await spent(q, run)) == (1, 0)


async def test_fallback_is_charged_for_the_model_that_answered(q, provider):
    provider.script = [refusal(503), "Second"]
    run = await start(q, DurableAgent(Agent(FallbackModel(provider.model(), provider.model()))))
    assert (await output(q, run), await spent(q, run)) == ("Second", 110)


@pytest.mark.parametrize("how", ["connection lost", "body ends early"])
async def test_stream_cut_midway_is_paid_in_full_and_asked_again(q, provider, how):
    heard = asyncio.Event()

    async def cut(request):
        response = await provider.begin(request, [{"content": "The ans"}])
        await heard.wait()
        if how == "connection lost":
            request.transport.abort()
        return response

    provider.script = [cut, "The answer| is 42"]
    run = await start(q, DurableAgent(Agent(provider.model()), max_input_tokens=300, max_tokens=50))
    seen = []
    async for chunk in q.stream(run):
        seen.append((chunk.attempt, chunk.data["index"], chunk.data["text"]))
        heard.set()
    assert seen == [(1, 0, "The ans"), (2, 0, "The answer"), (2, 1, " is 42")]
    assert (await output(q, run), await spent(q, run)) == ("The answer is 42", 350 + 110)


async def listen(ctx, events):
    async for _ in events:
        pass


@pytest.mark.parametrize(
    "options", [{}, {"event_stream_handler": listen}, {"capabilities": [ProcessEventStream(listen)]}]
)
async def test_each_tool_that_asks_gets_its_own_gate(q, provider, options):
    agent = Agent(provider.model())
    calls = []

    @agent.tool_plain
    def look() -> str:
        calls.append("look")
        return "seen"

    @agent.tool_plain(requires_approval=True)
    def delete(path: str) -> str:
        calls.append(path)
        return "deleted"

    @agent.tool
    def pay(ctx: RunContext, amount: int) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired(metadata={"why": "large"})
        calls.append(amount)
        return "paid"

    provider.script = [
        [("look", {}), ("delete", {"path": "a"}), ("delete", {"path": "b"})],
        [("pay", {"amount": 9})],
        "Done",
    ]
    run = await start(q, DurableAgent(agent, tool_cost={"pay": 7}), **options)
    assert await next_gate(q, run) == {"tool": "delete", "args": {"path": "a"}, "metadata": None}
    await q.approve_workflow(run)
    assert (await next_gate(q, run))["args"] == {"path": "b"}
    await q.reject_workflow(run, "Keep b.")
    assert await next_gate(q, run) == {"tool": "pay", "args": {"amount": 9}, "metadata": {"why": "large"}}
    await q.approve_workflow(run)
    assert (await output(q, run), await spent(q, run), calls) == ("Done", 337, ["look", "a", 9])
    assert provider.tool_results() == ["seen", "deleted", "Keep b.", "paid"]


async def test_approval_that_nobody_gives_is_a_denial(q, provider):
    agent = Agent(provider.model())
    agent.tool_plain(lambda: "deleted", name="delete", requires_approval=True)
    provider.script = [[("delete", {})], "Left alone"]
    run = await start(q, DurableAgent(agent, approval_timeout=timedelta(milliseconds=10)))
    assert await output(q, run) == "Left alone"
    assert provider.tool_results() == ["Nobody approved this call in time."]


async def test_replay_shows_the_model_what_the_plain_agent_would(q, provider):
    agent = Agent(provider.model())
    calls = []

    class Row(BaseModel):
        size: int

    @agent.tool_plain
    def fetch(what: str):
        calls.append(what)
        if what == "typo":
            raise ModelRetry("Spell it right.")
        return {"picture": PICTURE, "row": Row(size=1), "rich": ToolReturn({"kind": "x"}, content=["See", PICTURE])}[
            what
        ]

    turns = [[("fetch", {"what": what}) for what in ("typo", "picture", "row", "rich")]]
    provider.script = [*turns, "Done", *turns, refusal(500), "Done"]
    await agent.run("Hello")
    assert await output(q, await start(q, DurableAgent(agent, max_input_tokens=1000))) == "Done"
    plain, first, replayed = (provider.requests[n]["messages"] for n in (1, 3, 4))
    assert plain == first == replayed
    assert len(calls) == 8


async def test_agent_inside_a_tool_is_durable_and_charged_too(q, provider):
    outer, inner = Agent(provider.model()), Agent(provider.model())
    inner.tool_plain(lambda: "sent", name="send", requires_approval=True)

    @outer.tool
    async def delegate(ctx: RunContext) -> str:
        return (await DurableAgent(inner).run(ctx, "Send it")).output

    provider.script = [[("delegate", {})], [("send", {})], "Inner done", "Outer done"]
    run = await start(q, DurableAgent(outer))
    assert (await next_gate(q, run))["tool"] == "send"
    await q.approve_workflow(run)
    assert (await output(q, run), await spent(q, run), provider.tool_results()) == ("Outer done", 440, ["Inner done"])


async def test_two_runs_in_one_step_need_their_own_keys(q, provider):
    durable = DurableAgent(Agent(provider.model()))
    provider.script = ["one", "two"]

    @handler
    async def ask(state, ctx):
        assert (await durable.run(ctx, "1")).output == "one"
        assert (await durable.run(ctx, "2", key="second")).output == "two"
        with pytest.raises(TypeError, match="handler's ctx"):
            await durable.run("3")
        await durable.run(ctx, "3")

    with pytest.raises(WorkflowFailed, match="Give each run its own"):
        await q.result(await q.dispatch(ask), timeout=60)


@pytest.mark.parametrize("events", [None, listen])
@pytest.mark.parametrize("how", ["parks", "raises"])
async def test_tool_in_flight_commits_when_its_sibling_stops_the_run(q, provider, how, events):
    started, stopped, log = asyncio.Event(), asyncio.Event(), []

    class Connection(FunctionToolset):
        async def __aexit__(self, *error):
            log.append("closed")

    tools = Connection()

    @tools.tool_plain
    async def email() -> str:
        log.append("sending")
        started.set()
        await stopped.wait()
        for _ in range(200):  # Turns of the loop, in which a cancellation would arrive.
            await asyncio.sleep(0)
        log.append("sent")
        return "sent"

    @tools.tool
    async def stop(ctx: RunContext) -> str:
        await started.wait()
        first = not stopped.is_set()
        stopped.set()
        if how == "parks":
            await ctx.deps.wait_for_decision("go", "Go?")
        elif first:
            raise ConnectionError
        return "went"

    durable = DurableAgent(Agent(provider.model(), toolsets=[tools]), tool_cost={"email": 1000})

    @handler(backoff=0)
    async def ask(state, ctx):
        return {"output": (await durable.run(ctx, "Hello", deps=ctx, event_stream_handler=events)).output}

    provider.script = [[("stop", {}), ("email", {})], "Done"]
    run = await q.dispatch(q.workflow("w").then(ask, cost_units=0).max_cost_units(100_000))
    if how == "parks":
        await next_gate(q, run)
        await q.approve_workflow(run)
    assert (await output(q, run), await spent(q, run)) == ("Done", 1220)
    assert log == ["sending", "sent", "closed", "closed"]


@pytest.mark.parametrize("sibling", ["returns", "raises"])
@pytest.mark.parametrize("how", ["run cancelled", "agent cancelled"])
async def test_cancellation_reaches_a_tool_in_flight(q, provider, how, sibling):
    agent = Agent(provider.model())
    started, ready, ended, token, log = asyncio.Event(), asyncio.Event(), asyncio.Event(), CancellationToken(), []

    @agent.tool_plain
    async def hang() -> None:
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            log.append("tool")

    @agent.tool_plain
    async def other() -> None:
        await started.wait()
        ready.set()
        if sibling == "raises":
            raise ConnectionError

    @handler(max_attempts=1)
    async def ask(state, ctx):
        try:
            await DurableAgent(agent).run(ctx, "Hello", cancellation_token=token)
        finally:
            log.append("handler")
            ended.set()

    provider.script = [[("hang", {}), ("other", {})]]
    run = await q.dispatch(q.workflow("w").then(ask))
    await asyncio.wait_for(ready.wait(), 20)
    for _ in range(200):  # Turns of the loop, in which the sibling's failure spreads.
        await asyncio.sleep(0)
    if how == "run cancelled":
        await q.cancel_workflow(run)
    else:
        token.cancel()
    await asyncio.wait_for(ended.wait(), 20)
    assert log == ["tool", "handler"]


async def test_priced_tool_is_charged_once_however_often_it_parks(q, provider):
    outer, inner = Agent(provider.model()), Agent(provider.model())
    inner.tool_plain(lambda n: "sent", name="send", requires_approval=True)

    @outer.tool
    async def delegate(ctx: RunContext) -> str:
        return (await DurableAgent(inner).run(ctx, "Send both")).output

    provider.script = [[("delegate", {})], [("send", {"n": 0}), ("send", {"n": 1})], "Inner done", "Done"]
    run = await start(q, DurableAgent(outer, tool_cost={"delegate": 1000}))
    for n in range(2):
        assert (await next_gate(q, run))["args"] == {"n": n}
        await q.approve_workflow(run)
    assert (await output(q, run), await spent(q, run)) == ("Done", 1440)


@pytest.mark.parametrize("price", [lambda: {}["cached"], lambda: None, lambda: -1])
async def test_response_that_cost_cannot_price_is_charged_its_reservation_and_kept(q, provider, price):
    provider.script = ["Hi"] * 3
    durable = DurableAgent(
        Agent(provider.model()), cost=lambda usage: price() if usage.input_tokens == 100 else 350, max_input_tokens=300
    )
    run = await start(q, durable)
    with pytest.raises(WorkflowFailed, match="cost= function"):
        await output(q, run)
    assert (len(provider.requests), await spent(q, run)) == (1, 350)
    await q.retry_workflow(run)
    assert (await output(q, run), len(provider.requests), await spent(q, run)) == ("Hi", 1, 350)


@pytest.mark.parametrize("file", [PICTURE, ["See", PICTURE], ToolReturn("See", content=[PICTURE])])
async def test_only_a_real_file_from_a_tool_needs_a_stated_size(q, provider, file):
    agent = Agent(provider.model())
    agent.tool_plain(lambda: {"kind": "binary", "name": "ls"}, name="data")
    agent.tool_plain(lambda: file, name="file")
    provider.script = [[("data", {})], "Done", [("file", {})]]
    assert await output(q, await start(q, DurableAgent(agent))) == "Done"
    with pytest.raises(WorkflowFailed, match="max_input_tokens"):
        await output(q, await start(q, DurableAgent(agent)))


@pytest.mark.parametrize("value", [object(), "\ud800"], ids=["object", "surrogate"])
async def test_tool_result_that_cannot_be_stored_fails_at_once(q, provider, value):
    agent = Agent(provider.model())
    calls = []
    agent.tool_plain(lambda: calls.append(1) or value, name="fetch")
    provider.script = [[("fetch", {})]]
    run = await start(q, DurableAgent(agent, tool_cost={"fetch": 5}))
    with pytest.raises(WorkflowFailed, match="tool 'fetch' cannot be stored"):
        await output(q, run)
    assert (calls, await spent(q, run)) == ([1], 115)


async def test_agent_out_of_output_retries_points_to_the_rewind_that_asks_afresh(q, provider):
    provider.script = [[("final_result", {"response": each})] for each in ("x", "x", 1)]
    run = await start(q, DurableAgent(Agent(provider.model(), output_type=int)))
    with pytest.raises(WorkflowFailed, match="rewind_workflow"):
        await output(q, run)
    await q.rewind_workflow(run, 0)
    assert (await output(q, run), await spent(q, run)) == (1, 330)


async def test_price_for_a_tool_that_cannot_exist_is_refused(q, provider):
    agent = Agent(provider.model())
    durable = DurableAgent(agent, tool_cost={"serch": 500})
    agent.tool_plain(lambda: "found", name="search")
    provider.script = ["Done"]
    with pytest.raises(WorkflowFailed, match=r"serch.*search"):
        await output(q, await start(q, durable))
    assert not provider.requests


@pytest.mark.parametrize(("name", "warnings"), [("serch", 1), ("search", 0)])
async def test_price_for_a_tool_that_may_yet_appear_is_warned_of_once(q, provider, caplog, name, warnings):
    tools = FunctionToolset()
    tools.tool_plain(lambda: "found", name="search")
    durable = DurableAgent(Agent(provider.model()), tool_cost={name: 500})
    provider.script = [[("search", {})], "Done"] * 2
    for _ in range(2):
        assert await output(q, await start(q, durable, toolsets=[tools])) == "Done"
    assert caplog.text.count("tool_cost names") == warnings


WORKER = """
    import asyncio, sys
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider
    from queuety_async import Queuety, handler
    from queuety_async.integrations.pydantic_ai import DurableAgent

    agent = Agent(OpenAIChatModel("scripted", provider=OpenAIProvider(base_url=sys.argv[2], api_key="unused")))

    @agent.tool_plain(sequential=True)
    async def work(name: str) -> str:
        print(name)
        if name == "second":
            await asyncio.Event().wait()
        return f"{name} by the victim"

    @handler(name="pydantic_ai_killed")
    async def ask(state, ctx):
        await DurableAgent(agent).run(ctx, "Go")

    async def main():
        async with Queuety(sys.argv[1], lease=2) as q:
            print(await q.dispatch(q.workflow("w").then(ask, cost_units=0).max_cost_units(100_000)))
            await asyncio.Event().wait()

    asyncio.run(main())
"""


async def test_kill_between_tool_calls_repeats_only_the_call_in_flight(database, provider, spawn):
    provider.script = [[("work", {"name": "first"}), ("work", {"name": "second"})], "Done"]
    victim = await spawn(WORKER, database, provider.url)
    run = int(await victim.readline(90))
    await victim.expect("second")
    await victim.kill()
    agent = Agent(provider.model())

    @agent.tool_plain(sequential=True)
    async def work(name: str) -> str:
        return f"{name} by the heir"

    @handler(name="pydantic_ai_killed")
    async def ask(state, ctx):
        return {"output": (await DurableAgent(agent).run(ctx, "Go")).output}

    async with Queuety(database, lease=2) as q:
        assert (await output(q, run), await spent(q, run), len(provider.requests)) == ("Done", 220, 2)
    assert provider.tool_results() == ["first by the victim", "second by the heir"]
