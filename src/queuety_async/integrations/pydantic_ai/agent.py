"""`DurableAgent`: an existing agent, run with one more capability."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Any, Generic, Literal, TypeVar
from weakref import WeakKeyDictionary

from pydantic_ai import AgentRunResult, DeferredToolRequests, DeferredToolResults, RequestUsage, RunContext, UserContent
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import (
    AbstractCapability,
    AgentNode,
    CapabilityOrdering,
    FileUnderstanding,
    NodeResult,
    WrapNodeRunHandler,
)
from pydantic_ai.durable_exec import is_non_retryable, model_error_retry_after, replay_scope
from pydantic_ai.exceptions import ModelRequestRejectedError, OutputRetriesExceeded, ToolRetriesExceeded
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.toolsets import AbstractToolset

from queuety_async import Context, NonRetryable, RetryAfter
from queuety_async.integrations.llm.bounds import Bounds
from queuety_async.integrations.llm.prices import PriceList, Prices
from queuety_async.integrations.pydantic_ai.delegation import CALLING
from queuety_async.integrations.pydantic_ai.model import PaidModel
from queuety_async.integrations.pydantic_ai.names import PricedNames
from queuety_async.integrations.pydantic_ai.pricing import Pricing, total_tokens
from queuety_async.integrations.pydantic_ai.session import Session
from queuety_async.integrations.pydantic_ai.tools import PaidToolset, approvals

Output = TypeVar("Output")

_LONGEST_RETRY_AFTER = 86400
_KEYS_USED: WeakKeyDictionary[Context[Any], set[str]] = WeakKeyDictionary()


@dataclass
class _Durability(AbstractCapability[Any]):
    session: Session
    priced: PricedNames
    approval_timeout: float | None

    def get_ordering(self) -> CapabilityOrdering:
        # Next to the provider, so that what is reserved is for the request that is really sent.
        return CapabilityOrdering(position="innermost")

    async def before_run(self, ctx: RunContext[Any]) -> None:
        if (
            any(isinstance(each, FileUnderstanding) for each in ctx.capabilities.values())
            and await self.session.capped()
        ):
            raise NonRetryable(
                "FileUnderstanding calls a model that cannot be metered, and the run has a spending cap. Describe "
                "the files with a DurableAgent of their own, and pass on the text."
            )

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        # Not `get_wrapper_model`, whose wrapper a compaction goes around.
        request_context.model = PaidModel(request_context.model, self.session)
        return request_context

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return PaidToolset(toolset, self.session, self.priced)

    async def wrap_node_run(
        self, ctx: RunContext[Any], *, node: AgentNode[Any], handler: WrapNodeRunHandler[Any]
    ) -> NodeResult[Any]:
        # Here and not around the whole run, which closes its toolsets on the way out.
        async with self.session.tools.settling():
            return await handler(node)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        return await approvals(self.session, requests, self.approval_timeout) if requests.approvals else None


class DurableAgent(Generic[Output]):
    """Wraps a Pydantic AI agent for use inside handlers. The agent itself is not changed.

    - `cost`: the cost units of a request's usage, rounded up; by default its tokens. Given only input and
      output tokens, it must return the most that these can cost, because that is what is reserved.
      `"usd"` charges the model's price, and a cap given in `usd` refuses the default.
    - `prices`: with `cost="usd"`, prices that add to or override those of genai-prices, as for `metered`.
    - `max_tokens`: under a spending cap, the limit on each response of an agent that sets none.
    - `max_input_tokens`: the input to reserve for each request, instead of one token for each byte.
    - `tool_cost`: the cost units of a call, by tool name.
    - `stream`: whether to emit response text as `{"request": ..., "index": ..., "text": ...}` chunks.
    - `approval_timeout`: when a tool call that nobody has approved is denied.
    """

    def __init__(
        self,
        agent: AbstractAgent[Any, Output],
        *,
        cost: Literal["usd"] | Callable[[RequestUsage], float | Decimal] = total_tokens,
        prices: PriceList | None = None,
        max_tokens: int = 4096,
        max_input_tokens: int | None = None,
        tool_cost: Mapping[str, int] | None = None,
        stream: bool = True,
        approval_timeout: float | timedelta | None = None,
    ) -> None:
        if not isinstance(agent, AbstractAgent):
            raise TypeError(f"DurableAgent wraps a pydantic_ai.Agent, not {type(agent).__name__}.")
        if not callable(cost) and cost != "usd":
            raise TypeError(
                "cost is 'usd' or a function of a request's usage, as in cost=lambda usage: usage.total_tokens."
            )
        if prices is not None and cost != "usd":
            raise ValueError("prices are in dollars, so they need cost='usd'.")
        self.agent = agent
        bounds = Bounds(max_tokens=max_tokens, max_input_tokens=max_input_tokens)
        self._pricing = Pricing(cost=cost, prices=Prices(prices), bounds=bounds, tool_cost=tool_cost or {})
        self._priced = PricedNames(self._pricing.tool_cost)
        self._stream = stream
        seconds = approval_timeout.total_seconds() if isinstance(approval_timeout, timedelta) else approval_timeout
        if seconds is not None and not (type(seconds) in (int, float) and 0 <= seconds < math.inf):
            raise ValueError(
                f"Invalid approval_timeout {approval_timeout!r}: give seconds or a timedelta, from zero up."
            )
        self._timeout = seconds

    async def run(
        self,
        ctx: Context[Any] | RunContext[Any],
        user_prompt: str | Sequence[UserContent] | None = None,
        *,
        key: str = "agent",
        **options: Any,
    ) -> AgentRunResult[Output]:
        """Like `Agent.run`, which gets the `options`. Each response and tool result is on disk before it is used.

        A retry, restart or approval goes through the committed ones without calling or paying again; a crash
        repeats only what was in flight. `ctx` is the handler's, or the `RunContext` of a tool of another
        `DurableAgent`. Several runs in one step or tool each need their own `key`. A provider's `Retry-After`
        is raised as `RetryAfter`, and an error that a retry cannot cure as `NonRetryable`.
        """
        if not isinstance(key, str) or not key.strip():
            raise ValueError(f"Invalid key {key!r}: give a name, as in key='critic'.")
        session = self._session(ctx, key)
        self._priced.refuse_unknown(self.agent, options)
        capabilities = [*(options.pop("capabilities", None) or ()), _Durability(session, self._priced, self._timeout)]
        options.setdefault("infer_name", False)
        try:
            calling = CALLING.get(None)
            paying = calling.paying_for_itself(options) if calling else contextlib.nullcontext()
            with replay_scope(), paying, session.ctx.parkable():
                result: AgentRunResult[Output] = await self.agent.run(user_prompt, capabilities=capabilities, **options)
        except (OutputRetriesExceeded, ToolRetriesExceeded) as error:
            raise NonRetryable(
                f"{type(error).__name__}: {error}\nretry_workflow replays the same committed responses. To ask the "
                "model afresh, use rewind_workflow to this step, which also runs its tools again."
            ) from error
        except Exception as error:
            if is_non_retryable(error) or isinstance(error, ModelRequestRejectedError):
                raise NonRetryable(f"{type(error).__name__}: {error}") from error
            if not isinstance(error, RetryAfter) and (
                seconds := model_error_retry_after(error, maximum=_LONGEST_RETRY_AFTER)
            ):
                raise RetryAfter(seconds) from error
            raise
        return result

    def _session(self, ctx: Context[Any] | RunContext[Any], key: str) -> Session:
        calling = CALLING.get(None)
        if isinstance(ctx, RunContext) and calling:
            ctx = calling.ctx
        if not isinstance(ctx, Context):
            raise TypeError(
                "The first argument is the handler's ctx, or inside a DurableAgent's tool its RunContext: "
                "await agent.run(ctx, prompt)."
            )
        scoped = f"{calling.key}/{key}" if calling and calling.ctx is ctx else key
        used = _KEYS_USED.setdefault(ctx, set())
        # Numbering the runs instead would swap the answers of concurrent ones that a replay starts in another order.
        if scoped in used:
            raise NonRetryable(f"This step has already run an agent as {key!r}. Give each run its own: key='critic'.")
        used.add(scoped)
        return Session(ctx, scoped, self._pricing, self._stream)
