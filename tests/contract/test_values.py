"""What state can hold: an exact round trip, or an early refusal that names the key. Also the size limits."""

import dataclasses
import enum
import itertools
import tracemalloc
import uuid
from collections import deque
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field, SecretStr

from contract.parts import HELD, count, echo, ended, fails, flow, noop, reaches, run
from queuety_async import Capacity, InvalidPayload, NonRetryable, Queuety, handler


class Login(BaseModel):
    password: SecretStr


class Measure(BaseModel):
    value: float


@dataclasses.dataclass
class Point:
    x: int


class Colour(enum.Enum):
    RED = "red"


def nested(depth, leaf=0):
    for _ in range(depth):
        leaf = [leaf]
    return leaf


def cycle():
    value = []
    value.append(value)
    return value


EXACT = {
    "big": [2**64, -(10**400)],
    "huge": 10**4000,
    "floats": [1.0, -0.0, 1e22, 5e-324, 0.1],
    "nul\0key": "a\0b",
    "text": "é😀\u2028\ufeff\r\n'\"\\u0000 $1 %s ?",
    "order": {"z": 1, "a": {"": None}},
    "": [True, 1, False, 0, [], {}],
    "😀": "[]{}",
}
CONVERTED = {
    "at": (datetime(2030, 1, 2, 3, 4, tzinfo=UTC), "2030-01-02T03:04:00+00:00"),
    "day": (date(2030, 1, 2), "2030-01-02"),
    "tuple": ((1, (2,)), [1, [2]]),
    "views": ([deque([1]), {"a": 2}.keys(), {"a": 2}.values()], [[1], ["a"], [2]]),
    "decimal": (Decimal("1.10"), "1.10"),
    "uuid": (uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001"),
    "enum": (Colour.RED, "red"),
    "dataclass": (Point(1), {"x": 1}),
    "model": (Measure(value=1), {"value": 1.0}),
    "number_keys": ({1: "a"}, {"1": "a"}),
}
UNSTORABLE = {
    "nan": float("nan"),
    "infinity": [float("inf")],
    "nan in a model": Measure(value=float("nan")),
    "surrogate": "\ud800",
    "surrogate in a key": {"\udfff": 1},
    "bytes": [b"abc"],
    "secret": SecretStr("hunter2"),
    "secret in a model": Login(password="hunter2"),
    "secret in a deque": deque([SecretStr("hunter2")]),
    "object": object(),
    "function": print,
    "cycle": cycle(),
    "endless iterator": itertools.count(),
    "keys that collide": {1: "a", "1": "b"},
    "tuple key": {(1, 2): 1},
    "too deep": nested(5000),
    "int too long to read": 10**5000,
}


async def test_values_are_the_same_with_and_without_a_restart(database):
    given = EXACT | {key: pair[0] for key, pair in CONVERTED.items()}
    expected = EXACT | {key: pair[1] for key, pair in CONVERTED.items()}
    seen = []

    @handler
    async def produce(state):
        return {"output": given}

    @handler
    async def look(state):
        seen.append(repr([{key: state[key] for key in given}, state["output"], state["signal"]]))

    builder = flow("w").then(produce).wait_for_signal("data", "signal").then(look).wait_for_signal("go").then(look)
    async with Queuety(database) as q:
        run_id = await q.dispatch(builder, given)
        await reaches(q, run_id, "waiting_for_signal")
        await q.signal(run_id, "data", given)
        await reaches(q, run_id, "waiting_for_signal")
    async with q:
        await q.signal(run_id, "go")
        assert await q.result(run_id) == expected | {"output": expected, "signal": expected}
    assert seen == [repr([expected] * 3)] * 2


async def test_value_that_only_grows_or_changes_type_reads_back_exactly(database):
    series = [
        "a",
        "ab",
        'ab"',
        "",
        [],
        [1],
        [1, 2],
        [1, 23],
        [[1, 23]],
        1,
        12,
        1.0,
        True,
        {},
        {"a": 1},
        {"a": 1, "b": 2},
    ]
    long = "é" * 500
    series += [long, long + "😀", [long], [long, long], [long + "x"], [long, 1], [long, 12], long[:-1]]
    builder = flow("w").wait_for_signal("set").repeat_until("wait_for_signal", "done")
    async with Queuety(database) as q, Queuety(database, worker=False) as reader:
        run_id = await q.dispatch(builder, {"done": False})
        for value in series:
            await q.signal(run_id, "set", {"v": value})
            assert repr((await reader.workflow_status(run_id)).state["v"]) == repr(value)


async def test_unstorable_value_is_refused_by_key_and_its_handler_is_not_called_again(q, subtests):
    calls = []

    @handler(backoff=0)
    async def produce(state):
        calls.append(state["case"])
        return {"fine": 1, "culprit": UNSTORABLE[state["case"]]}

    waiting = await q.dispatch(HELD)
    for case, value in UNSTORABLE.items():
        with subtests.test(case):
            with pytest.raises(InvalidPayload, match="'culprit'") as caught:
                await q.dispatch(flow("refused").then(noop), {"culprit": value})
            assert "hunter2" not in str(caught.value)
            with pytest.raises(InvalidPayload, match="'culprit'"):
                await q.signal(waiting, "go", {"culprit": value})
            info = await fails(q, flow("w").then(produce), {"case": case}, "InvalidPayload")
            assert "'culprit'" in info.error.message
            assert (info.state, calls.count(case)) == ({"case": case}, 1)
    assert await q.list_workflows(name="refused") == []
    assert (await q.workflow_status(waiting)).status == "waiting_for_signal"


async def test_longest_integers_round_trip_or_are_refused(q):
    for value in (10**4299, -(10**4298), -(10**4299), [-(10**4299)]):
        try:
            run_id = await q.dispatch(noop, {"v": value})
        except InvalidPayload:
            continue
        assert await q.result(run_id) == {"v": value}
    assert len(await q.list_workflows()) >= 2


async def test_status_is_readable_whatever_an_exception_says(q, caplog):
    caplog.set_level("CRITICAL", "queuety_async")  # pytest-xdist cannot pass on a log with a lone surrogate.
    texts = ["a\0b", "lone \ud800", "x" * 10**6]

    @handler
    async def complain(state):
        raise NonRetryable(texts[state["index"]])

    infos = [await fails(q, complain, {"index": index}) for index in range(3)]
    assert [info.error.message for info in infos[:2]] == ["a\0b", "lone \\ud800"]
    assert all(len(info.model_dump_json()) < 10_000 for info in infos)


def test_default_limits():
    assert dict(Capacity()) == {
        "value_bytes": 32 * 2**20,
        "state_bytes": 256 * 2**20,
        "depth": 100,
        "items": 1_000_000,
        "signals": 10_000,
        "key_length": 512,
    }


async def test_value_limit_covers_payloads_outputs_and_signals(database):
    @handler
    async def produce(state):
        return {"v": "x" * state["length"]}

    @handler
    async def branch(state, length):
        return "x" * length

    async with Queuety(database, capacity=Capacity(value_bytes=1000)) as q:
        run_id = await q.dispatch(HELD, {"v": "x" * 990})
        for too_much in ({"v": "x" * 1000}, {"v": "é" * 500}, {"a": "x" * 500, "b": "x" * 500}):
            with pytest.raises(InvalidPayload, match="1,000"):
                await q.dispatch(HELD, too_much)
            with pytest.raises(InvalidPayload, match="1,000"):
                await q.signal(run_id, "go", too_much)
        await q.signal(run_id, "other", "x" * 998)
        with pytest.raises(InvalidPayload, match="1,001"):
            await q.signal(run_id, "other", "x" * 999)
        await ended(q, produce, {"length": 990})
        await fails(q, produce, {"length": 1000}, "InvalidPayload")
        await ended(q, flow("w").for_each("lengths", branch), {"lengths": [998, 998]})
        await fails(q, flow("w").for_each("lengths", branch), {"lengths": [999]})


async def test_limit_errors_say_how_to_raise_the_limit(subtests):
    async with Queuety(":memory:", capacity=Capacity(value_bytes=99, depth=2, key_length=9, signals=1, items=1)) as q:
        run_id = await q.dispatch(HELD)
        await q.signal(run_id, "other")
        for option, call in {
            "value_bytes": lambda: q.dispatch(HELD, {"v": "x" * 99}),
            "depth": lambda: q.dispatch(HELD, {"v": nested(3)}),
            "key_length": lambda: q.dispatch(HELD, {"k" * 10: 1}),
            "signals": lambda: q.signal(run_id, "other"),
            "items": lambda: run(q, flow("w").for_each("v", echo), {"v": [1, 2]}),
        }.items():
            with subtests.test(option), pytest.raises(Exception, match=rf"Capacity\({option}="):
                await call()


async def test_state_limit_counts_private_keys_and_what_steps_add(database):
    @handler
    async def grow(state):
        return {"_b": "x" * state["length"]}

    async with Queuety(database, capacity=Capacity(state_bytes=1000)) as q:
        with pytest.raises(InvalidPayload, match="1,000"):
            await q.dispatch(noop, {"_a": "x" * 1000})
        await ended(q, grow, {"_a": "x" * 500, "length": 460})
        await fails(q, grow, {"_a": "x" * 500, "length": 480}, "InvalidPayload")


async def test_state_limit_stops_a_fan_out_as_soon_as_its_outputs_pass_it(database):
    called = []

    @handler
    async def bulky(state, item):
        called.append(item)
        return "x" * 300

    async with Queuety(database, capacity=Capacity(state_bytes=1000)) as q:
        builder = flow("w").for_each("items", bulky, concurrency=1)
        info = await fails(q, builder, {"items": [*range(50)]}, "InvalidPayload")
    assert called == [0, 1, 2, 3]
    assert "branches' outputs" in info.error.message


async def test_state_limit_covers_the_copies_that_children_inherit(database):
    builder = flow("w").start_workflows("items", flow("child").then(noop))
    async with Queuety(database, capacity=Capacity(state_bytes=1000)) as q:
        await ended(q, builder, {"items": [1, 2, 3], "doc": "x" * 300})
        info = await fails(q, builder, {"items": [1, 2, 3, 4], "doc": "x" * 300}, "InvalidPayload")
    assert "inherit_state" in info.error.message
    assert info.budget["started_workflows"] == 0


async def test_deepest_nesting_of_workflows_reads_back_and_one_more_is_refused(database):
    builder = flow("w").then(noop)
    for _ in range(50):
        builder = flow("w").run_workflow(builder)
    async with Queuety(database, worker=False) as client, Queuety(database) as q:
        run_id = await client.dispatch(builder, {"n": 1})
        assert await q.result(run_id) == {"n": 1}
        await q.replay_workflow(await q.export_workflow(run_id))
    with pytest.raises(ValueError, match="at most 50 deep"):
        flow("w").start_workflows("items", builder)


async def test_value_far_past_the_limit_is_refused_without_many_copies():
    text = "x" * 10**7
    async with Queuety(":memory:", capacity=Capacity(value_bytes=1000)) as q:
        for value, copies in ((text, 0), ([text], 1)):
            tracemalloc.start()
            with pytest.raises(InvalidPayload, match="value_bytes"):
                await q.dispatch(noop, {"v": value})
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < (copies + 0.5) * len(text)


@pytest.mark.parametrize("depth", [3, 100])
async def test_depth_limit_allows_exactly_that_depth(database, depth):
    async with Queuety(database, capacity=Capacity(depth=depth)) as q:
        for fits in (nested(depth), nested(depth - 1, []), nested(depth - 1, {"a": "[[[["})):
            info = await ended(q, noop, {"v": fits})
            assert info.state == {"v": fits}
            assert info.model_dump_json()
            with pytest.raises(InvalidPayload, match=f"'v'.*{depth} deep"):
                await q.dispatch(noop, {"v": [fits]})


async def test_item_limit_covers_fan_outs_and_children(database):
    async with Queuety(database, capacity=Capacity(items=3)) as q:
        for builder in (flow("w").for_each("v", echo), flow("w").start_workflows("v", flow("child").then(noop))):
            await ended(q, builder, {"v": [1, 2, 3]})
            info = await fails(q, builder, {"v": [1, 2, 3, 4]})
            assert "4 items" in info.error.message
        assert len(await q.list_workflows(name="child")) == 3


async def test_signal_limit_counts_only_unconsumed_signals(database):
    async with Queuety(database, capacity=Capacity(signals=2)) as q:
        run_id = await q.dispatch(flow("w").wait_for_signal("go").wait_for_signal("early").wait_for_signal("never"))
        await q.signal(run_id, "early")
        await q.signal(run_id, "early")
        with pytest.raises(InvalidPayload, match="2 unconsumed"):
            await q.signal(run_id, "early")
        await q.signal(run_id, "go")
        await q.signal(run_id, "early")


@pytest.mark.parametrize("length", [20, 512, 640])
async def test_key_limit_allows_exactly_that_many_characters(database, length):
    # Four bytes a character and no repetition: the hardest case for a database index.
    fits = "".join(chr(0x20000 + index * 7919 % 40000) for index in range(length))
    async with Queuety(database, capacity=Capacity(key_length=length)) as q:
        run_id = await q.dispatch(HELD, {fits: 1}, idempotency_key=fits)
        await q.signal(run_id, fits, idempotency_key=fits)
        for call in (
            lambda: q.dispatch(HELD, {fits + "x": 1}),
            lambda: q.dispatch(HELD, idempotency_key=fits + "x"),
            lambda: q.signal(run_id, fits + "x"),
        ):
            with pytest.raises(ValueError, match=str(length)):
                await call()
        assert len(await q.list_workflows()) == 1


async def test_longest_names_work_everywhere_at_once(q):
    name = "".join(chr(0x20000 + index * 7919 % 40000) for index in range(512))

    @handler(name=name, queue=name)
    async def long_named(state):
        return {"ran": True}

    builder = flow(name).version(name).delay(0.001).then(long_named).then(count)
    assert await run(q, builder) == {"ran": True, "n": 1}
    assert len(await q.list_workflows(name=name)) == 1
    assert await q.result(await q.dispatch(builder, fairness_key=name)) == {"ran": True, "n": 1}


async def test_value_that_repeats_one_object_is_refused_before_it_is_written_out():
    repeated = ["x" * 2**16] * 2048
    doubled = [0]
    for _ in range(25):
        doubled = [doubled, doubled]
    day = date(2030, 1, 1)
    async with Queuety(":memory:", capacity=Capacity(value_bytes=2**17)) as q:
        for value in (repeated, doubled, [day, doubled], deque(repeated), Point(repeated), [{repeated[0]: day}] * 2048):
            tracemalloc.start()
            with pytest.raises(InvalidPayload, match=r"'v'.*value_bytes"):
                await q.dispatch(noop, {"v": value})
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < 2**23
        assert await run(q, noop, {"v": [[day]] * 3}) == {"v": [["2030-01-01"]] * 3}


async def test_model_that_repeats_one_list_is_refused_before_it_is_dumped():
    class Table(BaseModel):
        rows: list
        cache: list = Field(default=[], exclude=True)

    rows = [[0] * 2**12] * 2**11
    async with Queuety(":memory:", capacity=Capacity(value_bytes=2**17)) as q:
        for payload in (Table(rows=rows), {"v": Table(rows=[Table(rows=rows)])}):
            tracemalloc.start()
            with pytest.raises(InvalidPayload, match="value_bytes"):
                await q.dispatch(noop, payload)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < 2**23
        assert await run(q, noop, Table(rows=[1], cache=rows)) == {"rows": [1]}
