"""Tasks have ordinary parameters, and their values arrive as their annotations say."""

import dataclasses
import enum
import uuid
from datetime import date, datetime
from decimal import Decimal
from typing import TypedDict
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel

from queuety_async import Context, InvalidPayload, KeyConflict, NotDurable, Queuety, Run, WorkflowFailed, task, workflow
from queuety_async.testing import MemoryQueuety


class Finding(BaseModel):
    topic: str
    at: datetime | None = None


@dataclasses.dataclass
class Point:
    x: int
    y: Decimal


class Row(TypedDict):
    day: date


class Colour(enum.Enum):
    RED = "red"


OSLO = datetime(2030, 3, 28, 9, tzinfo=ZoneInfo("Europe/Oslo"))


@task
async def add(a: int, b: int = 10) -> int:
    return a + b


@task
def everything(a, /, b, *rest: Decimal, key: uuid.UUID | None = None, **more: date) -> str:
    return repr((a, b, rest, key, more))


@task
async def later(value: "DefinedBelow") -> "DefinedBelow":
    return value


class DefinedBelow(BaseModel):
    n: int


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Finding, Finding(topic="tides", at=OSLO)),
        (Point, Point(1, Decimal("1.50"))),
        (Row, {"day": date(2030, 1, 2)}),
        (uuid.UUID, uuid.UUID(int=7)),
        (bytes, b"\xff\x00"),
        (list[bytes], [b"\xfe"]),
        (Colour, Colour.RED),
        (set[int], {1, 2}),
        (tuple[int, str], (1, "a")),
        (int | None, None),
        (float, 2.0),
        (datetime, OSLO),
        (dict[str, list[datetime]], {"a": [OSLO]}),
    ],
)
async def test_arguments_and_results_arrive_as_annotated(q, annotation, value):
    async def echo(given):
        assert repr(given) == repr(value)
        return given

    async def through_a_body(given):
        return await echoing(given)

    echo.__annotations__ = through_a_body.__annotations__ = {"given": annotation, "return": annotation}
    echoing = task(name=f"tasks.echo {annotation}", max_attempts=1)(echo)
    for target in (echoing, workflow(name=f"tasks.body {annotation}")(through_a_body)):
        run = await target.dispatch(value)
        assert repr(await run.result()) == repr(await q.get_run(run.id).result()) == repr(value)


async def test_every_kind_of_parameter_is_filled(q):
    run = await everything.dispatch([1], "b", Decimal("1.5"), key=uuid.UUID(int=1), due=date(2030, 1, 2))
    assert await run.result() == everything([1], "b", Decimal("1.5"), key=uuid.UUID(int=1), due=date(2030, 1, 2))
    assert await (await later.dispatch(DefinedBelow(n=1))).result() == DefinedBelow(n=1)


async def test_task_is_named_after_its_module_costs_nothing_and_has_only_its_result(q):
    run = await add.dispatch(1)
    assert (await q.result(run), await add(1, 2)) == ({"result": 11}, 3)
    info = await run.status()
    assert (info.name, info.budget["cost_units"], info.state["a"]) == (f"{__name__}.add", 0, 1)
    assert "b" not in info.state, "the worker fills in defaults"


@pytest.mark.parametrize(
    ("call", "error", "named"),
    [
        (lambda q: add.dispatch(), TypeError, "'a'"),
        (lambda q: add.dispatch(1, c=2), TypeError, "'c'"),
        (lambda q: add.dispatch("many"), InvalidPayload, "'a'"),
        (lambda q: later.dispatch({"n": "x"}), InvalidPayload, "'value'"),
        (lambda q: q.dispatch(add, {"a": "many"}), InvalidPayload, "'a'"),
        (lambda q: q.dispatch(add, {"b": 1}), TypeError, "'a'"),
        (lambda q: q.dispatch(f"{__name__}.add", {"a": 1, "z": 1}), TypeError, "'z'"),
        (lambda q: q.dispatch_many([add.prepare(1), add.prepare(None)]), InvalidPayload, "'a'"),
    ],
)
async def test_wrong_argument_names_its_parameter_and_stores_nothing(q, call, error, named):
    with pytest.raises(error, match=named):
        await call(q)
    assert await q.list_workflows() == []


async def test_key_with_other_arguments_or_another_target_is_a_conflict(q):
    once = add.options(idempotency_key="k")
    first = await once.dispatch(1, 2)
    assert await once.dispatch(b=2, a=1) == first
    for other in (lambda: once.dispatch(1, 3), lambda: everything.options(idempotency_key="k").dispatch(1, 2)):
        with pytest.raises(KeyConflict) as conflict:
            await other()
        assert await conflict.value.run.result() == 3


async def test_task_is_a_target_wherever_a_handler_is(q):
    @task
    async def square(item: int, offset: int) -> int:
        return item * item + offset

    many = await q.dispatch_many([add.prepare(1), add.options(priority="high").prepare(2)])
    assert [await q.get_run(each).result() for each in many] == [11, 12]
    assert await q.result(await q.chain([add.prepare(1), (add, {"a": 2})])) == {"result": 12}
    assert (await q.result(await q.create_batch([add.prepare(1)])))["completed"] == 1
    flow = Queuety.workflow("steps").then(add).for_each("items", square, "squares")
    state = await q.result(await flow.dispatch({"a": 1, "offset": 100, "items": [2, 3]}))
    assert (state["add"], [each["output"] for each in state["squares"]["results"]]) == (11, [104, 109])


async def test_run_is_an_argument_and_a_result(q):
    @task
    def begin(n: int) -> Run[Decimal]:
        return add.dispatch(n)

    @task
    async def finish(run: Run[Decimal]) -> str:
        return repr(await run.result())

    inner = await (await begin.dispatch(5)).result()
    assert await (await finish.dispatch(inner)).result() == "Decimal('15')"


async def test_context_is_there_at_any_depth_and_only_in_an_attempt(q):
    async def deep():
        await Context.current().charge(4)

    @task
    async def paying() -> int:
        await deep()
        return Context.current().workflow_id

    run = await paying.dispatch()
    assert (await run.result(), (await run.status()).budget["cost_units"]) == (run.id, 4)
    with pytest.raises(NotDurable, match="dispatch it"):
        await paying()


@pytest.mark.parametrize(
    ("own", "given", "attempts"),
    [(KeyError, None, 3), (OSError, None, 1), (lambda error: "again" in str(error), None, 3), (KeyError, OSError, 1)],
)
async def test_retry_on_decides_what_is_tried_again(q, own, given, attempts):
    made = []

    @task(retry_on=own, backoff=0)
    async def flaky() -> None:
        made.append(1)
        raise KeyError("again")

    with pytest.raises(WorkflowFailed):
        await (await flaky.options(retry_on=given).dispatch()).result()
    assert len(made) == attempts


async def test_override_gets_the_tasks_own_arguments():
    async with MemoryQueuety(overrides={add: lambda a, b: a * b}):
        assert await (await add.dispatch(3)).result() == 30
