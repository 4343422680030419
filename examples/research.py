"""Survey a folder of text or source files with a planner and a team of agents. Offline, with no keys.

    python examples/research.py [FOLDER]

The planner shares the files among agent workflows, as far as the budget goes. Each file read is one committed
step: kill the program at any moment, start it again, and it finishes the same run.
"""

import argparse
import ast
import asyncio
import contextlib
import hashlib
import json
import math
import os
import posixpath
import re
import stat
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, unquote_to_bytes

from pydantic import BaseModel

from queuety_async import Context, Queuety, QueuetyError, State, WorkflowBuilder, handler

MOST_AGENTS = 12
FILES_PER_AGENT = 5
LARGEST_FILE = 4 * 2**20
SHOWN = 10
IGNORED = {"__pycache__", "node_modules", "site-packages", "venv"}

WORD = re.compile(r"\b[^\W\d_]{4,24}\b")
ADDRESS = re.compile(r"\]\([^()\s]{1,300}\)|https?://\S+")
NOTE = re.compile(r"(?:^|#|//|/\*|<!--|[-*] )\s{0,8}((?:TODO|FIXME|XXX|HACK)\b.{0,80})")
LINK = re.compile(r"`[^`]*`|\]\(([^()\s#?:]{1,300})[#?)\s]")
BRANCHES = (ast.If, ast.IfExp, ast.For, ast.AsyncFor, ast.While, ast.ExceptHandler, ast.comprehension, ast.match_case)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Findings(BaseModel):
    """What is known about one file, or about many."""

    areas: dict[str, Counter[str]] = {}
    """For each top-level folder: its `files` and `lines`, and its `public` and `documented` Python definitions."""
    words: dict[str, Counter[str]] = {}
    types: Counter[str] = Counter()
    totals: Counter[str] = Counter()
    """How many entries each list had before it was cut to those that are shown."""
    lists: dict[str, list[tuple[int, str]]] = {}
    """Under each heading of the report, the entries with their weights."""
    contents: dict[str, list[str]] = {}
    """File names by the digest of their text."""

    def note(self, heading: str, entry: str, weight: int = 0) -> None:
        self.lists.setdefault(heading, []).append((weight, entry))
        self.totals[heading] += 1

    def trimmed(self) -> "Findings":
        self.lists = {key: sorted(rows, key=lambda row: -row[0])[:SHOWN] for key, rows in self.lists.items()}
        return self


def combine(parts: Iterable[object]) -> Findings:
    whole = Findings()
    for part in map(Findings.model_validate, parts):
        for mine, theirs in ((whole.areas, part.areas), (whole.words, part.words)):
            for area, counts in theirs.items():
                mine.setdefault(area, Counter()).update(counts)
        for heading, rows in part.lists.items():
            whole.lists.setdefault(heading, []).extend(rows)
        for digest, names in part.contents.items():
            whole.contents.setdefault(digest, []).extend(names)
        whole.types.update(part.types)
        whole.totals.update(part.totals)
    return whole.trimmed()


def printable(text: str) -> str:
    """Names and contents are somebody else's text: no control character of theirs may reach the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


class Folder:
    """The handlers' `ctx.deps`. Names in state are percent-encoded, because a file's name need not be text."""

    def __init__(self, root: Path, database: Path) -> None:
        self.root = root
        self._own = {f"{database}{suffix}" for suffix in ("", "-wal", "-shm", "-locks")}

    def path(self, name: str) -> Path:
        return self.root / os.fsdecode(unquote_to_bytes(name))

    def scan(self) -> list[str]:
        """Everything but hidden files and dependencies. A folder that cannot be listed is named like a file."""
        found: list[Path] = []
        errors: list[OSError] = []
        for parent, folders, files in os.walk(self.root, onerror=errors.append):
            folders[:] = [name for name in folders if self._wanted(parent, name)]
            found += [Path(parent, name) for name in files if self._wanted(parent, name)]
            found += [Path(parent, name) for name in folders if Path(parent, name).is_symlink()]
        found += [Path(error.filename) for error in errors]
        return sorted(quote(os.fsencode(path.relative_to(self.root).as_posix())) for path in found)

    def _wanted(self, parent: str, name: str) -> bool:
        return not name.startswith(".") and name not in IGNORED and os.path.join(parent, name) not in self._own

    def fingerprint(self) -> str:
        """Changes whenever a file is added, removed or touched."""
        digest = hashlib.sha256(os.fsencode(self.root))
        for name in self.scan():
            digest.update(f"\n{name} ".encode())
            with contextlib.suppress(OSError):
                facts = self.path(name).lstat()
                digest.update(f"{facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns}".encode())
        return digest.hexdigest()[:32]


def read_text(path: Path) -> str:
    """The file's text with plain line endings, or an error that says why there is none."""
    facts = path.lstat()
    if stat.S_ISLNK(facts.st_mode):
        raise ValueError("a symbolic link")
    if not stat.S_ISREG(facts.st_mode):  # Opening a pipe would hang.
        raise ValueError("not a readable file")
    if facts.st_size > LARGEST_FILE:
        raise ValueError(f"larger than {LARGEST_FILE // 2**20} MiB")
    data = path.read_bytes()
    text = data.decode(json.detect_encoding(data), errors="replace")  # UTF-8, -16 or -32, with or without a BOM.
    if "\0" in text or text.count("\ufffd") > 1 + len(text) // 5:
        raise ValueError("binary")
    return re.sub(r"\r\n?", "\n", text)


def review_python(text: str, shown: str, found: Findings, counts: Counter[str]) -> None:
    try:
        module = ast.parse(text)
    except (SyntaxError, RecursionError, MemoryError) as error:
        where = f"{shown}:{getattr(error, 'lineno', None) or 1}"
        found.note("Python files that do not parse", f"{where}  {printable(getattr(error, 'msg', 'too deep'))}")
        return
    for node in module.body:
        members = node.body if isinstance(node, ast.ClassDef) else []
        for each in (node, *members):
            if isinstance(each, (*FUNCTIONS, ast.ClassDef)) and not each.name.startswith("_"):
                counts["public"] += 1
                counts["documented"] += bool(ast.get_docstring(each, clean=False))
            if isinstance(each, FUNCTIONS):
                branches = sum(isinstance(inner, BRANCHES) for inner in ast.walk(each))
                if branches >= 10:
                    entry = f"{branches:>4} branches  {shown}:{each.lineno}  {printable(each.name)}"
                    found.note("Most complex Python functions", entry, branches)


def broken_links(lines: Sequence[str], path: Path) -> Iterator[tuple[int, str]]:
    fenced = False
    for number, line in enumerate(lines, 1):
        fenced ^= line.lstrip().startswith(("```", "~~~"))
        for target in [] if fenced else LINK.findall(line):
            if target and not target.startswith("/") and not os.path.exists(path.parent / unquote(target)):
                yield number, target


@handler
async def plan(state: State, ctx: Context[Folder]) -> dict[str, Any]:
    """Share the files among agents. Each file costs one unit, and one is kept for the report."""
    names = await asyncio.to_thread(ctx.deps.scan)
    remaining = await ctx.remaining_cost_units()
    chosen = names if remaining is None else names[: max(0, remaining - 1)]
    share = max(FILES_PER_AGENT, math.ceil(len(chosen) / MOST_AGENTS))
    tasks = [{"files": chosen[start : start + share]} for start in range(0, len(chosen), share)]
    return {"_tasks": tasks, "planned": len(chosen), "unaffordable": len(names) - len(chosen)}


@handler
def read(state: State, name: str, ctx: Context[Folder]) -> Findings:
    """A plain function, so it runs in a thread and may block."""
    path, found = ctx.deps.path(name), Findings()
    shown = printable(unquote(name, errors="backslashreplace"))
    try:
        text = read_text(path)
    except (OSError, ValueError) as error:
        found.note("Not read", f"{shown}  ({getattr(error, 'strerror', error)})")
        return found
    lines = text.removesuffix("\n").split("\n") if text else []
    area = shown.partition("/")[0] + "/" if "/" in shown else "(top level)"
    suffix = posixpath.splitext(shown)[1].lower()
    counts = found.areas[area] = Counter(files=1, lines=len(lines))
    found.types[suffix or "(none)"] = len(lines)
    words = Counter(WORD.findall(ADDRESS.sub(" ", text).lower()))
    found.words[area] = Counter(dict(words.most_common(40)))
    found.note("Longest files", f"{len(lines):>7,} lines  {shown}", len(lines))
    if text.strip():
        found.contents[hashlib.sha256(text.encode()).hexdigest()[:24]] = [shown]
    if "\ufffd" in text:
        line = text.count("\n", 0, text.index("\ufffd")) + 1
        found.note("Files with unreadable characters (save them as UTF-8)", f"{shown}:{line}")
    for number, line_text in enumerate(lines, 1):
        if note := NOTE.search(line_text):
            found.note("Notes left to do", f"{shown}:{number}  {printable(note[1].strip())}", note[1][0] == "F")
    if suffix == ".py":
        review_python(text, shown, found, counts)
    elif suffix == ".md":
        for number, target in broken_links(lines, path):
            found.note("Broken links", f"{shown}:{number}  {printable(target)}")
    return found.trimmed()


@handler
def condense(state: State, aggregate: dict[str, Any]) -> dict[str, Any]:
    return {"findings": combine(result["output"] for result in aggregate["results"])}


def topics(words: dict[str, Counter[str]]) -> dict[str, str]:
    """For each area, the words that are frequent there and not in the others."""
    overall: Counter[str] = Counter()
    for counts in words.values():
        overall.update(counts)
    everything = overall.total()

    def telling(counts: Counter[str]) -> list[str]:
        total = counts.total()
        lift = {word: n / total * everything / overall[word] for word, n in counts.items()}
        return sorted(counts, key=lambda word: (-counts[word] * math.log(lift[word]), -counts[word], word))

    return {area: ", ".join(telling(counts)[:5]) for area, counts in words.items()}


def describe(found: Findings) -> Iterator[str]:
    files, lines = (sum(counts[key] for counts in found.areas.values()) for key in ("files", "lines"))
    yield f"{files:,} text files, {lines:,} lines"
    if not files:
        yield "There is no text to report on."
    else:
        yield "Lines by type: " + ", ".join(f"{suffix} {n:,}" for suffix, n in found.types.most_common(6))
        yield f"\n{'Largest areas':<24}{'files':>6}{'lines':>10}{'docstrings':>12}  about"
    about = topics(found.words)
    for area, counts in sorted(found.areas.items(), key=lambda pair: -pair[1]["lines"])[:SHOWN]:
        documented = f"{counts['documented'] / counts['public']:.0%}" if counts["public"] else "-"
        yield f"  {area:<22}{counts['files']:>6,}{counts['lines']:>10,}{documented:>12}  {about[area]}".rstrip()
    for names in found.contents.values():
        if len(names) > 1:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            found.note("Files with the same text", " = ".join(names[:3]) + more, len(names))
    for heading, rows in sorted(found.trimmed().lists.items()):
        total = found.totals[heading]
        yield f"\n{heading}" + (f" ({len(rows)} of {total:,})" if total > len(rows) else "")
        yield from (f"  {entry}" for _, entry in rows)


@handler
def report(state: State) -> dict[str, str]:
    found = combine(result["findings"] for result in state["_results"].values())
    return {"report": "\n".join(describe(found))}


def research(queue: str, budget: int) -> WorkflowBuilder:
    agent = Queuety.workflow("reader").on_queue(queue).for_each("files", read, "_read", reducer=condense)
    return (
        Queuety.workflow("research")
        .on_queue(queue)
        .max_tree_cost_units(budget)
        .max_started_workflows(MOST_AGENTS)
        .then(plan)
        .start_agents("_tasks", agent, inherit_state=False)
        .wait_for_agent_group(result_key="_results")
        .then(report)
    )


async def follow(q: Queuety, run_id: int) -> dict[str, Any]:
    """Show progress until the run has a result."""
    timeout, last = 0.0, ""
    while True:
        with contextlib.suppress(TimeoutError):
            return await q.result(run_id, timeout=timeout)
        timeout = 0.5
        info = await q.workflow_status(run_id)
        if info and "planned" in info.state:
            planned = info.state["planned"]
            done = min(planned, info.budget["tree_cost_units"] - 1)
            if (line := f"Run {run_id}: {done:,} of {planned:,} files read") != last:
                print(last := line, file=sys.stderr)


async def main(root: Path, database: Path, budget: int) -> None:
    folder = Folder(root, database)
    # One key for each state of the folder: an unchanged one resumes its run, a changed one gets a new run.
    # As the name of the queue, it also keeps this process away from runs that were left for other folders.
    key = f"{folder.fingerprint()}-{budget}"
    workflow = research(key, budget)
    async with Queuety(database, deps=folder, queues=[key], concurrency=4) as q:
        run_id = await q.dispatch(workflow, idempotency_key=f"{key}-{workflow.definition.hash}")
        if (info := await q.workflow_status(run_id)) and info.status == "failed":
            await q.retry_workflow(run_id)
        print(f"Run {run_id}: surveying {printable(str(root))}", file=sys.stderr)
        state = await follow(q, run_id)
        used = (await q.wait_for_status(run_id)).budget
    print(state["report"])
    if state["unaffordable"]:
        print(f"\nThe budget left out {state['unaffordable']:,} files. Raise --budget to cover them.")
    print(f"\nBudget: {used['tree_cost_units']:,} of {budget:,} cost units; agents: {used['started_workflows']}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    docs = Path(__file__).resolve().parent.parent / "docs"
    parser.add_argument("folder", nargs="?", type=Path, default=docs, help="default: this project's docs")
    parser.add_argument("--database", type=Path, default=Path("research.db"), help="default: research.db")
    parser.add_argument("--budget", type=int, default=50_000, help="cost units: one a file, and two (default: 50000)")
    options = parser.parse_args()
    if not os.path.isdir(options.folder):
        parser.error(f"{printable(str(options.folder))} is not a folder")
    if options.budget < 3:
        parser.error("--budget must be at least 3: one unit to plan, one for a file and one to report")
    warnings.filterwarnings("ignore", module="<unknown>")  # What the compiler thinks of the surveyed files.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        asyncio.run(main(options.folder.resolve(), options.database.resolve(), options.budget))
    except (QueuetyError, ValueError) as error:
        sys.exit(printable(str(error)))
    except KeyboardInterrupt:
        sys.exit("Stopped. Run the same command to go on from here.")
