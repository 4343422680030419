"""Each model request as a paid `once`, with its text emitted as it arrives."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import itertools
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, NoReturn

from pydantic_ai import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelResponse,
    ModelSettings,
    PartDeltaEvent,
    PartStartEvent,
    RunContext,
    TextPart,
    TextPartDelta,
)
from pydantic_ai.exceptions import ModelConnectionError
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestContext,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from queuety_async import NonRetryable
from queuety_async.integrations.llm.bills import cap_of
from queuety_async.integrations.pydantic_ai.meter import Meter, with_each_provider
from queuety_async.integrations.pydantic_ai.pricing import prompt_of, total_tokens
from queuety_async.integrations.pydantic_ai.session import PaidCall, Session

_SECONDS_TO_CANCEL_A_JOB = 5


def _new_text(event: object) -> str:
    match event:
        case PartStartEvent(part=TextPart(content=text)) | PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
            return text
    return ""


def _innermost(model: Model) -> Model:
    return _innermost(model.wrapped) if isinstance(model, WrapperModel) else model


class PaidModel(WrapperModel):
    def __init__(self, wrapped: Model, session: Session) -> None:
        super().__init__(wrapped.wrapped if isinstance(wrapped, PaidModel) else wrapped)
        self._session = session
        self._traced_in = contextvars.copy_context()  # A stream is opened in another task than its span.

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        key = f"{self._session.key}:{self._session.responses}"
        request = ModelRequestContext(
            model=self.wrapped,
            messages=messages,
            model_settings=model_settings,
            model_request_parameters=model_request_parameters,
        )
        response = await self._paid(key, request, lambda model: self._ask(key, model, request))
        # The members of a fallback chain may count one text differently.
        if not isinstance(_innermost(self.wrapped), FallbackModel):
            self._session.pricing.bounds.learn(prompt_of(self.wrapped, request), total_tokens(response.usage))
        self._session.responses += 1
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

    async def compact_messages(
        self, request_context: ModelRequestContext, *, instructions: str | None = None
    ) -> ModelResponse:
        session = self._session
        response = await self._paid(
            f"{session.key}:{session.responses}:compaction:{session.compactions}",
            request_context,
            lambda model: model.compact_messages(request_context, instructions=instructions),
            summary=True,
        )
        session.compactions += 1
        return response

    async def batch_encode(self, *_: Any, **__: Any) -> NoReturn:
        raise NonRetryable(
            "A DurableAgent cannot send its requests in a provider's batch, which other runs share and which may "
            "take a day. Remove BatchModelRequests from the agent."
        )

    batch_create = batch_status = batch_encode

    async def _paid(
        self,
        key: str,
        request: ModelRequestContext,
        send: Callable[[Model], Awaitable[ModelResponse]],
        *,
        summary: bool = False,
    ) -> ModelResponse:
        session, pricing = self._session, self._session.pricing
        call = PaidCall(session.ctx, self._traced_in)

        async def pay() -> Any:
            cap = await cap_of(session.ctx)
            meters: list[Meter] = []

            def metered(model: Model) -> Model:
                meters.append(meter := Meter(model, pricing, request, cap, summary=summary))
                return meter

            model = with_each_provider(self.wrapped, metered)
            async with call.covering([meter.bill for meter in meters]):
                response = await send(model)
            return ModelMessagesTypeAdapter.dump_python([response], mode="json")

        (response,) = ModelMessagesTypeAdapter.validate_python(await call.once(key, pay))
        assert isinstance(response, ModelResponse)
        return response

    async def _ask(self, key: str, model: Model, request: ModelRequestContext) -> ModelResponse:
        """A background job is followed to its end here, so that it is one request with one reservation."""
        messages, rest = request.messages, (request.model_settings, request.model_request_parameters)
        response, events = None, None
        if isinstance(last := messages[-1], ModelResponse) and model.continuation_delay(last) is not None:
            messages, response = messages[:-1], last
        try:
            if response is None and self._session.stream:
                async with model.request_stream(messages, *rest) as events:
                    await self._relay(key, events)
                response = events.get()
                if model.continuation_delay(response) is None:
                    return self._whole(response)
            response = response or await model.request(messages, *rest)
            while (delay := model.continuation_delay(response)) is not None:
                await asyncio.sleep(delay)
                response = await model.request([*messages, response], *rest)
        except BaseException:
            if unfinished := response or (events and events.get()):
                with contextlib.suppress(Exception):  # A job that goes on is within what is charged for it.
                    await asyncio.wait_for(model.cancel_suspended_response(unfinished), _SECONDS_TO_CANCEL_A_JOB)
            raise
        if self._session.stream and response.text:
            await self._session.ctx.emit({"request": key, "index": 0, "text": response.text})
        return response

    async def _relay(self, key: str, events: StreamedResponse) -> None:
        indexes = itertools.count()
        async for event in events:
            if text := _new_text(event):
                await self._session.ctx.emit({"request": key, "index": next(indexes), "text": text})

    def _whole(self, response: ModelResponse) -> ModelResponse:
        # Pydantic AI takes a stream that just stops for a whole answer, and here that would be kept for good.
        unfinished = not total_tokens(response.usage) and "finish_reason" not in (response.provider_details or {})
        if unfinished or response.state == "incomplete":
            message = "The stream ended with no finish reason, so the answer is incomplete."
            raise ModelConnectionError(self.model_name, message, phase="read")
        return response
