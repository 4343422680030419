"""Giving keys, lacking them, and changing them while work goes on."""

import asyncio
import logging
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from queuety_async import InvalidTransition, KeyConflict, MissingExtra, MissingKey, Queuety, SyncQueuety, handler, task
from queuety_async.testing import MemoryQueuety
from support.keys import NEW, OLD, OTHER

HELD = Queuety.workflow("held").wait_for_signal("go")


@task(name="keys.double")
async def double(n: int) -> int:
    return 2 * n


@handler(name="keys.one_at_a_time", concurrency_group="for:{who}")
async def one_at_a_time(state, ctx):
    ctx.deps.put_nowait(release := asyncio.Event())
    await release.wait()


@handler(name="keys.hourly", concurrency_group="for:{who}", rate_limit=(1, 3600))
async def hourly(state):
    pass


@handler(name="keys.spin")
async def spin(state, ctx):
    return {"done": ctx.deps.is_set()}


def client(database, *keys):
    return Queuety(database, worker=False, encryption_keys=keys or None)


@pytest.mark.parametrize("bad", [NEW[:-2], NEW + "AAAA", NEW.replace("_", "/"), "a passphrase", bytes(32), "", None])
def test_a_key_of_the_wrong_shape_is_refused_and_not_repeated(bad):
    with pytest.raises(ValueError, match="Key 2 of encryption_keys is not 32 bytes") as caught:
        Queuety(encryption_keys=[OLD, bad])
    assert OLD[:8] not in str(caught.value)
    assert NEW[:8] not in str(caught.value)


@pytest.mark.parametrize(("bad", "error"), [(NEW, TypeError), ({NEW}, TypeError), ([], ValueError)])
def test_keys_are_a_list_that_is_not_empty(bad, error):
    with pytest.raises(error, match="encryption_keys is"):
        Queuety(encryption_keys=bad)


def test_keys_need_their_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography.hazmat.primitives.ciphers.aead", None)
    with pytest.raises(MissingExtra, match=r"queuety-async\[encryption\]"):
        Queuety(encryption_keys=[NEW])


def test_a_runtime_without_keys_never_imports_cryptography():
    program = """if True:
        import sys, queuety_async
        q = queuety_async.SyncQueuety(":memory:")
        q.workflow_status(q.dispatch("job"))
        sys.exit("cryptography" in sys.modules)"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_environment_gives_keys_in_any_spelling_unless_the_argument_does(tmp_path, monkeypatch):
    database = tmp_path / "keys.db"
    monkeypatch.setenv("QUEUETY_ENCRYPTION_KEYS", f"{NEW.rstrip('=')}, {OLD}\n")
    with SyncQueuety(database) as q:
        run = q.dispatch(HELD, {"n": 1})
    with SyncQueuety(database, encryption_keys=[NEW.encode()]) as q:
        assert q.workflow_status(run).state == {"n": 1}
    with SyncQueuety(database, encryption_keys=[OLD]) as q, pytest.raises(MissingKey):
        q.workflow_status(run)


@pytest.mark.parametrize("keys", [None, [OTHER], [NEW]], ids=["none", "wrong", "only the new one"])
async def test_a_worker_that_lacks_a_key_does_not_start_and_harms_no_run(database, keys, caplog):
    caplog.set_level(logging.DEBUG, "queuety_async")
    async with client(database, OLD) as q, client(database, NEW, OLD) as later:
        runs = [await q.dispatch(double, {"n": 1}), await later.dispatch(double, {"n": 2})]
    with pytest.raises(MissingKey, match="QUEUETY_ENCRYPTION_KEYS") as caught:
        await Queuety(database, encryption_keys=keys).start()
    async with Queuety(database, encryption_keys=[OLD, NEW]) as q:
        assert [await q.result(run) for run in runs] == [{"result": 2}, {"result": 4}]
    said = caplog.text + "".join(traceback.format_exception(caught.value)) + repr(vars(q))
    assert [key for key in (OLD, NEW, OTHER) if key[:8] in said] == []
    assert "damaged" not in said


async def test_a_client_with_no_key_counts_runs_but_reads_no_value_and_writes_nothing(database, caplog):
    async with client(database, NEW) as q:
        run = await q.dispatch(HELD)
    for call in (
        lambda q: q.dispatch(HELD),
        lambda q: q.cancel_workflow(run),
        lambda q: q.budgets.set("tenant", 1),
        lambda q: q.workflow_status(run),
        lambda q: q.workflow_timeline(run),
        lambda q: q.result(run),
        lambda q: q.list_workflows(),
        lambda q: anext(aiter(q.stream(run))),
    ):
        async with client(database) as keyless:
            assert (await keyless.count_workflows())["waiting_for_signal"] == 1
            with pytest.raises(MissingKey, match="has no key"):
                await call(keyless)
    assert caplog.text == ""


@pytest.mark.parametrize("before", [[], [OLD]], ids=["none", "old"])
async def test_processes_that_were_started_first_stop_when_another_key_is_used(database, before, caplog):
    started = asyncio.Queue()
    async with (
        Queuety(database, deps=started, encryption_keys=before or None) as worker,
        client(database, *before) as web,
        client(database, NEW, OLD) as q,
    ):
        run = await web.dispatch(one_at_a_time, {"who": "a"})
        release = await started.get()
        await q.dispatch(HELD)
        release.set()
        for call in (lambda: worker.result(run), lambda: web.dispatch(HELD)):
            with pytest.raises(MissingKey):
                await call()
    assert "The runtime has stopped. The database is encrypted" in caplog.text
    async with Queuety(database, deps=started, encryption_keys=[NEW, OLD]) as q:
        (await started.get()).set()
        await q.result(run)


async def test_reading_with_keys_does_not_turn_encryption_on(q, database):
    run = await q.dispatch(double, {"n": 1})
    async with client(database, NEW) as reader:
        assert await reader.result(run) == {"result": 2}
    assert await q.result(await q.dispatch(double, {"n": 2})) == {"result": 4}


async def test_a_row_restored_with_a_retired_key_stops_the_worker_and_is_not_set_aside(database, sql):
    async with client(database, OLD) as q:
        run = await q.dispatch(double, {"n": 1})
    ((head,),) = await sql("SELECT head FROM queuety_runs")
    async with client(database, NEW, OLD) as q:
        await q.reencrypt()
    await sql("UPDATE queuety_runs SET head = $1", head)
    async with Queuety(database, encryption_keys=[NEW]) as q:
        with pytest.raises(MissingKey):
            await q.result(run)
    async with Queuety(database, encryption_keys=[NEW, OLD]) as q:
        assert await q.result(run, timeout=5) == {"result": 2}


@pytest.mark.parametrize("rewrites", [False, True], ids=["left as they are", "rewritten"])
async def test_keys_and_unique_names_hold_across_turning_encryption_on_and_a_rotation(database, rewrites):
    async def dispatched(q):
        calls = [(HELD, {"unique": True}), (HELD, {"unique": "name"}), (double, {"idempotency_key": "key"})]
        return [await q.dispatch(target, {"n": 1}, **options) for target, options in calls]

    async with client(database) as q:
        first = await dispatched(q)
    for keys in ([OLD], [OLD, NEW], [NEW, OLD], [NEW] if rewrites else [NEW, OLD]):
        async with client(database, *keys) as q:
            if rewrites:
                await q.reencrypt()
            assert await dispatched(q) == first
            with pytest.raises(KeyConflict):
                await q.dispatch(double, {"n": 2}, idempotency_key="key")
    async with client(database, *keys) as q:
        await q.cancel_workflow(first[0])
        assert (await dispatched(q))[0] > first[-1]


@pytest.mark.parametrize("rewrites", [False, True], ids=["left as it is", "rewritten"])
async def test_a_group_keeps_its_rate_across_turning_encryption_on(database, rewrites):
    async with MemoryQueuety(database) as q:
        first, second = await q.dispatch_many(hourly, [{"who": "a"}] * 2)
        await q.result(first)
    async with MemoryQueuety(database, now=q.now, encryption_keys=[NEW]) as q:
        if rewrites:
            await q.reencrypt()
        third = await q.dispatch(hourly, {"who": "a"})
        for statuses in (["running", "running"], ["completed", "running"], ["completed", "completed"]):
            await q.advance(10)
            assert [(await q.workflow_status(run)).status for run in (second, third)] == statuses
            await q.advance(hours=1)


async def test_a_place_in_a_group_that_was_taken_before_encryption_is_given_back(database):
    started = asyncio.Queue()
    async with Queuety(database, deps=started, encryption_keys=None) as worker, client(database, NEW) as q:
        runs = await worker.dispatch_many(one_at_a_time, [{"who": "a"}] * 2)
        await started.get()
        await q.reencrypt()
        with pytest.raises(MissingKey):
            await worker.result(runs[0])
    async with Queuety(database, deps=started, encryption_keys=[NEW]) as q:
        for _ in runs:
            (await asyncio.wait_for(started.get(), 10)).set()
        await asyncio.gather(*map(q.result, runs))


async def test_an_interrupted_reencrypt_keeps_the_old_key_needed_and_goes_on_where_it_was(database):
    def interrupt(progress):
        if progress.seen:
            raise OSError

    async with client(database, OLD) as q:
        await q.dispatch_many(HELD, [{}] * 250)
    async with client(database, NEW, OLD) as q:
        with pytest.raises(OSError):
            await q.reencrypt(progress=interrupt)
        with pytest.raises(MissingKey):
            await client(database, NEW).start()
        assert await q.reencrypt() == 50


async def test_reencrypt_says_so_if_a_process_still_writes_with_the_old_key(database):
    async with client(database, NEW, OLD) as q:
        with (
            SyncQueuety(database, encryption_keys=[OLD, NEW]) as behind,
            pytest.raises(InvalidTransition, match="same"),
        ):
            # Blocking, so that it commits in the middle.
            await q.reencrypt(progress=lambda _: _in_thread(behind.dispatch, HELD))
    with pytest.raises(MissingKey):
        await client(database, NEW).start()


def _in_thread(function, *arguments):
    with ThreadPoolExecutor() as pool:
        pool.submit(function, *arguments).result()


async def test_reencrypt_loses_no_step_of_live_runs(database):
    steps = Queuety.workflow("steps").wait_for_signals([str(n) for n in range(8)])
    async with client(database, OLD) as q:
        runs = await q.dispatch_many(steps, [{}] * 30)
    async with client(database, NEW, OLD) as q, client(database, NEW, OLD) as other:

        async def signal(run):
            for n in range(8):
                await other.signal(run, str(n))

        await asyncio.gather(q.reencrypt(), other.reencrypt(), *map(signal, runs))
    async with client(database, NEW) as q:
        assert {(await q.workflow_status(run)).status for run in runs} == {"completed"}


async def test_reencrypt_gets_past_a_run_that_never_rests(database):
    spinning = Queuety.workflow("spinning").then(spin).repeat_until("keys.spin", "done", max_iterations=10**9)
    async with client(database, OLD) as q:
        run = await q.dispatch(spinning)
    async with Queuety(database, deps=(done := asyncio.Event()), encryption_keys=[NEW, OLD]) as q:
        await asyncio.wait_for(q.reencrypt(), 20)
        done.set()
        await q.result(run)
    async with client(database, NEW) as q:
        assert await q.result(run) == {"done": True}
