"""Situations that random traffic would seldom bring about. Each checks its own promise, under the seed's faults."""

from faults.stories import (
    budgets,
    bulk,
    damage,
    definitions,
    deleting,
    encryption,
    functions,
    history,
    machines,
    replays,
    schedules,
    spending,
    transactions,
    turns,
    waits,
    webhooks,
)
from faults.stories.telling import STORIES

__all__ = [
    "STORIES",
    "budgets",
    "bulk",
    "damage",
    "definitions",
    "deleting",
    "encryption",
    "functions",
    "history",
    "machines",
    "replays",
    "schedules",
    "spending",
    "transactions",
    "turns",
    "waits",
    "webhooks",
]
