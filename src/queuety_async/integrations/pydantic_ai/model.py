"""Each model request as a paid `once`, with its text emitted as it arrives."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelResponse,
    ModelSettings,
    PartDeltaEvent,
    PartStartEvent,
    RequestUsage,
    RunContext,
    TextPart,
    TextPartDelta,
)
from pydantic_ai.exceptions import ModelConnectionError
from pydantic_ai.models import CompletedStreamedResponse, Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from queuety_async import Context, NonRetryable
from queuety_async.integrations.pydantic_ai.flight import InFlight
from queuety_async.integrations.pydantic_ai.ledger import Bill, paid_once
from queuety_async.integrations.pydantic_ai.pricing import Pricing, total_tokens, was_free


@dataclass(slots=True)
class Session:
    """One run of an agent in one attempt of a handler."""

    ctx: Context[Any]
    key: str
    pricing: Pricing
    stream: bool
    tools: InFlight = field(default_factory=InFlight)
    responses: int = 0
    """Counts only requests that were answered, so that a replay, which meets no failures, finds the same keys."""


def _new_text(event: object) -> str:
    match event:
        case PartStartEvent(part=TextPart(content=text)) | PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
            return text
    return ""


def _models_in(model: Model) -> list[Model]:
    """A fallback chain may be billed by each of its models."""
    if isinstance(model, WrapperModel):
        return _models_in(model.wrapped)
    return [leaf for each in model.models for leaf in _models_in(each)] if isinstance(model, FallbackModel) else [model]


class PaidModel(WrapperModel):
    def __init__(self, wrapped: Model, session: Session) -> None:
        super().__init__(wrapped)
        self._session = session

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        session, pricing = self._session, self._session.pricing
        key = f"{session.key}:{session.responses}"
        unpriced: NonRetryable | None = None

        async def call(bill: Bill) -> Any:
            nonlocal unpriced
            capped = await session.ctx.remaining_cost_units() is not None
            models = _models_in(self.wrapped)
            # The client's own retries could be billed unseen, and would wait for a rate limit in a slot.
            settings: ModelSettings = {"max_retries": 0, **(model_settings or {})}
            stated = [settings.get("max_tokens") or (each.settings or {}).get("max_tokens") for each in models]
            most_output = max(each or pricing.max_tokens for each in stated)
            if capped and not all(stated):
                settings["max_tokens"] = most_output
            most_input = pricing.most_input(messages, model_request_parameters, capped=capped)
            most = pricing.units(RequestUsage(input_tokens=most_input, output_tokens=most_output))
            await bill.reserve(most * len(models))
            try:
                response = await self._ask(key, messages, settings, model_request_parameters)
            except Exception as error:
                bill.units = 0 if was_free(error) else most * len(models)
                raise
            try:
                bill.units = pricing.billed(response, most)
            except NonRetryable as error:
                bill.units, unpriced = most * len(models), error  # Raised once the response is committed.
            return ModelMessagesTypeAdapter.dump_python([response], mode="json")

        (response,) = ModelMessagesTypeAdapter.validate_python(await paid_once(session.ctx, key, call))
        assert isinstance(response, ModelResponse)
        session.responses += 1
        if unpriced:
            raise unpriced
        return response

    async def _ask(
        self, key: str, messages: list[ModelMessage], settings: ModelSettings, parameters: ModelRequestParameters
    ) -> ModelResponse:
        if not self._session.stream:
            return await self.wrapped.request(messages, settings, parameters)
        indexes = itertools.count()
        async with self.wrapped.request_stream(messages, settings, parameters) as events:
            async for event in events:
                if text := _new_text(event):
                    await self._session.ctx.emit({"request": key, "index": next(indexes), "text": text})
        response = events.get()
        # Pydantic AI takes a stream that just stops for a whole answer, and here that would be kept for good.
        if not total_tokens(response.usage) and "finish_reason" not in (response.provider_details or {}):
            message = "The stream ended with no finish reason and no usage, so the answer is incomplete."
            raise ModelConnectionError(self.model_name, message, phase="read")
        return response

    @contextlib.asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        """An agent's own event handlers see each response once it is committed."""
        response = await self.request(messages, model_settings, model_request_parameters)
        _, prepared = self.prepare_request(model_settings, model_request_parameters)
        yield CompletedStreamedResponse(response, model_request_parameters=prepared, replay_events=True)
