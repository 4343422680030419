"""Versions, definition hashes, idempotency keys, and what a deploy does to runs under way."""

import asyncio
import hashlib
from datetime import timedelta

import pytest

from contract.parts import HELD, PATIENCE, count, echo, ended, fails, flow, noop, reaches, run, script
from queuety_async import Queuety, WaitMode, handler

ONE = flow("one").then(count)

PRINT_HASH = """
    from queuety_async import Queuety, handler

    @handler(cost_units=5)
    async def plan(state): ...

    @handler(backoff=[1, 2.5], timeout=30)
    async def read(state, item): ...

    agent = Queuety.workflow("agent é").for_each("pages", read, mode="quorum", quorum=2)
    print(
        Queuety.workflow("brief").version("v2").max_cost_units(40).max_started_workflows(8).prune_state_after()
        .then(plan)
        .start_agents("agent_tasks", agent, inherit_state=["b", "a"])
        .wait_for_agent_group(mode="any", timeout=60)
        .wait_for_signal("go", match_payload={"b": 1, "a": [True]})
        .definition.hash
    )
"""


async def test_hash_is_the_sha256_of_the_canonical_definition(q):
    canonical = b'{"name":"one","steps":[{"call":{"handler":"contract.count"},"kind":"then","name":"contract.count"}]}'
    assert (await ended(q, ONE)).definition_hash == hashlib.sha256(canonical).hexdigest()


async def test_hash_is_equal_in_every_process_and_release(spawn):
    children = [await spawn(PRINT_HASH, env={"PYTHONHASHSEED": seed}) for seed in ("1", "2")]
    for child in children:
        assert await child.finish() == ["0504445709c216192d2a35218477defb85fcac9efab117d812f9e98ce4c24037"]


def test_hash_changes_with_every_part_of_the_definition():
    limits = ("transitions", "for_each_items", "state_bytes", "cost_units", "started_workflows", "tree_cost_units")
    variants = [
        ONE,
        flow("two").then(count),
        flow("one").then(noop, "contract.count"),
        flow("one").then(count, "named"),
        flow("one").then(count, cost_units=2),
        flow("one").then(count, backoff=1),
        flow("one").then(count, timeout=1),
        ONE.then(noop),
        flow("one").then(noop).then(count),
        ONE.version("1"),
        ONE.version("2"),
        ONE.prune_state_after(),
        ONE.max_attempts(4),
        ONE.on_queue("other"),
        ONE.with_priority("high"),
        ONE.on_cancel(noop),
        ONE.compensate_with(noop),
        ONE.must_complete_within(5),
        ONE.start_workflows("items", ONE),
        ONE.start_workflows("items", ONE.version("1")),
        *(getattr(ONE, f"max_{limit}")(value) for limit in limits for value in (5, 6)),
    ]
    assert len({variant.definition.hash for variant in variants}) == len(variants)


def test_hash_ignores_how_a_definition_is_spelled():
    first = ONE.max_cost_units(1).max_transitions(2).wait_for_workflows([1], "any", timeout=60)
    second = ONE.wait_for_workflows((1,), WaitMode.ANY, timeout=timedelta(minutes=1))
    assert first.definition.hash == second.max_transitions(2).max_cost_units(1).definition.hash


async def test_hash_ignores_payload_key_and_overrides(q):
    plain = await ended(q, ONE)
    other = await ended(q, ONE.idempotency_key("k"), {"n": 5}, limits={"max_cost_units": 9})
    assert other.definition_hash == plain.definition_hash
    assert (plain.definition_version, plain.idempotency_key, other.idempotency_key) == (None, None, "k")


async def test_builder_is_immutable(q):
    ONE.then(count).max_transitions(1).idempotency_key("k").version("v9")
    first, second = await ended(q, ONE), await ended(q, ONE)
    assert (second.workflow_id, second.total_steps, second.definition_version) == (first.workflow_id + 1, 1, None)


async def test_keys_are_trimmed_case_sensitive_and_shared_by_all_workflows(q):
    first = await ONE.idempotency_key(" brief:42\n").dispatch({"n": 1})
    assert await q.dispatch(HELD, {"n": 100}, idempotency_key="brief:42") == first
    assert await q.dispatch(ONE.then(count), idempotency_key="\tbrief:42 ") == first
    assert await q.dispatch(ONE.idempotency_key("brief:42"), idempotency_key="Brief:42") != first
    assert await q.result(first) == {"n": 2}
    assert (await q.workflow_status(first)).idempotency_key == "brief:42"
    assert len(await q.list_workflows()) == 2


async def test_used_key_returns_the_first_run_whatever_its_status_and_after_a_restart(database):
    async with Queuety(database) as q:
        ids = {
            "completed": (await ended(q, ONE, idempotency_key="completed")).workflow_id,
            "failed": (await fails(q, *script("fail"), idempotency_key="failed")).workflow_id,
            "cancelled": await q.dispatch(HELD, idempotency_key="cancelled"),
            "waiting_for_signal": await q.dispatch(HELD, idempotency_key="waiting_for_signal"),
        }
        await q.cancel_workflow(ids["cancelled"])
    async with q:
        assert {key: await q.dispatch(ONE.max_state_bytes(2), {"big": 1}, idempotency_key=key) for key in ids} == ids
        assert {info.status: info.workflow_id for info in await q.list_workflows()} == ids


async def test_refused_dispatch_does_not_use_up_its_key(q):
    with pytest.raises(Exception, match="max_state_bytes"):
        await q.dispatch(ONE.max_state_bytes(2), {"n": 1}, idempotency_key="k")
    assert await run(q, ONE, idempotency_key="k") == {"n": 1}


async def test_racing_processes_get_one_run_for_each_key(database, spawn):
    source = """
        import asyncio, sys
        from queuety_async import Queuety

        async def main():
            async with Queuety(sys.argv[1], worker=False) as q:
                print("ready")
                await asyncio.to_thread(input)
                ids = []
                for key in range(40):
                    ids += await asyncio.gather(*(q.dispatch("job", idempotency_key=str(key)) for _ in range(2)))
                print(ids)

        asyncio.run(main())
    """
    children = [await spawn(source, database) for _ in range(2)]
    await asyncio.gather(*(child.expect("ready") for child in children))
    await asyncio.gather(*(child.send() for child in children))
    first, second = [(await child.finish())[-1] for child in children]
    async with Queuety(database, worker=False) as q:
        ids = sorted(info.workflow_id for info in await q.list_workflows())
    assert len(ids) == 40
    assert first == second == str(sorted(ids * 2))


async def test_run_finishes_on_its_own_definition_after_the_workflow_is_edited(database):
    old = flow("publish").version("1").wait_for_approval().then(count)
    new = flow("publish").version("2").for_each("items", echo).max_transitions(1)
    async with Queuety(database) as q:
        run_id = await q.dispatch(old)
    async with q:
        await ended(q, new, {"items": []})
        await q.approve_workflow(run_id, "fine")
        info = await reaches(q, run_id, "completed")
    assert (info.state, info.definition_version) == ({"approval": "fine", "n": 1}, "1")
    assert info.definition_hash == old.definition.hash != new.definition.hash


async def test_renamed_handler_strands_no_run_once_it_has_the_alias(database, store, spawn):
    source = """
        import asyncio, sys
        from queuety_async import Queuety, handler

        @handler(name=sys.argv[2])
        async def before(state): ...

        async def main():
            async with Queuety(sys.argv[1], worker=False) as q:
                print(await q.dispatch(Queuety.workflow("w").then(before)))

        asyncio.run(main())
    """
    old_name = f"contract.old_{store}"
    run_id = int((await (await spawn(source, database, old_name)).finish())[0])
    async with Queuety(database) as q:
        await run(q, ONE)
        info = await q.workflow_status(run_id)
        assert info.status == "running"
        assert old_name in info.stalled_reason

    @handler(aliases=[old_name])
    async def after(state, ctx):
        return {"attempt": ctx.attempt}

    async with q:
        assert await q.result(run_id, timeout=PATIENCE) == {"attempt": 1}


async def test_dispatch_many_refuses_a_key_that_would_drop_payloads(q):
    with pytest.raises(ValueError, match="only the first payload"):
        await q.dispatch_many(Queuety.workflow("keyed").wait_for_signal("go").idempotency_key("k"), [{}, {}])
    assert await q.list_workflows() == []
