"""A chat that runs without end, as a workflow function. A new message interrupts the answer that is being written.

    python examples/endless_chat.py

Type a line, and another while the stand-in model is still answering. Kill it at any point and start it again: it shows
the conversation so far, and answers what was left unanswered.
"""

import asyncio
import contextlib
import os
import sys
import threading
from collections.abc import AsyncIterator
from typing import Literal, NoReturn

from pydantic import BaseModel

from queuety_async import Context, Queuety, Run, durable, task, workflow

REMEMBERED = 40


class Message(BaseModel):
    role: Literal["user", "assistant"]
    text: str


async def model(history: list[Message]) -> AsyncIterator[str]:
    """Stands in for a model that streams."""
    asked = sum(message.role == "user" for message in history)
    for word in f"Message {asked} was: {history[-1].text}".split():
        await asyncio.sleep(0.15)
        yield f" {word}"


@task
async def answer(history: list[Message]) -> Message:
    ctx, words = Context.current(), []
    await ctx.emit("\nassistant:")
    async for word in model(history):
        await ctx.emit(word)
        words.append(word)
    return Message(role="assistant", text="".join(words).strip())


async def hear() -> Message:
    """No decorator: a helper is part of the body that calls it."""
    text = await durable.receive("message", str)
    durable.emit(f"\nyou: {text}")
    return Message(role="user", text=text)


@workflow
async def chat(history: list[Message]) -> NoReturn:
    history.append(await hear())
    while True:
        answering, hearing = asyncio.create_task(answer(history)), asyncio.create_task(hear())
        await asyncio.wait([answering, hearing], return_when=asyncio.FIRST_COMPLETED)
        if not hearing.done():
            break
        answering.cancel()
        await asyncio.wait([answering])  # Until the model has stopped, so that two answers never mix.
        history.append(hearing.result())
    hearing.cancel()  # It has consumed nothing, so the next message is kept.
    durable.emit("\n")
    # Starting over keeps the record, and so each replay, short. The run, its stream and its signals stay.
    durable.restart([*history, answering.result()][-REMEMBERED:])


async def show(run: Run[NoReturn]) -> None:
    async for chunk in run.stream():
        print("".join(c for c in chunk.data if c.isprintable() or c == "\n"), end="", flush=True)


async def typed_lines() -> AsyncIterator[str]:
    """From a daemon thread, so that Ctrl-C does not wait for a line."""
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[str]()

    def read() -> None:
        for line in sys.stdin:
            loop.call_soon_threadsafe(lines.put_nowait, line)
        loop.call_soon_threadsafe(lines.put_nowait, "")

    threading.Thread(target=read, daemon=True).start()
    while line := await lines.get():
        yield line.strip()


async def main() -> None:
    async with Queuety(os.environ.get("QUEUETY_DATABASE", "queuety.db")):
        run = await chat.options(idempotency_key="chat").dispatch([])
        print("Type a message. Ctrl-D leaves, and the chat is kept.", flush=True)
        showing = asyncio.create_task(show(run))
        async for line in typed_lines():
            await run.signal("message", line)
        showing.cancel()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main())
