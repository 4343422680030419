"""A model is stored as the JSON that it reads back, and what cannot be stored is refused inside one too."""

import dataclasses
import enum
import itertools
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal
from types import MappingProxyType
from typing import Annotated, Any

import pydantic
import pytest
from pydantic import (
    AliasChoices,
    Base64Str,
    BaseModel,
    BeforeValidator,
    Field,
    Json,
    PlainSerializer,
    RootModel,
    SecretStr,
    field_serializer,
)

from contract.parts import fails, flow, noop, run
from queuety_async import InvalidPayload, handler

Cents = Annotated[
    Decimal,
    BeforeValidator(lambda value: Decimal(value) / 100 if isinstance(value, int | str) else value),
    PlainSerializer(lambda value: int(value * 100)),
]


class Colour(enum.Enum):
    RED = "red"


class Serialized(BaseModel):
    price: Cents
    text: Base64Str
    document: Json[dict]
    at: datetime


@dataclasses.dataclass
class Line:
    price: Cents


@pydantic.dataclasses.dataclass
class CheckedLine:
    price: Cents
    count: int = Field(0, serialization_alias="Count")


class Keyed(BaseModel):
    ids: dict[uuid.UUID, int]
    days: dict[date, int]
    colours: dict[Colour, int]


@dataclasses.dataclass
class KeyedRecord:
    ids: dict[uuid.UUID, int]
    days: dict[date, int]
    colours: dict[Colour, int]


class User(BaseModel):
    user_id: int = Field(0, serialization_alias="userId")


class Team(BaseModel):
    lead: User = Field(serialization_alias="Lead")
    members: list[User]
    by_role: dict[str, User]
    guests: RootModel[list[User]]


class Anything(BaseModel):
    held: Any


KEYS = {"ids": {uuid.UUID(int=1): 1}, "days": {date(2030, 1, 2): 2}, "colours": {Colour.RED: 3}}
USER = User(user_id=7)
ROUND_TRIPS = [
    Serialized(price=Decimal("12.50"), text="aGVsbG8=", document='{"a":1}', at=datetime(2030, 1, 2, tzinfo=UTC)),
    Line(Decimal("12.50")),
    CheckedLine(Decimal("12.50"), 2),
    Keyed(**KEYS),
    KeyedRecord(**KEYS),
    USER,
    Team(lead=USER, members=[USER], by_role={"cook": USER}, guests=[USER]),
]


@pytest.mark.parametrize("model", ROUND_TRIPS, ids=lambda model: type(model).__name__)
async def test_model_reads_back_equal_as_a_payload_and_as_a_nested_value(q, model):
    seen = []

    @handler
    async def whole(state: type(model)):
        seen.append(state)
        return {"items": [state]}

    @handler
    async def part(state, item: type(model)):
        seen.append(item)

    await run(q, flow("w").then(whole).for_each("items", part), model)
    assert seen == [model, model]


async def test_every_kind_of_serializer_is_applied_at_any_depth(q):
    class Card(BaseModel):
        annotated: Annotated[str, PlainSerializer(lambda _: "***")] = "1234"
        always: str = "1234"
        in_json: str = "1234"

        @field_serializer("always")
        def _always(self, _):
            return "***"

        @field_serializer("in_json", when_used="json")
        def _in_json(self, _):
            return "***"

    masked = dict.fromkeys(Card.model_fields, "***")
    assert await run(q, noop, Card()) == masked
    assert await run(q, noop, Anything(held=[MappingProxyType({"card": Card()})])) == {"held": [{"card": masked}]}


async def test_field_keeps_what_a_subclass_adds(q):
    class Admin(User):
        level: int = 3

    class Session(BaseModel):
        user: User

    assert await run(q, noop, Session(user=Admin())) == {"user": {"user_id": 0, "level": 3}}


async def test_returned_model_replaces_the_keys_it_was_read_from(q):
    class Counts(BaseModel):
        both: int = Field(alias="A")
        read: int = Field(validation_alias="B")
        either: int = Field(validation_alias=AliasChoices("C", "c"), serialization_alias="c")

    @handler
    async def bump(counts: Counts):
        return counts.model_copy(update={name: value + 1 for name, value in counts})

    assert await run(q, flow("w").then(bump).then(bump), dict.fromkeys("ABC", 0)) == dict.fromkeys("ABC", 2)


async def test_unstorable_value_in_a_model_is_refused_by_field_without_a_retry(q, subtests):
    cycle = []
    cycle.append(cycle)
    values = [float("nan"), [b"abc"], {"a": SecretStr("hunter2")}, itertools.count(), object(), cycle]
    values += [{1: "a", "1": "b"}, {(1, 2): 1}, {b"a": 1}, {Colour.RED: 1, "red": 2}]

    @handler(backoff=0)
    async def produce(state):
        return Anything(held=values[state["index"]])

    for index, value in enumerate(values):
        with subtests.test(index=index):
            for payload in (Anything(held=value), {"held": value}):
                with pytest.raises(InvalidPayload, match="'held'") as caught:
                    await q.dispatch(noop, payload)
                assert "hunter2" not in str(caught.value)
            await fails(q, produce, {"index": index}, "InvalidPayload")


async def test_job_merges_whatever_has_keys_and_stores_the_rest_as_its_result(q):
    @dataclasses.dataclass
    class Record:
        user_id: int

    merged = [USER, Record(7), RootModel({"user_id": 7})]
    outputs = iter([*merged, RootModel([7])])

    @handler
    async def produce():
        return next(outputs)

    assert [await run(q, produce) for _ in merged] == [{"user_id": 7}] * 3
    assert await run(q, produce) == {"result": [7]}


async def test_equal_sets_are_stored_alike_wherever_they_are(q):
    class Tags(BaseModel, extra="allow"):
        typed: set[int]
        nested: list[frozenset[frozenset[int]]]

    @dataclasses.dataclass
    class Record:
        tags: set[int]

    for order in ([1, 9], [9, 1]):
        tags = Tags(typed=set(order), nested=[{frozenset(order)}], more=set(order))
        payload = {"bare": set(order), "model": tags, "record": Record(set(order)), "mixed": {*"cab", *order, None}}
        assert await run(q, noop, payload) == {
            "bare": [1, 9],
            "model": {"typed": [1, 9], "nested": [[[1, 9]]], "more": [1, 9]},
            "record": {"tags": [1, 9]},
            "mixed": [1, 9, "a", "b", "c", None],
        }
