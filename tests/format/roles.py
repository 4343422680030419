"""What processes of release 0.1 do in `test_release.py`. This imports on either release."""

import asyncio
import contextlib
import json
import sys
import uuid

import asyncpg

import queuety_async
from format import flows, story
from format.flows import add, broken, flow, undo
from queuety_async import Queuety, QueuetyError, handler
from queuety_async.testing import MemoryQueuety
from support import markers


@handler(name="format.listen")
async def listen(state, ctx):
    before = await ctx.once("before", lambda: {"writing": ctx.deps["writing"]})
    if not ctx.chunks:
        await ctx.emit({"said": "é"})
        await ctx.progress(1, 2, "half")
    return {"before": before, "heard": await ctx.wait_for_signal("hear", "word")}


@handler(name="format.paying")
async def paying(state, ctx):
    """Killed after it has paid."""
    paid = await ctx.once("pay", lambda: [ctx.deps["writing"], ctx.idempotency_key])
    if ctx.deps["writing"]:
        await asyncio.Event().wait()
    return {"paid_while_writing": paid[0], "same_key": paid[1] == ctx.idempotency_key}


@handler(name="format.rated", rate_limit=(1, 3600))
async def rated(state):
    return {"rated": True}


@handler(name="format.bulky")
async def bulky(state):
    return {"n": state.get("n", 0) + 1, "text": f"{state.get('n')} é " * 400}


MORE = {
    "signal": (flow("signal").wait_for_signal("go").then(add), {}),
    "listening": (flow("listening").then(listen), {}),
    "paying": (flow("paying").then(add).then(paying), {}),
    "compensated": (
        flow("compensated").then(add).compensate_with(undo).then(broken).compensate_on_failure(),
        {"final": True},
    ),
    "snapshots": (flow("snapshots").then(bulky).repeat_until("format.bulky", "n", 30, max_iterations=40), {}),
    "hooked": (flow("hooked").then(add), {}),
}
EMITTED = ("agent", "listening")
"""The unfinished runs that have a chunk."""


async def report(q):
    """All that the API says of each run, and of what they share, as JSON."""

    def plain(models):
        return [model.model_dump(mode="json") for model in models]

    runs = {}
    for listed in await q.list_workflows(limit=200):
        run = listed.workflow_id
        info = await q.workflow_status(run)
        async with q.stream(run, events=bool(info.ended_at)) as stream:
            if info.ended_at:
                chunks = [chunk async for chunk in stream]
            else:
                chunks = [await anext(stream)] if info.idempotency_key in EMITTED else []
        runs[str(run)] = {
            # The reason depends on which workers are alive.
            "status": info.model_dump(mode="json", exclude={"stalled_reason"}),
            "timeline": plain(await q.workflow_timeline(run)),
            "stream": plain(chunks),
            "export": await q.export_workflow(run),
            "artifacts": plain(await q.workflow_artifacts(run)),
        }
    shared = {
        "schedules": q.schedules.list,
        "webhooks": q.webhooks.list,
        "queues": q.queues.stats,
        "gates": q.open_gates,
    }
    return {"runs": runs, **{name: plain(await ask()) for name, ask in shared.items()}}


async def fill(database, url, secret):
    """Leaves runs in every state, prints its report, and waits to be killed."""
    deps = {"writing": True, "undone": []}
    async with MemoryQueuety(database, deps=deps, now=flows.WRITTEN_AT, lease=0.5) as q:
        await q.webhooks.add("hook", url, secret=secret, workflows=["hooked"], backoff=3600)
        await q.queues.set_budget("dear", 2, per=3600)
        ids = {name: await q.dispatch(*run, idempotency_key=name) for name, run in MORE.items()}
        awaiting = flow("awaiting").wait_for_workflow("other", "theirs")
        await q.dispatch(awaiting, {"other": ids["signal"]}, idempotency_key="awaiting")
        await q.dispatch(MORE["signal"][0], unique="only", idempotency_key="unique")
        await q.chain([add, broken, add], idempotency_key="chain")
        for turn in ("first", "second"):
            await q.dispatch(rated, idempotency_key=f"{turn} rated")
            await q.dispatch(add, queue="dear", idempotency_key=f"{turn} dear")
        await q.result(ids["snapshots"])
        await story.begin(q)
        while not any(event.kind == "attempt" for event in await _delivery_timeline(q)):
            await asyncio.sleep(0.01)
        print(json.dumps(await report(q)))
        await asyncio.Event().wait()


async def _delivery_timeline(q):
    (delivery,) = await q.list_workflows(name="queuety.webhook")
    return await q.workflow_timeline(delivery.workflow_id)


async def plant(database, *names):
    async with Queuety(database) as q:
        print(json.dumps([await markers.plant(q, marker) for marker in names]))


def _be_impatient():
    """Or each refused call would wait 10 seconds for the database to come back."""
    sys.modules["queuety_async.store.writer"].PATIENCE = 0


def _new_name():
    return uuid.uuid4().hex


async def _told():
    await asyncio.to_thread(input)


@handler(name="format.held")
async def held(ctx):
    if ctx.deps["writing"]:
        print("holding")
        await _told()
    return {"by_release": ctx.deps["writing"]}


async def worker(database):
    """Holds a run until it is told to go on, and prints what became of its result."""
    async with Queuety(database, deps={"writing": True}, lease=1) as q:
        run = await q.dispatch(held)
        done = asyncio.ensure_future(q.result(run))
        while not q._engine.writer.fault and not done.done():
            await asyncio.sleep(0.02)
        print("refused" if q._engine.writer.fault else done.result())
        await asyncio.Event().wait()


async def client(database):
    """Each time that it is told to, writes in every way, and prints the names of the calls that went through."""
    _be_impatient()
    async with Queuety(database, worker=False) as q:
        run = await q.dispatch(MORE["signal"][0])
        calls = {
            "dispatch": lambda: q.dispatch(add),
            "new definition": lambda: q.dispatch(flow(_new_name()).then(add)),
            "signal": lambda: q.signal(run, "other"),
            "pause": lambda: q.queues.pause(_new_name()),
            "schedule": lambda: q.schedules.add(_new_name(), add, every=3600),
        }
        if database.startswith("postgresql"):
            connection = await asyncpg.connect(database.partition("?")[0])
            calls["connection"] = lambda: q.dispatch(add, connection=connection)
        while True:
            passed = []
            for name, call in calls.items():
                with contextlib.suppress(QueuetyError):
                    await call()
                    passed.append(name)
            print(json.dumps(passed))
            await _told()


async def transaction(database):
    """Dispatches in a transaction that it commits when it is told to."""
    connection = await asyncpg.connect(database.partition("?")[0])
    async with Queuety(database, worker=False) as q, connection.transaction():
        print(await q.dispatch(add, connection=connection))
        await _told()


if __name__ == "__main__":
    print(queuety_async.__file__)
    asyncio.run(globals()[sys.argv[1]](*sys.argv[2:]))
