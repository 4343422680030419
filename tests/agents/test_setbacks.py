"""A refusal, a timeout or a cancellation that a handler got past sends it the same way when it starts again."""

import asyncio
import itertools

import anyio
import pytest

from queuety_async import BudgetExceeded, InvalidTransition, Queuety, RetryAfter, WorkflowFailed, handler

_NUMBERS = itertools.count()


def job(function, **options):
    return handler(name=f"setbacks.{next(_NUMBERS)}", backoff=0, **options)(function)


@handler
async def bill(state):
    return None


async def parked(q, run):
    info = await q.wait_for_status(run, "waiting_for_signal", timeout=20)
    assert info.status == "waiting_for_signal", info.error


async def finish(q, run):
    await parked(q, run)
    await q.signal(run, "go")
    return await q.result(run, timeout=20)


async def _by_timeout(call):
    async with asyncio.timeout(0.05):
        await call


async def _by_anyio(call):
    with anyio.fail_after(0.05):
        await call


LIMITS = {"timeout": _by_timeout, "wait_for": lambda call: asyncio.wait_for(call, 0.05), "anyio": _by_anyio}


def slow_at_first(calls):
    async def card():
        calls.append("card")
        if len(calls) == 1:
            await asyncio.Event().wait()

    return card


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("across", ["wait", "retry"])
async def test_once_that_timed_out_is_not_called_after_its_fallback(q, limit, across):
    calls = []

    async def pay(state, ctx):
        try:
            await LIMITS[limit](ctx.once("card", slow_at_first(calls)))
        except TimeoutError:
            await ctx.once("invoice", calls.append, "invoice")
        if across == "wait":
            await ctx.wait_for_signal("w", "go")
        elif ctx.attempt < 3:
            raise RuntimeError

    run = await q.dispatch(job(pay))
    await (finish(q, run) if across == "wait" else q.result(run))
    assert calls == ["card", "invoice"]


@pytest.mark.parametrize("limit", ["timeout", "wait_for"])
async def test_once_whose_timeout_ended_the_attempt_is_called_again(q, limit):
    calls = []

    async def pay(state, ctx):
        try:
            await LIMITS[limit](ctx.once("card", slow_at_first(calls)))
        except TimeoutError:
            await ctx.once("log", list)
            raise

    await q.result(await q.dispatch(job(pay)))
    assert calls == ["card", "card"]


async def test_once_that_is_no_longer_cancelled_diverges_until_a_retry(q):
    calls = []

    async def pay(state, ctx):
        try:
            async with asyncio.timeout(None if calls else 0.05):
                await ctx.once("card", slow_at_first(calls))
        except TimeoutError:
            await ctx.once("invoice", calls.append, "invoice")
        await ctx.wait_for_signal("w", "go")

    run = await q.dispatch(job(pay))
    with pytest.raises(WorkflowFailed, match=r"ReplayDiverged.*cancelled once\('card'\)"):
        await finish(q, run)
    assert calls == ["card", "invoice"]
    await q.retry_workflow(run)
    await q.result(run)
    assert calls == ["card", "invoice", "card"]


@pytest.mark.parametrize("limit", ["timeout", "wait_for"])
async def test_wait_that_was_given_up_takes_no_late_signal(q, limit):
    gave_up = asyncio.Event()

    async def order(state, ctx):
        try:
            await LIMITS[limit](ctx.wait_for_signal("paid", "paid"))
            outcome = "shipped"
        except TimeoutError:
            await ctx.once("restock", list)
            outcome = "restocked"
            gave_up.set()
        await ctx.wait_for_signal("w", "go")
        return outcome

    run = await q.dispatch(job(order))
    await gave_up.wait()
    await parked(q, run)
    await q.signal(run, "paid")
    assert await finish(q, run) == {"result": "restocked"}


async def test_wait_that_lost_earlier_races_wins_a_later_one_without_delay(q, monkeypatch):
    monkeypatch.setattr("queuety_async.runtime.handlers.replay._SLACK", 3600)

    async def chat(state, ctx):
        for turn in itertools.count():
            message = asyncio.create_task(ctx.wait_for_signal(f"message:{turn}", "message"))
            stop = asyncio.create_task(ctx.wait_for_signal("stop", "go"))
            done, pending = await asyncio.wait([message, stop], return_when=asyncio.FIRST_COMPLETED)
            if stop in done:
                return turn
            stop.cancel()
            await asyncio.wait(pending)

    run = await q.dispatch(job(chat))
    for _ in range(3):
        await parked(q, run)
        await q.signal(run, "message")
    assert await finish(q, run) == {"result": 3}


@pytest.mark.parametrize("cut", ["deploy", "timeout"])
async def test_fallback_that_is_cut_short_is_the_call_that_is_made_again(database, cut):
    calls, begun = [], asyncio.Event()

    async def card():
        calls.append("card")
        raise ConnectionError

    async def invoice():
        calls.append("invoice")
        if not begun.is_set():
            begun.set()
            await asyncio.Event().wait()

    async def pay(state, ctx):
        try:
            await ctx.once("card", card)
        except ConnectionError:
            await ctx.once("invoice", invoice)

    async with Queuety(database, shutdown_grace=0) as q:
        run = await q.dispatch(job(pay, timeout=1 if cut == "timeout" else None))
        await (begun.wait() if cut == "deploy" else q.result(run))
    async with Queuety(database) as q:
        await q.result(run)
    assert calls == ["card", "invoice", "invoice"]


async def test_fallback_may_be_a_dispatch_with_a_key(q):
    calls = []

    async def card():
        calls.append("card")
        raise ConnectionError

    async def pay(state, ctx):
        try:
            await ctx.once("card", card)
        except ConnectionError:
            await Queuety.dispatch(bill, idempotency_key=ctx.key_for("bill"))
        if ctx.attempt == 1:
            raise RuntimeError

    await q.result(await q.dispatch(job(pay)))
    assert calls == ["card"]


async def _receipt():
    raise RetryAfter(0)


@pytest.mark.parametrize(("raised", "cards"), [("in the block", 2), ("by a later call", 1)])
async def test_retry_after_in_the_except_block_tries_the_failed_call_again(q, raised, cards):
    calls = []

    async def card():
        calls.append("card")
        if len(calls) == 1:
            raise ConnectionError

    async def pay(state, ctx):
        try:
            await ctx.once("card", card)
        except ConnectionError:
            await ctx.once("alert or invoice", list)
            if raised == "in the block":
                raise RetryAfter(0) from None
            if ctx.attempt == 1:
                await _receipt()

    await q.result(await q.dispatch(job(pay)))
    assert len(calls) == cards


async def test_failed_child_that_was_got_past_stays_failed_however_often_the_handler_starts(q):
    calls = []

    async def card(state):
        calls.append("card")
        raise ConnectionError

    paying = job(card, max_attempts=1)

    async def order(state, ctx):
        try:
            await Queuety.result(await Queuety.dispatch(paying))
        except WorkflowFailed:
            await Queuety.dispatch(bill)
        raise RuntimeError

    run = await q.dispatch(job(order, max_attempts=2))
    await q.wait_for_status(run)
    await q.retry_workflow(run)
    await q.wait_for_status(run)
    assert calls == ["card"]


_LATER = Queuety.workflow("later").wait_for_signal("next")
REFUSED = {
    "signal": (_LATER.wait_for_signal("s"), lambda run: Queuety.signal(run, "s", require_waiting=True)),
    "approval": (_LATER.wait_for_approval(), Queuety.approve_workflow),
    "event": (
        Queuety.machine("later").state("a").on("next", "b").state("b").on("e", "a"),
        lambda run: Queuety.machine_event(run, "e"),
    ),
}


@pytest.mark.parametrize("call", REFUSED)
async def test_refusal_that_the_handler_got_past_is_replayed(q, call):
    (target, send), refusals = REFUSED[call], []
    other = await q.dispatch(target)

    async def tell(state, ctx):
        try:
            await send(other)
        except InvalidTransition as error:
            refusals.append((type(error).__name__, str(error)))
        await ctx.wait_for_signal("w", "go")

    run = await q.dispatch(job(tell))
    await parked(q, run)
    await (q.machine_event if call == "event" else q.signal)(other, "next")
    await finish(q, run)
    assert len(refusals) == 2 and refusals[0] == refusals[1]
    await send(other)  # It is still to be had.


@pytest.mark.parametrize("asks_again", [False, True])
async def test_refused_reservation_stays_refused_after_a_top_up_until_it_is_asked_for_again(q, asks_again):
    calls = []

    async def large(ctx):
        async with ctx.reserve(500):
            await ctx.once("large", calls.append, "large")

    async def answer(state, ctx):
        try:
            await large(ctx)
        except BudgetExceeded:
            await ctx.once("small", calls.append, "small")
        await ctx.wait_for_signal("w", "go")
        if asks_again:
            await large(ctx)

    run = await q.dispatch(job(answer), limits={"max_cost_units": 100})
    await parked(q, run)
    await q.set_limits(run, max_cost_units=1000)
    await finish(q, run)
    assert calls == ["small", "large"][: 1 + asks_again]


async def test_finally_block_sends_no_event_while_the_handler_parks(q):
    lock = await q.dispatch(
        Queuety.machine("lock").state("held").on("release", "free").state("free").on("take", "held")
    )

    async def careful(state, ctx):
        try:
            await ctx.wait_for_signal("w", "go")
            return (await Queuety.machine_status(lock)).current_state
        finally:
            await Queuety.machine_event(lock, "release")

    assert await finish(q, await q.dispatch(job(careful))) == {"result": "held"}
    assert (await q.machine_status(lock)).current_state == "free"


async def test_handler_at_an_event_is_not_parked_for_a_wait_in_the_background(q):
    async def listen(state, ctx):
        asyncio.get_running_loop().call_later(0.1, (event := asyncio.Event()).set)
        stop = asyncio.create_task(ctx.wait_for_signal("stop", "stop"))
        await event.wait()
        return stop.cancel()

    assert await q.result(await q.dispatch(job(listen)), timeout=10) == {"result": True}


@pytest.mark.parametrize("own_loop", [False, True])
async def test_reserve_in_a_thread_says_what_to_do(q, own_loop):
    async def spend(ctx):
        async with ctx.reserve(5):
            await ctx.charge(2)

    def plain(state, ctx):
        if own_loop:
            return asyncio.run(spend(ctx))
        with ctx.reserve(5):
            return ctx.charge(2)

    with pytest.raises(WorkflowFailed, match="Make the handler an `async def`"):
        await q.result(await q.dispatch(job(plain)), timeout=10)
