"""The hardware and versions that a set of figures belongs to."""

import os
import platform
import sqlite3
import statistics
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from time import perf_counter

from .systems import SYSTEMS


def describe(folder: Path, systems: list[str]) -> dict:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    packages = [package for name in systems for package in SYSTEMS[name].packages]
    return {
        "hardware": f"{os.cpu_count()} {platform.machine()} cores, {memory / 2**30:.0f} GiB, "
        f"{platform.system()}, {fsync_seconds(folder) * 1e6:,.0f} µs to append 4 kB and fsync",
        "versions": {
            "Python": platform.python_version(),
            "SQLite": sqlite3.sqlite_version,
            **{package: version_of(package) for package in packages},
        },
    }


def version_of(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:  # Two checkouts are compared by putting each on PYTHONPATH in turn.
        return "from PYTHONPATH"


def fsync_seconds(folder: Path) -> float:
    samples = []
    with (folder / "fsync").open("wb", buffering=0) as file:
        for _ in range(100):
            start = perf_counter()
            file.write(bytes(4096))
            os.fsync(file.fileno())
            samples.append(perf_counter() - start)
    return statistics.median(samples)
