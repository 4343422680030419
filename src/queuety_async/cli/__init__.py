"""The `queuety` command. The engine is imported only once a command runs, so that `--help` is quick."""

from __future__ import annotations

import click

from queuety_async.cli import bulk, database, deleting, inspecting, resources, spending, steering, work
from queuety_async.cli.commands import shared_options

__all__ = ["main"]


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="queuety-async", prog_name="queuety")
@shared_options
def main() -> None:
    """Run workers, and inspect and repair workflows."""


@main.group(commands=[*inspecting.COMMANDS, *steering.COMMANDS, *bulk.COMMANDS, deleting.delete, deleting.delete_all])
@shared_options
def workflow() -> None:
    """Inspect, steer and repair runs, jobs included.

    An ID is a number, or key:TEXT for the run with that idempotency key or unique name.
    """


for each in (
    work.work,
    *database.COMMANDS,
    deleting.purge,
    deleting.scrub,
    *resources.GROUPS,
    spending.budget,
    spending.usage,
):
    main.add_command(each)
