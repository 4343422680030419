"""Pydantic AI agents as durable, budgeted work inside a handler."""

from importlib.util import find_spec

from queuety_async import MissingExtra

if find_spec("pydantic_ai") is None:
    raise MissingExtra("pydantic-ai")

from queuety_async.integrations.pydantic_ai.agent import DurableAgent

__all__ = ["DurableAgent"]
