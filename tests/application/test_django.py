"""A Django project with a worker, on Django's own connections."""

import json
from urllib.parse import urlsplit

import asyncpg
import pytest

SETTINGS = """
import json, os
INSTALLED_APPS = ["shop"]
DATABASES = {"default": {**json.loads(os.environ["SHOP_DATABASE"]), "CONN_MAX_AGE": None}}
"""
MODELS = """
from django.db import models

class Order(models.Model):
    id = models.AutoField(primary_key=True)
"""
TASKS = """
from django.db import connection
from queuety_async import task
from shop.models import Order

def backend():
    Order.objects.count()
    return connection.connection.info.backend_pid

@task(max_attempts=1)
def in_thread() -> int:
    return backend()

@task(max_attempts=1, process=True)
def in_process() -> int:
    return backend()

@task(max_attempts=1)
async def on_loop() -> int:
    return (await Order.objects.acreate()).id
"""
WORKER = """
import asyncio, sys
import asyncpg
from queuety_async import Queuety

async def main():
    from queuety_async.integrations.django import DjangoMiddleware

    async with Queuety(":memory:", middleware=[DjangoMiddleware("shop.settings")], processes=1) as q:
        admin = await asyncpg.connect(sys.argv[1])
        await admin.execute("CREATE TABLE shop_order (id serial)")

        async def run(name):
            return (await q.result(await q.dispatch("shop.tasks." + name), timeout=60))["result"]

        for name in ("in_thread", "in_process"):
            first = await run(name)
            kept = await run(name) == first
            await admin.execute("SELECT pg_terminate_backend($1, 5000)", first)
            print(name, kept, await run(name) != first)

        others = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
        before = await admin.fetchval(others)
        print(sorted(await asyncio.gather(*(run("on_loop") for _ in range(3)))))
        while await admin.fetchval(others) > before:
            await asyncio.sleep(0.01)
        await admin.close()

if __name__ == "__main__":
    asyncio.run(main())
"""


@pytest.mark.stores("postgres")
async def test_a_worker_sets_django_up_and_a_dropped_connection_fails_no_attempt(database, spawn, tmp_path):
    (tmp_path / "shop").mkdir()
    for name, source in {"__init__": "", "settings": SETTINGS, "models": MODELS, "tasks": TASKS}.items():
        (tmp_path / "shop" / f"{name}.py").write_text(source)
    url = urlsplit(database)
    admin = await asyncpg.connect(url._replace(query="").geturl())
    await admin.execute("CREATE DATABASE django_shop")
    await admin.close()
    own = {
        "NAME": "django_shop",
        "HOST": url.hostname,
        "PORT": url.port,
        "USER": url.username,
        "PASSWORD": url.password,
    }
    settings = json.dumps({"ENGINE": "django.db.backends.postgresql", **own})
    worker = await spawn(WORKER, url._replace(path="/django_shop", query="").geturl(), env={"SHOP_DATABASE": settings})
    assert await worker.finish(90) == ["in_thread True True", "in_process True True", "[1, 2, 3]"]


async def test_a_plain_import_loads_no_framework(spawn):
    child = await spawn(
        """
        import sys
        from queuety_async import *

        SyncQueuety("q.db").dispatch("job")
        optional = {"asgiref", "django", "flask", "gunicorn", "psycopg", "sentry_sdk", "sqlalchemy"}
        print(sorted(optional & {*sys.modules}))
        """
    )
    assert await child.finish() == ["[]"]
