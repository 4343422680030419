"""Exporting a run, and replaying a file that nobody vouches for."""

import copy
import hashlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from queuety_async import InvalidPayload, Queuety, WorkflowFailed, handler


@handler(name="export.count", cost_units=2)
async def count(state, ctx):
    return {ctx.step_name: state["n"], "n": state["n"] + 1}


FLOW = (
    Queuety.workflow("exported")
    .version("v3")
    .max_cost_units(6)
    .prune_state_after(2)
    .then(count, "a")
    .wait_for_signal("go")
    .then(count, "b")
)


async def waiting_export(q):
    run = await q.dispatch(FLOW, {"n": 0, "big": 2**80, "text": "é\0", "_token": "hunter2"}, idempotency_key="k")
    await q.wait_for_status(run, "waiting_for_signal")
    return await q.export_workflow(run)


def with_definition(export, **changes):
    """The export with an edited definition, and the hash that whoever edited it would work out."""
    definition = export["definition"] | changes
    text = json.dumps(definition, sort_keys=True, separators=(",", ":"))
    return export | {"definition": definition, "definition_hash": hashlib.sha256(text.encode()).hexdigest()}


def then(**call):
    return {"kind": "then", "name": "a", "call": call}


async def test_export_is_plain_json_with_version_hash_and_key_and_no_private_key(q):
    export = await waiting_export(q)
    assert json.loads(json.dumps(export)) == export
    assert (export["format_version"], export["definition_version"], export["idempotency_key"]) == (1, "v3", "k")
    assert export["definition_hash"] == FLOW.definition.hash
    assert export["state"] == {"n": 1, "a": 0, "big": 2**80, "text": "é\0"}
    assert [event["kind"] for event in export["timeline"]] == ["dispatched", "attempt", "step", "waiting"]
    assert "hunter2" not in json.dumps(export)


async def test_replay_in_another_database_is_paused_and_then_ends_as_the_original_does(q):
    async with Queuety(":memory:") as source:
        export = await waiting_export(source)
        await source.signal(export["workflow_id"], "go")
        original = await source.wait_for_status(export["workflow_id"])

    run = await q.replay_workflow(json.loads(json.dumps(export)))
    info = await q.workflow_status(run)
    assert (info.status, info.current_step, info.state) == ("paused", 1, export["state"])
    assert (info.definition_hash, info.budget) == (export["definition_hash"], export["budget"])
    assert await q.workflow_state_at(run, 0) == export["state"]
    with pytest.raises(ValueError, match="replayed after transition 1"):
        await q.workflow_state_at(run, 1)

    await q.resume_workflow(run)
    await q.signal(run, "go")
    ended = await q.wait_for_status(run)
    assert (ended.status, ended.state, ended.budget) == ("completed", original.state, original.budget)
    assert "a" not in ended.state


async def test_replay_leaves_the_key_with_the_original_and_refunds_nothing(q):
    export = await waiting_export(q)
    run = await q.replay_workflow(export | {"budget": export["budget"] | {"cost_units": 5}})
    assert await q.dispatch(FLOW, idempotency_key="k") == export["workflow_id"] != run
    await q.resume_workflow(run)
    await q.signal(run, "go")
    with pytest.raises(WorkflowFailed, match="max_cost_units is 6"):
        await q.result(run)


async def test_completed_run_is_replayed_paused_and_completes_on_resume(q):
    original = await q.dispatch(count, {"n": 1})
    state = await q.result(original)
    run = await q.replay_workflow(await q.export_workflow(original))
    assert (await q.workflow_status(run)).status == "paused"
    await q.resume_workflow(run)
    assert await q.result(run) == state


@handler(name="export.replay")
async def replay(state):
    return {"copy": await Queuety.replay_workflow(state["export"])}


async def test_replay_of_a_completed_run_completes_when_its_parent_is_retried(q):
    original = await q.dispatch(count, {"n": 1})
    state = await q.result(original)
    flow = Queuety.workflow("replaying").then(replay)
    flow = flow.wait_for_workflows("copy", result_key="copies", cancel_remaining=True, timeout=0)
    parent = await q.dispatch(flow, {"export": await q.export_workflow(original)})
    with pytest.raises(WorkflowFailed, match="WaitTimeout"):
        await q.result(parent)
    copy = (await q.workflow_status(parent)).state["copy"]
    assert (await q.workflow_status(copy)).status == "cancelled"
    await q.retry_workflow(parent)
    assert (await q.wait_for_status(copy, "completed", timeout=5)).state == state
    assert (await q.result(parent))["copies"] == {str(copy): state}


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_file_reads_the_same_however_it_was_saved(q, encoding):
    export = await waiting_export(q)
    saved = json.dumps(export, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)
    assert (await q.workflow_status(await q.replay_workflow(saved))).state == export["state"]


async def test_key_deleted_from_the_file_does_not_upset_pruning(q):
    export = await waiting_export(q)
    run = await q.replay_workflow(export | {"state": {"n": 5}})
    await q.resume_workflow(run)
    await q.signal(run, "go")
    assert await q.result(run) == {"n": 6, "b": 5}


async def test_bad_file_is_refused_with_the_cause_and_stores_nothing(q):
    export = await waiting_export(q)
    at_start = export | {"current_step": 0}
    inner = {"name": "inner", "steps": [then(handler="os.system")]}
    deep = inner
    for _ in range(80):
        deep = {"name": "n", "steps": [{"kind": "nested", "name": "n", "workflow": deep}]}
    cases = [
        (b"{", "not JSON"),
        (b"\xff\xfe\xfd", "not JSON"),
        ("[" * 100_000, "not JSON"),
        ([], "export_workflow did not write it"),
        (export | {"format_version": 2}, "format_version is 2"),
        ({key: value for key, value in export.items() if key != "state"}, "state: Field required"),
        (export | {"definition": export["definition"] | {"version": "v4"}}, "definition was changed"),
        (export | {"current_step": 4}, "current_step is 4"),
        (export | {"current_step": -1}, "current_step"),
        (export | {"budget": {"cost_units": -5}}, "budget.cost_units"),
        (export | {"state": {"x": float("nan")}}, "key 'x'"),
        (export | {"state": {"x": "\ud800"}}, "key 'x'"),
        (export | {"queue": "a\x1fb"}, "queue"),
        (export | {"laps": {"r": "many"}}, "laps.r"),
        (with_definition(export, steps=[]), "no steps"),
        (with_definition(export, steps=[{"kind": "eval", "name": "a"}]), "'eval'"),
        (with_definition(export, form="named_job"), "exactly one step"),
        (with_definition(export, form="batch"), "batch cannot be replayed"),
        (with_definition(export, form="machine"), "mixes the states"),
        (with_definition(at_start, steps=[then(handler="os.system")]), "handlers 'os.system'"),
        (with_definition(export, on_cancel=[{"handler": "os.system"}]), "handlers 'os.system'"),
        (with_definition(at_start, steps=[{"kind": "nested", "name": "n", "workflow": inner}]), "'os.system'"),
        (with_definition(at_start, steps=deep["steps"]), "recursion"),
        (with_definition(at_start, steps=[then(handler="queuety.webhook")]), "webhook delivery"),
        (with_definition(at_start, steps=[then(handler="export.count", concurrency_group="{")]), "Single '{'"),
    ]
    for data, cause in cases:
        with pytest.raises(InvalidPayload) as refusal:
            await q.replay_workflow(data)
        assert cause in str(refusal.value)
    assert len(await q.list_workflows()) == 1


@pytest.mark.stores("sqlite")
async def test_replayed_endless_loop_starves_nothing_and_can_be_cancelled(q):
    loop = {"kind": "repeat", "name": "spin", "target": "spin", "until": True, "state_key": "never"}
    run = await q.replay_workflow(with_definition(await waiting_export(q), steps=[loop]) | {"current_step": 0})
    await q.resume_workflow(run)
    assert (await q.result(await q.dispatch(count, {"n": 1})))["n"] == 2
    await q.cancel_workflow(run)
    assert (await q.wait_for_status(run)).status == "cancelled"


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


@pytest.mark.stores("sqlite")
async def test_export_damaged_anywhere_is_refused_or_resumes_without_an_internal_error(q):
    export = await waiting_export(q) | {"timeline": []}
    damages = []

    @settings(max_examples=200, derandomize=True, database=None, deadline=None)
    @given(
        st.sampled_from([*places(export)][1:]),
        st.sampled_from([None, True, -1, 0, 3, 2**70, 1.5, "", "END", "\ud800", [], [0], {}, {"_": 9}, {"\ud800": 1}]),
    )
    def choose(path, value):
        damages.append((path, value))

    choose()
    accepted = 0
    for (*parents, last), value in damages:
        damaged = target = copy.deepcopy(export)
        for key in parents:
            target = target[key]
        target[last] = value
        try:
            run = await q.replay_workflow(with_definition(damaged) if parents[:1] == ["definition"] else damaged)
        except InvalidPayload:
            continue
        accepted += 1
        await q.signal(run, "go")
        await q.resume_workflow(run)
        info = await q.workflow_status(run)
        assert not info.error or info.error.type != "InternalError", (parents, last, value)
    assert 0 < accepted < len(damages)


async def test_export_replays_although_collected_results_nest_deeper_than_a_payload_may(q):
    deep = json.loads("[" * 99 + "1" + "]" * 99)
    source = await q.dispatch(Queuety.workflow("source").delay(0), {"deep": deep})
    collecting = Queuety.workflow("collect").wait_for_workflows([source], result_key="all").wait_for_signal("go")
    run = await q.dispatch(collecting)
    original = await q.wait_for_status(run, "waiting_for_signal")
    assert (await q.workflow_status(await q.replay_workflow(await q.export_workflow(run)))).state == original.state
