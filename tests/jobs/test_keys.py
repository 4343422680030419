"""An idempotency key or a unique name answers only the work that it was given for."""

import asyncio

import pytest

from queuety_async import KeyConflict, Queuety, handler


@handler
async def charge(state):
    return None


@handler(aliases=["keys.give_back"])
async def refund(state):
    return None


@pytest.mark.parametrize("option", [{"idempotency_key": "order:1"}, {"unique": "order:1"}])
@pytest.mark.parametrize("second", [refund, "keys.unknown", Queuety.workflow("refunds").then(refund)])
async def test_key_or_name_of_other_work_is_a_conflict(q, option, second):
    first = await q.dispatch(charge, delay=3600, **option)
    with pytest.raises(KeyConflict, match="charge") as raised:
        await q.dispatch(second, **option)
    assert raised.value.workflow_id == first
    assert len(await q.list_workflows()) == 1


@pytest.mark.parametrize("start", [Queuety.create_batch, Queuety.chain])
async def test_batch_or_chain_does_not_take_the_key_of_a_job(q, start):
    await q.dispatch(charge, idempotency_key="k")
    with pytest.raises(KeyConflict):
        await start([refund], idempotency_key="k")


async def test_builders_share_keys_and_a_job_keeps_its_key_under_an_alias(q):
    one, other = (Queuety.workflow(name).then(charge) for name in ("one", "other"))
    assert await q.dispatch(one, idempotency_key="b") == await q.dispatch(other, idempotency_key="b")
    assert await q.dispatch(refund, idempotency_key="j") == await q.dispatch("keys.give_back", idempotency_key="j")


async def test_key_that_a_unique_name_answered_keeps_that_answer(q):
    gated = Queuety.workflow("gated").wait_for_signal("go")
    first = await q.dispatch(gated, unique="u")
    assert await q.dispatch(gated, unique="u", idempotency_key="k") == first
    await q.signal(first, "go")
    await q.result(first)
    assert await q.dispatch(gated, unique="u", idempotency_key="k") == first


@pytest.mark.parametrize(("one", "other"), [(set([1, 9]), set([9, 1])), ({"a": 1, "b": 2}, {"b": 2, "a": 1.0})])  # noqa: C405
async def test_equal_payloads_are_one_unique_job(q, one, other):
    ids = [await q.dispatch(charge, {"value": value}, unique=True, delay=3600) for value in (one, other, 3)]
    assert ids[0] == ids[1] != ids[2]


@pytest.mark.parametrize("unique", [True, "poll"])
async def test_job_that_dispatches_its_own_unique_name_hands_it_on(q, unique):
    rounds, third = [], asyncio.Event()

    @handler(name="keys.poll")
    async def poll(state, ctx):
        rounds.append(ctx.workflow_id)
        following = await Queuety.dispatch(poll, unique=unique, delay=0.01 if len(rounds) < 3 else 3600)
        if len(rounds) == 3:
            rounds.append(following)
            third.set()

    await q.dispatch(poll, unique=unique)
    await asyncio.wait_for(third.wait(), 20)
    await q.result(rounds[2])
    assert len(set(rounds)) == 4 and await q.dispatch(poll, unique=unique) == rounds[3]
