"""The public enumerations. Their lower-case strings are accepted wherever a member is."""

from enum import StrEnum
from typing import Final

END: Final = "__end__"
"""As `next=` or `"_next_step"`, completes the run."""


class _Choice(StrEnum):
    @classmethod
    def _missing_(cls, value: object) -> None:
        raise ValueError(f"{value!r} is not a {cls.__name__}. Use one of: {', '.join(cls)}.")


class WorkflowStatus(_Choice):
    """Where a run stands."""

    RUNNING = "running"
    PAUSED = "paused"
    WAITING_FOR_SIGNAL = "waiting_for_signal"
    WAITING_FOR_WORKFLOWS = "waiting_for_workflows"
    WAITING_FOR_TIMER = "waiting_for_timer"
    WAITING_FOR_BUDGET = "waiting_for_budget"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


class WaitMode(_Choice):
    """How many of the awaited runs or signals end a wait."""

    ALL = "all"
    ANY = "any"
    QUORUM = "quorum"
    SETTLED = "settled"


class ForEachMode(_Choice):
    """How many branches end a fan-out."""

    ALL = "all"
    FIRST_SUCCESS = "first_success"
    QUORUM = "quorum"
    SETTLED = "settled"


class Priority(_Choice):
    """Which waiting work gets the next free slot."""

    LOW = "low"
    NORMAL = "normal"
    HIGH = "high"
    URGENT = "urgent"
