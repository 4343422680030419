"""A run's descendants in reading order, each with the cost of its branch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from queuety_async import WorkflowInfo


@dataclass(slots=True)
class Branch:
    run: WorkflowInfo
    depth: int
    cost: int
    """Its own cost and that of the descendants shown."""


def arrange(root: int, runs: Sequence[WorkflowInfo]) -> list[Branch]:
    children: dict[int | None, list[WorkflowInfo]] = defaultdict(list)
    for run in runs:
        children[run.parent_workflow_id].append(run)
    branches: list[Branch] = []

    def add(run: WorkflowInfo, depth: int) -> int:
        branch = Branch(run, depth, run.budget["cost_units"])
        branches.append(branch)
        branch.cost += sum(add(child, depth + 1) for child in children[run.workflow_id])
        return branch.cost

    for run in children[root]:
        add(run, 0)
    return branches
