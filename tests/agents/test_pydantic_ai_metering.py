"""Every path from a `DurableAgent` to a provider is metered once, or refused. The SDKs are the real ones."""

import asyncio
import json

import boto3
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from botocore.config import Config
from pydantic_ai import Agent, CancellationToken, ModelRequest, ModelResponse, RunContext, TextPart
from pydantic_ai.capabilities import (
    BatchModelRequests,
    FileUnderstanding,
    ModelFallback,
    RetryOnModelErrors,
    XSearch,
)
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.bedrock import BedrockConverseModel
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.openai import OpenAICompaction, OpenAIResponsesModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.bedrock import BedrockProvider
from pydantic_ai.providers.openai import OpenAIProvider

from queuety_async import WorkflowFailed, handler
from queuety_async.integrations.pydantic_ai import DurableAgent
from support.agents import output, refusal, spent, start

USAGE = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}


class Endpoint:
    """Answers any path from a script of JSON bodies and aiohttp handlers."""

    def __init__(self):
        self.script, self.paths, self.bodies = [], [], []

    async def answer(self, request):
        self.paths.append(f"{request.method} {request.path}")
        self.bodies.append(json.loads(await request.read() or "null") if "json" in request.content_type else None)
        reply = self.script.pop(0)
        return await reply(request) if callable(reply) else web.json_response(reply)

    def responses(self):
        class Impatient(OpenAIResponsesModel):
            def continuation_delay(self, response):
                return super().continuation_delay(response) and 0.001

        return Impatient("gpt-4o", provider=OpenAIProvider(base_url=self.url, api_key="unused"))

    def claude(self):
        return AnthropicModel("claude-haiku-4-5", provider=AnthropicProvider(base_url=self.url, api_key="unused"))


@pytest.fixture
async def endpoint():
    endpoint = Endpoint()
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", endpoint.answer)
    async with TestServer(app, host="127.0.0.1") as server:
        endpoint.url = str(server.make_url(""))
        yield endpoint


def job(text=None, *, background=True):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    message = {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": content}
    body = {"id": "job", "object": "response", "created_at": 1, "model": "gpt-4o", "background": background}
    if text is None:
        return {**body, "status": "queued", "output": []}
    return {**body, "status": "completed", "output": [message], "usage": USAGE}


def events(*sent, then=None):
    async def stream(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for event in sent:
            await response.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())
        if then:
            await then()
        return response

    return stream


def claude_says(text):
    body = {"id": "m", "type": "message", "role": "assistant", "model": "claude-haiku-4-5", "stop_reason": "end_turn"}
    return {**body, "content": [{"type": "text", "text": text}], "usage": USAGE}


def claude_begins(text):
    message = {**claude_says(""), "content": [], "stop_reason": None, "usage": {**USAGE, "output_tokens": 1}}
    return (
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}},
    )


def sized(agent, **options):
    """Each request reserves 350."""
    return DurableAgent(agent, max_input_tokens=300, max_tokens=50, **options)


@pytest.mark.parametrize("cap", [None, 100_000])
async def test_batched_requests_are_refused_before_they_are_sent(q, endpoint, cap):
    agent = Agent(endpoint.responses(), capabilities=[BatchModelRequests(max_requests=1)])
    with pytest.raises(WorkflowFailed, match="Remove BatchModelRequests"):
        await output(q, await start(q, DurableAgent(agent), cap=cap))
    assert not endpoint.paths


@pytest.mark.parametrize("chain", [False, True])
@pytest.mark.parametrize("stream", [False, True])
async def test_background_job_is_charged_once_however_often_it_is_polled(q, endpoint, stream, chain):
    created = events({"type": "response.created", "sequence_number": 0, "response": job()})
    endpoint.script = [created if stream else job(), job(), refusal(503, **{"retry-after-ms": "1"}), job(), job("Done")]
    model = FallbackModel(endpoint.responses(), endpoint.responses()) if chain else endpoint.responses()
    run = await start(q, sized(Agent(model, model_settings={"openai_background": True}), stream=stream), cap=700)
    assert (await output(q, run), await spent(q, run)) == ("Done", 110)
    assert endpoint.paths == ["POST /responses", *["GET /responses/job"] * 4]
    assert [chunk.data["text"] async for chunk in q.stream(run)] == ["Done"] * stream


async def test_background_job_that_is_given_up_is_cancelled_and_charged_its_reservation(q, endpoint):
    endpoint.script = [job(), job(), refusal(403), job()]
    agent = Agent(endpoint.responses(), model_settings={"openai_background": True})
    run = await start(q, sized(agent, stream=False))
    with pytest.raises(WorkflowFailed, match="403"):
        await output(q, run)
    assert (endpoint.paths[3:], await spent(q, run)) == (["POST /responses/job/cancel"], 350)


@pytest.mark.parametrize(
    ("settings", "budget"),
    [
        ({"anthropic_thinking": {"type": "enabled", "budget_tokens": 8000}}, 8000),
        ({"extra_body": {"thinking": {"type": "enabled", "budget_tokens": 8000}}}, 8000),
        ({"thinking": "high"}, 16384),
    ],
)
async def test_limit_imposed_under_a_cap_leaves_room_for_thinking_and_is_reserved(q, endpoint, settings, budget):
    endpoint.script = [claude_says("Thought")]
    durable = DurableAgent(Agent(endpoint.claude(), model_settings=settings), max_input_tokens=100, stream=False)
    run = await start(q, durable, cap=budget + 4096 + 99)
    assert (await q.wait_for_status(run)).error.type == "BudgetExceeded"
    await q.retry_workflow(run, max_cost_units=budget + 4096 + 100)
    assert (await output(q, run), await spent(q, run)) == ("Thought", 110)
    assert [(body["max_tokens"], body["thinking"]["budget_tokens"]) for body in endpoint.bodies] == [
        (budget + 4096, budget)
    ]


@pytest.mark.parametrize("body", [{"max_completion_tokens": 5000}, {"n": 100}])
async def test_output_asked_for_in_the_request_body_is_reserved(q, provider, body):
    provider.script = ["Long"]
    run = await start(q, sized(Agent(provider.model(), model_settings={"extra_body": body})), cap=5000)
    assert (await q.wait_for_status(run)).status == "failed"
    assert not provider.requests


@pytest.mark.parametrize("setting", ["openai_previous_response_id", "openai_conversation_id"])
async def test_history_that_the_provider_stores_needs_a_stated_size_under_a_cap(q, endpoint, setting):
    with pytest.raises(WorkflowFailed, match="max_input_tokens"):
        await output(q, await start(q, DurableAgent(Agent(endpoint.responses(), model_settings={setting: "id_1"}))))
    assert not endpoint.paths


async def test_compaction_is_charged_and_not_repeated(q, endpoint):
    compacted = {"id": "c", "object": "response.compaction", "created_at": 1, "usage": USAGE}
    compacted["output"] = [{"type": "compaction", "id": "c1", "encrypted_content": "summary"}]
    endpoint.script = [compacted, refusal(500), job("Done", background=False)]
    agent = Agent(endpoint.responses(), capabilities=[OpenAICompaction(message_count_threshold=2)])
    history = [ModelRequest.user_text_prompt("Before"), ModelResponse([TextPart("Yes")])]
    run = await start(q, DurableAgent(agent, stream=False), message_history=history)
    assert (await output(q, run), await spent(q, run)) == ("Done", 220)
    assert endpoint.paths == ["POST /responses/compact", "POST /responses", "POST /responses"]


@pytest.mark.parametrize("how", ["FallbackModel", "ModelFallback", "RetryOnModelErrors"])
async def test_attempt_that_was_lost_is_charged_when_another_answers(q, provider, how):
    async def lost(request):
        request.transport.abort()
        return web.Response()

    agent = {
        "FallbackModel": Agent(FallbackModel(provider.model(), provider.model())),
        "ModelFallback": Agent(provider.model(), capabilities=[ModelFallback(provider.model())]),
        "RetryOnModelErrors": Agent(provider.model(), capabilities=[RetryOnModelErrors(max_attempts=2)]),
    }[how]

    @handler(max_attempts=1)
    async def ask(state, ctx):
        return {"output": (await sized(agent).run(ctx, "Hello")).output}

    provider.script = [lost, "Second"]
    run = await q.dispatch(q.workflow("w").then(ask, cost_units=0))
    assert (await output(q, run), await spent(q, run)) == ("Second", 350 + 110)


async def test_wrapper_that_asks_twice_is_charged_twice_and_keeps_its_own_state(q, provider):
    class SecondOpinion(WrapperModel):
        asked = 0

        async def request(self, *request):
            self.asked += 1
            await super().request(*request)
            return await super().request(*request)

    model = SecondOpinion(provider.model())
    provider.script = ["First", "Second"]
    run = await start(q, DurableAgent(Agent(model), stream=False))
    assert (await output(q, run), await spent(q, run), model.asked) == ("Second", 220, 1)
    assert type(model.wrapped) is type(provider.model())


async def test_claude_stream_that_ends_early_is_paid_in_full_and_asked_again(q, endpoint):
    end = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 10}}
    endpoint.script = [events(*claude_begins("The ans")), events(*claude_begins("42"), end, {"type": "message_stop"})]
    run = await start(q, sized(Agent(endpoint.claude())))
    assert (await output(q, run), await spent(q, run)) == ("42", 350 + 110)


async def once_only(q, durable):
    @handler(max_attempts=1)
    async def ask(state, ctx):
        await durable.run(ctx, "Hello")

    run = await q.dispatch(q.workflow("w").then(ask, cost_units=0).max_cost_units(100_000))
    assert (await q.wait_for_status(run)).status == "failed"
    return run


async def test_client_retries_are_off_even_if_the_agent_asks_for_them(q, provider):
    provider.script = [refusal(500, **{"retry-after-ms": "1"})] * 3
    await once_only(q, DurableAgent(Agent(provider.model(), model_settings={"max_retries": 2})))
    assert len(provider.requests) == 1


@pytest.mark.filterwarnings("error::pydantic_ai.exceptions.UnsupportedSettingWarning")
@pytest.mark.parametrize("stream", [False, True])
async def test_bedrock_client_does_not_retry_for_a_durable_agent_but_does_for_others(q, endpoint, monkeypatch, stream):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    client = boto3.Session("unused", "unused", region_name="us-east-1").client(
        "bedrock-runtime", endpoint_url=endpoint.url, config=Config(retries={"total_max_attempts": 2})
    )
    agent = Agent(BedrockConverseModel("amazon.nova-lite-v1:0", provider=BedrockProvider(bedrock_client=client)))
    endpoint.script = [refusal(500)] * 3
    run = await once_only(q, DurableAgent(agent, stream=stream))
    assert (len(endpoint.paths), await spent(q, run)) == (1, 0)
    with pytest.raises(Exception, match="500"):
        await agent.run("Hello")
    assert len(endpoint.paths) == 3


async def test_file_understanding_is_refused_under_a_cap(q, provider):
    agent = Agent(provider.model(), capabilities=[FileUnderstanding(fallback_subagent_model=provider.model())])
    provider.script = ["Seen"]
    with pytest.raises(WorkflowFailed, match="FileUnderstanding"):
        await output(q, await start(q, DurableAgent(agent)))
    assert await output(q, await start(q, DurableAgent(agent), cap=None)) == "Seen"


async def test_built_in_tool_that_calls_another_model_needs_a_price_under_a_cap(q, provider):
    agent = Agent(provider.model(), capabilities=[XSearch(fallback_subagent_model=provider.model())])
    provider.script = [[("x_search", {"query": "news"})]]
    with pytest.raises(WorkflowFailed, match=r"tool_cost=\{'x_search'"):
        await output(q, await start(q, sized(agent)))


@pytest.mark.parametrize(("wrapped", "price", "cost"), [(False, 0, 440), (False, 500, 720), (True, 0, 440)])
async def test_agents_that_share_a_tools_usage_are_charged_and_counted_once(q, provider, wrapped, price, cost):
    outer, inner = Agent(provider.model()), Agent(provider.model())

    @outer.tool
    async def delegate(ctx: RunContext) -> str:
        first = DurableAgent(inner).run(ctx, "1", usage=ctx.usage) if wrapped else inner.run("1", usage=ctx.usage)
        return str(await asyncio.gather(first, inner.run("2", usage=ctx.usage)))

    @handler(backoff=0)
    async def ask(state, ctx):
        usage = (await DurableAgent(outer, tool_cost={"delegate": price}).run(ctx, "Hello")).usage
        return {"output": [usage.requests, usage.total_tokens]}

    provider.script = [[("delegate", {})], "Inner", "Inner", refusal(500), "Done"]
    run = await q.dispatch(q.workflow("w").then(ask, cost_units=0).max_cost_units(100_000))
    assert (await output(q, run), await spent(q, run)) == ([4, 440], cost)


@pytest.mark.parametrize(("price", "cost"), [(0, 220), (500, 610)])
async def test_plain_agent_in_a_tool_that_is_cancelled_is_charged(q, provider, price, cost):
    outer, inner, token = Agent(provider.model()), Agent(provider.model()), CancellationToken()

    @outer.tool
    async def delegate(ctx: RunContext) -> None:
        await inner.run("1", usage=ctx.usage)
        token.cancel()
        await asyncio.Event().wait()

    provider.script = [[("delegate", {})], "Inner"]
    run = await start(q, DurableAgent(outer, tool_cost={"delegate": price}), cancellation_token=token)
    assert (await q.wait_for_status(run)).budget["cost_units"] == cost


async def test_plain_agent_that_a_tool_runs_again_after_a_wait_is_charged_again(q, provider):
    outer, inner, contexts = Agent(provider.model()), Agent(provider.model()), []

    @outer.tool
    async def delegate(ctx: RunContext) -> None:
        await inner.run("1", usage=ctx.usage)
        await contexts[-1].wait_for_signal("w", "go")

    @handler
    async def ask(ctx):
        contexts.append(ctx)
        await DurableAgent(outer).run(ctx, "Go")

    provider.script = [[("delegate", {})], "Inner", "Inner", "Done"]
    run = await q.dispatch(ask)
    await q.wait_for_status(run, "waiting_for_signal")
    await q.signal(run, "go")
    assert (await q.wait_for_status(run)).budget["cost_units"] == 1 + 4 * 110


async def test_tool_that_runs_out_of_budget_is_charged_once_after_a_top_up(q, provider):
    outer = Agent(provider.model())

    @outer.tool
    async def delegate(ctx: RunContext) -> str:
        return (await sized(Agent(provider.model())).run(ctx, "1")).output

    provider.script = [[("delegate", {})], "Inner", "Done"]
    run = await start(q, sized(outer, tool_cost={"delegate": 500}), cap=700)
    assert (await q.wait_for_status(run)).error.type == "BudgetExceeded"
    await q.retry_workflow(run, max_cost_units=2000)
    assert (await output(q, run), await spent(q, run)) == ("Done", 830)


@pytest.mark.parametrize("model", ["openai", "claude", "fallback", "reasoning"])
@pytest.mark.parametrize("how", ["run cancelled", "agent cancelled", "timeout"])
async def test_stream_that_we_close_is_charged_about_what_was_streamed(q, provider, endpoint, how, model):
    ended, token, timeouts = asyncio.Event(), CancellationToken(), []

    async def words(request):
        response = await provider.begin(request, [{"content": "word " * 100}] * 10)
        await ended.wait()
        return response

    provider.script, endpoint.script = [words], [events(*claude_begins("word " * 1000), then=ended.wait)]
    agent = Agent(
        {"claude": endpoint.claude(), "fallback": FallbackModel(provider.model(), provider.model())}.get(
            model, provider.model()
        ),
        model_settings={"max_tokens": 64000, **({"openai_reasoning_effort": "high"} if model == "reasoning" else {})},
    )

    @handler(max_attempts=1)
    async def ask(state, ctx):
        try:
            async with asyncio.timeout(None) as timeout:
                timeouts.append(timeout)
                await DurableAgent(agent).run(ctx, "Hello", cancellation_token=token)
        finally:
            ended.set()

    run = await q.dispatch(q.workflow("w").then(ask, cost_units=0).max_cost_units(200_000))
    heard = ""
    async for chunk in q.stream(run):
        if len(heard := heard + chunk.data["text"]) == 5000:
            break
    if how == "run cancelled":
        await q.cancel_workflow(run)
    elif how == "agent cancelled":
        token.cancel()
    else:
        timeouts[0].reschedule(0)
    await asyncio.wait_for(ended.wait(), 20)
    await q.wait_for_status(run)
    least = 64000 if model == "reasoning" else 1000
    assert least < await spent(q, run) < least + 1500
