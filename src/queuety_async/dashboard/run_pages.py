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
from queuety_async.dashboard import graph, pages, tree, waterfall
from queuety_async.dashboard.queries import RunQuery
from queuety_async.dashboard.rendering import page

_CHUNKS = 1000
_ROWS = 100


async def _run_page(q: Queuety, request: Request, outline: WorkflowOutline, tab: str, /, **context: Any) -> Response:
    return await page(q, request, f"run_{tab}.html", outline=outline, run=outline.info, tab=tab, **context)


async def _outline(q: Queuety, request: Request) -> WorkflowOutline:
    return await q.workflow_outline(request.path_params["id"])


async def overview(q: Queuety, request: Request) -> Response:
    query, outline = RunQuery.of(request), await _outline(q, request)
    run = outline.info
    recent = await q.recent_events(run.workflow_id, before=query.before, limit=_ROWS)
    gates = await q.open_gates(run.workflow_id, limit=pages.GATES_A_PAGE) if outline.gates else []
    family = await q.workflow_children(run.workflow_id, after=query.after)
    errors = [event.details["error"] for event in recent.events if event.kind == "attempt" and event.details["error"]]
    # A run that failed on a budget or a wait has no traceback, whatever its attempts raised before.
    traceback = errors[-1]["traceback"] if errors and run.error and errors[-1]["message"] in run.error.message else None
    return await _run_page(
        q,
        request,
        outline,
        "overview",
        query=query,
        recent=recent,
        gates=[(gate, await pages.lead_up(q, gate)) for gate in gates],
        traceback=traceback,
        graph=graph.draw(outline, recent.events),
        waterfall=waterfall.draw(recent.events, [] if query.before else outline.pending, run, datetime.now(UTC)),
        family=family,
        branches=tree.arrange(run.workflow_id, family.runs),
    )


async def history(q: Queuety, request: Request) -> Response:
    query, outline = RunQuery.of(request), await _outline(q, request)
    recent = await q.recent_events(outline.info.workflow_id, before=query.before, limit=_ROWS)
    return await _run_page(q, request, outline, "history", query=query, recent=recent)


async def state(q: Queuety, request: Request) -> Response:
    outline = await _outline(q, request)
    excerpt = await q.state_excerpt(outline.info.workflow_id, limit=_ROWS)
    return await _run_page(q, request, outline, "state", state=excerpt, most=_ROWS)


async def output(q: Queuety, request: Request) -> Response:
    query, outline = RunQuery.of(request), await _outline(q, request)
    recent = await q.recent_events(outline.info.workflow_id, before=query.before, limit=_CHUNKS, chunks=True)
    streams: dict[tuple[Any, ...], list[Any]] = {}
    for event in recent.events:
        place = tuple(event.details[name] for name in ("step", "visit", "branch", "attempt"))
        streams.setdefault(place, []).extend(event.details["chunks"])
    texts = {place: _joined(chunks) for place, chunks in streams.items()}
    return await _run_page(q, request, outline, "output", query=query, recent=recent, streams=texts)


def _joined(chunks: list[Any]) -> str:
    """Text runs on, and so does each response of a `DurableAgent`. Any other chunk gets a line of its own."""
    lines: list[list[str]] = []
    last: object = None
    for chunk in chunks:
        match chunk:
            case str(text):
                source: object = str
            case {"request": str(source), "index": int(index), "text": str(text)} if len(chunk) == 3:
                last = last if index else None
            case _:
                source, text = object(), to_json(chunk).decode()
        if source != last:
            lines.append([])
        lines[-1].append(text)
        last = source
    return "\n".join(map("".join, lines))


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
