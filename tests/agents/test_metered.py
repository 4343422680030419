"""A metered client is capped, charged what the provider bills, and pays for no request twice. The SDKs are real."""

import asyncio
import contextlib
import gc
import math
import time
from datetime import UTC, datetime

import anthropic
import openai
import pytest
from anthropic import Anthropic, AsyncAnthropic
from genai_prices import Usage
from genai_prices.data_snapshot import get_snapshot
from openai import AsyncOpenAI, OpenAI
from pydantic import TypeAdapter

from queuety_async import BudgetExceeded, NotDurable, Queuety, WorkflowFailed, handler, task, usd, workflow
from queuety_async.integrations.llm import metered
from queuety_async.integrations.llm.prices import Dollars
from support import providers as formats
from support.agents import output, spent, start_calling
from support.replays import child

pytestmark = pytest.mark.stores("sqlite")
on_both_stores = pytest.mark.stores("sqlite", "postgres")

HELLO = [{"role": "user", "content": "Hello"}]
APIS = {
    "chat": (lambda client: client.chat.completions, {"model": "gpt-4o", "messages": HELLO}),
    "responses": (lambda client: client.responses, {"model": "gpt-5", "input": "Hello"}),
    "messages": (lambda client: client.messages, {"model": "claude-haiku-4-5", "messages": HELLO, "max_tokens": 500}),
    "embeddings": (lambda client: client.embeddings, {"model": "text-embedding-3-small", "input": "Hello " * 99}),
}
STREAMS = ["chat", "responses", "messages"]
FORMS = [*((api, False) for api in APIS), *((api, True) for api in STREAMS)]


def caller(providers, api="chat", *, sync=False, retries=0, **terms):
    kinds = (AsyncAnthropic, Anthropic) if api == "messages" else (AsyncOpenAI, OpenAI)
    client = metered(providers.client(kinds[sync], max_retries=retries), **terms)
    resource, request = APIS[api]
    return lambda **options: resource(client).create(**request | options)


async def text(create, **options):
    return (await create(**options)).choices[0].message.content


async def failure(q, run):
    with pytest.raises(WorkflowFailed) as failed:
        await output(q, run)
    return str(failed.value)


async def ledger(q):
    (row,) = await q.usage()
    return row


@pytest.mark.parametrize("tool", [None, "lookup"])
def test_the_servers_formats_are_those_of_the_sdks(tool):
    body = {"model": "m", "stream_options": {"include_usage": True}}
    for form, whole_type, event_type in [
        (formats.chat, openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk),
        (formats.responses, openai.types.responses.Response, openai.types.responses.ResponseStreamEvent),
        (formats.messages, anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
        (formats.embeddings, openai.types.CreateEmbeddingResponse, None),
    ]:
        whole, events = form(formats.Entry(body, "", "Answer", tool, 10, 2, 5, 1))
        assert whole_type.model_validate(whole).usage
        if event_type:
            assert TypeAdapter(list[event_type]).validate_python([each for each in events if each != "[DONE]"])


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize(("api", "stream"), FORMS)
async def test_a_response_is_charged_what_is_billed_and_replayed_after_a_park(q, providers, api, stream, sync):
    providers.cached, providers.reasoning = (0, 0) if api == "embeddings" else (200, 40)
    create, options, seen = caller(providers, api, sync=sync), {"stream": True} if stream else {}, []

    def blocking(ctx):
        response = create(**options)
        seen.append([each.to_dict() for each in (response if stream else [response])])
        ctx.wait_for_signal("go", "go")

    async def awaiting(ctx):
        response = await create(**options)
        seen.append([each.to_dict() async for each in response] if stream else [response.to_dict()])
        await ctx.wait_for_signal("go", "go")

    run = await start_calling(q, blocking if sync else awaiting)
    await q.wait_for_status(run, "waiting_for_signal", timeout=60)
    await q.signal(run, "go")
    await output(q, run)
    (entry,), row = providers.entries, await ledger(q)
    assert seen[0] and seen == [seen[0]] * 2
    assert (row.metered, row.estimated, row.requests) == (entry.cost, 0, 1)
    assert (row.input_tokens, row.output_tokens) == (entry.input, entry.output)


def test_plain_text_costs_what_genai_prices_says_for_every_model():
    usage = Usage(input_tokens=1234, cache_read_tokens=57, output_tokens=891, output_reasoning_tokens=13)
    models = [model for provider in get_snapshot().providers for model in provider.models]
    assert len(models) > 100
    for model in models:
        price = model.get_prices(datetime.now(UTC))
        with contextlib.suppress(ValueError):  # Some need to be told more of the usage.
            expected = math.ceil(price.calc_price(usage)["total_price"] * 10**6)
            assert Dollars(price, unusual=False).units(usage) == expected, model.id


async def test_outside_a_handler_it_is_the_plain_client(providers):
    plain = providers.client(AsyncOpenAI)
    await metered(plain).chat.completions.create(model="own", messages=HELLO)
    gc.collect()
    await asyncio.sleep(0)
    assert providers.entries[0].body == {"model": "own", "messages": HELLO} and not plain.is_closed()


async def test_a_stream_has_no_usage_chunk_unless_the_caller_asked(q, providers):
    create = caller(providers)

    async def ask(ctx):
        both = [await create(stream=True), await create(stream=True, stream_options={"include_usage": True})]
        return [[len(chunk.choices) async for chunk in stream] for stream in both]

    assert await output(q, await start_calling(q, ask)) == [[1, 1, 1], [1, 1, 1, 0]]


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize("api", ["chat", "messages"])
async def test_a_refusal_is_budget_exceeded_and_sends_nothing(q, providers, api, sync):
    create = caller(providers, api, sync=sync, retries=2)

    async def ask(ctx):
        with pytest.raises(BudgetExceeded):
            await (asyncio.to_thread(create) if sync else create())
        return "refused"

    assert await output(q, await start_calling(q, ask, cap=usd(0.001))) == "refused" and not providers.paths


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"model": "own"}, "prices={'own'"),
        ({"background": True}, "cannot be bounded"),
        ({"tools": [{"type": "web_search"}]}, "max_input_tokens"),
        ({"previous_response_id": "unknown"}, "max_input_tokens"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]}, "max_input_tokens"),
    ],
)
async def test_under_a_cap_what_has_no_price_or_bound_is_refused_with_the_fix(q, providers, options, fix):
    create = caller(providers, "responses")
    assert fix in await failure(q, await start_calling(q, lambda ctx: create(**options)))
    assert not providers.paths


@pytest.mark.parametrize(
    ("api", "options"),
    [
        ("responses", {"tools": [{"type": "web_search"}], "max_tool_calls": 5}),
        ("messages", {"tools": [{"type": "web_search_20250305", "name": "web_search", "max_uses": 5}]}),
    ],
)
async def test_the_fees_of_a_providers_searches_are_reserved_and_charged(q, providers, api, options):
    create = caller(providers, api, max_input_tokens=100, max_tokens=10)

    async def search(ctx):
        await create(**options)

    assert "BudgetExceeded" in await failure(q, await start_calling(q, search, cap=usd(0.05)))
    assert not providers.paths
    await output(q, await start_calling(q, search, cap=usd(0.06)))
    assert (await ledger(q)).metered == providers.bill > usd(0.05)


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"tools": [{"type": "web_search"}]}, "max_tool_calls"),
        ({"tools": [{"type": "image_generation"}]}, "ctx.reserve"),
        ({"tools": [{"type": "web_search"}], "max_tool_calls": 1, "model": "own"}, "web_searches_kcount"),
    ],
)
async def test_under_a_cap_fees_with_no_bound_or_price_are_refused_with_the_fix(q, providers, options, fix):
    create = caller(providers, "responses", max_input_tokens=100, prices={"own": {"input_mtok": 1}})
    assert fix in await failure(q, await start_calling(q, lambda ctx: create(**options)))
    assert not providers.paths


async def test_an_endpoint_with_no_bound_is_refused_only_under_a_cap(q, providers):
    client = metered(providers.client(OpenAI))

    def draw(ctx):
        client.models.list()
        client.images.generate(prompt="A cat")

    assert "cannot be bounded" in await failure(q, await start_calling(q, draw))
    await output(q, await start_calling(q, draw, cap=None))
    assert providers.paths == ["models", "models", "images/generations"]


async def test_with_no_cap_nothing_is_imposed_and_an_unpriced_model_counts_its_tokens(q, providers):
    create = caller(providers)
    await output(q, await start_calling(q, lambda ctx: text(create, model="own"), cap=None))
    row = await ledger(q)
    assert (row.cost_units, row.output_tokens) == (0, 3) and "max_completion_tokens" not in providers.entries[0].body


async def test_own_prices_and_limits_apply_once_to_a_client_that_is_metered_twice(q, providers):
    prices = {"own": {"input_mtok": 1, "output_mtok": 4}}
    client = metered(metered(providers.client(AsyncOpenAI)), prices=prices, max_tokens=50).with_options(timeout=30)
    run = await start_calling(q, lambda ctx: text(client.chat.completions.create, model="own", messages=HELLO))
    await output(q, run)
    assert await spent(q, run) == providers.bill and providers.entries[0].body["max_completion_tokens"] == 50


@pytest.mark.parametrize(
    "terms", [{"prices": {"m": {"input": 1}}}, {"prices": {"m": {"input_mtok": -1}}}, {"max_tokens": 0}]
)
def test_bad_terms_are_refused_at_once(providers, terms):
    with pytest.raises(ValueError, match=r"input_mtok|max_tokens"):
        metered(providers.client(OpenAI), **terms)
    with pytest.raises(TypeError, match="OpenAI or Anthropic client"):
        metered(OpenAI)


@pytest.mark.parametrize("api", ["chat", "messages"])
async def test_the_sdks_retries_are_free_if_refused_and_forfeited_if_unanswered(q, providers, api):
    providers.faults = [429, 500, "hang"]
    create = caller(providers, api, retries=3)

    async def ask(ctx):
        await create(timeout=0.3)

    await output(q, await start_calling(q, ask))
    (*lost, answered), row = providers.entries, await ledger(q)
    assert row.metered == answered.cost and row.estimated >= sum(each.cost for each in lost) > 0


@pytest.mark.parametrize("fault", ["cut", "stop"])
@pytest.mark.parametrize("api", STREAMS)
async def test_a_broken_stream_forfeits_its_reservation_and_is_asked_again(q, providers, api, fault):
    providers.faults = [None, fault]
    create = caller(providers, api, max_tokens=500)

    async def ask(ctx):
        await create()
        return len([each async for each in await create(stream=True)])

    assert await output(q, await start_calling(q, ask)) > 2
    (first, _, last), row = providers.entries, await ledger(q)
    assert row.metered == first.cost + last.cost and row.estimated > 500 * 5


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize(("api", "hidden"), [("chat", False), ("messages", False), ("responses", True)])
async def test_a_closed_stream_is_charged_what_came_unless_reasoning_may_be_hidden(q, providers, api, hidden, sync):
    providers.faults = ["stall"]
    create = caller(providers, api, sync=sync, max_tokens=500)

    def blocking(ctx):
        with create(stream=True) as stream:
            next(stream)

    async def awaiting(ctx):
        async with await create(stream=True) as stream:
            await anext(stream)

    await output(q, await start_calling(q, blocking if sync else awaiting))
    row = await ledger(q)
    assert row.metered == 0 and row.estimated > 0 and row.input_tokens >= providers.entries[0].input
    assert row.output_tokens == 500 if hidden else row.output_tokens < 10


@on_both_stores
async def test_cancelling_a_run_closes_its_stream_and_charges_what_came(q, providers):
    providers.faults = ["stall"]
    create, reading = caller(providers), asyncio.Event()

    async def ask(ctx):
        async for _ in await create(stream=True):
            reading.set()

    run = await start_calling(q, ask)
    await reading.wait()
    await q.cancel_workflow(run)
    await q.wait_for_status(run, "cancelled", timeout=60)
    assert providers.bill <= await spent(q, run) < 4096


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("sync", [False, True])
async def test_a_request_parks_its_run_until_the_budget_is_topped_up(q, providers, sync, stream):
    create = caller(providers, sync=sync)
    await q.budgets.set("tenant", usd(0.01), on_empty="wait")

    def blocking(ctx):
        create(max_tokens=10)
        list(create(stream=stream))

    async def awaiting(ctx):
        await create(max_tokens=10)
        response = await create(stream=stream)
        if stream:
            assert [each async for each in response]

    run = await start_calling(q, blocking if sync else awaiting, cap=None, budgets=["tenant"])
    await q.wait_for_status(run, "waiting_for_budget", timeout=60)
    await q.budgets.add("tenant", usd(1))
    await output(q, run)
    assert len(providers.entries) == 2 and (await q.budgets.get("tenant")).spent == providers.bill


@pytest.mark.parametrize("form", ["threads", "timeout", "gather"])
async def test_requests_in_threads_under_a_timeout_or_together_park_their_run(q, providers, form):
    create, blocking = caller(providers), caller(providers, sync=True)
    await q.budgets.set("tenant", usd(0.01), on_empty="wait")

    def ask(**options):
        if form == "threads":
            return asyncio.to_thread(blocking, **options)
        return asyncio.wait_for(create(**options), 100) if form == "timeout" else create(**options)

    async def call(ctx):
        providers.faults[:] = ["slow"]
        await asyncio.gather(ask(max_tokens=10), ask(), ask())

    run = await start_calling(q, call, cap=None, budgets=["tenant"])
    await q.wait_for_status(run, "waiting_for_budget", timeout=20)
    await q.budgets.add("tenant", usd(1))
    await output(q, run)
    assert len(providers.entries) == 3 and (await q.budgets.get("tenant")).spent == providers.bill


async def test_a_thread_that_is_at_work_is_not_abandoned_to_park_a_run(q, providers):
    create, finished = caller(providers, sync=True), []
    await q.budgets.set("tenant", 0, on_empty="wait")

    async def call(ctx):
        async def work():
            finished.append(await asyncio.to_thread(time.sleep, 0.3))

        await asyncio.gather(work(), asyncio.to_thread(create))

    await q.wait_for_status(await start_calling(q, call, cap=None, budgets=["tenant"]), "waiting_for_budget")
    assert finished


@on_both_stores
async def test_equal_requests_made_together_each_get_their_own_response_again(q, providers):
    create, seen = caller(providers), []

    async def ask(ctx):
        seen.append(await asyncio.gather(*(text(create) for _ in range(4))))
        await ctx.wait_for_signal("go", "go")

    run = await start_calling(q, ask)
    await q.wait_for_status(run, "waiting_for_signal", timeout=60)
    await q.signal(run, "go")
    await output(q, run)
    assert seen[0] == seen[1] and len(set(seen[0])) == len(providers.entries) == 4
    assert await spent(q, run) == providers.bill


@pytest.mark.parametrize(
    ("then", "record", "expected"),
    [
        ("raise", True, [1, 3]),
        ("commit", True, [1, 2]),
        ("dispatch", True, [1, 2]),
        ("500", True, [1, 2]),
        ("500", False, [3, 4]),
    ],
)
@on_both_stores
async def test_a_retry_asks_afresh_only_for_a_response_that_may_have_caused_it(q, providers, then, record, expected):
    create = caller(providers, record=record)

    async def ask(ctx):
        answers = [await text(create), await text(create)]
        if then == "commit":
            await ctx.once("tool", lambda: 1)
        if then == "dispatch":
            await q.dispatch(child)
        if ctx.attempt == 1:
            if then == "500":
                providers.faults = [500]
                await create()
            raise ValueError("Cannot parse it.")
        return answers

    run = await start_calling(q, ask)
    assert await output(q, run) == [f"Answer {number}" for number in expected]
    assert await spent(q, run) == providers.bill


@pytest.mark.parametrize("group", [False, True])
async def test_a_request_that_fails_lets_its_sibling_finish_and_be_recorded(q, providers, group):
    create, seen = caller(providers), []
    providers.faults = [500, "slow"]

    async def ask(ctx):
        if not group:
            return await asyncio.gather(text(create), text(create))
        async with asyncio.TaskGroup() as tasks:
            seen[:] = [tasks.create_task(text(create)) for _ in range(2)]
        return [each.result() for each in seen]

    assert sorted(await output(q, await start_calling(q, ask))) == ["Answer 1", "Answer 2"]
    row = await ledger(q)
    assert (row.metered, row.estimated) == (providers.bill, 0)


async def test_a_stream_that_is_dropped_unread_holds_up_no_park(q, providers):
    create = caller(providers)

    async def ask(ctx):
        await create(stream=True)
        await ctx.wait_for_signal("go", "go")

    await q.wait_for_status(await start_calling(q, ask), "waiting_for_signal", timeout=60)
    assert (await ledger(q)).metered == providers.bill


async def test_the_sdks_stream_helpers_and_raw_responses_are_metered(q, providers):
    claude, gpt = metered(providers.client(AsyncAnthropic)), metered(providers.client(AsyncOpenAI))

    async def ask(ctx):
        async with claude.messages.stream(**APIS["messages"][1]) as stream:
            first = await stream.get_final_text()
        async with gpt.chat.completions.stream(**APIS["chat"][1]) as stream:
            second = (await stream.get_final_completion()).choices[0].message.content
        async with gpt.responses.with_streaming_response.create(**APIS["responses"][1]) as raw:
            return [first, second, (await raw.parse()).output_text]

    assert await output(q, await start_calling(q, ask)) == ["Answer 1", "Answer 2", "Answer 3"]
    assert (await ledger(q)).metered == providers.bill


@pytest.mark.parametrize("api", STREAMS)
async def test_an_error_inside_a_stream_is_the_sdks_and_is_not_recorded(q, providers, api):
    create = caller(providers, api)
    providers.faults = ["error"]

    async def ask(ctx):
        with pytest.raises((openai.APIError, anthropic.APIError), match="Overloaded"):
            assert [each async for each in await create(stream=True)]
        assert [each async for each in await create(stream=True)]

    await output(q, await start_calling(q, ask))
    row = await ledger(q)
    assert row.metered == providers.entries[1].cost and row.estimated > providers.entries[0].cost


async def test_a_final_charge_releases_the_rest_of_its_reservation(q):
    await q.budgets.set("tenant", 100)

    async def ask(ctx):
        async with ctx.reserve(80):
            await ctx.charge(30, final=True)
            budget = await q.budgets.get("tenant")
        return [budget.spent, budget.reserved]

    assert await output(q, await start_calling(q, ask, cap=None, budgets=["tenant"])) == [30, 0]


async def test_a_restart_pays_for_no_recorded_response_and_stores_no_key(tmp_path, providers):
    create = caller(providers)
    providers.faults = [None, "hang"]

    @task
    async def twice() -> list[str]:
        return [await text(create), await text(create)]

    async with Queuety(tmp_path / "app.db", shutdown_grace=0) as q:
        run = await twice.dispatch()
        await providers.stalled.wait()
    async with Queuety(tmp_path / "app.db") as q:
        assert (await q.result(run.id))["result"] == ["Answer 1", "Answer 3"]
        assert (await ledger(q)).metered == sum(each.cost for each in providers.entries if each.completed)
    assert b"sk-secret" not in (stored := (tmp_path / "app.db").read_bytes()) and b"Answer 1" in stored


@pytest.mark.parametrize("chained", [False, True])
async def test_a_later_turn_reserves_close_to_its_real_input(q, providers, chained):
    create, long = caller(providers, "responses", max_tokens=10), {"role": "user", "content": "word " * 8000}

    async def ask(ctx):
        first = await create(input=[long])
        turn = {"input": HELLO, "previous_response_id": first.id} if chained else {"input": [long, *HELLO]}
        await ctx.charge(await ctx.remaining_cost_units() - int(providers.bill * 1.1))
        await create(**turn)

    await output(q, await start_calling(q, ask))
    assert len(providers.entries) == 2


async def test_a_plain_def_task_may_use_an_async_client_on_a_loop_of_its_own(q, providers):
    async def read():
        async with metered(providers.client(AsyncOpenAI)) as client:
            stream = await client.chat.completions.create(model="gpt-4o", messages=HELLO, stream=True)
            return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])

    @task
    def blocking() -> str:
        return asyncio.run(read())

    assert await (await blocking.dispatch()).result() == "Answer 1" and (await ledger(q)).metered == providers.bill


async def test_a_sync_client_is_refused_on_the_event_loop(q, providers):
    create = caller(providers, sync=True)

    @handler
    async def blocks(state):
        create()

    assert "Use the async client" in await failure(q, await q.dispatch(blocks))


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize("api", ["chat", "messages"])
async def test_a_workflow_function_cannot_use_a_metered_client(q, providers, api, sync):
    create = caller(providers, api, sync=sync, retries=2)

    @workflow
    async def body() -> str:
        with pytest.raises(NotDurable) as refused:
            create() if sync else await create()
        return str(refused.value)

    assert "@task" in await (await body.dispatch()).result() and not providers.paths
