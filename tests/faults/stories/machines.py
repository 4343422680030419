"""State machines: guards that refuse, fail or dawdle, and actions that send events."""

import asyncio

from faults import handlers
from faults.stories.telling import broken, ends, give, story
from faults.verdicts import expect, refused
from queuety_async import BudgetExceeded, EventRejected, Queuety, handler


@handler(name="stories.guard", max_attempts=1)
async def guard(state, payload, event, ctx):
    ctx.deps.note("began", ctx.idempotency_key)
    if payload.get("waits"):
        await ctx.wait_for_signal("word", "word")
    if payload.get("raises"):
        raise OSError("cannot tell")
    return payload.get("holds", False)


@story
async def guarded_events(q, world):
    door = Queuety.machine("story").max_state_bytes(100).state("shut").on("open", "open", guard).on("kick", "broken")
    door = door.state("open").action(give).compensate_with(handlers.undo).on("shut", "shut").state("broken", "failed")
    run_id = await q.dispatch(door, {"give": {"_event": "shut"}})
    await refused(EventRejected, q.signal(run_id, "open"), "An event sent as a signal")
    await refused(EventRejected, q.machine_event(run_id, "paint"), "An unknown event")
    for payload, error in (
        ({}, EventRejected),
        ({"raises": True}, EventRejected),
        ({"holds": True, "large": "x" * 100}, BudgetExceeded),
    ):
        await refused(error, q.machine_event(run_id, "open", payload, timeout=60), f"An event with {payload}")
    await refused(TimeoutError, q.machine_event(run_id, "open", {"waits": True}, timeout=1), "An undecided event")
    world.set_clock(10_000)
    for _ in range(2):
        await q.machine_event(run_id, "open", {"holds": True}, idempotency_key="once", timeout=60)
    world.note("provoked", "TerminalState", "EventRejected")
    await q.machine_event(run_id, "kick", timeout=60)
    await ends(q, run_id, "TerminalState", "A machine in its failed state")
    expect((await q.workflow_status(run_id)).budget["transitions"], 3, "Its transitions")


@story
async def own_events(q, world):
    """Having no sender, a bad event of the machine's own fails the machine."""
    world.note("provoked", "EventRejected")
    acting = Queuety.machine("story").state("a").action(give, max_attempts=1)
    for event, test, wanted in (("go", None, "completed"), ("stop", None, "EventRejected"), ("go", broken, "OSError")):
        machine = acting.on("go", "b", test).state("b", "completed")
        await ends(q, await q.dispatch(machine, {"give": {"_event": event}}), wanted, f"A machine that sent {event}")


@story
async def guard_never_decides(q, world):
    """The sender hears of it if the guard cannot start, or if the machine is cancelled meanwhile."""
    machine = Queuety.machine("story").state("a").on("go", "b", guard).on("try", "b", handlers.grouped)
    run_id = await q.dispatch(machine.state("b", "completed"))
    await refused(EventRejected, q.machine_event(run_id, "try"), "An event whose guard has no group")
    sending = asyncio.create_task(q.machine_event(run_id, "go", {"waits": True}))
    await asyncio.sleep(0.5)
    await q.cancel_workflow(run_id)
    await refused(EventRejected, sending, "An event for a machine that was then cancelled")
