"""A multi-turn chat with a Pydantic AI agent whose refunds need approval. Kill it at any point and start it again.

    pip install 'queuety-async[pydantic-ai]'
    python examples/tool_chat.py

Try "where is order 7", "refund order 7" and "bye". It runs offline with a stand-in model; set CHAT_MODEL to
a Pydantic AI model name to use a real one.
"""

import asyncio
import json
import os
import re
import sys
import threading
from collections.abc import AsyncIterator
from typing import Any

from pydantic_ai import Agent, ModelMessage, ModelMessagesTypeAdapter, ToolReturnPart, UserPromptPart
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, DeltaToolCalls, FunctionModel

from queuety_async import END, Context, Queuety, State, handler
from queuety_async.integrations.pydantic_ai import DurableAgent


async def stand_in(messages: list[ModelMessage], info: AgentInfo) -> AsyncIterator[str | DeltaToolCalls]:
    last = messages[-1].parts[-1]
    if isinstance(last, UserPromptPart) and (order := re.search(r"\d{1,9}", str(last.content))):
        tool = "refund" if "refund" in str(last.content).lower() else "find_order"
        yield {0: DeltaToolCall(tool, json.dumps({"order": int(order[0])}))}
        return
    for word in (str(last.content) if isinstance(last, ToolReturnPart) else "Which order is it about?").split():
        yield f"{word} "


agent = Agent(os.environ.get("CHAT_MODEL") or FunctionModel(stream_function=stand_in), instructions="Help with orders.")
assistant = DurableAgent(agent, max_tokens=500)


@agent.tool_plain
def find_order(order: int) -> str:
    """Say where an order is."""
    return f"Order {order} was delivered."


@agent.tool_plain(requires_approval=True)
def refund(order: int) -> str:
    """Give the customer their money back."""
    return f"Order {order} is refunded."


@handler
async def reply(state: State, ctx: Context) -> dict[str, Any]:
    if state["message"].strip().lower() == "bye":
        return {"_next_step": END}
    history = ModelMessagesTypeAdapter.validate_python(state.get("_history", []))
    result = await assistant.run(ctx, state["message"], message_history=history)
    return {"_history": ModelMessagesTypeAdapter.dump_python(result.all_messages(), mode="json")}


chat = (
    Queuety.workflow("chat").max_cost_units(50_000).wait_for_input("message", name="listen").then(reply, next="listen")
)


async def read_line(prompt: str) -> str:
    """A daemon thread, so that Ctrl-C does not wait for a line."""
    print(prompt, flush=True)
    loop = asyncio.get_running_loop()
    line: asyncio.Future[str] = loop.create_future()
    threading.Thread(
        target=lambda: loop.call_soon_threadsafe(line.set_result, sys.stdin.readline()), daemon=True
    ).start()
    if not await line:
        raise EOFError
    return line.result().strip()


async def answer_gate(q: Queuety, run: int, token: str, request: Any) -> None:
    if request is None:
        await q.submit_workflow_input(run, await read_line("\nYou:"), token=token)
    elif await read_line(f"Allow {request['tool']} {json.dumps(request['args'])}? (y/n)") == "y":
        await q.approve_workflow(run, token=token)
    else:
        await q.reject_workflow(run, "The operator refused.", token=token)


async def main() -> None:
    async with Queuety(os.environ.get("QUEUETY_DATABASE", "chat.db")) as q:
        latest = await q.list_workflows(name="chat", limit=1)
        run = latest[0].workflow_id if latest and latest[0].ended_at is None else await q.dispatch(chat)
        # After a restart the stream replays the conversation so far, and then goes on live.
        async for chunk in q.stream(run, events=True):
            if chunk.kind == "chunk":
                print("".join(c for c in chunk.data["text"] if c.isprintable() or c == "\n"), end="", flush=True)
            elif chunk.kind == "gate":
                status = await q.workflow_status(run)
                if status and status.wait_token == chunk.data["token"]:
                    await answer_gate(q, run, **chunk.data)
            elif chunk.kind == "ended":
                print(chunk.data["error"] or "Goodbye.")


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except (EOFError, KeyboardInterrupt):
        print("\nThe chat is saved. Start again to go on.")
