"""`metered`: a copy of an SDK's client, whose HTTP client sends paid requests through an exchange."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, TypeVar, cast

import httpx2

from queuety_async import Context, NonRetryable, NotDurable, QueuetyError, durable
from queuety_async.integrations.llm import requests
from queuety_async.integrations.llm.bills import PAYING, cap_of
from queuety_async.integrations.llm.bounds import Bounds
from queuety_async.integrations.llm.exchange import Exchange, Head, Terms
from queuety_async.integrations.llm.prices import PriceList, Prices
from queuety_async.integrations.llm.relays import AsyncRelay, SyncRelay
from queuety_async.integrations.llm.responses import parsed

Client = TypeVar("Client")

_BASE_ERRORS = {"openai": "OpenAIError", "anthropic": "AnthropicError"}


def metered(
    client: Client,
    *,
    prices: PriceList | None = None,
    max_tokens: int = 4096,
    max_input_tokens: int | None = None,
    record: bool = True,
) -> Client:
    """A copy of an OpenAI or Anthropic client, sync or async, that shares its connections.

    Inside a task or handler, each request is reserved, charged in millionths of a dollar, and recorded, so that a
    later attempt does not pay for it again. Outside one, it is the plain client.

    - `prices`: dollars for a million tokens by model, as `{"my-model": {"input_mtok": 1, "output_mtok": 4}}`.
      They add to or override those of genai-prices.
    - `max_tokens`: under a spending cap, the limit on a response whose request sets none.
    - `max_input_tokens`: the input to reserve for each request, instead of measuring it.
    - `record`: whether responses are stored and replayed.
    """
    packages = (kind.__module__.partition(".")[0] for kind in type(client).__mro__)
    sdk = next((name for name in packages if name in _BASE_ERRORS), None)
    http: Any = getattr(client, "_client", None)
    if sdk is None or not isinstance(http, httpx2.Client | httpx2.AsyncClient):
        raise TypeError(
            f"metered takes an OpenAI or Anthropic client that is built on httpx2, not this {type(client).__name__}. "
            "Write metered(AsyncOpenAI()), and give the result to your framework."
        )
    bounds = Bounds(max_tokens=max_tokens, max_input_tokens=max_input_tokens)
    http = http.plain if isinstance(http, _Metered) else http
    view: _Metered = object.__new__(_metered_kind(cast("type", type(http))))
    view.__dict__ = http.__dict__
    view.plain, view.base_error = http, getattr(sys.modules[sdk], _BASE_ERRORS[sdk])
    view.terms = Terms(Prices(prices), bounds, record, (sys.modules[sdk].APIError, httpx2.TransportError))
    return cast("Client", cast("Any", client).copy(http_client=view))


@functools.cache
def _metered_kind(kind: type) -> type[_Metered]:
    sending = _Async if issubclass(kind, httpx2.AsyncClient) else _Sync
    return type(kind.__name__, (sending, kind), {"__slots__": ("plain", "terms", "base_error")})


@functools.cache
def _both(ours: type, theirs: type) -> type:
    return type(ours.__name__, (ours, theirs), {"__module__": ours.__module__})


def _context() -> Context[Any] | None:
    try:
        durable.now()
    except NotDurable:
        with contextlib.suppress(NotDurable):
            return Context.current()
        return None
    raise NotDurable("A workflow function cannot call a model, because it is replayed. Move that line into a @task.")


async def _refuse_under_a_cap(ctx: Context[Any], request: httpx2.Request) -> None:
    if await cap_of(ctx) is not None:
        raise NonRetryable(
            f"The cost of this request to {request.url.path} cannot be bounded, and the run has a spending cap. Only "
            "chat completions, responses that are not in the background, messages and embeddings can. Send it with "
            "the plain client, inside ctx.reserve, and ctx.charge what it cost."
        )


def _response(request: httpx2.Request, head: Head, body: SyncRelay | AsyncRelay, began: float) -> httpx2.Response:
    response = httpx2.Response(head.status, headers=head.headers, stream=body, request=request)
    response.elapsed = timedelta(seconds=time.monotonic() - began)
    return response


class _Metered:
    """Mixed into the class of the HTTP client, whose state it shares."""

    plain: Any
    terms: Terms
    base_error: type

    def __del__(self) -> None:
        """The SDK's class would close the connections, which the plain client still uses."""

    @contextlib.contextmanager
    def _paying(self, request: httpx2.Request) -> Iterator[Context[Any] | None]:
        """Gives the context that pays for the request, if any does."""
        try:
            ctx = _context()
            yield None if PAYING.get() or requests.is_free(request.method, request.url.path) else ctx
        except QueuetyError as error:
            # An SDK lets its own errors through, and may retry any other and report it as a lost connection.
            if not isinstance(error, self.base_error):
                error.__class__ = _both(cast("type", type(error)), self.base_error)
            raise

    def _exchange(self, ctx: Context[Any], request: httpx2.Request) -> Exchange | None:
        endpoint = requests.endpoint_at(request.url.path)
        body = parsed(request.content) if endpoint else {}
        if endpoint and isinstance(body.get("model"), str) and not body.get("background"):
            return Exchange(ctx, self.terms, endpoint, request, body)
        return None


class _Sync(_Metered):
    def send(self, request: httpx2.Request, *, stream: bool = False, **options: Any) -> Any:
        send, began = functools.partial(self.plain.send, **options), time.monotonic()
        with self._paying(request) as ctx:
            if ctx and asyncio._get_running_loop() is ctx.loop:
                raise NonRetryable(
                    "A sync client would block the event loop that meters it. Use the async client, make this a "
                    "plain `def`, or call it with asyncio.to_thread."
                )
            if ctx and (exchange := self._exchange(ctx, request)):
                relay = SyncRelay(exchange, ctx.loop)
                response = _response(request, relay.open(send), relay, began)
                if not stream:
                    response.read()
                return response
            if ctx:
                asyncio.run_coroutine_threadsafe(_refuse_under_a_cap(ctx, request), ctx.loop).result()
        return send(request, stream=stream)


class _Async(_Metered):
    async def send(self, request: httpx2.Request, *, stream: bool = False, **options: Any) -> Any:
        send, began = functools.partial(self.plain.send, **options), time.monotonic()
        with self._paying(request) as ctx:
            if ctx and (exchange := self._exchange(ctx, request)):
                relay = AsyncRelay(exchange, ctx.loop)
                response = _response(request, await relay.open(send), relay, began)
                if not stream:
                    await response.aread()
                return response
            if ctx:
                await _refuse_under_a_cap(ctx, request)
        return await send(request, stream=stream)
