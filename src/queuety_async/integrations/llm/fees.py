"""What providers charge for each use of the tools that they run, beside the tokens."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from queuety_async import NonRetryable

_COUNTED = {"web_search": "web_searches", "file_search": "storage_searches"}
"""By the beginning of a tool's type, the name that genai-prices has for its uses."""
_UNCOUNTED = ("code_interpreter", "code_execution", "image_generation")


def _refuse(problem: str, fix: str) -> NonRetryable:
    return NonRetryable(f"The run has a spending cap, and {problem}. {fix}")


def most_uses(body: Mapping[str, Any]) -> Counter[str]:
    """Refuses a request whose fees have no bound."""
    tools = [tool for tool in body.get("tools") or () if isinstance(tool, dict)]
    kinds = [str(tool.get("type")) for tool in tools]
    uncounted = [kind for kind in kinds if kind.startswith(_UNCOUNTED)]
    if uncounted or body.get("web_search_options") is not None:
        raise _refuse(
            f"the fees for {uncounted[0] if uncounted else 'web_search_options'} cannot be counted",
            "Send this request with the plain client, inside ctx.reserve, and ctx.charge what it cost.",
        )
    uses: Counter[str] = Counter()
    for tool, kind in zip(tools, kinds, strict=True):
        for name in (name for beginning, name in _COUNTED.items() if kind.startswith(beginning)):
            if not isinstance(most := tool.get("max_uses") or body.get("max_tool_calls"), int) or most < 1:
                raise _refuse(
                    f"each use of {kind} has a fee",
                    "Limit them: max_tool_calls= in a request to OpenAI, or max_uses in a tool of Anthropic's.",
                )
            uses[name] += most
    return uses


def used(response: Mapping[str, Any]) -> Counter[str]:
    """OpenAI lists each use in its output, and leaves it out of the usage."""
    kinds = (str(item.get("type")) for item in response.get("output") or () if isinstance(item, dict))
    return Counter(name for kind in kinds if kind.endswith("_call") and (name := _COUNTED.get(kind[:-5])))
