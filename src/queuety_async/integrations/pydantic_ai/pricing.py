"""Pydantic AI's requests and prices, in the terms in which every model request is bounded and billed."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic_ai import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    RequestUsage,
    RunUsage,
    UserError,
)
from pydantic_ai.exceptions import ModelConnectionError, ModelHTTPError
from pydantic_ai.messages import is_multi_modal_content
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_core import to_json

from queuety_async import Money, NonRetryable
from queuety_async.integrations.llm.bounds import TOO_MANY, Bounds, Prompt, likely_tokens
from queuety_async.integrations.llm.prices import Prices, Tariff
from queuety_async.integrations.pydantic_ai import providers


def total_tokens(usage: RequestUsage | RunUsage) -> int:
    return usage.input_tokens + usage.output_tokens


def _has_file(value: object) -> bool:
    if is_multi_modal_content(value):
        return True
    if isinstance(value, Mapping):
        return any(map(_has_file, value.values()))
    if is_dataclass(value):
        return any(_has_file(getattr(value, field.name, None)) for field in fields(value))
    return isinstance(value, list | tuple) and any(map(_has_file, value))


def settings_of(model: Model, request: ModelRequestContext) -> dict[str, Any]:
    return {**(model.settings or {}), **(request.model_settings or {})}


def _turn(message: ModelMessage) -> bytes:
    # Each request in a history repeats the instructions, but they are sent once.
    bare = replace(message, instructions=None) if isinstance(message, ModelRequest) else message
    return ModelMessagesTypeAdapter.dump_json([bare], include={"__all__": {"parts"}}, exclude_none=True)


def prompt_of(model: Model, request: ModelRequestContext) -> Prompt:
    parameters = request.model_request_parameters
    tools = [*parameters.function_tools, *parameters.output_tools]
    setup = (
        model.model_name,
        [(tool.name, tool.description, tool.parameters_json_schema) for tool in tools],
        [part.content for part in parameters.instruction_parts or ()],
        parameters.output_object,
        parameters.prompted_output_template,
    )
    unseen = providers.has_unseen_input(settings_of(model, request), parameters)
    unseen = unseen or _has_file([each.parts for each in request.messages])
    return Prompt(to_json(setup), [*map(_turn, request.messages)], unseen)


def likely_output(response: ModelResponse) -> int:
    calls = [(call.tool_name, call.args) for call in response.tool_calls]
    return likely_tokens((response.text or "").encode(errors="replace") + (to_json(calls) if calls else b""))


class _Formula:
    """The tariff of a `cost` function."""

    def __init__(self, cost: Callable[[RequestUsage], float | Decimal]) -> None:
        self._cost = cost

    def units(self, usage: RequestUsage) -> int:
        try:
            if not 0 <= (units := math.ceil(self._cost(usage))) < TOO_MANY:
                raise ValueError(f"it returned {units}")
        except Exception as error:
            raise NonRetryable(
                f"DurableAgent's cost= function failed on {usage!r} with {type(error).__name__}: {error}. "
                "Make it return a number, zero or more, for every usage."
            ) from error
        return units

    def most(self, input_tokens: int, output_tokens: int) -> int:
        return self.units(RequestUsage(input_tokens=input_tokens, output_tokens=output_tokens))


class Pricing(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, title="DurableAgent", arbitrary_types_allowed=True)

    cost: Literal["usd"] | Callable[[RequestUsage], float | Decimal]
    prices: Prices
    bounds: Bounds
    tool_cost: Mapping[str, Annotated[int, Field(strict=True, ge=0, lt=TOO_MANY)]]

    def tariff(self, model: Model, settings: Mapping[str, Any], cap: int | None, *, unusual: bool = False) -> Tariff:
        if self.cost is total_tokens and isinstance(cap, Money):
            raise NonRetryable(
                "This DurableAgent counts tokens, but the run has a spending cap in usd. Have it count money: "
                "DurableAgent(agent, cost='usd')."
            )
        if callable(self.cost):
            return _Formula(self.cost)
        return self.prices.tariff(
            model.model_name,
            model.base_url,
            model.system,
            providers.price_fields(settings),
            unusual=unusual or "1h" in settings.values(),
            capped=cap is not None,
        )


def was_free(error: BaseException) -> bool:
    """Whether a failed request was refused or never sent, so that the provider did no work."""
    if isinstance(error, ModelHTTPError):
        return not error.in_stream
    if isinstance(error, ModelConnectionError):
        return error.phase in ("pool", "connect")
    return isinstance(error, UserError)
