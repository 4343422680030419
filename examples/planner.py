"""A planner whose sub-agents work in parallel under one cap, as workflow functions.

    python examples/planner.py "tidal power" --cap 1000
    python examples/planner.py "wind power" --cap 200

It runs offline with a stand-in model. Kill it at any point and start it again with the same question: no finished call
is paid for twice, and the cap counts the calls that the kill cut short.
"""

import argparse
import asyncio
import contextlib
import os

from pydantic import BaseModel

from queuety_async import BudgetExceeded, Context, Queuety, task, workflow

MOST_TOKENS = 40
ROUNDS = 3


class Finding(BaseModel):
    topic: str
    notes: list[str] = []
    complete: bool = False


async def model(prompt: str, max_tokens: int) -> tuple[str, int]:
    """Stands in for a provider. Returns the text, and the tokens that it bills."""
    tokens = min(max_tokens, 25)
    print(f"model ({tokens} tokens): {prompt}", flush=True)
    await asyncio.sleep(0.1)
    action, _, subject = prompt.partition(" ")
    if action == "Plan":
        return "\n".join(f"the {side} of {subject}" for side in ("cost", "history", "risks", "future")), tokens
    return f"Notes on {subject}", tokens


@task
async def ask(prompt: str) -> str:
    ctx = Context.current()
    async with ctx.reserve(MOST_TOKENS):  # Entered only if the planner and all its agents can afford the worst case.
        text, tokens = await model(prompt, MOST_TOKENS)
        await ctx.charge(tokens)
    return text


@workflow
async def investigate(topic: str) -> Finding:
    finding = Finding(topic=topic)
    with contextlib.suppress(BudgetExceeded):  # Out of money, an agent hands in what it has.
        for part in range(1, ROUNDS + 1):
            finding.notes.append(await ask(f"Research {topic}, part {part}"))
        finding.complete = True
    return finding


@workflow
async def research(question: str) -> list[Finding]:
    topics = (await ask(f"Plan {question}")).splitlines()
    return await asyncio.gather(*(investigate(topic) for topic in topics))  # Each is a child run.


async def main(question: str, cap: int) -> None:
    async with Queuety(os.environ.get("QUEUETY_DATABASE", "queuety.db")):
        capped = research.options(idempotency_key=f"research:{cap}:{question}", limits={"max_tree_cost_units": cap})
        run = await capped.dispatch(question)
        for finding in await run.result():
            print(f"{finding.topic}: {len(finding.notes)} notes{'' if finding.complete else ', cut short by the cap'}")
        print(f"Spent {(await run.status()).budget['tree_cost_units']} of {cap} tokens.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Research a question under one cap.")
    parser.add_argument("question", nargs="?", default="tidal power")
    parser.add_argument("--cap", type=int, default=1000, help="tokens, for the planner and its agents together")
    arguments = parser.parse_args()
    if arguments.cap < MOST_TOKENS:
        parser.error(f"--cap must be at least {MOST_TOKENS}, the most that the plan can cost")
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main(arguments.question, arguments.cap))
