"""The `queuety workflow` commands that only read."""

from __future__ import annotations

from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from queuety_async.cli import bulk, output, parameters
from queuety_async.cli.commands import Exit, Problem, command

if TYPE_CHECKING:
    from queuety_async import Queuety, TimelineEvent, WorkflowInfo

_PAGE = 1000
_POLL = 0.1
_LONGEST_VALUE = 200

_output_option = click.option(
    "-o", "--output", "path", type=click.Path(dir_okay=False, path_type=Path), help="Write to this file, a new one."
)


def _write_new(path: Path, content: bytes) -> None:
    try:
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        raise Problem(f"{str(path)!r} already exists. Give a new file's path.", Exit.USAGE) from None


async def note_if_stalled(q: Queuety, workflow_id: int) -> None:
    """A mistyped handler name or a forgotten worker would otherwise look like a slow run."""
    info = await q.workflow_status(workflow_id)
    if info and info.stalled_reason:
        output.note(f"Workflow {workflow_id} is stalled. {info.stalled_reason}")


@command("list")
@bulk.filter_options
@click.option("--limit", type=click.IntRange(1), default=50, show_default=True)
@click.option("--before", type=parameters.run, metavar="ID", help="Only runs with lower ids: the next page.")
async def list_(q: Queuety, **options: Any) -> None:
    """List runs, newest first."""

    def row(run: WorkflowInfo) -> tuple[object, ...]:
        shown = f"{run.status} (stalled)" if run.stalled_reason else run.status
        return run.workflow_id, run.name, shown, run.current_step_name, run.budget["cost_units"], run.updated_at

    def for_people(runs: list[WorkflowInfo]) -> None:
        output.table(("id", "name", "status", "step", "cost", "updated"), map(row, runs), "No runs.")

    output.show(await q.list_workflows(brief=not output.wants_json(), **options), for_people)


def _describe(info: WorkflowInfo) -> None:
    details = info.wait_details or {}
    mode = info.wait_mode and f"({info.wait_mode})"
    awaited = "event" if details.get("gate") == "event" else info.wait_type
    waiting = " ".join(filter(None, [awaited, ", ".join(info.waiting_for), mode]))
    output.facts(
        {
            "Workflow": info.workflow_id,
            "Name": info.name,
            "Status": info.status,
            "Step": f"{info.current_step_name or 'done'} (index {info.current_step} of {info.total_steps} steps)",
            "Version": info.definition_version,
            "Hash": info.definition_hash,
            "Idempotency key": info.idempotency_key,
            "Tags": output.pairs(info.tags) or None,
            "Budget": output.pairs(info.budget),
            "Waiting for": waiting or None,
            "Matched": ", ".join(details.get("matched", ())) or None,
            "Until": details.get("until"),
            "Request": details.get("request"),
            "Token": info.wait_token if details.get("gate") else None,
            "Progress": info.progress and output.pairs(info.progress),
            "Error": info.error and f"{info.error.type}: {info.error.message}",
            "Stalled": info.stalled_reason,
            "Cleanup pending": info.cleanup_pending or None,
            "Cleanup failed": "; ".join(f"{e.step}: {e.type}: {e.message}" for e in info.cleanup_failures) or None,
            "Parent": info.parent_workflow_id,
            "Queue": f"{info.queue} ({info.priority})",
            "Created": info.created_at,
            "Deadline": info.deadline_at,
            "Ended": info.ended_at,
        }
    )
    output.state(info.state)


@command("status")
@parameters.workflow_id
async def status(q: Queuety, workflow_id: int) -> None:
    """Show a run: its definition, budget, wait and state."""
    from queuety_async import WorkflowNotFound

    info = await q.workflow_status(workflow_id)
    if info is None:
        raise WorkflowNotFound(workflow_id)
    output.show(info, _describe)


def _brief(value: object) -> str:
    text = output.as_json(value, ascii_only=False)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}... ({len(text):,} characters)"


def _print_event(event: TimelineEvent) -> None:
    details = {name: value for name, value in event.details.items() if name != "step" and value is not None}
    error = details.pop("error", None)
    if began := details.pop("started_at", None) or details.pop("since", None):
        details["took"] = f"{(event.at - began).total_seconds():.3f}s"
    shown = {name: value if isinstance(value, str) else _brief(value) for name, value in details.items()}
    at = event.at.strftime("%Y-%m-%d %H:%M:%S.%f")[:-3]
    output.say(" ".join(filter(None, [f"{at}Z {event.kind:10}", event.step, output.pairs(shown)])).rstrip())
    for sign, values in (("=", event.changes), ("+=", event.appended)):
        for key, value in values.items():
            output.say(f"    {key} {sign} {_brief(value)}")
    for key in event.removed:
        output.say(f"    {key} removed")
    if error:
        output.say_lines(error["traceback"] or f"{error['type']}: {error['message']}", "    | ")


async def _events(q: Queuety, workflow_id: int, after: str | None) -> AsyncIterator[TimelineEvent]:
    while page := await q.workflow_timeline(workflow_id, after=after, limit=_PAGE):
        after = page[-1].cursor
        for event in page:
            yield event


@command("timeline")
@parameters.workflow_id
@click.option("--after", metavar="CURSOR", help="Only what follows this event.")
@click.option("--limit", type=click.IntRange(1))
async def timeline(q: Queuety, workflow_id: int, after: str | None, limit: int | None) -> None:
    """Show every attempt, wait, signal and charge of a run."""

    def for_people(events: list[TimelineEvent]) -> None:
        for event in events:
            _print_event(event)

    output.show(await q.workflow_timeline(workflow_id, after=after, limit=limit), for_people)


@command("watch")
@parameters.workflow_id
@parameters.duration_option("--timeout", "Give up after this long, with exit code 5.")
async def watch(q: Queuety, workflow_id: int, timeout: float | None) -> None:
    """Follow a run's timeline until it ends.

    Exits with 0 if the run completes, and 1 if it fails or is cancelled. --json prints one event a line.
    """
    import asyncio
    import time

    await note_if_stalled(q, workflow_id)
    began, after, finished = time.monotonic(), None, False
    while True:
        async for event in _events(q, workflow_id, after):
            output.show(event, _print_event)
            after = event.cursor
            if event.kind in ("finished", "ended", "retried", "rewound"):
                finished = event.kind == "finished"
        if finished:
            await q.result(workflow_id)
            return
        if timeout is not None and time.monotonic() - began >= timeout:
            raise Problem(f"Workflow {workflow_id} did not end within {timeout:g} s. It goes on.", Exit.TIMEOUT)
        await asyncio.sleep(_POLL)


@command("state-at")
@parameters.workflow_id
@click.argument("transition", type=click.IntRange(0))
async def state_at(q: Queuety, workflow_id: int, transition: int) -> None:
    """Show the state just after a transition; 0 is the dispatch."""
    output.show(await q.workflow_state_at(workflow_id, transition), output.document)


@command("export")
@parameters.workflow_id
@_output_option
async def export(q: Queuety, workflow_id: int, path: Path | None) -> None:
    """Print a run as JSON that `replay` reads."""
    text = output.as_json(await q.export_workflow(workflow_id), 2)
    if path is None:
        click.echo(text)
    else:
        _write_new(path, f"{text}\n".encode())
        output.done(f"Exported workflow {workflow_id} to {path}.", workflow_id=workflow_id, path=str(path))


@command("artifacts")
@parameters.workflow_id
@click.argument("key", required=False)
@_output_option
async def artifacts(q: Queuety, workflow_id: int, key: str | None, path: Path | None) -> None:
    """List a run's artifacts, or show or save the one with KEY."""
    if key is None and path:
        raise Problem("--output saves one artifact, so it needs a KEY.", Exit.USAGE)
    if key is None:
        fields = ("key", "kind", "format", "size", "created_at")
        output.show(await q.workflow_artifacts(workflow_id), lambda rows: output.listing(rows, fields, "No artifacts."))
        return
    artifact = await q.workflow_artifact(workflow_id, key)
    if artifact is None:
        raise Problem(f"Workflow {workflow_id} has no artifact {key!r}.", Exit.NOT_FOUND)
    content = output.as_json(artifact.content, 2, ascii_only=False) if artifact.format == "json" else artifact.content
    if path:
        _write_new(path, content if isinstance(content, bytes) else content.encode())
        output.done(f"Saved artifact {key!r} to {path}.", workflow_id=workflow_id, key=key, path=str(path))
    elif artifact.format == "bytes" and not output.wants_json():
        raise Problem(f"Artifact {key!r} is binary. Save it with --output FILE.", Exit.USAGE)
    else:
        output.show(artifact, lambda _: output.say_lines(content))


COMMANDS = (list_, status, timeline, watch, state_at, export, artifacts)
