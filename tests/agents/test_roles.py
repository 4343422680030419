"""Every role of a handler keeps the same record, and fails in the same way."""

import asyncio
import itertools
import logging
import sys

import pytest

from queuety_async import Queuety, handler

_NUMBERS = itertools.count()


def named(function, **options):
    return handler(name=f"roles.{next(_NUMBERS)}", **{"backoff": 0, "max_attempts": 3, **options})(function)


@handler(name="roles.nothing")
async def nothing(state):
    return None


@handler(max_attempts=1)
async def broken(state):
    raise OSError


def flow():
    return Queuety.workflow("w")


async def _cancelled(q, builder):
    run = await q.dispatch(builder.wait_for_input())
    await q.wait_for_status(run, "waiting_for_signal")
    await q.cancel_workflow(run)
    return run


async def _guarded(q, guard):
    machine = Queuety.machine("m").state("a").on("e", "b", guard=guard).state("b", terminal="completed")
    run = await q.dispatch(machine)
    sending = asyncio.ensure_future(q.machine_event(run, "e"))
    sending.add_done_callback(lambda _: sending.cancelled() or sending.exception())
    return run


ROLES = {
    "job": lambda q, h: q.dispatch(h),
    "step": lambda q, h: q.dispatch(flow().then(nothing).then(h)),
    "branch": lambda q, h: q.dispatch(flow().parallel([nothing, h])),
    "item": lambda q, h: q.dispatch(flow().for_each("items", h), {"items": [1]}),
    "reducer": lambda q, h: q.dispatch(
        flow().for_each("items", named(lambda state, item: 1), reducer=h), {"items": [1]}
    ),
    "condition": lambda q, h: q.dispatch(flow().then(nothing, "a").repeat_until("a", condition=h, max_iterations=2)),
    "action": lambda q, h: q.dispatch(Queuety.machine("m").state("a", terminal="completed").action(h)),
    "guard": _guarded,
    "compensation": lambda q, h: _cancelled(q, flow().then(nothing).compensate_with(h)),
    "on_cancel": lambda q, h: _cancelled(q, flow().on_cancel(h)),
    "on_failure": lambda q, h: q.dispatch(flow().on_failure(h).then(broken)),
    "on_deadline": lambda q, h: q.dispatch(flow().must_complete_within(0.01).on_deadline(h).wait_for_input()),
    "then": lambda q, h: q.create_batch([nothing], then=h),
    "catch": lambda q, h: q.create_batch([broken], catch=h),
    "finally": lambda q, h: q.create_batch([nothing], finally_=h),
}


async def waiting(q, run):
    async with asyncio.timeout(10):
        while not any(event.kind == "attempt" and "parked" in str(event) for event in await q.workflow_timeline(run)):
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("form", ["async", "plain", "gather"])
@pytest.mark.parametrize("role", ROLES)
async def test_every_role_repeats_nothing_across_a_wait_and_a_retry(q, role, form):
    calls, children = [], []

    def card():
        calls.append("card")
        raise ConnectionError

    def wait(ctx):
        return ctx.wait_for_signal("w", "go") if form != "async" else ctx.wait_for_decision("w", 1)

    async def pay(ctx):
        try:
            await ctx.once("card", card)
        except ConnectionError:
            await ctx.once("invoice", calls.append, "invoice")

    async def start():
        children.append(await Queuety.dispatch(nothing))

    def end(ctx):
        if ctx.attempt == 1:
            raise RuntimeError
        calls.append("end")
        return {"done": True}

    async def in_order(state, a=None, b=None, *, ctx):
        await pay(ctx)
        await start()
        await ctx.put_artifact("a", "x")
        await ctx.progress(1)
        await ctx.emit(1)
        await ctx.charge(1)
        async with ctx.reserve(3):
            await ctx.once("x", list)
        await ctx.remaining_cost_units()
        await wait(ctx)
        return end(ctx)

    async def together(state, a=None, b=None, *, ctx):
        await asyncio.gather(wait(ctx), pay(ctx), start())
        return end(ctx)

    def plain(state, a=None, b=None, *, ctx):
        try:
            ctx.once("card", card)
        except ConnectionError:
            ctx.once("invoice", calls.append, "invoice")
        children.append(Queuety.dispatch(nothing))
        wait(ctx)
        return end(ctx)

    run = await ROLES[role](q, named({"async": in_order, "plain": plain, "gather": together}[form]))
    await waiting(q, run)
    await (q.signal(run, "go") if form != "async" else q.approve_workflow(run))
    await q.wait_for_status(run, timeout=10)
    assert calls == ["card", "invoice", "end"]
    assert len(children) == 3 and len({*children}) == 1


@pytest.mark.parametrize("fault", ["exit", "timeout"])
@pytest.mark.parametrize("role", [role for role in ROLES if role != "guard"])  # A guard fails only its event.
async def test_every_role_that_fails_for_good_logs_its_exception_once(q, caplog, role, fault):
    async def leave():
        sys.exit(3)

    async def fail(state, a=None, b=None):
        await asyncio.gather(leave() if fault == "exit" else asyncio.Event().wait())

    run = await ROLES[role](q, named(fail, timeout=0.02 if fault == "timeout" else None, max_attempts=2))
    await q.wait_for_status(run, timeout=10)
    logged = [each.exc_info[0] for each in caplog.records if each.levelno >= logging.ERROR]
    assert logged.count(RuntimeError if fault == "exit" else TimeoutError) == 1
