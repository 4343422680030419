"""OpenAI and Anthropic clients whose requests are capped, charged and recorded."""

from importlib.util import find_spec

from queuety_async import MissingExtra

if find_spec("genai_prices") is None or find_spec("httpx2") is None:
    raise MissingExtra("llm")

from queuety_async.integrations.llm.clients import metered

__all__ = ["metered"]
