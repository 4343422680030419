"""The pages about many runs."""

from __future__ import annotations

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from queuety_async import GateInfo, Queuety, RecentEvents, WorkflowNotFound
from queuety_async.dashboard import charts, queries, rendering
from queuety_async.dashboard.rendering import page

RUNS_A_PAGE = 50
GATES_A_PAGE = 10


async def runs(q: Queuety, request: Request) -> Response:
    query = queries.RunsQuery.of(request)
    found = await q.list_workflows(query.status, query.name, RUNS_A_PAGE + 1, query.before, brief=True)
    return await page(
        q,
        request,
        "runs.html",
        query=query,
        runs=found[:RUNS_A_PAGE],
        more=len(found) > RUNS_A_PAGE,
        counts=await q.count_workflows(cap=rendering.COUNT_CAP),
        names=await q.workflow_names(),
    )


async def find(q: Queuety, request: Request) -> Response:
    run_id = int(queries.FindQuery.of(request).id.strip().removeprefix("#"))
    return RedirectResponse(rendering.link(request, f"/runs/{run_id}"), 303)


async def lead_up(q: Queuety, gate: GateInfo) -> RecentEvents | None:
    """The transition just before a gate step, which is usually what there is to decide about."""
    if gate.request is not None:
        return None
    try:
        recent = await q.recent_events(gate.workflow_id, limit=2)
    except WorkflowNotFound:
        return None
    events = recent.events
    # Checked against the token: the run may have moved on to another draft since the gate was read.
    is_ours = len(events) == 2 and events[1].details.get("token") == gate.token
    return recent if is_ours and (events[0].changes or events[0].appended) else None


async def inbox(q: Queuety, request: Request) -> Response:
    skip = queries.InboxQuery.of(request).skip
    found = await q.open_gates(limit=GATES_A_PAGE + 1, skip=skip)
    gates = [(gate, await lead_up(q, gate)) for gate in found[:GATES_A_PAGE]]
    more = len(found) > GATES_A_PAGE
    return await page(q, request, "inbox.html", gates=gates, skip=skip, more=more, deepest=queries.DEEPEST_GATE)


async def metrics(q: Queuety, request: Request) -> Response:
    query = queries.MetricsQuery.of(request)
    activity = await q.handler_activity(queries.WINDOWS[query.window])
    chosen = activity.handlers.get(query.handler) if query.handler else activity.overall
    busiest = sorted(activity.handlers.items(), key=lambda item: -item[1].total.succeeded - item[1].total.failed)
    return await page(
        q,
        request,
        "metrics.html",
        query=query,
        windows=queries.WINDOWS,
        activity=activity,
        total=chosen and chosen.total,
        charts=charts.of(activity, chosen) if chosen and activity.handlers else [],
        handlers=[(name, each.total, charts.sparkline(each)) for name, each in busiest[:100]],
    )


async def queues(q: Queuety, request: Request) -> Response:
    return await page(q, request, "queues.html", queues=await q.queues.stats(cap=rendering.COUNT_CAP))


async def workers(q: Queuety, request: Request) -> Response:
    return await page(q, request, "workers.html", workers=await q.workers())


async def schedules(q: Queuety, request: Request) -> Response:
    return await page(q, request, "schedules.html", schedules=await q.schedules.list())


async def asset(q: Queuety, request: Request) -> Response:
    if request.path_params["name"] not in rendering.ASSETS:
        raise HTTPException(404, "There is no such file.")
    content, media_type = rendering.ASSETS[request.path_params["name"]]
    # Pages ask for an asset by the hash of its content.
    return Response(content, headers={"Cache-Control": "private, max-age=86400"}, media_type=media_type)
