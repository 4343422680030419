"""One HTTP request of a metered client: replayed, or reserved, sent, charged and recorded."""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import httpx2
import msgspec

from queuety_async import Context
from queuety_async.integrations.llm import fees, requests
from queuety_async.integrations.llm.bills import PAID, Bill, Payment, cap_of
from queuety_async.integrations.llm.bounds import Bounds
from queuety_async.integrations.llm.prices import Dollars, Prices, variant
from queuety_async.integrations.llm.responses import Reading

_NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout, httpx2.UnsupportedProtocol)
_OF_THE_WIRE = ("content-length", "content-encoding", "transfer-encoding")
_RECORDED_HEADERS = ("content-type", "request-id", "x-request-id")


@dataclass(frozen=True, slots=True)
class Terms:
    """What `metered` was given."""

    prices: Prices
    bounds: Bounds
    record: bool
    provider_errors: tuple[type[Exception], ...]


class Head(NamedTuple):
    status: int
    headers: list[tuple[str, str]]


class _Unusable(Exception):
    """The provider's answer is an error, which the SDK gets as it came and which is not recorded."""


class Exchange:
    """`run` is for the runtime's loop. `fetch` calls `begin` and `feed` from wherever the client does its I/O."""

    def __init__(
        self,
        ctx: Context[Any],
        terms: Terms,
        endpoint: requests.Endpoint,
        request: httpx2.Request,
        body: dict[str, Any],
    ) -> None:
        self.ctx, self._terms, self._endpoint, self._request, self._body = ctx, terms, endpoint, request, body
        self._prompt = requests.prompt_of(endpoint, body)
        self._payment = Payment(ctx)
        self._head: Head | None = None
        self.is_stream = bool(body.get("stream"))
        asked = (body.get("stream_options") or {}).get("include_usage")
        self._add_usage = self.is_stream and endpoint is requests.CHAT and not asked
        self.reading = Reading(endpoint, hide_usage=self._add_usage)
        self.relay: Callable[[Head | bytes], None] = lambda _: None
        """Gets a stream's head and events as they come."""
        self.abandoned = False

    async def run(self, fetch: Callable[[httpx2.Request], Awaitable[None]]) -> tuple[Head, bytes]:
        """Returns the response's head, and what has not been relayed of its body."""
        terms, url = self._terms, self._request.url

        async def pay() -> dict[str, Any]:
            return await self._pay(fetch)

        try:
            if terms.record:
                asked = f"{url.host}{url.path} {hashlib.sha256(self._request.content).hexdigest()}"
                record = await self.ctx.ask(asked, pay, excused=terms.provider_errors)
            else:
                record = await pay()
        except _Unusable:
            pass
        else:
            terms.bounds.learn(self._prompt, sum(record["tokens"]), record["id"])
            if (paid := PAID.get()) is not None:
                paid.append(tuple(record["tokens"]))
        await self._payment.settled()
        if self._head:
            return self._head, b"".join(self.reading.held)
        return Head(200, [*map(tuple, record["headers"])]), record["body"].encode()

    def begin(self, response: httpx2.Response) -> None:
        headers = [each for each in response.headers.multi_items() if each[0] not in _OF_THE_WIRE]
        self._head = Head(response.status_code, headers)
        if self.is_stream and response.is_success and "json" not in response.headers.get("content-type", ""):
            self.reading.streamed = True
            self.relay(self._head)

    def feed(self, chunk: bytes) -> None:
        if events := self.reading.feed(chunk):
            self.relay(events)

    def _tariff(self, capped: bool, reported: dict[str, str]) -> Dollars:
        body, url = self._body, self._request.url
        unusual = self._prompt.unseen or "audio" in body or b'"1h"' in self._request.content
        address = f"{url.scheme}://{url.host}{url.path}"
        return self._terms.prices.tariff(
            body["model"], address, self._endpoint.provider, body | reported, unusual=unusual, capped=capped
        )

    def _bounded(self, capped: bool) -> tuple[Bill, httpx2.Request]:
        """The bill, and the request as it must be sent to stay within it and to report its usage."""
        body, bounds, request, field = self._body, self._terms.bounds, self._request, self._endpoint.limit
        tariff = self._tariff(capped, {})
        if capped:
            bounds.require_measurable(self._prompt, "metered(client, max_input_tokens=...)")
            tariff.allow_for(body["model"], fees.most_uses(body))
        stated = requests.stated_limit(body)
        most_output = (stated or bounds.max_tokens) * requests.choices(body) if field else 0
        bill = Bill(body["model"], tariff, bounds.most_input(self._prompt), most_output)
        added: dict[str, Any] = {field: bounds.max_tokens} if field and capped and not stated else {}
        if self._add_usage:
            added["stream_options"] = (body.get("stream_options") or {}) | {"include_usage": True}
        if added:
            headers, content = request.headers.copy(), msgspec.json.encode(body | added)
            headers["content-length"] = str(len(content))
            request = httpx2.Request(
                "POST", request.url, headers=headers, content=content, extensions=request.extensions
            )
        return bill, request

    async def _pay(self, fetch: Callable[[httpx2.Request], Awaitable[None]]) -> dict[str, Any]:
        capped, reading = await cap_of(self.ctx) is not None, self.reading
        bill, request = self._bounded(capped)
        async with self._payment.covering([bill]):
            bill.sent()
            try:
                await fetch(request)
            except BaseException as error:
                self.abandoned = True
                if isinstance(error, _NEVER_SENT) or (self._head and self._head.status >= 300):
                    bill.was_free()
                    raise
                if isinstance(error, asyncio.CancelledError) and reading.streamed:
                    likely, hidden = self._terms.bounds.likely_input(self._prompt), requests.may_hide_output(self._body)
                    bill.closed(reading.usage(), likely, reading.likely_output(), hidden=hidden)
                if not (reading.whole and isinstance(error, httpx2.TransportError)):
                    raise
            assert self._head
            if self._head.status >= 300:
                bill.was_free()
                raise _Unusable
            reading.end()
            usage = reading.usage()
            if reading.whole and (usage.input_tokens or usage.output_tokens):
                if reported := variant(reading.summary) | variant(reading.summary["usage"]):
                    bill.tariff = self._tariff(capped, reported)
                bill.answered(usage)
        if reading.streamed and not (reading.whole or reading.failed):
            raise httpx2.RemoteProtocolError("The stream ended before the response did.", request=self._request)
        if reading.failed or not reading.whole:
            raise _Unusable
        return {
            "headers": [each for each in self._head.headers if each[0] in _RECORDED_HEADERS],
            "body": b"".join(reading.passed + reading.held).decode(errors="replace"),
            "tokens": [usage.input_tokens, usage.output_tokens],
            "id": reading.summary.get("id") if self._endpoint is requests.RESPONSES else None,
        }
