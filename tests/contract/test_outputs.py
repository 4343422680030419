"""What a handler returns changes only what it meant to, and reaches the next handler whole."""

import contextlib
import dataclasses
import functools
import uuid
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pydantic
import pytest
from pydantic import BaseModel, Field

from contract.parts import fails, flow, run
from queuety_async import handler


class Draft(BaseModel):
    title: str | None = None
    tags: list[str] = []
    id: uuid.UUID | str = Field(default_factory=uuid.uuid4)


@dataclasses.dataclass
class Record:
    title: str | None = None
    tags: list[str] = dataclasses.field(default_factory=list)


@pytest.mark.parametrize("kind", [Draft, Record])
async def test_default_that_was_never_set_replaces_nothing(q, kind):
    @handler
    async def tag(state):
        return kind(tags=["new"])

    @handler
    async def append(state):
        draft = kind()
        draft.tags.append("new")
        return draft

    @handler
    async def clear(draft: kind):
        draft.title = None
        return draft

    @handler
    async def entitle(state):
        return {"title": "new"}

    before = {"title": "old", "tags": ["old"], "id": "old"}
    assert await run(q, tag, before) == await run(q, append, before) == before | {"tags": ["new"]}
    assert await run(q, clear, before) == before | {"title": None}
    assert (await run(q, tag))["title"] is None
    for branches in ([entitle, tag], [tag, entitle]):
        assert await run(q, flow("w").parallel(branches), {"id": "old"}) == {
            "title": "new",
            "tags": ["new"],
            "id": "old",
        }


@pytest.mark.parametrize("decorate", [dataclasses.dataclass, pydantic.dataclasses.dataclass])
async def test_dataclass_writes_the_fields_that_it_was_given_and_no_default(q, decorate):
    @decorate
    class Cart:
        title: str = "untitled"
        count: int = 0
        coupon: str | None = None
        tags: list[str] = dataclasses.field(default_factory=lambda: ["plain"])

    @handler
    async def tag(state):
        return Cart(count=0) if "reset" in state else Cart(tags=["new"])

    @handler
    async def clear(state):
        return Cart("untitled", coupon=None)

    before = {"title": "mine", "count": 7, "coupon": "X", "tags": ["old"]}
    assert await run(q, tag, before) == before | {"tags": ["new"]}
    assert await run(q, clear, before) == before | {"title": "untitled", "coupon": None}


@pytest.mark.parametrize("key", ["userName", "user_name"])
@pytest.mark.parametrize("dumped", [True, False])
async def test_next_step_reads_the_new_value_of_an_aliased_field(q, key, dumped):
    class Account(BaseModel):
        user_name: str = Field(alias="userName")

    @handler
    async def shout(account: Account):
        account.user_name += "!"
        return account.model_dump() if dumped else account

    state = await run(q, flow("w").then(shout).then(shout).then(shout), {key: "a"})
    assert set(state.values()) == {"a!!!"}


async def test_item_keeps_its_named_zone_in_a_branch_an_aggregate_and_a_child(q):
    class Entry(BaseModel):
        item: datetime

    class Aggregate(BaseModel):
        winner: Entry

    week = timedelta(days=7)

    @handler
    async def branch(state, item: datetime):
        return item + week

    @handler
    async def reduce(state, aggregate: Aggregate):
        return {"reduced": aggregate.winner.item + week}

    @handler
    async def child(entry: Entry):
        return {"later": entry.item + week}

    builder = flow("w").for_each("items", branch, "out", reducer=reduce)
    builder = builder.start_workflows("items", flow("child").then(child), "ids").wait_for_workflow("ids", "child")
    state = await run(q, builder, {"items": [datetime(2030, 3, 25, 9, tzinfo=ZoneInfo("Europe/Oslo"))]})
    assert {state["out"]["winner"]["output"], state["reduced"], state["child"]["later"]} == {
        "2030-04-01T09:00:00+02:00"
    }


@pytest.mark.parametrize("form", ["plain", "async"])
async def test_context_manager_never_passes_for_true(q, form):
    @contextlib.contextmanager
    def plain(state):
        yield

    @contextlib.asynccontextmanager
    async def awaited(state):
        yield

    @handler
    async def step(state): ...

    condition = handler(plain if form == "plain" else awaited)
    info = await fails(q, flow("w").then(step).repeat_until("step", condition=condition))
    assert "never ran" in info.error.message


async def test_generator_that_a_decorator_hands_on_never_passes_for_true(q):
    def generator(state):
        yield

    @handler
    @functools.wraps(generator)
    def condition(state):
        return generator(state)

    @handler
    async def step(state): ...

    info = await fails(q, flow("w").then(step).repeat_until("step", condition=condition))
    assert "never ran" in info.error.message
