"""`process=True`."""

import asyncio
import os
import signal
from datetime import date
from pathlib import Path

import pytest

from application import crunching
from queuety_async import Queuety, WorkflowFailed, handler, task, workflow
from queuety_async.testing import MemoryQueuety


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


async def until(condition):
    async with asyncio.timeout(30):
        while not (value := condition()):
            await asyncio.sleep(0.01)
    return value


async def spinning(note):
    pids = [*map(int, (await until(lambda: note.exists() and note.read_text())).split())]
    assert all(map(is_running, pids))
    return pids


async def gone(pids):
    await until(lambda: not any(map(is_running, pids)))


async def result(function, *args, **kwargs):
    return await (await function.dispatch(*args, **kwargs)).result()


@workflow
async def careful() -> list:
    try:
        await crunching.misbehave.call("raise")
    except crunching.Refused as error:
        return [error.code, await crunching.later.call(date(2030, 1, 31))]


async def test_tasks_handlers_and_calls_run_in_a_child_that_ends_with_the_runtime(database):
    async with Queuety(database, processes=1) as q:
        assert await result(crunching.later, date(2030, 1, 1), days=2) == date(2030, 1, 3)
        child = await result(crunching.pid)
        squares = q.workflow("w").for_each("items", crunching.square, result_key="out")
        assert "18" in str(await q.result(await squares.dispatch({"items": [1, 3], "factor": 2})))
        assert await result(careful) == [7, "2030-02-01"]
        for how, kind, text in [
            ("raise", "Refused", "refused with 7"),
            ("final", "NonRetryable", "no"),
            ("exit", "RuntimeError", "sys.exit(3)"),
            ("context", "NotDurable", "process=True"),
            ("lambda", "InvalidPayload", "cannot leave its process"),
        ]:
            error = (await q.wait_for_status(await crunching.misbehave.dispatch(how))).error
            assert error.type == kind and text in error.message
        assert await result(crunching.pid) == child != os.getpid()
    assert not is_running(child)


async def test_a_timeout_kills_a_spinning_child_and_counts_neither_its_start_nor_the_wait_for_it(tmp_path, monkeypatch):
    monkeypatch.setenv("SECONDS_TO_IMPORT", "1.1")
    async with Queuety(":memory:", processes=1) as q:
        timed = await crunching.spin.options(timeout=1).dispatch(str(tmp_path / "note"))
        waiting = await crunching.pid.options(timeout=1, max_attempts=1).dispatch()
        assert (await q.wait_for_status(timed)).error.type == "TimeoutError"
        pids = [*map(int, (tmp_path / "note").read_text().split())]
        await gone(pids)
        assert await waiting.result() not in pids


async def test_a_cancel_or_a_stop_kills_a_spinning_child_and_no_other(tmp_path):
    async with Queuety(tmp_path / "q.db", processes=2, shutdown_grace=0):
        cancelled, stopped = [await crunching.spin.dispatch(str(tmp_path / name)) for name in "ab"]
        first, second = await spinning(tmp_path / "a"), await spinning(tmp_path / "b")
        await cancelled.cancel()
        await gone(first)
        assert all(map(is_running, second))
    await gone(second)
    async with Queuety(tmp_path / "q.db", worker=False) as q:
        assert (await q.workflow_status(stopped)).status == "running"


async def test_a_segfault_is_one_failed_attempt(tmp_path):
    async with Queuety(":memory:", processes=1) as q:
        run, other = await q.dispatch_many(
            [crunching.segfault_once.prepare(str(tmp_path / "a")), crunching.pid.options(max_attempts=1).prepare()]
        )
        assert await q.result(run) == {"result": "survived"}
        assert "ProcessDied" in (history := str(await q.workflow_timeline(run))) and "SIGSEGV" in history

        os.kill(idle := (await q.result(other))["result"], signal.SIGKILL)
        await gone([idle])
        await asyncio.sleep(0.05)
        assert await result(crunching.pid.options(max_attempts=1)) != idle


async def test_a_child_that_leaks_is_replaced_and_one_that_passes_its_limit_fails_alone():
    async with Queuety(":memory:", processes=1, process_memory=400 << 20):
        first = [await result(crunching.leak, megabytes=30) for _ in range(3)]
        second = [await result(crunching.leak, files=100) for _ in range(3)]
        with pytest.raises(WorkflowFailed, match="MemoryError"):
            await result(crunching.leak, megabytes=500)
        assert len({*first}) == len({*second}) == 1 and first != second
        assert not any(map(is_running, first + second))


WORKER = """
import asyncio, sys
from application import crunching
from queuety_async import Queuety

async def main():
    async with Queuety(":memory:"):
        print("dispatching")
        run = await crunching.spin.dispatch(sys.argv[1])
        await run.result()

"""


async def test_no_child_outlives_a_worker_that_is_killed(spawn, tmp_path):
    worker = await spawn(WORKER + "if __name__ == '__main__': asyncio.run(main())", tmp_path / "note")
    pids = await spinning(tmp_path / "note")
    worker.send_signal(signal.SIGKILL)
    await gone(pids)
    await worker.wait()  # Nothing is left that has its output open.


async def test_a_script_without_a_guard_is_not_run_again_by_its_child(spawn, tmp_path):
    worker = await spawn(WORKER + "asyncio.run(main())", tmp_path / "note")
    assert await worker.wait() == 1
    assert worker.lines == ["dispatching"] and 'under `if __name__ == "__main__":`' in worker.stderr


async def test_middleware_sees_a_child_that_fails_to_import(monkeypatch):
    async def fall_back(ctx, call_next):
        try:
            return await call_next()
        except ValueError:
            return 0

    monkeypatch.setenv("SECONDS_TO_IMPORT", "not a number")
    async with MemoryQueuety(middleware=[fall_back]):
        assert await result(crunching.pid) == 0


async def test_a_stand_in_runs_in_the_tests_own_process():
    async with MemoryQueuety(overrides={crunching.pid: os.getpid}):
        assert await result(crunching.pid) == os.getpid()


def test_what_a_child_could_not_run_is_refused():
    async def awaited():
        pass

    def with_context(state, ctx):
        pass

    def local():
        pass

    for register, function, fix in [
        (task, awaited, "plain def"),
        (handler, with_context, "ctx"),
        (task, local, "top of a module"),
    ]:
        with pytest.raises(TypeError, match=fix):
            register(process=True)(function)
