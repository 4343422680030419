"""A `DurableAgent` that starts again goes the way it went, and reports its work once."""

import asyncio
import math
from dataclasses import dataclass

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import BaseModel
from pydantic_ai import Agent, BinaryContent, CustomEvent, ModelRequest, RunContext, SystemPromptPart, ToolReturn
from pydantic_ai.capabilities import Capability, Instrumentation, ModelFallback, RetryOnModelErrors
from pydantic_ai.models.instrumented import InstrumentationSettings

from queuety_async import WorkflowFailed, handler
from queuety_async.integrations.pydantic_ai import DurableAgent
from support.agents import output, refusal, spent, start


class Reading(BaseModel):
    score: float


@dataclass(kw_only=True)
class Progressed(CustomEvent):
    done: int


async def twice(q, durable, **options):
    """The outputs of a run and of its replay."""
    outputs = []

    @handler(backoff=0, max_attempts=2)
    async def ask(state, ctx):
        outputs.append((await durable.run(ctx, "Hello", **options)).output)
        if ctx.attempt == 1:
            raise ConnectionError

    await q.result(await q.dispatch(ask), timeout=60)
    return outputs


@pytest.mark.parametrize(
    ("value", "named"),
    [
        (math.nan, "value is nan"),
        ({"rows": [{"mean": math.inf}]}, r"value\['rows'\]\[0\]\['mean'\] is inf"),
        (Reading(score=math.nan), r"value\['score'\] is nan"),
        (ToolReturn("ok", metadata={"mean": -math.inf}), r"metadata\['mean'\] is -inf"),
    ],
)
async def test_tool_that_returns_nan_is_refused_naming_the_field(q, provider, value, named):
    agent = Agent(provider.model())
    agent.tool_plain(lambda: value, name="measure")
    provider.script = [[("measure", {})], "It was null"]
    with pytest.raises(WorkflowFailed, match=f"tool 'measure' cannot be stored.*{named}"):
        await output(q, await start(q, DurableAgent(agent)))


async def test_replay_shows_the_model_what_a_tool_enqueued_and_loaded(q, provider):
    refunds = Capability(id="refunds", description="Refunds.", instructions="Be kind.", defer_loading=True)
    refunds.tool_plain(lambda: "Refunded.", name="refund")
    agent = Agent(provider.model(), capabilities=[refunds])
    calls = []

    @agent.tool
    def look(ctx: RunContext) -> str:
        calls.append(1)
        ctx.enqueue("See", BinaryContent(b"\x89PNG\xff", media_type="image/png"), SystemPromptPart("Be brief."))
        ctx.dequeue(ctx.enqueue("Withdrawn"))
        ctx.set_enqueue_priority(ctx.enqueue(ModelRequest.user_text_prompt("Later")), "when_idle")
        ctx.load_capability(refunds)
        return "seen"

    provider.script = [[("look", {})], "First", "Done", [("look", {})], refusal(500), "First", refusal(500), "Done"]
    await agent.run("Hello")
    assert await output(q, await start(q, DurableAgent(agent, max_input_tokens=1000))) == "Done"
    sent = [(request["messages"], request["tools"]) for request in provider.requests]
    assert (sent[1], sent[2], len(calls)) == (sent[5], sent[7], 2)
    assert [word in str(sent[7]) for word in ("See", "brief", "Later", "kind", "Withdrawn")] == [True] * 4 + [False]


async def test_replay_ends_with_the_output_that_a_tool_submitted(q, provider):
    agent = Agent(provider.model(), output_type=Reading)
    calls = []

    @agent.tool
    async def finish(ctx: RunContext, score: str) -> str:
        calls.append(score)
        await ctx.submit_output("final_result", {"score": score})
        return "submitted"

    provider.script = [[("finish", {"score": "high"})], [("finish", {"score": "7"})]]
    assert await twice(q, DurableAgent(agent)) == [Reading(score=7)] * 2
    assert (calls, len(provider.requests)) == (["high", "7"], 2)


@pytest.mark.parametrize("how", ["fallback", "retry"])
async def test_replay_gets_past_a_failed_request_without_asking_again(q, provider, how):
    capability = ModelFallback(provider.model()) if how == "fallback" else RetryOnModelErrors(max_attempts=2)
    provider.script = [refusal(503, **{"retry-after-ms": "1"}), "Second"]
    assert await twice(q, DurableAgent(Agent(provider.model(), capabilities=[capability]))) == ["Second"] * 2
    assert len(provider.requests) == 2


async def test_replay_gives_event_handlers_what_a_tool_emitted(q, provider):
    agent, heard = Agent(provider.model()), []

    @agent.tool
    async def work(ctx: RunContext) -> None:
        await ctx.emit(Progressed(done=3))

    async def listen(ctx, events):
        heard.extend([event.done async for event in events if isinstance(event, Progressed)])

    provider.script = [[("work", {})], "Done"]
    await twice(q, DurableAgent(agent), event_stream_handler=listen)
    assert heard == [3, 3]


async def test_work_that_would_outlive_its_tool_is_refused(q, provider):
    agent = Agent(provider.model())

    @agent.tool
    async def begin(ctx: RunContext) -> str:
        return str(ctx.in_flight)

    provider.script = [[("begin", {})], "Done"]
    with pytest.raises(WorkflowFailed, match="in_flight"):
        await output(q, await start(q, DurableAgent(agent)))


@pytest.mark.parametrize("listening", [False, True])
async def test_replay_adds_no_metrics_and_no_spans(q, provider, listening):
    reader, spans, tracing = InMemoryMetricReader(), InMemorySpanExporter(), TracerProvider()
    tracing.add_span_processor(SimpleSpanProcessor(spans))
    settings = InstrumentationSettings(tracer_provider=tracing, meter_provider=MeterProvider([reader]))
    agent = Agent(provider.model(), capabilities=[Instrumentation(settings=settings)])
    agent.tool_plain(lambda: "seen", name="look")

    async def listen(ctx, events):
        async for _ in events:
            pass

    provider.script = [[("look", {})], "Done"]
    await twice(q, DurableAgent(agent), event_stream_handler=listen if listening else None)
    (tokens,) = (
        metric
        for scope in reader.get_metrics_data().resource_metrics[0].scope_metrics
        for metric in scope.metrics
        if metric.name == "gen_ai.client.token.usage"
    )
    assert sum(point.sum for point in tokens.data.data_points) == 220
    names = sorted(span.name.split()[0] for span in spans.get_finished_spans())
    assert names == ["chat", "chat", "execute_tool", "invoke_agent"]


@pytest.mark.parametrize("joined_by", ["gather", "TaskGroup"])
@pytest.mark.parametrize("how", ["approval", "429"])
async def test_agents_in_flight_commit_and_settle_when_a_sibling_stops_the_step(q, provider, how, joined_by):
    agent = Agent(provider.model(), model_settings={"max_tokens": 64000})
    agent.tool_plain(lambda: "sent", name="send", requires_approval=True)
    all_asked, stopped, asked = asyncio.Event(), asyncio.Event(), []

    async def answer(request):
        body = provider.requests.pop()
        asked.append(prompt := body["messages"][0]["content"])
        if len(asked) == 3:
            all_asked.set()
        await all_asked.wait()
        if prompt == "a" and not stopped.is_set():
            stopped.set()
            reply = [("send", {})] if how == "approval" else refusal(429, **{"retry-after-ms": "10"})
        else:
            await stopped.wait()
            await asyncio.sleep(0.2)  # Nothing shows that the step has begun to stop.
            reply = prompt.upper()
        provider.script.insert(0, reply)
        return await provider.answer(request)

    @handler(backoff=0)
    async def ask(state, ctx):
        runs = [DurableAgent(agent).run(ctx, key, key=key) for key in "abc"]
        if joined_by == "gather":
            return {"output": [result.output for result in await asyncio.gather(*runs)]}
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in runs]
        return {"output": [task.result().output for task in tasks]}

    provider.script = [answer] * 6
    run = await q.dispatch(q.workflow("w").then(ask, cost_units=0).max_cost_units(1_000_000))
    if how == "approval":
        await q.wait_for_status(run, "waiting_for_signal", timeout=60)
        assert await spent(q, run) == 330
        await q.approve_workflow(run)
    assert (await output(q, run), sorted(asked)) == (["A", "B", "C"], ["a", "a", "b", "c"])
    assert await spent(q, run) == (440 if how == "approval" else 330)


async def test_long_run_outlasts_rate_limits_as_long_as_it_gets_further(q, provider):
    agent = Agent(provider.model())
    agent.tool_plain(lambda: "seen", name="look")
    for turn in range(1, 10):
        provider.script += [refusal(429, **{"retry-after-ms": "10"})] * (turn in (2, 5, 8)) + [[("look", {})]]
    provider.script.append("Done")
    run = await start(q, DurableAgent(agent))
    assert (await output(q, run), len(provider.requests), await spent(q, run)) == ("Done", 13, 1100)
