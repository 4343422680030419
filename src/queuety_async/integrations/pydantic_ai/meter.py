"""The bill that one model runs up while it serves one request."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from dataclasses import replace
from typing import Any, cast

from pydantic_ai import ModelMessage, ModelResponse, ModelSettings, RunContext
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from queuety_async import QueuetyError
from queuety_async.integrations.llm.bills import Bill
from queuety_async.integrations.pydantic_ai import providers
from queuety_async.integrations.pydantic_ai.pricing import (
    Pricing,
    likely_output,
    prompt_of,
    settings_of,
    total_tokens,
    was_free,
)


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
    """Holds the model to the most that its `bill` allows for, and enters each try there."""

    def __init__(
        self, wrapped: Model, pricing: Pricing, request: ModelRequestContext, cap: int | None, *, summary: bool
    ) -> None:
        super().__init__(wrapped)
        self._bounds = bounds = pricing.bounds
        self._merged = settings = settings_of(wrapped, request)
        self._prompt = prompt = prompt_of(wrapped, request)
        stated = providers.stated_limit(settings)
        thinking = providers.thinking_budget(wrapped, settings, request.model_request_parameters)
        limit = stated or bounds.max_tokens + thinking
        self._imposed = {"max_tokens": limit} if cap is not None and not stated else {}
        if cap is not None:
            bounds.require_measurable(prompt, "DurableAgent(agent, max_input_tokens=...)")
        most_input, most_output = bounds.most_input(prompt), limit * providers.choices(settings)
        if summary:  # OpenAI takes no limit for one.
            most_output = max(most_output, most_input)
        unusual = prompt.unseen or any(b'"ttl":"1h"' in turn for turn in prompt.turns)
        tariff = pricing.tariff(wrapped, settings, cap, unusual=unusual)
        self.bill = Bill(wrapped.model_name, tariff, most_input, most_output)

    @contextlib.contextmanager
    def _sending(self, settings: ModelSettings | None) -> Iterator[ModelSettings]:
        self.bill.sent()
        try:
            with providers.one_try(self.wrapped, {**(settings or {}), **self._imposed}) as sent:
                yield cast("ModelSettings", sent)
        except Exception as error:
            if was_free(error):
                self.bill.was_free()
            raise

    def _answered(self, response: ModelResponse) -> ModelResponse:
        if total_tokens(response.usage) and self.continuation_delay(response) is None:
            self.bill.answered(response.usage)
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
                received, likely = stream.get(), self._bounds.likely_input(self._prompt)
                hidden = providers.may_hide_output(self.wrapped, self._merged, received)
                self.bill.closed(received.usage, likely, likely_output(received), hidden=hidden)
                raise
            if (response := stream.get()).state != "incomplete":
                self._answered(response)
