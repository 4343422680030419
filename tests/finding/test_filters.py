"""Lists and counts give exactly the runs that a filter describes."""

import asyncio
import itertools
import random
from collections import Counter

import pytest

from queuety_async import NonRetryable, Queuety, handler

ODD = [
    "50%",
    "5_%",
    "500",
    "o'brien",
    'say "hi"',
    "a\\b",
    "顧客",
    "顧客二",
    "\U0010ffff",
    "\U0010ffffz",
    "\ud7ff",
    "\ue000",
]


class Declined(NonRetryable):
    pass


@handler(name="filters.act")
async def act(state):
    if error := {"decline": Declined, "break": NonRetryable}.get(state["do"]):
        raise error("no")


def fits(info, status=None, name=None, queue=None, tags=None, key_prefix=None, parent=None, **more):
    return all(
        (
            status is None or info.status in ([status] if isinstance(status, str) else status),
            name in (None, info.name),
            queue in (None, info.queue),
            (tags or {}).items() <= info.tags.items(),
            key_prefix is None or (info.idempotency_key or "").startswith(key_prefix),
            parent in (None, info.parent_workflow_id),
            "error_type" not in more or (info.status == "failed" and info.error.type == more["error_type"]),
            "since" not in more or info.created_at >= more["since"],
            "until" not in more or info.created_at < more["until"],
        )
    )


async def test_every_filter_and_every_pair_gives_exactly_its_runs(q, skip_ids):
    chance = random.Random(1)
    flows = [Queuety.workflow("short").then(act), Queuety.workflow("parks").then(act).wait_for_signal("go")]
    for n in range(60):
        if n % 15 == 7:
            await skip_ids(5000)
        run = await q.dispatch(
            chance.choice(flows),
            {"do": chance.choice(["pass", "pass", "decline", "break"])},
            queue=chance.choice([None, "mail"]),
            tags=chance.choice([None, {"tenant": "a"}, {"tenant": "b"}, {"tenant": "a", "plan": "free"}]),
            idempotency_key=chance.choice([None, f"order:{n}", f"user:{n}"]),
        )
        await q.wait_for_status(run, "waiting_for_signal")
    batch = await q.create_batch(
        [(act, {"do": do}) for do in ("pass", "decline")], allow_failures=True, tags={"tenant": "a"}
    )
    await q.result(batch)
    await q.cancel_workflow((await q.list_workflows("failed"))[-1].workflow_id)
    every = await q.list_workflows(limit=100)
    assert len(every) == 63
    singles = [
        *({"status": status} for status in ("failed", ["completed", "waiting_for_signal"])),
        *({"name": name} for name in ("parks", "absent")),
        *({"queue": queue} for queue in ("default", "mail")),
        *({"tags": tags} for tags in ({"tenant": "a"}, {"tenant": "a", "plan": "free"})),
        *({"key_prefix": prefix} for prefix in ("order:", "user:4")),
        {"parent": batch},
        {"error_type": "Declined"},
        {"since": every[40].created_at},
        {"until": every[20].created_at},
    ]
    for first, second in itertools.combinations_with_replacement(singles, 2):
        where = first | second
        expected = [info for info in every if fits(info, **where)]
        ids = [info.workflow_id for info in expected]
        page = [info.workflow_id for info in await q.list_workflows(limit=5, brief=True, **where)]
        rest = await q.list_workflows(limit=100, before=page[-1], brief=True, **where) if page else []
        assert page + [info.workflow_id for info in rest] == ids, where
        assert +Counter(await q.count_workflows(**where)) == Counter(info.status for info in expected), where
    assert (await q.count_workflows(cap=2, key_prefix="order:"))["failed"] == 2


async def test_tags_and_prefixes_match_literally(q):
    runs = {text: await q.dispatch("nobody", idempotency_key=text, tags={text: text}) for text in ODD}
    for text, run in runs.items():
        assert [info.workflow_id for info in await q.list_workflows(tags={text: text})] == [run]
        found = {info.idempotency_key for info in await q.list_workflows(key_prefix=text)}
        assert found == {other for other in ODD if other.startswith(text)}
    assert not await q.list_workflows(key_prefix="%")
    assert not await q.list_workflows(tags={"50%": "%"})


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"tag": {"a": "b"}}, "Unknown filter 'tag'"),
        ({"tags": "tenant=acme"}, "tags is a mapping"),
        ({"tags": {"tenant": None}}, "Invalid tag 'tenant'"),
        ({"status": []}, "status is empty"),
        ({"status": "done"}, "done"),
        ({"since": "yesterday"}, "since must be a datetime"),
        ({"parent": "7"}, "is an int"),
        ({"key_prefix": "\0"}, "Invalid key_prefix"),
        ({"name": ""}, "Invalid name"),
    ],
)
async def test_a_bad_filter_is_refused(q, where, message):
    for call in (q.list_workflows, q.count_workflows, q.retry_workflows, q.cancel_workflows):
        with pytest.raises((TypeError, ValueError), match=message):
            await call(**where)


async def test_run_that_keeps_changing_its_status_is_always_listed_by_name(q):
    run = await q.dispatch(Queuety.workflow("restless").wait_for_signal("go"))

    async def toggle():
        while True:
            await q.pause_workflow(run)
            await q.resume_workflow(run)

    toggling = asyncio.create_task(toggle())
    try:
        assert [len(await q.list_workflows(name="restless", brief=True)) for _ in range(100)] == [1] * 100
    finally:
        toggling.cancel()
