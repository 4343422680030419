"""What one measurement is given, and what it gives back."""

import importlib
from dataclasses import dataclass


@dataclass(frozen=True)
class Trial:
    system: str
    workload: str
    database: str
    seconds: float
    backlog: int
    load_seconds: float
    tuning: dict

    @property
    def module(self):
        return importlib.import_module(f"benchmarks.systems.{self.system}")


@dataclass(frozen=True)
class Outcome:
    value: float
    durability: str | None
    # Set when the system did an easier job than the one asked for.
    shortfall: str = ""
    note: str = ""


def check(answer, expected):
    if answer != expected:
        raise RuntimeError(f"Wrong answer: {answer!r:.200} instead of {expected!r:.200}")
