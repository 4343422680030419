"""The server explains every statement that the public calls run, those inside its functions too."""

import asyncio
import json
import re

import pytest

from queuety_async import NonRetryable, Queuety, handler

pytestmark = pytest.mark.stores("postgres", "pgbouncer")

STORED = 50_000
MOST_PAGES = 120
EXPLAINING = {
    "session_preload_libraries": "auto_explain",
    "auto_explain.log_min_duration": "0",
    "auto_explain.log_nested_statements": "on",
    "auto_explain.log_analyze": "on",
    "auto_explain.log_buffers": "on",
    "auto_explain.log_timing": "off",
    "auto_explain.log_format": "json",
}
GROW = f"""
    INSERT INTO queuety_runs SELECT id, 1, 1, 0, '', 'cancelled', 'old', 'default', NULL, 'old', id - 1, '', 0
        FROM generate_series(1001, {STORED}) id;
    INSERT INTO queuety_journal SELECT id, 1, '[]' FROM generate_series(1001, {STORED}) id;
    INSERT INTO queuety_lanes SELECT 't', 4e15 + id, id FROM generate_series(1001, {STORED}) id;
    INSERT INTO queuety_records SELECT 'unique:' || id, 1, id FROM generate_series(1001, {STORED}) id;
    INSERT INTO queuety_workflow_dispatch_keys SELECT 'old' || id, id FROM generate_series(1001, {STORED}) id;
    INSERT INTO queuety_artifacts SELECT id, 'a', '', 'text', '{{}}', 0, '' FROM generate_series(1001, {STORED}) id;
    INSERT INTO queuety_tags SELECT id, 'tenant', 'old' FROM generate_series(1001, {STORED}) id;
    INSERT INTO queuety_failures SELECT id, 'Old', 'old', '', 0, 'default' FROM generate_series(1001, {STORED}) id;
    SELECT setval('queuety_ids', {STORED})"""


@handler(name="plans.step", concurrency_limit=5)
async def step(ctx):
    await ctx.put_artifact("note", "text")
    await ctx.emit("chunk")


@handler(name="plans.refuse")
async def refuse():
    raise NonRetryable("no")


CHILD = Queuety.workflow("plans.child").then(step)
PARENT = Queuety.workflow("plans").delay(0.01).run_workflow(CHILD).wait_for_approval()


async def use(q, client, key):
    run = await client.dispatch(PARENT, idempotency_key=key, tags={"tenant": key}, queue="plans")
    await client.wait_for_status(run, "waiting_for_signal", timeout=30)
    await client.open_gates()
    await client.list_workflows("waiting_for_signal")
    await client.list_workflows(name="plans")
    await client.list_workflows(limit=1)
    await client.approve_workflow(run)
    await client.result(run, timeout=30)
    (child,) = await client.list_workflows(name="plans.child", limit=1)
    await client.workflow_status(run)
    await client.workflow_timeline(run)
    await client.workflow_children(run)
    await client.workflow_artifacts(child.workflow_id)
    await client.workflow_artifact(child.workflow_id, "note")
    await client.workflow_names()
    await client.count_workflows(cap=10)
    await client.workers()
    await client.find(key)
    since = (await client.workflow_status(run)).created_at
    failed = await client.dispatch(refuse, idempotency_key=f"{key}!", tags={"tenant": key})
    await client.wait_for_status(failed, "failed", timeout=30)
    filters = {
        "queue": "plans",
        "tags": {"tenant": key},
        "key_prefix": key,
        "parent": run,
        "since": since,
        "error_type": "NonRetryable",
    }
    for name, value in filters.items():
        await client.list_workflows(**{name: value})
        await client.count_workflows(**{name: value})
        await client.failure_groups(**{name: value})
    await client.list_workflows(**filters)
    assert await client.cancel_workflows(tags={"tenant": key}, error_type="NonRetryable") == 1
    await q.result(await q.dispatch(step, unique="one"), timeout=30)


def plans_in(log):
    for text in re.findall(r"plan:\n(\t\{.*?\n\t\})", log, re.DOTALL):
        yield json.loads(text)


@pytest.mark.parametrize("statistics", ["none", "of a few rows", "of full tables"])
async def test_no_statement_reads_more_as_the_tables_grow(cluster, store, statistics):
    url = cluster.new_database(pgbouncer=store == "pgbouncer")
    name = url.rpartition("/")[2]
    cluster.sql("".join(f"ALTER DATABASE {name} SET {key} = '{value}';" for key, value in EXPLAINING.items()))
    log = cluster.folder / "postgres.log"

    async def sql(statement):
        return await asyncio.to_thread(cluster.sql, statement, name)

    async with Queuety(url) as q, Queuety(url, worker=False) as client:
        tables = (await sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")).split()
        await sql("".join(f"ALTER TABLE {table} SET (autovacuum_enabled = off);" for table in tables))
        if statistics == "of a few rows":
            await use(q, client, "first")
            await sql(f"VACUUM ANALYZE {', '.join(tables)}")
        await use(q, client, "small")
        await sql(GROW)
        if statistics == "of full tables":
            await sql(f"ANALYZE {', '.join(tables)}")
        start = log.stat().st_size
        await use(q, client, "large")
    plans = [plan for plan in plans_in(log.read_bytes()[start:].decode()) if "pg_" not in plan["Query Text"]]
    assert any("UPDATE" in plan["Query Text"] for plan in plans)
    costly = {
        " ".join(plan["Query Text"].split()): re.findall(r"'(?:Index|Relation) Name': '(\w+)'", str(plan))
        for plan in plans
        if plan["Plan"]["Node Type"] != "Result" or "queuety_commit" not in plan["Query Text"]
        if plan["Plan"]["Shared Hit Blocks"] + plan["Plan"]["Shared Read Blocks"] > MOST_PAGES
    }
    assert not costly, json.dumps(costly, indent=1)
