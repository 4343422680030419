"""What a model request can cost at most, and what it did cost."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from decimal import Decimal

from pydantic_ai import ModelMessage, ModelMessagesTypeAdapter, ModelRequest, ModelResponse, RequestUsage, UserError
from pydantic_ai.exceptions import ModelConnectionError, ModelHTTPError
from pydantic_ai.messages import is_multi_modal_content
from pydantic_ai.models import ModelRequestParameters
from pydantic_core import to_json

from queuety_async import NonRetryable
from queuety_async.definition.arguments import UNITS, check

_FRAMING_TOKENS = 512
"""For what a provider adds around the messages, such as its preamble about tools."""


def total_tokens(usage: RequestUsage) -> int:
    return usage.input_tokens + usage.output_tokens


def _has_file(value: object) -> bool:
    if is_multi_modal_content(value):
        return True
    if isinstance(value, Mapping):
        return any(map(_has_file, value.values()))
    if is_dataclass(value):
        return any(_has_file(getattr(value, field.name, None)) for field in fields(value))
    return isinstance(value, list | tuple) and any(map(_has_file, value))


@dataclass(frozen=True, slots=True)
class Pricing:
    cost: Callable[[RequestUsage], float | Decimal]
    max_tokens: int
    max_input_tokens: int | None
    tool_cost: Mapping[str, int]

    def units(self, usage: RequestUsage) -> int:
        try:
            return check(UNITS, math.ceil(self.cost(usage)), "cost")
        except Exception as error:
            raise NonRetryable(
                f"DurableAgent's cost= function failed on {usage!r} with {type(error).__name__}: {error}. "
                "Make it return a number, zero or more, for every usage."
            ) from error

    def most_input(self, messages: list[ModelMessage], parameters: ModelRequestParameters, *, capped: bool) -> int:
        """No tokenizer makes more than one token of a byte, so this needs none."""
        if self.max_input_tokens is not None:
            return self.max_input_tokens
        # Each request in a history repeats the instructions, but they are sent once.
        bare = [replace(each, instructions=None) if isinstance(each, ModelRequest) else each for each in messages]
        dumped = ModelMessagesTypeAdapter.dump_json(bare, include={"__all__": {"parts"}}, exclude_none=True)
        if capped and (parameters.native_tools or _has_file([each.parts for each in messages])):
            raise NonRetryable(
                "This request has files or provider-run tools, whose tokens cannot be counted beforehand, and the "
                "run has a spending cap. Say how many to reserve: DurableAgent(agent, max_input_tokens=...)."
            )
        tools = [*parameters.function_tools, *parameters.output_tools]
        rest = (
            [(tool.name, tool.description, tool.parameters_json_schema) for tool in tools],
            [part.content for part in parameters.instruction_parts or ()],
            parameters.output_object,
            parameters.prompted_output_template,
        )
        return len(dumped) + len(to_json(rest)) + _FRAMING_TOKENS

    def billed(self, response: ModelResponse, most: int) -> int:
        """What is not reported is taken to have cost the most it could."""
        units = self.units(response.usage) if total_tokens(response.usage) else most
        for attempt in response.failed_attempts or ():
            units += self.units(attempt.usage) if attempt.usage else 0
        return units


def was_free(error: BaseException) -> bool:
    """Whether a failed request was refused or never sent, so that the provider did no work."""
    if isinstance(error, ExceptionGroup):
        return all(map(was_free, error.exceptions))
    if isinstance(error, ModelHTTPError):
        return not error.in_stream
    if isinstance(error, ModelConnectionError):
        return error.phase in ("pool", "connect")
    return isinstance(error, UserError)
