"""Lays out a run's steps in a column, with each jump on a track of its own beside it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from typing import Final

from queuety_async import WorkflowOutline
from queuety_async.dashboard.text import tone

NODE_WIDTH: Final = 204
NODE_HEIGHT: Final = 40
_PITCH = 56
_TRACK = 20
_KINDS = {
    "then": "step",
    "for_each": "for each",
    "start": "start runs",
    "nested": "nested run",
    "wait_runs": "wait for runs",
    "wait_signals": "wait for signal",
    "gate": "human gate",
}


@dataclass(slots=True)
class Node:
    name: str
    kind: str
    tone: str
    visits: int
    y: int


@dataclass(slots=True)
class Arrow:
    path: str
    taken: bool
    label: str = ""
    x: int = 0
    y: int = 0


@dataclass(slots=True)
class Graph:
    nodes: list[Node]
    arrows: list[Arrow]
    width: int
    height: int


def _jump(source: int, target: int, x: int) -> str:
    start, end = source * _PITCH + NODE_HEIGHT // 2 + 6, target * _PITCH + NODE_HEIGHT // 2 - 6
    turn = 6 if end > start else -6
    return f"M{NODE_WIDTH} {start}H{x - 6}q6 0 6 {turn}V{end - turn}q0 {turn} -6 {turn}H{NODE_WIDTH + 2}"


def draw(outline: WorkflowOutline, moves: Mapping[tuple[int, int], int]) -> Graph:
    """`moves` are those that the run has made, which also show the jumps that handlers chose."""
    run, end = outline.info, len(outline.steps)
    visits: Counter[int] = Counter()
    for (source, _), times in moves.items():
        visits[source] += times

    def node(index: int, name: str, kind: str) -> Node:
        style = tone(run.status) if index == run.current_step else "completed" if visits[index] else "idle"
        return Node(name, kind, style, visits[index], index * _PITCH)

    nodes = [node(index, step.name, _KINDS.get(step.kind, step.kind)) for index, step in enumerate(outline.steps)]
    labels: dict[tuple[int, int], list[str]] = {move: [] for move in moves}
    for source, step in enumerate(outline.steps):
        for target, label in step.jumps:
            labels.setdefault((source, target), []).extend([label] if label else [])
    arrows, taken = [], set(moves)
    used: set[tuple[int, int]] = set()
    for (source, target), reasons in sorted(labels.items(), key=lambda item: abs(item[0][0] - item[0][1])):
        if target == source + 1 and not reasons:
            path = f"M{NODE_WIDTH // 2} {source * _PITCH + NODE_HEIGHT}V{target * _PITCH - 2}"
            arrows.append(Arrow(path, (source, target) in taken))
            continue
        rows = range(min(source, target), max(source, target) + 1)
        track = next(track for track in count(1) if not any((track, row) in used for row in rows))
        used.update((track, row) for row in rows)
        x, y = NODE_WIDTH + track * _TRACK, (source + target) * _PITCH // 2 + NODE_HEIGHT // 2
        arrows.append(Arrow(_jump(source, target, x), (source, target) in taken, ", ".join(reasons), x + 7, y))
    width = NODE_WIDTH + (max(used)[0] + 1) * _TRACK if used else NODE_WIDTH
    return Graph([*nodes, node(end, "End", "")], arrows, width, end * _PITCH + NODE_HEIGHT)
