"""Background jobs: a limit per tenant, a retry, a unique job, a batch with a callback, and a chain.

Run it with `python examples/jobs.py`.
"""

import asyncio
import tempfile
from collections import Counter
from pathlib import Path

from queuety_async import Context, NonRetryable, Queuety, State, handler

sending: Counter[str] = Counter()
busiest: Counter[str] = Counter()
log: list[str] = []


@handler(queue="mail", concurrency_group="tenant:{tenant}", concurrency_limit=2, backoff=0.01)
async def send_invoice(state: State, ctx: Context) -> str:
    tenant, number = state["tenant"], state["number"]
    if number == 3 and ctx.attempt == 1:
        raise ConnectionError("The mail server hung up.")
    if (tenant, number) == ("globex", 5):
        raise NonRetryable("No such address.")
    sending[tenant] += 1
    busiest[tenant] = max(busiest[tenant], sending[tenant])
    await asyncio.sleep(0.01)
    sending[tenant] -= 1
    return f"sent {tenant}/{number}"


@handler
async def summarize(state: State) -> dict[str, str]:
    return {"summary": f"{state['completed']} of {state['total']} invoices sent"}


@handler
async def bookkeeping(state: State) -> None:
    log.append(state["task"])


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        async with Queuety(Path(folder) / "jobs.db") as q:
            invoices = [(send_invoice, {"tenant": t, "number": n}) for t in ("acme", "globex") for n in range(6)]
            batch = await q.create_batch(invoices, name="invoices", then=summarize, allow_failures=True)

            # However often it is asked for, one such job is unfinished at a time.
            reminder = await q.dispatch(bookkeeping, {"task": "remind"}, unique=True, delay=3600)
            assert await q.dispatch(bookkeeping, {"task": "remind"}, unique=True, delay=3600) == reminder

            summary = (await q.result(batch))["summary"]
            print(summary)
            assert summary == "11 of 12 invoices sent"
            assert max(busiest.values()) <= 2

            await q.result(await q.chain((bookkeeping, {"task": task}) for task in ("export", "archive")))
            assert log == ["export", "archive"]
            (mail,) = await q.queues.stats("mail")
            assert (mail.ready, mail.failed) == (0, 1)


if __name__ == "__main__":
    asyncio.run(main())
