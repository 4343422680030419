"""A run whose code has changed goes on only where the change is safe, and otherwise stalls and says why.

Defining a function again under its name is a deploy: the runtime drops the bodies of the former code.
"""

import asyncio
import logging
import sys
import time
import uuid
from datetime import datetime

import pytest
from pydantic import BaseModel

from queuety_async import Queuety, ReplayDiverged, WorkflowCancelled, WorkflowFailed, durable, task, workflow
from queuety_async.runtime.functions.bodies import Bodies
from queuety_async.testing import MemoryQueuety

CALLS = []


@pytest.fixture(autouse=True)
def _fresh():
    CALLS.clear()


@task(max_attempts=1)
async def write(prompt: str) -> str:
    CALLS.append(prompt)
    if prompt == "too long":
        raise ValueError(prompt)
    return prompt.upper()


@task
async def review(text: str) -> str:
    CALLS.append(f"review {text}")
    return text


def next_line():
    return f"{__file__}, line {sys._getframe(1).f_lineno + 1}"


def line_of(function, offset):
    """Counted from its decorator."""
    return f"{__file__}, line {function.__wrapped__.__code__.co_firstlineno + offset}"


async def parked(q, flow, *args):
    run = await flow.dispatch(*args)
    await q.wait_for_status(run, "waiting_for_signal", timeout=10)
    return run


async def stall_of(run):
    async with asyncio.timeout(10):
        while "differs" not in ((info := await run.status()).stalled_reason or ""):
            assert info.status not in ("completed", "failed"), info
            await asyncio.sleep(0.005)
    return info.stalled_reason


async def stalls(q, run):
    return [event.kind for event in await q.workflow_timeline(run)].count("stalled")


async def finished(run):
    await run.signal("go")
    return await run.result(10)


def drafting(prompt, after="after"):
    @workflow(name="drafting")
    async def flow() -> list[str]:
        draft = await write(prompt)
        await durable.receive("go")
        return [draft, await write(after)]

    return flow


async def test_stall_names_both_operations_and_the_line_starts_nothing_and_ends_with_fitting_code(q, either_way):
    run = await parked(q, drafting("old"))
    changed = drafting("new")
    await run.signal("go")
    reason = await stall_of(run)
    assert 'write with {"prompt":"old"}' in reason
    assert f'write with {{"prompt":"new"}} ({line_of(changed, 2)})' in reason
    assert CALLS == ["old"]

    drafting("old")
    await q.retry_workflow(run)
    assert await run.result(10) == ["OLD", "AFTER"]
    assert (await run.status()).stalled_reason is None


async def test_calls_of_one_turn_may_change_their_order_and_their_options(q):
    @workflow(name="pair")
    async def flow() -> dict[str, str]:
        a, b = await asyncio.gather(write("a"), write("b"))
        await durable.receive("go")
        return {"a": a, "b": b}

    run = await parked(q, flow)

    @workflow(name="pair")
    async def flow() -> dict[str, str]:
        b, a = await asyncio.gather(write.options(timeout=9, max_attempts=4)(prompt="b"), write("a"))
        await durable.receive("go")
        return {"a": a, "b": b}

    assert await finished(run) == {"a": "A", "b": "B"}
    assert sorted(CALLS) == ["a", "b"]


async def test_calls_of_different_turns_may_not_change_their_order(q):
    def in_order(*prompts):
        @workflow(name="ordered")
        async def flow() -> None:
            for prompt in prompts:
                await write(prompt)
            await durable.receive("go")

        return flow

    run = await parked(q, in_order("a", "b"))
    in_order("b", "a")
    await run.signal("go")
    await stall_of(run)


class Plain(BaseModel):
    city: str
    tags: set[str]


class Grown(Plain):
    country: str = "NL"


@pytest.mark.parametrize("shape", ["alone", "in a list"])
@pytest.mark.parametrize("given", [{}, {"country": "BE"}])
async def test_model_may_gain_a_field_with_a_default_but_setting_it_is_a_change(q, given, shape):
    def deploy(model, tags, **more):
        taken = model if shape == "alone" else list[model]

        @task(name="ship")
        async def ship(to: taken) -> model:
            return to if shape == "alone" else to[0]

        @workflow(name="shipping")
        async def flow(home: model) -> list[model]:
            to = model(city="Delft", tags=set(tags), **more)
            sent = await ship(to if shape == "alone" else [to])
            back = await ship(home if shape == "alone" else [home])
            again = await ship(sent if shape == "alone" else [sent])
            await durable.receive("go")
            return [again, back]

        return flow

    run = await parked(q, deploy(Plain, "abcdefgh"), Plain(city="Gouda", tags=set()))
    deploy(Grown, "hgfedcba", **given)
    await run.signal("go")
    if given:
        assert '"country":"BE"' in await stall_of(run)
    else:
        result = (await q.result(run, timeout=10))["result"]
        assert [(each["city"], each["country"]) for each in result] == [("Delft", "NL"), ("Gouda", "NL")]


@pytest.mark.parametrize(
    ("change", "found", "line"),
    [
        ("return", "ends", 0),
        ("raise", "raises KeyError", 6),
        ("wait", "waits at", 8),
        ("call", "a call of", 10),
        ("result", "cannot read that", 2),
        ("argument", "does not fit its annotation", None),
    ],
)
async def test_leaving_the_record_early_stalls_the_run_and_does_not_end_it(q, change, found, line):
    def deploy(change):
        result, argument = (int if change == each else str for each in ("result", "argument"))

        @task(name="count")
        async def count() -> result:
            return "many"

        @workflow(name="early")
        async def flow(topic: argument) -> None:
            await count()
            if change == "return":
                return
            if change == "raise":
                raise KeyError("bug")
            if change == "wait":
                await asyncio.sleep(60)
            if change == "call":
                await review("added")
            await write("kept")
            await durable.receive("go")

        return flow

    run = await parked(q, deploy(None), "bees")
    changed = deploy(change)
    assert found in (await q.check_workflows())[run]
    await run.signal("go")
    reason = await stall_of(run)
    assert found in reason
    assert line is None or line_of(changed, line) in reason
    assert CALLS == ["kept"]


def patching(stage):
    @workflow(name="patching")
    async def flow() -> list[str]:
        done = [await write("first")]
        await durable.receive("on")
        if stage == "retired":
            durable.retire_patch("review")
        if stage in ("retired", "gone") or (stage == "patched" and durable.patched("review")):
            done.append(await review("added"))
        done.append(await write("last"))
        durable.publish("past", True)
        await durable.receive("go")
        return done

    return flow


@pytest.mark.parametrize(
    ("passed_under", "fits"),
    [
        ("before", {"before", "patched"}),
        ("patched", {"patched", "retired"}),
        ("retired", {"patched", "retired", "gone"}),
    ],
)
async def test_patch_keeps_each_run_on_its_path_and_can_be_retired(q, passed_under, fits):
    run = await parked(q, patching("before"))
    patching(passed_under)
    await run.signal("on")
    await run.value("past", 10)
    for stage in ("before", "patched", "retired", "gone"):
        patching(stage)
        assert (run not in await q.check_workflows()) == (stage in fits), stage
    patching("patched")
    assert await finished(run) == (["FIRST", "LAST"] if passed_under == "before" else ["FIRST", "added", "LAST"])


async def test_accepted_calls_keep_their_results_and_a_dry_run_shows_them_first(q, either_way):
    run = await parked(q, drafting("old"))
    drafting("new")
    await run.signal("go")
    await stall_of(run)

    before = await q.workflow_timeline(run)
    (refused,) = await q.retry_workflow(run, accept_changes=[review], dry_run=True)
    (accepted,) = await q.retry_workflow(run, accept_changes=[write], dry_run=True)
    assert "differs from its record" in refused
    assert '"old"' in accepted and '"new"' in accepted and "differs from its record" not in accepted
    assert await q.workflow_timeline(run) == before

    await q.retry_workflow(run, accept_changes=[write])
    assert await run.result(10) == ["OLD", "AFTER"]
    assert CALLS == ["old", "after"]


async def test_change_that_the_check_found_is_accepted_before_the_run_stalls(q, either_way):
    run = await parked(q, drafting("old"))
    drafting("new")
    assert [*await q.check_workflows()] == [run]
    await q.retry_workflow(run, accept_changes=[write])
    assert (await q.check_workflows(), (await run.status()).status) == ({}, "waiting_for_signal")
    assert (await finished(run), CALLS) == (["OLD", "AFTER"], ["old", "after"])


async def test_acceptance_outlasts_a_replay_that_began_before_it(database, monkeypatch):
    replayed, accepted, warm_up = asyncio.Event(), asyncio.Event(), Bodies.warm_up

    async def slow_to_report(bodies, attempt):
        report = await warm_up(bodies, attempt)
        replayed.set()
        await accepted.wait()
        return report

    monkeypatch.setattr(Bodies, "warm_up", slow_to_report)
    async with Queuety(database) as q:
        run = await parked(q, drafting("old"))
        drafting("new")
        await run.signal("go")
        await stall_of(run)
    async with Queuety(database) as q:
        await replayed.wait()
        await q.retry_workflow(run, accept_changes=[write])
        accepted.set()
        assert await q.get_run(run).result(10) == ["OLD", "AFTER"]


async def test_acceptance_disturbs_no_call_in_flight(q):
    began, go = asyncio.Event(), asyncio.Event()

    @task
    async def slow() -> None:
        CALLS.append("slow")
        began.set()
        await go.wait()

    @workflow
    async def flow() -> str:
        await slow()
        return await write("after")

    run = await flow.dispatch()
    await began.wait()
    await q.retry_workflow(run, accept_changes=[slow])
    go.set()
    assert (await run.result(10), CALLS) == ("AFTER", ["slow", "after"])


async def test_acceptance_does_not_reach_later_calls(q):
    def deploy(first, second):
        @workflow(name="twice")
        async def flow() -> None:
            await write(first)
            await durable.receive("on")
            durable.publish("second", await write(second))
            await durable.receive("go")

        return flow

    run = await parked(q, deploy("a", "b"))
    deploy("edited", "b")
    await run.signal("on")
    await stall_of(run)
    await q.retry_workflow(run, accept_changes=[write])
    await run.value("second", 10)
    assert await q.check_workflows() == {}
    deploy("edited", "edited too")
    assert "edited too" in (await q.check_workflows())[run]


@pytest.mark.parametrize("worker", [True, False])
async def test_failed_call_is_retried_with_its_edited_arguments(q, database, either_way, worker):
    run = await parked(q, drafting("old", "too long"))
    with pytest.raises(WorkflowFailed):
        await finished(run)
    drafting("new", "short")
    async with Queuety(database, worker=False) as client:
        await (q if worker else client).retry_workflow(run, accept_changes=[write])
    assert await run.result(10) == ["OLD", "SHORT"]
    assert CALLS == ["old", "too long", "short"]


async def test_accept_changes_takes_a_list(q):
    with pytest.raises(TypeError, match="accept_changes is a list"):
        await q.retry_workflow(await parked(q, drafting("old")), accept_changes="write")


async def test_approval_is_never_carried_over_to_another_request(q):
    def deploy(amount):
        @workflow(name="paying")
        async def flow() -> None:
            if (await durable.decision({"pay": amount})).approved:
                await write(f"pay {amount}")

        return flow

    run = await parked(q, deploy(10))
    deploy(1000)
    await q.approve_workflow(run)
    assert "a gate" in await stall_of(run)
    everything = [write, "decision", "gate", "paying"]
    assert "a gate" in (await q.retry_workflow(run, accept_changes=everything, dry_run=True))[0]
    await q.retry_workflow(run, accept_changes=everything)
    await (await review.dispatch("other work")).result(10)
    assert "a gate" in await stall_of(run)
    assert CALLS == ["review other work"]


@pytest.mark.parametrize("cancelled_first", [False, True])
async def test_forced_cancel_ends_a_stalled_run_without_its_code(q, cancelled_first):
    def deploy(prompt):
        @workflow(name="tidy")
        async def flow() -> None:
            try:
                await write(prompt)
                await durable.receive("go")
            finally:
                await write("clean up")

        return flow

    run = await parked(q, deploy("old"))
    deploy("new")
    await (run.cancel() if cancelled_first else run.signal("go"))
    await stall_of(run)
    assert run in await q.check_workflows()
    await q.cancel_workflow(run, force=True)
    with pytest.raises(WorkflowCancelled):
        await run.result(10)
    assert (await run.status()).stalled_reason is None
    assert await q.check_workflows() == {}
    assert CALLS == ["old"]


async def test_stalled_runs_are_tried_once_and_hold_up_no_other(database):
    async with Queuety(database, concurrency=1) as q:
        stuck = [await parked(q, drafting("old")) for _ in range(5)]
        changed = drafting("new")
        for run in stuck:
            await run.signal("go")
            await stall_of(run)
            await run.signal("go")
        async with Queuety(database, worker=False) as client:
            fresh = await changed.options(queuety=client).dispatch()
            assert await finished(fresh) == ["NEW", "AFTER"]
        for run in stuck:
            assert await stalls(q, run) == 1


async def test_each_worker_tries_a_stalled_run_once(q, database):
    run = await parked(q, drafting("old"))
    changed = drafting("new")
    async with Queuety(database), Queuety(database):
        await run.signal("go")
        async with asyncio.timeout(10):
            while await stalls(q, run) < 3:
                await asyncio.sleep(0.01)
        assert await finished(await changed.options(queuety=q).dispatch()) == ["NEW", "AFTER"]
        assert await stalls(q, run) == 3


async def test_calls_of_stalled_runs_do_not_start_or_stand_in_the_way_of_others(database):
    def deploy(prompt):
        @workflow(name="queued")
        async def flow() -> list[str | None]:
            return await asyncio.gather(write.options(queue="later")(prompt), durable.receive("go"))

        return flow

    async with Queuety(database, queues=["default"]) as q:
        stuck = [await deploy("old").dispatch() for _ in range(5)]
        changed = deploy("new")
        for run in stuck:
            await run.signal("go")
            await stall_of(run)
        fresh = await changed.dispatch()
    async with Queuety(database, concurrency=1) as q:
        assert await finished(q.get_run(fresh)) == ["NEW", None]
        assert CALLS == ["new"]
        await q.retry_workflow(stuck[0], accept_changes=[write])
        assert await q.get_run(stuck[0]).result(10) == ["NEW", None]


async def test_check_finds_a_result_that_is_stored_but_cannot_be_read(q, caplog):
    def deploy(returns):
        @task(name="measure")
        async def measure() -> returns:
            await q.pause_workflow(await started)
            return "many"

        @workflow(name="measuring")
        async def flow() -> None:
            await measure()
            durable.log.warning("measured")

        return flow

    started = asyncio.Future()
    started.set_result(run := await deploy(str).dispatch())
    async with asyncio.timeout(10):
        while not (await run.status()).budget["transitions"]:
            await asyncio.sleep(0.005)
    assert await q.check_workflows() == {}
    assert "measured" not in caplog.text
    deploy(int)
    assert "cannot read that" in (await q.check_workflows())[run]


@pytest.mark.parametrize("use", ["argument", "result", "gate", "published", "child"])
@pytest.mark.parametrize("fresh", [uuid.uuid4, datetime.now])
async def test_memory_runtime_raises_for_a_value_that_a_replay_would_not_repeat(fresh, use):
    @workflow(name="echoing")
    async def echo(value: str) -> None:
        pass

    @workflow(name="unrepeatable")
    async def flow() -> str:
        value = str(fresh())
        if use == "argument":
            await write(value)
        elif use == "gate":
            await durable.decision(value)
        elif use == "published":
            durable.publish("value", value)
        elif use == "child":
            await echo(value)
        return value if use == "result" else ""

    async with MemoryQueuety(timeout=5):
        with pytest.raises(ReplayDiverged, match="test_changed_code.py, line"):
            await (await flow.dispatch()).result()


async def test_slow_turn_is_logged_with_its_line_and_is_taken_once(database, caplog):
    @workflow
    async def slow() -> str:
        CALLS.append(next_line())
        time.sleep(0.7)
        return await write("after")

    with caplog.at_level(logging.WARNING, "queuety_async"):
        async with Queuety(database, lease=1):
            run = await slow.dispatch()
            assert await run.result(10) == "AFTER"
    place, _ = CALLS
    assert f"Workflow {run} is blocking the event loop at {place}." in caplog.text


async def test_older_task_does_not_run_without_an_argument_that_it_was_given(q):
    @task(name="changed.refund", max_attempts=1)
    async def refund(order: int, dry: bool = False) -> None: ...

    await q.queues.pause("default")
    run = await refund.dispatch(1, dry=True)

    @task(name="changed.refund", max_attempts=1)
    async def refund(order: int) -> None:
        CALLS.append(order)

    await q.queues.resume("default")
    with pytest.raises(WorkflowFailed, match="unexpected keyword argument 'dry'"):
        await run.result(10)
    assert CALLS == []


async def test_run_whose_arguments_do_not_fit_the_code_stalls_before_its_first_turn(q):
    def deploy(newer):
        if newer:

            @workflow(name="refunding")
            async def refunding(order: int, dry: bool = False) -> bool:
                return dry
        else:

            @workflow(name="refunding")
            async def refunding(order: int) -> bool:
                return False

        return refunding

    run = await deploy(newer=True).options(delay=0.2).dispatch(1, dry=True)
    deploy(newer=False)
    assert "unexpected keyword argument 'dry'" in await stall_of(run)
    deploy(newer=True)
    assert await run.result(10) is True
