"""The examples that are workflow functions, as real processes that are killed."""

import asyncio
import re
from collections import Counter
from pathlib import Path

import pytest

from queuety_async import Queuety

pytestmark = pytest.mark.stores("sqlite")  # On PostgreSQL, each kill would cost a whole lease.

EXAMPLES = Path(__file__).parents[2] / "examples"

FOUR_DAYS_LATER = """
    import datetime, functools, runpy, sys
    from unittest import mock
    from queuety_async.testing import MemoryQueuety

    now = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=4)
    with mock.patch("queuety_async.Queuety", functools.partial(MemoryQueuety, now=now)):
        runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.fixture
def start(database, spawn):
    return lambda *arguments: spawn(*arguments, env={"QUEUETY_DATABASE": database})


def effects(*children):
    """What services that drop repeated keys would have done."""
    calls = dict.fromkeys(line for child in children for line in child.lines if "(key " in line)
    return [call.split()[0] for call in calls]


async def kill_at(starting, prefix):
    child = await starting
    await child.expect(prefix)
    await child.kill()
    return child


async def test_order_is_killed_in_its_charge_and_at_its_gate_and_ships_once(database, start):
    example = EXAMPLES / "order_approval.py"
    charging = await kill_at(start(example), "charge")
    waiting = await kill_at(start(example), "Waiting")
    async with Queuety(database, worker=False) as q:
        (gate,) = await q.open_gates()
        assert gate.request["total"] == "249.90"
        await q.approve_workflow(gate.workflow_id, token=gate.token)
    last = await start(FOUR_DAYS_LATER, example)
    assert (await last.finish())[-1] == "Order A-17: shipped"
    assert (effects(charging, waiting, last), effects(last)) == (["reserve", "charge", "ship"], ["ship"])


async def test_order_that_nobody_approves_in_three_days_is_undone_through_a_kill(start):
    example = EXAMPLES / "order_approval.py"
    waiting = await kill_at(start(example), "Waiting")
    undoing = await kill_at(start(FOUR_DAYS_LATER, example), "refund")
    last = await start(FOUR_DAYS_LATER, example)
    assert (await last.finish())[-1] == "Order A-17: expired"
    assert effects(waiting, undoing, last) == ["reserve", "charge", "refund", "release"]


async def test_chat_is_interrupted_by_a_message_and_keeps_its_history_through_a_kill(database, start):
    async def said(text):
        nonlocal cursor
        async with asyncio.timeout(30):
            async for chunk in q.stream(run.workflow_id, cursor):
                if chunk.data == text:
                    cursor = chunk.cursor
                    return

    cursor, endless = None, " ".join(["on"] * 1000)
    chat = await start(EXAMPLES / "endless_chat.py")
    await chat.expect("Type")
    async with Queuety(database, worker=False) as q:
        (run,) = await q.list_workflows()
        await chat.send(endless)
        await said(" Message")
        await chat.send("stop")
        await chat.expect("assistant: Message 2 was: stop")
        await chat.send("again")
        await said(" 3")
        await chat.kill()
        chat = await start(EXAMPLES / "endless_chat.py")
        await chat.expect("assistant: Message 3 was: again")
        assert [line for line in chat.lines if line.startswith("you:")] == [
            f"you: {endless}",
            "you: stop",
            "you: again",
        ]
        assert [each.ended_at for each in await q.list_workflows()] == [None]


def asked(*children):
    return Counter(line for child in children for line in child.lines if line.startswith("model"))


@pytest.mark.parametrize("cap", [1000, 250])
async def test_planner_is_killed_repeats_no_finished_call_and_keeps_its_cap(start, cap):
    command = (EXAMPLES / "planner.py", "--cap", cap)
    killed = await start(*command)
    while "part 2" not in await killed.readline():
        pass
    await killed.kill()
    resumed = await start(*command)
    *findings, total = (await resumed.finish())[-5:]

    calls = asked(killed, resumed)
    assert 25 * calls.total() <= int(re.search(r"\d+", total)[0]) <= cap
    finished = [call.replace("part 2", "part 1") for call in asked(killed) if "part 2" in call]
    assert {calls[call] for call in [*finished, "model (25 tokens): Plan tidal power"]} == {1}
    assert all(line.endswith(": 3 notes") for line in findings) == (cap == 1000)
