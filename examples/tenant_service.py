"""From a plain SDK loop to a service whose customers each have a monthly limit and get an invoice.

    pip install 'queuety-async[llm]' openai
    python examples/tenant_service.py

It runs offline, on a stand-in for the provider.
"""

import asyncio
import json
import tempfile
from datetime import UTC, date, datetime

import httpx2
from openai import AsyncOpenAI

from queuety_async import Queuety, Run, task, usd
from queuety_async.integrations.llm import metered

answered: list[str] = []


def provider(request: httpx2.Request) -> httpx2.Response:
    """Each answer costs $0.0045 at gpt-4o's prices."""
    answered.append(text := f"Draft {len(json.loads(request.content)['messages']) // 2 + 1}")
    usage = {"prompt_tokens": 200, "completion_tokens": 400}
    return httpx2.Response(200, json={"choices": [{"message": {"content": text}}], "usage": usage})


# Yours is `AsyncOpenAI()`.
offline = httpx2.AsyncClient(transport=httpx2.MockTransport(provider))
plain = AsyncOpenAI(api_key="unused", base_url="http://127.0.0.1/v1", http_client=offline)


# 1. The loop that you have. It knows nothing of tenants or money.
async def write(client: AsyncOpenAI, topic: str) -> str:
    messages = [{"role": "user", "content": f"Write about {topic}."}]
    for _ in range(3):
        response = await client.chat.completions.create(model="gpt-4o", messages=messages)
        draft = response.choices[0].message.content
        messages += [{"role": "assistant", "content": draft}, {"role": "user", "content": "Improve it."}]
    return draft


# 2. The same loop in a task, on a metered client. A request first reserves the most that it can cost, so `max_tokens`
# decides how close to its limit a tenant can get.
client = metered(plain, max_tokens=500)


@task
async def article(topic: str) -> str:
    return await write(client, topic)


# 3. A budget for each tenant, which all of that tenant's runs draw on, in every process.
async def set_plans(q: Queuety) -> None:
    await q.budgets.set("tenant:*", usd(0.02), per="month", on_empty="wait")
    await q.budgets.set("tenant:globex", usd(50), per="month", on_empty="wait")


async def order(tenant: str, topic: str) -> Run[str]:
    return await article.options(budgets=[f"tenant:{tenant}"]).dispatch(topic)


async def on_payment(q: Queuety, tenant: str, dollars: float, payment_id: str) -> None:
    await q.budgets.add(f"tenant:{tenant}", usd(dollars), idempotency_key=payment_id)


# 4. The invoice, from a ledger that outlives the runs.
async def invoice(q: Queuety, tenant: str, month: date) -> str:
    until = date(month.year + month.month // 12, month.month % 12 + 1, 1)
    rows = await q.usage(budget=f"tenant:{tenant}", since=month, until=until, by=["model"])
    lines = [f"  {row.model}: {row.requests} requests, ${row.cost_units / usd(1):.4f}" for row in rows]
    return "\n".join([f"Invoice for {tenant}, {month:%B %Y}", *lines])


async def main(database: str) -> None:
    async with Queuety(database) as q:
        await set_plans(q)
        for tenant in ("acme", "globex"):
            print(tenant, "got", await (await order(tenant, "tides")).result())

        # Acme's limit runs out in the middle of its second article. The run waits, and keeps what it has paid for.
        run = await order("acme", "bees")
        waiting = await q.wait_for_status(run, "waiting_for_budget")
        budget = await q.budgets.get("tenant:acme")
        print(f"Waiting for {waiting.waiting_for[0]}, which has ${budget.remaining / usd(1):.4f} left")

    async with Queuety(database) as q:  # After a restart.
        for _ in range(2):  # The payment's webhook comes twice, and counts once.
            await on_payment(q, "acme", 5, "payment-17")
        print("acme got", await q.get_run(run).result())

        await q.purge(older_than=0)
        for tenant in ("acme", "globex"):
            print(await invoice(q, tenant, datetime.now(UTC).date().replace(day=1)))
        print("The provider answered", len(answered), "requests")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(f"{folder}/tenants.db"))
