"""The statements that the engine really sends must reach rows through an index, however many are stored."""

import asyncio
import re
import sqlite3
from datetime import UTC, datetime

from queuety_async import Queuety, handler

GROWING = ("runs", "journal", "lanes", "records", "workflow_dispatch_keys", "artifacts", "definitions", "tags")


def scans(connection, statement):
    """The tables of ours that a statement reads from end to end."""
    aliases = {alias: table for table, alias in re.findall(r"queuety_(\w+) ([a-z])\b", statement)}
    plan = [row[3] for row in connection.execute("EXPLAIN QUERY PLAN " + statement.replace("-Inf", "0"))]
    if statement.lstrip().startswith("DELETE FROM queuety_lanes") and "lane=? AND rank=? AND run=?" not in str(plan):
        return ["a whole lane"]
    # Walking a partial index in order, up to a limit, is not a scan of the table.
    scanned = [line.split()[1] for line in plan if line.startswith("SCAN") and "queuety_records_due" not in line]
    return [name for name in scanned if aliases.get(name, name.removeprefix("queuety_")) in GROWING]


async def test_hot_statements_use_their_indexes(tmp_path, monkeypatch):
    statements = set()
    connect = sqlite3.connect

    def traced(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(statements.add)
        return connection

    @handler(concurrency_limit=2)
    async def limited(state, ctx):
        await ctx.put_artifact("note", "text")
        await ctx.emit("chunk")

    child = Queuety.workflow("child").delay(0.001).then(limited)
    parent = Queuety.workflow("parent").wait_for_signal("go").start_agents("items", child).wait_for_agent_group()
    monkeypatch.setattr(sqlite3, "connect", traced)
    database = tmp_path / "plans.db"
    async with Queuety(database, worker=False) as client, Queuety(database, concurrency=3):
        ids = [
            await client.dispatch(parent, {"items": [1, 2, 3]}, idempotency_key=f"key {n}", tags={"n": n})
            for n in range(3)
        ]
        await asyncio.gather(*(client.signal(run, "go") for run in ids))
        await asyncio.gather(*map(client.result, ids))
        await client.workflow_status(ids[0])
        await client.workflow_timeline(ids[0])
        await client.workflow_artifacts(ids[0])
        for filters in ({}, {"status": "failed"}, {"name": "child"}, {"status": "failed", "name": "child"}):
            await client.list_workflows(**filters)
        assert await client.delete_workflow(ids[0]) == 4
        assert await client.purge(0) == 8
    monkeypatch.undo()

    ours = [each for each in statements if re.match(r"\s*(SELECT|UPDATE|DELETE|WITH)\b.*queuety_", each, re.DOTALL)]
    # Dropping unused definitions reads every run's hash, which is why it is done only now and then.
    ours = [each for each in ours if "sqlite_master" not in each and "DELETE FROM queuety_definitions" not in each]
    assert all(any(f"queuety_{table}" in each for each in ours) for table in GROWING)
    connection = connect(database)
    try:
        assert scans(connection, "SELECT * FROM queuety_runs r WHERE head = ''") == ["r"]
        assert {each[:150]: found for each in ours if (found := scans(connection, each))} == {}
    finally:
        connection.close()


async def test_each_filter_walks_its_own_index(tmp_path):
    indexes = {
        "runs_by_status (status=? AND id>? AND id<?)": {"status": "running"},
        "runs_by_name (name=? AND status=? AND queue=? AND id>? AND id<?)": {"name": "nobody"},
        "runs_by_name (name=? AND status=? AND queue=? AND id>?": {"queue": "default"},
        "tags_by_value (value=? AND name=? AND run>? AND run<?)": {"tags": {"tenant": "acme"}},
        "keys_by_block (<expr>=? AND dispatch_key>? AND dispatch_key<?)": {"key_prefix": "k"},
        "runs_by_parent (parent=? AND id>? AND id<?)": {"parent": 1},
        "failures_by_type (error_type=? AND run>? AND run<?)": {"error_type": "OSError"},
        "runs_by_time (<expr>=? AND created_at>? AND created_at<?)": {"since": datetime(2000, 1, 1, tzinfo=UTC)},
    }
    async with Queuety(tmp_path / "plans.db", worker=False) as q:
        await q.dispatch("nobody", idempotency_key="key", tags={"tenant": "acme"})
        reader, plans = q._engine.reader, []
        fetch = reader.fetch

        async def explaining(sql, *parameters):
            if "AS id" in sql:
                plans.extend(row[3] for row in await fetch(f"EXPLAIN QUERY PLAN {sql}", *parameters))
            return await fetch(sql, *parameters)

        reader.fetch = explaining
        for index, where in indexes.items():
            plans.clear()
            await q.list_workflows(**where)
            assert any(f"INDEX queuety_{index}" in line for line in plans), plans
