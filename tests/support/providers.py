"""A loopback server that speaks OpenAI's and Anthropic's formats and keeps its own bill.

Its model calls the first tool that it is offered, once, and otherwise answers with the request's number.
"""

import asyncio
import contextlib
import json
import math
from dataclasses import dataclass
from fractions import Fraction

from aiohttp import web
from aiohttp.test_utils import TestServer

# Dollars for a million input, cached and output tokens.
PRICES = {
    "gpt-4o": ("2.5", "1.25", "10"),
    "gpt-5": ("1.25", "0.125", "10"),
    "claude-haiku-4-5": ("1", "0.1", "5"),
    "text-embedding-3-small": ("0.02", "0", "0"),
    "own": ("1", "1", "4"),
}


@dataclass
class Entry:
    body: dict
    key: str
    text: str
    tool: str | None
    input: int
    cached: int
    output: int
    reasoning: int
    completed: bool = False

    @property
    def cost(self):
        fresh, cached, output = map(Fraction, PRICES[self.body["model"]])
        tokens = (self.input - self.cached) * fresh + self.cached * cached + self.output * output
        return math.ceil(tokens) + 10_000 * self.searches

    @property
    def searches(self):
        """It searches the web as often as it may, at $10 for a thousand."""
        tools = self.body.get("tools") or ()
        return sum(tool.get("max_uses", self.body.get("max_tool_calls", 1)) for tool in tools if is_search(tool))


def is_search(tool):
    return tool.get("type", "").startswith("web_search")


def chat(entry):
    usage = {
        "prompt_tokens": entry.input,
        "completion_tokens": entry.output,
        "total_tokens": entry.input + entry.output,
        "prompt_tokens_details": {"cached_tokens": entry.cached},
        "completion_tokens_details": {"reasoning_tokens": entry.reasoning},
    }
    call = {"id": "call_1", "type": "function", "function": {"name": entry.tool, "arguments": "{}"}}
    message = {"role": "assistant", **({"tool_calls": [call]} if entry.tool else {"content": entry.text})}
    reason = "tool_calls" if entry.tool else "stop"
    head = {"id": "chat", "created": 1, "model": entry.body["model"]}
    chunk = {**head, "object": "chat.completion.chunk"}
    deltas = [{"tool_calls": [{"index": 0, **call}]}] if entry.tool else [{"content": each} for each in pieces(entry)]
    events = [{**chunk, "choices": [{"index": 0, "delta": {"role": "assistant", **delta}}]} for delta in deltas]
    events.append({**chunk, "choices": [{"index": 0, "delta": {}, "finish_reason": reason}]})
    if entry.body.get("stream_options", {}).get("include_usage"):
        events.append({**chunk, "choices": [], "usage": usage})
    choice = {"index": 0, "message": message, "finish_reason": reason}
    return {**head, "object": "chat.completion", "choices": [choice], "usage": usage}, [*events, "[DONE]"]


def responses(entry):
    usage = {
        "input_tokens": entry.input,
        "output_tokens": entry.output,
        "total_tokens": entry.input + entry.output,
        "input_tokens_details": {"cached_tokens": entry.cached, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": entry.reasoning},
    }
    content = [{"type": "output_text", "text": entry.text, "annotations": []}]
    item = {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": content}
    if entry.tool:
        item = {"type": "function_call", "id": "f", "call_id": "call_1", "name": entry.tool, "arguments": "{}"}
    head = {"id": f"resp_{entry.input}", "object": "response", "created_at": 1, "model": entry.body["model"]}
    head |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    search = {"type": "web_search_call", "id": "s", "status": "completed", "action": {"type": "search", "query": "q"}}
    whole = {**head, "status": "completed", "output": [*[search] * entry.searches, item], "usage": usage}
    delta = {"type": "response.output_text.delta", "item_id": "m", "output_index": 0, "content_index": 0}
    events = [
        {"type": "response.created", "response": {**head, "status": "in_progress", "output": []}},
        *({**delta, "delta": each, "logprobs": []} for each in ([] if entry.tool else pieces(entry))),
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": whole},
    ]
    return whole, [{**event, "sequence_number": number} for number, event in enumerate(events)]


def messages(entry):
    usage = {"input_tokens": entry.input - entry.cached, "cache_read_input_tokens": entry.cached}
    usage["server_tool_use"] = {"web_search_requests": entry.searches, "web_fetch_requests": 0}
    head = {"id": "msg", "type": "message", "role": "assistant", "model": entry.body["model"]}
    delta = {"type": "content_block_delta", "index": 0}
    events = [
        {"type": "message_start", "message": {**head, "content": [], "usage": {**usage, "output_tokens": 1}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({**delta, "delta": {"type": "text_delta", "text": each}} for each in pieces(entry)),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": entry.output}},
        {"type": "message_stop"},
    ]
    whole = {**head, "content": [{"type": "text", "text": entry.text}], "stop_reason": "end_turn"}
    return {**whole, "usage": {**usage, "output_tokens": entry.output}}, events


def embeddings(entry):
    entry.output = 0
    data = [{"object": "embedding", "index": 0, "embedding": [0.5]}]
    usage = {"prompt_tokens": entry.input, "total_tokens": entry.input}
    return {"object": "list", "model": entry.body["model"], "data": data, "usage": usage}, []


def pieces(entry):
    return [entry.text[:3], entry.text[3:]]


FORMATS = {"chat/completions": chat, "responses": responses, "messages": messages, "embeddings": embeddings}


class Providers:
    """Each of `faults` is for one request: a status, "hang", "slow", or a stream's "cut", "stop", "stall", "error"."""

    def __init__(self):
        self.faults, self.entries, self.paths = [], [], []
        self.cached = self.reasoning = 0
        self.stalled = asyncio.Event()
        self.url = None

    @property
    def bill(self):
        return sum(entry.cost for entry in self.entries)

    def client(self, kind, **options):
        url = self.url if "Anthropic" in kind.__name__ else f"{self.url}/v1"
        return kind(**{"base_url": url, "api_key": "sk-secret", **options})

    def _entry(self, request, body):
        sent = json.dumps([body.get(name) for name in ("messages", "input", "tools", "instructions")])
        offered = [tool for tool in body.get("tools") or () if not is_search(tool)]
        tools = [] if "call_1" in sent else [tool.get("function", tool)["name"] for tool in offered]
        text, key = f"Answer {len(self.entries) + 1}", request.headers.get("authorization", "").removeprefix("Bearer ")
        tokens = len(sent) // 4 + self.cached
        return Entry(body, key, text, next(iter(tools), None), tokens, self.cached, 3 + self.reasoning, self.reasoning)

    async def answer(self, request):
        self.paths.append(path := request.match_info["path"])
        if path not in FORMATS:
            return web.json_response({"object": "list", "data": [], "created": 1})
        body, fault = await request.json(), self.faults.pop(0) if self.faults else None
        if isinstance(fault, int):
            return web.json_response({"error": {"message": "No."}}, status=fault, headers={"retry-after-ms": "1"})
        self.entries.append(entry := self._entry(request, body))
        whole, events = FORMATS[path](entry)
        if fault == "hang":
            await self._stall()
        if fault == "slow":
            await asyncio.sleep(0.1)
        if not body.get("stream"):
            entry.completed = True
            return web.json_response(whole)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for event in events[: 3 if path == "messages" else 2] if fault else events:
            name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
            await response.write(f"{name}data: {event if event == '[DONE]' else json.dumps(event)}\n\n".encode())
        entry.completed = not fault
        if fault == "cut":
            request.transport.close()
        elif fault == "error":
            await response.write(b'event: error\ndata: {"type": "error", "error": {"message": "Overloaded"}}\n\n')
        elif fault == "stall":
            await self._stall()
        return response

    async def _stall(self):
        self.stalled.set()
        await asyncio.Future()


@contextlib.asynccontextmanager
async def serving():
    providers, app = Providers(), web.Application()
    app.router.add_route("*", "/v1/{path:.*}", providers.answer)
    async with TestServer(app, host="127.0.0.1") as server:
        providers.url = f"http://127.0.0.1:{server.port}"
        yield providers
