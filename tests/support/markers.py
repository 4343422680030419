"""A marker in every place that a user's value can reach, in every kind of run, and a search of the stored bytes for it.

Each value is the marker, a dash and the name of its place, so a search says which places it found. This module
also imports on release 0.1, where there are no tasks or workflow functions.
"""

import asyncio
import re
import sys
from urllib.parse import parse_qs, urlsplit

import queuety_async
from queuety_async import NonRetryable, Queuety, handler

HAS_FUNCTIONS = hasattr(queuety_async, "workflow")
PLACES = {
    *("payload", "output", "private", "bulk", "item", "branch", "signal", "unconsumed", "approval", "input"),
    *("once", "chunk", "artifact", "blob", "metadata", "progress", "request", "decision", "dispatched"),
    *("error", "undo", "child", "event", "job", "link", "fork", "replay", "schedule"),
}
if HAS_FUNCTIONS:
    PLACES |= {"argument", "call", "result", "attribute", "published", "emitted", "asked", "answer", "misfit"}
    PLACES |= {"received", "restart", "callee", "task"}
WEBHOOK = "markers"
"""The subscription that `plant` adds. Its messages stay undelivered, in a paused queue."""


def _marked(state, place):
    """No code holds the marker: a payload brings it."""
    return f"{state['given'].rpartition('-')[0]}-{place}"


@handler(name="markers.give")
async def give(state):
    return {"output": _marked(state, "output"), "_private": _marked(state, "private")}


@handler(name="markers.bulky")
async def bulky(state):
    """Enough to fill overflow pages, and to make the journal take a snapshot."""
    n = state.get("n", 0) + 1
    return {"n": n, "bulk": f"{n} {_marked(state, 'bulk')} " * 400}


@handler(name="markers.branch")
async def branch(state, item):
    return [item, _marked(state, "branch")]


@handler(name="markers.agent")
async def agent(state, ctx):
    await ctx.once("model", _marked, state, "once")
    await ctx.emit({"text": _marked(state, "chunk")})
    await ctx.put_artifact("text", _marked(state, "artifact"), metadata={"about": _marked(state, "metadata")})
    await ctx.put_artifact("bytes", b"\0" + _marked(state, "blob").encode() + b"\0")
    await ctx.progress(1, 2, _marked(state, "progress"))
    await Queuety.dispatch(give, {"given": _marked(state, "dispatched")})
    await ctx.wait_for_decision("answered")
    await ctx.wait_for_decision("open", {"about": _marked(state, "request")})


@handler(name="markers.broken")
async def broken(state):
    raise NonRetryable(_marked(state, "error"))


@handler(name="markers.undo")
async def undo(state):
    raise NonRetryable(_marked(state, "undo"))


def _flow(name):
    return Queuety.workflow(f"markers.{name}")


_STEPS = _flow("steps").then(give).for_each("items", branch, "all").parallel([bulky, give])
_LOOP = _flow("loop").then(bulky).repeat_until("markers.bulky", "n", 8, max_iterations=9)
_GATES = _flow("gates").wait_for_signal("go").wait_for_approval().wait_for_input().wait_for_signal("never")
_SAGA = _flow("saga").then(give).compensate_with(undo).then(broken).compensate_on_failure()
_CHILD = _flow("child").run_workflow(_flow("nested").then(give), "inner").wait_for_signal("never")
_FAMILY = _flow("family").start_workflows("kids", _CHILD)
_MACHINE = Queuety.machine("markers.machine").state("a").action(give).on("go", "b").state("b").on("go", "a")

if HAS_FUNCTIONS:
    from queuety_async import durable, task, workflow

    class Declined(Exception):
        def __init__(self, card=None):
            self.card = card

    @task(name="markers.echo")
    async def echo(given: str) -> str:
        return _marked({"given": given}, "result")

    @task(name="markers.decline", max_attempts=1)
    async def decline(given: str) -> None:
        raise Declined(_marked({"given": given}, "attribute"))

    @workflow(name="markers.callee")
    async def callee(given: str) -> str:
        return await echo(given)

    @workflow(name="markers.function")
    async def function(given: str, again: bool = True) -> None:
        def marked(place):
            return _marked({"given": given}, place)

        if again:
            durable.restart(marked("restart"), again=False)
        await asyncio.gather(echo(marked("call")), decline(given), callee(marked("callee")), return_exceptions=True)
        durable.emit(marked("emitted"))
        await durable.input(marked("asked"))
        await durable.receive("number", int)
        durable.publish("heard", [await durable.receive("text"), marked("published")])
        await durable.receive("never")


async def _until_parked(q, run):
    await q.wait_for_status(run, "waiting_for_signal")


async def _plant_functions(q, marker, options):
    done = await q.dispatch(echo, {"given": f"{marker}-task"}, **options)
    run = await q.dispatch(function, {"given": f"{marker}-argument"}, **options)
    await _until_parked(q, run)
    await q.submit_workflow_input(run, f"{marker}-answer")
    for name, data in (("number", f"{marker}-misfit"), ("number", 1), ("text", f"{marker}-received")):
        await q.signal(run, name, data)
    await q.get_run(run).value("heard")
    await q.result(done)
    return [done, run]


async def plant(q, marker, **options):
    """Leave finished, failed and parked runs at rest on a worker `q`, and return the ids of those without a parent.

    `marker` is letters and digits. `options`, such as `tags`, go to every dispatch. Also left are the subscription
    `WEBHOOK` with its messages, and a schedule whose name is `schedule_of(ids)`.
    """
    await q.queues.pause(WEBHOOK)
    await q.webhooks.add(WEBHOOK, "http://127.0.0.1/never-sent", queue=WEBHOOK, events=["failed", "gate_opened"])
    payload = {"given": f"{marker}-payload"}

    async def start(target, **more):
        return await q.dispatch(target, payload | more, **options)

    steps = await start(_STEPS, items=[f"{marker}-item"] * 2)
    family = await start(_FAMILY, kids=[{"kid": f"{marker}-child"}])
    jobs = [(give, {"given": f"{marker}-job"}), (broken, payload)]
    ended = [steps, family, await start(_LOOP), await start(_SAGA), await start(broken)]
    ended.append(await q.create_batch(jobs, allow_failures=True, **options))
    last = await q.chain([(give, {"given": f"{marker}-link"})] * 2, **options)
    ended += [last - 1, last]
    parked = gates, asking, machine = [await start(each) for each in (_GATES, agent, _MACHINE)]
    for run in ended:
        await q.wait_for_status(run)
    for run in (*parked, *(await q.result(family))["started_workflow_ids"]):
        await _until_parked(q, run)
    await q.signal(gates, "other", f"{marker}-unconsumed")
    await q.signal(gates, "go", {"signal": f"{marker}-signal"})
    await q.approve_workflow(gates, f"{marker}-approval")
    await q.submit_workflow_input(gates, f"{marker}-input")
    await q.approve_workflow(asking, f"{marker}-decision")
    await q.machine_event(machine, "go", {"event": f"{marker}-event"})
    parked.append(await q.fork_workflow(gates, state={"fork": f"{marker}-fork"}))
    export = await q.export_workflow(steps)
    export["state"]["replay"] = f"{marker}-replay"
    ids = [*ended, *parked, await q.replay_workflow(export)]
    await _until_parked(q, asking)
    await q.schedules.add(schedule_of(ids), give, {"given": f"{marker}-schedule"}, every=10**8)
    return [*ids, *(await _plant_functions(q, marker, options) if HAS_FUNCTIONS else ())]


def schedule_of(ids):
    return f"markers.{ids[0]}"


_PRINT_FILES = """
import pathlib, sys
for path in pathlib.Path(sys.argv[1]).parent.glob(pathlib.Path(sys.argv[1]).name + "*"):
    sys.stdout.buffer.write(path.read_bytes() if path.is_file() else b"")
"""


async def _stored_bytes(database, cluster):
    if database.startswith("postgresql"):
        url = urlsplit(database)
        schema = parse_qs(url.query).get("schema", ["public"])[0]
        dump = await asyncio.to_thread(cluster.dump, schema, url.path[1:])
        return dump.encode() + b" ".join(map(bytes.fromhex, re.findall(r"\\\\x((?:[0-9a-f]{2})+)", dump)))
    # In another process: closing the file here would drop this process's locks on it.
    reader = await asyncio.create_subprocess_exec(sys.executable, "-Sc", _PRINT_FILES, database, stdout=-1)
    return (await reader.communicate())[0]


async def found(database, marker, cluster=None):
    """The places whose marker is in SQLite's files, or in a `pg_dump` of the `cluster`. A torn one counts as `"?"`."""
    names = re.findall(rf"{marker}-?([a-z]*)".encode(), await _stored_bytes(database, cluster))
    return {name if name in PLACES else "?" for name in map(bytes.decode, names)}
