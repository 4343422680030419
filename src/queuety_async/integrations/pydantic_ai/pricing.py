"""What a model request can cost at most, and what it did cost."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from decimal import Decimal
from typing import Annotated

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
from pydantic_ai.models import ModelRequestParameters
from pydantic_core import to_json

from queuety_async import NonRetryable

_FRAMING_TOKENS = 512
"""For what a provider adds around the messages, such as its preamble about tools."""
_PIECES = re.compile(rb"[\w\x80-\xff]+|\S")
_TOO_MANY = 2**63
_Count = Annotated[int, Field(strict=True, ge=1, lt=_TOO_MANY)]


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


def _sent(messages: list[ModelMessage], parameters: ModelRequestParameters) -> bytes:
    # Each request in a history repeats the instructions, but they are sent once.
    bare = [replace(each, instructions=None) if isinstance(each, ModelRequest) else each for each in messages]
    tools = [*parameters.function_tools, *parameters.output_tools]
    rest = (
        [(tool.name, tool.description, tool.parameters_json_schema) for tool in tools],
        [part.content for part in parameters.instruction_parts or ()],
        parameters.output_object,
        parameters.prompted_output_template,
    )
    return ModelMessagesTypeAdapter.dump_json(bare, include={"__all__": {"parts"}}, exclude_none=True) + to_json(rest)


def _likely_tokens(text: bytes) -> int:
    """Errs high: English has about four bytes to a token, and digits and Chinese about three."""
    return max(math.ceil(len(text) / 3), len(_PIECES.findall(text)))


def likely_output(response: ModelResponse) -> int:
    calls = [(call.tool_name, call.args) for call in response.tool_calls]
    return _likely_tokens((response.text or "").encode(errors="replace") + (to_json(calls) if calls else b""))


class Pricing(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, title="DurableAgent")

    cost: Callable[[RequestUsage], float | Decimal]
    max_tokens: _Count
    max_input_tokens: _Count | None
    tool_cost: Mapping[str, Annotated[int, Field(strict=True, ge=0, lt=_TOO_MANY)]]

    def units(self, usage: RequestUsage) -> int:
        try:
            if not 0 <= (units := math.ceil(self.cost(usage))) < _TOO_MANY:
                raise ValueError(f"it returned {units}")
        except Exception as error:
            raise NonRetryable(
                f"DurableAgent's cost= function failed on {usage!r} with {type(error).__name__}: {error}. "
                "Make it return a number, zero or more, for every usage."
            ) from error
        return units

    def require_measurable(self, messages: list[ModelMessage], *, unseen: bool) -> None:
        if self.max_input_tokens is None and (unseen or _has_file([each.parts for each in messages])):
            raise NonRetryable(
                "This request has files, provider-run tools or a history that the provider stores, whose tokens "
                "cannot be counted beforehand, and the run has a spending cap. Say how many to reserve: "
                "DurableAgent(agent, max_input_tokens=...)."
            )

    def most_input(self, messages: list[ModelMessage], parameters: ModelRequestParameters) -> int:
        """No tokenizer makes more than one token of a byte, so this needs none."""
        return self.max_input_tokens or len(_sent(messages, parameters)) + _FRAMING_TOKENS

    def likely_input(self, messages: list[ModelMessage], parameters: ModelRequestParameters) -> int:
        return self.max_input_tokens or _likely_tokens(_sent(messages, parameters)) + _FRAMING_TOKENS


def was_free(error: BaseException) -> bool:
    """Whether a failed request was refused or never sent, so that the provider did no work."""
    if isinstance(error, ModelHTTPError):
        return not error.in_stream
    if isinstance(error, ModelConnectionError):
        return error.phase in ("pool", "connect")
    return isinstance(error, UserError)
