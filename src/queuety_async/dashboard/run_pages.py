"""The pages about one run."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from queuety_async import Artifact, Queuety, WorkflowNotFound, WorkflowOutline
from queuety_async.dashboard import causes, gates, graph, transcript, tree, waterfall
from queuety_async.dashboard.queries import CallsQuery, OutputQuery, RunQuery
from queuety_async.dashboard.rendering import page

_ROWS = 100
_CALLS = 50


async def _run_page(q: Queuety, request: Request, outline: WorkflowOutline, tab: str, /, **context: Any) -> Response:
    run = outline.info
    if "digest" not in context:
        context["digest"] = await causes.digest_of(q, run.workflow_id)
        context["costs"] = await q.tree_costs([run.workflow_id], cap=1)
    if run.workflow_id not in context["costs"]:
        raise WorkflowNotFound(run.workflow_id)
    return await page(
        q,
        request,
        f"run_{tab}.html",
        outline=outline,
        run=run,
        tab=tab,
        is_function=outline.steps[0].kind == "function",
        in_usd=context["costs"][run.workflow_id].in_usd,
        mismatch=causes.mismatch(run.stalled_reason),
        **context,
    )


async def _outline(q: Queuety, request: Request) -> WorkflowOutline:
    return await q.workflow_outline(request.path_params["id"])


async def overview(q: Queuety, request: Request) -> Response:
    query, outline = RunQuery.of(request), await _outline(q, request)
    run, run_id = outline.info, outline.info.workflow_id
    recent = await q.recent_events(run_id, before=query.before, limit=_ROWS)
    digest = await causes.digest_of(q, run_id)
    opened = await q.open_gates(run_id, limit=gates.A_PAGE) if outline.gates else []
    family = await q.workflow_children(run_id, after=query.after)
    costs = await q.tree_costs([run_id, *(each.workflow_id for each in family.runs)])
    pending = [] if query.before else outline.pending
    return await _run_page(
        q,
        request,
        outline,
        "overview",
        query=query,
        recent=recent,
        digest=digest,
        costs=costs,
        cards=[await gates.card(q, gate) for gate in opened],
        fatal=causes.fatal_attempts(run, digest),
        failed_children=await causes.among_children(q, run_id) if family.runs else [],
        graph=graph.draw(outline, digest.moves if digest else {}),
        waterfall=waterfall.draw(recent.events, pending, outline, digest, datetime.now(UTC)),
        family=family,
        branches=tree.arrange(run_id, [each for each in family.runs if each.workflow_id in costs]),
    )


async def calls(q: Queuety, request: Request) -> Response:
    query, outline = CallsQuery.of(request), await _outline(q, request)
    found = await q.workflow_calls(outline.info.workflow_id, before=query.before, limit=_CALLS + 1)
    return await _run_page(q, request, outline, "calls", query=query, calls=found[-_CALLS:], more=len(found) > _CALLS)


async def history(q: Queuety, request: Request) -> Response:
    query, outline = RunQuery.of(request), await _outline(q, request)
    recent = await q.recent_events(outline.info.workflow_id, before=query.before, limit=_ROWS)
    return await _run_page(q, request, outline, "history", query=query, recent=recent)


async def state(q: Queuety, request: Request) -> Response:
    outline = await _outline(q, request)
    excerpt = await q.state_excerpt(outline.info.workflow_id, limit=_ROWS)
    return await _run_page(q, request, outline, "state", state=excerpt, most=_ROWS)


async def output(q: Queuety, request: Request) -> Response:
    query, outline = OutputQuery.of(request), await _outline(q, request)
    found = await q.workflow_output(outline.info.workflow_id, after=query.after)
    attempts = [(each, transcript.passages(each.chunks)) for each in found.attempts]
    return await _run_page(q, request, outline, "output", query=query, attempts=attempts, after=found.after)


async def _artifact(q: Queuety, run_id: int, key: str) -> Artifact:
    artifact = await q.workflow_artifact(run_id, key)
    if artifact is None:
        raise HTTPException(404, f"Workflow {run_id} has no artifact {key!r:.80}.")
    return artifact


async def artifacts(q: Queuety, request: Request) -> Response:
    query, outline = RunQuery.of(request), await _outline(q, request)
    run_id = outline.info.workflow_id
    listed = await q.workflow_artifacts(run_id)
    chosen = next((each for each in listed if each.key == query.key), None)
    readable = chosen and chosen.format != "bytes" and chosen.size <= 1_000_000
    return await _run_page(
        q,
        request,
        outline,
        "artifacts",
        query=query,
        artifacts=listed[query.skip : query.skip + _ROWS],
        more=len(listed) > query.skip + _ROWS,
        chosen=chosen,
        preview=await _artifact(q, run_id, chosen.key) if chosen and readable else None,
    )


def _attachment(content: bytes, name: str) -> Response:
    """Always a download of no known type, so that a browser never renders it."""
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}"}
    return Response(content, headers=headers, media_type="application/octet-stream")


async def download(q: Queuety, request: Request) -> Response:
    artifact = await _artifact(q, request.path_params["id"], RunQuery.of(request).key or "")
    content = to_json(artifact.content) if artifact.format == "json" else artifact.content
    return _attachment(content.encode() if isinstance(content, str) else content, artifact.key)


async def whole_state(q: Queuety, request: Request) -> Response:
    run = await q.workflow_status(request.path_params["id"])
    if run is None:
        raise WorkflowNotFound(request.path_params["id"])
    return _attachment(to_json(run.state), f"run-{run.workflow_id}-state.json")
