"""A run's descendants in reading order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from queuety_async import WorkflowInfo


def arrange(root: int, runs: Sequence[WorkflowInfo]) -> list[tuple[WorkflowInfo, int]]:
    """Each with its depth."""
    children: dict[int | None, list[WorkflowInfo]] = defaultdict(list)
    for run in runs:
        children[run.parent_workflow_id].append(run)

    def below(parent: int, depth: int) -> Iterator[tuple[WorkflowInfo, int]]:
        for run in children[parent]:
            yield run, depth
            yield from below(run.workflow_id, depth + 1)

    return [*below(root, 0)]
