"""Running a `DurableAgent` as the one step of a capped workflow."""

from aiohttp import web

from queuety_async import handler


async def start(q, durable, prompt="Hello", *, cap=1_000_000, **options):
    @handler(backoff=0)
    async def ask(state, ctx):
        return {"output": (await durable.run(ctx, prompt, **options)).output}

    return await q.dispatch(q.workflow("w").then(ask, cost_units=0), limits={"max_cost_units": cap})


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
