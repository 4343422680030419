"""A value arrives as its parameter's annotation says, and with nothing lost."""

import dataclasses
import enum
import importlib
import sys
import uuid
from collections.abc import Mapping
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, NotRequired, TypedDict, TypeVar
from zoneinfo import ZoneInfo

import pytest
from pydantic import AliasPath, Base64Bytes, BaseModel, ConfigDict, Field, RootModel, model_validator

from contract.parts import fails, flow, noop, reaches, run
from queuety_async import Capacity, InvalidPayload, NonRetryable, Queuety, State, handler
from queuety_async.values import Codec

T = TypeVar("T")
OSLO, BERLIN = ZoneInfo("Europe/Oslo"), ZoneInfo("Europe/Berlin")
MORNING = datetime(2030, 3, 25, 9, tzinfo=OSLO)


class Colour(enum.Enum):
    RED = "red"


class Line(TypedDict):
    price: Decimal
    parts: NotRequired[list["Line"]]


class Box(TypedDict, Generic[T]):
    held: T


class Pair(NamedTuple):
    day: date
    count: int


@dataclasses.dataclass
class Basket:
    lines: list[Line]


ITEMS = [
    (Decimal, Decimal("1.5")),
    (uuid.UUID, uuid.UUID(int=1)),
    (date | None, date(2030, 1, 2)),
    (timedelta, timedelta(days=1, microseconds=1)),
    (Colour, Colour.RED),
    (set[int], {1, 9}),
    (tuple[int, Decimal], (1, Decimal(2))),
    (dict[int, date], {1: date(2030, 1, 2)}),
    (NewType("Price", Decimal), Decimal(3)),
    (Pair, Pair(date(2030, 1, 2), 1)),
    (Line, {"price": Decimal(1), "parts": [{"price": Decimal(2)}]}),
    (Box[Decimal], {"held": Decimal(1)}),
    (Basket, Basket([{"price": Decimal(1)}])),
    (ZoneInfo, OSLO),
]


async def test_item_arrives_as_annotated(q, subtests):
    seen = []
    for kind, value in [*ITEMS, (Line, {"price": Decimal(1), "undeclared": 3})]:

        @handler
        async def look(state, item: kind):
            seen.append(item)

        with subtests.test(str(kind)):
            await run(q, flow("w").for_each("items", look), {"items": [value]})
            assert (seen[-1], type(seen[-1])) == (value, type(value))


async def test_state_aggregate_event_and_error_arrive_as_annotated(q):
    seen = []

    class Result(TypedDict):
        output: Decimal

    class Aggregate(TypedDict):
        results: list[Result]

    class Error(TypedDict):
        type: Annotated[str, Field(max_length=12)]
        message: Decimal

    @handler
    async def branch(state: Line, item):
        return state["price"] * 2

    @handler
    async def reduce(state, aggregate: Aggregate):
        raise NonRetryable(str(aggregate["results"][0]["output"] * 2))

    @handler
    async def hook(state, error: Error):
        seen.append(error["message"])

    @handler
    async def guard(state: dict[str, Decimal], payload: Line, event: Colour):
        seen.extend([state["price"], payload["price"], event])
        return True

    await fails(q, flow("w").for_each("items", branch, reducer=reduce).on_failure(hook), {"price": "1.5", "items": [1]})
    machine = Queuety.machine("m").state("open").on("red", "shut", guard=guard).state("shut", terminal="completed")
    run_id = await q.dispatch(machine, {"price": "1"})
    await q.machine_event(run_id, "red", {"price": "2"})
    await q.result(run_id)
    assert sorted(seen, key=str) == [Decimal(1), Decimal(2), Decimal(6), Colour.RED]


async def test_value_that_does_not_fit_or_cannot_be_read_fails_at_once(q):
    class Opaque:
        pass

    @handler
    async def count(state, item: int): ...

    @handler
    async def opaque(state, item: Opaque = None): ...

    await fails(q, flow("w").for_each("items", count), {"items": ["many"]}, "ValidationError")
    info = await fails(q, flow("w").for_each("items", opaque), {"items": [1]}, "NonRetryable")
    assert "'item' cannot be read as" in info.error.message
    assert await run(q, opaque) == {}


@pytest.mark.parametrize("kind", [int, str | None, list[str], uuid.UUID, Literal["a"], Colour, RootModel[int], "int"])
def test_first_parameter_that_cannot_be_the_state_is_refused_when_defined(kind):
    def send(user_id: kind, template="x"): ...

    with pytest.raises(TypeError, match="whole state, so 'user_id' cannot be"):
        handler(send)


async def test_state_annotated_as_any_mapping_stays_the_state(q):
    for kind in (State, Mapping[str, Any], dict, dict[str, Any], Any, object, State | None):

        @handler
        async def look(state: kind):
            return {"is_state": isinstance(state, State)}

        assert await run(q, look) == {"is_state": True}


class Meeting(BaseModel, strict=True):
    at: datetime
    end: datetime | None = None

    @model_validator(mode="after")
    def _end(self):
        self.end = self.at + timedelta(days=7)
        return self


@dataclasses.dataclass
class Visit:
    at: datetime


class Slot(TypedDict):
    at: datetime


@pytest.mark.parametrize("kind", [Meeting, Visit, Slot])
async def test_time_keeps_its_named_zone_through_untyped_steps_signals_and_restarts(database, kind):
    @handler
    async def copy(state):
        return {"at": state["sent"]["at"], "text": f"{state['sent']['at']}"}

    @handler
    async def postpone(state: kind):
        at = state["at"] if kind is Slot else state.at
        return {"later": at + timedelta(days=7), "end": getattr(state, "end", None)}

    builder = flow("w").wait_for_signal("data").parallel([copy, noop]).wait_for_signal("go").then(postpone)
    async with Queuety(database) as q:
        run_id = await q.dispatch(builder)
        await q.signal(run_id, "data", {"sent": kind(at=MORNING)})
        await reaches(q, run_id, "waiting_for_signal")
    async with q:
        await q.signal(run_id, "go")
        state = await q.result(run_id)
    assert state["at"] == state["text"] == MORNING.isoformat()
    assert state["later"] == "2030-04-01T09:00:00+02:00"
    assert state["end"] == (state["later"] if kind is Meeting else None)


async def test_times_that_are_written_alike_keep_their_own_zones(q):
    class Times(BaseModel, strict=True):
        listed: list[datetime]
        keyed: dict[datetime, int]
        daily: time
        text: str

    seen = []

    @handler
    async def look(times: Times):
        seen.append(times)
        return times

    listed = [MORNING, MORNING.replace(tzinfo=BERLIN), MORNING.replace(tzinfo=timezone(timedelta(hours=1))), MORNING]
    listed += [datetime(2030, 10, 27, 2, 30, 0, 5, OSLO, fold=1), datetime(2030, 3, 31, 2, 30, tzinfo=OSLO)]
    payload = {"listed": listed, "keyed": {MORNING: 1}, "daily": time(9, tzinfo=OSLO), "text": MORNING}
    await run(q, flow("w").then(look).then(look), payload)
    for times in seen:
        got, given = [*times.listed, *times.keyed, times.daily], [*listed, MORNING, payload["daily"]]
        assert [(each.isoformat(), getattr(each.tzinfo, "key", None)) for each in got] == [
            (each.isoformat(), getattr(each.tzinfo, "key", None)) for each in given
        ]
        assert times.text == MORNING.isoformat()
    assert len(seen) == 2


async def test_two_values_for_one_field_are_never_read_as_the_older(q):
    class Account(BaseModel):
        user_name: str = Field(alias="userName")
        city: str = Field("", validation_alias=AliasPath("address", "city"))

    @handler
    async def change(state):
        return state["change"]

    @handler
    async def read(account: Account):
        return {"read": account.user_name}

    builder, payload = flow("w").then(change).then(read), {"userName": "old", "address": {"city": "old"}}
    for key in ("user_name", "city"):
        info = await fails(q, builder, payload | {"change": {key: "new"}})
        assert f"field {key!r} of Account" in info.error.message
    assert (await run(q, builder, payload | {"change": {"user_name": "old"}}))["read"] == "old"


async def test_whatever_has_one_faithful_form_is_stored(q):
    numpy = pytest.importorskip("numpy")

    class Tag(BaseModel, frozen=True):
        name: str

    class File(BaseModel):
        body: Base64Bytes
        tags: set[Tag] = set()
        size: Any = None

    class Blob(BaseModel):
        model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
        raw: bytes

    @handler
    async def read(file: File):
        return numpy.int64(len(file.body))

    file = File(body="/wA=", tags={Tag(name="b"), Tag(name="a")})
    assert await run(q, read, file) == {
        "body": "/wA=",
        "tags": [{"name": "a"}, {"name": "b"}],
        "size": None,
        "result": 2,
    }
    values = [numpy.bool_(True), numpy.float32(0.5), numpy.arange(2), {numpy.int8(1): 1}, range(2), Blob(raw=b"\xff")]
    values += [numpy.datetime64("2030-01-02", "D"), File(body="", size=numpy.int64(3))]
    expected = [True, 0.5, [0, 1], {"1": 1}, [0, 1], {"raw": "_w=="}, "2030-01-02", {"body": "", "tags": [], "size": 3}]
    assert await run(q, noop, {"v": values}) == {"v": expected}
    for unfit in (numpy.float32("nan"), numpy.timedelta64(1, "ns"), numpy.array([b"a"]), File(body="", size=b"\xff")):
        with pytest.raises(InvalidPayload, match="'v'"):
            await q.dispatch(noop, {"v": unfit})


def test_codec_stores_what_it_reads_back():
    for kind, value in [*ITEMS, (Base64Bytes, b"\xff"), (list[datetime], [MORNING])]:
        codec = Codec(kind)
        assert repr(codec.decode(codec.encode(value, "it", Capacity()))) == repr(value)
    with pytest.raises(InvalidPayload, match="valid integer"):
        Codec(int).encode("many", "it", Capacity())


@pytest.mark.parametrize("postponed", [True, False])
async def test_annotation_imported_only_for_type_checkers_is_honoured(q, tmp_path, monkeypatch, postponed):
    name = f"checked_{uuid.uuid4().hex}"
    # Before Python 3.14, an annotation that is not postponed has to be quoted.
    quote = "" if postponed or sys.version_info >= (3, 14) else "'"
    (tmp_path / f"{name}.py").write_text(f"""{"from __future__ import annotations" * postponed}
from typing import TYPE_CHECKING
from queuety_async import handler
if TYPE_CHECKING:
    from decimal import Decimal
    from queuety_async import Context
    from only_stubs_exist import Shape

@handler(name=__name__)
def double(state: {quote}Shape{quote}, item: {quote}list[Decimal]{quote}, ctx: {quote}Context{quote}):
    return item[0] * state["times"]
""")
    monkeypatch.syspath_prepend(tmp_path)
    builder = flow("w").for_each("items", importlib.import_module(name).double, "out")
    assert (await run(q, builder, {"items": [["1.5"]], "times": 2}))["out"]["winner"]["output"] == "3.0"
