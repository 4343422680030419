"""What providers differ in that bears on a bill: output limits, thinking, stored input and retries."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from pydantic_ai import ModelResponse, NativeToolCallPart, ThinkingPart
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.profiles.anthropic import ANTHROPIC_THINKING_BUDGET_MAP

from queuety_async.integrations.llm import requests

_THINKING_BUDGETS = ("budget_tokens", "thinking_budget")
_UNSEEN_INPUT = ("openai_conversation_id", "openai_native_tools", "google_cached_content")
_ONE_TRY: ContextVar[bool] = ContextVar("queuety_one_try", default=False)


def _body(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    body = settings.get("extra_body")
    return body if isinstance(body, Mapping) else {}


def stated_limit(settings: Mapping[str, Any]) -> int | None:
    """The limit on a response that the user gave, as a setting or straight in the request's body."""
    return requests.stated_limit(settings, _body(settings))


def choices(settings: Mapping[str, Any]) -> int:
    return requests.choices(_body(settings))


def price_fields(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings under the names that they have in a request, where some choose among a model's prices."""
    bare = {name.removeprefix("openai_").removeprefix("anthropic_"): value for name, value in settings.items()}
    return {**bare, **_body(settings)}


def _budgets(settings: Mapping[str, Any]) -> Iterator[int]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _budgets(value)
        elif name in _THINKING_BUDGETS and isinstance(value, int) and value > 0:
            yield value


def thinking_budget(model: Model, settings: Mapping[str, Any], parameters: ModelRequestParameters) -> int:
    """Thinking counts towards the output limit, and Claude rejects a limit that is not above its budget."""
    level = settings.get("thinking", parameters.thinking)
    implied = ANTHROPIC_THINKING_BUDGET_MAP.get(level, 0) if "claude" in model.model_name.lower() else 0
    return max(_budgets(settings), default=implied)


def has_unseen_input(settings: Mapping[str, Any], parameters: ModelRequestParameters) -> bool:
    """Whether the provider adds input of its own: its tools' results, or a history that it stores."""
    chained = settings.get("openai_previous_response_id") not in (None, "auto")
    return chained or bool(parameters.native_tools) or any(map(settings.get, _UNSEEN_INPUT))


def may_hide_output(model: Model, settings: Mapping[str, Any], received: ModelResponse) -> bool:
    """Whether more may be billed than was streamed. Thinking is at best summarised, and a background job goes on."""
    return bool(
        model.profile.get("thinking_always_enabled")
        or (model.profile.get("thinking_enabled_by_default") and settings.get("thinking") is not False)
        or requests.asks_for_reasoning({**settings, **_body(settings)})
        or any(isinstance(part, ThinkingPart | NativeToolCallPart) for part in received.parts)
        or (received.provider_details or {}).get("background")
        or choices(settings) > 1
    )


def _refuse_retry(**_: object) -> bool | None:
    return False if _ONE_TRY.get() else None


@contextlib.contextmanager
def one_try(model: Model, settings: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The settings with the client's own retries off. They could be billed unseen, and would wait in a slot."""
    if "max_retries" not in model.unsupported_settings:
        yield {**settings, "max_retries": 0}
        return
    # boto3 has no such option for one request, and the client may be shared with code that wants its retries.
    if events := getattr(getattr(getattr(model, "client", None), "meta", None), "events", None):
        events.register_first("needs-retry.bedrock-runtime", _refuse_retry, unique_id="queuety-one-try")
    token = _ONE_TRY.set(True)
    try:
        yield dict(settings)
    finally:
        _ONE_TRY.reset(token)
