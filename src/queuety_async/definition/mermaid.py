"""A definition as a Mermaid flowchart."""

from __future__ import annotations

from queuety_async.definition.models import Definition
from queuety_async.definition.steps import Repeat, Waiting


def _quoted(text: str) -> str:
    # Mermaid's entity codes keep a name from being read as markup.
    return '"' + "".join(c if c.isalnum() or c in " _-." else f"#{ord(c)};" for c in text) + '"'


def to_mermaid(definition: Definition) -> str:
    lines = ["flowchart TD"]
    for index, step in enumerate(definition.steps):
        shape = "{{{}}}" if isinstance(step, Repeat) else "([{}])" if isinstance(step, Waiting) else "[{}]"
        lines.append(f"s{index}{shape.format(_quoted(step.name))}")
    lines.append(f's{len(definition.steps)}(("END"))')
    for source, target, label in definition.edges():
        lines.append(f"s{source} -.->|{_quoted(label)}| s{target}" if label else f"s{source} --> s{target}")
    return "\n    ".join(lines) + "\n"
