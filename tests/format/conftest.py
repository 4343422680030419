"""Databases of earlier formats: restored from a dump, or written by the source of the release itself."""

import contextlib
import os
import sqlite3
import subprocess
from pathlib import Path

import asyncpg
import pytest

from support.postgres import ProgramMissing

pytest.register_assert_rewrite("format.story")

HERE = Path(__file__).parent
RELEASE_0_1 = "ac1b4a5"


@pytest.fixture
def restore(request, store, tmp_path):
    """`database = await restore(1)` makes a database from the dump of that format."""

    async def restored(number):
        if store == "sqlite":
            path = tmp_path / "restored.db"
            with contextlib.closing(sqlite3.connect(path)) as connection:
                connection.executescript((HERE / f"{number}.sqlite.sql").read_text("utf-8"))
            return str(path)
        cluster = request.getfixturevalue("cluster")
        url = cluster.new_database()
        connection = await asyncpg.connect(url)
        await connection.execute((HERE / f"{number}.postgres.sql").read_text("utf-8"))
        await connection.close()
        return cluster.url(url.rpartition("/")[2], pgbouncer=store == "pgbouncer")

    return restored


@pytest.fixture(scope="session")
def release_source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    try:
        archive = subprocess.run(
            ["git", "archive", RELEASE_0_1, "src"], cwd=HERE.parents[1], capture_output=True, check=True
        )
    except (FileNotFoundError, subprocess.CalledProcessError):
        raise ProgramMissing(
            f"The source of release 0.1 was not found. It takes git, and a clone that has commit {RELEASE_0_1} "
            "(`git fetch --unshallow`)."
        ) from None
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder / "src"


@pytest.fixture
def release(release_source, spawn):
    """`child = await release(role, database)` runs that function of `roles.py` on release 0.1."""

    async def start(role, *arguments):
        path = os.pathsep.join([str(release_source), str(HERE.parent)])
        child = await spawn(HERE / "roles.py", role, *arguments, env={"PYTHONPATH": path})
        assert Path(await child.readline()).is_relative_to(release_source)
        return child

    return start
