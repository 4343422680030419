"""The `queuety workflow` commands that take a filter, other than `list`."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

import click

from queuety_async.cli import output, parameters
from queuety_async.cli.commands import F, command

if TYPE_CHECKING:
    from queuety_async import BulkProgress, FailureGroup, Queuety

_REPORT_EVERY = 1.0
_LONGEST_MESSAGE = 80


def _time(text: str) -> datetime:
    """A date in UTC, a time with its offset, or how long ago."""
    if text[:1].isdigit() and text[-1] in "smhdw":
        try:
            return datetime.now(UTC) - timedelta(seconds=parameters.duration(text))
        except OverflowError:
            raise click.BadParameter(f"{text!r} is too long ago.") from None
    given = parameters.moment(text)
    if not isinstance(given, datetime):
        return datetime(given.year, given.month, given.day, tzinfo=UTC)
    if given.tzinfo is None:
        raise click.BadParameter(f"{text!r} needs its offset, as in {text}Z.")
    return given


_FILTERS = (
    click.option(
        "--status",
        type=click.Choice(parameters.STATUSES),
        multiple=True,
        callback=lambda _, __, given: given or None,
        help="Repeatable.",
    ),
    click.option("--name", help="Only runs of this workflow or job."),
    click.option("--queue", help="Only runs dispatched to this queue."),
    parameters.tag_option("Only runs with this tag."),
    click.option("--key-prefix", metavar="TEXT", help="Only runs whose idempotency keys begin so."),
    click.option("--parent", type=parameters.run, metavar="ID", help="Only the runs that this one started."),
    click.option("--error-type", metavar="NAME", help="Only failed runs with this type of error."),
    click.option(
        "--since", type=_time, metavar="TIME", help="Dispatched since 2027-01-31, 2027-01-31T09:00Z or 2h ago."
    ),
    click.option("--until", type=_time, metavar="TIME", help="Dispatched before this."),
)


def filter_options(function: F) -> F:
    """The command gets the keywords of a `RunFilter`."""
    for option in reversed(_FILTERS):
        function = option(function)
    return function


def bulk_options(function: F) -> F:
    return filter_options(
        click.option("--dry-run", is_flag=True, help="Only count the runs it would change.")(function)
    )


def reporter() -> Callable[[BulkProgress], None]:
    """It shows progress on standard error."""
    due = 0.0

    def report(progress: BulkProgress) -> None:
        nonlocal due
        if progress.total and (time.monotonic() >= due or progress.seen == progress.total):
            due = time.monotonic() + _REPORT_EVERY
            what = "runs checked" if progress.checking else "runs"
            output.note(f"{progress.seen:,} of {progress.total:,} {what} ({progress.seen / progress.total:.0%})")

    return report


async def change_all(change: Callable[..., Awaitable[int]], verb: str, past: str, options: dict[str, Any]) -> None:
    count, dry_run = await change(progress=reporter(), **options), options["dry_run"]
    runs = f"{count:,} run{'s' * (count != 1)}"
    output.done(f"Would {verb} {runs}." if dry_run else f"{past} {runs}.", count=count, dry_run=dry_run)


@command("count")
@filter_options
@click.option("--cap", type=click.IntRange(1), default=1_000_000, show_default=True, help="Count no higher.")
async def count(q: Queuety, **options: Any) -> None:
    """Count runs by status."""
    counts = await q.count_workflows(**options)
    found = [(status, each) for status, each in counts.items() if each]
    output.show(counts, lambda _: output.table(("status", "runs"), found, "No runs."))


@command("failures")
@filter_options
@click.option("--limit", type=click.IntRange(1), default=100, show_default=True)
async def failures(q: Queuety, **options: Any) -> None:
    """Group failed runs by workflow, step and error type."""

    def row(group: FailureGroup) -> tuple[object, ...]:
        message = group.message and group.message[:_LONGEST_MESSAGE]
        return group.count, group.name, group.step, group.error_type, group.first, group.last, group.example, message

    headings = ("runs", "name", "step", "error type", "first", "last", "example", "message")
    output.show(
        await q.failure_groups(**options), lambda groups: output.table(headings, map(row, groups), "No failed runs.")
    )


@command("retry-all")
@bulk_options
@click.option("--after-cleanup", is_flag=True, help="Include workflow functions that have cleaned up.")
async def retry_all(q: Queuety, **options: Any) -> None:
    """Retry the failed runs that the filters select."""
    await change_all(q.retry_workflows, "retry", "Retried", options)


@command("cancel-all")
@bulk_options
@click.option("--cascade", is_flag=True, help="Also cancel the runs they started, to any depth.")
@click.option("--force", is_flag=True, help="Run none of a workflow function's code.")
async def cancel_all(q: Queuety, **options: Any) -> None:
    """Cancel the unfinished runs that the filters select."""
    await change_all(q.cancel_workflows, "cancel", "Cancelled", options)


COMMANDS = (count, failures, retry_all, cancel_all)
