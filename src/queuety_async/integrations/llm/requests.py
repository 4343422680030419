"""What a request to OpenAI or Anthropic asks for, as far as that bears on its bill."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from queuety_async.integrations.llm.bounds import Prompt

OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")

_FREE = re.compile(r"/(count_tokens|input_tokens|moderations|files|cancel|conversations(/[^/]+(/items)?)?)$")
_UNSEEN_FIELDS = ("conversation", "prompt", "mcp_servers", "container", "web_search_options", "prediction")
_UNSEEN_PART = re.compile(
    rb'"type":"(image|image_url|input_image|input_audio|file|input_file|document|item_reference|computer_screenshot)"'
    rb'|"audio":\{"id"'
)
_OWN_TOOLS = (None, "function", "custom", "namespace")
_CACHE_MARK = re.compile(rb',"cache_control":\{[^{}]*\}|"cache_control":\{[^{}]*\},')
_NEVER_REASONS = re.compile(r"(.*/)?(gpt-[34]|chatgpt-4|claude-3|claude-(haiku|sonnet|opus)-4)")


@dataclass(frozen=True, slots=True)
class Endpoint:
    provider: str
    flavor: str
    """The name that genai-prices has for its form of usage."""
    turns: str
    limit: str | None


CHAT = Endpoint("openai", "chat", "messages", "max_completion_tokens")
RESPONSES = Endpoint("openai", "responses", "input", "max_output_tokens")
EMBEDDINGS = Endpoint("openai", "embeddings", "input", None)
MESSAGES = Endpoint("anthropic", "default", "messages", "max_tokens")
_PATHS = {"/chat/completions": CHAT, "/responses": RESPONSES, "/embeddings": EMBEDDINGS, "/v1/messages": MESSAGES}


def is_free(method: str, path: str) -> bool:
    return method != "POST" or _FREE.search(path) is not None


def endpoint_at(path: str) -> Endpoint | None:
    return next((endpoint for ending, endpoint in _PATHS.items() if path.endswith(ending)), None)


def stated_limit(*bodies: Mapping[str, Any]) -> int | None:
    limits = (body.get(name) for body in bodies for name in OUTPUT_LIMITS)
    return max((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)


def choices(body: Mapping[str, Any]) -> int:
    """How many responses are generated and billed, each up to the limit."""
    return count if isinstance(count := body.get("n"), int) and count > 0 else 1


def asks_for_reasoning(settings: Mapping[str, Any]) -> bool:
    asked = (value for name, value in settings.items() if "think" in name or "reason" in name)
    return any(value not in (None, False, "none", {"type": "disabled"}, {"effort": "none"}) for value in asked)


def may_hide_output(body: Mapping[str, Any]) -> bool:
    """Whether more may be billed than is streamed. A model that is not known may reason without being asked."""
    turned_off = body.get("reasoning_effort") == "none" or body.get("reasoning") == {"effort": "none"}
    unasked = not (turned_off or body.get("thinking") == {"type": "disabled"} or _NEVER_REASONS.match(body["model"]))
    return unasked or asks_for_reasoning(body) or choices(body) > 1 or _has_provider_tools(body)


def _has_provider_tools(body: Mapping[str, Any]) -> bool:
    return any(isinstance(tool, dict) and tool.get("type") not in _OWN_TOOLS for tool in body.get("tools") or ())


def prompt_of(endpoint: Endpoint, body: Mapping[str, Any]) -> Prompt:
    given = body.get(endpoint.turns)
    turns = [*map(msgspec.json.encode, given if isinstance(given, list) else [given])]
    if endpoint is MESSAGES:  # The mark moves to the latest turn, and would make each request look new.
        turns = [_CACHE_MARK.sub(b"", turn) for turn in turns]
    setup = msgspec.json.encode({name: value for name, value in body.items() if name != endpoint.turns})
    unseen = any(map(body.get, _UNSEEN_FIELDS)) or _has_provider_tools(body) or any(map(_UNSEEN_PART.search, turns))
    return Prompt(setup, turns, unseen, body.get("previous_response_id"))
