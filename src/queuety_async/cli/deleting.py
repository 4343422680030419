"""The commands that delete runs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from queuety_async.cli import bulk, output, parameters
from queuety_async.cli.commands import F, command

if TYPE_CHECKING:
    from queuety_async import Queuety

OUTCOMES = ("completed", "failed", "cancelled")


def _report(deleted: int) -> None:
    output.done(f"Deleted {deleted} run{'s' * (deleted != 1)}.", deleted=deleted)


def _unfinished_options(function: F) -> F:
    cancel = click.option("--cancel", is_flag=True, help="Cancel and delete the runs that have not finished.")
    grace = click.option(
        "--grace",
        type=parameters.duration,
        default="10s",
        show_default=True,
        metavar="DURATION",
        help="How long cancelled runs may take to clean up.",
    )
    force = click.option("--force", is_flag=True, help="After the grace, delete them although that loses cleanup.")
    return cancel(grace(force(function)))


@command("delete")
@parameters.workflow_id
@_unfinished_options
async def delete(q: Queuety, workflow_id: int, **options: Any) -> None:
    """Delete a run with its descendants and all that they hold."""
    _report(await q.delete_workflow(workflow_id, **options))


@command("delete-all")
@bulk.bulk_options
@_unfinished_options
async def delete_all(q: Queuety, **options: Any) -> None:
    """Delete the runs that the filters select, with their descendants."""
    await bulk.change_all(q.delete_workflows, "delete", "Deleted", options)


@command("purge")
@click.option("--older-than", type=parameters.age, metavar="DURATION", required=True, help="As in 30d or 12h.")
@click.option("--status", "outcomes", type=click.Choice(OUTCOMES), multiple=True, help="Repeatable. Default: all.")
async def purge(q: Queuety, older_than: float, outcomes: tuple[str, ...]) -> None:
    """Delete ended runs that no live run needs."""
    _report(await q.purge(dict.fromkeys(outcomes or OUTCOMES, older_than)))


@command("scrub")
async def scrub(q: Queuety) -> None:
    """Remove what deleted runs have left in the database's files.

    On SQLite it rewrites the file, and writers wait meanwhile. On PostgreSQL it vacuums.
    """
    await q.scrub()
    output.done("Scrubbed the database.", scrubbed=True)
