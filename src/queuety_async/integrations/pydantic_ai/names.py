"""Finding a `tool_cost` name that matches no tool, which would leave the real tool free."""

from __future__ import annotations

import functools
import logging
from collections.abc import Collection, Mapping
from typing import Any

from pydantic_ai import Agent, FunctionToolset
from pydantic_ai.agent import AbstractAgent

from queuety_async import NonRetryable

log = logging.getLogger("queuety_async")


def _capabilities(agent: AbstractAgent[Any, Any]) -> set[type]:
    kinds: set[type] = set()
    agent.effective_root_capability.apply(lambda each: kinds.add(type(each)))
    return kinds


@functools.cache
def _default_capabilities() -> set[type]:
    return _capabilities(Agent())


def _fixed_tools(agent: AbstractAgent[Any, Any], options: Mapping[str, Any]) -> Collection[str] | None:
    """`None` if a toolset, a capability or a `prepare` function could add or rename one."""
    if type(agent) is not Agent or any(options.get(name) for name in ("toolsets", "capabilities", "spec")):
        return None
    own, *others = agent.toolsets
    if others or not isinstance(own, FunctionToolset) or _capabilities(agent) - _default_capabilities():
        return None
    return None if any(tool.prepare for tool in own.tools.values()) else own.tools


class PricedNames:
    def __init__(self, names: Collection[str]) -> None:
        self._names = frozenset(names)
        self._warned = False

    def refuse_unknown(self, agent: AbstractAgent[Any, Any], options: Mapping[str, Any]) -> None:
        tools = _fixed_tools(agent, options) if self._names else None
        if tools is not None and (unknown := self._names.difference(tools)):
            raise NonRetryable(
                f"tool_cost names {sorted(unknown)}, but the agent's tools are {sorted(tools)}. "
                "Correct or remove the name."
            )

    def warn_of_unknown(self, offered: Collection[str]) -> None:
        if not self._warned and (unknown := self._names.difference(offered)):
            self._warned = True
            log.warning(
                "tool_cost names %s, but the agent's tools are now %s. If a name is misspelt, its tool is not charged.",
                sorted(unknown),
                sorted(offered),
            )
