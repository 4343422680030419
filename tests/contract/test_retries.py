"""Attempts, backoff and timeouts."""

import asyncio
from datetime import timedelta

import pytest

from contract.parts import count, fails, flow, run
from queuety_async import NonRetryable, Queuety, RetryAfter, handler
from queuety_async.testing import MemoryQueuety


def failing(attempts, error=ConnectionError, **options):
    @handler(**options)
    async def always_fails(state, ctx):
        attempts.append(ctx.attempt)
        raise error

    return always_fails


@pytest.mark.parametrize(
    ("workflow", "on_handler", "step", "expected"),
    [(None, None, None, 3), (2, None, None, 2), (2, 4, None, 4), (2, 4, 1, 1), (5, 3, None, 3)],
)
async def test_attempts_come_from_the_step_then_the_handler_then_the_workflow(q, workflow, on_handler, step, expected):
    attempts = []
    builder = flow("w").then(failing(attempts, backoff=0, max_attempts=on_handler), max_attempts=step)
    info = await fails(q, builder.max_attempts(workflow) if workflow else builder, kind="ConnectionError")
    assert attempts == list(range(1, expected + 1))
    assert (info.budget["transitions"], info.budget["cost_units"]) == (0, 0)


async def test_non_retryable_fails_at_once_also_from_a_task_group(q):
    for error in (NonRetryable("no"), ExceptionGroup("tasks", [OSError(), NonRetryable("no")])):
        attempts = []
        info = await fails(q, failing(attempts, error, backoff=0), kind="NonRetryable")
        assert (attempts, info.error.message) == ([1], "no")


@pytest.mark.parametrize("error", [SystemExit, asyncio.CancelledError, StopIteration, StopAsyncIteration])
async def test_unusual_exceptions_fail_the_run_and_not_the_runtime(q, error):
    @handler(max_attempts=1)
    def in_thread(state):
        raise error

    await fails(q, failing([], error, max_attempts=1))
    await fails(q, in_thread)
    assert await run(q, count) == {"n": 1}


@pytest.mark.parametrize(
    ("options", "error", "delays"),
    [
        ({}, OSError, [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]),
        ({"backoff": "linear"}, OSError, [1, 2, 3, 4]),
        ({"backoff": timedelta(minutes=20)}, OSError, [1200, 1200]),
        ({"backoff": [5, timedelta(hours=1)]}, OSError, [5, 3600, 3600]),
        ({"backoff": 1}, RetryAfter(timedelta(days=2)), [172800, 172800]),
    ],
)
async def test_backoff_sets_the_time_of_the_next_attempt(options, error, delays):
    attempts = []
    async with MemoryQueuety() as q:
        run_id = await q.dispatch(failing(attempts, error, max_attempts=len(delays) + 1, **options))
        await q.advance(seconds=sum(delays) + 1)
        times = [event.at for event in await q.workflow_timeline(run_id) if event.kind == "attempt"]
    assert len(times) == len(delays) + 1
    for index, delay in enumerate(delays):
        waited = (times[index + 1] - times[index]).total_seconds()
        assert delay * (1 if options else 0.8) - 0.01 <= waited <= delay + 0.01


async def test_backoff_holds_no_slot_and_survives_a_restart(database):
    attempts = []
    async with Queuety(database, concurrency=1) as q:
        run_id = await q.dispatch(failing(attempts, backoff=3600))
        await run(q, count)
    async with q:
        await run(q, count)
        assert (attempts, (await q.workflow_status(run_id)).status) == ([1], "running")


async def test_retry_after_overrides_a_long_backoff_and_uses_an_attempt(q):
    attempts = []
    await fails(q, failing(attempts, RetryAfter(0.01), backoff=3600), kind="RetryAfter")
    assert attempts == [1, 2, 3]


async def test_timeout_cancels_the_attempt_and_retries_it(q):
    cleaned = []

    @handler(timeout=3600, backoff=0)
    async def hang(state, ctx):
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            cleaned.append(ctx.attempt)

    info = await fails(q, flow("w").then(hang, timeout=timedelta(milliseconds=10)), kind="TimeoutError")
    assert cleaned == [1, 2, 3]
    assert "0.01 s" in info.error.message
