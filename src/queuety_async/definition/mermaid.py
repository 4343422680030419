"""A definition as a graph, and that graph as a Mermaid flowchart."""

from __future__ import annotations

from collections.abc import Iterator

from queuety_async.definition.models import Batch, Definition, MachineState, Repeat, Waiting


def edges(definition: Definition) -> Iterator[tuple[int, int, str]]:
    """Each jump the definition declares: from, to and label. Index `len(steps)` is the end."""
    positions = definition.positions
    for index, step in enumerate(definition.steps):
        if isinstance(step, MachineState):
            yield from ((index, positions[edge.target], edge.event) for edge in step.edges)
            if step.terminal:
                yield index, len(definition.steps), step.terminal
            continue
        yield index, positions[step.next] if step.next else index + 1, ""
        jumps: dict[str, str | None] = {}
        if isinstance(step, Repeat):
            jumps = {"repeat": step.target, "exhausted": step.on_exhausted}
        elif isinstance(step, Waiting):
            jumps = {"timeout": step.on_timeout}
        elif isinstance(step, Batch):
            jumps = {"failures": step.on_failures}
        yield from ((index, positions[target], label) for label, target in jumps.items() if target)


def _quoted(text: str) -> str:
    # Mermaid's entity codes keep a name from being read as markup.
    return '"' + "".join(c if c.isalnum() or c in " _-." else f"#{ord(c)};" for c in text) + '"'


def to_mermaid(definition: Definition) -> str:
    lines = ["flowchart TD"]
    for index, step in enumerate(definition.steps):
        shape = "{{{}}}" if isinstance(step, Repeat) else "([{}])" if isinstance(step, Waiting) else "[{}]"
        lines.append(f"s{index}{shape.format(_quoted(step.name))}")
    lines.append(f's{len(definition.steps)}(("END"))')
    for source, target, label in edges(definition):
        lines.append(f"s{source} -.->|{_quoted(label)}| s{target}" if label else f"s{source} --> s{target}")
    return "\n    ".join(lines) + "\n"
