"""Registering handlers, what they are called with, and what their returns mean."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import runpy
import threading
import time
from datetime import UTC, date, datetime
from unittest.mock import AsyncMock

import anyio
import pytest
from pydantic import BaseModel, Field

from contract.parts import PATIENCE, count, echo, ended, fails, flow, noop, reaches, run, script, scripted
from queuety_async import END, Context, HandlerConflict, Queuety, handler, is_handler


def test_only_the_registered_callable_is_a_handler():
    wrapper = functools.wraps(count)(lambda state: None)
    assert [is_handler(each) for each in (count, wrapper, print, "count")] == [True, False, False, False]


async def test_handler_stays_the_function_that_was_written():
    async def double(state):
        return {"n": state["n"] * 2}

    assert handler(double) is double
    assert await double({"n": 2}) == {"n": 4}


async def test_handler_is_registered_under_its_qualified_name_and_aliases(q):
    @handler(aliases=["contract.former"])
    async def greet(state):
        return {"hello": True}

    assert await run(q, greet.__qualname__) == await run(q, "contract.former") == {"hello": True}


def test_two_functions_cannot_share_a_name_or_alias():
    async def rival(state):
        pass

    for options in ({"name": "contract.count"}, {"aliases": ["contract.count"]}):
        with pytest.raises(HandlerConflict, match=r"parts\.py.*name=\.\.\."):
            handler(**options)(rival)


async def test_file_may_define_its_handlers_again_but_another_file_may_not(q, tmp_path):
    name = f"reloaded_{abs(hash(tmp_path))}"
    source = f"from queuety_async import handler\n@handler\ndef {name}(state): return {{'edition': %d}}"
    (tmp_path / "a.py").write_text(source % 1)
    builder = flow("w").then(runpy.run_path(str(tmp_path / "a.py"), run_name="__main__")[name])
    (tmp_path / "a.py").write_text(source % 2)
    runpy.run_path(str(tmp_path / "a.py"))
    assert await run(q, builder) == {"edition": 2}
    (tmp_path / "b.py").write_text(source % 3)
    with pytest.raises(HandlerConflict, match=r"a\.py.*b\.py"):
        runpy.run_path(str(tmp_path / "b.py"))


async def test_notebook_cell_may_define_its_handler_again(q, tmp_path):
    notebook = {"handler": handler}
    for cell in (1, 2):
        source = f"@handler(name='cell.{tmp_path.name}')\ndef edited(state): return {{'edition': {cell}}}"
        exec(compile(source, f"<cell {cell}>", "exec"), notebook)
    assert await run(q, notebook["edited"]) == {"edition": 2}


async def test_builder_holding_a_replaced_closure_refuses_to_dispatch(q):
    def factory(tenant):
        @handler
        async def serve(state):
            return {"tenant": tenant}

        return flow("w").then(serve)

    first = factory("a")
    parent = flow("parent").start_workflows("items", first)
    second = factory("b")
    for stale in (first, parent):
        with pytest.raises(HandlerConflict, match="its own name"):
            await q.dispatch(stale, {"items": [1]})
    assert await q.list_workflows() == []
    assert await run(q, second) == {"tenant": "b"}


async def test_stored_name_is_never_imported_and_waits_for_its_handler(q, store):
    name = f"os.abort.{store}"
    run_id = await q.dispatch(name, {"n": 1})
    await q.dispatch("os.abort")
    await run(q, noop)
    info = await q.workflow_status(run_id)
    assert info.status == "running"
    assert name in info.stalled_reason

    @handler(name=name, cost_units=7)
    async def late(state):
        return "done"

    assert await q.result(run_id, timeout=PATIENCE) == {"n": 1, "result": "done"}
    assert (await q.workflow_status(run_id)).budget["cost_units"] == 7


async def test_trailing_parameters_may_be_left_off_and_ctx_goes_anywhere(database):
    @handler
    async def bare():
        return {"items": ["a", "b"]}

    @handler
    async def first(ctx, state):
        return {"deps": ctx.deps, "id": ctx.workflow_id, "step": ctx.step_name, "seen": state["items"]}

    @handler
    def branch(state, item, index, *, ctx):
        return [item, index, ctx.attempt]

    @handler
    async def reduce(state, ctx, aggregate):
        return {"outputs": [result["output"] for result in aggregate["results"]]}

    async with Queuety(database, deps="the deps") as q:
        builder = flow("w").then(bare).then(first).for_each("items", branch, "_all", reducer=reduce)
        info = await ended(q, builder)
    assert info.state == {
        "items": ["a", "b"],
        "deps": "the deps",
        "id": info.workflow_id,
        "step": "first",
        "seen": ["a", "b"],
        "outputs": [["a", 0, 1], ["b", 1, 1]],
    }


async def test_plain_functions_run_in_threads_as_many_as_there_are_slots(q):
    barrier = threading.Barrier(60)

    @handler(max_attempts=1)
    def meet(state):
        barrier.wait(PATIENCE)
        return {"thread": threading.get_ident()}

    states = await asyncio.gather(*(run(q, meet) for _ in range(60)))
    assert len({state["thread"] for state in states} - {threading.get_ident()}) == 60


async def test_decorated_functions_and_bound_methods_are_handlers(q):
    def tagged(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)

        return wrapper

    @handler
    @tagged
    async def wrapped(state, ctx):
        return {"step": ctx.step_name}

    class Service:
        greeting = "hello"

        async def greet(self, state):
            return {"greeting": self.greeting}

    builder = flow("w").then(wrapped).then(handler(Service().greet))
    assert await run(q, builder) == {"step": "wrapped", "greeting": "hello"}
    with pytest.raises(TypeError, match="above any other decorator"):
        flow("w").then(tagged(wrapped))


async def test_methods_of_two_objects_never_run_on_the_wrong_one(q):
    first, second = Tenant("first"), Tenant("second")
    builder = flow("w").then(handler(first.serve))
    with pytest.raises(HandlerConflict, match="name="):
        handler(second.serve)
        await q.dispatch(builder)


class Tenant:
    def __init__(self, name):
        self.name = name

    async def serve(self, state):
        return {"tenant": self.name}


async def test_models_are_validated_on_the_way_in_and_stored_on_the_way_out(q):
    class Line(BaseModel):
        quantity: int

    class Order(BaseModel, strict=True):
        placed: datetime
        lines: list[Line]
        customer_id: int = Field(alias="customerId")

    class Receipt(BaseModel):
        year: int
        customer: int

    @handler
    async def receipt(order: Order) -> Receipt:
        return Receipt(year=order.placed.year, customer=order.customer_id)

    @handler
    def twice(state, line: Line) -> Line:
        return Line(quantity=line.quantity * 2)

    order = Order(placed=datetime(2030, 1, 2, tzinfo=UTC), lines=[Line(quantity=3)], customerId=9)
    state = await run(q, flow("w").then(receipt).for_each("lines", twice, "doubled"), order)
    assert (state["year"], state["customer"], state["placed"]) == (2030, 9, "2030-01-02T00:00:00Z")
    assert state["doubled"]["results"][0]["output"] == {"quantity": 6}


async def test_dataclasses_serve_as_models(q):
    @dataclasses.dataclass
    class Loan:
        start: date
        days: int = 14

    @handler
    async def extend(loan: Loan):
        return Loan(loan.start.replace(year=2031), loan.days + 1)

    builder = flow("w").then(extend)
    assert await run(q, builder, Loan(date(2030, 1, 1))) == {"start": "2031-01-01", "days": 15}
    assert "start" in (await fails(q, builder, {"days": 1}, "ValidationError")).error.message


async def test_value_that_no_longer_fits_its_model_names_the_field_and_can_be_retried(q):
    def deploy(kind):
        class Account(BaseModel):
            number: kind

        @handler
        async def read(account: Account):
            return {"read": account.number}

        return flow("w").then(count).then(read)

    info = await fails(q, deploy(int), {"number": "DE-12"}, "ValidationError")
    assert "number" in info.error.message
    deploy(str)
    await q.retry_workflow(info.workflow_id)
    assert await q.result(info.workflow_id) == {"number": "DE-12", "n": 1, "read": "DE-12"}


async def test_state_is_read_only_and_nested_changes_are_not_stored(q):
    seen = []

    @handler(backoff=0)
    async def meddle(state, ctx):
        with pytest.raises(TypeError, match="Return"):
            state["a"] = 1
        seen.append([*state["list"]])
        state["list"].append("mine")
        if ctx.attempt == 1:
            raise OSError

    payload = {"list": [1]}
    run_id = await q.dispatch(flow("w").then(meddle).then(meddle), payload)
    payload["list"].append("the caller's")
    assert await q.result(run_id) == {"list": [1]}
    assert seen == [[1]] * 4


async def test_state_can_be_returned_whole_or_spread(q):
    @handler
    async def same(state):
        return state

    @handler
    async def spread(state):
        return {**state, "copy": state | {}, "equal": state == {"a": 1}}

    assert await run(q, flow("w").then(same).then(spread), {"a": 1}) == {"a": 1, "copy": {"a": 1}, "equal": True}


async def test_output_merges_at_the_top_level_only(q):
    assert await run(q, *script({"a": {"x": 1}, "b": 1}, None, {"a": {"y": 2}, "b": None})) == {
        "a": {"y": 2},
        "b": None,
    }


@pytest.mark.parametrize("output", ["text", [["a", 1]], 0, False])
async def test_step_that_returns_no_mapping_fails_with_the_cause(q, output):
    info = await fails(q, *script(output), "InvalidPayload")
    assert "mapping" in info.error.message


async def test_next_step_jumps_and_is_not_stored(q):
    @handler
    async def keys(state):
        return {"keys": sorted(state)}

    builder, payload = script({"_next_step": "keys", "a": 1}, "fail")
    assert await run(q, builder.then(keys), payload) == {"a": 1, "keys": ["_script", "a"]}
    assert await run(q, *script({"_next_step": END, "a": 1}, "fail")) == {"a": 1}
    info = await fails(q, *script({"_next_step": "typo", "a": 1}, None))
    assert "'typo'" in info.error.message and "'s1'" in info.error.message


async def test_next_step_steers_from_a_reducer_and_nowhere_else(q):
    jump = {"_next_step": END}
    builder = flow("w").then(noop).for_each("items", echo, "_out").wait_for_signal("go").then(count)
    run_id = await q.dispatch(builder, {"items": [jump]})
    await q.signal(run_id, "go", jump)
    assert (await q.result(run_id))["n"] == 1
    builder = flow("w").for_each("items", echo, "_out", reducer=scripted, name="fan").then(count)
    assert await run(q, builder, {"items": [1], "_script": {"fan": jump}}) == {"items": [1]}


async def test_private_keys_reach_handlers_and_nothing_else(q):
    @handler
    async def peek(state):
        return {"keys": sorted(state), "_more": "x" * 1000}

    child = flow("child").then(peek)
    builder = flow("w").max_state_bytes(300).then(peek).start_workflows("items", child, "ids")
    info = await ended(q, builder.wait_for_workflow("ids", "child"), {"_token": "t", "items": [1]})
    assert info.state["keys"] == ["_token", "items"]
    assert info.state["child"]["keys"] == ["item", "keys", "start_item_index"]
    assert "_more" not in str(await q.list_workflows())


async def test_idempotency_key_is_equal_across_retries_and_different_elsewhere(q):
    keys = []

    @handler(backoff=0, max_attempts=2)
    async def call_out(state, ctx):
        keys.append((ctx.attempt, ctx.idempotency_key, ctx.key_for("charge"), ctx.key_for("mail")))
        if ctx.attempt == 1:
            raise ConnectionError

    builder = flow("w").then(call_out, "top").for_each("items", call_out).then(count).repeat_until("top", "n", 2)
    for _ in range(2):
        await run(q, builder, {"items": [1, 1]})
    first, second = (sorted(row[1:] for row in keys if row[0] == attempt) for attempt in (1, 2))
    assert first == second
    assert len({key for row in first for key in row}) == 2 * 2 * 3 * 3


async def test_idempotency_key_survives_retry_workflow(q):
    keys = []

    @handler(max_attempts=1)
    async def charge(state, ctx):
        keys.append(ctx.idempotency_key)
        if len(keys) == 1:
            raise ConnectionError

    info = await fails(q, charge)
    await q.retry_workflow(info.workflow_id)
    await reaches(q, info.workflow_id, "completed")
    assert keys == [keys[0]] * 2


async def test_plain_function_reaches_its_context_from_its_thread(q):
    @handler
    def spend(ctx):
        anyio.from_thread.run(ctx.charge, 5)

    assert (await ended(q, spend)).budget["cost_units"] == 6


async def test_plain_function_calls_its_context_without_await(q):
    calls = []

    @handler
    def spend(ctx):
        ctx.once("paid", lambda: calls.append(ctx.charge(5)))
        ctx.put_artifact("note", "kept")
        ctx.emit("chunk")
        ctx.progress(1)
        return {"got": ctx.wait_for_signal("wait", "go"), "left": ctx.remaining_cost_units()}

    run_id = await q.dispatch(flow("w").then(spend).max_cost_units(10))
    assert (await reaches(q, run_id, "waiting_for_signal")).budget["cost_units"] == 5
    await q.signal(run_id, "go", 7)
    assert (await q.result(run_id, timeout=PATIENCE), len(calls)) == ({"got": 7, "left": 4}, 1)
    await fails(q, flow("w").then(spend).max_cost_units(4), kind="BudgetExceeded")


async def test_context_works_from_a_handlers_own_event_loop_and_can_be_mocked(q):
    async def pay(ctx):
        await ctx.charge(5)

    @handler
    def spend(ctx):
        asyncio.run(pay(ctx))

    assert (await ended(q, spend)).budget["cost_units"] == 6
    await pay(stand_in := AsyncMock(spec=Context))
    stand_in.charge.assert_awaited_once_with(5)


async def test_handler_is_not_blamed_for_a_loop_that_many_short_ones_hold_up(database, caplog):
    @handler
    async def brief(state):
        time.sleep(0.002)

    async with Queuety(database, concurrency=600) as q:
        for run_id in await q.dispatch_many(brief, [{}] * 600):
            await q.result(run_id)
    assert "is blocking" not in caplog.text


@handler
async def whole(state):
    return {**state}


async def test_handler_that_returns_its_state_is_not_steered_by_what_callers_sent(q):
    jump = {"_next_step": END}
    builder = flow("w").wait_for_signal("go").wait_for_input(None).then(whole).then(count)
    original = await q.dispatch(builder, jump)
    parent = await run(q, flow("parent").start_workflows("items", builder), {"items": [jump]})
    for run_id in (await q.fork_workflow(original, state=jump), original, *parent["started_workflow_ids"]):
        await q.signal(run_id, "go", jump)
        await q.submit_workflow_input(run_id, jump)
        assert (await q.result(run_id))["n"] == 1


async def test_machine_action_that_returns_its_state_is_not_steered_by_the_payload(q):
    machine = Queuety.machine("m").state("open").action(whole).on("close", "shut").state("shut", terminal="completed")
    run_id = await q.dispatch(machine, {"_event": "close"})
    assert (await q.wait_for_status(run_id, "waiting_for_signal")).current_step_name == "open"


async def test_one_function_cannot_be_two_handlers(q):
    async def ask(state):
        return None

    class Client:
        async def ask(self, state):
            return None

    for label, function in {"function": ask, "method": Client().ask}.items():
        cheap = handler(name=f"cheap {label}", cost_units=2)(function)
        with pytest.raises(HandlerConflict, match=f"already the handler 'cheap {label}'"):
            handler(name=f"dear {label}", cost_units=50)(function)
        assert (await ended(q, flow("w").then(cheap))).budget["cost_units"] == 2
