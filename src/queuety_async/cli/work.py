"""`queuety work`."""

from __future__ import annotations

import contextlib
import threading
from pathlib import Path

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
@click.option("--health-port", type=click.IntRange(0, 65535), metavar="PORT", help="Serve /live and /ready over HTTP.")
@click.option(
    "--health-host", default="127.0.0.1", show_default=True, help="Use 0.0.0.0 for probes from outside a container."
)
@click.option("--reload", is_flag=True, help="Restart when a Python file under the current directory changes.")
@database_option
def work(
    application: str,
    queues: tuple[str, ...],
    workers: int,
    concurrency: int | None,
    log_level: str,
    health_port: int | None,
    health_host: str,
    reload: bool,
) -> None:
    """Run workers, and restart any that dies.

    MODULE registers the handlers. ATTRIBUTE is its Queuety, whose options apply unless they are given here or
    by QUEUETY_DATABASE. SIGTERM or Ctrl-C lets running handlers finish; a second one stops at once.
    """
    from queuety_async.cli import probes, reloading
    from queuety_async.cli.supervisor import Supervisor, note
    from queuety_async.cli.worker import Plan

    changed = threading.Event() if reload else None
    plan = Plan(application, chosen_database(), queues or None, concurrency, log_level)
    supervisor = Supervisor(plan, workers, changed)
    with contextlib.ExitStack() as stack:
        if changed:
            stack.enter_context(reloading.watching(Path.cwd(), changed))
        if health_port is not None:
            address = stack.enter_context(probes.serving(health_host, health_port, supervisor.reports))
            note(f"Health: {address}/live and {address}/ready")
        supervisor.run()
