"""`queuety workflow ...`."""

import asyncio
import json

import pytest

from queuety_async import NonRetryable, Queuety, WorkflowInfo, handler

ESCAPES = "\x1b[2J\x1b]0;title\x07\x9b31m\r\u202e"


@handler(name="cli.count")
async def count(state):
    return {"n": state.get("n", 0) + 1}


TWO = Queuety.workflow("two").then(count, "a").then(count, "b")


async def test_status_prints_version_hash_key_budget_and_wait(q, queuety):
    flow = TWO.version("v7").max_cost_units(9).wait_for_signals(["left", "right"])
    run = await q.dispatch(flow, idempotency_key="order:1")
    await q.signal(run, "left")
    await q.wait_for_status(run, "waiting_for_signal")

    lines = (await queuety("workflow", "status", run)).stdout.splitlines()
    facts = dict(map(str.strip, line.split(":", 1)) for line in lines[: lines.index("State:")])
    assert (facts["Version"], facts["Hash"], facts["Idempotency key"]) == ("v7", flow.definition.hash, "order:1")
    assert facts["Budget"].startswith("max_cost_units=9 transitions=2 cost_units=2")
    assert (facts["Waiting for"], facts["Matched"]) == ("signal left, right (all)", "left")
    assert WorkflowInfo(**await queuety.json("workflow", "status", run)) == await q.workflow_status(run)


async def test_list_filters_and_pages(q, queuety):
    ids = [await q.dispatch(TWO), await q.dispatch(TWO), await q.dispatch(Queuety.workflow("gate").wait_for_input())]
    await q.result(ids[0])
    await q.result(ids[1])

    async def listed(*options):
        return [info["workflow_id"] for info in await queuety.json("workflow", "list", *options)]

    assert await listed() == ids[::-1]
    assert await listed("--status", "waiting_for_signal") == ids[2:]
    assert await listed("--name", "two", "--limit", 1, "--before", ids[1]) == ids[:1]
    table = (await queuety("workflow", "list", "--limit", 1)).stdout.splitlines()
    assert table[1].split()[:3] == [str(ids[2]), "gate", "waiting_for_signal"]


async def test_gates_and_signals_are_answered(q, queuety):
    flow = Queuety.workflow("w").wait_for_approval().wait_for_decision().wait_for_input().wait_for_signal("go", "go")
    run = await q.dispatch(flow)
    assert "another visit" in (await queuety("workflow", "approve", run, "--token", "old", code=1)).stderr
    await queuety("workflow", "approve", run, "--token", (await q.workflow_status(run)).wait_token, "--data", "1")
    await queuety("workflow", "reject", run, "--data", '"too long"')
    await queuety("workflow", "signal", run, "go", "--require-waiting", code=1)
    await queuety("workflow", "input", run, "--data", "-", input="[3]")
    await queuety("workflow", "signal", run, "go", "--data", '{"a": 4}')
    decision = {"outcome": "rejected", "data": "too long"}
    assert await q.result(run) == {"approval": 1, "decision": decision, "input": [3], "go": {"a": 4}}


async def test_pause_resume_limits_and_cancel(q, queuety):
    run = await q.dispatch(Queuety.workflow("w").max_transitions(5).wait_for_approval())
    for verb, status in [("pause", "paused"), ("resume", "waiting_for_signal")]:
        assert await queuety.json("workflow", verb, run) == {"workflow_id": run}
        assert (await q.workflow_status(run)).status == status
    await queuety("workflow", "set-limits", run, "--max-transitions", "none", "--max-cost-units", 7)
    budget = (await q.workflow_status(run)).budget
    assert (budget.get("max_transitions"), budget["max_cost_units"]) == (None, 7)
    await queuety("workflow", "cancel", run)
    assert "is cancelled" in (await queuety("workflow", "pause", run, code=1)).stderr


async def test_failed_run_is_retried_rewound_and_forked(q, queuety):
    run = await q.dispatch(TWO.max_cost_units(1))
    assert "BudgetExceeded" in (await queuety("workflow", "watch", run, code=1)).stderr
    await queuety("workflow", "retry", run, "--max-cost-units", 10)
    assert await q.result(run) == {"n": 2}
    await queuety("workflow", "rewind", run, 1)
    await q.result(run)
    assert await queuety.json("workflow", "state-at", run, 3) == {"n": 2}
    fork = (await queuety("workflow", "fork", run, "--at-step", "b", "--state", '{"n": 10}')).stdout
    assert await q.result(int(fork)) == {"n": 11}
    assert "its steps are" in (await queuety("workflow", "rewind", run, "z", code=2)).stderr


async def test_watch_follows_a_run_to_its_end_with_no_gap_or_repeat(q, queuety):
    run = await q.dispatch(Queuety.workflow("w").wait_for_signal("go").then(count))
    await queuety("workflow", "watch", run, "--timeout", "0.1s", code=5)
    watching = asyncio.create_task(queuety("workflow", "watch", run, "--json"))
    await asyncio.sleep(0.1)  # Usually long enough for it to see the run waiting; the outcome is the same if not.
    await q.signal(run, "go")
    lines = (await watching).stdout.splitlines()
    assert [*map(json.loads, lines)] == await queuety.json("workflow", "timeline", run)
    assert "    n = 1\n" in (await queuety("workflow", "timeline", run)).stdout


async def test_exported_file_is_replayed_as_windows_saves_it(q, queuety, tmp_path):
    run = await q.dispatch(TWO, {"name": "Zoë"})
    await q.result(run)
    path = tmp_path / "run.json"
    await queuety("workflow", "export", run, "-o", path)
    assert path.read_text() == (await queuety("workflow", "export", run)).stdout
    assert "already exists" in (await queuety("workflow", "export", run, "-o", path, code=2)).stderr

    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-16"))
    info = await q.workflow_status(int((await queuety("workflow", "replay", path)).stdout))
    assert (info.status, info.state) == ("paused", {"name": "Zoë", "n": 2})
    assert "not JSON" in (await queuety("workflow", "replay", "-", input="nope", code=2)).stderr


async def test_artifacts_are_listed_shown_and_saved(q, queuety, tmp_path):
    @handler
    async def keep(state, ctx):
        await ctx.put_artifact("image", b"\xff\x00\x1b")
        await ctx.put_artifact("notes", "one\r\n\ttwo\xa0€")
        await ctx.put_artifact("table", {"a": [1]})

    run = await q.dispatch(keep)
    await q.result(run)
    assert [each["key"] for each in await queuety.json("workflow", "artifacts", run)] == ["image", "notes", "table"]
    assert (await queuety("workflow", "artifacts", run, "notes")).stdout == "one\n\ttwo\xa0€\n"
    assert json.loads((await queuety("workflow", "artifacts", run, "table")).stdout) == {"a": [1]}
    assert "--output" in (await queuety("workflow", "artifacts", run, "image", code=2)).stderr
    await queuety("workflow", "artifacts", run, "image", "-o", tmp_path / "image")
    assert (tmp_path / "image").read_bytes() == b"\xff\x00\x1b"
    await queuety("workflow", "artifacts", run, "other", code=3)


@pytest.mark.stores("sqlite")
async def test_terminal_escapes_in_stored_text_are_shown_as_text(q, queuety):
    @handler
    async def hostile(state, ctx):
        await ctx.emit(ESCAPES)
        await ctx.put_artifact("a\x9b", ESCAPES)
        raise NonRetryable(ESCAPES)

    flow = Queuety.workflow("w\x9b31m").then(hostile, "s\u202e")
    run = await q.dispatch(flow, {ESCAPES: ESCAPES}, idempotency_key="k\x9b", queue="q\x9b")
    await q.wait_for_status(run)
    commands = [("status", run), ("timeline", run), ("state-at", run, 0), ("export", run), ("list",)]
    commands += [("artifacts", run), ("artifacts", run, "a\x9b"), ("watch", run)]
    for arguments in [("status",), *(("workflow", *each) for each in commands)]:
        for flags in ([], ["--json"]):
            printed = (await queuety(*arguments, *flags, code=int("watch" in arguments))).output
            assert printed.replace("\n", "").isprintable(), arguments
            assert "\\x9b" in printed or "\\u009b" in printed, arguments


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["status", 99], 3, "no workflow 99"),
        (["status", 10**30], 3, "no workflow"),
        (["timeline", 99], 3, "no workflow 99"),
        (["watch", 99], 3, "no workflow 99"),
        (["cancel", 99], 3, "no workflow 99"),
        (["status", "abc"], 2, "is not an id"),
        (["list", "--status", "done"], 2, "'completed'"),
        (["list", "--limit", 10**30], 2, "Invalid limit"),
        (["list", "--name", "\udcff"], 2, "Invalid name"),
        (["state-at", 1, 5], 2, "has made 0 transitions"),
        (["timeline", 1, "--after", "x"], 2, "cursor"),
        (["signal", 1, "go", "--data", "{a: 1}"], 2, "not JSON"),
        (["signal", 1, "go", "--data", "NaN"], 2, "Cannot store"),
        (["signal", 1, "go", "--data", "@missing.json"], 2, "Cannot read 'missing.json'"),
        (["signal", 1, ""], 2, "signal name"),
        (["fork", 1, "--state", "[]"], 2, "must be a mapping"),
        (["retry", 1], 1, "only a failed run"),
        (["retry", 1, "--max-cost-units", 0], 2, "x>=1"),
        (["set-limits", 1], 2, "at least one limit"),
        (["watch", 1, "--timeout", "soon"], 2, "not a duration"),
        (["export", 1, "-o", "missing/run.json"], 1, "No such file"),
        (["replay", "."], 2, "Cannot read"),
    ],
)
async def test_mistake_gets_a_message_and_an_exit_code(q, queuety, arguments, code, message):
    await q.dispatch(Queuety.workflow("w").wait_for_approval())
    result = await queuety("workflow", *arguments, code=code)
    assert message in result.stderr
    assert not result.stdout
