"""`queuety queue`, `schedule`, `machine` and `webhook`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from queuety_async.cli import loading, output, parameters
from queuety_async.cli.commands import Exit, Problem, command, group, report_removal

if TYPE_CHECKING:
    from queuety_async import MachineInfo, QueueStats, Queuety

_name = click.argument("name")


def print_queues(queues: Sequence[QueueStats]) -> None:
    fields = ("name", "paused", "ready", "running", "waiting", "failed", "budget")
    output.listing(queues, fields, "No queue holds work.")


@command("stats")
@click.argument("name", required=False)
async def queue_stats(q: Queuety, name: str | None) -> None:
    """Show the work in one queue, or in all."""
    output.show(await q.queues.stats(name), print_queues)


@command("pause")
@_name
async def queue_pause(q: Queuety, name: str) -> None:
    """Start no more handlers from a queue."""
    await q.queues.pause(name)
    output.done(f"Paused queue {name!r}.", name=name, paused=True)


@command("resume")
@_name
async def queue_resume(q: Queuety, name: str) -> None:
    """Let a paused queue go on."""
    await q.queues.resume(name)
    output.done(f"Resumed queue {name!r}.", name=name, paused=False)


@command("budget")
@_name
@click.argument("cost_units", metavar="N|none", type=parameters.limit)
@parameters.duration_option("--per", "Bound what starts in any such period, not what runs at once.")
@click.option("--group", is_flag=True, help="NAME is a concurrency group, not a queue.")
async def queue_budget(q: Queuety, name: str, cost_units: int, per: float | None, group: bool) -> None:
    """Set or lift a queue's budget, in cost units."""
    await (q.queues.set_group_budget if group else q.queues.set_budget)(name, cost_units or None, per)
    verb = "Set" if cost_units else "Lifted"
    output.done(f"{verb} the budget of {name!r}.", name=name, cost_units=cost_units or None, per=per)


@command("list")
async def schedule_list(q: Queuety) -> None:
    """List the schedules."""
    timing = ("cron", "every", "timezone", "paused", "next_at")
    fields = ("name", "target", *timing, "last_workflow_id", "last_status", "error")
    output.show(await q.schedules.list(), lambda rows: output.listing(rows, fields, "No schedules."))


@command("add")
@_name
@click.argument("target")
@parameters.json_option("--payload", "Each run's first state.")
@loading.by_name_option
@click.option("--cron", help="As in '30 6 * * MON-FRI'.")
@parameters.duration_option("--every", "An interval, instead of --cron.")
@click.option("--timezone", default="UTC", show_default=True)
@click.option("--overlap", type=click.Choice(["allow", "skip", "buffer"]), default="allow", show_default=True)
@click.option("--catch-up", type=click.Choice(["latest", "all", "none"]), default="latest", show_default=True)
@click.option("--queue")
@parameters.tag_option("A tag for each run.")
async def schedule_add(q: Queuety, name: str, target: str, by_name: bool, **options: Any) -> None:
    """Create or replace a schedule.

    TARGET is a handler's name, or MODULE:ATTRIBUTE of a workflow builder or a handler.
    """
    if (options["cron"] is None) == (options["every"] is None):
        raise Problem("Give either --cron or --every.", Exit.USAGE)
    await q.schedules.add(name, loading.target_of(target, by_name), **options)
    output.done(f"Scheduled {name!r}.", name=name)


@command("remove")
@_name
async def schedule_remove(q: Queuety, name: str) -> None:
    """Delete a schedule. The runs it started go on."""
    report_removal("schedule", name, await q.schedules.remove(name))


@command("pause")
@_name
async def schedule_pause(q: Queuety, name: str) -> None:
    """Fire no more of a schedule's ticks."""
    await q.schedules.pause(name)
    output.done(f"Paused schedule {name!r}.", name=name, paused=True)


@command("resume")
@_name
async def schedule_resume(q: Queuety, name: str) -> None:
    """Let a paused schedule go on from its next tick."""
    await q.schedules.resume(name)
    output.done(f"Resumed schedule {name!r}.", name=name, paused=False)


@command("trigger")
@_name
async def schedule_trigger(q: Queuety, name: str) -> None:
    """Start a schedule's run now, and print its id."""
    run = await q.schedules.trigger(name)
    output.done(str(run), workflow_id=run)


def _print_machine(info: MachineInfo) -> None:
    output.facts(
        {
            "Machine": info.machine_id,
            "Name": info.name,
            "Status": info.status,
            "Current state": info.current_state,
            "Events": ", ".join(info.available_events) or None,
        }
    )
    output.state(info.state)


@command("status")
@parameters.workflow_id
async def machine_status(q: Queuety, workflow_id: int) -> None:
    """Show a machine's state and the events it accepts."""
    info = await q.machine_status(workflow_id)
    if info is None:
        raise Problem(f"There is no machine {workflow_id} in this database.", Exit.NOT_FOUND)
    output.show(info, _print_machine)


@command("event")
@parameters.workflow_id
@click.argument("event")
@parameters.json_option("--payload", "The event's payload.")
async def machine_event(q: Queuety, workflow_id: int, event: str, payload: Any) -> None:
    """Send an event, and show where it led."""
    output.show(await q.machine_event(workflow_id, event, payload), _print_machine)


@command("list")
async def webhook_list(q: Queuety) -> None:
    """List the subscriptions, without their secrets."""
    fields = ("name", "url", "events", "workflows", "disabled_at")
    output.show(await q.webhooks.list(), lambda rows: output.listing(rows, fields, "No webhooks."))


@command("add")
@_name
@click.argument("url")
@click.option(
    "--event",
    "events",
    multiple=True,
    type=click.Choice(parameters.WEBHOOK_EVENTS),
    default=parameters.WEBHOOK_EVENTS,
    help="Repeatable. Default: all.",
)
@click.option("--workflow", "workflows", multiple=True, metavar="NAME", help="Repeatable. Default: all.")
async def webhook_add(q: Queuety, name: str, url: str, events: Any, workflows: Sequence[str]) -> None:
    """Create or replace a subscription, and print its signing secret."""
    secret = await q.webhooks.add(name, url, events=events, workflows=workflows or None)
    output.done(secret, name=name, secret=secret)


@command("rotate")
@_name
@parameters.duration_option("--overlap", "How long the old secret signs too. Default: 1d.")
async def webhook_rotate(q: Queuety, name: str, overlap: float | None) -> None:
    """Replace a subscription's signing secret, and print the new one."""
    options: dict[str, Any] = {} if overlap is None else {"overlap": overlap}
    try:
        secret = await q.webhooks.rotate_secret(name, **options)
    except LookupError as error:
        raise Problem(str(error), Exit.NOT_FOUND) from None
    output.done(secret, name=name, secret=secret)


@command("enable")
@_name
async def webhook_enable(q: Queuety, name: str) -> None:
    """Send messages again to a subscription that answered 410 Gone."""
    if not await q.webhooks.enable(name):
        raise Problem(f"There is no webhook {name!r}.", Exit.NOT_FOUND)
    output.done(f"Enabled webhook {name!r}.", name=name)


@command("remove")
@_name
async def webhook_remove(q: Queuety, name: str) -> None:
    """Delete a subscription."""
    report_removal("webhook", name, await q.webhooks.remove(name))


GROUPS = (
    group("queue", "Inspect, pause and budget queues.", queue_stats, queue_pause, queue_resume, queue_budget),
    group(
        "schedule",
        "Manage schedules.",
        *(schedule_list, schedule_add, schedule_remove),
        *(schedule_pause, schedule_resume, schedule_trigger),
    ),
    group("machine", "Inspect state machines and send them events.", machine_status, machine_event),
    group("webhook", "Manage webhooks.", webhook_list, webhook_add, webhook_rotate, webhook_enable, webhook_remove),
)
