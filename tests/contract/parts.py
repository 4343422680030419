"""Small handlers and workflows from which the contract tests build their cases."""

import json

import pytest

from queuety_async import NonRetryable, Queuety, WorkflowFailed, handler

PATIENCE = 30
flow = Queuety.workflow


@handler(name="contract.noop")
async def noop(state):
    return None


@handler(name="contract.count")
async def count(state):
    return {"n": state.get("n", 0) + 1}


@handler(name="contract.echo")
async def echo(state, item):
    return item


@handler(name="contract.scripted")
async def scripted(state, ctx):
    """Returns what the payload's `_script` holds for this step, and fails if that is "fail"."""
    output = state["_script"][ctx.step_name]
    if output == "fail":
        raise NonRetryable("as scripted")
    return output


@handler(name="contract.obey")
async def obey(state):
    if state.get("fail"):
        raise NonRetryable("as told")


HELD = flow("held").wait_for_signal("go").then(obey)
"""Waits until `finish` completes or fails it."""


def script(*outputs):
    """A workflow whose steps s0, s1, ... return these outputs, and the payload that makes them."""
    builder = flow("scripted")
    for index in range(len(outputs)):
        builder = builder.then(scripted, f"s{index}")
    return builder, {"_script": {f"s{index}": output for index, output in enumerate(outputs)}}


def size(value):
    return len(json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode())


async def run(q, target, payload=None, **options):
    """The final state of a new run."""
    return await q.result(await q.dispatch(target, payload, **options), timeout=PATIENCE)


async def reaches(q, run_id, status):
    info = await q.wait_for_status(run_id, status, timeout=PATIENCE)
    assert info.status == status, info.error
    return info


async def ended(q, target, payload=None, status="completed", **options):
    """The status of a new run, which must end this way."""
    return await reaches(q, await q.dispatch(target, payload, **options), status)


async def fails(q, target, payload=None, kind=None, **options):
    """The status of a new run, which must fail with this type of error."""
    run_id = await q.dispatch(target, payload, **options)
    with pytest.raises(WorkflowFailed) as caught:
        await q.result(run_id, timeout=PATIENCE)
    assert kind in (None, caught.value.error.type), caught.value
    return await q.workflow_status(run_id)


async def held(q, count):
    return await q.dispatch_many(HELD, [{} for _ in range(count)])


async def finish(q, run_id, **data):
    """End a `HELD` run with this data in its state."""
    await q.signal(run_id, "go", data)
    await reaches(q, run_id, "failed" if data.get("fail") else "completed")
