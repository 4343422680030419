"""Why a run has failed or stalled."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass

from queuety_async import DamagedData, Queuety, TimelineEvent, WorkflowDigest, WorkflowInfo, WorkflowNotFound

_CHILDREN, _DEPTH = 5, 5
_MISMATCH = re.compile(
    r"The replay of .*? differs from its record, which has (.*), where the code (.*)\. Deploy code that fits", re.DOTALL
)
_CALLED = re.compile(r"(?:has )?(?:a call of|the child workflow) (\S+)")


@dataclass(slots=True)
class Cause:
    run: WorkflowInfo
    depth: int
    attempt: TimelineEvent | None
    """The one whose error became the run's."""


@dataclass(slots=True)
class Mismatch:
    recorded: str
    found: str
    task: str | None
    """Set if both sides call this task, so that only its arguments differ."""


async def digest_of(q: Queuety, run_id: int) -> WorkflowDigest | None:
    """A run that is damaged is still shown."""
    with contextlib.suppress(DamagedData, WorkflowNotFound):
        return await q.workflow_digest(run_id)
    return None


def fatal_attempts(run: WorkflowInfo, digest: WorkflowDigest | None) -> list[TimelineEvent]:
    """A call's comes before the body's that passed it on. A run that failed on a budget or a wait has none."""
    failures = digest.failures if digest and run.error else []
    fatal = [each for each in failures if run.error and each.details["error"]["message"] in run.error.message]
    calls = [each for each in fatal if each.details["role"] != "turn"]
    return calls[:1] + [each for each in fatal if each.details["role"] == "turn"][:1]


async def among_children(q: Queuety, parent: int, depth: int = 0) -> list[Cause]:
    """The newest children that have failed. The first is followed down to where its failure began."""
    causes = []
    for child in await q.list_workflows("failed", limit=1 if depth else _CHILDREN, brief=True, parent=parent):
        attempts = fatal_attempts(child, await digest_of(q, child.workflow_id))
        causes.append(Cause(child, depth, attempts[0] if attempts else None))
        if len(causes) == 1 and depth < _DEPTH:
            causes += await among_children(q, child.workflow_id, depth + 1)
    return causes


def mismatch(stalled_reason: str | None) -> Mismatch | None:
    """The two sides of a replay that has diverged."""
    if not (sides := _MISMATCH.match(stalled_reason or "")):
        return None
    recorded, found = (called[1] if (called := _CALLED.match(side)) else None for side in sides.groups())
    return Mismatch(sides[1], sides[2], recorded if recorded == found else None)
