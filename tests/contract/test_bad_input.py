"""A bad argument is a `ValueError` or `TypeError` that names it, raised early, with nothing stored."""

from datetime import UTC, datetime, timedelta

import pytest

from contract.parts import HELD, count, echo, flow, noop
from queuety_async import Capacity, Queuety, RetryAfter, handler
from queuety_async.testing import MemoryQueuety

W = flow("w")
ONE = W.then(count)
NAN = float("nan")


async def undecorated(state):
    pass


def cases(*rows):
    return pytest.mark.parametrize(("call", "says"), rows, ids=[f"{n}-{row[1]}" for n, row in enumerate(rows)])


@cases(
    (lambda: Queuety(""), "sqlite:///path"),
    (lambda: Queuety(None), "database"),
    (lambda: Queuety("mysql://db/app"), "postgresql://"),
    (lambda: Queuety("sqlite://two-slashes.db"), "sqlite:///path"),
    (lambda: Queuety(concurrency=0), "concurrency"),
    (lambda: Queuety(concurrency=True), "concurrency"),
    (lambda: Queuety(queues="mail"), r"queues=\['mail'\]"),
    (lambda: Queuety(queues=[""]), "queue"),
    (lambda: Queuety(worker="false"), "worker"),
    (lambda: Queuety(lease=0), "lease"),
    (lambda: Queuety(shutdown_grace=-1), "shutdown_grace"),
    (lambda: Queuety(retention="7d"), "retention"),
    (lambda: Queuety(capacity={"depth": 3}), "Capacity"),
    (lambda: Capacity(items=0), "items"),
    (lambda: Capacity(itmes=1), "itmes"),
    (lambda: RetryAfter(NAN), "finite"),
)
def test_bad_runtime_option_is_refused_at_once(call, says):
    with pytest.raises((ValueError, TypeError), match=says):
        call()


@cases(
    (lambda: handler(cost_units=0)(undecorated), "only a step may cost 0"),
    (lambda: handler(cost_units=1.5)(undecorated), "cost_units"),
    (lambda: handler(max_attempts=0)(undecorated), "max_attempts"),
    (lambda: handler(backoff="quadratic")(undecorated), "exponential"),
    (lambda: handler(backoff=[])(undecorated), "backoff"),
    (lambda: handler(backoff=-1)(undecorated), "backoff"),
    (lambda: handler(timeout=0)(undecorated), "timeout"),
    (lambda: handler(retries=3)(undecorated), "retries"),
    (lambda: handler(name="")(undecorated), "handler name"),
    (lambda: handler(name="n" * 513)(undecorated), "512"),
    (lambda: handler(aliases="old")(undecorated), "list of names"),
    (lambda: handler(middleware=[3])(undecorated), "middleware"),
    (lambda: handler("send_mail"), r"name=\.\.\."),
    (lambda: handler(lambda state: None), "lambda"),
    (lambda: handler(dict), "takes a function"),
)
def test_bad_handler_option_is_refused_at_the_decorator(call, says):
    with pytest.raises((ValueError, TypeError), match=says):
        call()
    with pytest.raises(TypeError, match="not a handler"):
        W.then(undecorated)


@cases(
    (lambda: flow(""), "name"),
    (lambda: flow("n" * 513), "512"),
    (lambda: flow("a\0b"), "control"),
    (lambda: flow("\ud800"), "name"),
    (lambda: W.then(undecorated), "@handler"),
    (lambda: W.then("contract.count"), "@handler"),
    (lambda: W.then(ONE), "run_workflow"),
    (lambda: W.then(count, retries=None), "'retries'.*max_attempts"),
    (lambda: W.then(count, timeout="5s"), "timeout: .*seconds or a timedelta"),
    (lambda: W.then(count, backoff="x"), "backoff: .*'linear', or seconds or a timedelta, or a list.$"),
    (lambda: W.parallel(count, noop), "one list"),
    (lambda: W.for_each([1, 2], echo), "state key"),
    (lambda: ONE.repeat_until("count", noop), "condition="),
    (lambda: W.wait_for_signal("go", timeot=3), "'timeot'.*timeout"),
    (lambda: W.wait_for_approval(cancel_remaining=True), "cancel_remaining"),
    (lambda: W.then(echo), "needs 2 arguments"),
    (lambda: W.then(count, cost_units=-1), "cost_units"),
    (lambda: W.then(count, cost=1), "cost"),
    (lambda: W.then(count, timeout=timedelta(seconds=-1)), "timeout"),
    (lambda: W.then(count, name=" "), "name"),
    (lambda: W.version(2), "version"),
    (lambda: W.idempotency_key("  "), "idempotency key"),
    (lambda: W.max_transitions(0), "max_transitions"),
    (lambda: W.max_for_each_items(-1), "max_for_each_items"),
    (lambda: W.max_state_bytes("1k"), "max_state_bytes"),
    (lambda: W.max_cost_units(2.5), "max_cost_units"),
    (lambda: W.max_started_workflows(True), "max_started_workflows"),
    (lambda: W.prune_state_after(0), "prune_state_after"),
    (lambda: W.with_priority("highest"), "urgent"),
    (lambda: W.wait_for_workflows([1], "quorum"), "needs quorum="),
    (lambda: W.wait_for_workflows([1], "quorum", quorum=0), "quorum"),
    (lambda: W.wait_for_workflows([1], "most"), "'all', 'any', 'quorum' or 'settled'"),
    (lambda: W.wait_for_workflow(None), "an id"),
    (lambda: W.wait_for_workflow([1, 2]), "wait_for_workflows"),
    (lambda: W.wait_for_workflow(1, on_timeout="later"), "needs a timeout"),
    (lambda: W.start_workflows("items", count), "Queuety.workflow"),
    (lambda: W.start_workflows("items", flow("empty")), "no steps"),
    (lambda: W.start_workflows("items", ONE.idempotency_key("k")), "idempotency key"),
    (lambda: W.start_workflows("items", ONE, inherit_state="n"), "inherit_state"),
)
def test_bad_builder_argument_is_refused_at_the_method(call, says):
    with pytest.raises((ValueError, TypeError), match=says):
        call()


def test_handler_with_a_parameter_that_nothing_fills_is_refused_before_dispatch():
    async def needy(state, *, client):
        pass

    with pytest.raises(TypeError, match="client"):
        W.then(handler(needy))


async def test_bad_call_is_refused_and_stores_nothing(q, subtests):
    run_id = await q.dispatch(HELD)
    before = await q.workflow_status(run_id)
    calls = [
        (lambda: q.dispatch(W), "no steps"),
        (lambda: q.dispatch(W.then(count, next="nowhere")), "unknown step 'nowhere'"),
        (lambda: q.dispatch(W.then(count, "a").then(noop, "a")), "duplicate step name 'a'"),
        (lambda: q.dispatch(undecorated), "@handler"),
        (lambda: q.dispatch(None), "handler"),
        (lambda: q.dispatch(""), "handler name"),
        (lambda: q.dispatch(ONE, [1]), "mapping"),
        (lambda: q.dispatch(ONE, '{"a": 1}'), "mapping"),
        (lambda: q.dispatch(ONE, {1: "a"}), "keys are strings"),
        (lambda: q.dispatch(ONE, idempotency_key=" \t"), "idempotency key"),
        (lambda: q.dispatch(ONE, idempotency_key=1.5), "idempotency key"),
        (lambda: q.dispatch(ONE, idempotency_key="a\0b"), "idempotency key"),
        (lambda: q.dispatch(ONE, idempotency_key="\ud800"), "idempotency key"),
        (lambda: q.dispatch(ONE, limits={"max_cost": 1}), "max_cost_units"),
        (lambda: q.dispatch(ONE, limits={"max_cost_units": 0}), "max_cost_units"),
        (lambda: q.dispatch(ONE, limits=40), "limits"),
        (lambda: q.dispatch(ONE, max_cost_units=40), "limits="),
        (lambda: q.create_batch({"contract.noop": {}}), "list"),
        (lambda: q.result(str(run_id)), "int"),
        (lambda: q.result(run_id, timeout=-1), "timeout"),
        (lambda: q.result(run_id, timeout=NAN), "timeout"),
        (lambda: q.wait_for_status(run_id, "done"), "completed"),
        (lambda: q.list_workflows("done"), "completed"),
        (lambda: q.list_workflows(limit=0), "limit"),
        (lambda: q.signal(True, "go"), "int"),
        (lambda: q.signal(run_id, ""), "signal name"),
        (lambda: q.signal(run_id, "go\0"), "signal name"),
        (lambda: q.set_limits(run_id, max_cost=1), "max_cost_units"),
        (lambda: q.set_limits(run_id, max_transitions=0), "max_transitions"),
    ]
    for number, (call, says) in enumerate(calls):
        with subtests.test(f"{number}-{says}"), pytest.raises((ValueError, TypeError), match=says):
            await call()
    assert await q.list_workflows() == [before]


def test_refused_url_is_not_repeated_with_its_password():
    with pytest.raises(ValueError, match="database") as caught:
        Queuety("mysql://user:hunter2@db/app")
    assert "hunter2" not in str(caught.value)


async def test_time_more_than_a_century_ahead_is_refused(q):
    for at in (datetime.max.replace(tzinfo=UTC), datetime.now(UTC) + timedelta(days=101 * 366)):
        with pytest.raises(ValueError, match="100 years"):
            await q.dispatch(ONE, at=at)
        with pytest.raises(ValueError, match="100 years"):
            MemoryQueuety(now=at)
    await q.dispatch(ONE, at=datetime.now(UTC) + timedelta(days=99 * 365))
    assert await q.result(await q.dispatch(ONE, at=datetime.min.replace(tzinfo=UTC))) == {"n": 1}
    assert len(await q.list_workflows()) == 2
