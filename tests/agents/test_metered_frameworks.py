"""Agent frameworks on a metered client, with no adapter. Only this file imports the slow ones."""

import pytest
from openai import AsyncOpenAI, OpenAI
from pydantic_ai import Agent, RunContext
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from queuety_async import Context, WorkflowFailed, usd
from queuety_async.integrations.llm import metered
from queuety_async.integrations.pydantic_ai import DurableAgent
from support.agents import output, spent, start, start_calling

pytestmark = pytest.mark.stores("sqlite")


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")


def weather() -> str:
    """Today's weather."""
    return "Sunny."


def openai_agents(providers, stream):
    import agents

    agents.set_tracing_disabled(True)
    model = agents.OpenAIResponsesModel("gpt-4o", metered(providers.client(AsyncOpenAI)))
    agent = agents.Agent("forecaster", model=model, tools=[agents.function_tool(weather)])

    async def ask():
        if not stream:
            return (await agents.Runner.run(agent, "Hello")).final_output
        result = agents.Runner.run_streamed(agent, "Hello")
        async for _ in result.stream_events():
            pass
        return result.final_output

    return ask


def langgraph(providers, stream):
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    blocking, awaiting = metered(providers.client(OpenAI)), metered(providers.client(AsyncOpenAI))
    model = ChatOpenAI(
        model="gpt-4o",
        api_key="unused",
        base_url=f"{providers.url}/v1",
        streaming=stream,
        root_client=blocking,
        client=blocking.chat.completions,
        root_async_client=awaiting,
        async_client=awaiting.chat.completions,
    ).bind_tools([weather])

    def think_in_a_thread(state):
        return {"messages": [model.invoke(state["messages"])]}

    async def think(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node("think", think if stream else think_in_a_thread)
    graph.add_node("tools", ToolNode([weather])).add_edge(START, "think").add_edge("tools", "think")
    agent = graph.add_conditional_edges("think", tools_condition).compile()

    async def ask():
        return (await agent.ainvoke({"messages": [("user", "Hello")]}))["messages"][-1].content

    return ask


def pydantic_agent(providers, name="gpt-4o", tools=(weather,)):
    provider = OpenAIProvider(openai_client=metered(providers.client(AsyncOpenAI)))
    return Agent(OpenAIChatModel(name, provider=provider), tools=tools)


def pydantic_ai(providers, stream):
    agent = pydantic_agent(providers)

    async def ask():
        if not stream:
            return (await agent.run("Hello")).output
        async with agent.run_stream("Hello") as result:
            return await result.get_output()

    return ask


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("framework", [openai_agents, langgraph, pydantic_ai])
async def test_an_agent_stops_at_its_cap_and_goes_on_after_a_top_up_paying_once(q, providers, framework, stream):
    ask = framework(providers, stream)
    await q.budgets.set("tenant", usd(0.044))  # One reservation, and less than the first response besides.
    providers.reasoning = 400

    run = await start_calling(q, lambda ctx: ask(), cap=None, budgets=["tenant"])
    with pytest.raises(WorkflowFailed, match="BudgetExceeded"):
        await output(q, run)
    assert len(providers.entries) == 1
    await q.budgets.add("tenant", usd(1))
    await q.retry_workflow(run)
    assert await output(q, run) == "Answer 2"
    assert (await q.budgets.get("tenant")).spent == providers.bill


def durable_agent(providers, stream):
    agent = DurableAgent(pydantic_agent(providers), cost="usd", stream=stream)

    async def ask():
        return (await agent.run(Context.current(), "Hello")).output

    return ask


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("framework", [openai_agents, langgraph, pydantic_ai, durable_agent])
async def test_an_agent_is_parked_at_a_budget_that_waits_and_pays_once(q, providers, framework, stream):
    ask = framework(providers, stream)
    await q.budgets.set("tenant", usd(0.044), on_empty="wait")
    providers.reasoning = 400

    run = await start_calling(q, lambda ctx: ask(), cap=None, budgets=["tenant"])
    await q.wait_for_status(run, "waiting_for_budget", timeout=60)
    await q.budgets.add("tenant", usd(1))
    assert await output(q, run) == "Answer 2"
    assert (await q.budgets.get("tenant")).spent == providers.bill


async def test_a_durable_agent_on_a_metered_client_charges_the_price_once(q, providers):
    providers.cached = 200
    run = await start(q, DurableAgent(pydantic_agent(providers), cost="usd"), cap=usd(1))
    assert await output(q, run) == "Answer 2"
    (row,) = await q.usage(by=["model"])
    assert (row.model, row.metered, row.estimated, row.requests) == ("gpt-4o", providers.bill, 0, 2)


async def test_a_metered_agent_inside_a_tool_is_charged_once(q, providers):
    inner = pydantic_agent(providers, tools=())

    async def delegate(context: RunContext) -> str:
        return (await inner.run("Hello", usage=context.usage)).output

    run = await start(q, DurableAgent(pydantic_agent(providers, tools=[delegate]), cost="usd"), cap=usd(1))
    assert await output(q, run) == "Answer 3" and await spent(q, run) == providers.bill


@pytest.mark.parametrize(
    ("name", "options", "fix"), [("gpt-4o", {}, "cost='usd'"), ("own", {"cost": "usd"}, "prices=")]
)
async def test_a_cap_in_usd_refuses_a_durable_agent_that_cannot_count_money(q, providers, name, options, fix):
    run = await start(q, DurableAgent(pydantic_agent(providers, name), **options), cap=usd(1))
    with pytest.raises(WorkflowFailed, match=fix):
        await output(q, run)
    assert not providers.paths


async def test_a_durable_agents_later_turn_reserves_close_to_its_real_input(q, providers):
    # The first turn reserves 40,000 tokens and uses 10,000, so there is no room for as large a second reservation.
    run = await start(q, DurableAgent(pydantic_agent(providers), max_tokens=10), "word " * 8000, cap=42_000)
    assert await output(q, run) == "Answer 2"
