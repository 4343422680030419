"""`queuety workflow delete` and `queuety scrub`."""

from queuety_async import Queuety

HELD = Queuety.workflow("held").wait_for_signal("go")


async def test_delete_refuses_an_unfinished_run_until_cancel(q, queuety):
    run = await q.dispatch(Queuety.workflow("outer").run_workflow(HELD))
    assert "has not finished" in (await queuety("workflow", "delete", run, code=1)).stderr
    assert (await queuety("workflow", "delete", run, "--cancel")).stdout == "Deleted 2 runs.\n"
    await queuety("workflow", "delete", run, code=3)
    assert await queuety.json("scrub") == {"scrubbed": True}


async def test_delete_all_needs_a_filter_and_shows_its_progress(q, queuety):
    await q.dispatch_many(HELD, [{}] * 3, tags={"tenant": "acme"})
    await q.dispatch(HELD, tags={"tenant": "other"}, idempotency_key="kept")
    assert "at least one filter" in (await queuety("workflow", "delete-all", "--cancel", code=2)).stderr
    acme = ("workflow", "delete-all", "--tag", "tenant=acme", "--cancel")
    assert (await queuety(*acme, "--dry-run")).stdout == "Would delete 3 runs.\n"
    done = await queuety(*acme)
    assert (done.stdout, done.stderr.splitlines()[-1]) == ("Deleted 3 runs.\n", "3 of 3 runs (100%)")
    assert await queuety.json("workflow", "delete", "key:kept", "--cancel") == {"deleted": 1}
