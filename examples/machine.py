"""A support session as a state machine: its action starts a workflow, which sends an event back."""

import asyncio
import tempfile
from pathlib import Path

from queuety_async import EventRejected, Queuety, handler


@handler
async def look_up(state):
    return {"answer": f"See the manual on {state['question']!r}."}


@handler
async def report_back(state):
    await Queuety.machine_event(state["session"], "answered", {"answer": state["answer"]})


research = Queuety.workflow("research").then(look_up).then(report_back)


@handler
async def has_question(state, payload):
    return bool(payload.get("question", "").strip())


@handler
async def start_research(state, ctx):
    payload = {"session": ctx.workflow_id, "question": state["question"]}
    return {"research_id": await research.dispatch(payload)}


@handler
async def reply(state):
    return {"transcript": [*state["transcript"], [state["question"], state["answer"]]], "_event": "sent"}


session = (
    Queuety.machine("support")
    .version("v1")
    .max_transitions(1000)
    .state("listening")
    .on("ask", "researching", guard=has_question)
    .on("leave", "closed")
    .state("researching")
    .action(start_research)
    .on("answered", "replying")
    .state("replying")
    .action(reply)
    .on("sent", "listening")
    .state("closed", terminal="completed")
)


async def main(database: Path) -> None:
    async with Queuety(database) as q:
        machine = await session.dispatch({"transcript": []}, idempotency_key="session:42")
        try:
            await q.machine_event(machine, "ask", {"question": " "})
        except EventRejected as error:
            print(error)
        assert (info := await q.machine_status(machine)) and info.current_state == "listening"

        for question in ("refunds", "shipping"):
            await q.machine_event(machine, "ask", {"question": question})
            idle = await q.wait_for_status(machine, "waiting_for_signal")
            await q.result(idle.state["research_id"])

        info = await q.machine_event(machine, "leave")
    print(info.state["transcript"])
    assert (info.status, info.current_state) == ("completed", "closed")
    assert [answer for _, answer in info.state["transcript"]] == [
        "See the manual on 'refunds'.",
        "See the manual on 'shipping'.",
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(main(Path(directory) / "support.db"))
