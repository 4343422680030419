"""Each tool call as a paid `once`, and each approval as a gate."""

from __future__ import annotations

import contextlib
import hashlib
from dataclasses import dataclass
from typing import Any, cast

from pydantic_ai import (
    ApprovalRequired,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    ModelRequest,
    ModelRetry,
    RunContext,
    ToolDenied,
    ToolFailed,
    ToolReturn,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.capabilities import ImageGeneration, XSearch
from pydantic_ai.exceptions import ToolRetryError
from pydantic_ai.models import Model
from pydantic_ai.toolsets import ToolsetTool, WrapperToolset
from pydantic_core import to_json

from queuety_async import BudgetExceeded, InvalidPayload, NonRetryable, RetryAfter, WaitTimeout
from queuety_async.integrations.llm.bills import cap_of
from queuety_async.integrations.pydantic_ai.delegation import Delegation, add_usage
from queuety_async.integrations.pydantic_ai.effects import Recorder, replay
from queuety_async.integrations.pydantic_ai.names import PricedNames
from queuety_async.integrations.pydantic_ai.session import PaidCall, Session
from queuety_async.integrations.pydantic_ai.storing import dump_item, dump_message, load_item, load_message

_VERDICTS = {kind.__name__: kind for kind in (ModelRetry, ToolFailed, ApprovalRequired, CallDeferred, ToolRetryError)}
"""What a tool raises to steer the agent. A replay must take the same turn, so these are kept like values."""


def _key(session: Session, purpose: str, *identity: object) -> str:
    # Hashed, because the model chooses a call's id and may put anything in it.
    return f"{session.key}:{session.responses}:{purpose}:{hashlib.sha256(to_json(identity)).hexdigest()[:16]}"


def _unstorable(tool: str, error: Exception) -> NonRetryable:
    return NonRetryable(
        f"The result of tool {tool!r} cannot be stored. Return JSON data, a Pydantic model or BinaryContent. "
        f"{type(error).__name__}: {error}"
    )


def _dump(result: Any) -> dict[str, Any]:
    rich = result if isinstance(result, ToolReturn) else ToolReturn(result)
    parts: list[Any] = [ToolReturnPart("", rich.return_value, "", metadata=rich.metadata)]
    parts += [] if rich.content is None else [UserPromptPart(rich.content)]
    return {"messages": dump_message(ModelRequest(parts)), "rich": rich is result, "tools": rich.tools}


def _dump_verdict(error: Exception) -> dict[str, Any]:
    name = next(name for name, kind in _VERDICTS.items() if isinstance(error, kind))
    if isinstance(error, ToolRetryError):
        return {"raised": name, "feedback": dump_item(error.tool_retry)}
    wanted = ("message",) if isinstance(error, ModelRetry | ToolFailed) else ("metadata", "kind")
    return {"raised": name, "with": {field: value for field, value in vars(error).items() if field in wanted}}


def _load(stored: dict[str, Any]) -> Any:
    if "feedback" in stored:
        raise ToolRetryError(load_item(stored["feedback"]))
    if "raised" in stored:
        raise _VERDICTS[stored["raised"]](**stored["with"])
    parts = load_message(stored["messages"]).parts
    if not stored["rich"]:
        return parts[0].content
    content = parts[1].content if parts[1:] else None
    return ToolReturn(parts[0].content, content=content, metadata=parts[0].metadata, tools=stored["tools"])


@dataclass
class PaidToolset(WrapperToolset[Any]):
    session: Session
    priced: PricedNames

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        self.priced.warn_of_unknown(tools)
        return tools

    async def _price(self, name: str, ctx: RunContext[Any], tool: ToolsetTool[Any]) -> int:
        prices = self.session.pricing.tool_cost
        owner = ctx.capabilities.get(tool.tool_def.capability_id or "")
        if name not in prices and isinstance(owner, ImageGeneration | XSearch) and await self.session.capped():
            raise NonRetryable(
                f"Tool {name!r} calls another model, and the run has a spending cap. Say how much to reserve for "
                f"it: DurableAgent(agent, tool_cost={{{name!r}: ...}})."
            )
        return prices.get(name, 0)

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        session = self.session
        key = _key(session, "tool", name, ctx.tool_call_id, ctx.tool_call_approved)
        call = PaidCall(session.ctx)
        delegation = Delegation(session.ctx, key, ctx.usage)
        recorder = Recorder.of(ctx, delegation.usage)
        returned = False

        async def outcome() -> dict[str, Any]:
            try:
                with delegation.entered():
                    result = await self.wrapped.call_tool(name, tool_args, recorder, tool)
            except tuple(_VERDICTS.values()) as verdict:
                return _dump_verdict(verdict)
            try:
                return _dump(result)
            except Exception as error:
                raise _unstorable(name, error) from error

        async def charge(price: int) -> None:
            if unpaid := delegation.unpaid():  # A usage does not say which model it is of.
                tariff = session.pricing.tariff(cast("Model", ctx.model), {}, await cap_of(session.ctx))
                price = max(price, tariff.units(unpaid))
            await call.charge(price)

        async def pay() -> dict[str, Any]:
            nonlocal returned
            price = await self._price(name, ctx, tool)
            async with session.ctx.reserve(price) if price else contextlib.nullcontext():
                try:
                    stored = await outcome()
                except BaseException as error:
                    if isinstance(error, Exception) and not isinstance(error, RetryAfter | BudgetExceeded):
                        await charge(price)
                    elif delegation.unpaid():  # The reservation knows a wait, which is free, from a cancellation.
                        await charge(0)
                    raise
                deferred = stored.get("raised") in ("ApprovalRequired", "CallDeferred")  # Its work is yet to do.
                if price or delegation.unpaid():
                    await charge(0 if deferred else price)
            returned = True
            return stored | delegation.dump() | ({"effects": recorder.effects} if recorder.effects else {})

        try:
            stored = await session.tools.run(call.once(key, pay))
        except InvalidPayload as error:
            if returned:
                raise _unstorable(name, error) from error
            raise
        add_usage(stored, ctx.usage)
        if not call.made:
            await replay(stored.get("effects", ()), ctx)
        return _load(stored)


async def approvals(session: Session, requests: DeferredToolRequests, timeout: float | None) -> DeferredToolResults:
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
