"""Filters, keys and bulk changes on the command line."""

import pytest

from queuety_async import NonRetryable, Queuety, handler

pytestmark = pytest.mark.stores("sqlite")


@handler(name="cli.refuse")
async def refuse(state):
    raise NonRetryable("no \x1b[2Jcard")


async def test_a_key_stands_wherever_an_id_does(q, queuety):
    run = await queuety.json("dispatch", "nobody", "--idempotency-key", "a:1", "--tag", "t=x=y", "--tag", "u=顧客")
    assert (await queuety.json("workflow", "status", "key:a:1"))["tags"] == {"t": "x=y", "u": "顧客"}
    assert "t=x=y" in (await queuety("workflow", "status", "key:a:1")).stdout
    assert await queuety.json("workflow", "cancel", "key:a:1") == run
    assert await queuety.json("workflow", "list", "--parent", "key:a:1", "--before", "key:a:1") == []
    assert "No run has the key 'b'" in (await queuety("machine", "status", "key:b", code=3)).stderr
    assert "key:TEXT" in (await queuety("workflow", "status", "a:1", code=2)).stderr
    await queuety("workflow", "status", "key:", code=2)


async def test_failures_are_grouped_and_changed_in_bulk_with_progress(q, queuety):
    ids = await q.dispatch_many(refuse, [{}] * 3, tags={"tenant": "acme"})
    held = await q.dispatch(Queuety.workflow("held").wait_for_signal("go"), tags={"tenant": "acme"})
    for run in ids:
        await q.wait_for_status(run, "failed")
    acme = ("--tag", "tenant=acme", "--since", "1h", "--until", "2100-01-01")
    assert (await queuety.json("workflow", "count", *acme))["failed"] == 3
    listed = await queuety.json("workflow", "list", *acme, "--status", "paused", "--status", "waiting_for_signal")
    assert [each["workflow_id"] for each in listed] == [held]
    table = (await queuety("workflow", "failures", *acme)).stdout
    assert table.splitlines()[1].split()[:2] == ["3", "cli.refuse"]
    assert "\x1b" not in table
    assert (await queuety("workflow", "cancel-all", *acme, "--dry-run")).stdout == "Would cancel 1 run.\n"
    retried = await queuety("workflow", "retry-all", "--error-type", "NonRetryable")
    assert (retried.stdout, retried.stderr) == ("Retried 3 runs.\n", "0 of 3 runs (0%)\n3 of 3 runs (100%)\n")
    assert await queuety.json("workflow", "cancel-all", "--name", "held") == {"count": 1, "dry_run": False}


async def test_a_missing_or_bad_filter_is_refused(q, queuety):
    for bad in ((), ("--key-prefix", ""), ("--tag", "acme"), ("--tag", "tenant="), ("--tag", "a=1", "--tag", "a=2")):
        await queuety("workflow", "cancel-all", *bad, code=2)
    for time in ("", "soon", "2027-01-31T09:00", "99999999999d"):
        await queuety("workflow", "list", "--since", time, code=2)
