"""Write the dumps of the present format: `cd tests && python -m format.write_dumps`.

Run it once, when a new format is about to be released. The dumps of released formats never change.
"""

import asyncio
import contextlib
import multiprocessing
import os
import socket
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

from format import flows, story
from queuety_async.store.schema import FORMAT
from queuety_async.testing import MemoryQueuety
from support.postgres import Cluster


async def fill(database):
    socket.gethostname, sys.tracebacklimit = lambda: "host", 0  # Nothing of this machine goes into the dump.
    q = MemoryQueuety(database, deps={"writing": True}, now=flows.WRITTEN_AT, lease=0.5)
    await q.start()
    await story.begin(q)
    os._exit(0)  # As a crash would, so that one run stays claimed.


def crash_after_filling(database):
    asyncio.run(fill(database))


def write(database):
    child = multiprocessing.get_context("spawn").Process(target=crash_after_filling, args=(database,))
    child.start()
    child.join()
    assert child.exitcode == 0


def main():
    here = Path(__file__).parent
    with tempfile.TemporaryDirectory() as directory:
        write(path := f"{directory}/dump.db")
        with contextlib.closing(sqlite3.connect(path)) as connection, open(here / f"{FORMAT}.sqlite.sql", "x") as dump:
            dump.writelines(f"{statement}\n" for statement in connection.iterdump())
    with Cluster() as cluster, open(here / f"{FORMAT}.postgres.sql", "x") as dump:
        write(url := cluster.new_database())
        # Without its heartbeat, the worker is dead whatever the clock of the machine that restores the dump.
        options = ["--inserts", "--no-owner", "--no-privileges", "--exclude-table-data=queuety_heartbeats"]
        text = subprocess.check_output(["pg_dump", *options, url], text=True)
        dump.writelines(line for line in text.splitlines(keepends=True) if line.strip() and line[0] not in "-\\")


if __name__ == "__main__":
    main()
