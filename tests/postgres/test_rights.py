"""Who may use the tables."""

import re
from pathlib import Path

import asyncpg
import pytest

from queuety_async import IncompatibleDatabase, Queuety, handler

pytestmark = pytest.mark.stores("postgres")

MANUAL = Path(__file__).parents[2] / "docs/how-to/postgresql.md"
OPEN_TO = """
    SELECT count(*) FROM (
        SELECT relname FROM pg_class WHERE CASE relkind
            WHEN 'r' THEN has_table_privilege('{0}', oid, 'SELECT, INSERT, UPDATE, DELETE, TRUNCATE')
            WHEN 'S' THEN has_sequence_privilege('{0}', oid, 'SELECT, USAGE, UPDATE') END
        UNION ALL SELECT proname FROM pg_proc WHERE has_function_privilege('{0}', oid, 'EXECUTE')
    ) open WHERE relname LIKE 'queuety%'"""


@handler(name="rights.job")
async def job():
    return {"done": True}


async def works(url):
    async with Queuety(url) as q:
        assert await q.result(await q.dispatch(job, delay=0.001), timeout=30) == {"done": True}


class Hosted:
    """A database whose default privileges give everything in `public` to an anonymous role."""

    def __init__(self, cluster):
        self.url = cluster.new_database()
        name = self.url.rpartition("/")[2]
        self.sql = lambda statement: cluster.sql(statement, name)
        self.anon, self.app = f"anon_{name}", f"app_{name}"
        self.app_url = self.url.replace("postgres@", f"{self.app}@")
        self.sql(f"CREATE ROLE {self.anon}; CREATE ROLE {self.app} LOGIN")
        for kind in ("TABLES", "SEQUENCES", "FUNCTIONS"):
            self.sql(f"ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT ALL ON {kind} TO {self.anon}")

    def grant(self, schema, *, execute=True):
        lines = re.search(r"```sql\n(GRANT.*?)```", MANUAL.read_text(), re.DOTALL)[1].splitlines()
        grants = "".join(line for line in lines if execute or "EXECUTE" not in line)
        self.sql(grants.replace("SCHEMA queuety TO app", f"SCHEMA {schema} TO {self.app}"))


@pytest.fixture
def hosted(cluster, store):
    return Hosted(cluster)


@pytest.mark.parametrize("schema", ["public", "queuety"])
async def test_manuals_grants_are_what_a_restricted_role_needs(hosted, schema):
    hosted.sql("ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC")
    await works(f"{hosted.url}?schema={schema}")
    hosted.grant(schema, execute=False)
    with pytest.raises(IncompatibleDatabase, match="GRANT EXECUTE"):
        await works(f"{hosted.app_url}?schema={schema}")
    hosted.grant(schema)
    await works(f"{hosted.app_url}?schema={schema}")


async def test_public_schema_shows_other_roles_nothing_of_ours(hosted):
    hosted.sql("ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO PUBLIC; CREATE TABLE orders (id int)")
    await works(hosted.url)
    assert [hosted.sql(OPEN_TO.format(role)) for role in (hosted.anon, hosted.app)] == ["0", "0"]
    assert hosted.sql(f"SELECT has_table_privilege('{hosted.anon}', 'orders', 'INSERT')") == "t"


async def test_new_function_is_closed_too_and_later_grants_stay(hosted):
    await works(hosted.url)
    hosted.grant("public")
    function = hosted.sql("SELECT proname FROM pg_proc WHERE proname LIKE 'queuety_lock%'")
    hosted.sql(f"GRANT SELECT ON queuety_runs TO {hosted.anon}; DROP FUNCTION {function}")
    await works(hosted.url)
    assert hosted.sql(OPEN_TO.format(hosted.anon)) == "1"
    await works(hosted.app_url)


async def test_leaving_format_1_closes_what_was_open_and_keeps_the_applications_grants(hosted):
    connection = await asyncpg.connect(hosted.url)
    await connection.execute((Path(__file__).parents[1] / "format/1.postgres.sql").read_text("utf-8"))
    await connection.close()
    hosted.grant("public", execute=False)
    assert hosted.sql(OPEN_TO.format(hosted.anon)) != "0"
    with pytest.raises(IncompatibleDatabase, match="`queuety migrate` as the owner"):
        await works(hosted.app_url)
    async with Queuety(hosted.url, worker=False):
        assert hosted.sql(OPEN_TO.format(hosted.anon)) == "0"
    await works(hosted.app_url)
