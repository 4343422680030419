"""A loopback server that speaks the OpenAI chat protocol and answers from a script."""

import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from support.providers import serving


class Provider:
    """Each item of `script` answers one request: text, a list of `(tool, arguments)`, or an aiohttp handler."""

    def __init__(self):
        self.script = []
        self.requests = []
        self.usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
        self.url = None

    def model(self):
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        return OpenAIChatModel("scripted", provider=OpenAIProvider(base_url=self.url, api_key="unused"))

    def tool_results(self):
        return [message["content"] for message in self.requests[-1]["messages"] if message["role"] == "tool"]

    async def answer(self, request):
        self.requests.append(await request.json())
        reply = self.script.pop(0)
        if callable(reply):
            return await reply(request)
        if isinstance(reply, str):
            deltas, reason = [{"content": piece} for piece in reply.split("|")], "stop"
            message = {"content": reply.replace("|", "")}
        else:
            # Ids that repeat from one response to the next, as some servers make them.
            calls = [
                {"index": n, "id": f"call_{n}", "type": "function", "function": {"name": name, "arguments": arguments}}
                for n, (name, arguments) in enumerate((name, json.dumps(given)) for name, given in reply)
            ]
            message, reason = {"tool_calls": calls}, "tool_calls"
            deltas = [message]
        if not self.requests[-1].get("stream"):
            choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": reason}
            return web.json_response(self._body("chat.completion", [choice], self.usage))
        response = await self.begin(request, deltas)
        await self._send(response, [{"index": 0, "delta": {}, "finish_reason": reason}])
        if self.usage:
            await self._send(response, [], self.usage)
        await response.write(b"data: [DONE]\n\n")
        return response

    async def begin(self, request, deltas):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for delta in deltas:
            await self._send(response, [{"index": 0, "delta": {"role": "assistant", **delta}, "finish_reason": None}])
        return response

    def _body(self, kind, choices, usage):
        return {"id": "r", "object": kind, "created": 1, "model": "scripted", "choices": choices, "usage": usage}

    async def _send(self, response, choices, usage=None):
        await response.write(f"data: {json.dumps(self._body('chat.completion.chunk', choices, usage))}\n\n".encode())


@pytest.fixture
async def provider():
    provider = Provider()
    app = web.Application()
    app.router.add_post("/v1/chat/completions", provider.answer)
    async with TestServer(app, host="127.0.0.1") as server:
        provider.url = str(server.make_url("/v1"))
        yield provider


@pytest.fixture
async def providers():
    async with serving() as providers:
        yield providers
