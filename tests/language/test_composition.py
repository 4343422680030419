"""Any step inside a loop, under every budget, with pruning on, across restarts."""

import random
from typing import NamedTuple

import pytest

from language.parts import failure, gives, settled, step
from queuety_async import NonRetryable, Queuety
from queuety_async.testing import MemoryQueuety

W = Queuety.workflow("w")
CHILD = Queuety.workflow("child").delay(60).then(gives(child=True))
ECHO = step(lambda state, item: item)
LAP = step(lambda state: {"lap": state["lap"] + 1})
LAPS = 3


def _picky(state, item):
    if item == 1:
        raise NonRetryable


def _second_time(ctx):
    if ctx.attempt == 1:
        raise OSError


PICKY, SECOND_TIME = step(_picky), step(_second_time)


class Piece(NamedTuple):
    add: object
    cost: int = 0
    transitions: int = 1
    started: int = 0


PIECES = {
    "then": Piece(lambda w: w.then(gives(t=1), cost_units=3), 3),
    "retried": Piece(lambda w: w.then(SECOND_TIME), 1),
    "parallel": Piece(lambda w: w.parallel([gives(a=1), SECOND_TIME]), 2),
    "all": Piece(lambda w: w.for_each("items", ECHO, reducer=gives(r=1)), 3),
    "first_success": Piece(lambda w: w.for_each("items", PICKY, mode="first_success", concurrency=1), 1),
    "quorum": Piece(lambda w: w.for_each("items", ECHO, mode="quorum", quorum=2, concurrency=1), 2),
    "settled": Piece(lambda w: w.for_each("items", PICKY, mode="settled"), 2),
    "delay": Piece(lambda w: w.delay(minutes=5)),
    "signal": Piece(lambda w: w.wait_for_signal("a", "got")),
    "signals": Piece(lambda w: w.wait_for_signals(["a", "b"])),
    "approval": Piece(lambda w: w.wait_for_approval()),
    "decision": Piece(lambda w: w.wait_for_decision()),
    "input": Piece(lambda w: w.wait_for_input()),
    "timeout": Piece(lambda w: w.wait_for_signal("never", timeout=60, on_timeout="late").delay(0, name="late"), 0, 2),
    "nested": Piece(lambda w: w.run_workflow(CHILD, "nested")),
    "agents": Piece(lambda w: w.start_agents("items", CHILD).wait_for_agent_group(), 0, 2, 3),
}
PAYLOAD = {"lap": 0, "items": [1, 2, 3]}


def looped(pieces):
    """The pieces in a loop, and the budget that this uses exactly."""
    flow = W.then(LAP, "top")
    for piece in pieces:
        flow = piece.add(flow)
    used = {
        "cost_units": LAPS * (1 + sum(piece.cost for piece in pieces)),
        "transitions": LAPS * (2 + sum(piece.transitions for piece in pieces)),
        "started_workflows": LAPS * sum(piece.started for piece in pieces),
    }
    return flow.repeat_until("top", "lap", LAPS, max_iterations=LAPS - 1).prune_state_after(1), used


async def nudge(q, run):
    """Give the run whatever it waits for. Returns whether it has ended."""
    info = await settled(q, run)
    if info.ended_at:
        return True
    gate = (info.wait_details or {}).get("gate")
    if gate:
        await (q.submit_workflow_input if gate == "input" else q.approve_workflow)(run, token=info.wait_token)
    elif info.wait_type == "signal" and info.waiting_for != ["never"]:
        await q.signal(run, info.wait_details["remaining"][0])
    else:
        await q.advance(minutes=5, patience=30)
    return False


async def finish(q, run):
    for _ in range(200):
        if await nudge(q, run):
            return await q.workflow_status(run)
    raise AssertionError("The run does not end.")


@pytest.mark.parametrize("kind", PIECES)
async def test_a_step_in_a_loop_fits_its_exact_budget_and_not_one_less(q, kind):
    flow, used = looped([PIECES[kind]])
    exact = {f"max_{name}": amount for name, amount in used.items() if amount}
    info = await finish(q, await flow.max_for_each_items(3).max_state_bytes(1000).dispatch(PAYLOAD, limits=exact))
    assert (info.status, info.state["lap"]) == ("completed", LAPS), info.error
    assert used.items() <= info.budget.items()
    for name, amount in exact.items():
        run = await flow.dispatch(PAYLOAD, limits={name: amount - 1})
        assert (await finish(q, run)).budget[name.removeprefix("max_")] < amount
        assert name in (await failure(q, run)).message
        await q.retry_workflow(run, **{name: amount})
        assert used.items() <= (await finish(q, run)).budget.items()
        assert (await q.result(run)).keys() == info.state.keys()


@pytest.mark.parametrize("seed", range(4))
async def test_restarts_and_pauses_change_nothing_and_cancelling_undoes_every_visit(database, seed):
    chance, undone = random.Random(seed), []
    kinds = random.Random(0).sample([*PIECES], len(PIECES))[seed::4]
    undo = step(lambda state: undone.append(state["lap"]))
    pieces = [PIECES[k]._replace(add=lambda w, add=PIECES[k].add: add(w).compensate_with(undo)) for k in kinds]
    flow, used = looped(pieces)
    flow = flow.wait_for_signal("the end", name="parked")
    q = MemoryQueuety(database)
    async with q:
        run = await flow.dispatch(PAYLOAD)
    for _ in range(100):
        async with q:
            await q.resume_workflow(run)
            if (await settled(q, run)).current_step_name == "parked":
                break
            await nudge(q, run)
            if chance.random() < 0.5:
                await q.pause_workflow(run)
    async with q:
        assert used.items() <= (await q.workflow_status(run)).budget.items()
        await q.cancel_workflow(run)
        await q.wait_for_status(run)
    assert undone == [lap for lap in range(LAPS, 0, -1) for _ in kinds]
