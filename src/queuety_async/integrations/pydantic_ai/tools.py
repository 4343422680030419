"""Each tool call as a paid `once`, and each approval as a gate."""

from __future__ import annotations

import hashlib
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from pydantic_ai import (
    ApprovalRequired,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelRetry,
    RunContext,
    ToolDenied,
    ToolFailed,
    ToolReturn,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.toolsets import ToolsetTool, WrapperToolset
from pydantic_core import to_json

from queuety_async import Context, InvalidPayload, NonRetryable, WaitTimeout
from queuety_async.definition.arguments import Duration
from queuety_async.integrations.pydantic_ai.ledger import Bill, paid_once
from queuety_async.integrations.pydantic_ai.model import Session
from queuety_async.integrations.pydantic_ai.names import PricedNames
from queuety_async.runtime.context import Parked

CALLING: ContextVar[tuple[Context[Any], str]] = ContextVar("queuety_tool_call")
"""The handler's context and the key of the tool call in progress, for an agent that the tool runs."""

_VERDICTS = {kind.__name__: kind for kind in (ModelRetry, ToolFailed, ApprovalRequired, CallDeferred)}
"""What a tool raises to steer the agent. A replay must take the same turn, so these are kept like values."""


def _key(session: Session, purpose: str, *identity: object) -> str:
    # Hashed, because the model chooses a call's id and may put anything in it.
    return f"{session.key}:{session.responses}:{purpose}:{hashlib.sha256(to_json(identity)).hexdigest()[:16]}"


def _dump(result: Any) -> dict[str, Any]:
    """As message parts, whose JSON form brings back the images and files among the values."""
    rich = result if isinstance(result, ToolReturn) else ToolReturn(result)
    parts: list[Any] = [ToolReturnPart("", rich.return_value, "", metadata=rich.metadata)]
    parts += [] if rich.content is None else [UserPromptPart(rich.content)]
    messages = ModelMessagesTypeAdapter.dump_python([ModelRequest(parts)], mode="json", by_alias=True)
    return {"messages": messages, "rich": rich is result, "tools": rich.tools}


def _unstorable(tool: str, error: Exception) -> NonRetryable:
    return NonRetryable(
        f"The result of tool {tool!r} cannot be stored. Return JSON data, a Pydantic model or BinaryContent. "
        f"{type(error).__name__}: {error}"
    )


def _load(stored: dict[str, Any]) -> Any:
    if "raised" in stored:
        raise _VERDICTS[stored["raised"]](**stored["with"])
    parts: Any = ModelMessagesTypeAdapter.validate_python(stored["messages"])[0].parts
    if not stored["rich"]:
        return parts[0].content
    content = parts[1].content if parts[1:] else None
    return ToolReturn(parts[0].content, content=content, metadata=parts[0].metadata, tools=stored["tools"])


def _dump_verdict(error: Exception) -> dict[str, Any]:
    name = next(name for name, kind in _VERDICTS.items() if isinstance(error, kind))
    wanted = ("message",) if isinstance(error, ModelRetry | ToolFailed) else ("metadata", "kind")
    return {"raised": name, "with": {field: value for field, value in vars(error).items() if field in wanted}}


@dataclass
class PaidToolset(WrapperToolset[Any]):
    session: Session
    priced: PricedNames

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        self.priced.warn_of_unknown(tools)
        return tools

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        session = self.session
        key = _key(session, "tool", name, ctx.tool_call_id, ctx.tool_call_approved)
        returned = False

        async def call(bill: Bill) -> dict[str, Any]:
            nonlocal returned
            price = session.pricing.tool_cost.get(name, 0)
            await bill.reserve(price)
            token = CALLING.set((session.ctx, key))
            try:
                result = await self.wrapped.call_tool(name, tool_args, ctx, tool)
            except (ApprovalRequired, CallDeferred) as deferral:
                price = 0  # The tool has yet to do its work.
                return _dump_verdict(deferral)
            except Parked:
                price = 0  # The call is made again after the wait, and pays when it ends.
                raise
            except (ModelRetry, ToolFailed) as verdict:
                return _dump_verdict(verdict)
            finally:
                bill.units = price
                CALLING.reset(token)
            try:
                dumped = _dump(result)
            except Exception as error:
                raise _unstorable(name, error) from error
            returned = True
            return dumped

        try:
            stored = await session.tools.run(paid_once(session.ctx, key, call))
        except InvalidPayload as error:
            if returned:
                raise _unstorable(name, error) from error
            raise
        return _load(stored)


async def approvals(session: Session, requests: DeferredToolRequests, timeout: Duration | None) -> DeferredToolResults:
    """Open one gate after another. The run is parked at each, and comes back here through its `once` values."""
    results = DeferredToolResults()
    for call in requests.approvals:
        call_id = call.tool_call_id
        shown = {"tool": call.tool_name, "args": call.args_as_dict(), "metadata": requests.metadata.get(call_id)}
        try:
            key = _key(session, "approval", call.tool_name, call_id)
            decision = await session.ctx.wait_for_decision(key, shown, timeout=timeout)
        except WaitTimeout:
            decision = {"outcome": "rejected", "data": "Nobody approved this call in time."}
        if decision["outcome"] == "approved":
            results.approvals[call_id] = True
        elif reason := decision["data"]:
            results.approvals[call_id] = ToolDenied(reason if isinstance(reason, str) else to_json(reason).decode())
        else:
            results.approvals[call_id] = ToolDenied()
    return results
