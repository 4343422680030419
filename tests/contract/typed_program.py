"""A user's program, only ever type-checked. Under `--strict` an ignore that is not needed is an error,
so each one below proves that its line is rejected."""

from collections.abc import Coroutine
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, assert_type

from pydantic import BaseModel

from queuety_async import (
    END,
    Context,
    Queuety,
    State,
    WaitMode,
    WorkflowBuilder,
    WorkflowFailed,
    WorkflowInfo,
    WorkflowStatus,
    handler,
)


@dataclass
class Deps:
    url: str


class Brief(BaseModel):
    topic: str


@handler
async def plan(brief: Brief, ctx: Context[Deps]) -> dict[str, list[str]]:
    assert_type(ctx.deps.url, str)
    assert_type(ctx.attempt, int)
    assert_type(ctx.idempotency_key, str)
    ctx.deps.missing  # type: ignore[attr-defined]  # noqa: B018
    return {"tasks": [brief.topic]}


@handler(cost_units=5, backoff=[1, timedelta(minutes=1)], timeout=2.5)
def read(state: State, item: str) -> int:
    state["key"] = item  # type: ignore[index]
    return len(item)


agent = Queuety.workflow("agent").for_each("pages", read, mode="settled", cost_units=2)
brief = (
    Queuety.workflow("brief")
    .max_cost_units(40)
    .then(plan, timeout=timedelta(seconds=5))
    .start_agents("tasks", agent)
    .wait_for_agent_group("agents", WaitMode.QUORUM, 2, timeout=60, on_timeout=END)
)


async def accepted(q: Queuety, ctx: Context[Deps]) -> None:
    assert_type(brief, WorkflowBuilder)
    assert_type(q.workflow("w"), WorkflowBuilder)
    assert_type(await plan(Brief(topic="t"), ctx), dict[str, list[str]])
    assert_type(read(State({}), "x"), int)
    assert_type(await brief.dispatch({"topic": "t"}), int)
    assert_type(await q.dispatch(plan, Brief(topic="t"), priority="high"), int)
    assert_type(await Queuety.dispatch(brief, limits={"max_cost_units": 9}), int)
    assert_type(await Queuety.result(1, timeout=timedelta(seconds=1)), dict[str, Any])
    assert_type(await Queuety.workflow_status(1), WorkflowInfo | None)
    assert_type(await q.list_workflows("failed"), list[WorkflowInfo])
    assert_type((await q.wait_for_status(1, WorkflowStatus.PAUSED)).status, WorkflowStatus)
    pending: Coroutine[Any, Any, None] = Queuety.signal(1, "go", {"a": 1})
    await pending
    async with Queuety(Path("app.db"), lease=timedelta(seconds=5)) as started:
        assert_type(started, Queuety)
    try:
        await q.retry_workflow(1, max_cost_units=80)
    except WorkflowFailed as failed:
        assert_type(failed.error.type, str)


async def rejected(q: Queuety) -> None:
    Queuety(concurrency="many")  # type: ignore[arg-type]
    Queuety.workflow(1)  # type: ignore[arg-type]
    handler(retries=3)  # type: ignore[call-overload]
    handler(backoff="quadratic")  # type: ignore[arg-type]
    read(State({}), 1)  # type: ignore[arg-type]
    brief.then("plan")  # type: ignore[arg-type]
    brief.then(plan, cost=1)  # type: ignore[call-arg]
    brief.max_cost_units("40")  # type: ignore[arg-type]
    brief.wait_for_signal("go", timeout="1h")  # type: ignore[arg-type]
    brief.start_agents("tasks", plan)  # type: ignore[arg-type]
    Queuety.dispatch(brief)  # type: ignore[unused-coroutine]
    await Queuety.dispatch(brief, ["a"])  # type: ignore[arg-type]
    await Queuety.dispatch(brief, key="k")  # type: ignore[call-arg]
    await Queuety.result("1")  # type: ignore[arg-type]
    await Queuety.signal(1)  # type: ignore[call-arg]
    await q.set_limits(1, max_cost=1)  # type: ignore[call-arg]
    await q.retry_workflow(1, max_cost=1)  # type: ignore[call-arg]
    print((await q.workflow_status(1)).status)  # type: ignore[union-attr]
