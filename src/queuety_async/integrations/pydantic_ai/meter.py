"""The bill that one model runs up while it serves one request."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from dataclasses import replace
from typing import Any, cast

from pydantic_ai import ModelMessage, ModelResponse, ModelSettings, RequestUsage, RunContext
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from queuety_async import NonRetryable, QueuetyError
from queuety_async.integrations.pydantic_ai import providers
from queuety_async.integrations.pydantic_ai.pricing import Pricing, likely_output, total_tokens, was_free


@functools.cache
def _with_slot(kind: type, name: str) -> type:
    return type(kind.__name__, (kind,), {"__slots__": (name,)})


def _view(model: Model, name: str, value: object) -> Model:
    """The model with one attribute replaced. Unlike a copy, it shares whatever else the model keeps or counts."""
    view: Model = object.__new__(_with_slot(cast("type", type(model)), name))
    view.__dict__ = model.__dict__
    setattr(view, name, value)
    return view


def with_each_provider(model: Model, wrap: Callable[[Model], Model]) -> Model:
    """Wrap the models that call a provider, since a fallback chain or a wrapper that retries may be billed by many."""
    if isinstance(model, WrapperModel):
        return _view(model, "wrapped", with_each_provider(model.wrapped, wrap))
    if isinstance(model, FallbackModel):
        return _view(model, "models", [with_each_provider(each, wrap) for each in model.models])
    return wrap(model)


class Meter(WrapperModel):
    """Knows the `most` that the request can cost, holds the model to that, and keeps what is `owed`."""

    def __init__(self, wrapped: Model, pricing: Pricing, request: ModelRequestContext, *, capped: bool) -> None:
        super().__init__(wrapped)
        self._pricing, self._request = pricing, request
        self._merged = settings = {**(wrapped.settings or {}), **(request.model_settings or {})}
        parameters = request.model_request_parameters
        stated = providers.stated_limit(settings)
        limit = stated or pricing.max_tokens + providers.thinking_budget(wrapped, settings, parameters)
        self._imposed = {"max_tokens": limit} if capped and not stated else {}
        if capped:
            pricing.require_measurable(request.messages, unseen=providers.has_unseen_input(settings, parameters))
        self.most = RequestUsage(
            input_tokens=pricing.most_input(request.messages, parameters),
            output_tokens=limit * providers.choices(settings),
        )
        self._bills: list[RequestUsage] = []

    def owed(self) -> tuple[int, NonRetryable | None]:
        """What cannot be priced is taken to have cost the most it could."""
        try:
            return sum(map(self._pricing.units, self._bills)), None
        except NonRetryable as error:
            return len(self._bills) * self._pricing.units(self.most), error

    @contextlib.contextmanager
    def _sending(self, settings: ModelSettings | None) -> Iterator[ModelSettings]:
        """The request is billed in full until something shows that it cost less."""
        self._bills.append(self.most)
        try:
            with providers.one_try(self.wrapped, {**(settings or {}), **self._imposed}) as sent:
                yield cast("ModelSettings", sent)
        except Exception as error:
            if was_free(error):
                self._bills.pop()
            raise

    def _answered(self, response: ModelResponse) -> ModelResponse:
        if total_tokens(response.usage) and self.continuation_delay(response) is None:
            self._bills[-1:] = [response.usage]
        return response

    async def _send(
        self, settings: ModelSettings | None, send: Callable[[ModelSettings], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        with self._sending(settings) as sent:
            return self._answered(await send(sent))

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        if isinstance(last := messages[-1], ModelResponse) and self.continuation_delay(last) is not None:
            # A look at a background job is free, so the client may retry it. The last one tells what the job cost.
            return self._answered(await self.wrapped.request(messages, model_settings, model_request_parameters))
        return await self._send(
            model_settings, lambda sent: self.wrapped.request(messages, sent, model_request_parameters)
        )

    async def compact_messages(
        self, request_context: ModelRequestContext, *, instructions: str | None = None
    ) -> ModelResponse:
        return await self._send(
            request_context.model_settings,
            lambda sent: self.wrapped.compact_messages(
                replace(request_context, model=self.wrapped, model_settings=sent), instructions=instructions
            ),
        )

    @contextlib.asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        async with contextlib.AsyncExitStack() as stack:
            with self._sending(model_settings) as sent:
                stream = await stack.enter_async_context(
                    self.wrapped.request_stream(messages, sent, model_request_parameters, run_context)
                )
            try:
                yield stream
            except (asyncio.CancelledError, QueuetyError):
                self._bills[-1] = self._until_closed(stream.get())
                raise
            if (response := stream.get()).state != "incomplete":
                self._answered(response)

    def _until_closed(self, received: ModelResponse) -> RequestUsage:
        """A provider stops generating when we close its stream, but reports usage only at the end."""
        usage, request = copy.copy(received.usage), self._request
        if not usage.input_tokens:
            usage.input_tokens = self._pricing.likely_input(request.messages, request.model_request_parameters)
        if providers.may_hide_output(self.wrapped, self._merged, received):
            usage.output_tokens = self.most.output_tokens
        else:
            usage.output_tokens = min(max(usage.output_tokens, likely_output(received)), self.most.output_tokens)
        return usage
