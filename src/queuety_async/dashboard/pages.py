"""The pages about many runs."""

from __future__ import annotations

import contextlib
import re

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from queuety_async import QueueStats, Queuety, WorkflowNotFound
from queuety_async.dashboard import charts, gates, queries, rendering, spending
from queuety_async.dashboard.rendering import page

RUNS_A_PAGE = 50


async def runs(q: Queuety, request: Request) -> Response:
    query = queries.RunsQuery.of(request)
    found = await q.list_workflows(limit=RUNS_A_PAGE + 1, before=query.before, brief=True, **query.filters())
    costs = await q.tree_costs(run.workflow_id for run in found[:RUNS_A_PAGE])
    of_any_status = query.model_copy(update={"status": None}).filters()
    return await page(
        q,
        request,
        "runs.html",
        query=query,
        runs=[run for run in found if run.workflow_id in costs],
        costs=costs,
        more=len(found) > RUNS_A_PAGE,
        counts=await q.count_workflows(cap=rendering.COUNT_CAP, **of_any_status),
        names=await q.workflow_names(),
    )


async def failures(q: Queuety, request: Request) -> Response:
    query = queries.Search.of(request).model_copy(update={"status": None})
    groups = await q.failure_groups(limit=RUNS_A_PAGE + 1, **query.filters())
    more, names = len(groups) > RUNS_A_PAGE, await q.workflow_names()
    return await page(q, request, "failures.html", query=query, groups=groups[:RUNS_A_PAGE], more=more, names=names)


async def _place_of(q: Queuety, typed: str) -> str:
    """The run with this id, or else with this key, or else the runs whose keys begin so."""
    if number := re.fullmatch(r"#?([0-9]{1,19})", typed):
        with contextlib.suppress(WorkflowNotFound):
            return f"/runs/{(await q.workflow_outline(int(number[1]))).info.workflow_id}"
    if run := await q.find(typed):
        return f"/runs/{run.id}"
    return f"/runs/{number[1]}" if number else rendering.address("/", key_prefix=typed)


async def find(q: Queuety, request: Request) -> Response:
    place = await _place_of(q, queries.FindQuery.of(request).id.strip())
    return RedirectResponse(rendering.link(request, place), 303)


async def inbox(q: Queuety, request: Request) -> Response:
    skip = queries.InboxQuery.of(request).skip
    found = await q.open_gates(limit=gates.A_PAGE + 1, skip=skip)
    if skip and not found:  # Those of this page have been answered, but earlier ones may not.
        skip, found = 0, await q.open_gates(limit=gates.A_PAGE + 1)
    signalled = await q.count_workflows(cap=rendering.COUNT_CAP, status="waiting_for_signal") if not found else {}
    return await page(
        q,
        request,
        "inbox.html",
        cards=[await gates.card(q, gate) for gate in found[: gates.A_PAGE]],
        skip=skip,
        more=len(found) > gates.A_PAGE,
        deepest=queries.DEEPEST_GATE,
        counted_to=rendering.GATES_COUNTED,
        gated_runs=await q.count_gated_workflows(cap=rendering.COUNT_CAP),
        signalled=sum(signalled.values()),
    )


async def metrics(q: Queuety, request: Request) -> Response:
    query = queries.MetricsQuery.of(request)
    activity = await q.handler_activity(queries.WINDOWS[query.window], buckets_of=[*filter(None, [query.handler])])
    chosen = activity.handlers.get(query.handler) if query.handler else activity.overall
    in_usd = spending.shown_in_usd(query.unit, await spending.units_in_use(q))
    busiest = sorted(activity.handlers.items(), key=lambda item: -item[1].total.succeeded - item[1].total.failed)
    return await page(
        q,
        request,
        "metrics.html",
        query=query,
        windows=queries.WINDOWS,
        activity=activity,
        total=chosen and chosen.total,
        in_usd=in_usd,
        charts=charts.of(activity, chosen, in_usd) if chosen and activity.handlers else [],
        handlers=[(name, each.total, charts.sparkline(each)) for name, each in busiest[:100]],
    )


async def queues(q: Queuety, request: Request) -> Response:
    served = {"default", *(name for worker in await q.workers() for name in worker.queues or ())}
    stats = {each.name: each for each in await q.queues.stats(cap=rendering.COUNT_CAP)}
    idle = {name: QueueStats(name=name) for name in sorted({*served, *stats})}
    return await page(q, request, "queues.html", queues=[*(idle | stats).values()], idle=idle)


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
