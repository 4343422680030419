"""`queuety work`."""

from __future__ import annotations

import click

from queuety_async.cli.commands import chosen_database, database_option


@click.command()
@click.argument("application", metavar="MODULE[:ATTRIBUTE]")
@click.option("--queue", "queues", multiple=True, metavar="NAME", help="Serve only this queue. Repeatable.")
@click.option("--workers", type=click.IntRange(1), default=1, show_default=True, help="How many processes.")
@click.option("--concurrency", type=click.IntRange(1), help="How many handlers run at once in each process.")
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"]),
    default="info",
    show_default=True,
    help="Of queuety-async's own log, unless the module configures logging.",
)
@database_option
def work(application: str, queues: tuple[str, ...], workers: int, concurrency: int | None, log_level: str) -> None:
    """Run workers, and restart any that dies.

    MODULE registers the handlers. ATTRIBUTE is its Queuety, whose options apply unless they are given here or
    by QUEUETY_DATABASE. SIGTERM or Ctrl-C lets running handlers finish; a second one stops at once.
    """
    from queuety_async.cli.supervisor import Supervisor
    from queuety_async.cli.worker import Plan

    Supervisor(Plan(application, chosen_database(), queues or None, concurrency, log_level), workers).run()
