"""Draft, review and revise: a loop around a human decision, which outlives the process that began it."""

import asyncio
import tempfile
from datetime import timedelta
from pathlib import Path

from queuety_async import END, NotWaiting, Queuety, handler


@handler
async def draft(state):
    # A model call would go here, given the topic and the notes so far.
    notes = [*state.get("notes", []), state["decision"]["data"]] if "decision" in state else []
    return {"notes": notes, "text": " ".join([f"About {state['topic']}.", *(f"({note})" for note in notes)])}


@handler
async def approved(state):
    return state["decision"]["outcome"] == "approved"


@handler
async def publish(state):
    return {"published": state["text"]}


@handler
async def shelve(state):
    return {"published": None}


article = (
    Queuety.workflow("article")
    .then(draft)
    .wait_for_decision(timeout=timedelta(days=7), on_timeout="shelve")
    .repeat_until("draft", condition=approved, max_iterations=2, on_exhausted="shelve")
    .then(publish, next=END)
    .then(shelve)
)


async def main(database: Path) -> None:
    async with Queuety(database) as q:
        run = await article.dispatch({"topic": "tides"})
        first = await q.wait_for_status(run, "waiting_for_signal")
        await q.reject_workflow(run, "mention the moon", token=first.wait_token)

    async with Queuety(database) as q:
        second = await q.wait_for_status(run, "waiting_for_signal")
        try:
            await q.approve_workflow(run, token=first.wait_token)
        except NotWaiting as error:
            print("A tab that still shows the first draft:", error)
        else:
            raise AssertionError("An old token approved a new draft.")
        await q.approve_workflow(run, token=second.wait_token)
        published = (await q.result(run))["published"]
        print("Published:", published)
        assert published == "About tides. (mention the moon)"

        hopeless = await article.dispatch({"topic": "nothing"})
        for _ in range(3):
            review = await q.wait_for_status(hopeless, "waiting_for_signal")
            await q.reject_workflow(hopeless, "no", token=review.wait_token)
        assert (await q.result(hopeless))["published"] is None


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(main(Path(directory) / "reviews.db"))
