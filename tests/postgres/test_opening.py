import asyncio
import logging
import socket
import traceback
from urllib.parse import quote

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from queuety_async import IncompatibleDatabase, Queuety, StoreUnavailable, handler
from queuety_async.store import writer

pytestmark = pytest.mark.stores("postgres")

SECRET = "hunter2"


@handler(name="opening.job")
async def job(state):
    return {"done": True}


async def refusal(url, kind, **options):
    with pytest.raises(kind) as caught:
        async with Queuety(url, **options):
            pass
    return caught.value


@pytest.mark.stores("postgres", "pgbouncer")
async def test_schemas_of_any_name_keep_their_runs_apart(database):
    names = ["", "Mixed Case", 'it\'s "quoted" \\ $1 $$ {x} %', "queuety_runs", "名前"]
    for name in names:
        async with Queuety(database + quote(name)) as q:
            run = await q.dispatch(job, {"name": name}, idempotency_key="same", unique="it's \\ $1", delay=0.001)
            assert (run, await q.result(run, timeout=30)) == (1, {"name": name, "done": True})


async def test_without_a_schema_the_roles_own_is_used(cluster, store):
    url = cluster.new_database()
    name = url.rpartition("/")[2]
    cluster.sql(f"CREATE SCHEMA app; ALTER DATABASE {name} SET search_path = app", name)
    async with Queuety(url) as q:
        await q.result(await q.dispatch(job), timeout=30)
    assert cluster.sql("SELECT DISTINCT schemaname FROM pg_tables WHERE tablename LIKE 'queuety%'", name) == "app"
    cluster.sql(f"ALTER DATABASE {name} SET search_path = nowhere")
    assert "?schema=" in str(await refusal(url, IncompatibleDatabase))


@pytest.mark.stores("postgres", "pgbouncer")
async def test_racing_first_opens_migrate_once(database):
    async def use():
        async with Queuety(database) as q:
            return await q.dispatch(job)

    assert sorted(await asyncio.gather(*(use() for _ in range(6)))) == [1, 2, 3, 4, 5, 6]


async def test_newer_format_is_refused_and_left_alone(q, database, cluster, schema):
    await q.stop()
    cluster.sql(f"UPDATE {schema}.queuety_meta SET value = 99 WHERE name = 'format'")
    assert "Upgrade queuety-async" in str(await refusal(database, IncompatibleDatabase))
    assert cluster.sql(f"SELECT value FROM {schema}.queuety_meta WHERE name = 'format'") == "99"


async def test_someone_elses_tables_are_refused(database, cluster, schema):
    cluster.sql(f"CREATE SCHEMA {schema}; CREATE TABLE {schema}.queuety_meta (id int)")
    assert "did not make" in str(await refusal(database, IncompatibleDatabase))


async def test_without_create_an_empty_schema_stays_absent(database, cluster, schema):
    assert "queuety migrate" in str(await refusal(database, IncompatibleDatabase, create=False))
    assert cluster.sql(f"SELECT count(*) FROM pg_namespace WHERE nspname = '{schema}'") == "0"


async def test_database_that_cannot_hold_all_text_is_refused(cluster, store):
    cluster.sql("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0")
    assert "UTF8" in str(await refusal(cluster.url("latin"), IncompatibleDatabase))


async def test_role_needs_no_right_to_create_once_the_schema_is_migrated(database, cluster, schema):
    cluster.sql(f"CREATE ROLE {schema} LOGIN")
    limited = database.replace("postgres@", f"{schema}@")
    assert "permission denied" in str(await refusal(limited, IncompatibleDatabase))
    async with Queuety(database, worker=False):
        cluster.sql(
            f"""GRANT USAGE ON SCHEMA {schema} TO {schema};
            GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {schema};
            GRANT SELECT, USAGE ON ALL SEQUENCES IN SCHEMA {schema} TO {schema}"""
        )
    async with Queuety(limited) as q:
        assert await q.result(await q.dispatch(job, delay=0.001), timeout=30) == {"done": True}


async def test_backup_points_to_pg_dump(q, tmp_path):
    with pytest.raises(ValueError, match="pg_dump"):
        await q.backup(tmp_path / "copy")


def told(error):
    """Everything that a report of the error could show, suppressed causes included."""
    causes = []
    while error:
        causes += [repr(error), *traceback.format_exception_only(error)]
        error = error.__cause__ or error.__context__
    return "".join(causes)


async def test_missing_server_is_named_without_the_password(store, caplog):
    caplog.set_level(logging.DEBUG)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{unused.getsockname()[1]}/app"
        for url in (f"postgresql://me:{SECRET}@{place}", f"postgresql://{place}?user=me@x&password={SECRET}"):
            error = await refusal(url, StoreUnavailable)
            assert place in str(error)
            assert SECRET not in told(error) + caplog.text + repr(Queuety(url))


@pytest.mark.parametrize("password", ["{0}/{0}", "{0}@{0}", "{0}#{0}", "{0}?{0}", "[{0}", "1?{0}={0}", "1/{0}"])
async def test_password_that_breaks_the_url_is_not_repeated(cluster, store, password):
    url = cluster.url().replace("postgres@", f"127.0.0.1:{password.format(SECRET)}@")
    error = await refusal(url, ValueError)
    assert "percent-encode" in str(error)
    assert SECRET not in told(error)


@pytest.mark.parametrize(
    "form",
    [
        " postgresql://{}",
        '"postgresql://{}"',
        "PostgreSQL://{}",
        "jdbc:postgresql://{}",
        "postgresql:/{}",
        "host=db password={}",
    ],
)
def test_mistyped_url_is_not_taken_for_a_file_and_shown(store, form):
    with pytest.raises(ValueError, match="postgresql://...") as caught:
        Queuety(form.format(f"me:{SECRET}@127.0.0.1/app"))
    assert SECRET not in told(caught.value)


async def test_password_reaches_no_log_span_or_run_during_an_outage(proxy, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setattr(writer, "PATIENCE", 0)
    spans, tracers = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    tracers.add_span_processor(SimpleSpanProcessor(spans))
    async with Queuety(proxy.url.replace("postgres@", f"postgres:{SECRET}@"), tracer_provider=tracers) as q:
        run = await q.dispatch(job)
        await q.result(run, timeout=30)
        shown = repr([q, await q.workers(), await q.export_workflow(run)])
        await proxy.close()
        for call in (q.dispatch(job), q.workflow_status(run)):
            with pytest.raises(StoreUnavailable) as caught:
                await call
            shown += told(caught.value)
    shown += caplog.text + "".join(span.to_json() for span in spans.get_finished_spans())
    assert "The database is unavailable" in shown and '"status_code": "ERROR"' in shown
    assert SECRET not in shown


async def test_password_is_checked_and_never_shown(database, cluster, schema):
    password = SECRET + "/@#? %"
    cluster.sql(f"CREATE ROLE {schema} LOGIN SUPERUSER PASSWORD '{password}'")
    rules = cluster.folder / "data" / "pg_hba.conf"
    rules.write_text(f"host all {schema} 127.0.0.1/32 scram-sha-256\n{rules.read_text()}")
    await asyncio.to_thread(cluster.restart)
    right = database.replace("postgres@", f"{schema}:{quote(password, safe='')}@")
    async with Queuety(right) as q:
        assert await q.result(await q.dispatch(job), timeout=30) == {"done": True}
    for url, cause in [
        (database.replace("postgres@", f"{schema}:{SECRET}@"), "password"),
        (database.replace("postgres@", f"{schema}@"), "password"),
        (right.replace("/postgres?", "/absent?"), "absent"),
        (right + "&sslmode=sometimes", "sslmode"),
        (right + "&colour=red", "colour"),
    ]:
        error = await refusal(url, IncompatibleDatabase)
        assert cause in str(error)
        assert SECRET not in told(error)
