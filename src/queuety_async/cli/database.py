"""The commands about a database as a whole."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from queuety_async.cli import bulk, inspecting, loading, output, parameters, resources
from queuety_async.cli.commands import Exit, Problem, command

if TYPE_CHECKING:
    from queuety_async import Queuety

_COUNTED = 1_000_000


@command("dispatch")
@click.argument("target")
@parameters.json_option("--payload", "The first state.")
@loading.by_name_option
@click.option("--idempotency-key", help="A used key prints the first run's id.")
@click.option("--queue")
@parameters.tag_option("A tag for the run.")
@click.option("--priority", type=click.Choice(parameters.PRIORITIES))
@parameters.duration_option("--delay", "Start no sooner than this.")
@click.option("--max-attempts", type=click.IntRange(1))
@parameters.limit_options
@click.option("--wait", is_flag=True, help="Wait for the run to end, and print its state instead of its id.")
@parameters.duration_option("--timeout", "With --wait: give up after this long, with exit code 5.")
async def dispatch(q: Queuety, target: str, by_name: bool, wait: bool, timeout: float | None, **options: Any) -> None:
    """Start a run, and print its id.

    TARGET is a handler's name, or MODULE:ATTRIBUTE of a workflow builder or a handler. A worker runs it.
    """
    if timeout is not None and not wait:
        raise Problem("--timeout limits --wait, so give both.", Exit.USAGE)
    others = {name: value for name, value in options.items() if name not in parameters.LIMITS}
    run = await q.dispatch(loading.target_of(target, by_name), limits=parameters.given_limits(options), **others)
    await inspecting.note_if_stalled(q, run)
    if wait:
        output.note(f"Waiting for workflow {run}.")
        output.show(await q.result(run, timeout=timeout), output.document)
    else:
        output.done(str(run), workflow_id=run)


@command("check")
@click.argument("modules", nargs=-1, required=True, metavar="MODULE...")
async def check(q: Queuety, modules: tuple[str, ...]) -> None:
    """Replay every unfinished workflow function against this code.

    It changes nothing, and exits with 1 if any run would stall or has no function.
    """
    for module in modules:
        loading.load(module)
    problems = [{"workflow_id": run, "reason": reason} for run, reason in (await q.check_workflows()).items()]
    output.show(
        problems, lambda found: output.table(("id", "reason"), [[*each.values()] for each in found], "Every run fits.")
    )
    if problems:
        raise Problem(f"Runs that would stall under this code: {len(problems):,}.")


def _overview(status: dict[str, Any]) -> None:
    counts = [(name, f"{count}{'+' * (count == _COUNTED)}") for name, count in status["workflows"].items() if count]
    output.table(("status", "runs"), counts, "No runs.")
    output.say()
    resources.print_queues(status["queues"])
    output.say()
    workers = [(w.id, w.host, w.pid, w.concurrency, ", ".join(w.queues or ["all"])) for w in status["workers"]]
    output.table(("worker", "host", "pid", "concurrency", "queues"), workers, "No live workers.")


@command("status")
async def status(q: Queuety) -> None:
    """Show runs by status, the queues and the live workers."""
    counts = await q.count_workflows(cap=_COUNTED)
    output.show({"workflows": counts, "queues": await q.queues.stats(), "workers": await q.workers()}, _overview)


@command("migrate", create=True)
async def migrate(q: Queuety) -> None:
    """Create the database, or migrate it to this release's format.

    Stop the processes of the earlier release first. Progress is shown on standard error. If the migration is
    interrupted, the next one goes on from there.
    """
    output.done("The database is ready.", ready=True)


@command("backup")
@click.argument("path")
async def backup(q: Queuety, path: str) -> None:
    """Copy a live SQLite database to a new file."""
    await q.backup(path)
    output.done(f"Backed up to {path}.", path=path)


@command("reencrypt")
async def reencrypt(q: Queuety) -> None:
    """Encrypt what is plain or has an older key with the first of $QUEUETY_ENCRYPTION_KEYS.

    Give every process that first key before. Work goes on meanwhile. If it is interrupted, run it again.
    """
    count = await q.reencrypt(progress=bulk.reporter())
    output.done(f"Re-encrypted {count:,} run{'s' * (count != 1)}. Only the first key is needed now.", count=count)
    output.note("Earlier copies of the rows may be left in the files. `queuety scrub` removes them.")


@command("ui")
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=8765, show_default=True)
async def ui(q: Queuety, host: str, port: int) -> None:
    """Serve the dashboard, and print its URL with a token."""
    from queuety_async import dashboard

    try:
        await dashboard.serve(q, host=host, port=port)
    except OSError as error:
        raise Problem(f"Cannot serve the dashboard: {error.strerror}. Try another --host or --port.") from None


COMMANDS = (dispatch, check, status, migrate, backup, reencrypt, ui)
