"""The `queuety workflow` commands that change a run, or make one from another."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from queuety_async.cli import output, parameters
from queuety_async.cli.commands import Exit, Problem, command

if TYPE_CHECKING:
    from queuety_async import Queuety


def _report(verb: str, workflow_id: int) -> None:
    output.done(f"{verb} workflow {workflow_id}.", workflow_id=workflow_id)


@command("signal")
@parameters.workflow_id
@click.argument("name")
@parameters.json_option("--data", "The signal's data.")
@click.option("--idempotency-key", help="Sending again with the same key does nothing.")
@click.option("--require-waiting", is_flag=True, help="Refuse unless the run is waiting for this signal.")
async def signal(q: Queuety, workflow_id: int, name: str, data: Any, **options: Any) -> None:
    """Send a signal, which is kept until a wait matches it."""
    await q.signal(workflow_id, name, data, **options)
    _report(f"Sent {name!r} to", workflow_id)


def _answering(name: str, method: str, verb: str, help: str) -> click.Command:
    @parameters.workflow_id
    @parameters.json_option("--data", "What goes with the answer.")
    @click.option("--token", help="The token that `status` shows, to answer only that visit to the gate.")
    async def answer(q: Queuety, workflow_id: int, data: Any, token: str | None) -> None:
        await getattr(q, method)(workflow_id, data, token=token)
        _report(verb, workflow_id)

    answer.__doc__ = help
    return command(name)(answer)


approve = _answering("approve", "approve_workflow", "Approved", "Approve at the gate that is open now.")
reject = _answering("reject", "reject_workflow", "Rejected", "Reject at the gate that is open now.")
input_ = _answering("input", "submit_workflow_input", "Answered", "Answer the input gate that is open now.")


@command("cancel")
@parameters.workflow_id
@click.option("--cascade", is_flag=True, help="Also cancel the runs it started, to any depth.")
@click.option("--force", is_flag=True, help="Run none of a workflow function's code, as for one that is stalled.")
async def cancel(q: Queuety, workflow_id: int, cascade: bool, force: bool) -> None:
    """Cancel a run. A worker then runs its compensations."""
    await q.cancel_workflow(workflow_id, cascade=cascade, force=force)
    _report("Cancelled", workflow_id)


@command("pause")
@parameters.workflow_id
async def pause(q: Queuety, workflow_id: int) -> None:
    """Let the running step finish, and start no other."""
    await q.pause_workflow(workflow_id)
    _report("Paused", workflow_id)


@command("resume")
@parameters.workflow_id
async def resume(q: Queuety, workflow_id: int) -> None:
    """Let a paused run go on."""
    await q.resume_workflow(workflow_id)
    _report("Resumed", workflow_id)


@command("retry")
@parameters.workflow_id
@parameters.limit_options
@click.option("--accept-changes", multiple=True, metavar="TASK", help="Keep its recorded calls, though they differ.")
@click.option("--after-cleanup", is_flag=True, help="Go on although a workflow function has cleaned up.")
async def retry(
    q: Queuety, workflow_id: int, accept_changes: tuple[str, ...], after_cleanup: bool, **limits: Any
) -> None:
    """Continue a failed run from the step that failed."""
    given: dict[str, Any] = parameters.given_limits(limits)
    await q.retry_workflow(workflow_id, accept_changes=accept_changes, after_cleanup=after_cleanup, **given)
    _report("Retrying", workflow_id)


@command("set-limits")
@parameters.workflow_id
@parameters.limit_options
async def set_limits(q: Queuety, workflow_id: int, **limits: int | None) -> None:
    """Change the budgets of a live run."""
    if not (given := parameters.given_limits(limits)):
        raise Problem("Give at least one limit, as in --max-cost-units 80.", Exit.USAGE)
    await q.set_limits(workflow_id, **given)
    _report("Changed the limits of", workflow_id)


@command("rewind")
@parameters.workflow_id
@click.argument("step", type=parameters.step)
async def rewind(q: Queuety, workflow_id: int, step: str | int) -> None:
    """Go back to a step, given by name or index, and run it again."""
    await q.rewind_workflow(workflow_id, step)
    _report("Rewound", workflow_id)


@command("fork")
@parameters.workflow_id
@click.option("--at-step", type=parameters.step, metavar="STEP", help="A name or index. Default: the present step.")
@parameters.json_option("--state", "Keys to change in the copy's state.")
async def fork(q: Queuety, workflow_id: int, at_step: str | int | None, state: Any) -> None:
    """Start a copy of a run, and print its id."""
    new = await q.fork_workflow(workflow_id, at_step=at_step, state=state)
    output.done(str(new), workflow_id=new)


@command("replay")
@click.argument("content", metavar="FILE", type=parameters.read_file)
async def replay(q: Queuety, content: bytes) -> None:
    """Recreate an exported run, paused, and print its id.

    FILE may be - for standard input.
    """
    new = await q.replay_workflow(content)
    output.done(str(new), workflow_id=new)


COMMANDS = (signal, approve, reject, input_, cancel, pause, resume, retry, set_limits, rewind, fork, replay)
