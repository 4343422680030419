import asyncio
import base64
import contextlib
import re
import sqlite3

import pytest

from dashboard.visiting import act, listed, read, settled
from queuety_async import Queuety, handler
from queuety_async.dashboard import create_app

TABS = ("", "/history", "/calls", "/state", "/output", "/artifacts")


@handler(name="pages.work", cost_units=3)
async def work(state):
    return {"worked": state.get("input", True)}


async def token_on(web, path):
    return re.search(r'name="gate" value="(.*?)"', (await web.get(path)).text)[1]


async def test_runs_are_filtered_and_paged_without_gap_or_repeat(q, web):
    parked = await q.dispatch_many(Queuety.workflow("a & b").wait_for_signal("go"), [{}] * 60)
    done = await settled(q, work)

    assert await listed(web, "/?name=&status=") == [done, *reversed(parked)]
    assert await listed(web, "/?name=a+%26+b") == await listed(web, "/?status=waiting_for_signal") == parked[::-1]
    assert await listed(web, "/?status=completed") == [done]
    assert await listed(web, "/?status=completed&name=a+%26+b") == []
    assert "Awaiting signal 60" in await read(web, "/")


async def test_a_run_shows_its_attempts_changes_budgets_and_tree(q, web):
    @handler(backoff=0)
    async def flaky(ctx):
        if ctx.attempt == 1:
            raise OSError("the line dropped")
        await ctx.charge(20)
        return {"items": [{"leaves": [1, 2]}]}

    leaf = Queuety.workflow("leaf").then(work)
    middle = Queuety.workflow("middle").then(work).start_agents("leaves", leaf).wait_for_agents()
    root = Queuety.workflow("root").max_cost_units(50).max_tree_cost_units(90).then(flaky, "plan")
    run_id = await settled(q, root.start_agents("items", middle).wait_for_agents())
    page = await read(web, f"/runs/{run_id}")
    assert "Cost 21 of 50 Tree cost 30 of 90" in page
    assert re.search(r"plan failed .*Traceback .*OSError: the line dropped plan attempt 2 .*? 21 From", page)
    assert '= items [{"leaves":[1,2]}]' in page
    assert "Started runs 3 runs" in page
    assert re.search(r"middle #\d+ Completed .*? 3 9 leaf #\d+ Completed .*? 3 3 leaf", page)


async def test_every_page_renders_every_kind_of_run(q, web):
    undoing, release = asyncio.Event(), asyncio.Event()

    @handler(backoff=600)
    async def fail():
        raise OSError("later")

    @handler
    async def undo():
        undoing.set()
        await release.wait()

    flow = Queuety.workflow("w")
    machine = Queuety.machine("door").state("shut").on("open", "open").on("knock", "shut")
    ids = [
        await q.dispatch(fail),
        await q.dispatch("pages.nobody_has_this"),
        await q.dispatch(work, delay=600),
        await q.dispatch(flow.must_complete_within(600).run_workflow(flow.wait_for_signals(["a", "b"]))),
        await q.create_batch([work, work]),
        await settled(q, flow.parallel([work]).for_each("items", work).delay(600), {"items": [1, 2]}),
        await settled(q, flow.wait_for_signal("never", timeout=0)),
        await settled(q, machine.state("open", terminal="completed")),
        await settled(q, flow.then(work).compensate_with(undo).wait_for_approval()),
    ]
    await q.machine_event(ids[-2], "knock")
    await q.cancel_workflow(ids[-1])
    await undoing.wait()
    for run_id in ids:
        for tab in TABS:
            assert f"#{run_id}" in await read(web, f"/runs/{run_id}{tab}")
    assert "No live worker has the handler 'pages.nobody_has_this'" in await read(web, f"/runs/{ids[1]}")
    assert "No gate is open" in await read(web, "/inbox")
    assert "pages.work" in await read(web, "/metrics?window=5m&handler=pages.work")
    assert "No attempts in this window" in await read(web, "/metrics?handler=unknown")
    release.set()


async def test_a_run_shows_its_progress_and_failed_cleanups(q, web):
    reported, release = asyncio.Semaphore(0), asyncio.Event()

    @handler
    async def report(ctx):
        with pytest.raises(ValueError, match="Invalid progress: done"):
            await ctx.progress("reading")
        await ctx.progress(412, 1000, "reading")
        reported.release()
        await release.wait()

    @handler
    async def load(state, item):
        if item:
            reported.release()
            await release.wait()

    @handler(name="pages.undo", max_attempts=1)
    async def undo():
        raise OSError("no refund")

    job = await q.dispatch(report)
    fan = await q.dispatch(Queuety.workflow("w").for_each("items", load, concurrency=1), {"items": [0, 0, 1, 1]})
    await asyncio.gather(reported.acquire(), reported.acquire())
    assert "Progress 412 of 1,000 · reading" in await read(web, f"/runs/{job}")
    assert "Progress 2 of 4" in await read(web, f"/runs/{fan}")
    release.set()
    saga = await settled(q, Queuety.workflow("w").then(work).compensate_with(undo).wait_for_approval())
    await q.cancel_workflow(saga)
    await q.wait_for_status(saga)
    assert "Cleanup failed pages.undo OSError: no refund" in await read(web, f"/runs/{saga}")


async def test_output_and_artifacts_are_shown_and_downloads_are_never_rendered(q, web):
    contents = {"page.html": "<p>é</p>", 'a/"b"': b"\x00\xff", "data": {"n": 1}}

    @handler
    async def produce(ctx):
        for chunk in ("Hel", "lo", {"tool": "search"}):
            await ctx.emit(chunk)
        for index, text in ((0, "Cu"), (0, "Wh"), (1, "ole")):
            await ctx.emit({"request": "agent:0", "index": index, "text": text})
        for key, content in contents.items():
            await ctx.put_artifact(key, content)

    run_id = await settled(q, produce, {"shown": 1, "_private": "hunter2"})
    assert 'Hello {"tool":"search"} This response was cut off, and asked for again: Cu Whole' in await read(
        web, f"/runs/{run_id}/output"
    )
    assert "<p>é</p>" in await read(web, f"/runs/{run_id}/artifacts?key=page.html")
    for key, content in zip(contents, ("<p>é</p>".encode(), b"\x00\xff", b'{"n":1}'), strict=True):
        response = await web.get(f"/runs/{run_id}/artifact", params={"key": key})
        assert (response.content, response.headers["content-type"]) == (content, "application/octet-stream")
        assert re.fullmatch(r"attachment; filename\*=UTF-8''[\w.%]+", response.headers["content-disposition"])
    assert (await web.get(f"/runs/{run_id}/state.json")).json()["shown"] == 1
    for tab in (*TABS, "/state.json"):
        assert "hunter2" not in await read(web, f"/runs/{run_id}{tab}")


async def test_users_text_is_never_markup_or_an_escape(q, web):
    name = "\"'><blink>"
    text = f"{name}\x1b[2J\u202e\x00"

    @handler(name=name, max_attempts=1, queue=name)
    async def hostile(state, ctx):
        if "fail" in state:
            raise OSError(text)
        await ctx.emit(text)
        await ctx.charge(1, model=name)
        await ctx.put_artifact(name, text, kind=name, metadata={text: text})
        await ctx.wait_for_decision("k", {text: text})

    flow = Queuety.workflow(name).version(name).on_queue(name).idempotency_key(name).then(hostile)
    await q.budgets.set(name, 99)
    ids = [await settled(q, flow, {name: text}, tags={name: name}, budgets=[name])]
    ids.append(await settled(q, hostile, {"fail": 1}))
    await q.signal(ids[0], name, text)
    await q.schedules.add(name, hostile, every=9999)
    paths = [f"/runs/{run_id}{tab}" for run_id in ids for tab in TABS if run_id == ids[0] or tab in TABS[:2]]
    for path in (
        "/",
        "/failures",
        "/bulk/cancel",
        "/spending",
        "/inbox",
        "/metrics",
        "/queues",
        "/workers",
        "/schedules",
        *paths,
    ):
        page = (await web.get(path, params={"key": name, "name": name, "handler": name})).text
        assert "&lt;blink&gt;" in page, path
        assert not re.search("<blink|[\x1b\u202e\x00]", page), path


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize(
    ("gate", "action", "form", "stored"),
    [
        ("approval", "approve", {"data": "two\r\nlines", "format": "text"}, "two\nlines"),
        ("decision", "reject", {"data": ""}, {"outcome": "rejected", "data": None}),
        ("input", "input", {"data": '{"n": 1}', "format": "json"}, {"n": 1}),
    ],
)
async def test_gates_are_answered_from_the_inbox(q, web, gate, action, form, stored):
    run_id = await settled(q, getattr(Queuety.workflow("w").then(work), f"wait_for_{gate}")(), {"input": "Draft one"})
    assert 'worked "Draft one"' in await read(web, "/inbox")
    assert (await act(web, run_id, action, gate=await token_on(web, "/inbox"), **form)).status_code == 200
    assert (await q.result(run_id))[gate] == stored


@pytest.mark.stores("sqlite")
async def test_an_old_tab_cannot_approve_a_later_gate(q, web):
    run_id = await settled(q, Queuety.workflow("w").wait_for_approval().wait_for_approval())
    token = await token_on(web, f"/runs/{run_id}")
    assert [(await act(web, run_id, "approve", gate=token)).status_code for _ in range(2)] == [200, 409]
    assert (await act(web, run_id, "approve")).status_code == 400
    assert (await q.workflow_status(run_id)).current_step == 1


async def test_a_run_is_retried_with_a_raised_budget_and_forked(q, web):
    run_id = await settled(q, Queuety.workflow("w").max_cost_units(4).max_transitions(9).then(work).then(work))
    assert "BudgetExceeded" in await read(web, f"/runs/{run_id}")
    await act(web, run_id, "retry", max_cost_units="6", max_transitions="")
    await q.result(run_id)
    assert (await q.workflow_status(run_id)).budget.items() >= {"max_cost_units": 6, "max_transitions": 9}.items()
    fork = int((await act(web, run_id, "fork", step="1", data='{"input": "again"}')).text.removeprefix("/runs/"))
    assert (await q.result(fork))["worked"] == "again"
    assert (await q.workflow_status(fork)).budget["cost_units"] == 3


@pytest.mark.stores("sqlite")
async def test_a_run_is_paused_signalled_resumed_and_cancelled_with_its_children(q, web):
    flow = Queuety.workflow("w").start_workflows("items", Queuety.workflow("c").delay(600))
    run_id = await settled(q, flow.wait_for_signal("go", "got").wait_for_approval(), {"items": [1]})
    await act(web, run_id, "pause")
    await act(web, run_id, "signal", name="go", data="[1]")
    await act(web, run_id, "limits", max_transitions="7")
    assert (await q.workflow_status(run_id)).status == "paused"
    await act(web, run_id, "resume")
    await act(web, run_id, "cancel", cascade="on")
    run = await q.workflow_status(run_id)
    assert (run.status, run.state["got"], run.budget["max_transitions"]) == ("cancelled", [1], 7)
    assert (await q.wait_for_status(run.state["started_workflow_ids"][0])).status == "cancelled"


@pytest.mark.stores("sqlite")
async def test_bad_input_is_refused_with_its_cause_and_changes_nothing(q, web):
    run_id = await settled(q, Queuety.workflow("w").wait_for_signal("go"))
    before = await q.workflow_status(run_id)
    for action, form, status, cause in [
        ("signal", {"name": "go", "data": "{"}, 400, "not JSON"),
        ("signal", {"name": "go", "data": "NaN"}, 400, "not JSON"),
        ("signal", {"name": "go", "data": "1" * 2**20}, 413, "1 MiB"),
        ("signal", {}, 400, "needs a name"),
        ("limits", {"max_cost_units": "many"}, 400, "max_cost_units"),
        ("limits", {"max_cost_units": "0"}, 400, "max_cost_units"),
        ("limits", {"workflow_id": "1"}, 400, "workflow_id"),
        ("limits", {"max_speed": "1"}, 400, "max_speed"),
        ("retry", {}, 409, "only a failed run"),
        ("fork", {"step": "9"}, 400, "no step 9"),
        ("fork", {"data": "[]"}, 400, "JSON object"),
        ("limits", {"max_cost_units": "NaN", "unit": "usd"}, 400, "dollars"),
        ("delete", {}, 409, "has not finished"),
        ("explode", {}, 404, "no such action"),
    ]:
        response = await act(web, run_id, action, **form)
        assert (response.status_code, cause in response.text) == (status, True), response.text
    for path, status in {
        "/?status=odd": 400,
        "/?name=%00": 400,
        "/?before=x": 400,
        f"/?before={10**30}": 200,
        "/find": 400,
        "/find?id=%00": 400,
        "/?tag=tenant": 400,
        "/?tag=a=1&tag=a=2": 400,
        "/?since=yesterday": 400,
        "/?since=0001-01-01T00:00%2B05:00": 400,
        "/?did=anything": 400,
        "/bulk/delete": 400,
        "/bulk/explode?name=w": 404,
        "/spending?days=0": 400,
        "/spending?budget=none": 200,
        f"/runs/{run_id}/output?after=x": 400,
        f"/runs/{run_id}/output?after=999-0": 200,
        "/inbox?skip=-1": 400,
        "/metrics?window=1y": 400,
        "/assets/secret": 404,
        f"/runs/{10**30}": 404,
        "/runs/999/state.json": 404,
        f"/runs/{run_id}?before=x": 400,
        f"/runs/{run_id}?before=999-0&after={10**30}": 200,
        f"/runs/{run_id}/artifact?key=none": 404,
    }.items():
        assert (await web.get(path)).status_code == status, path
    assert [before] == await q.list_workflows()


async def test_a_stopped_runtime_is_unavailable(client_of):
    async with client_of(create_app(Queuety(), authorize=lambda _: True)) as web:
        response = await web.get("/")
    assert (response.status_code, "not started" in response.text) == (503, True)


@pytest.mark.stores("sqlite")
async def test_signal_form_sends_a_machine_its_event(q, web):
    machine = await settled(q, Queuety.machine("m").state("a").on("go", "b").state("b", terminal="completed"))
    await act(web, machine, "signal", name="go", data='{"by": "form"}')
    assert await q.result(machine, timeout=30) == {"by": "form"}


async def test_an_encrypted_tree_is_shown_although_a_child_is_damaged(tmp_path, client_of):
    path, keys = tmp_path / "queuety.db", [base64.urlsafe_b64encode(bytes(range(32)))]
    flow = Queuety.workflow("root").start_agents("items", Queuety.workflow("leaf").then(work)).wait_for_agents()
    async with Queuety(path, encryption_keys=keys) as q:
        root = await settled(q, flow, {"items": [{}, {}]})
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE queuety_runs SET head = '[' WHERE id = ?", [root + 1])
    async with Queuety(path, encryption_keys=keys) as q, client_of(create_app(q, authorize=lambda _: True)) as web:
        assert "root Completed 2/2 default 3 +" in await read(web, "/")
        assert "Tree cost 3 +" in await read(web, f"/runs/{root}")
        assert "damaged" in await read(web, f"/runs/{root + 1}")
