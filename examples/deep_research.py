"""A deep-research service: a planner, sub-agents, a re-plan loop, human review, live tokens and one spending cap.

    pip install queuety-async fastapi uvicorn
    uvicorn deep_research:app --app-dir examples --workers 2 --timeout-graceful-shutdown 5

It runs offline: `model` stands in for a provider. Any worker can run any step and answer any request.
It has no login, so put yours in front of it. docs/tutorial/agents.md walks through it.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import Body, FastAPI, Header, HTTPException, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse

from queuety_async import (
    Context,
    InvalidTransition,
    Queuety,
    State,
    WaitMode,
    WorkflowInfo,
    WorkflowNotFound,
    handler,
)
from queuety_async.integrations.starlette import stream_response

MAX_TOKENS = 40
SOURCES_WANTED = 4
ANGLES = [["history", "economics", "risks"], ["critics", "alternatives", "outlook"], ["law", "ethics", "practice"]]


async def model(prompt: str, max_tokens: int) -> AsyncIterator[str]:
    """Replace this with your provider's streaming call. A word is a token here."""
    for word in f"On {prompt}".split()[:max_tokens]:
        await asyncio.sleep(0.005)
        yield f"{word} "


async def ask(ctx: Context, prompt: str) -> str:
    """One model call: admitted only if its worst case fits the cap, streamed, and charged for what it used."""
    prompt_tokens = len(prompt.split())
    tokens: list[str] = []
    async with ctx.reserve(prompt_tokens + MAX_TOKENS):
        try:
            async for token in model(prompt, MAX_TOKENS):
                tokens.append(token)
                await ctx.emit(token)
        finally:
            await ctx.charge(prompt_tokens + len(tokens))
    return "".join(tokens).strip()


@handler
async def plan(state: State, ctx: Context) -> dict[str, Any]:
    lap = state.get("lap", 0)
    outline = await ask(ctx, f"{state['question']} plan the angles {', '.join(ANGLES[lap])}")
    return {"lap": lap + 1, "outline": outline, "tasks": [{"angle": angle} for angle in ANGLES[lap]]}


@handler
async def research(state: State, ctx: Context) -> dict[str, Any]:
    # With `once`, a crash or a top-up during the second call does not pay for the first again.
    sources = await ctx.once("search", ask, ctx, f"{state['angle']} find sources for {state['question']}")
    return {"finding": await ctx.once("read", ask, ctx, f"{state['angle']} sum up: {sources}")}


@handler
async def assess(state: State) -> dict[str, Any]:
    findings = [*state.get("findings", []), *(result["finding"] for result in state["agent_results"].values())]
    return {"findings": findings, "enough": len(findings) >= SOURCES_WANTED}


@handler
async def write(state: State, ctx: Context) -> dict[str, Any]:
    feedback = state.get("review", {}).get("data") or "no feedback yet"
    return {"draft": await ask(ctx, f"{state['question']} ({feedback}) report: {' '.join(state['findings'])}")}


@handler
async def approved(state: State) -> bool:
    return bool(state["review"]["outcome"] == "approved")


@handler
async def publish(state: State, ctx: Context) -> None:
    await ctx.put_artifact("report", state["draft"], kind="report")


researcher = Queuety.workflow("researcher").then(research)
deep_research = (
    Queuety.workflow("deep_research")
    .max_tree_cost_units(2000)
    .max_started_workflows(9)
    .then(plan)
    .start_agents("tasks", researcher, inherit_state=["question"])
    .wait_for_agent_group("agents", WaitMode.QUORUM, 2)
    .then(assess)
    .repeat_until("plan", "enough", max_iterations=len(ANGLES) - 1, on_exhausted="write")
    .then(write)
    .wait_for_decision("review")
    .repeat_until("write", condition=approved, max_iterations=5)
    .then(publish)
)

q = Queuety(os.environ.get("QUEUETY_DATABASE", "research.db"))
app = FastAPI(lifespan=q.lifespan)

Cap = Annotated[int, Body(embed=True, ge=1, le=10**9)]


@app.exception_handler(WorkflowNotFound)
@app.exception_handler(InvalidTransition)
@app.exception_handler(ValueError)
async def refuse(request: Request, error: Exception) -> Response:
    code = 404 if isinstance(error, WorkflowNotFound) else 409 if isinstance(error, InvalidTransition) else 422
    return JSONResponse({"detail": str(error)}, code)


@app.post("/research", status_code=202)
async def start(
    question: Annotated[str, Body(min_length=1, max_length=2000)],
    cap: Cap = 2000,
    idempotency_key: Annotated[str | None, Header()] = None,
) -> dict[str, int]:
    limits = {"max_tree_cost_units": cap}
    return {
        "id": await q.dispatch(deep_research, {"question": question}, idempotency_key=idempotency_key, limits=limits)
    }


@app.get("/research/{run}")
async def status(run: int) -> WorkflowInfo:
    info = await q.workflow_status(run)
    if info is None or info.name != "deep_research":
        raise WorkflowNotFound(run)
    return info


@app.get("/research/{run}/events")
async def events(run: int, request: Request, after: str | None = None) -> Response:
    return await stream_response(q, request, run, after=after, descendants=True, events=True)


@app.post("/research/{run}/review", status_code=204)
async def review(
    run: int,
    token: Annotated[str, Body()],
    approve: Annotated[bool, Body()],
    feedback: Annotated[str | None, Body()] = None,
) -> None:
    await (q.approve_workflow if approve else q.reject_workflow)(run, feedback, token=token)


@app.post("/research/{run}/top-up", status_code=204)
async def top_up(run: int, cap: Cap) -> None:
    """Raise the cap. A retry also takes up the sub-agents that had stopped for lack of funds."""
    await q.set_limits(run, max_tree_cost_units=cap)
    if (await status(run)).status == "failed":
        await q.retry_workflow(run)


@app.get("/research/{run}/report")
async def report(run: int) -> PlainTextResponse:
    artifact = await q.workflow_artifact(run, "report")
    if artifact is None:
        raise HTTPException(404, "There is no approved report yet.")
    return PlainTextResponse(artifact.content)
