"""`DurableAgent`: an existing agent, run with one more capability."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from pydantic_ai import AgentRunResult, DeferredToolRequests, DeferredToolResults, RequestUsage, RunContext, UserContent
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability, AgentNode, CapabilityOrdering, NodeResult, WrapNodeRunHandler
from pydantic_ai.durable_exec import is_non_retryable, model_error_retry_after
from pydantic_ai.exceptions import ModelRequestRejectedError, OutputRetriesExceeded, ToolRetriesExceeded
from pydantic_ai.models import Model
from pydantic_ai.toolsets import AbstractToolset

from queuety_async import Context, NonRetryable, RetryAfter
from queuety_async.definition.arguments import COUNT, NAME, SECONDS, UNITS, Duration, check
from queuety_async.integrations.pydantic_ai.model import PaidModel, Session
from queuety_async.integrations.pydantic_ai.names import PricedNames
from queuety_async.integrations.pydantic_ai.pricing import Pricing, total_tokens
from queuety_async.integrations.pydantic_ai.tools import CALLING, PaidToolset, approvals

Output = TypeVar("Output")

_LONGEST_RETRY_AFTER = 86400
_KEYS_USED: WeakKeyDictionary[Context[Any], set[str]] = WeakKeyDictionary()


@dataclass
class _Durability(AbstractCapability[Any]):
    session: Session
    priced: PricedNames
    approval_timeout: Duration | None

    def get_ordering(self) -> CapabilityOrdering:
        # Next to the provider, so that what is reserved is for the request that is really sent.
        return CapabilityOrdering(position="innermost")

    def get_wrapper_model(self, model: Model) -> Model:
        return PaidModel(model, self.session)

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
        cost: Callable[[RequestUsage], float | Decimal] = total_tokens,
        max_tokens: int = 4096,
        max_input_tokens: int | None = None,
        tool_cost: Mapping[str, int] | None = None,
        stream: bool = True,
        approval_timeout: Duration | None = None,
    ) -> None:
        if not isinstance(agent, AbstractAgent):
            raise TypeError(f"DurableAgent wraps a pydantic_ai.Agent, not {type(agent).__name__}.")
        if not callable(cost):
            raise TypeError("cost is a function of a request's usage, as in cost=lambda usage: usage.total_tokens.")
        self.agent = agent
        self._pricing = Pricing(
            cost,
            check(COUNT, max_tokens, "max_tokens"),
            None if max_input_tokens is None else check(COUNT, max_input_tokens, "max_input_tokens"),
            {name: check(UNITS, units, f"cost of tool {name!r}") for name, units in (tool_cost or {}).items()},
        )
        self._priced = PricedNames(self._pricing.tool_cost)
        self._stream = stream
        self._timeout = None if approval_timeout is None else check(SECONDS, approval_timeout, "approval_timeout")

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
        session = self._session(ctx, check(NAME, key, "key"))
        self._priced.refuse_unknown(self.agent, options)
        capabilities = [*(options.pop("capabilities", None) or ()), _Durability(session, self._priced, self._timeout)]
        options.setdefault("infer_name", False)
        try:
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
            ctx = calling[0]
        if not isinstance(ctx, Context):
            raise TypeError(
                "The first argument is the handler's ctx, or inside a DurableAgent's tool its RunContext: "
                "await agent.run(ctx, prompt)."
            )
        scoped = f"{calling[1]}/{key}" if calling and calling[0] is ctx else key
        used = _KEYS_USED.setdefault(ctx, set())
        # Numbering the runs instead would swap the answers of concurrent ones that a replay starts in another order.
        if scoped in used:
            raise NonRetryable(f"This step has already run an agent as {key!r}. Give each run its own: key='critic'.")
        used.add(scoped)
        return Session(ctx, scoped, self._pricing, self._stream)
