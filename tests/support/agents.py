"""Running a `DurableAgent` or a metered client as the one step of a capped workflow."""

import inspect

from aiohttp import web

from queuety_async import handler, usd

DOLLAR = usd(1)


async def start(q, durable, prompt="Hello", *, cap=1_000_000, **options):
    @handler(backoff=0)
    async def ask(state, ctx):
        return {"output": (await durable.run(ctx, prompt, **options)).output}

    return await q.dispatch(q.workflow("w").then(ask, cost_units=0), limits={"max_cost_units": cap})


async def start_calling(q, call, *, cap=DOLLAR, **options):
    """`call(ctx)` is the step. A named plain function runs in a thread."""

    def blocking(state, ctx):
        return {"output": call(ctx)}

    async def awaiting(state, ctx):
        return {"output": await call(ctx)}

    is_async = inspect.iscoroutinefunction(call) or call.__name__ == "<lambda>"
    flow = q.workflow("w").then(handler(backoff=0)(awaiting if is_async else blocking), cost_units=0)
    return await q.dispatch(flow, limits={} if cap is None else {"max_cost_units": cap}, **options)


async def output(q, run):
    return (await q.result(run, timeout=60))["output"]


async def spent(q, run):
    return (await q.workflow_status(run)).budget["cost_units"]


async def next_gate(q, run):
    status = await q.wait_for_status(run, "waiting_for_signal", timeout=60)
    assert status.error is None
    return status.wait_details["request"]


def refusal(status, **headers):
    async def refuse(request):
        return web.json_response({"error": {"message": "No."}}, status=status, headers=headers)

    return refuse
