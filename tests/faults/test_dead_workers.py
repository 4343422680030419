"""Workers that die, freeze, block their loop, or are killed by what they run."""

import asyncio
import time

import pytest

from faults import scripted
from queuety_async import Queuety, WorkflowCancelled, WorkflowFailed

LEASE = 1


async def outcomes(q, run_id):
    return [event.details["outcome"] for event in await q.workflow_timeline(run_id) if event.kind == "attempt"]


async def test_killed_workers_step_and_its_limit_pass_to_a_live_worker(client, worker, gate, store):
    first = await worker(lease=600 if store == "sqlite" else LEASE)  # On SQLite nobody waits for a lease.
    flow = Queuety.workflow("three").max_attempts(1).then(scripted.quick).then(scripted.exclusive).then(scripted.quick)
    run_id = await client.dispatch(flow, {"gate": str(gate)})
    await first.expect("began")
    queued = await client.dispatch(scripted.exclusive, {"gate": str(gate)})
    second = await worker()

    await first.kill()
    gate.touch()

    state = await client.result(run_id, timeout=30)
    assert (state["count"], state["pid"], state["attempt"]) == (2, second.pid, 1)
    assert await outcomes(client, run_id) == ["ok", "crashed", "ok", "ok"]
    assert (await client.result(queued, timeout=30))["pid"] == second.pid


async def test_long_and_loop_blocking_steps_stay_with_their_live_worker(client, worker, gate):
    first = await worker(lease=LEASE)
    long = await client.dispatch(scripted.held, {"gate": str(gate)})
    await first.expect("began")
    five_leases = asyncio.create_task(asyncio.sleep(5 * LEASE))
    # It serves another queue, so it cannot get the steps first, but it would take them from a dead worker.
    await worker(lease=LEASE, queues=["other"])
    blocked = await client.dispatch(scripted.blocking, {"seconds": 2 * LEASE})

    warning = await first.expect("log Step 'scripted.blocking'")
    await five_leases
    gate.touch()

    assert "is blocking the event loop" in warning
    for run_id in (long, blocked):
        await client.result(run_id, timeout=30)
        assert await outcomes(client, run_id) == ["ok"]


async def test_loop_blocked_while_it_holds_locks_does_not_hold_up_other_processes(client, worker, gate):
    run_id = await client.dispatch(
        Queuety.workflow("two").then(scripted.held).then(scripted.touch), {"gate": str(gate)}
    )
    await (await worker()).expect("began")

    await client._engine.store.lock([run_id], [])
    gate.touch()
    give_up = time.monotonic() + 30
    while not gate.with_suffix(".done").exists():
        assert time.monotonic() < give_up
        time.sleep(0.01)

    assert (await client.result(run_id, timeout=30))["attempt"] == 1


@pytest.mark.stores("postgres")
async def test_frozen_worker_loses_its_claims_and_cannot_commit(client, worker, gate, tmp_path):
    frozen = await worker(lease=LEASE)
    finishing = await client.dispatch(scripted.held, {"gate": str(gate)})
    going_on = await client.dispatch(scripted.held, {"gate": str(tmp_path / "never")})
    await frozen.expect(f"began {going_on}")
    frozen.pause()
    heir = await worker()
    await heir.expect("began")
    await heir.expect("began")
    gate.touch()
    await client.result(finishing, timeout=30)

    frozen.resume()
    await frozen.expect(f"cancelled {going_on}")
    await frozen.send()
    await frozen.expect("stopped")

    assert (await client.result(finishing))["pid"] == heir.pid
    assert await outcomes(client, finishing) == ["crashed", "ok"]


@pytest.mark.stores("sqlite")
async def test_frozen_worker_keeps_its_claims_on_sqlite(client, worker, gate):
    frozen = await worker(lease=0.1)
    run_id = await client.dispatch(scripted.held, {"gate": str(gate)})
    await frozen.expect("began")
    await worker(lease=0.1)

    frozen.pause()
    await asyncio.sleep(1.5)
    frozen.resume()
    gate.touch()

    assert (await client.result(run_id, timeout=30))["pid"] == frozen.pid
    assert await outcomes(client, run_id) == ["ok"]


@pytest.mark.parametrize("after", [0, 0.7])
async def test_step_that_kills_its_process_fails_alone(client, spawn, database, gate, after):
    beside = [await client.dispatch(scripted.held, {"gate": str(gate)}) for _ in range(3)]
    poisoned = await client.dispatch(scripted.poison, {"after": after})
    supervisor = await spawn(
        """
        import asyncio, os, sys
        from faults import scripted
        from queuety_async import Queuety

        Queuety(sys.argv[1])  # Imports the store, once.
        while os.fork():
            os.wait()
        asyncio.run(scripted.serve(sys.argv[1], {"lease": 0.5}))
        """,
        database,
    )
    await supervisor.expect("dying")
    await supervisor.expect("dying")
    gate.touch()

    with pytest.raises(WorkflowFailed) as failure:
        await client.result(poisoned, timeout=60)

    assert failure.value.error.type == "WorkerCrashed"
    for run_id in beside:
        assert (await client.result(run_id, timeout=30))["attempt"] == 1
        assert (await outcomes(client, run_id)).count("crashed") <= 2


async def test_hard_deploys_blame_no_step_and_hold_up_no_other_work(client, worker, gate):
    long = await client.dispatch(scripted.held, {"gate": str(gate)})
    for _ in range(5):
        doomed = await worker(lease=0.5)
        await doomed.expect("began")
        await doomed.kill()
    await (await worker(lease=LEASE)).expect("began")

    await client.result(await client.dispatch(scripted.quick), timeout=30)
    gate.touch()

    assert (await client.result(long, timeout=30))["attempt"] == 1


async def test_cancel_from_another_process_reaches_the_handler(client, worker, gate):
    child = await worker()
    flow = Queuety.workflow("cancelled").then(scripted.held).on_cancel(scripted.quick)
    run_id = await client.dispatch(flow, {"gate": str(gate)})
    await child.expect("began")

    await client.cancel_workflow(run_id)

    assert [await child.readline(), await child.readline()] == [f"cancelled {run_id}", f"quick {run_id}"]
    with pytest.raises(WorkflowCancelled):
        await client.result(run_id, timeout=30)


async def test_tree_cap_holds_over_two_processes_when_one_is_killed(client, worker, gate):
    workers = await asyncio.gather(worker(lease=LEASE, concurrency=2), worker(lease=LEASE, concurrency=2))
    agent = Queuety.workflow("agent").then(scripted.costly)
    flow = (
        Queuety.workflow("tree").max_tree_cost_units(100).start_agents("tasks", agent).wait_for_agents(mode="settled")
    )
    run_id = await client.dispatch(flow, {"gate": str(gate), "tasks": [*range(10)]})
    for child in workers:
        await child.expect("began")

    await workers[0].kill()
    gate.touch()

    assert len((await client.result(run_id, timeout=30))["agent_results"]) == 3
    assert (await client.workflow_status(run_id)).budget["tree_cost_units"] == 90


@pytest.mark.parametrize("moment", ["before", "after"])
async def test_kill_while_500_children_commit_starts_all_or_none(client, spawn, database, moment):
    agent = Queuety.workflow("agent").wait_for_signal("never")
    flow = Queuety.workflow("parent").then(scripted.quick).start_agents("tasks", agent)
    run_id = await client.dispatch(flow, {"tasks": [*range(500)]})
    child = await spawn(
        """
        import asyncio, os, sys
        from faults import scripted
        from queuety_async import Queuety

        kind = type(Queuety(sys.argv[1])._make_store())
        commit = kind.commit

        async def dying(store, changes):
            if not changes.inserts:
                return await commit(store, changes)
            committing = asyncio.create_task(commit(store, changes))
            await asyncio.wait([committing], timeout=0.001 if sys.argv[2] == "before" else None)
            os.kill(os.getpid(), 9)

        kind.commit = dying
        asyncio.run(scripted.serve(sys.argv[1], {"lease": 0.3}))
        """,
        database,
        moment,
    )
    assert await child.wait() == -9
    assert len(await client.list_workflows(name="agent", limit=2000, brief=True)) in (0, 500)

    async with Queuety(database) as q:
        started = (await q.result(run_id, timeout=30))["agent_workflow_ids"]

    stored = await client.list_workflows(name="agent", limit=2000, brief=True)
    assert sorted(info.workflow_id for info in stored) == started
    assert len(started) == 500
