"""Runs that release 0.1 stored are found by every filter."""

from datetime import timedelta

from queuety_async import Queuety


async def test_migrated_runs_are_found_by_every_filter(restore):
    async with Queuety(await restore(1), worker=False) as q:
        every = await q.list_workflows(limit=1000, brief=True)
        failed = [info for info in every if info.status == "failed"]
        assert failed
        tried = set()
        for info in every:
            where = {
                "status": info.status,
                "name": info.name,
                "queue": info.queue,
                "key_prefix": info.idempotency_key,
                "parent": info.parent_workflow_id,
                "error_type": info.error.type if info in failed else None,
                "since": info.created_at,
                "until": info.created_at + timedelta(microseconds=1),
            }
            for name, value in where.items():
                if value is not None:
                    tried.add(name)
                    found = await q.list_workflows(limit=1, before=info.workflow_id + 1, brief=True, **{name: value})
                    assert found == [info], name
        assert tried == where.keys()
        groups = await q.failure_groups()
        assert sorted((each.name, each.step, each.error_type) for each in groups for _ in range(each.count)) == sorted(
            (info.name, info.error.step, info.error.type) for info in failed
        )
        retried = await q.retry_workflows(until=every[0].created_at + timedelta(days=1))
        assert sum(each.count for each in await q.failure_groups()) == len(failed) - retried < len(failed)
